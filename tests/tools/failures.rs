//! Stdio servers that do not start, hang, flood or die, and what is left of them.

use support::mcp::tool;

use crate::*;

fn script(text: &str) -> Value {
    json!({"command": "sh", "args": ["-c", text]})
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let node =
        r"printf 'Error: Cannot find module \033[1mx\033[0m\n' >&2; yes '    at f (a.js)' | head -n 20 >&2; exit 1";
    for (entry, expected) in [
        (json!({"command": "no-such-program-here"}), &["no-such-program-here, was not found"][..]),
        (json!({"command": "./mcp.json"}), &["could not run", "Permission denied"]),
        (json!({"command": "sh", "cwd": "absent"}), &["absent, is not a folder"]),
        (script(node), &["exit status 1", "Its last words: Error: Cannot find module x |"]),
        (script("echo 'Usage: server PATH'"), &["exit status 0", "Usage: server PATH"]),
        (script("kill -9 $$"), &["SIGKILL"]),
    ] {
        assert_has(&Bench::with(entry).failure(), expected);
    }
    let refuses = Mock::scripted(|it| {
        Some(vec![Act::Error(-32000, if it["method"] == "initialize" { "No licence" } else { "What?" })])
    });
    assert_has(&Bench::with(refuses.entry()).failure(), &["refused to start: No licence."]);
}

#[test]
fn a_server_that_hangs_is_ended_and_holds_no_other_up() {
    let (silent, sound) = (Mock::answering("initialize", Vec::new()), Mock::new());
    let sandbox = Sandbox::new();
    sandbox
        .write("sconce/mcp.json", json!({"mcpServers": {"silent": silent.entry(), "mock": sound.entry()}}).to_string());
    let mut bench = Bench::start(sandbox, Some(&[]));
    bench.toolbox = Toolbox::start(places(&bench.sandbox), None);
    bench.until(|bench| !bench.offered().is_empty());
    assert_eq!(bench.done("mock__add", json!({"a": 1, "b": 1})), "2");
    assert_eq!(bench.server("silent").state, ServerState::Starting);
    silent.wait_for("initialize");

    bench.sandbox.write("sconce/config.toml", "tool_start_seconds = 0.3");
    bench.toolbox.restart("silent");
    bench.settle();
    assert_has(&bench.told(Code::ToolServerFailed), &["silent", "did not start within 0.3 s", "tool_start_seconds"]);
    wait_until_gone(&silent.processes());
}

#[test]
fn a_server_that_dies_in_a_call_is_quoted_and_can_start_again() {
    let mock = Mock::new();
    let mut bench = Bench::with(mock.entry());
    assert_has(&bench.failed("mock__die", json!({})), &["exit status 3", "out of cheese"]);
    assert_eq!(bench.offered(), [""; 0]);
    assert_has(&bench.failure(), &["exit status 3", "mock: out of cheese"]);
    assert_has(&bench.failed("mock__add", json!({})), &["not run", "has failed"]);
    bench.switch("mock", true);
    assert_eq!(bench.done("mock__add", json!({"a": 1, "b": 2})), "3");
    assert_eq!((mock.calls().len(), bench.diagnostics.len()), (2, 0));
}

#[test]
fn a_last_answer_and_stray_lines_lose_nothing() {
    let stray = Act::shell(r#"echo 'Listening...'; echo '{"level": "info"}'; printf '\377\n\n'"#);
    let mock = Mock::answering("tools/call", vec![stray, Act::text("Done."), Act::shell("exit")]);
    let mut bench = Bench::with(mock.entry());
    assert_eq!(bench.done("mock__echo", json!({})), "Done.");
    assert_has(&bench.failure(), &["Listening..."]);
}

#[test]
fn a_flood_ends_the_server() {
    for (flood, expected) in [
        ("yes 'retrying'", &["flood of over 20,000 messages", "retrying"][..]),
        (r#"yes '{"jsonrpc": "2.0", "id": 1, "method": "ping"}'"#, &["flood of over 100 requests"]),
        ("yes 'disk full' >&2", &["flood of over 64 MB", "disk full"]),
        ("cat /dev/zero", &["message of over 16 MB"]),
    ] {
        let mock = Mock::answering("tools/call", vec![Act::shell(flood)]);
        let mut bench = Bench::with(mock.entry());
        bench.failed("mock__echo", json!({}));
        assert_has(&bench.failure(), expected);
        wait_until_gone(&mock.processes());
    }
}

#[test]
fn an_endless_list_of_tools_is_refused() {
    for count in [600, 3000] {
        let tools: Vec<_> = (0..count).map(|index| tool(&format!("t{index}"), &[])).collect();
        let mock = Mock::answering("tools/list", vec![Act::Result(json!({"tools": tools, "nextCursor": "again"}))]);
        assert_has(&Bench::with(mock.entry()).failure(), &["over 1,000 tools"]);
    }
}

#[test]
fn nothing_that_a_server_started_outlives_it() {
    let ways: [fn(Bench); 4] = [
        |bench| drop(bench.close()),
        drop,
        |mut bench| {
            bench.switch("mock", false);
            wait_until_gone(&littered(&bench.sandbox.path("ids")));
        },
        |mut bench| {
            bench.failed("mock__die", json!({}));
            wait_until_gone(&littered(&bench.sandbox.path("ids")));
        },
    ];
    std::thread::scope(|scope| {
        for end in ways {
            scope.spawn(move || {
                let sandbox = Sandbox::new();
                let ids = sandbox.path("ids");
                let mock = Mock::answering("notifications/initialized", vec![Act::Shell(litter(&ids))]);
                mock.install(&sandbox);
                let bench = Bench::start(sandbox, None);
                let processes = [littered(&ids), mock.processes()].concat();
                assert!(processes.iter().copied().all(support::mcp::is_running));
                end(bench);
                wait_until_gone(&processes);
            });
        }
    });
}

#[test]
fn a_server_gets_a_short_environment_and_its_secrets_are_hidden() {
    let mut entry = script(r#"echo "$CARGO_PKG_NAME/${HOME:+home}/$MODE/$API_KEY/$0/$1 $2/$3" >&2"#);
    entry["env"] = json!({"MODE": "verbose", "API_KEY": "first-secret"});
    let more = ["--password=second-secret", "--token", "third-secret", "postgres://me:fourth-secret@db/x"];
    entry["args"].as_array_mut().unwrap().extend(more.map(Value::from));
    let mut bench = Bench::with(entry);
    let told = bench.failure();
    assert_has(&told, &["words: /home/verbose/[hidden]/--password=[hidden]/--token [hidden]/postgres://[hidden]@db/x"]);
    assert!(!format!("{:?}", bench.servers).contains("-secret"), "{:#?}", bench.servers);
}
