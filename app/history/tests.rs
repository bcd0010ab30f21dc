use std::fs;
use std::time::SystemTime;

use sconce_protocol::{Message, Picture, Role};
use sconce_session::{AttachedPicture, Attachment, Header};
use tempfile::TempDir;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

fn open(folder: &TempDir) -> History {
    History::at(folder.path().join("history.sqlite"))
}

fn apply(history: &mut History, change: Change) -> Result<(), DatabaseError> {
    history.add(history.unsaved.keys().last().map_or(0, |last| last + 1), Arc::new(change));
    history.save(TIMEOUT)
}

fn save(history: &mut History, header: &Header, turn: Option<&Turn>) -> Result<(), DatabaseError> {
    let (header, turn) = (Box::new(header.clone()), turn.cloned().map(Box::new));
    apply(history, Change::Save { before: Box::default(), header, turn })
}

fn execute(history: &mut History, statement: &str) {
    history.database.write(TIMEOUT, |database| Ok(database.execute_batch(statement)?)).unwrap();
}

fn header(id: Id, title: &str) -> Header {
    Header { id, title: title.into(), model: Some("removed-long-ago".into()), ..Header::default() }
}

fn turn(id: Id, parent: Option<Id>, role: Role, text: &str) -> Turn {
    Turn::new(id, parent, Message::new(role, text))
}

fn question(id: Id, text: &str) -> Turn {
    turn(id, None, Role::User, text)
}

fn found(history: &mut History, words: &str) -> Vec<Id> {
    history.search(words).0.iter().map(|summary| summary.id).collect()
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
    turns.iter().for_each(|turn| save(&mut history, &header, Some(turn)).unwrap());
    turns[1].message.content += "is";
    turns[1].message.reasoning_content += "Hmm.";
    save(&mut history, &header, Some(&turns[1])).unwrap();

    // The copies are the files as a killed process leaves them.
    let after_kill = TempDir::new().unwrap();
    for name in ["history.sqlite", "history.sqlite-wal"] {
        fs::copy(folder.path().join(name), after_kill.path().join(name)).unwrap();
    }
    let mut reopened = open(&after_kill);
    assert_eq!(reopened.latest(), Ok(Some(1)));
    assert_eq!(reopened.prompts(10).unwrap(), [(1, turns[0].message.content.clone())]);
    assert_eq!(reopened.open(1), Ok(SavedConversation { header, turns }));
}

#[test]
fn search_takes_any_text_and_follows_changes() {
    let folder = TempDir::new().unwrap();
    let mut history = open(&folder);
    let mut attached = question(1, "What is the door code?");
    attached.attachments.push(Attachment { name: "note".into(), text: "It is 4711.".into(), ..Attachment::default() });
    save(&mut history, &header(1, "Doors"), Some(&attached)).unwrap();
    save(&mut history, &header(2, "Café"), Some(&question(2, "東京タワー and \"quoted\" 100% NEAR(a b)"))).unwrap();
    save(&mut history, &header(2, "Café"), Some(&turn(3, Some(2), Role::Assistant, "A door, in Östersund"))).unwrap();
    save(&mut history, &header(3, "Never sent"), None).unwrap();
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
        assert_eq!(found(&mut history, words), expected, "{words}");
    }
    assert!(history.search("4711").0[0].excerpt.contains("It is 4711."));

    save(&mut history, &header(1, "Gates"), None).unwrap();
    save(&mut history, &header(2, "Café"), Some(&turn(3, Some(2), Role::Assistant, "A window"))).unwrap();
    assert_eq!((found(&mut history, "gates"), found(&mut history, "door")), (vec![1], vec![1]));
    apply(&mut history, Change::RemoveTurn { conversation: 1, turn: 1 }).unwrap();
    assert_eq!((found(&mut history, ""), found(&mut history, "4711")), (vec![2], vec![]));
    history.delete(2, TIMEOUT).unwrap();
    assert_eq!(history.latest(), Ok(None));
    assert!(history.open(2).unwrap_err().message.contains("deleted"));
}

#[test]
fn deleted_text_is_gone_from_the_files_while_they_are_open() {
    let folder = TempDir::new().unwrap();
    let (mut history, mut random) = (open(&folder), fastrand::Rng::with_seed(1));
    // Turns of two conversations that grow side by side share pages, and move between them.
    for id in 0..200 {
        let (title, word) = [("Kept", "window "), ("qzxjw", "qzxjw ")][id as usize % 2];
        let mut turn = question(id % 40, &word.repeat(random.usize(1..300)));
        turn.message.reasoning_content = word.to_owned();
        save(&mut history, &header(1 + id % 2, title), Some(&turn)).unwrap();
    }
    history.delete(2, TIMEOUT).unwrap();
    for traces in [Traces::Pages, Traces::Log] {
        history.database.write(TIMEOUT, |database| traces.erase(database)).unwrap();
    }
    assert_eq!(found(&mut history, "window"), [1]);
    for name in ["history.sqlite", "history.sqlite-wal"] {
        let bytes = fs::read(folder.path().join(name)).unwrap();
        assert!(!bytes.windows(3).any(|it| it == b"qzx" || it == b"zxj"), "{name}");
    }
}

fn with_picture(id: Id, bytes: &[u8]) -> Turn {
    let picture = Some(AttachedPicture::new(Picture::new(bytes), "PNG".into(), 3, 2));
    let attachment = Attachment { name: "sunset.png".into(), picture, ..Attachment::default() };
    Turn { attachments: vec![attachment], ..question(id, "Where?") }
}

#[test]
fn a_picture_is_written_once_and_read_only_when_its_conversation_opens() {
    let folder = TempDir::new().unwrap();
    let mut history = open(&folder);
    let mut turn = with_picture(1, &vec![7; 1_000_000]);
    save(&mut history, &header(1, ""), Some(&turn)).unwrap();
    execute(&mut history, "PRAGMA wal_checkpoint(TRUNCATE)");
    turn.pinned = true;
    for conversation in [1, 2] {
        save(&mut history, &header(conversation, ""), Some(&turn)).unwrap();
    }
    assert!(fs::metadata(folder.path().join("history.sqlite-wal")).unwrap().len() < 500_000);
    assert_eq!(open(&folder).open(2).unwrap().turns, [turn]);

    execute(&mut history, "ALTER TABLE pictures RENAME TO hidden");
    assert_eq!((found(&mut history, "sunset"), history.latest()), (vec![2, 1], Ok(Some(2))));
    assert!(history.open(2).is_err());
}

#[test]
fn a_picture_goes_with_the_last_turn_that_has_it_and_moves_with_its_conversation() {
    let folder = TempDir::new().unwrap();
    let mut history = open(&folder);
    let count = |history: &mut History| -> u32 {
        history.read(|database| Ok(database.query_row("SELECT count(*) FROM pictures", [], |row| row.get(0))?)).unwrap()
    };
    let turns = [with_picture(1, b"first"), with_picture(2, b"first"), with_picture(3, b"second")];
    turns.iter().for_each(|turn| save(&mut history, &header(1, ""), Some(turn)).unwrap());
    for (turn, left) in [(1, 2), (2, 1)] {
        apply(&mut history, Change::RemoveTurn { conversation: 1, turn }).unwrap();
        assert_eq!(count(&mut history), left);
    }
    fs::rename(folder.path().join("history.sqlite"), folder.path().join("moved")).unwrap();
    assert!(history.follow_move().unwrap());
    save(&mut history, &header(1, ""), Some(&question(4, "And?"))).unwrap();
    assert_eq!(open(&folder).open(1).unwrap().turns[0], turns[2]);
}

#[test]
fn a_migration_that_is_killed_or_fills_the_disk_loses_nothing() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("history.sqlite");
    fs::write(&path, include_bytes!("../../tests/released/0.1.0/history.sqlite")).unwrap();
    let everything = |folder: &TempDir| {
        let mut history = open(folder);
        Vec::from_iter(history.ids().unwrap().into_iter().map(|id| history.open(id).unwrap()))
    };
    let before = everything(&folder);

    // The copies are the files as a kill leaves them once the migration's pages have reached the disk.
    let (after_kill, mut database) = (TempDir::new().unwrap(), Connection::open(&path).unwrap());
    database.execute_batch(&format!("BEGIN; {}", schema::MIGRATIONS[1..].concat())).unwrap();
    database.cache_flush().unwrap();
    for file in
        crate::files::children(folder.path()).iter().filter(|file| !crate::files::file_name(file).ends_with("-shm"))
    {
        fs::copy(file, after_kill.path().join(file.file_name().unwrap())).unwrap();
    }
    assert!(crate::files::children(after_kill.path()).len() > 1);
    assert_eq!(everything(&after_kill), before);

    database.execute_batch("ROLLBACK; VACUUM; PRAGMA max_page_count = 1").unwrap();
    assert!(schema::migrate(&mut database, &schema::MIGRATIONS).unwrap_err().to_string().contains("full"));
    assert_eq!((schema::format(&database).unwrap(), &everything(&folder)), (1, &before));

    let turn = with_picture(1, b"file");
    save(&mut open(&after_kill), &header(1, ""), Some(&turn)).unwrap();
    let after = everything(&after_kill);
    assert_eq!((&after[0].turns, &after[1..]), (&vec![turn], &before[..]));
}

#[test]
fn a_message_to_a_deleted_conversation_is_given_back_and_not_written() {
    let folder = TempDir::new().unwrap();
    let (mut first, mut second) = (open(&folder), open(&folder));
    save(&mut first, &header(1, ""), Some(&question(1, "first"))).unwrap();
    first.delete(1, TIMEOUT).unwrap();
    save(&mut second, &header(1, ""), Some(&question(2, "late"))).unwrap();
    assert_eq!(second.deletions(), HashMap::from([(1, vec![question(2, "late")])]));
    assert_eq!((first.latest(), second.latest(), first.deletions().len()), (Ok(None), Ok(None), 0));
}

#[test]
fn a_full_disk_is_reported_and_the_next_save_catches_up() {
    let folder = TempDir::new().unwrap();
    let mut history = open(&folder);
    save(&mut history, &header(1, ""), Some(&question(1, "first"))).unwrap();
    execute(&mut history, "PRAGMA max_page_count = 1");
    let long = question(2, &"long ".repeat(10_000));
    assert!(save(&mut history, &header(1, ""), Some(&long)).unwrap_err().to_string().contains("full"));
    assert_eq!([open(&folder).open(1), history.open(1)].map(|saved| saved.unwrap().turns.len()), [1, 2]);

    execute(&mut history, "PRAGMA max_page_count = 100000");
    history.save(TIMEOUT).unwrap();
    assert_eq!(open(&folder).open(1).unwrap().turns[1], long);
}

#[test]
fn migrations_that_fail_halfway_leave_the_released_format() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("history.sqlite");
    fs::write(&path, include_bytes!("../../tests/released/0.1.0/history.sqlite")).unwrap();
    let before = open(&folder).search("");
    let migrations = [&schema::MIGRATIONS[..], &["DELETE FROM turns; DROP TABLE absent"]].concat();
    let mut database = Connection::open(path).unwrap();
    assert!(schema::migrate(&mut database, &migrations).is_err());
    assert_eq!((schema::format(&database).unwrap(), &open(&folder).search("")), (1, &before));
    schema::migrate(&mut database, &schema::MIGRATIONS).unwrap();
    assert_eq!((schema::format(&database).unwrap(), &open(&folder).search("")), (3, &before));
    assert_eq!(before.0.len(), 2);
}

#[test]
fn instances_that_start_together_lose_nothing() {
    let folder = TempDir::new().unwrap();
    std::thread::scope(|scope| {
        for instance in 0..4 {
            let folder = &folder;
            scope.spawn(move || {
                let mut history = open(folder);
                for id in instance * 25..instance * 25 + 25 {
                    // Two connections that both switch to the write-ahead log do not wait for each other, so one tries
                    // again.
                    let mut saved = save(&mut history, &header(1, ""), Some(&question(id, "hi")));
                    while saved.as_ref().is_err_and(database::is_locked) {
                        saved = history.save(TIMEOUT);
                    }
                    saved.unwrap();
                }
            });
        }
    });
    assert_eq!(open(&folder).load(1).unwrap().turns.len(), 100);
}

#[test]
fn a_file_that_cannot_be_used_is_named_and_left_alone() {
    let made_by = |statement: &str| {
        let folder = TempDir::new().unwrap();
        execute(&mut open(&folder), statement);
        fs::read(folder.path().join("history.sqlite")).unwrap()
    };
    for (bytes, cause) in [
        (vec![0; 8192], "not a database"),
        (vec![b'x'], "not a database"),
        (made_by("")[..5000].to_vec(), "malformed"),
        (made_by("PRAGMA user_version = 99"), "format is 99"),
        (made_by("PRAGMA application_id = 0"), "another program"),
    ] {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("history.sqlite");
        fs::write(&path, &bytes).unwrap();
        let mut history = History::at(path.clone());
        let problem = history.latest().expect_err(cause);
        assert!(problem.subject.ends_with("history.sqlite") && problem.message.contains(cause), "{problem}");
        save(&mut history, &header(1, ""), Some(&question(1, "still works"))).unwrap_err();
        assert_eq!(found(&mut history, "works"), [1]);
        drop(history);
        assert!(fs::read(path).unwrap() == bytes, "{cause}");
    }
}

#[test]
fn the_oldest_caches_go_first() {
    let folder = TempDir::new().unwrap();
    for (name, hours) in [
        ("1.kv", 1),
        ("2.kv", 3),
        ("3.kv", 2),
        ("4.kv.1.partial", 5),
        ("5.kv.1.partial", 0),
        ("6.kv", 0),
        ("6.kv.1.partial", 0),
        ("x", 9),
    ] {
        let file = fs::File::create(folder.path().join(name)).unwrap();
        file.set_len(100).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)).unwrap();
    }
    caches::trim(folder.path(), 250, &HashSet::from([6]));
    assert_eq!(crate::files::names_under(folder.path()), ["1.kv", "3.kv", "5.kv.1.partial", "x"]);
}

#[test]
fn an_export_keeps_reasoning_apart() {
    let folder = TempDir::new().unwrap();
    let mut turns = vec![question(1, "Why?"), turn(2, Some(1), Role::Assistant, "Because.")];
    turns[1].message.reasoning_content = "Hmm.".into();
    let export = |name: &str| {
        let path = folder.path().join(name).display().to_string();
        export::export(sconce_session::Export {
            path,
            title: "Title".into(),
            persona: None,
            system: None,
            turns: turns.clone(),
            overwrite: false,
        })
    };
    let exported = |name: &str| export(name).map(|_| fs::read_to_string(folder.path().join(name)).unwrap()).unwrap();
    let messages: Vec<_> = turns.iter().map(Turn::to_message).collect();
    assert_eq!(serde_json::from_str::<Vec<Message>>(&exported("day.json")).unwrap(), messages);
    let reply = "## Assistant\n\n<details>\n<summary>Reasoning</summary>\n\nHmm.\n\n</details>\n\nBecause.\n";
    assert_eq!(exported("day.md"), format!("# Title\n\n## User\n\nWhy?\n\n{reply}"));
    assert_eq!(export("no/day.md").unwrap_err().code, Code::WriteFailed);
}
