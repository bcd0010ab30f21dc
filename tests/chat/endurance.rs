//! Kills at random moments, and long sessions. The full runs: `cargo test --test chat endurance -- --ignored --nocapture`.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::pty::{ENTER, ESC, IDLE, Pty};
use crate::support::usage::Usage;
use crate::support::{MockHub, Sandbox, etag, openai, seed};
use crate::{open, scripted, stalls_after, with_cases};

/// The memory that the allocator and the database's page cache may take on in a long session.
const SLACK_BYTES: u64 = 4_000_000;
/// How much the heap may grow with each turn in a typical round.
const BYTES_PER_TURN: u64 = 12_000;
const ROUNDS: usize = 10;
/// The screen keeps the layouts of its last hundred blocks, so the heap grows faster until it has that many.
const WARM_UP_TURNS: usize = 75;
const WARM_UP_SWITCHES: usize = 40;

#[test]
fn a_few_kills_lose_nothing() {
    kill_in_saves(4);
    kill_while_composing(5);
    kill_in_downloads(4);
}

#[test]
#[ignore = "takes a minute"]
fn a_hundred_kills_lose_nothing() {
    kill_in_saves(100);
    kill_while_composing(100);
    kill_in_downloads(100);
}

#[test]
fn memory_is_flat_in_a_short_session() {
    take_turns(100);
    switch_models(40);
}

#[test]
#[ignore = "takes minutes"]
fn memory_is_flat_in_a_long_session() {
    take_turns(1000);
    switch_models(100);
}

/// Random moments in a piece of work.
struct Moments(Duration, fastrand::Rng);

impl Moments {
    fn of(work: impl FnOnce()) -> Self {
        let start = Instant::now();
        work();
        Self(start.elapsed(), fastrand::Rng::with_seed(1))
    }

    /// Picks a moment. Early ones are likelier, as the time taken also counts showing the result.
    fn pick(&mut self) -> Duration {
        self.0.mul_f64(self.1.f64().powi(2))
    }
}

/// Kills the chat while it saves. Half of the kills meet long messages to a server, and half a local model whose KV
/// cache is being saved.
fn kill_in_saves(kills: usize) {
    let (remote, _server) = scripted([openai::says("Fine.")]);
    let filler: String = (0..2500).map(|word| format!("w{word} ")).collect();
    for (sandbox, model, filler) in [(remote, "script", filler.as_str()), (with_cases(&["qwen3"]), "./qwen3", "")] {
        let draft = |chat: &mut Pty, mark: &str| {
            chat.paste(filler).press(mark).wait_until("the draft", |chat| chat.composer().contains(mark));
        };
        let mut first = open(&sandbox, &[model]);
        draft(first.run("/set max-tokens 4").ctrl('o'), "start");
        let mut moments = Moments::of(|| _ = first.press(ENTER).see("prompt "));
        first.ctrl('d').exits_with(0);

        let mut sent = Vec::new();
        for kill in 0..kills / 2 {
            let (mut chat, mark) = (continue_without_draft(&sandbox), format!("message-{kill}."));
            assert!(!chat.shows("history") && !chat.shows("× error"), "{}", chat.screen());
            draft(&mut chat, &mark);
            let is_leaving = filler.is_empty() && kill % 2 == 1;
            if is_leaving {
                chat.press(ENTER).see(IDLE);
                sent.push(mark.clone());
                chat.ctrl('d');
            } else {
                chat.press(ENTER);
            }
            sleep(moments.pick() / if is_leaving { 8 } else { 1 });
            chat.signal(libc::SIGKILL).exit_status();
            sent.extend((!is_leaving && !chat.composer().contains(&mark)).then_some(mark));
        }
        continue_without_draft(&sandbox).run("/export all.json").see("Exported");
        let exported = fs::read_to_string(sandbox.path("all.json")).unwrap();
        assert_eq!(sent.iter().find(|mark| !exported.contains(&format!("{filler}{mark}"))), None);
        assert_sound(&sandbox);
        println!("{model}: {} kills, {} after the message showed as sent; none was lost", kills / 2, sent.len());
    }
}

fn wait_for_model(chat: &mut Pty) -> &mut Pty {
    chat.wait_until("the model", |chat| chat.shows("Connected") || chat.shows("Loaded"))
}

fn continue_without_draft(sandbox: &Sandbox) -> Pty {
    let mut chat = Pty::start(sandbox, &["--continue"]);
    if !wait_for_model(&mut chat).shows(IDLE) {
        chat.ctrl('c').see(IDLE);
    }
    chat
}

/// Each run starts, sends the draft that it finds, attaches a file, sends that, and queues a message. It is killed
/// during one of these steps. Nothing is ever cleared, so all that the screen showed must end up in the conversation.
fn kill_while_composing(kills: usize) {
    const STEPS: [&str; 5] = ["start", "sent", "attached", "sent-with-file", "queued"];
    let (sandbox, _server) = scripted([stalls_after("Well")]);
    // This server would never finish a summary.
    sandbox.write("sconce/config.toml", "auto_compact = false");
    let filler: String = (0..2500).map(|word| format!("w{word} ")).collect();
    let type_at_end = |chat: &mut Pty, mark: &str| {
        // A draft may begin with a command that had not run yet.
        if chat.composer().contains("› /") {
            chat.ctrl('a').press("+").ctrl('e');
        }
        chat.press(mark).wait_until("the draft", |chat| chat.composer().replace([' ', '\n'], "").ends_with(mark));
    };
    let stop = |chat: &mut Pty| _ = chat.see("answering").press(ESC).see(IDLE);
    let mut first = open(&sandbox, &["script"]);
    type_at_end(first.paste(&filler), "Start");
    let mut moments = Moments::of(|| _ = first.press(ENTER).see("answering"));
    stop(&mut first);
    first.ctrl('d').exits_with(0);
    let mut starts = Moments::of(|| drop(open(&sandbox, &["--continue"])));
    let mut last_steps: Vec<usize> = (0..kills).map(|kill| kill % STEPS.len()).collect();
    moments.1.shuffle(&mut last_steps);
    let mut owed = Vec::new();

    for (kill, last_step) in last_steps.into_iter().enumerate() {
        let mut chat = Pty::start(&sandbox, &["--continue"]);
        if last_step == 0 {
            sleep(starts.pick());
            chat.signal(libc::SIGKILL).exit_status();
            continue;
        }
        wait_for_model(&mut chat);
        for (step, name) in STEPS.into_iter().enumerate().take(last_step + 1).skip(1) {
            let mark = format!("{name}-{kill}.");
            match name {
                "sent" => type_at_end(chat.paste(&filler), &mark),
                "attached" => {
                    sandbox.write(&format!("{kill}.txt"), &mark);
                    _ = chat.press(&format!("/attach {kill}.txt")).see(&format!("› /attach {kill}.txt"));
                }
                _ => type_at_end(&mut chat, &mark),
            }
            let has_shown = |chat: &Pty| match name {
                "attached" => chat.composer().contains(&format!("[{kill}.txt")),
                _ => chat.composer().contains("Enter queues it") && !chat.shows("reading") || chat.shows(IDLE),
            };
            if step < last_step {
                chat.press(ENTER).wait_until(name, has_shown);
                match name {
                    "sent" => stop(&mut chat),
                    "attached" => _ = chat.see(IDLE),
                    _ => {}
                }
            } else {
                chat.press(ENTER);
                sleep(moments.pick());
                chat.signal(libc::SIGKILL).exit_status();
            }
            owed.extend(has_shown(&chat).then_some(mark));
        }
    }
    let mut last = Pty::start(&sandbox, &["--continue"]);
    type_at_end(wait_for_model(&mut last), "End");
    stop(last.press(ENTER));
    last.run("/export all.json").see("Exported").ctrl('d').exits_with(0);
    let exported = fs::read_to_string(sandbox.path("all.json")).unwrap();
    assert_eq!(owed.iter().find(|mark| !exported.contains(*mark)), None);
    assert_sound(&sandbox);
    let counts = STEPS.map(|name| owed.iter().filter(|mark| mark.rsplit_once('-').unwrap().0 == name).count());
    println!("composing: {kills} kills; none was lost of {:?}", STEPS.iter().zip(counts).skip(1).collect::<Vec<_>>());
}

fn assert_sound(sandbox: &Sandbox) {
    let database = seed::database(sandbox);
    assert_eq!(database.query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0)).unwrap(), "ok");
    database.execute("INSERT INTO search (search, rank) VALUES ('integrity-check', 1)", []).unwrap();
}

fn kill_in_downloads(kills: usize) {
    const PULL: [&str; 3] = ["pull", "o/m", "--json"];
    let (hub, mut sandbox) = (MockHub::start(), Sandbox::new());
    let files = [("config.json", 700), ("tokenizer.json", 500_000), ("model.safetensors", 4_000_000)]
        .map(|(name, length)| (name, (0..length).map(|index| (index % 251) as u8).collect::<Vec<_>>()));
    files.iter().for_each(|(name, bytes)| hub.add("o/m", name, bytes.clone()));
    let tags = files.each_ref().map(|(_, bytes)| etag(bytes));
    sandbox.online(&hub);
    let size = |name: String| fs::metadata(sandbox.path("hub/models--o--m/blobs").join(name)).map_or(0, |it| it.len());

    let (mut moments, mut resumed) = (Moments::of(|| drop(sandbox.run(&PULL).expect(0))), 0);
    for _ in 0..kills {
        fs::remove_dir_all(sandbox.path("hub")).unwrap();
        let mut child = sandbox.command(&PULL).spawn().unwrap();
        sleep(moments.pick());
        child.kill().and_then(|()| child.wait()).unwrap();

        let partial: u64 = tags.iter().map(|tag| size(format!("{tag}.incomplete"))).sum();
        let missing =
            files.iter().zip(&tags).map(|((_, bytes), tag)| bytes.len() as u64 - size(tag.clone())).sum::<u64>();
        let is_listed = sandbox.run(&["list"]).expect(0).stdout.contains("o/m");
        assert!(!is_listed || missing == 0, "an unfinished model is listed");

        let asked = hub.requests().len();
        let done = sandbox.run(&PULL).expect(0).json();
        assert_eq!(done["downloaded_bytes"], missing - partial);
        let goes_on = hub.requests()[asked..].iter().any(|it| it.header("range") == Some(&format!("bytes={partial}-")));
        assert!(goes_on || partial == 0 || files.iter().any(|(_, bytes)| bytes.len() as u64 == partial));
        resumed += usize::from(goes_on);
        let folder = std::path::Path::new(done["path"].as_str().unwrap());
        assert!(files.iter().all(|(name, bytes)| fs::read(folder.join(name)).unwrap() == *bytes));
    }
    println!("downloads: {kills} kills, {resumed} in the middle of a file; all resumed and came out whole");
}

/// The heap's size in bytes after a warm-up, and then after each of [`ROUNDS`] equal rounds of steps.
struct HeapSizes {
    bytes: Vec<u64>,
    steps_in_a_round: usize,
}

impl HeapSizes {
    /// Runs `step` for `warm_up` times, and then for `steps` more times while it measures.
    fn measure(chat: &mut Pty, warm_up: usize, steps: usize, mut step: impl FnMut(&mut Pty, usize)) -> Self {
        let steps_in_a_round = steps / ROUNDS;
        let mut indices = 0..;
        let run = |count: usize| {
            for index in indices.by_ref().take(count) {
                step(chat, index);
            }
            Usage::so_far(chat).heap_bytes
        };
        let counts = [warm_up].into_iter().chain([steps_in_a_round; ROUNDS]);
        Self { bytes: counts.map(run).collect(), steps_in_a_round }
    }

    fn total_growth(&self) -> u64 {
        self.bytes[ROUNDS].saturating_sub(self.bytes[0])
    }

    /// The growth for each step in the median round. A leak shows in every round, whereas the allocator takes on
    /// memory in a few large pieces.
    fn growth_per_step(&self) -> u64 {
        let mut growths: Vec<_> = self.bytes.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
        growths.sort_unstable();
        growths[ROUNDS / 2] / self.steps_in_a_round as u64
    }
}

fn take_turns(turns: usize) {
    let sandbox = with_cases(&["qwen3"]);
    let mut chat = open(&sandbox, &["./qwen3", "--threads", "1"]);
    let heap = HeapSizes::measure(chat.run("/set max-tokens 8"), WARM_UP_TURNS, turns, |chat, turn| {
        _ = chat.run(&format!("Turn {turn}"))
    });
    println!("{turns} turns: {} bytes each in the median round, of {:?}", heap.growth_per_step(), heap.bytes);
    // The transcript itself is kept, with its footers and warnings.
    assert!(heap.total_growth() < SLACK_BYTES + 3000 * turns as u64);
    assert!(heap.growth_per_step() < BYTES_PER_TURN);
}

fn switch_models(switches: usize) {
    let sandbox = with_cases(&["qwen3"]);
    let gguf = crate::assemble::assemble("gguf-llama", &sandbox.path("llama"));
    fs::rename(gguf, sandbox.path("llama.gguf")).unwrap();
    let mut chat = open(&sandbox, &["./qwen3", "--threads", "2"]);
    let (process, mut handles) = (format!("/proc/{}", chat.id()), Vec::new());
    let heap = HeapSizes::measure(chat.run("/set max-tokens 4"), WARM_UP_SWITCHES, switches, |chat, switch| {
        let [new, old] = if switch % 2 == 0 { ["llama.gguf", "qwen3"] } else { ["qwen3", "llama.gguf"] };
        chat.run(&format!("/model ./{new}")).run("Hi").ctrl('o').see("prompt ").ctrl('o');
        let mapped = fs::read_to_string(format!("{process}/maps")).unwrap();
        assert!(mapped.contains(new) && !mapped.contains(old), "{mapped}");
        handles.push(["task", "fd"].map(|kind| fs::read_dir(format!("{process}/{kind}")).unwrap().count()));
    });
    println!("{switches} switches: {:?}", heap.bytes);
    let (first, last) = (handles[0], handles[handles.len() - 1]);
    // Loading makes the heap swing by half a megabyte, which would hide a leak within one round.
    assert!(heap.total_growth() < 1_000_000 + 15_000 * switches as u64);
    assert!((0..2).all(|kind| last[kind] <= first[kind] + 2), "{handles:?}");
}
