//! `mcp.json`, as people copy and save it.

use crate::*;

/// A toolbox that has read this file, and started nothing.
fn reading(file: impl AsRef<[u8]>) -> Bench {
    let sandbox = Sandbox::new();
    sandbox.write("sconce/mcp.json", file);
    Bench::start(sandbox, Some(&["files"]))
}

fn origins(bench: &Bench) -> Vec<String> {
    bench.servers[3..].iter().map(|server| format!("{}: {}", server.name, server.origin)).collect()
}

#[test]
fn the_shapes_of_other_programs_are_read() {
    let plain = r#"{"mcpServers": {"time": {"command": "uvx", "args": ["server", "--port", "80"]}}}"#;
    let utf16: Vec<u8> = format!("\u{feff}{plain}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let others = [
        plain,
        &format!("```json\n{plain}\n```"),
        r#"{"servers": {"time": {"type": "stdio", "command": "uvx", "args": ["server", "--port", 80]}}, "inputs": []}"#,
        r#"{"mcp": {"servers": {"time": {"command": "uvx server --port '80'"}}}}"#,
        r#"{"time": {"command": "uvx", "args": ["server", "--port", "${NO_SUCH_VARIABLE:-80}"], "env": null}}"#,
        r#""mcpServers": {"time": {"command": "uvx", "args": ["server", "--port", "${PORT}"], "env": {"PORT": 80}}}"#,
        "\u{feff}// Mine\r\n{\"mcpServers\": {/* a */ \"time\": {\"command\": \"uvx\", \"args\": [\"server\", \"--port\", \"80\",],},}}",
    ];
    for file in others.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
        let bench = reading(file);
        assert_eq!((origins(&bench), bench.diagnostics), (vec!["time: uvx server --port 80".to_owned()], vec![]));
    }
    assert_eq!(reading(" \n").diagnostics, []);
}

#[test]
fn a_mistake_in_the_file_is_placed() {
    for (file, expected) in [
        (
            "{\"mcpServers\": {\n\"a\": {\"command\": \"x\", \"args\": [\"a\" \"b\"]}}}",
            &["mcp.json:2", "not valid JSON"][..],
        ),
        ("{\"mcpServers\": {\n\n\"a\": {\"command\": \"C:\\Users\\x\"}}}", &["mcp.json:3", "backslash"]),
        ("{\"mcpServers\": {“a”: {}}}", &["curly quotes"]),
        ("[]", &["not a JSON object"]),
        ("{\n\"mcpservers\": {\"a\": {}}}", &["mcp.json:2", "Did you mean mcpServers?"]),
        (
            "{\"mcpServers\": {\"a\": {\"command\": \"x\"},\n\"a\": {\"command\": \"y\"}}}",
            &["mcp.json:2", "earlier server"],
        ),
        (&" ".repeat(1_000_001), &["over the limit"]),
    ] {
        assert_has(&reading(file).told(Code::SettingsInvalid), expected);
    }
}

#[test]
fn an_entry_that_cannot_be_used_says_why() {
    let url = "http://127.0.0.1:9/mcp";
    for (entry, expected) in [
        (json!({"type": "sse", "url": url}), "old HTTP+SSE transport"),
        (json!({"type": "ws", "url": url}), "its type must be"),
        (json!({"args": ["x"]}), "neither a command nor a url"),
        (json!({"command": "true", "url": url}), "both a command and a url"),
        (json!({"command": "true", "args": "-y x"}), "args must be a list"),
        (json!({"command": "true", "disabled": "true"}), "disabled must be true or false"),
        (json!({"command": "true", "env": {"A": "${env:NO_SUCH_VARIABLE}"}}), "NO_SUCH_VARIABLE, which is not set"),
        (json!({"command": "true", "env": {"A": "${input:key}"}}), "does not ask for inputs"),
        (json!({"url": "localhost:9/mcp"}), "starts with http://"),
        (json!({"url": url, "headers": {"X-Note": "a\r\nHost: b"}}), "HTTP does not allow"),
    ] {
        assert_has(&Bench::with(entry).failure(), &[expected]);
    }
}

/// The server is only read, and not started.
#[test]
fn a_secret_for_another_machine_needs_https() {
    let entry =
        |url: &str, allows: bool| json!({"url": url, "headers": {"X-Api-Key": "a-secret"}, "allowHttp": allows});
    let servers = json!({"a": entry("http://mcp.test", false), "b": entry("http://mcp.test", true), "c": entry("https://mcp.test", false)});
    let expected = ["a: an entry that cannot be used", "b: http://mcp.test", "c: https://mcp.test"];
    assert_eq!(origins(&reading(servers.to_string())), expected);
}

#[test]
fn keys_without_effect_are_reported_and_approve_nothing() {
    let mock = Mock::new();
    let mut entry = mock.entry();
    let more =
        json!({"evn": {"A": "b"}, "autoApprove": ["echo"], "alwaysAllow": [], "timeout": 60, "disabledTools": ["die"]});
    entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let bench = Bench::with(entry);
    let told: Vec<_> = bench.diagnostics.iter().map(|it| format!("{} {}", it.message, it.hint)).collect();
    assert_eq!(told.len(), 3, "{told:?}");
    assert_has(&told.join("\n"), &["mock.evn is ignored", "mock.autoApprove is ignored. sconce asks", "tool_seconds"]);
    assert_eq!((bench.offered().len(), bench.offered().contains(&"mock__die".to_owned())), (5, false));
}

#[test]
fn a_server_runs_in_the_working_folder_only_if_its_entry_says_so() {
    let script = r#"echo "in $(basename "$PWD"), given $(basename "$0")" >&2"#;
    for (cwd, argument, expected) in [
        (Value::Null, ".", "in sconce, given work"),
        (json!("${workspaceFolder}"), "${env:CARGO_PKG_NAME}", "in work, given sconce"),
        (json!("../work"), ".", "in work, given ."),
    ] {
        let entry = json!({"command": "sh", "args": ["-c", script, argument], "cwd": cwd});
        assert_has(&Bench::with(entry).failure(), &[expected]);
    }
}
