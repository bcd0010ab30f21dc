//! The built-in tool that runs a command.

use crate::*;

/// Runs `script` in `sh`, whatever the user's shell is.
fn sh(bench: &Bench, script: &str) -> Value {
    json!({"command": format!("sh {}", bench.sandbox.write("script", script).display())})
}

#[test]
fn output_comes_in_order_with_the_exit_status() {
    let mut bench = Bench::built_in("");
    let command = sh(&bench, r#"basename "$PWD"; echo two >&2; cat; printf '1%%\r\033[31mthree\n'; exit 3"#);
    assert_eq!(bench.failed("run_command", command), "work\ntwo\nthree\n[exit status 3]");
    assert_eq!(bench.done("run_command", json!({"command": "true"})), "[exit status 0]");
    assert_eq!(bench.diagnostics, []);
}

#[test]
fn an_approval_covers_only_the_exact_command() {
    let mut bench = Bench::built_in("");
    let keys = ["ls", "ls", "ls ", "ls; true"]
        .map(|it| bench.preview("run_command", json!({"command": it})).unwrap().scope_key);
    assert!(keys[0] == keys[1] && keys[0] != keys[2] && keys[0] != keys[3]);
}

#[test]
fn long_output_keeps_both_ends_and_endless_output_is_stopped() {
    let mut bench = Bench::built_in("tool_result_kb = 1");
    for last in [2000, 200_000] {
        let output = bench.done("run_command", sh(&bench, &format!("seq -f %.0f {last}")));
        assert!(output.starts_with("1\n2\n") && output.len() < 1150, "{output}");
        assert_has(&output, &[&format!("\n{last}\n[exit status 0]"), "middle is left out"]);
        bench.told(Code::ToolResultCut);
    }
    assert_has(&bench.failed("run_command", json!({"command": "yes"})), &["stopped after 64 MB"]);
}

#[test]
fn a_background_job_ends_with_its_command() {
    let mut bench = Bench::built_in("");
    let ids = bench.sandbox.path("ids");
    assert_has(&bench.done("run_command", sh(&bench, &litter(&ids))), &["exit status 0", "left processes running"]);
    bench.told(Code::ToolIgnored);
    wait_until_gone(&littered(&ids));
}

#[test]
fn a_stopped_command_keeps_its_output_and_leaves_nothing() {
    let mut bench = Bench::built_in("");
    let ids = bench.sandbox.path("ids");
    let control = bench.begin("run_command", sh(&bench, &format!("echo begun; {}; sleep 300", litter(&ids))));
    let processes = littered(&ids);
    control.cancel();
    let result = bench.finish();
    assert!(result.status == CallStatus::Cancelled && result.text.starts_with("begun\n"), "{result:?}");
    wait_until_gone(&processes);

    let mut bench = Bench::built_in("tool_seconds = 0.2");
    assert_has(&bench.failed("run_command", json!({"command": "sleep 300"})), &["stopped after 0.2 s"]);
    bench.told(Code::ToolTimedOut);
}
