//! The children of the real program: what they can reach, and that they end with it.

use support::{MockServer, openai};

use crate::*;

const ASK: [&str; 8] = ["ask", "--model", "far", "--allow-tool", "shell", "--allow-tool", "mock", "Go"];

/// A sandbox whose model `far` runs `script` and then answers.
fn running(sandbox: &Sandbox, mock: &Mock, script: &str) -> MockServer {
    let command = json!({"command": format!("sh {}", sandbox.write("script", script).display())});
    let model = openai::serve([openai::calls(&[("run_command", command)]), openai::says("All done.")]);
    sandbox.write("sconce/models.toml", openai::entry("far", &model));
    mock.install(sandbox);
    model
}

#[test]
fn no_descendant_outlives_the_program_however_it_ends() {
    std::thread::scope(|scope| {
        for signal in [libc::SIGKILL, libc::SIGHUP, libc::SIGINT, libc::SIGABRT] {
            scope.spawn(move || {
                let sandbox = Sandbox::new();
                let [of_server, of_command] = ["server", "command"].map(|name| sandbox.path(name));
                let mock = Mock::answering("notifications/initialized", vec![Act::Shell(litter(&of_server))]);
                let _model = running(&sandbox, &mock, &format!("{}; sleep 300", litter(&of_command)));
                let mut child = sandbox.command(&ASK).spawn().unwrap();
                let mut processes = [littered(&of_server), littered(&of_command), mock.processes()].concat();
                #[cfg(target_os = "linux")]
                processes.extend(support::process::children(child.id()));
                assert!(processes.iter().copied().all(support::mcp::is_running));
                // SAFETY: the child has not been waited for, so the id is still its own.
                assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
                child.wait().unwrap();
                wait_until_gone(&processes);
            });
        }
    });
}

#[test]
fn a_child_has_no_terminal_and_a_command_gets_no_secret() {
    let mut sandbox = Sandbox::new();
    sandbox.set("VIRTUAL_ENV", "toolchain").set("OPENAI_API_KEY", "a-secret").set("GPG_TTY", "a-terminal");
    sandbox.set("MYSQL_PWD", "a-secret").set("DATABASE_URL", "postgres://me:secret@db/x");
    let draw = "(echo DRAWN >/dev/tty) 2>/dev/null || echo 'no terminal'";
    let mock = Mock::answering("notifications/initialized", vec![Act::Shell(format!("{draw}; echo DRAWN >&2"))]);
    let model = running(
        &sandbox,
        &mock,
        &format!("{draw}; echo \"$VIRTUAL_ENV/$OPENAI_API_KEY$MYSQL_PWD$DATABASE_URL/$GPG_TTY\""),
    );
    let mut terminal = support::pty::Pty::start(&sandbox, &ASK);
    terminal.see("All done.").exits_with(0);
    assert!(!terminal.output().contains("DRAWN"));
    let request = model.requests().last().unwrap().json();
    assert_eq!(
        request["messages"].as_array().unwrap().last().unwrap()["content"],
        "no terminal\ntoolchain//\n[exit status 0]"
    );
}
