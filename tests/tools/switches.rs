//! What is started and offered: by the user's switches, and by the names that `ask` allows.

use crate::*;

fn with_two(first: &Mock, second: &Mock, config: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let mut disabled = second.entry();
    disabled["disabled"] = true.into();
    sandbox.write("sconce/mcp.json", json!({"mcpServers": {"first": first.entry(), "second": disabled}}).to_string());
    sandbox.write("sconce/config.toml", config);
    sandbox
}

#[test]
fn nothing_is_offered_or_started_unless_the_user_set_it_up() {
    let (sandbox, mock) = (Sandbox::new(), Mock::new());
    for name in ["work/mcp.json", "work/.mcp.json"] {
        sandbox.write(name, json!({"mcpServers": {"mock": mock.entry()}}).to_string());
    }
    let mut bench = Bench::start(sandbox, None);
    assert_eq!((bench.offered().len(), bench.servers.len(), bench.diagnostics.len()), (0, 3, 0));
    assert_has(&bench.failed("run_command", json!({"command": "touch ran"})), &["switched off"]);
    assert!(!bench.close().path("work/ran").exists() && mock.processes().is_empty());
}

#[test]
fn switches_are_kept_beside_the_users_own_lines() {
    let (first, second) = (Mock::new(), Mock::new());
    let mut bench = Bench::start(with_two(&first, &second, "# Mine\nmouse = false\n"), None);
    assert_eq!((bench.offered().len(), second.processes().len()), (6, 0));
    for (name, is_on) in [("first", false), ("second", true), ("second__die", false), ("read_file", true)] {
        bench.switch(name, is_on);
    }
    wait_until_gone(&first.processes());
    let offered = bench.offered();
    assert_eq!(offered, ["read_file", "second__echo", "second__add", "second__big", "second__fail", "second__hang"]);
    assert_has(&bench.failed("second__die", json!({})), &["switched off"]);

    let mut bench = Bench::start(bench.close(), None);
    assert_eq!((bench.offered(), first.processes().len()), (offered, 1));
    for (name, is_on) in [("second__die", true), ("second", false), ("list_files", true), ("search_files", true)] {
        bench.switch(name, is_on);
    }
    let config = fs::read_to_string(bench.sandbox.path("sconce/config.toml")).unwrap();
    assert_eq!(config, "# Mine\nmouse = false\n\n[tools]\nfirst = false\nfiles = true\n");
}

#[test]
fn a_mistake_in_one_switch_leaves_the_others() {
    let (first, second) = (Mock::new(), Mock::new());
    let bench = Bench::start(with_two(&first, &second, "[tools]\nshell = 'yes'\nfirst = false"), None);
    assert_eq!(bench.offered(), [""; 0]);
}

#[test]
fn only_what_is_allowed_is_started_and_run() {
    let (first, second) = (Mock::new(), Mock::new());
    let sandbox = with_two(&first, &second, "[tools]\nshell = true\nsearch_files = false");
    let mut bench = Bench::start(sandbox, Some(&["second__add", "files"]));
    assert_eq!(bench.offered(), ["read_file", "list_files", "second__add"]);
    bench.failed("second__echo", json!({}));
    assert_eq!((first.processes().len(), second.calls().len()), (0, 0));

    let mut bench = Bench::start(bench.close(), Some(&["first", "secnod"]));
    assert_has(&bench.told(Code::InputInvalid), &["Did you mean second?"]);
    assert_eq!((bench.offered().len(), first.processes().len()), (0, 0));
    let mut bench = Bench::start(bench.close(), Some(&["first__ecko"]));
    assert_has(&bench.told(Code::InputInvalid), &["Did you mean first__echo?"]);
}

#[test]
fn a_server_named_like_a_built_in_group_is_never_taken_for_it() {
    let mock = Mock::new();
    let bench = Bench::configured(json!({"shell": mock.entry()}), "");
    assert_eq!((&*bench.offered()[0], &bench.server("shell").state), ("shell-mcp__echo", &ServerState::Off));
    let mut bench = Bench::start(bench.close(), Some(&["shell"]));
    assert_has(&bench.told(Code::InputInvalid), &["shell-mcp", "run_command"]);
    assert_eq!(bench.offered(), [""; 0]);
}

#[test]
fn reloading_restarts_only_what_has_changed() {
    let (first, second) = (Mock::new(), Mock::new());
    let mut bench = Bench::configured(json!({"first": first.entry(), "second": second.entry()}), "");
    let key = bench.preview("second__echo", json!({})).unwrap().scope_key;
    let mut changed = second.entry();
    changed["env"] = json!({"A": "b"});
    for file in ["{".to_owned(), json!({"mcpServers": {"first": first.entry(), "second": changed}}).to_string()] {
        bench.sandbox.write("sconce/mcp.json", file);
        bench.toolbox.reload();
        bench.settle();
        assert_eq!(bench.offered().len(), 12);
    }
    bench.told(Code::SettingsInvalid);
    assert_eq!([first.processes().len(), second.processes().len()], [1, 2]);
    assert_ne!(bench.preview("second__echo", json!({})).unwrap().scope_key, key);
}
