//! Calls and schemas through an OpenAI-compatible server.

use serde_json::{Value, json};

use crate::support::openai::{self, call, calls, delta, end, event, reasoning, says, serve, serve_as, stream, text};
use crate::support::{MockServer, Response, Sandbox, Step};
use crate::tools::{ask, bodies, with_tools};
use crate::{assert_has, with_server};

fn piece(item: Value) -> Step {
    delta(json!({"content": null, "tool_calls": [item]}))
}

fn more(index: usize, arguments: &str) -> Step {
    piece(json!({"index": index, "id": null, "function": {"name": null, "arguments": arguments}}))
}

#[test]
fn calls_are_joined_however_a_server_cuts_them() {
    let (name, one, two) = ("mock__echo", r#"{"text":"1"}"#, r#"{"text":"2"}"#);
    let bare = |arguments: Value| json!({"function": {"name": name, "arguments": arguments}});
    let whole = json!({"tool_calls": [bare(json!(one)), bare(json!(two))]});
    let message = || Step::send(event(&json!({"choices": [{"message": whole}]})));
    let [(a, b), (c, d)] = [one.split_at(5), two.split_at(5)];
    for (form, pieces) in [
        ("in turn", vec![call(0, "x", name, ""), more(0, a), more(0, b), call(1, "y", name, c), more(1, d)]),
        ("alternating", vec![call(0, "x", name, a), call(1, "y", name, c), more(0, b), more(1, d)]),
        ("one index", vec![call(0, "x", name, one), call(0, "y", name, two)]),
        ("one index, in pieces", vec![call(3, "x", name, ""), more(3, one), call(3, "y", name, ""), more(3, two)]),
        ("one id", vec![call(0, "x", name, one), call(1, "x", name, two)]),
        ("no index or id, and objects", vec![piece(bare(json!({"text": "1"}))), piece(bare(json!({"text": "2"})))]),
        (
            "repeated names",
            vec![call(0, "x", name, a), call(0, "x", name, b), call(0, "x", name, ""), call(1, "y", name, two)],
        ),
        ("a name in pieces", vec![call(0, "x", "mock__", ""), call(0, "", "echo", one), call(1, "y", name, two)]),
        ("not streamed", vec![message()]),
        ("streamed and repeated", vec![call(0, "x", name, one), call(1, "y", name, two), message()]),
    ] {
        let server = serve([stream(pieces).then(end("stop")), says("Done")]);
        let (sandbox, mock) = with_tools(&server);
        assert_eq!(ask(&sandbox, "--allow-tool mock --no-save").expect(0).stdout, "Done", "{form}");
        let received: Vec<_> = mock.calls().into_iter().map(|(_, arguments)| arguments.to_string()).collect();
        assert_eq!(received, [one, two], "{form}");
        let messages = &bodies(&server)[1]["messages"];
        let ids = [0, 1].map(|index| &messages[1]["tool_calls"][index]["id"]);
        assert!(ids[0] != ids[1] && ids == [2, 3].map(|index| &messages[index]["tool_call_id"]), "{form}");
    }
}

#[test]
fn a_cut_or_malformed_call_is_shown_and_never_run() {
    let echo = |arguments| call(0, "x", "mock__echo", arguments);
    for (first, last, shown, reason) in [
        (echo(r#"{"text": "a"#), end("length"), r#"{"text": "a"#, "ended before"),
        (echo(""), end("length"), "mock__echo", "ended before"),
        (echo(r#"{"text": "a"#), Step::send(""), r#"{"text": "a"#, "ended before"),
        (echo(r#"{"text": "a"#), end("tool_calls"), r#"{"text": "a"#, "not JSON"),
        (echo(r#"{"text": 123456789012345678901234}"#), end("tool_calls"), "123456789012345678901234", "digits"),
        (echo("[1]"), end("tool_calls"), "[1]", "not a JSON object"),
        (call(0, "x", "mock__add", "{}"), end("tool_calls"), "mock__add {}", "no tool named mock__add"),
    ] {
        let (server, flags) = (serve([stream([first, last])]), "--allow-tool mock__echo --no-save --json");
        let (sandbox, mock) = with_tools(&server);
        let run = ask(&sandbox, flags).expect(1);
        assert_has(&run.diagnostic("call-broken"), &[reason]);
        assert_has(run.json()["broken_calls"][0]["text"].as_str().unwrap(), &[shown]);
        assert!(run.stderr.contains(shown) && mock.calls().is_empty(), "{run:?}");
    }
    let server = serve([stream([echo(r#"{"text": "a"}"#), end("length")])]);
    let (sandbox, mock) = with_tools(&server);
    let run = ask(&sandbox, "--allow-tool mock --json").expect(1);
    assert!(run.json()["rounds"][0]["calls"][0]["status"] == "not-run" && mock.calls().is_empty(), "{run:?}");

    let server = serve([stream([end("tool_calls")])]);
    assert_has(&ask(&with_server(&server, ""), "--json").expect(1).diagnostic("server-failed"), &["sent no call"]);
}

#[test]
fn reasoning_and_its_signature_go_back_with_the_call() {
    let detail = |detail: Value| delta(json!({"reasoning_details": [detail]}));
    let round = stream([
        reasoning("Hmm"),
        detail(json!({"type": "reasoning.text", "index": 0, "text": "H"})),
        detail(json!({"type": "reasoning.text", "index": 0, "text": "mm", "signature": "abc"})),
        call(0, "x", "mock__echo", r#"{"text": "1"}"#),
        end("tool_calls"),
    ]);
    for (owner, key) in [("someone", "reasoning_content"), ("library", "reasoning")] {
        let server = serve_as(owner, [round.clone(), says("Done")]);
        ask(&with_tools(&server).0, "--allow-tool mock --no-save").expect(0);
        let message = &bodies(&server)[1]["messages"][1];
        let details = json!([{"type": "reasoning.text", "index": 0, "text": "Hmm", "signature": "abc"}]);
        assert_eq!((&message[key], &message["reasoning_details"]), (&json!("Hmm"), &details));
    }
}

#[test]
fn a_server_that_takes_no_tools_is_named() {
    let words = "\"auto\" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set";
    let server = serve([Response::new(400, json!({"message": words}).to_string())]);
    let run = ask(&with_tools(&server).0, "--allow-tool mock --json").expect(1);
    assert_has(&run.diagnostic("tools-unsupported"), &["refuses tools", words]);

    for (card, path, details) in [
        (json!({"owned_by": "llamacpp"}), "/props", json!({"chat_template_caps": {"supports_tools": false}})),
        (json!({"owned_by": "library"}), "/api/show", json!({"capabilities": ["completion"]})),
        (json!({"supported_parameters": ["temperature"]}), "/none", json!({})),
    ] {
        let mut models = json!({"data": [card]});
        models["data"][0]["id"] = json!(openai::MODEL);
        let server = MockServer::start(move |request| match request.path.as_str() {
            "/v1/models" => Response::new(200, models.to_string()),
            asked if asked == path => Response::new(200, details.to_string()),
            _ => says("Made up"),
        });
        ask(&with_tools(&server).0, "--allow-tool mock --json").expect(1).diagnostic("tools-unsupported");
        assert!(bodies(&server).is_empty());
    }
}

fn write_schema(sandbox: &Sandbox) -> Value {
    let schema = json!({"type": "object", "properties": {"z": {"type": "integer"}, "a": {}}, "required": ["z"]});
    sandbox.write("s.json", schema.to_string());
    schema
}

#[test]
fn a_schema_goes_to_the_server_and_stays_with_its_conversation() {
    let server = serve([says(r#"{"a": 1, "z": 2}"#)]);
    let sandbox = with_server(&server, "system = 'Brief.'");
    let schema = write_schema(&sandbox).to_string();
    assert_eq!(ask(&sandbox, "--schema s.json").expect(0).json(), json!({"a": 1, "z": 2}));
    sandbox.write("s.json", r#"{"properties": {"b": {}, "a": {}}}"#);
    assert_has(&ask(&sandbox, "-c").expect(0).stderr, &["schema is s.json"]);
    for flags in ["-c --schema s.json", "-c", "-c --schema off", "-c"] {
        ask(&sandbox, flags).expect(0);
    }
    let bodies = bodies(&server);
    let sent: Vec<_> = bodies.iter().map(|body| body["response_format"]["json_schema"]["schema"].to_string()).collect();
    let second = r#"{"properties":{"b":{},"a":{}}}"#;
    assert_eq!(sent, [&schema, &schema, second, second, "null", "null"]);
    assert_has(bodies[0]["messages"][0]["content"].as_str().unwrap(), &["Brief.", &schema]);
}

#[test]
fn an_answer_that_breaks_the_schema_fails_and_stays_off_standard_output() {
    for (answer, ending, cause) in [
        (r#"{"z": "2"}"#, "stop", "the value at /z is not of the type"),
        (r#"{"a": 1}"#, "stop", "lacks the required property"),
        ("```json\n{\"z\": 2}\n```", "stop", "Markdown fence"),
        (r#"{"z": 2}"#, "length", "cut short"),
    ] {
        let server = serve([stream([text(answer), end(ending)])]);
        let sandbox = with_server(&server, "");
        write_schema(&sandbox);
        let run = ask(&sandbox, "--schema s.json --no-save").expect(1);
        assert_eq!(run.stdout, "");
        assert_has(&run.stderr, &["answer-invalid", cause, answer]);
    }
}

#[test]
fn with_tools_the_schema_binds_only_a_request_that_cannot_call() {
    let server = serve([calls(&[("mock__add", json!({"a": 1, "b": 1}))]), says("It is 2."), says(r#"{"z": 2}"#)]);
    let (sandbox, _mock) = with_tools(&server);
    write_schema(&sandbox);
    assert_eq!(ask(&sandbox, "--allow-tool mock --schema s.json").expect(0).json(), json!({"z": 2}));
    // The server repeats its last reply, which is valid at once.
    assert_eq!(ask(&sandbox, "--allow-tool mock --schema s.json").expect(0).json(), json!({"z": 2}));
    let bound = |body: &Value| (body["response_format"].is_object(), body["tool_choice"] == "none");
    let sent: Vec<_> = bodies(&server).iter().map(bound).collect();
    assert_eq!(sent, [(false, false), (false, false), (true, true), (false, false)]);
}

#[test]
fn the_model_is_told_of_a_broken_call_beside_a_good_one() {
    let both =
        stream([call(0, "x", "mock__echo", "[1]"), call(1, "y", "mock__echo", r#"{"text": "a"}"#), end("tool_calls")]);
    let server = serve([both, says("Done.")]);
    let (sandbox, _mock) = with_tools(&server);
    ask(&sandbox, "--allow-tool mock --no-save").expect(0);
    assert_has(bodies(&server)[1]["messages"][2]["content"].as_str().unwrap(), &["was malformed, and was not run"]);
}
