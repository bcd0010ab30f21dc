//! Models on an OpenAI-compatible server.

use serde_json::{Value, json};

use crate::support::openai::{self, delta, end, event, reasoning, says, serve, serve_as, stream, text};
use crate::support::pty::{IDLE, Pty};
use crate::support::{Finished, Gate, MockServer, Response, Sandbox, Step};
use crate::{assert_has, with_server};

fn ask(sandbox: &Sandbox, flags: &str) -> Finished {
    sandbox.run(&format!("ask -m far hi --json {flags}").split_whitespace().collect::<Vec<_>>())
}

fn last_body(server: &MockServer) -> Value {
    server.requests().last().unwrap().json()
}

#[test]
fn reasoning_is_kept_apart_in_every_form() {
    let choice = |choice: Value| Step::send(event(&json!({"choices": [choice]})));
    let parts = |parts: Value| delta(json!({"content": parts}));
    let words = |text: &str| json!({"type": "text", "text": text});
    let whole = json!({"reasoning_content": "Let me see.", "content": "Paris"});
    for pieces in [
        vec![parts(json!([{"type": "thinking", "thinking": [words("Let me"), words(" see.")]}])), text("Paris")],
        vec![parts(json!([{"type": "thinking", "thinking": "Let me see."}, words("Par"), words("is")]))],
        vec![
            parts(json!([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me see."}]}])),
            parts(json!([words("Paris")])),
        ],
        vec![choice(json!({"message": whole}))],
        vec![reasoning("Let me see."), choice(json!({"text": "Par"})), choice(json!({"text": "is"}))],
        // Text that is repeated in another place is shown once.
        vec![reasoning("Let me see."), text("Paris"), choice(json!({"delta": {}, "message": whole}))],
        vec![reasoning("Let me see."), choice(json!({"text": "Paris", "delta": {"content": "Paris"}}))],
        vec![reasoning("Let me see."), Step::send("event: ping\ndata: still here\n\n"), text("Paris")],
        vec![reasoning("Let me"), reasoning(" see."), text("\n\nPar"), text("is")],
        vec![delta(json!({"content": "", "reasoning": "Let me see."})), text("Paris")],
        vec![delta(json!({"reasoning": "Let me see.", "reasoning_content": "Let me see."})), text("Paris")],
        vec![reasoning("Let me see."), delta(json!({"content": null, "refusal": "Paris"}))],
        vec![delta(json!({"content": null})), text("<thi"), text("nk>\nLet me see.\n</th"), text("ink>\n\nParis")],
    ] {
        let server = serve([stream(pieces).then(end("stop"))]);
        let expected = json!({"content": "Paris", "reasoning_content": "Let me see.", "finish_reason": "stop",
            "usage": {"prompt_tokens": 11, "completion_tokens": 7}, "diagnostics": []});
        assert_eq!(ask(&with_server(&server, ""), "").expect(0).json(), expected);
    }
}

#[test]
fn a_reply_that_ends_in_its_reasoning_warns() {
    let server = serve([stream([text("<think>Hmm"), end("length")])]);
    let run = ask(&with_server(&server, ""), "").expect(0);
    run.diagnostic("answer-empty");
    assert_eq!([&run.json()["content"], &run.json()["finish_reason"]], ["", "length"]);
}

/// The names are Mistral's for a full context, and those that gateways pass on from Anthropic.
#[test]
fn other_names_for_an_ordinary_ending_are_no_failure() {
    for (name, meaning) in
        [("model_length", "length"), ("max_tokens", "length"), ("end_turn", "stop"), ("stop_sequence", "stop")]
    {
        let server = serve([stream([text("Paris"), end(name)])]);
        assert_eq!(ask(&with_server(&server, ""), "").expect(0).json()["finish_reason"], meaning);
    }
}

#[test]
fn a_server_that_does_not_stream_is_read_too() {
    let answering = |body: Value| {
        let server = serve([Response::new(200, format!("{body:#}"))]);
        ask(&with_server(&server, ""), "")
    };
    let whole = json!({"choices": [{"message": {"content": "Paris\n!"}, "finish_reason": "length"}]});
    let answer = answering(whole).expect(0).json();
    assert_eq!([&answer["content"], &answer["finish_reason"]], ["Paris\n!", "length"]);
    let refusal = answering(json!({"error": {"message": "No model is loaded"}})).expect(1);
    assert_has(&refusal.diagnostic("server-failed"), &["No model is loaded"]);
}

#[test]
fn reasoning_that_was_turned_off_and_came_anyway_is_named() {
    let counted = Step::send(event(&json!({"usage": {"completion_tokens_details": {"reasoning_tokens": 5}}})));
    for unwanted in [reasoning("Hmm"), text("<think>Hmm</think>"), counted] {
        let server = serve_as("someone", [stream([unwanted, text("Paris"), end("stop")])]);
        let sandbox = with_server(&server, "");
        assert_eq!(ask(&sandbox, "").expect(0).json()["diagnostics"], json!([]));
        assert_eq!(last_body(&server)["reasoning"], Value::Null);
        assert_has(&ask(&sandbox, "--think off").expect(0).diagnostic("setting-ignored"), &["think", "reasoned"]);
        // This is OpenRouter's spelling of the switch.
        assert_eq!(last_body(&server)["reasoning"]["enabled"], false);
    }
    let obedient = serve_as("someone", [says("<think>\n\n</think>Paris")]);
    assert_eq!(ask(&with_server(&obedient, ""), "--think off").expect(0).json()["diagnostics"], json!([]));
    ask(&with_server(&obedient, ""), "--think high").expect(0);
    // OpenRouter has answered 400 to a request with both fields.
    let body = last_body(&obedient);
    assert_eq!((&body["reasoning_effort"], &body["reasoning"]), (&json!("high"), &Value::Null));
}

#[test]
fn a_spent_budget_asks_again_without_reasoning() {
    let endless = stream([reasoning("One,"), reasoning(" two,"), reasoning(" three"), Step::Wait(Gate::default())]);
    let server = serve([endless.clone(), says("Paris")]);
    let answer = ask(&with_server(&server, ""), "--think-budget 2 --max-tokens 20").expect(0).json();
    assert_eq!([&answer["reasoning_content"], &answer["content"]], ["One, two,", "Paris"]);
    assert_eq!((&answer["usage"]["completion_tokens"], &answer["diagnostics"]), (&json!(9), &json!([])));
    let again = last_body(&server);
    assert_eq!((&again["chat_template_kwargs"]["enable_thinking"], &again["max_tokens"]), (&json!(false), &json!(18)));

    let stubborn = serve([endless, stream([reasoning("Still"), text("Paris"), end("stop")])]);
    ask(&with_server(&stubborn, ""), "--think-budget 2").expect(0).diagnostic("setting-ignored");
}

#[test]
fn settings_go_out_in_the_servers_own_spelling_or_are_named() {
    let flags = "--temperature 0.2 --top-k 0 --repeat-penalty 1.1 --xtc-probability 0.5 --think off";
    let switch = json!({"enable_thinking": false, "thinking": false});
    for (owner, own, ignored) in [
        (
            "llamacpp",
            json!({"top_k": -1, "repeat_penalty": 1.1, "xtc_probability": 0.5, "chat_template_kwargs": switch}),
            "",
        ),
        ("sglang", json!({"top_k": -1, "repetition_penalty": 1.1, "chat_template_kwargs": switch}), "xtc-probability"),
        ("library", json!({"reasoning_effort": "none"}), "top-k, repeat-penalty, xtc-probability"),
    ] {
        let server = serve_as(owner, [says("Hi")]);
        let run = ask(&with_server(&server, "system = 'Be brief.'\nmax_tokens = 5"), flags).expect(0);
        assert_eq!(run.json()["diagnostics"][0]["subject"].as_str().unwrap_or_default(), ignored);
        let mut expected = json!({
            "model": openai::MODEL, "stream": true, "stream_options": {"include_usage": true},
            "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
            "temperature": 0.2, "max_tokens": 5,
        });
        expected.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        assert_eq!(last_body(&server), expected);
    }
}

#[test]
fn flags_for_loading_are_named_as_ignored() {
    let server = serve([says("Hi")]);
    let run = ask(&with_server(&server, ""), "--context 512 --device cuda").expect(0);
    assert_has(&run.diagnostic("setting-ignored"), &["device, context"]);
}

#[test]
fn a_cut_answer_is_continued_and_cut_reasoning_starts_again() {
    let cut = |piece| stream([piece, end("length")]);
    let server = serve([cut(reasoning("Hmm")), cut(text("Par")), says("is")]);
    let sandbox = with_server(&server, "");
    let mut chat = Pty::start(&sandbox, &["far"]);
    chat.see(IDLE).send("hi").see("answer-empty").see(IDLE);
    chat.send("/continue").see("setting-ignored").see("Par").see(IDLE);
    let (question, again) = (json!({"role": "user", "content": "hi"}), last_body(&server));
    assert_eq!((&again["messages"], &again["continue_final_message"]), (&json!([question]), &Value::Null));

    chat.send("/continue").see("Paris");
    let (cut, further) = (json!({"role": "assistant", "content": "Par"}), last_body(&server));
    assert_eq!((&further["messages"], &further["continue_final_message"]), (&json!([question, cut]), &json!(true)));
}

#[test]
fn a_broken_stream_keeps_its_text_and_names_the_cause() {
    let failure = |event: &str| Step::send(format!("{event}\n\ndata: [DONE]\n\n"));
    for (last, cause) in [
        (Step::send(""), "ended before"),
        (Step::send("data: {\"choices\": [{"), "not JSON"),
        (Step::send(event(&json!({"error": {"message": "out of memory"}}))), "out of memory"),
        (Step::send("error: {\"message\": \"context is full\"}\n\ndata: [DONE]\n\n"), "context is full"),
        (failure("event: error\ndata: {\"message\": \"overloaded\"}"), "overloaded"),
        (failure("event: error\ndata: {\"text\": \"overloaded\"}"), "off: overloaded"),
        (failure("event: error\ndata: the worker\ndata: died"), "the worker died"),
        (failure("event: error"), "reported an error"),
        (failure("{\"error\": {\"message\": \"overloaded\"}}"), "off: overloaded."),
        (Step::send("[{\n  \"error\": {\n    \"message\": \"overloaded\"\n  }\n}\n]"), "off: overloaded."),
        (failure("error: not JSON at all"), "not JSON at all"),
        (failure("data: {\"message\": \"no credit\", \"code\": 402}"), "no credit"),
        (failure("data: {\"detail\": \"no credit\"}"), "no credit"),
        (failure("data: {\"choices\": [{\"error\": {\"message\": \"upstream\"}}]}"), "upstream"),
        (delta(json!({"content": [{"type": "image_url", "image_url": {"url": "x"}}]})), "image_url"),
        (delta(json!({"content": 7})), "not text"),
        (Step::send("x".repeat(5_000_000)), "over the limit"),
        (end("abort"), "abort"),
        (Step::Wait(Gate::default()), "silent for 5 s"),
    ] {
        let patience = if matches!(last, Step::Wait(_)) { "timeout_s = 5" } else { "" };
        let server = serve([stream([text("Par"), last])]);
        let run = ask(&with_server(&server, patience), "").expect(1);
        assert_has(&run.diagnostic("server-failed"), &[cause]);
        assert_eq!([&run.json()["content"], &run.json()["finish_reason"]], ["Par", "error"]);
    }
}

#[test]
fn a_refusal_gives_the_status_and_the_servers_words_but_never_the_key() {
    let refusal = |status, body: Value| Response::new(status, body.to_string());
    for (response, parts) in [
        (refusal(401, json!({"error": {"message": "Wrong key sk-secret"}})), ["401", "Wrong key [key]", "FAR_KEY"]),
        (refusal(429, json!({"error": "Slow down"})).with("retry-after", 7), ["429", "Slow down", "7 s"]),
        (Response::new(500, "It\nbroke"), ["500", "It broke", "log"]),
        (refusal(400, json!({"object": "error", "message": "Too long"})), ["400", "Too long", "new one"]),
        (Response::new(307, "").with("location", "/elsewhere"), ["307", "url", "/v1"]),
    ] {
        let server = serve([response]);
        let mut sandbox = with_server(&server, "api_key_env = 'FAR_KEY'");
        let run = ask(sandbox.set("FAR_KEY", "sk-secret"), "").expect(1);
        assert_has(&run.diagnostic("server-failed"), &parts);
        assert!(!run.stdout.contains("sk-secret") && !run.stderr.contains("sk-secret"));
        let keys: Vec<_> = server.requests().iter().map(|request| request.headers["authorization"].clone()).collect();
        assert_eq!(keys, ["Bearer sk-secret"; 2]);
    }
}

#[test]
fn a_missing_key_is_refused_before_any_request() {
    let server = serve([says("Hi")]);
    let missing = |entry| ask(&with_server(&server, entry), "").expect(1).diagnostic("server-failed");
    assert_has(&missing("api_key_env = 'FAR_KEY'"), &["FAR_KEY is not set"]);
    assert!(!missing("api_key_env = 'sk-pasted'").contains("sk-pasted"));
    assert!(server.requests().is_empty());
}

#[test]
fn a_server_with_several_models_needs_one_named() {
    let server = MockServer::start(|request| match request.method.as_str() {
        "GET" => Response::new(200, json!({"data": [{"id": "one"}, {"id": "two"}]}).to_string()),
        _ => says("Hi"),
    });
    assert_has(&ask(&with_server(&server, ""), "").expect(1).diagnostic("server-failed"), &["one, two"]);
    ask(&with_server(&server, "model = 'two'"), "").expect(0);
    assert_eq!(last_body(&server)["model"], "two");
}

#[test]
fn a_server_can_be_inspected_but_not_measured() {
    let server = serve([says("Hi")]);
    let sandbox = with_server(&server, "");
    let report = sandbox.run(&["inspect", "far", "--json"]).expect(0).json();
    assert_eq!((&report["model"], &report["context"]), (&json!(openai::MODEL), &json!(4096)));
    for line in ["score far --tokens 1,2 --json", "bench far --json", "ask -m far hi --dry-run --json"] {
        sandbox.run(&line.split(' ').collect::<Vec<_>>()).expect(1).diagnostic("input-invalid");
    }
}

#[test]
#[ignore = "needs llama-server with SmolLM2-135M-Instruct at SCONCE_TEST_SERVER, as .ci/run starts it"]
fn real_llama_server_answers() {
    let sandbox = Sandbox::new();
    let url = std::env::var("SCONCE_TEST_SERVER").expect("SCONCE_TEST_SERVER is not set");
    sandbox.write("sconce/models.toml", format!("[models.far]\nurl = '{url}'\ntemperature = 0\ntop_k = 0"));
    let ask = |prompt: &str, tokens| sandbox.run(&["ask", "-m", "far", prompt, "--max-tokens", tokens, "--json"]);

    let answer = ask("What is the capital of France? Answer in one word.", "32").expect(0).json();
    assert_has(answer["content"].as_str().unwrap(), &["Paris"]);
    assert_eq!((&answer["finish_reason"], &answer["usage"]["prompt_tokens"]), (&json!("stop"), &json!(42)));
    let cut = ask("Write a long story.", "3").expect(0).json();
    assert_eq!((&cut["finish_reason"], &cut["usage"]["completion_tokens"]), (&json!("length"), &json!(3)));
    assert_has(&ask(&"word ".repeat(20_000), "1").expect(1).diagnostic("server-failed"), &["400", "context"]);

    sandbox.write("s.json", r#"{"type": "array", "items": {"enum": ["zebra"]}, "minItems": 2, "maxItems": 2}"#);
    let bound = sandbox.run(&["ask", "-m", "far", "Hi", "--schema", "s.json"]).expect(0).json();
    assert_eq!(bound, json!(["zebra", "zebra"]));
    // SmolLM2's template has no tools, and the server would answer as if none had been sent.
    sandbox
        .run(&["ask", "-m", "far", "Hi", "--allow-tool", "files", "--json"])
        .expect(1)
        .diagnostic("tools-unsupported");
}
