//! The exit statuses and JSON keys that scripts rely on.

use std::fs;

use serde_json::{Value, json};

use crate::assemble::{assemble, expected};
use crate::support::Sandbox;
use crate::{assert_has, with_tiny};

fn keys(value: &Value) -> Vec<&str> {
    value.as_object().unwrap().keys().map(String::as_str).collect()
}

#[test]
fn help_has_every_command_and_examples() {
    let help = Sandbox::new().run(&["--help"]).expect(0).stdout;
    assert_has(&help, &["ask", "inspect", "score", "bench", "pull", "list", "rm", "--continue", "Examples:"]);
}

#[test]
fn the_version_names_the_back_ends() {
    let version = Sandbox::new().run(&["--version"]).expect(0).stdout;
    assert!(version.starts_with(concat!("sconce ", env!("CARGO_PKG_VERSION"), " (back ends: cpu")), "{version}");
    assert_eq!(version.contains("metal"), cfg!(target_os = "macos"));
    assert_eq!(version.contains("cuda"), cfg!(all(feature = "cuda", not(target_os = "macos"))));
}

#[test]
fn the_man_page_and_the_completions_know_every_command() {
    let sandbox = Sandbox::new();
    let page = sandbox.run(&["--man"]).expect(0).stdout;
    assert_has(
        &page,
        &[".TH sconce 1", "SCONCE ASK", "SCONCE RM", "SCONCE HISTORY DELETE", "think\\-budget", "SCONCE_HOME"],
    );
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        assert_has(&sandbox.run(&["--completions", shell]).expect(0).stdout, &["inspect", "think-budget"]);
    }
    let script = sandbox.write("sconce.bash", sandbox.run(&["--completions", "bash"]).stdout);
    let complete =
        r#"source "$0"; COMP_WORDS=(sconce ask --dry); COMP_CWORD=2; _sconce sconce --dry ask; echo $COMPREPLY"#;
    let completed = std::process::Command::new("bash").args(["-c", complete]).arg(script).output().unwrap();
    assert_eq!(completed.stdout, b"--dry-run\n");
}

#[test]
fn wrong_usage_is_status_2_and_still_one_json_value() {
    let sandbox = Sandbox::new();
    for (line, cause) in [
        ("ask hi --temperature nan", "temperature"),
        ("ask hi --temperature -1", "temperature"),
        ("ask hi --temperature inf", "temperature"),
        ("ask hi --top-p 1.5", "top-p"),
        ("ask hi --top-k -1", "top-k"),
        ("ask hi --min-p 2", "min-p"),
        ("ask hi --repeat-penalty 0", "repeat-penalty"),
        ("ask hi --xtc-probability 1.01", "xtc-probability"),
        ("ask hi --max-tokens 0", "max-tokens"),
        ("ask hi --think maybe", "maybe"),
        ("ask hi --frobnicate", "--frobnicate"),
        ("ask -m x", "nothing to ask"),
        ("inspect", "MODEL"),
        ("inspect x --device tpu", "tpu"),
        ("inspect x --threads 0", "threads"),
        ("score x", "--tokens"),
        ("score x --tokens 1", "two ids"),
        ("score x --tokens 1,b", "'b'"),
        ("score x --tokens 1,2 --text-file t", "--text-file"),
        ("score x --tokens 1,2 --chunk 0", "chunk"),
        ("bench x -r 0", "-r"),
        ("run qwen3", "'qwen3' is out of place"),
        ("--threads 2 ask hi", "a command comes first"),
    ] {
        let mut arguments: Vec<_> = line.split(' ').collect();
        let plain = sandbox.run(&arguments).expect(2);
        assert_eq!(plain.stdout, "");
        assert_has(&plain.stderr, &[cause]);
        arguments.push("--json");
        assert_has(&sandbox.run(&arguments).expect(2).diagnostic("input-invalid"), &[cause]);
    }
}

#[test]
fn a_missing_model_is_named_by_every_command() {
    let sandbox = Sandbox::new();
    for model in ["./nowhere", "models/nowhere.gguf", "owner/name", "smolm3-3b", ""] {
        for command in ["ask hi -m", "inspect", "score --tokens 1,2", "bench", "pull", "rm"] {
            let arguments: Vec<_> = command.split(' ').chain([model, "--json"]).collect();
            assert_has(&sandbox.run(&arguments).expect(1).diagnostic("model-not-found"), &[model]);
        }
    }
    assert_has(&sandbox.run(&["inspect", "smolm3-3b"]).stderr, &["Did you mean smollm3-3b?"]);
}

#[test]
fn inspect_reports_a_model_that_loads() {
    let sandbox = with_tiny();
    let report = sandbox.run(&["inspect", "tiny", "--json", "--device", "cpu", "--threads", "1"]).expect(0).json();
    let facts = ["loaded", "architecture", "layers", "device", "threads"].map(|key| report[key].clone());
    assert_eq!(facts, [json!(true), json!("qwen3"), expected("qwen3")["layers"].clone(), json!("cpu"), json!(1)]);
    assert_has(&sandbox.run(&["inspect", "tiny"]).expect(0).stdout, &["Loaded tiny", "qwen3"]);
}

#[test]
fn a_cut_gguf_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let bytes = fs::read(assemble("gguf-llama", &sandbox.path("whole"))).unwrap();
    for length in [bytes.len() - 100, bytes.len() / 2, 20, 0] {
        sandbox.write("cut.gguf", &bytes[..length]);
        let run = sandbox.run(&["inspect", "cut.gguf", "--json"]).expect(1);
        assert_eq!(run.json()["loaded"], false);
        assert_has(&run.diagnostic("file-corrupt"), &["cut.gguf"]);
    }
    let run = sandbox.run(&["ask", "-m", "cut.gguf", "hi", "--json"]).expect(1);
    assert_eq!(run.json()["finish_reason"], "error");
    assert_has(&run.stderr, &["error file-corrupt", "Hint:"]);
}

#[test]
fn score_gives_the_reference_log_probabilities() {
    let expected = expected("qwen3");
    let numbers = |list: &Value| list.as_array().unwrap().iter().map(|it| it.as_f64().unwrap()).collect::<Vec<_>>();
    let tokens = numbers(&expected["tokens"]).iter().map(f64::to_string).collect::<Vec<_>>().join(",");
    let arguments = ["score", "tiny", "--tokens", &tokens, "--kernels", "reference", "--chunk", "7", "--json"];
    let score = with_tiny().run(&arguments).expect(0).json();
    assert_eq!(keys(&score), ["tokens", "logprobs", "perplexity", "diagnostics"]);
    assert_eq!(score["tokens"], expected["tokens"]);
    let (found, wanted) = (numbers(&score["logprobs"]), numbers(&expected["logprobs"]));
    assert!(found.len() == wanted.len() && found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 2e-3));
    let perplexity = (-wanted.iter().sum::<f64>() / wanted.len() as f64).exp();
    assert!((score["perplexity"].as_f64().unwrap() / perplexity - 1.0).abs() < 2e-3);
}

#[test]
fn score_drops_a_texts_byte_order_mark_and_keeps_its_line_endings() {
    let sandbox = with_tiny();
    let score = |bytes: &[u8]| {
        sandbox.write("text", bytes);
        sandbox.run(&["score", "tiny", "--text-file", "text", "--json"])
    };
    let clean = score(b"one two\r\nthree").expect(0).json();
    // The tiny vocabulary has a token for each byte, so the carriage return is scored as one more.
    let count = |scored: &Value| scored["tokens"].as_array().unwrap().len();
    assert_eq!(count(&clean), count(&score(b"one two\nthree").expect(0).json()) + 1);
    let utf16: Vec<u8> = "\u{feff}one two\r\nthree".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [b"\xef\xbb\xbfone two\r\nthree", &utf16[..]] {
        assert_eq!(score(saved).expect(0).json(), clean);
    }
    assert_has(&score(b"caf\xe9 noir").expect(1).diagnostic("input-invalid"), &["text", "UTF-8"]);
}

#[test]
fn bench_measures_the_phases_that_are_asked_for() {
    let sandbox = with_tiny();
    let bench = |prompt| sandbox.run(&["bench", "tiny", "-p", prompt, "-n", "4", "-d", "3", "-r", "2", "--json"]);
    let both = bench("8").expect(0).json();
    let wanted = ["device", "threads", "load_ms", "prefill_tps", "decode_tps", "peak_memory_bytes", "diagnostics"];
    assert_eq!(keys(&both), wanted);
    assert!(wanted[3..6].iter().all(|key| both[key].as_f64().unwrap() > 0.0));
    assert_eq!(bench("0").expect(0).json()["prefill_tps"], Value::Null);
}
