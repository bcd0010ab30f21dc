//! A history that is full, locked, damaged or moved loses nothing, and says what is wrong.

use std::fs;

use crate::released::released;
use crate::support::pty::{ENTER, ESC, IDLE, Pty};
use crate::support::{Sandbox, openai, program, seed, wait_until};
use crate::{open, scripted};

/// Starts a chat in which a write past the limit of [`limit_files`] fails, as on a full disk.
fn open_with_limit(sandbox: &Sandbox, blocks: &str, argument: &str) -> Pty {
    let script = "trap '' XFSZ; ulimit -S -f \"$1\"; exec \"$0\" \"$2\"";
    let mut chat = Pty::start_program(sandbox, "bash", &["-c", script, program(), blocks, argument]);
    chat.see(IDLE).resize_and_wait(160, 40);
    chat
}

pub fn limit_files(chat: &mut Pty, bytes: libc::rlim_t) -> &mut Pty {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the new limit outlives the call, and the old one is not asked for.
    assert_eq!(unsafe { libc::prlimit(chat.id() as libc::pid_t, libc::RLIMIT_FSIZE, &limit, std::ptr::null_mut()) }, 0);
    chat
}

#[test]
fn turns_from_a_full_disk_are_saved_once_there_is_room() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    let mut chat = open_with_limit(&sandbox, "0", "script");
    chat.run("Precious").see("could not be saved");
    limit_files(&mut chat, libc::RLIM_INFINITY).send("/exit").exits_with(0);
    seed::wait_for_turns(&sandbox, 2);
    open(&sandbox, &["--continue"]).see("› Precious Fine.");
}

#[test]
fn what_can_be_saved_nowhere_is_printed() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    let mut chat = open_with_limit(&sandbox, "0", "script");
    chat.run("Precious").press("unsent").see("› unsent").signal(libc::SIGTERM).exits_with(1);
    chat.see("saved nowhere").see("## User Precious ## Assistant (script) Fine. ## Draft unsent");
}

#[test]
fn what_its_folder_cannot_take_goes_to_a_temporary_file() {
    let (mut sandbox, _server) = scripted([openai::says("Fine.")]);
    let scratch = sandbox.write("scratch/other", "").with_file_name("");
    sandbox.write("sconce/unsent", "a file in the folder's place");
    sandbox.write("sconce/history.sqlite", "not a database");
    let mut chat = open(sandbox.set("TMPDIR", &scratch), &["script"]);
    chat.run("Precious").ctrl('d').exits_with(1);
    let is_rescued = |file: fs::DirEntry| {
        chat.shows(file.path().to_str().unwrap()) && fs::read_to_string(file.path()).unwrap().contains("Precious")
    };
    assert!(fs::read_dir(scratch).unwrap().flatten().any(is_rescued), "{}", chat.screen());
}

#[test]
fn a_full_disk_can_be_read_and_deletes_nothing() {
    for leaves_a_log in [false, true] {
        let (sandbox, _server) = scripted([openai::says("Fine.")]);
        let mut chat = open(&sandbox, &["script"]);
        chat.run("Precious");
        if leaves_a_log {
            seed::wait_for_turns(&sandbox, 2);
            chat.signal(libc::SIGKILL).exit_status();
            fs::remove_dir_all(sandbox.home().join("unsent")).unwrap();
        } else {
            chat.ctrl('d').exits_with(0);
        }
        let mut chat = open_with_limit(&sandbox, "0", "--continue");
        chat.see("› Precious Fine.").send("/resume preci").see("1 conversation").press(ESC).see(IDLE);
        chat.send("/delete").see("for good?").press(ENTER).see("was not deleted").see(IDLE);
        assert!(chat.shows("› Precious Fine.") && !chat.shows("Deleted"));
        chat.ctrl('d').exits_with(0);
    }
}

#[test]
fn a_locked_history_holds_up_no_key_and_loses_no_turn() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    open(&sandbox, &["script"]).run("First").ctrl('d').exits_with(0);
    let other = seed::database(&sandbox);
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    let mut chat = open(&sandbox, &["--continue"]);
    // Had the screen waited for the lock, the deletion would have ended before the key showed.
    chat.run("Second").send("/delete").see("for good?").press(ENTER).see("deleting").press("x").see("› x");
    assert!(chat.shows("deleting"));
    chat.see("was not deleted").ctrl('u').see(IDLE).run("/new").send("/resume second").see("1 conversation");
    chat.signal(libc::SIGKILL).exit_status();

    let mut chat = Pty::start(&sandbox, &["--continue"]);
    chat.see("› Second Fine.").see(IDLE).run("Third").ctrl('d').exits_with(1);
    chat.see("database is locked").see("a later start adds it");
    other.execute_batch("COMMIT").unwrap();
    open(&sandbox, &["script"]).ctrl('d').exits_with(0);
    seed::wait_for_turns(&sandbox, 6);
    assert_eq!(fs::read_dir(sandbox.home().join("unsent")).unwrap().count(), 0);
}

#[test]
fn a_damaged_page_is_shown_in_the_list_and_the_file_is_left_alone() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    let file = sandbox.home().join("history.sqlite");
    for table in ["conversations", "search_docsize"] {
        open(&sandbox, &["script"]).run("First").ctrl('d').exits_with(0);
        let root = "SELECT rootpage FROM sqlite_schema WHERE name = ?1";
        let page = seed::database(&sandbox).query_row(root, [table], |row| row.get::<_, u32>(0)).unwrap() as usize;
        let mut bytes = fs::read(&file).unwrap();
        bytes[(page - 1) * 4096..page * 4096].fill(0xff);
        fs::write(&file, &bytes).unwrap();

        let mut chat = open(&sandbox, &["script"]);
        if table == "conversations" {
            chat.send("/resume").see("conversations could not be read").see("history-unreadable").press(ESC).see(IDLE);
        }
        chat.run("Second").see("could not be saved").see("Move it away").ctrl('d').exits_with(1);
        assert!(fs::read(&file).unwrap() == bytes);
        assert_eq!(fs::metadata(sandbox.home().join("history.sqlite-wal")).map_or(0, |log| log.len()), 0);
        fs::remove_file(&file).unwrap();
        open(&sandbox, &["--continue"]).see("› Second Fine.").ctrl('d').exits_with(0);
    }
}

#[test]
fn a_move_is_noticed_and_both_files_are_whole() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.run("First");
    seed::wait_for_turns(&sandbox, 2);
    let mut other = open(&sandbox, &["script"]);
    fs::rename(sandbox.home().join("history.sqlite"), sandbox.path("moved.sqlite")).unwrap();
    chat.run("Second").see("history-moved").ctrl('d').exits_with(0);
    other.see("history-moved").run("Elsewhere").ctrl('d').exits_with(0);

    let mut chat = open(&sandbox, &["script"]);
    chat.send("/resume first").see("1 conversation").press(ENTER).see("› First Fine.").see("› Second Fine.");
    seed::wait_for_turns(&sandbox, 6);
    let moved = rusqlite::Connection::open(sandbox.path("moved.sqlite")).unwrap();
    assert_eq!(moved.query_row("SELECT min(prompt) FROM turns", [], |row| row.get(0)), Ok("First".to_owned()));
}

/// A rising limit on file sizes stops the migration in the middle of each page, where the process is then killed.
#[test]
fn a_kill_in_the_middle_of_a_migration_loses_nothing() {
    let (sandbox, _server) = scripted([]);
    sandbox.write("sconce/history.sqlite", released("history.sqlite"));
    let log_bytes = || fs::metadata(sandbox.home().join("history.sqlite-wal")).unwrap().len();
    // This connection keeps the log and its index in being, so that only the migration's own writes meet the limit.
    let database = seed::database(&sandbox);
    let text = |query: &str| database.query_row(query, [], |row| row.get::<_, String>(0)).unwrap();
    let contents =
        || ["SELECT group_concat(turn) FROM turns", "SELECT group_concat(header) FROM conversations"].map(text);
    let is_migrated = || text("SELECT format('%d', user_version) FROM pragma_user_version") != "1";
    let (before, mut kills_in_mid_write) = (contents(), 0);
    for kibibytes in (2..).step_by(4) {
        let script = format!("ulimit -c 0 -f {kibibytes}; exec \"$0\" script");
        let mut chat = Pty::start_program(&sandbox, "bash", &["-c", &script, program()]);
        wait_until("the limit is met", || log_bytes() == kibibytes * 1024 || is_migrated());
        chat.signal(libc::SIGKILL).exit_status();
        assert_eq!((contents(), text("PRAGMA integrity_check")), (before.clone(), "ok".to_owned()));
        if is_migrated() {
            break;
        }
        assert_eq!(text("SELECT format('%d', count(*)) FROM sqlite_schema WHERE name = 'deleted'"), "0");
        kills_in_mid_write += 1;
    }
    assert!(kills_in_mid_write >= 2, "{kills_in_mid_write}");
    open(&sandbox, &["--continue"]).see("Name a colour. Blue.");
}
