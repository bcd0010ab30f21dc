//! `ask` with tools and schemas, and what the history keeps of calls.

use serde_json::{Value, json};

use crate::support::mcp::Mock;
use crate::support::openai::{call, calls, end, says, serve, stream, text};
use crate::support::{Finished, MockServer, Sandbox, smollm2};
use crate::{assert_has, interrupt, with_server};

/// A sandbox with the model `far` on this server, and the MCP server `mock`.
pub fn with_tools(server: &MockServer) -> (Sandbox, Mock) {
    let (sandbox, mock) = (with_server(server, ""), Mock::new());
    mock.install(&sandbox);
    (sandbox, mock)
}

fn arguments(flags: &str) -> Vec<&str> {
    ["ask", "-m", "far", "hi"].into_iter().chain(flags.split_whitespace()).collect()
}

pub fn ask(sandbox: &Sandbox, flags: &str) -> Finished {
    sandbox.run(&arguments(flags))
}

/// The bodies of the requests for replies.
pub fn bodies(server: &MockServer) -> Vec<Value> {
    server.requests().iter().filter(|it| it.path.ends_with("/completions")).map(|it| it.json()).collect()
}

fn last_messages(server: &MockServer) -> Value {
    bodies(server).pop().unwrap()["messages"].take()
}

fn echo(text: &str) -> (&'static str, Value) {
    ("mock__echo", json!({"text": text}))
}

#[test]
fn only_the_answer_is_printed_and_the_calls_are_shown_beside_it() {
    let round = stream([text("Let me see."), call(0, "x", "mock__echo", r#"{"text": "pong"}"#), end("tool_calls")]);
    let server = serve([round.clone(), says("Done"), round, calls(&[("mock__fail", json!({}))]), says("Done")]);
    let (sandbox, mock) = with_tools(&server);
    let run = ask(&sandbox, "--allow-tool mock").expect(0);
    assert_eq!(run.stdout, "Done");
    assert_has(&run.stderr, &["Let me see.", r#"Calling mock__echo {"text":"pong"}"#, "Result: pong"]);
    let function = json!({"name": "mock__echo", "arguments": r#"{"text":"pong"}"#});
    let sent = json!([
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "Let me see.", "tool_calls": [{"id": "x", "type": "function", "function": function}]},
        {"role": "tool", "content": "pong", "tool_call_id": "x"},
    ]);
    assert_eq!(last_messages(&server), sent);
    assert!(!mock.is_running());

    let json = ask(&sandbox, "--allow-tool mock --json").expect(0).json();
    let first =
        json!({"id": "x", "name": "mock__echo", "arguments": {"text": "pong"}, "status": "done", "result": "pong"});
    assert_eq!(json["rounds"][0], json!({"content": "Let me see.", "reasoning_content": "", "calls": [first]}));
    assert_eq!(json["rounds"][1]["calls"][0]["status"], "failed");
    assert_eq!([&json["content"], &json["finish_reason"]], ["Done", "stop"]);
    assert_eq!(json["usage"], json!({"prompt_tokens": 33, "completion_tokens": 21}));
}

#[test]
fn only_what_a_flag_names_is_offered_or_run() {
    let server = serve([calls(&[echo("a")])]);
    let (sandbox, mock) = with_tools(&server);
    for (flags, offered) in [("", json!(null)), ("--allow-tool mock__add", json!("mock__add"))] {
        assert_has(&ask(&sandbox, flags).expect(1).stderr, &["call-broken", "no tool named mock__echo"]);
        let tools = &bodies(&server).pop().unwrap()["tools"];
        assert_eq!((&tools[0]["function"]["name"], &tools[1]), (&offered, &Value::Null));
    }
    for (wrong, meant) in [("mok", "mock?"), ("mock__ehco", "mock__echo?")] {
        assert_has(&ask(&sandbox, &format!("--allow-tool {wrong}")).expect(1).stderr, &[wrong, meant]);
    }
    assert!(mock.calls().is_empty() && bodies(&server).len() == 2);
}

#[test]
fn the_limit_of_rounds_speaks_and_fails() {
    let server = serve([calls(&[echo("a")])]);
    let (sandbox, mock) = with_tools(&server);
    let run = ask(&sandbox, "--allow-tool mock --max-rounds 2 --json").expect(1);
    assert_has(&run.diagnostic("reply-cut"), &["2 rounds", "--max-rounds"]);
    let json = run.json();
    let facts = [&json["finish_reason"], &json["cut_by"], &json["rounds"][2]["calls"][0]["status"]];
    assert_eq!((facts, mock.calls().len()), ([&json!("length"), &json!("max-rounds"), &json!("not-run")], 2));
}

#[test]
fn after_a_kill_or_an_interruption_no_call_runs_again_and_the_model_is_told_the_truth() {
    for is_killed in [true, false] {
        let server = serve([calls(&[("mock__hang", json!({})), echo("later")]), says("Done")]);
        let (sandbox, mock) = with_tools(&server);
        let mut child = sandbox.command(&arguments("--allow-tool mock")).spawn().unwrap();
        mock.wait_for_call();
        if is_killed {
            child.kill().unwrap();
            child.wait().unwrap();
        } else {
            assert_has(&interrupt(child).expect(130).stderr, &["Stopped"]);
        }
        ask(&sandbox, "-c --allow-tool mock").expect(0);
        let messages = last_messages(&server);
        let result = |index: usize| messages[index]["content"].as_str().unwrap();
        assert_eq!(result(2).contains("was started, but the program ended"), is_killed, "{messages}");
        assert_has(result(3), &["was not run"]);
        assert_eq!(mock.calls().len(), 1);
    }
}

#[test]
fn calls_are_searched_exported_read_back_and_erased() {
    let server = serve([calls(&[("mock__add", json!({"a": 470_000, "b": 1100})), echo("``` zebra")]), says("Done")]);
    let (sandbox, _mock) = with_tools(&server);
    ask(&sandbox, "--allow-tool mock").expect(0);
    for word in ["470000", "471100", "mock__add"] {
        assert_has(&sandbox.run(&["history", "search", word]).expect(0).stdout, &[word]);
    }
    let markdown = sandbox.run(&["history", "export", "last"]).expect(0).stdout;
    assert_has(&markdown, &["Call of mock__add", "\"a\": 470000", "471100", "````\n``` zebra\n````", "Done"]);

    sandbox.run(&["history", "export", "last", "out.json"]).expect(0);
    assert_eq!(ask(&sandbox, "--messages out.json --json").expect(0).json()["diagnostics"], json!([]));
    let read_back = last_messages(&server);
    ask(&sandbox, "-c").expect(0);
    assert_eq!((read_back.as_array().unwrap().len(), &read_back), (6, &last_messages(&server)));

    assert!(!sandbox.files_holding("zebra").is_empty());
    sandbox.run(&["history", "delete", "last"]).expect(0);
    assert_eq!(sandbox.files_holding("zebra"), [""; 0]);
}

#[test]
fn a_model_without_tools_is_refused_them_and_reads_earlier_calls_as_text() {
    let server = serve([calls(&[echo("pong")]), says("Done")]);
    let (sandbox, _mock) = with_tools(&server);
    ask(&sandbox, "--allow-tool mock").expect(0);
    let model = smollm2();
    let ask = |flags: &[&str]| {
        sandbox.run(&[&["ask", "-c", "More", "--json", "-m", model.to_str().unwrap()], flags].concat())
    };
    let run = ask(&["--dry-run"]).expect(0);
    run.diagnostic("calls-as-text");
    let retold =
        "Result of mock__echo with {\"text\":\"pong\"}:\n```\npong\n```<|im_end|>\n<|im_start|>assistant\nDone";
    assert_has(run.json()["prompt"].as_str().unwrap(), &[retold]);
    ask(&["--max-tokens", "1"]).expect(0).diagnostic("calls-as-text");
    ask(&["--allow-tool", "mock"]).expect(1).diagnostic("tools-unsupported");
    ask(&["--allow-tool", "mock", "--dry-run"]).expect(1).diagnostic("tools-unsupported");
}

#[test]
fn messages_with_calls_are_read_in_the_usual_forms_and_faults_are_named() {
    let server = serve([says("Done")]);
    let sandbox = with_server(&server, "");
    let ask = |later: Value| {
        let messages = [&[json!({"role": "user", "content": "hi"})], &later.as_array().unwrap()[..]].concat();
        sandbox.write("m.json", json!(messages).to_string());
        sandbox.run(&["ask", "-m", "far", "--messages", "m.json", "--json"])
    };
    let call = |id: &str, arguments: Value| json!({"id": id, "function": {"name": "f", "arguments": arguments}});
    let calling = |calls: Value| json!({"role": "assistant", "content": null, "tool_calls": calls});
    let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "name": "f", "content": "R"});

    let without_ids = calling(json!([call("", json!({"x": 1})), call("", json!(""))]));
    assert_eq!(ask(json!([without_ids, result(""), result("")])).expect(0).json()["diagnostics"], json!([]));
    let sent = last_messages(&server);
    for (index, arguments) in [(0, r#"{"x":1}"#), (1, "{}")] {
        let call = &sent[1]["tool_calls"][index];
        assert!(call["function"]["arguments"] == arguments && call["id"] == sent[2 + index]["tool_call_id"], "{sent}");
    }

    let one = calling(json!([call("a", json!("{}"))]));
    for (messages, fault) in [
        (json!([result("a")]), "Message 2 is a tool's result, and no call"),
        (json!([one]), "Call 1 of message 2, of f, is not followed by its result"),
        (json!([one, result("b")]), "Message 3 answers the call \"b\""),
        (json!([one, result("a"), result("a")]), "Message 4 is a second result"),
        (json!([calling(json!([call("a", json!("{}")), call("a", json!("{}"))]))]), "two calls with the id"),
        (json!([calling(json!([call("a", json!("{'x': 1}"))])), result("a")]), "its arguments are not JSON"),
        (json!([calling(json!([call("a", json!("[]"))])), result("a")]), "not a JSON object"),
        (json!([calling(json!([{"id": "a"}])), result("a")]), "no \"name\""),
        (json!([{"role": "user", "content": "", "tool_calls": [call("a", json!("{}"))]}]), "not assistant"),
    ] {
        assert_has(&ask(messages).expect(1).diagnostic("input-invalid"), &["m.json", fault]);
    }
}

#[test]
fn a_bad_schema_file_is_refused_before_any_request() {
    let server = serve([says("{}")]);
    let sandbox = with_server(&server, "");
    for (text, cause) in [
        ("", "it is empty"),
        ("{// a note\n}", "JSON has no comments"),
        ("[1]", "a schema is an object"),
        (r#"{"type": "array", "uniqueItems": true}"#, "uniqueItems"),
    ] {
        sandbox.write("s.json", text);
        assert_has(&ask(&sandbox, "--schema s.json").expect(1).stderr, &["s.json", cause]);
    }
    assert!(server.requests().is_empty());
    let utf16: Vec<u8> = "\u{feff}{\r\n\"type\": \"object\"}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    sandbox.write("s.json", utf16);
    assert_eq!(ask(&sandbox, "--schema s.json").expect(0).stdout, "{}");
}

#[test]
fn a_local_answer_obeys_its_schema_or_is_not_printed() {
    let (sandbox, model) = (Sandbox::new(), smollm2());
    sandbox.write("s.json", r#"{"type": "integer", "minimum": 1000, "maximum": 9999}"#);
    let ask = |tokens| {
        sandbox.run(&["ask", "-m", model.to_str().unwrap(), "Hi", "--schema", "s.json", "--max-tokens", tokens])
    };
    assert!((1000..=9999).contains(&ask("30").expect(0).json().as_i64().unwrap()));
    // The first digits are JSON too.
    let cut = ask("2").expect(1);
    assert_eq!(cut.stdout, "");
    assert_has(&cut.stderr, &["schema-unmet"]);
}
