//! Pictures in saved conversations, the journal and exports.

use std::fs;

use serde_json::Value;

use super::{file_in, photograph, png, run, sent};
use crate::assemble::files;
use crate::support::pty::{IDLE, Pty};
use crate::support::{MockServer, Sandbox, etag};
use crate::{answering, assert_has};

const SECRET: &str = "qzxjw";

fn conversation(sandbox: &Sandbox, line: &str) -> String {
    run(sandbox, &format!("{line} --save")).expect(0).json()["conversation"].as_str().unwrap().to_owned()
}

#[test]
fn a_picture_joins_a_history_of_format_1_and_is_erased_with_its_last_conversation() {
    let (sandbox, server) = answering(&["Seen."]);
    sandbox.write("sconce/history.sqlite", include_bytes!("../../released/0.1.0/history.sqlite"));
    let old = run(&sandbox, "history search 4711").json()["conversations"][0]["id"].as_str().unwrap().to_owned();
    let messages = || run(&sandbox, &format!("history export {old}")).expect(0).json()["messages"].take();
    let before = messages();
    let file = sandbox.write("holiday.jpg", photograph(SECRET));
    conversation(&sandbox, &format!("ask -m far --resume {old} -f holiday.jpg Where?"));
    let new = conversation(&sandbox, "ask -m far -f holiday.jpg");
    fs::remove_file(file).unwrap();
    assert_eq!(messages().as_array().unwrap()[..7], before.as_array().unwrap()[..]);
    let stored = fs::read(sandbox.path("sconce/history.sqlite")).unwrap();
    assert_eq!(stored.windows(SECRET.len()).filter(|bytes| *bytes == SECRET.as_bytes()).count(), 1);
    assert_eq!(run(&sandbox, "history search holiday").json()["conversations"].as_array().unwrap().len(), 2);

    run(&sandbox, &format!("history delete {old}")).expect(0);
    run(&sandbox, &format!("ask --resume {new} And?")).expect(0);
    assert_eq!(sent(&server), ["<32×48>", "Seen.", "And?"]);
    run(&sandbox, &format!("history delete {new}")).expect(0);
    assert_eq!(sandbox.files_holding(SECRET), [""; 0]);
}

#[test]
fn a_picture_waits_in_the_journal_and_is_erased_from_it() {
    let (sandbox, server) = answering(&["Seen."]);
    let database = sandbox.write("sconce/history.sqlite", "not a database");
    sandbox.write("kept.jpg", photograph("kept picture"));
    sandbox.write("gone.jpg", photograph(SECRET));
    for name in ["kept.jpg", "gone.jpg"] {
        assert!(run(&sandbox, &format!("ask -m far -f {name}")).expect(0).json()["not_saved"].is_string());
    }
    assert_eq!(sandbox.files_holding(SECRET).len(), 1);
    fs::remove_file(database).unwrap();
    run(&sandbox, "history delete last").expect(0);
    assert_eq!(sandbox.files_holding(SECRET), [""; 0]);

    run(&sandbox, "ask -c And?").expect(0);
    assert_eq!(sent(&server), ["<32×48>", "Seen.", "And?"]);
    assert_eq!(sandbox.files_holding("kept picture"), [sandbox.path("sconce/history.sqlite").to_str().unwrap()]);
}

#[test]
fn a_drafts_picture_outlasts_a_kill_and_leaves_the_journal_once_it_is_sent() {
    let (sandbox, server) = answering(&["Seen."]);
    let file = sandbox.write("a.jpg", photograph(SECRET));
    let mut chat = Pty::start(&sandbox, &["far"]);
    chat.see(IDLE).send("/attach a.jpg").see("[a.jpg · 32×48").signal(libc::SIGKILL).exit_status();
    fs::remove_file(file).unwrap();
    let mut chat = Pty::start(&sandbox, &["far"]);
    chat.see("[a.jpg · 32×48").send("What?").see("Seen.").see(IDLE).ctrl('d').exits_with(0);
    assert_eq!(sent(&server), ["<32×48>What?"]);
    assert_eq!(sandbox.files_holding(SECRET), [sandbox.path("sconce/history.sqlite").to_str().unwrap()]);
}

#[test]
fn a_picture_that_the_journal_cannot_take_is_rescued() {
    let (mut sandbox, _server) = answering(&["Seen."]);
    sandbox.write("sconce/unsent", "a file in the folder's place");
    let file = sandbox.write("tmp/a.png", png(4, 3));
    sandbox.set("TMPDIR", sandbox.path("tmp"));
    let mut chat = Pty::start(&sandbox, &["far"]);
    chat.see(IDLE).send("/attach tmp/a.png").see("a.png · 4×3").signal(libc::SIGTERM).exit_status();
    let rescued = files(&sandbox.path("tmp"), "sconce-unsaved-*.md").remove(0);
    let text = fs::read_to_string(&rescued).unwrap();
    let link = text.split_once("![tmp/a.png](").unwrap().1.split_once(')').unwrap().0;
    assert_eq!(fs::read(rescued.with_file_name(link)).unwrap(), fs::read(file).unwrap());
}

#[test]
fn a_damaged_copy_costs_only_its_picture_until_that_is_attached_again() {
    let (sandbox, server) = answering(&["Seen."]);
    sandbox.write("a.png", png(4, 3));
    run(&sandbox, "ask -m far -f a.png What?").expect(0);
    let database = rusqlite::Connection::open(sandbox.path("sconce/history.sqlite")).unwrap();
    assert_eq!(database.execute("UPDATE pictures SET file = ?1", [png(5, 5)]), Ok(1));
    assert_has(&run(&sandbox, "ask -c And?").expect(0).diagnostic("picture-unseen"), &["a.png", "damaged"]);
    assert_has(&sent(&server)[0], &["you cannot see it", "What?"]);
    run(&sandbox, "ask -c -f a.png").expect(0);
    run(&sandbox, "ask -c Now?").expect(0);
    assert_eq!(sent(&server)[0], "<4×3>What?");
}

/// Saves a conversation with `a.jpg`, which fills several pages, and one with `b.png`. Then it zeroes the first of the
/// pages that the query `page` finds in `dbstat`, or makes it link to the page that `link` finds.
fn with_damaged_page(page: &str, link: Option<&str>) -> (Sandbox, MockServer, [String; 2]) {
    let (sandbox, server) = answering(&["Seen."]);
    sandbox.write("a.jpg", photograph(&SECRET.repeat(2000)));
    sandbox.write("b.png", png(4, 3));
    let ids = ["a.jpg", "b.png"].map(|name| conversation(&sandbox, &format!("ask -m far -f {name} What?")));
    let path = sandbox.path("sconce/history.sqlite");
    let database = rusqlite::Connection::open(&path).unwrap();
    let find = |condition: &str| -> u32 {
        let query = format!("SELECT pageno FROM dbstat WHERE {condition} ORDER BY path");
        database.query_row(&query, [], |row| row.get(0)).unwrap()
    };
    let (page, link) = (find(page) as usize, link.map_or(0, find));
    drop(database);
    let mut bytes = fs::read(&path).unwrap();
    let page = bytes.chunks_mut(4096).nth(page - 1).unwrap();
    page.fill(0);
    page[..4].copy_from_slice(&link.to_be_bytes());
    fs::write(path, bytes).unwrap();
    (sandbox, server, ids)
}

const OVERFLOW: &str = "name = 'pictures' AND pagetype = 'overflow'";

#[test]
fn a_damaged_page_of_pictures_stops_neither_saving_nor_deleting() {
    for (page, link, keeps_other) in [
        (OVERFLOW, None, true),
        (OVERFLOW, Some("name = 'turns'"), true),
        ("name = 'sqlite_autoindex_pictures_1'", None, true),
        ("name = 'pictures'", None, false),
    ] {
        for first_step in ["attach again", "delete it", "delete another"] {
            println!("{page}, {link:?}, {first_step}");
            let (sandbox, server, [damaged, other]) = with_damaged_page(page, link);
            let text_only = conversation(&sandbox, "ask -m far Hi");
            let resume = |id: &str, words: &str| {
                let json = run(&sandbox, &format!("ask --resume {id} {words}")).expect(0).json();
                assert_eq!(json["not_saved"], Value::Null);
                sent(&server)
            };
            match first_step {
                "attach again" => {
                    assert_has(&resume(&damaged, "-f a.jpg This.")[0], &["you cannot see it"]);
                    assert_eq!(resume(&damaged, "So?"), ["<32×48>What?", "Seen.", "<32×48>This.", "Seen.", "So?"]);
                }
                "delete another" => drop(run(&sandbox, &format!("history delete {text_only}")).expect(0)),
                _ => {}
            }
            run(&sandbox, &format!("history delete {damaged}")).expect(0);
            assert_eq!(sandbox.files_holding(SECRET), [""; 0]);
            let messages = resume(&other, "And?");
            assert!(messages[0].ends_with("What?") && messages[1..] == ["Seen.", "And?"], "{messages:?}");
            assert_eq!(messages[0].starts_with("<4×3>"), keeps_other);
            let database = rusqlite::Connection::open(sandbox.path("sconce/history.sqlite")).unwrap();
            assert_eq!(database.query_row("PRAGMA integrity_check", [], |row| row.get(0)), Ok("ok".to_owned()));
        }
    }
}

#[test]
fn exports_hold_the_files_and_json_is_read_back() {
    let (sandbox, server) = answering(&["Seen."]);
    let (first, second) = (photograph(SECRET), png(4, 3));
    sandbox.write("a[1].jpg", &first);
    sandbox.write("b.png", &second);
    run(&sandbox, "ask -m far -f a[1].jpg -f b.png Which?").expect(0);

    sandbox.run(&["history", "export", "last", "my day.md"]).expect(0);
    let markdown = fs::read_to_string(sandbox.path("my day.md")).unwrap();
    for (label, file, extension) in [(r"a\[1\].jpg", &first, "jpg"), ("b.png", &second, "png")] {
        let name = format!("{}.{extension}", &etag(file)[..16]);
        assert_has(&markdown, &[&format!("![{label}](my%20day-pictures/{name})")]);
        assert_eq!(&fs::read(sandbox.path(&format!("my day-pictures/{name}"))).unwrap(), file);
    }
    let printed = sandbox.run(&["history", "export", "last"]).expect(0);
    assert_has(&(printed.stdout + &printed.stderr), &["Picture b.png (PNG, 4×3)", "only named"]);

    run(&sandbox, "history export last day.json").expect(0);
    let json: Value = serde_json::from_slice(&fs::read(sandbox.path("day.json")).unwrap()).unwrap();
    assert_eq!(file_in(&json[0]["content"][0]), ("image/jpeg", first));
    assert_eq!(run(&sandbox, "history export last").json()["messages"], json);
    run(&sandbox, "ask -m far --messages day.json So?").expect(0);
    assert_eq!(sent(&server), ["<32×48><4×3>Which?", "Seen.", "So?"]);
}
