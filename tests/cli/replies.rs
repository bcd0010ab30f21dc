//! What shapes and ends a reply of `ask`, on this machine and through a server.

use serde_json::json;

use crate::support::openai::{end, says, serve, serve_as, stream, text};
use crate::support::pty::{IDLE, Pty};
use crate::support::{Sandbox, smollm2};
use crate::{assert_has, with_server, with_tiny};

#[test]
fn stop_strings_come_from_flags_or_models_toml() {
    let (sandbox, folder) = (Sandbox::new(), smollm2());
    sandbox.write("sconce/models.toml", format!("[models.m]\nsource = '{}'\nstop = 'ance i'", folder.display()));
    let ask = |flags: &[&str]| {
        let arguments = ["ask", "-m", "m", "What is the capital of France? Answer in one word.", "--temperature", "0"];
        sandbox.run(&[&arguments, flags].concat())
    };
    assert_eq!(ask(&[]).expect(0).stdout, "The capital of Fr");
    assert_eq!(ask(&["--stop", "---", "--stop", "s Pa"]).expect(0).stdout, "The capital of France i");
    assert_has(&ask(&["--stop", ""]).expect(2).stderr, &["--stop must be"]);
    assert_has(&ask(&["--presence-penalty", "3"]).expect(2).stderr, &["--presence-penalty must be from -2 to 2"]);
}

#[test]
fn a_cut_reply_names_its_limit() {
    let sandbox = with_tiny();
    let ask = |flags: &str| {
        let line = format!("ask -m tiny hello --temperature 0 {flags}");
        sandbox.run(&line.split_whitespace().collect::<Vec<_>>()).expect(0)
    };
    assert_has(&ask("--max-tokens 3").stderr, &["cut after token 3 by max-tokens"]);
    let run = ask("--max-tokens 999 --context 32 --json");
    assert_has(&run.diagnostic("reply-cut"), &["context of 32 is full", "raise the context"]);
    assert_eq!([&run.json()["finish_reason"], &run.json()["cut_by"]], ["length", "context"]);
    assert!(!run.stderr.contains("max-tokens"), "{run:?}");
}

#[test]
fn what_a_message_holds_beside_its_text_is_named() {
    let sandbox = with_tiny();
    let ask = |messages: serde_json::Value| {
        sandbox.write("turns.json", messages.to_string());
        sandbox.run(&["ask", "-m", "tiny", "--messages", "turns.json", "--dry-run", "--json"]).expect(0)
    };
    let run = ask(json!([
        {"role": "user", "content": "What is this?", "images": ["a.png"]},
        {"role": "assistant", "content": "", "function_call": {"name": "look"}},
        {"role": "user", "content": "And this?", "images": ["b.png"]},
    ]));
    assert_has(
        &run.diagnostic("text-dropped"),
        &[r#""function_call" of message 2, "images" of message 1 and of 1 more"#],
    );
    let harmless = json!([{"role": "user", "content": "Hi", "reasoning_content": "Hm", "images": [], "refusal": null}]);
    assert_eq!(ask(harmless).json()["diagnostics"], json!([]));
}

#[test]
fn an_empty_system_prompt_in_models_toml_is_none_as_in_the_chat() {
    let sandbox = with_tiny();
    sandbox.write("sconce/models.toml", "[models.m]\nsource = '../tiny'\nsystem = ''");
    let prompt = |model| sandbox.run(&["ask", "-m", model, "hi", "--dry-run"]).expect(0).stdout;
    assert_eq!(prompt("m"), prompt("tiny"));
}

#[test]
fn penalties_stop_strings_and_effort_reach_a_server() {
    let flags =
        "ask -m far hi --json --presence-penalty 1.5 --frequency-penalty -0.5 --penalty-window 64 --stop a --stop b";
    for (owner, window, in_template, at_the_top) in [
        ("llamacpp", json!(64), json!("low"), json!(null)),
        ("vllm", json!(null), json!("low"), json!("low")),
        ("library", json!(null), json!(null), json!("low")),
    ] {
        let server = serve_as(owner, [says("Hi")]);
        let run = with_server(&server, "think = 'low'").run(&flags.split(' ').collect::<Vec<_>>()).expect(0);
        let body = server.requests().last().unwrap().json();
        let shared = json!([body["presence_penalty"], body["frequency_penalty"], body["stop"]]);
        assert_eq!(shared, json!([1.5, -0.5, ["a", "b"]]));
        let own =
            [&body["repeat_last_n"], &body["chat_template_kwargs"]["reasoning_effort"], &body["reasoning_effort"]];
        assert_eq!(own, [&window, &in_template, &at_the_top], "{owner}");
        assert_eq!(run.json()["diagnostics"][0]["subject"] == "penalty-window", window.is_null());
    }
}

#[test]
fn a_servers_empty_or_cut_reply_is_named() {
    let ask = |steps, more| {
        let server = serve([stream(steps)]);
        with_server(&server, more).run(&["ask", "-m", "far", "hi", "--json"]).expect(0)
    };
    for steps in [vec![end("stop")], vec![text(" \n"), end("stop")]] {
        let warning = ask(steps, "").diagnostic("answer-empty");
        assert!(warning.contains("before any text") && !warning.contains("max-tokens"), "{warning}");
    }
    let cut = |more| ask(vec![text("Par"), end("length")], more);
    assert_has(&cut("max_tokens = 500").diagnostic("reply-cut"), &["the server's context"]);
    let answer = cut("max_tokens = 7").json();
    assert_eq!((&answer["cut_by"], &answer["diagnostics"]), (&json!("max-tokens"), &json!([])));
}

#[test]
fn a_servers_loop_is_cut_too() {
    let sentence = "The keeper lights the lamp. ";
    let server = serve([stream((0..100).map(|_| text(sentence)).chain([end("stop")]))]);
    let ask = |more| with_server(&server, more).run(&["ask", "-m", "far", "hi", "--json"]).expect(0);
    let run = ask("");
    assert_has(&run.diagnostic("reply-repeats"), &["keeper"]);
    assert!(run.json()["cut_by"] == "loop-guard" && run.json()["content"].as_str().unwrap().len() < 1300);
    assert_eq!(ask("loop_guard = false").json()["content"], sentence.repeat(100));
}

#[test]
fn a_servers_continued_code_may_repeat_as_code_does() {
    let code = (0..200).map(|_| text("print(total)\n")).chain([text("```\n\nThat is all."), end("stop")]);
    let server = serve([stream([text("```\nfirst()\n"), end("length")]), stream(code)]);
    let sandbox = with_server(&server, "");
    let mut chat = Pty::start(&sandbox, &["far"]);
    chat.see(IDLE).send("hi").see("first()").see(IDLE).send("/continue").see("That is all.");
}
