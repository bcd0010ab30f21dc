//! Whole jobs, from the first attachment to the result on disk.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use crate::support::pty::{DOWN, ENTER, ESC, IDLE, Pty, TAB, UP};
use crate::support::{MockServer, Response, Sandbox, Step, documents, openai, smollm2, wait_until};
use crate::{open, scripted};

/// The texts of the messages in each request for a reply.
fn prompts(server: &MockServer) -> Vec<Vec<String>> {
    server.requests().iter().filter(|request| request.method == "POST").map(|it| texts(&it.json())).collect()
}

fn texts(body: &serde_json::Value) -> Vec<String> {
    body["messages"].as_array().unwrap().iter().map(|it| it["content"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_coding_job() {
    let fix = "The sign is wrong:\n\n```sh\necho $(($1 + $2))\n```\n\nRun it as:\n\n```sh\nsh add.sh 2 3\n```";
    let (mut sandbox, server) = scripted([fix, "It adds now.", "Shorter."].map(openai::says));
    sandbox.set("SHELL", "/bin/sh");
    sandbox.write("sconce/personas/reviewer.md", "---\ntemperature: 0.1\n---\nYou review code.\n");
    sandbox.write("sconce/config.toml", "persona = 'reviewer'\n[keys]\ncode = 'ctrl+x'\n");
    for (name, text) in [
        ("add.sh", "echo $(($1 - $2))\n"),
        ("notes/usage.md", "one\ntwo\nthree\n"),
        (".gitignore", "build/\n"),
        (".env", "KEY=hunter2\n"),
        ("build/out.txt", "stale\n"),
        ("logo.bin", "\0\u{1}"),
    ] {
        sandbox.write(&format!("calc/{name}"), text);
    }

    let mut chat = open(&sandbox, &["script"]);
    chat.see("as reviewer").run("/attach calc").see("Attached 2 files").see(".env").see("build").see("logo.bin");
    chat.press("!sh calc/add.sh 2 3; exit 4").see("runs in your shell").press(ENTER).see("exit status 4").see("│ -1");
    chat.send("/attachments").see("3 attachments").press(ENTER).see("File calc/add.sh:").see("$1 - $2");
    chat.press(ESC).see("d remove").press(ESC).see(IDLE);
    assert!(prompts(&server).is_empty());
    chat.run("Why is it not 5?").see("The sign is wrong");
    let sent = prompts(&server).remove(0);
    assert_eq!(sent[0], "You review code.");
    assert!(["$1 - $2", "three", "(exit status 4)"].iter().all(|text| sent[1].contains(text)), "{sent:?}");
    assert!(!["hunter2", "stale"].iter().any(|text| sent[1].contains(text)), "{sent:?}");

    chat.press("Does @usg").see("calc/notes/usage.md").press(TAB).see("[calc/notes/usage.md");
    chat.press("match @calc/add.sh:1 ?").see(":1 ?").press(ENTER).see("It adds now.").see(IDLE);
    assert!(prompts(&server)[1][3].contains("File calc/add.sh:1:"));

    chat.ctrl('x').see("2 blocks").press(UP).press("s").press("calc/add.sh").see("› calc/add.sh").press(ENTER);
    chat.see("Overwrite it?").press(ENTER);
    chat.see("Saved 1 line").run("!sh calc/add.sh 2 3").see("│ 5");
    assert_eq!(fs::read_to_string(sandbox.path("calc/add.sh")).unwrap(), "echo $(($1 + $2))\n");
    chat.press("\x7f")
        .see_no("Backspace removes")
        .press("?")
        .see("Keys")
        .press("\x1b[6~")
        .see("Ctrl+X")
        .see("As /code")
        .press(ESC)
        .see(IDLE);

    chat.run("/undo").see_no("It adds now.").run("/fork attempt two").run("Be brief.").see("Shorter.");
    assert_eq!(prompts(&server)[2][2..], [fix, "Be brief."]);
    chat.ctrl('d').exits_with(0);
    let mut chat = open(&sandbox, &["--continue"]);
    chat.see("Shorter.").send("/resume").see("2 conversations").press(DOWN).press(ENTER).see_no("2 conversations");
    assert!(!chat.see("The sign is wrong").see(IDLE).shows("It adds now."), "{}", chat.screen());
    chat.run("/redo").see("It adds now.");
}

#[test]
fn a_study_job() {
    let lesson = "With $\\alpha^2 \\le \\beta$, it costs $5 or $10:\n\n$$x = \\frac{\\sqrt{y}}{2}$$\n";
    let (sandbox, server) = scripted([openai::says(lesson)]);
    let other = openai::serve([openai::says("Another view.")]);
    sandbox.write("sconce/models.toml", openai::entry("script", &server) + &openai::entry("other", &other));
    sandbox.write("paper.pdf", documents::pdf(&["The first law.", "The second law.", "The third law."]));
    sandbox.write("torn.pdf", "%PDF-1.7\nnothing more");

    let mut chat = open(&sandbox, &["script"]);
    chat.send("/attach torn.pdf").see("damaged").ctrl('u').see(IDLE);
    chat.run("/attach paper.pdf:2-3").see("Attached paper.pdf:2-3 · PDF");
    chat.run("Explain.").see("α² ≤ β").see("$5 or $10").see("√");
    assert!(!chat.shows("\\frac"), "{}", chat.screen());
    let sent = prompts(&server).remove(0).remove(0);
    assert!(sent.contains("The second law.") && sent.contains("third") && !sent.contains("first"), "{sent}");
    chat.send("/attachments").see("As the model reads it").see("The second law.").press(ESC).see(IDLE);

    chat.run("/retry other").see("Another view.").see("‹ 2/2 › ←→ switch").send("/compare").see("Version 1 · script");
    assert_eq!(prompts(&other), prompts(&server));
    chat.see("α² ≤ β").see("Another view.").press("l").see("‹ 1/2 ›").run("/export notes.md").see("Exported");
    assert!(fs::read_to_string(sandbox.path("notes.md")).unwrap().contains(lesson));
}

#[test]
fn a_conversation_three_times_the_context() {
    let sandbox = Sandbox::new();
    let mut chat = open(&sandbox, &[smollm2().to_str().unwrap(), "--context", "512"]);
    chat.run("/set temperature 0").run("/set max-tokens 16").run("The door code is 4711. Say OK.").run("/pin");
    // Each message has over 120 tokens.
    for day in 1..=13 {
        chat.run(&format!("Day {day}: the keeper climbs the stairs. ").repeat(12));
    }
    let screen = chat.resize_and_wait(80, 400).see("Day 1:").screen();
    assert!(screen.matches("The model now reads this").count() > 1 && !screen.contains("context-trimmed"), "{screen}");
    chat.run("/compact edit The keeper is called Ada.").run("What is the door code?");
    assert!(chat.screen().rsplit("door code?").next().unwrap().contains("4711"), "{}", chat.screen());
    chat.ctrl('d').exits_with(0);

    let mut chat = open(&sandbox, &["--continue"]);
    chat.resize_and_wait(80, 200).see("Day 1:").see("pinned").run("/compact show").see("called Ada");
    assert_eq!(chat.screen().matches("the model's view begins here").count(), 1);
    chat.resize_and_wait(80, 24).run("/set auto-compact off").run("/new");
    for day in 1..=5 {
        chat.run(&format!("Day {day}: the keeper climbs the stairs. ").repeat(12));
    }
    let screen = chat.resize_and_wait(80, 100).see("Day 1:").screen();
    let counts = ["warning context-trimmed", "view begins here", "now reads this"].map(|it| screen.matches(it).count());
    assert_eq!(counts, [1, 1, 0], "{screen}");
}

/// This server names no context, and refuses a long prompt as llama-server does. Its summaries list the marks it saw.
#[test]
fn a_server_that_refuses_a_long_conversation_is_sent_a_summary_of_all_of_it() {
    let server = MockServer::start(|request| {
        if request.method == "GET" {
            return Response::new(200, json!({"data": [{"id": "m"}]}).to_string());
        }
        let texts = texts(&request.json());
        if texts.concat().len() > 3000 {
            let message = "the request exceeds the available context size, try increasing it";
            return Response::new(400, json!({"error": {"message": message}}).to_string());
        }
        let is_summary = texts.last().unwrap().ends_with("write nothing else.");
        let words = texts.iter().flat_map(|text| text.split_whitespace());
        let marks = Vec::from_iter(words.filter(|it| it.starts_with('#')).collect::<BTreeSet<_>>());
        let steps: [Step; 2] = [
            openai::text(&if is_summary { format!("- {}", marks.join(" ")) } else { format!("Saw {}.", marks.len()) }),
            openai::end("stop"),
        ];
        openai::stream(steps)
    });
    let sandbox = Sandbox::new();
    sandbox.write("sconce/models.toml", openai::entry("script", &server));
    let mut chat = open(&sandbox, &["script"]);
    for number in 1..=14 {
        chat.run(&format!("#{number} {}", "and so on ".repeat(70))).see(&format!("Saw {number}."));
    }
    assert!(!chat.output().contains("server-failed"));
}

#[test]
fn esc_or_leaving_ends_a_command() {
    let (mut sandbox, _server) = scripted([openai::says("Unused.")]);
    sandbox.set("SHELL", "/bin/sh");
    let stops: [fn(&mut Pty); 2] = [|chat| _ = chat.press(ESC).see(IDLE), |chat| chat.ctrl('d').exits_with(0)];
    let mut chat = open(&sandbox, &["script"]);
    for stop in stops {
        chat.send("!echo $$ > pid; exec sleep 100").see("running");
        let pid = || fs::read_to_string(sandbox.path("pid")).ok()?.trim().parse::<i32>().ok();
        wait_until("the command runs", || pid().is_some());
        stop(&mut chat);
        // SAFETY: signal 0 is never delivered; it only asks whether the process exists.
        wait_until("the command has ended", || unsafe { libc::kill(pid().unwrap(), 0) } != 0);
        fs::remove_file(sandbox.path("pid")).unwrap();
    }
}
