use std::fs;
use std::time::{Duration, SystemTime};

use sconce_protocol::{Message, Role};
use sconce_ui::Attachment;
use tempfile::TempDir;

use super::*;

fn open(folder: &TempDir) -> History {
    let (history, problem) = History::open_at(folder.path().join("history.sqlite"));
    assert_eq!(problem, None);
    history
}

fn header(id: Id, title: &str) -> Header {
    Header { id, title: title.into(), model: Some("removed-long-ago".into()), ..Header::default() }
}

fn turn(id: Id, parent: Option<Id>, role: Role, text: &str) -> Turn {
    Turn { id, parent, message: Message::new(role, text), attachments: Vec::new(), reply: None }
}

fn question(id: Id, text: &str) -> Turn {
    turn(id, None, Role::User, text)
}

fn found(history: &History, words: &str) -> Vec<Id> {
    history.search(words).unwrap().iter().map(|summary| summary.id).collect()
}

#[test]
fn every_version_comes_back_exactly_without_a_clean_exit() {
    let folder = TempDir::new().unwrap();
    let mut history = open(&folder);
    let header = header(1, "'; DROP TABLE turns; --");
    let mut turns = vec![
        question(9, "a\x1b[31m\r\0\t🦀"),
        turn(8, Some(9), Role::Assistant, "Par"),
        turn(7, Some(9), Role::Assistant, "Lyon"),
    ];
    turns.iter().for_each(|turn| history.save(&header, Some(turn)).unwrap());
    turns[1].message.content += "is";
    turns[1].message.reasoning_content += "Hmm.";
    history.save(&header, Some(&turns[1])).unwrap();

    // The files as a killed process leaves them.
    let after_kill = TempDir::new().unwrap();
    for name in ["history.sqlite", "history.sqlite-wal"] {
        fs::copy(folder.path().join(name), after_kill.path().join(name)).unwrap();
    }
    let reopened = open(&after_kill);
    assert_eq!(reopened.latest(), Ok(Some(1)));
    assert_eq!(reopened.prompts(10).unwrap(), [turns[0].message.content.clone()]);
    assert_eq!(reopened.load(1), Ok(SavedConversation { header, turns }));
}

#[test]
fn search_takes_any_text_and_follows_changes() {
    let folder = TempDir::new().unwrap();
    let mut history = open(&folder);
    let mut attached = question(1, "What is the door code?");
    attached.attachments.push(Attachment { name: "note".into(), text: "It is 4711.".into(), tokens: None });
    history.save(&header(1, "Doors"), Some(&attached)).unwrap();
    history.save(&header(2, "Café"), Some(&question(2, "東京タワー and \"quoted\" 100% NEAR(a b)"))).unwrap();
    history.save(&header(2, "Café"), Some(&turn(3, Some(2), Role::Assistant, "A door, in Östersund"))).unwrap();
    history.save(&header(3, "Never sent"), None).unwrap();
    for (words, expected) in [
        ("", &[2, 1][..]),
        ("DOOR", &[2, 1]),
        ("4711", &[1]),
        ("door タワー", &[2]),
        ("東京", &[2]),
        ("CAFÉ östers", &[2]),
        ("\"quoted", &[2]),
        ("%", &[2]),
        ("_", &[]),
        ("IT", &[1]),
        ("NEAR(a", &[2]),
        ("door OR* \0 '", &[]),
    ] {
        assert_eq!(found(&history, words), expected, "{words}");
    }
    assert!(history.search("4711").unwrap()[0].excerpt.contains("It is 4711."));

    history.save(&header(1, "Gates"), None).unwrap();
    history.save(&header(2, "Café"), Some(&turn(3, Some(2), Role::Assistant, "A window"))).unwrap();
    assert_eq!((found(&history, "gates"), found(&history, "door")), (vec![1], vec![1]));
    history.remove_turn(1, 1).unwrap();
    assert_eq!((found(&history, ""), found(&history, "4711")), (vec![2], vec![]));
    history.delete(2).unwrap();
    assert_eq!(history.latest(), Ok(None));
    assert!(history.load(2).unwrap_err().message.contains("deleted"));
}

#[test]
fn deleted_text_is_gone_from_the_files() {
    let folder = TempDir::new().unwrap();
    let mut history = open(&folder);
    history.save(&header(1, "Kept"), Some(&question(1, "A window"))).unwrap();
    history.save(&header(2, "qzxjw"), Some(&question(2, &"The code is qzxjw. ".repeat(500)))).unwrap();
    history.delete(2).unwrap();
    assert_eq!(found(&history, "window"), [1]);
    drop(history);
    for file in fs::read_dir(folder.path()).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        assert!(!bytes.windows(3).any(|it| it == b"qzx" || it == b"zxj"));
    }
}

#[test]
fn a_full_disk_is_reported_and_the_next_save_catches_up() {
    let folder = TempDir::new().unwrap();
    let mut history = open(&folder);
    let allow = |history: &History, pages: i32| history.database.pragma_update(None, "max_page_count", pages).unwrap();
    history.save(&header(1, ""), Some(&question(1, "first"))).unwrap();
    allow(&history, 1);
    let long = question(2, &"long ".repeat(10_000));
    let error = history.save(&header(1, ""), Some(&long)).unwrap_err();
    assert!(error.code == Code::WriteFailed && error.message.contains("full"), "{error}");
    assert_eq!(open(&folder).load(1).unwrap().turns.len(), 1);

    allow(&history, 100_000);
    history.save(&header(2, ""), Some(&question(3, "other"))).unwrap();
    assert_eq!(open(&folder).load(1).unwrap().turns[1], long);
}

#[test]
fn instances_that_start_together_lose_nothing() {
    let folder = TempDir::new().unwrap();
    std::thread::scope(|scope| {
        for instance in 0..4 {
            let folder = &folder;
            scope.spawn(move || {
                let mut history = open(folder);
                (0..25).for_each(|n| history.save(&header(1, ""), Some(&question(instance * 25 + n, "hi"))).unwrap());
            });
        }
    });
    assert_eq!(open(&folder).load(1).unwrap().turns.len(), 100);
}

#[test]
fn a_file_that_cannot_be_used_is_named_and_left_alone() {
    let made_by = |statement: &str| {
        let folder = TempDir::new().unwrap();
        open(&folder).database.execute_batch(statement).unwrap();
        fs::read(folder.path().join("history.sqlite")).unwrap()
    };
    for (bytes, cause) in [
        (vec![0; 8192], "not a database"),
        (vec![b'x'], "not a database"),
        (made_by("")[..5000].to_vec(), "malformed"),
        (made_by("PRAGMA user_version = 2"), "format is 2"),
        (made_by("PRAGMA application_id = 0"), "another program"),
    ] {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("history.sqlite");
        fs::write(&path, &bytes).unwrap();
        let (mut history, problem) = History::open_at(path.clone());
        let problem = problem.expect(cause);
        assert!(problem.subject.ends_with("history.sqlite") && problem.message.contains(cause), "{problem}");
        history.save(&header(1, ""), Some(&question(1, "still works"))).unwrap();
        assert_eq!(found(&history, "works"), [1]);
        drop(history);
        assert!(fs::read(path).unwrap() == bytes, "{cause}");
    }
}

#[test]
fn the_oldest_caches_go_first() {
    let folder = TempDir::new().unwrap();
    for (name, hours) in [("1.kv", 1), ("2.kv", 3), ("3.kv", 2), ("4.kv.1.partial", 5), ("5.kv.1.partial", 0), ("x", 9)]
    {
        let file = fs::File::create(folder.path().join(name)).unwrap();
        file.set_len(100).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)).unwrap();
    }
    caches::trim(folder.path(), 250);
    assert_eq!(crate::files::names_under(folder.path()), ["1.kv", "3.kv", "5.kv.1.partial", "x"]);
}

#[test]
fn an_export_keeps_reasoning_apart() {
    let folder = TempDir::new().unwrap();
    let mut messages = vec![Message::new(Role::User, "Why?"), Message::new(Role::Assistant, "Because.")];
    messages[1].reasoning_content = "Hmm.".into();
    let exported = |name: &str| {
        export(&folder.path().join(name), "Title", &messages).unwrap();
        fs::read_to_string(folder.path().join(name)).unwrap()
    };
    assert_eq!(serde_json::from_str::<Vec<Message>>(&exported("day.json")).unwrap(), messages);
    let reply = "## Assistant\n\n<details>\n<summary>Reasoning</summary>\n\nHmm.\n\n</details>\n\nBecause.\n";
    assert_eq!(exported("day.md"), format!("# Title\n\n## User\n\nWhy?\n\n{reply}"));
    assert_eq!(export(&folder.path().join("no/day.md"), "", &messages).unwrap_err().code, Code::WriteFailed);
}
