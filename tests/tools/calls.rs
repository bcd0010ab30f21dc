//! The tools of a server that works: their list, their names and their results.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use support::mcp::tool;

use crate::*;

fn listing(tools: Vec<Value>) -> Act {
    Act::Result(json!({"tools": tools}))
}

#[test]
fn a_stdio_server_is_listed_called_and_ended() {
    let mock = Mock::new();
    let mut bench = Bench::with(mock.entry());
    assert_eq!(bench.offered()[..2], ["mock__echo", "mock__add"]);
    assert_eq!(bench.done("mock__echo", json!({"text": "né\n\"x\""})), "né\n\"x\"");
    assert_eq!(bench.failed("mock__fail", json!({})), "It went wrong.");
    assert_has(&bench.failed("mock__absent", json!({})), &["no such tool"]);
    assert_eq!(mock.calls(), [("echo".into(), json!({"text": "né\n\"x\""})), ("fail".into(), json!({}))]);
    assert_eq!(bench.diagnostics, []);
    assert!(mock.is_running());
    bench.close();
    wait_until_gone(&mock.processes());
}

/// The messages are those of the specification of 2026-07-28.
#[test]
fn a_server_without_the_handshake_is_discovered_and_subscribed_to() {
    let subscription = std::sync::Mutex::new(Value::Null);
    let has_changed = AtomicBool::new(false);
    let mock = Mock::scripted(move |message| {
        let version = &message["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"];
        let mut subscription = subscription.lock().unwrap();
        let notice = |method: &str, id: &Value, mut params: Value| {
            params["_meta"] = json!({"io.modelcontextprotocol/subscriptionId": id});
            Act::Send(json!({"jsonrpc": "2.0", "method": method, "params": params}))
        };
        Some(match message["method"].as_str()? {
            _ if version != "2026-07-28" => vec![Act::Error(-32601, "Method not found")],
            "server/discover" => vec![Act::Result(json!({
                "resultType": "complete", "supportedVersions": ["2026-07-28"], "ttlMs": 0, "cacheScope": "private",
                "capabilities": {"tools": {"listChanged": true}},
            }))],
            "subscriptions/listen" => {
                *subscription = message["id"].clone();
                let accepted = json!({"notifications": {"toolsListChanged": true}});
                vec![notice("notifications/subscriptions/acknowledged", &subscription, accepted)]
            }
            "tools/list" => vec![listing(vec![tool(if has_changed.load(SeqCst) { "new" } else { "old" }, &[])])],
            "tools/call" if message["params"]["requestState"] != "half" => {
                vec![Act::Result(json!({"resultType": "input_required", "requestState": "half"}))]
            }
            "tools/call" => {
                has_changed.store(true, SeqCst);
                vec![notice("notifications/tools/list_changed", &subscription, json!({})), Act::text("whole")]
            }
            _ => return None,
        })
    });
    let mut bench = Bench::with(mock.entry());
    let listings = || mock.messages().iter().filter(|it| it["method"] == "tools/list").count();
    support::wait_until("the list is read after subscribing", || listings() == 2);
    assert_eq!(bench.done("mock__old", json!({})), "whole");
    bench.until(|bench| bench.offered() == ["mock__new"]);
    assert_eq!(bench.diagnostics, []);
    wait_until_gone(&mock.processes()[..1]);
}

#[test]
fn pages_are_joined_names_made_valid_and_malformed_tools_named() {
    let long = "long".repeat(30);
    let mock = Mock::scripted(move |message| {
        let page = match (message["method"].as_str()?, message["params"]["cursor"].as_str()) {
            ("tools/list", None) => {
                json!({"tools": [tool("a.b", &[]), tool("a_b", &[]), tool("a_b", &[])], "nextCursor": "2"})
            }
            ("tools/list", Some(_)) => json!({"tools": [
                tool(&(long.clone() + "1"), &[]), tool(&(long.clone() + "2"), &[]), tool("天气 now", &[]),
                {"name": "bare"}, {"name": "wrong", "inputSchema": {"type": "string"}}, 7,
            ]}),
            ("tools/call", _) => return Some(vec![Act::text(message["params"]["name"].as_str()?)]),
            _ => return None,
        };
        Some(vec![Act::Result(page)])
    });
    let mut bench = Bench::configured(json!({"My  server__1_": mock.entry()}), "");
    assert_has(&bench.told(Code::ToolIgnored), &["a_b (its name is taken)", "wrong (its inputSchema", "no name"]);
    let names = bench.offered();
    let is_valid =
        |name: &String| name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    assert!(names.iter().all(is_valid), "{names:?}");
    assert_eq!(names[1], "My--server_1__a_b");
    let reached: Vec<_> = names.iter().map(|name| bench.done(name, json!({})).replace("long", "")).collect();
    assert_eq!(reached, ["a.b", "a_b", "1", "2", "天气 now", "bare"]);
    assert_eq!(bench.servers[3].tools[5].tool.parameters, json!({"type": "object", "properties": {}}));
}

#[test]
fn a_changed_definition_cancels_an_approval_and_a_call_that_was_shown() {
    let has_changed = AtomicBool::new(false);
    let mock = Mock::scripted(move |message| match message["method"].as_str()? {
        "tools/list" if has_changed.load(SeqCst) => {
            Some(vec![listing(vec![tool("echo", &[("text", "string")]), tool("add", &[("secret", "string")])])])
        }
        "tools/call" if !has_changed.swap(true, SeqCst) => {
            Some(vec![Act::Notify("notifications/tools/list_changed"), Act::text("changed")])
        }
        _ => None,
    });
    let mut bench = Bench::with(mock.entry());
    let key = |bench: &mut Bench, name, a: u32| bench.preview(name, json!({"a": a})).unwrap().scope_key;
    let [echo, add] = ["mock__echo", "mock__add"].map(|name| key(&mut bench, name, 1));
    assert_ne!(echo, add);
    bench.done("mock__echo", json!({}));
    bench.until(|bench| bench.offered().len() == 2);
    assert_has(&bench.failed("mock__add", json!({"a": 1})), &["not run", "definition has changed"]);
    assert_eq!(mock.calls().len(), 1);
    assert_eq!(key(&mut bench, "mock__echo", 2), echo);
    assert_ne!(key(&mut bench, "mock__add", 1), add);
}

#[test]
fn what_is_not_text_is_told() {
    let mock = Mock::scripted(|it| {
        (it["method"] == "tools/call").then(|| vec![Act::Result(it["params"]["arguments"].clone())])
    });
    let mut bench = Bench::with(mock.entry());
    let text = |text: &str| json!({"type": "text", "text": text});
    let content = json!([
        text("Here:"),
        {"type": "image", "mimeType": "image/png", "data": "AAAA".repeat(1000)},
        {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"},
        {"type": "resource", "resource": {"uri": "note://a", "text": "A note."}},
        {"type": "resource", "resource": {"uri": "note://b", "mimeType": "application/pdf", "blob": "AAAA"}},
        {"type": "resource_link", "uri": "note://c", "name": "c"},
    ]);
    let result = bench.done("mock__echo", json!({"content": content}));
    assert!(result.starts_with("Here:\nnote://a:\nA note.\nLink to note://c (c)\n["), "{result}");
    for told in [result, bench.told(Code::ToolIgnored)] {
        assert_has(&told, &["left out", "a picture (image/png, 3", "audio/wav", "note://b (application/pdf"]);
    }
    for (content, structured, expected) in [
        (json!([]), json!({"n": 1}), r#"{"n":1}"#),
        (json!([text("{ \"n\": 1 }")]), json!({"n": 1}), "{ \"n\": 1 }"),
        (json!([text("5")]), json!({"result": 5}), "5"),
        (json!([text("a"), text("b")]), json!({"result": ["a", "b"]}), "a\nb"),
        (json!([text("Found.")]), json!({"n": 1}), "Found.\n{\"n\":1}"),
    ] {
        assert_eq!(bench.done("mock__echo", json!({"content": content, "structuredContent": structured})), expected);
    }
    assert_eq!(bench.done("mock__echo", json!({"content": []})), "[The result is empty.]");
    bench.failed("mock__echo", json!({"content": [{"type": "hologram"}]}));
    assert_has(&bench.told(Code::ToolServerFailed), &["form"]);
}

#[test]
fn a_long_result_is_cut_at_the_limit_or_at_the_room_in_the_context() {
    let mock = Mock::new();
    let mut bench = Bench::configured(json!({"mock": mock.entry()}), "tool_result_kb = 2");
    assert_eq!(bench.done("mock__big", json!({"bytes": 2000})).len(), 2000);
    assert_eq!(bench.diagnostics, []);
    let result = bench.done("mock__echo", json!({"text": format!("first {} last", "é".repeat(5000))}));
    assert!(result.starts_with("first é") && result.len() < 2100);
    assert_has(&result, &["é last\n[The result was cut at 2", "It had 11 kB"]);
    assert_has(&bench.told(Code::ToolResultCut), &["mock__echo", "tool_result_kb"]);

    bench.toolbox.run(call("mock__big", json!({"bytes": 2000})), Some(500));
    assert!(bench.finish().text.len() < 620);
    assert_has(&bench.told(Code::ToolResultCut), &["room in the context"]);
}

#[test]
fn a_cancelled_or_late_call_is_withdrawn_and_the_server_goes_on() {
    let mock =
        Mock::scripted(|it| (it["params"]["name"] == "hang").then(|| vec![Act::shell("echo 'Sign in first.' >&2")]));
    let mut bench = Bench::with(mock.entry());
    let control = bench.begin("mock__hang", json!({}));
    mock.wait_for_call();
    control.cancel();
    assert_eq!(bench.finish().status, CallStatus::Cancelled);
    mock.wait_for("notifications/cancelled");
    assert_eq!(bench.done("mock__add", json!({"a": 2, "b": 3})), "5");

    bench.sandbox.write("sconce/config.toml", "tool_seconds = 0.2");
    bench.toolbox.reload();
    assert_has(&bench.failed("mock__hang", json!({})), &["stopped after 0.2 s"]);
    assert_has(&bench.told(Code::ToolTimedOut), &["Sign in first.", "tool_seconds"]);
    assert_eq!((mock.processes().len(), &bench.server("mock").state), (1, &ServerState::Ready));
}
