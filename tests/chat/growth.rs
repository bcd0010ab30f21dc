//! Measures a usual job, ten times that job, and one past a limit.
//!
//! `cargo test --release --test chat growth -- --ignored --nocapture` prints processor time and peak memory.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use crate::support::pty::{ENTER, ESC, IDLE, Pty};
use crate::support::usage::Usage;
use crate::support::{Finished, Sandbox, openai, seed};
use crate::{assemble, open, scripted};

const CTRL_HOME: &str = "\x1b[1;5H";

fn at_two_sizes(what: &str, usual: usize, job: impl Fn(&Sandbox, usize) -> Pty) {
    let [small, large] = [usual, 10 * usual].map(|size| {
        let (sandbox, _server) = scripted([openai::says("Fine.")]);
        open(&sandbox, &["script"]).run("Hello").ctrl('d').exits_with(0);
        Usage::so_far(&job(&sandbox, size))
    });
    println!("{what}: {usual} take {small}; {} take {large}", 10 * usual);
    assert!(large.peak_bytes < 10 * small.peak_bytes);
}

#[test]
#[ignore = "a measurement"]
fn ten_times_the_job() {
    at_two_sizes("turns reopened, scrolled, searched and added to", 2000, |sandbox, turns| {
        seed::lengthen(sandbox, turns as i64);
        let mut chat = open(sandbox, &["--continue"]);
        chat.press(CTRL_HOME)
            .see("› Hello")
            .send("/find hello")
            .see("1 of 1")
            .press(ESC)
            .see(IDLE)
            .run("More")
            .see("Fine.");
        chat
    });
    at_two_sizes("bytes pasted and sent", 500_000, |sandbox, bytes| {
        let mut chat = open(sandbox, &["script"]);
        chat.paste(&prose(bytes)).see("[pasted").press(ENTER).see("Fine.").see(IDLE);
        chat
    });
    at_two_sizes("bytes attached and sent", 500_000, |sandbox, bytes| {
        sandbox.write("notes.txt", prose(bytes));
        let mut chat = open(sandbox, &["script"]);
        chat.run("/attach notes.txt").run("Well?").see("Fine.");
        chat
    });
    at_two_sizes("conversations searched, and one opened", 1000, |sandbox, conversations| {
        seed::add_conversations(sandbox, conversations as i64);
        let mut chat = open(sandbox, &["script"]);
        chat.send("/resume short point").see(&format!("Topic {conversations}")).press(ENTER).see("One short point");
        chat
    });
    at_two_sizes("models listed, each with its verdict", 100, |sandbox, models| {
        let file = assemble::assemble("gguf-llama", &sandbox.path("source"));
        for model in 0..models {
            let folder = sandbox.path(&format!(".lmstudio/models/me/m{model:04}"));
            fs::create_dir_all(&folder)
                .and_then(|()| fs::hard_link(&file, folder.join(format!("m{model:04}.gguf"))))
                .unwrap();
        }
        let mut chat = open(sandbox, &["script"]);
        chat.send("/model")
            .see("m0000")
            .press(&format!("m{:04}", models - 1))
            .see(&format!("m{:04} · llama", models - 1));
        chat
    });
}

/// Makes lines of words that differ, so that the search index grows as it would with real text.
fn prose(bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let character = |at| {
        if at % 80 == 79 {
            '\n'
        } else if at % 6 == 5 {
            ' '
        } else {
            random.char('a'..='p')
        }
    };
    (0..bytes).map(character).collect()
}

#[test]
fn a_file_past_its_limit_is_refused_in_little_memory() {
    let (sandbox, _server) = scripted([]);
    for name in ["sconce/config.toml", "sconce/themes/mine.toml", "notes.txt"] {
        File::options()
            .write(true)
            .open(sandbox.write(name, "# text\n".repeat(10_000)))
            .unwrap()
            .set_len(1 << 30)
            .unwrap();
    }
    let mut chat = open(&sandbox, &["script"]);
    chat.see("config.toml").see("mine.toml").see("over the limit of 32 MB");
    let usage = Usage::so_far(chat.send("/attach notes.txt").see("over the limit of 8 MB"));
    println!("a config, a theme and an attachment of 1 GB: {usage}");
    assert!(usage.peak_bytes < 100_000_000);
}

#[test]
#[ignore = "a measurement"]
fn a_paste_or_a_pipe_past_its_limit() {
    let (sandbox, _server) = scripted([]);
    let text = prose(9_000_000);
    for (what, keys) in
        [("a paste", format!("\x1b[200~{text}\x1b[201~")), ("a paste without brackets", text.replace('\n', "\r"))]
    {
        let mut chat = open(&sandbox, &["script"]);
        let usage = Usage::so_far(chat.press(&keys).see("Nothing was pasted"));
        println!("{what} of 9 MB: {usage}");
        assert!(usage.peak_bytes < 100_000_000);
    }

    let mut child = sandbox.command(&["ask", "-m", "script"]).stdin(Stdio::piped()).spawn().unwrap();
    let (mut input, mut last) = (child.stdin.take().unwrap(), None);
    while input.write_all(&text.as_bytes()[..100_000]).is_ok() {
        last = Usage::of(child.id()).or(last);
    }
    let usage = last.unwrap();
    println!("an endless pipe: {usage}");
    assert!(Finished::from(child).expect(1).stderr.contains("32 MB") && usage.peak_bytes < 100_000_000);
}
