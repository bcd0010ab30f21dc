//! What `sconce ask` saves and follows up, and `sconce history`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Finished, Response, Sandbox, openai};
use crate::{answering, assert_has, last_messages, with_server, with_tiny};

fn listed(sandbox: &Sandbox, arguments: &[&str], key: &str) -> Vec<String> {
    let list = sandbox.run(&[&["history"], arguments, &["--json"]].concat()).expect(0).json();
    list["conversations"].as_array().unwrap().iter().map(|it| it[key].as_str().unwrap().to_owned()).collect()
}

fn released(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name)).unwrap()
}

#[test]
fn a_follow_up_has_the_model_the_system_prompt_and_the_files_of_its_conversation() {
    let (sandbox, server) = answering(&["A.", "B.", "C.", "D."]);
    assert_has(&sandbox.run(&["ask", "-c", "Hi", "--json"]).expect(1).diagnostic("input-invalid"), &["no saved"]);
    sandbox.write("note", "4711");
    let flags = ["--system", "Brief.", "--max-tokens", "50", "-f", "note", "--save", "--json"];
    let first = sandbox.run(&[&["ask", "-m", "far", "One"], &flags[..]].concat()).expect(0).json();
    sandbox.write("note", "changed");
    assert_has(&sandbox.run(&["ask", "-c", "Two"]).expect(0).stderr, &["Following up “One”"]);
    let so_far = ["system: Brief.", "user: File note:\n```\n4711\n```\n\nOne", "assistant: A.", "user: Two"];
    assert_eq!(last_messages(&server), so_far);
    assert_eq!(server.requests().last().unwrap().json()["max_tokens"], Value::Null);

    sandbox.run(&["ask", "-m", "far", "Other"]).expect(0);
    sandbox.run(&["ask", "--resume", first["conversation"].as_str().unwrap(), "Three"]).expect(0);
    assert_eq!(last_messages(&server), [&so_far[..], &["assistant: B.", "user: Three"]].concat());
    assert_eq!(listed(&sandbox, &[], "title"), ["One", "Other"]);

    sandbox.write("sconce/models.toml", "");
    assert_has(&sandbox.run(&["ask", "-c", "Hi", "--json"]).expect(1).diagnostic("model-not-found"), &["far", "-m"]);
}

#[test]
fn a_follow_up_that_outgrows_the_context_is_trimmed_and_never_summarized() {
    let sandbox = with_tiny();
    let ask = |flag, text: &str| {
        sandbox.run(&["ask", "-m", "tiny", "--context", "128", "--max-tokens", "2", "--json", flag, text]).expect(0)
    };
    ask("--save", &"a".repeat(60));
    ask("-c", &"b".repeat(60)).diagnostic("context-trimmed");
    let exported = sandbox.run(&["history", "export", "last", "--json"]).expect(0).json();
    assert_eq!(exported["messages"].as_array().unwrap().len(), 4);
}

#[test]
fn what_is_not_to_be_saved_reaches_no_file() {
    let (sandbox, _server) = answering(&["Yes."]);
    sandbox.run(&["ask", "-m", "far", "kept"]).expect(0);
    sandbox.run(&["ask", "-m", "far", "qzxjw", "--no-save"]).expect(0);
    sandbox.run(&["ask", "-c", "qzxjw", "--no-save"]).expect(0);
    sandbox.run_with_input(&["ask", "-m", "far", "--messages", "-", "qzxjw"], b"[]").expect(0);
    sandbox.write("sconce/config.toml", "save_ask = false");
    sandbox.run(&["ask", "-m", "far", "qzxjw"]).expect(0);
    assert_eq!(sandbox.files_holding("qzxjw"), [""; 0]);
    sandbox.run(&["ask", "-m", "far", "wanted", "--save"]).expect(0);
    assert_eq!(listed(&sandbox, &[], "title"), ["wanted", "kept"]);

    let refusing = openai::serve([Response::new(400, "no")]);
    let sandbox = with_server(&refusing, "");
    sandbox.run(&["ask", "-m", "far", "qzxjw"]).expect(1);
    assert!(listed(&sandbox, &[], "title").is_empty() && !sandbox.path("sconce/history.sqlite").exists());
}

#[test]
fn an_exchange_that_cannot_be_saved_is_answered_and_waits() {
    let (sandbox, server) = answering(&["Yes."]);
    let file = sandbox.write("sconce/history.sqlite", "not a database");
    sandbox.write("sconce/draft.txt", "unsent words");
    let run = sandbox.run(&["ask", "-m", "far", "One", "--json"]).expect(0);
    assert_eq!(run.json()["content"], "Yes.");
    assert_has(run.json()["not_saved"].as_str().unwrap(), &["history.sqlite", "not a database", "It waits"]);
    assert_has(&sandbox.run(&["history", "--json"]).expect(1).diagnostic("history-unreadable"), &["not a database"]);

    fs::remove_file(file).unwrap();
    sandbox.run(&["ask", "-c", "Two"]).expect(0);
    assert_eq!(last_messages(&server), ["user: One", "assistant: Yes.", "user: Two"]);
    assert_eq!(sandbox.files_holding("Yes."), [sandbox.path("sconce/history.sqlite").to_str().unwrap()]);
    assert_eq!(sandbox.files_holding("unsent words").len(), 1);
}

#[test]
fn scripts_that_run_side_by_side_lose_nothing() {
    let (sandbox, _server) = answering(&["Yes."]);
    let start = |number: u8| sandbox.command(&["ask", "-m", "far", &number.to_string()]).spawn().unwrap();
    (0..8).map(start).collect::<Vec<_>>().into_iter().for_each(|child| drop(Finished::from(child).expect(0)));
    let mut titles = listed(&sandbox, &[], "title");
    titles.sort();
    assert_eq!(titles.concat(), "01234567");
}

#[test]
fn conversations_are_listed_searched_exported_and_deleted() {
    let (sandbox, server) = answering(&["It is qzxjw.", "Paris."]);
    sandbox.run(&["ask", "-m", "far", "The door\ncode?"]).expect(0);
    sandbox.run(&["ask", "-m", "far", "Capital?"]).expect(0);
    let ids = listed(&sandbox, &[], "id");
    let short = &ids[1][..8];
    assert_eq!(listed(&sandbox, &["-n", "1"], "title"), ["Capital?"]);
    assert_eq!(listed(&sandbox, &["search", "QZXJ", "door"], "excerpt"), ["It is qzxjw."]);
    assert_eq!(listed(&sandbox, &["search", "door", "' OR \"*"], "id"), [""; 0]);
    assert_has(&sandbox.run(&["history"]).expect(0).stdout, &[short, "2  far    The door code?\n"]);

    let markdown = "# The door code?\n\n## User\n\nThe door\ncode?\n\n## Assistant (far)\n\nIt is qzxjw.\n";
    assert_eq!(sandbox.run(&["history", "export", short]).expect(0).stdout, markdown);
    let file = sandbox.write("door.md", "mine");
    assert_has(&sandbox.run(&["history", "export", short, "door.md"]).expect(1).stderr, &["--force"]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "mine");
    sandbox.run(&["history", "export", short, "door.md", "--force"]).expect(0);
    assert_eq!(fs::read_to_string(&file).unwrap(), markdown);
    let exported = sandbox.run(&["history", "export", short, "--json"]).expect(0).stdout;
    let run = sandbox.run_with_input(&["ask", "-m", "far", "--messages", "-", "So?"], exported.as_bytes()).expect(0);
    assert_eq!(last_messages(&server), ["user: The door\ncode?", "assistant: It is qzxjw.", "user: So?"]);
    assert_eq!(run.stderr, "");

    for wrong in [&short[..7], "", "0123456789abcdef0"] {
        sandbox.run(&["history", "delete", short, wrong, "--json"]).expect(1).diagnostic("input-invalid");
    }
    assert_eq!(
        sandbox.run(&["history", "delete", short, &ids[1], "--json"]).expect(0).json()["deleted"],
        json!([ids[1]])
    );
    assert_eq!((listed(&sandbox, &[], "title"), sandbox.files_holding("zxj")), (vec!["Capital?".to_owned()], vec![]));
    assert_has(&sandbox.run(&["--resume", short]).expect(1).stderr, &["No saved conversation has this id"]);
}

#[test]
fn a_request_to_a_server_serves_as_messages_and_its_other_keys_are_named() {
    let (sandbox, server) = answering(&["Yes."]);
    let body = br#"{"model": "x", "temperature": 0, "messages": [{"role": "user", "content": "Hi"}]}"#;
    let run = sandbox.run_with_input(&["ask", "-m", "far", "--messages", "-", "--json"], body).expect(0);
    assert_has(&run.diagnostic("setting-ignored"), &["standard input", "not \"temperature\"."]);
    assert_eq!(last_messages(&server), ["user: Hi"]);
    sandbox.run(&["ask", "-c", "--messages", "-"]).expect(2);
}

#[test]
fn a_history_of_format_1_opens_whole_and_takes_the_newer_fields() {
    let (sandbox, server) = answering(&["Fine."]);
    let file = sandbox.write("sconce/history.sqlite", released("0.1.0/history.sqlite"));
    sandbox.write("sconce/personas/tutor.md", "Teach.");
    let id = &listed(&sandbox, &["search", "4711"], "id")[0];
    let export = || sandbox.run(&["history", "export", id, "--json"]).expect(0).json();
    let mut expected: Value = serde_json::from_slice(&released("0.1.0/first.json")).unwrap();
    [2, 4, 6].into_iter().for_each(|reply| expected[reply]["model"] = json!("script"));
    assert_eq!(export()["messages"], expected);
    assert!(fs::read(&file).unwrap() == released("0.1.0/history.sqlite"), "reading has changed the file");

    sandbox.run(&["ask", "--resume", id, "-m", "far", "--persona", "tutor", "More?"]).expect(0);
    assert_eq!(server.requests().last().unwrap().json()["temperature"], 0.5);
    let after = export();
    assert_eq!(after["messages"].as_array().unwrap()[1..7], expected.as_array().unwrap()[1..]);
    assert_eq!((&after["persona"], listed(&sandbox, &[], "id").len()), (&json!("tutor"), 2));

    // The chat pins and summarizes by saving these two fields of a turn.
    let mark = "UPDATE turns SET turn = json_set(turn, ?1, json(?2)) WHERE text LIKE ?3";
    let database = rusqlite::Connection::open(&file).unwrap();
    for row in [["$.pinned", "true", "Capital of%"], ["$.summary", "\"A door.\"", "Fine."]] {
        assert_eq!(database.execute(mark, row), Ok(1));
    }
    sandbox.run(&["ask", "-c", "And?"]).expect(0);
    let pinned = ["system: Teach.", "user: Capital of France?", "assistant: It is **Paris**, 🦀."];
    let summary = ["user: Summarize our conversation so far.", "assistant: A door.", "user: And?"];
    assert_eq!(last_messages(&server), [pinned, summary].concat());
}
