//! `sconce ask` with models on this machine.

use serde_json::Value;

use crate::assemble::assemble;
use crate::support::{Sandbox, smollm2};
use crate::{assert_has, with_tiny};

fn ask(sandbox: &Sandbox, flags: &str) -> Value {
    let line = format!("ask -m tiny hello --max-tokens 12 --threads 1 --json {flags}");
    sandbox.run(&line.split_whitespace().collect::<Vec<_>>()).expect(0).json()
}

#[test]
fn a_real_model_names_the_capital_of_france() {
    let folder = smollm2();
    let question = "What is the capital of France? Answer in one word.";
    let arguments = ["ask", "-m", folder.to_str().unwrap(), question, "--temperature", "0", "--max-tokens", "32"];
    let answer = Sandbox::new().run(&[&arguments[..], &["--json"]].concat()).expect(0).json();
    // The text and the counts are those of transformers.
    assert_eq!(answer["content"], "The capital of France is Paris.");
    assert_eq!(answer["reasoning_content"], "");
    assert_eq!(answer["finish_reason"], "stop");
    assert_eq!(answer["usage"], serde_json::json!({"prompt_tokens": 42, "completion_tokens": 8}));
    assert_eq!(answer["diagnostics"], serde_json::json!([]));
}

#[test]
fn speculation_is_on_unless_a_flag_or_the_models_entry_says_off() {
    let (sandbox, folder) = (Sandbox::new(), smollm2());
    sandbox.write("sconce/models.toml", format!("[models.plain]\nsource = '{}'\nspeculate = false", folder.display()));
    let sentence = "The quick brown fox jumps over the lazy dog, and the dog does not mind at all.";
    let accepted = |model: &str, flags: &[&str]| {
        let prompt = format!("Repeat this sentence exactly: {sentence}");
        let arguments =
            ["ask", "-m", model, &prompt, "--temperature", "0", "--max-tokens", "19", "--timings", "--json"];
        let answer = sandbox.run(&[&arguments, flags].concat()).expect(0).json();
        assert_has(answer["content"].as_str().unwrap(), &["The quick brown fox jumps over the lazy dog"]);
        answer["timings"]["accepted_tokens"].as_u64().unwrap()
    };
    let path = folder.to_str().unwrap();
    assert!(accepted(path, &[]) > 0 && accepted("plain", &["--speculate", "on"]) > 0);
    assert_eq!([accepted(path, &["--speculate", "off"]), accepted("plain", &[])], [0, 0]);
}

#[test]
fn edge_values_of_the_sampler_leave_a_token() {
    let sandbox = with_tiny();
    let greedy = ask(&sandbox, "--temperature 0");
    for flags in ["--top-k 1", "--top-p 0", "--min-p 1", "--temperature 1e-30"] {
        let temperature = if flags.contains("temperature") { "" } else { "--temperature 1" };
        assert_eq!(ask(&sandbox, &format!("{temperature} {flags}")), greedy, "{flags}");
    }
    for flags in ["--xtc-probability 1", "--xtc-probability 1 --xtc-threshold 0", "--temperature 100"] {
        assert!(ask(&sandbox, flags)["usage"]["completion_tokens"].as_u64() >= Some(1), "{flags}");
    }
}

#[test]
fn a_seed_repeats_a_run_and_a_huge_top_k_is_none() {
    let sandbox = with_tiny();
    let sample = |flags: &str| ask(&sandbox, &format!("--temperature 1.5 {flags}"));
    let first = sample("--seed 7 --top-k 0");
    assert_eq!(sample("--seed 7 --top-k 0"), first);
    assert_eq!(sample("--seed 7 --top-k 1000000"), first);
    assert_ne!(sample("--seed 8 --top-k 0"), first);
}

#[test]
fn the_prompt_is_made_of_system_messages_arguments_and_piped_input() {
    let sandbox = with_tiny();
    let turns = r#"[{"role": "system", "content": "Old."}, {"role": "user", "content": "One?"},
                    {"role": "assistant", "content": "Two."}]"#;
    sandbox.write("turns.json", format!("\u{feff}{}", turns.replace('\n', "\r\n")));
    let arguments = ["ask", "-m", "tiny", "--messages", "turns.json", "--system", "New.", "Three", "more", "--dry-run"];
    let run = sandbox.run_with_input(&[&arguments[..], &["--json"]].concat(), b"a\r\nb").expect(0).json();
    let prompt = run["prompt"].as_str().unwrap();
    assert_has(prompt, &["system\nNew.", "One?", "Two.", "user\nThree more\n\na\nb"]);
    assert!(!prompt.contains("Old.") && !run["tokens"].as_array().unwrap().is_empty());
    assert_eq!(sandbox.run_with_input(&arguments, b"a\nb").expect(0).stdout, prompt);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let sandbox = with_tiny();
    for (contents, cause) in [
        ("{}", "line 1"),
        ("", "empty"),
        ("```json\n[]\n```", "fence"),
        ("[\n // a\n]", "comments"),
        ("[{'a': 1}]", "double quotes"),
        ("[\n{\"role\": \"robot\"}]", "robot"),
        ("[{\"role\": \"user\"}]", "content"),
    ] {
        sandbox.write("turns.json", contents);
        let run = sandbox.run(&["ask", "-m", "tiny", "--messages", "turns.json", "--json"]).expect(1);
        assert_has(&run.diagnostic("input-invalid"), &["turns.json", cause]);
    }
    let piped =
        |input: &[u8]| sandbox.run_with_input(&["ask", "-m", "tiny", "--context", "64", "--json"], input).expect(1);
    assert_has(&piped(b"\x89PNG").diagnostic("input-invalid"), &["standard input", "UTF-8"]);
    assert_has(&piped(&vec![b'a'; 32_000_001]).diagnostic("input-invalid"), &["32 MB"]);
    assert_has(&piped("word ".repeat(200).as_bytes()).diagnostic("context-exceeded"), &["64"]);
}

#[test]
fn a_reply_that_fails_is_status_1() {
    let sandbox = Sandbox::new();
    assemble("tensor-nan", &sandbox.path("broken"));
    let run = sandbox.run(&["ask", "-m", "broken", "hello", "--json"]).expect(1);
    assert_eq!(run.json()["finish_reason"], "error");
    run.diagnostic("non-finite-logits");
}

#[test]
fn without_a_name_the_only_model_answers() {
    let sandbox = with_tiny();
    let arguments = ["ask", "hello", "--max-tokens", "2", "--json"];
    assert_has(&sandbox.run(&arguments).expect(1).diagnostic("model-not-found"), &["-m"]);
    sandbox.write("sconce/models.toml", "[models.mine]\nsource = '../tiny'");
    assert!(sandbox.run(&arguments).expect(0).json()["usage"]["prompt_tokens"].as_u64() > Some(0));
}

#[test]
fn a_flag_that_has_no_effect_on_this_model_is_named() {
    let sandbox = with_tiny();
    sandbox.write("tiny/generation_config.json", r#"{"do_sample": false}"#);
    let ignored = |flags| {
        let answer = ask(&sandbox, flags);
        let diagnostics = answer["diagnostics"].as_array().unwrap();
        assert!(diagnostics.iter().all(|it| it["code"] == "setting-ignored"), "{answer}");
        diagnostics.iter().map(|it| it["subject"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(ignored("--top-p 0.9 --xtc-probability 1 --think on"), ["top-p, xtc-probability", "think"]);
    assert_eq!(ignored("--penalty-window 5 --think low"), ["penalty-window", "think"]);
    for flags in [
        "--penalty-window 5 --presence-penalty 1",
        "--seed 1 --think off",
        "--temperature 0 --top-p 0.9",
        "--temperature 1 --top-k 5 --seed 1",
    ] {
        assert_eq!(ignored(flags), [""; 0], "{flags}");
    }
}

#[test]
fn a_wrong_path_is_not_blamed_on_what_it_would_hold() {
    let sandbox = with_tiny();
    let run = sandbox.run(&["ask", "-m", "tiny", "--messages", "absent.json", "--json"]).expect(1);
    assert_has(&run.diagnostic("input-invalid"), &["absent.json", "Check the path"]);
    sandbox.write("notes/today.txt", "");
    let run = sandbox.run(&["ask", "-m", "notes", "hi", "--dry-run", "--json"]).expect(1);
    assert_has(&run.diagnostic("model-not-found"), &["config.json"]);
}
