//! Pictures with local models: those that see, those that do not, and those that lack their `mmproj` file.

use std::path::Path;

use super::{BLUE, RED, WAITING, png, with_pictures};
use crate::support::pty::{ENTER, ESC, IDLE, Pty};
use crate::support::{MockHub, MockServer, Response, Sandbox, openai, smolvlm};
use crate::{assemble, open};

/// A sandbox whose catalogue has the tiny models `eyes`, which sees, and `blind`.
fn with_models() -> Sandbox {
    let (sandbox, _server) = with_pictures();
    let mut catalogue = String::new();
    for (name, case) in [("eyes", assemble::vision_case("idefics3")), ("blind", "qwen3".to_owned())] {
        let path = assemble::assemble(&case, &sandbox.path(name));
        catalogue += &format!("[models.{name}]\nsource = {path:?}\nmax_tokens = 2\nseed = 1\nthreads = 1\n");
    }
    sandbox.write("sconce/models.toml", catalogue);
    sandbox
}

#[test]
fn a_chip_follows_the_detail_and_the_model() {
    let sandbox = with_models();
    let mut chat = open(&sandbox, &["eyes"]);
    // The case's processor scales the longer side to 96, and then rounds up to tiles of 32. Each of the 6 tiles and the
    // overview take 2 markers and 4 rows. One token of line breaks follows each row of tiles, and one marker the overview.
    let normal = "[wide.png · 200×100 seen as 96×64 · 45 tokens]";
    chat.resize_and_wait(80, 60).see("sees pictures").run("/attach wide.png").see(normal).run("Hi").see(normal);
    chat.run("/set picture-detail low").see("seen as 32×32 · 7 tokens]");
    chat.run("/model blind").see("It does not see 1 picture of this conversation: wide.png.");
    chat.see("[wide.png · 200×100]").see("blind does not see this picture.").run("More").see("blind · length");
    chat.run("/model eyes").see("seen as 32×32").see_no("does not see this");
}

#[test]
fn a_model_that_cannot_see_keeps_the_message_and_offers_one_that_can() {
    let sandbox = with_models();
    let mut chat = open(&sandbox, &["blind"]);
    chat.run("/attach wide.png").see("! blind cannot see pictures.").send("What?");
    chat.see("blind cannot see pictures. Switch to eyes, which can?").press(ESC).see("[wide.png");
    assert!(chat.composer().ends_with("› What?") && !chat.shows("tok/s"));
    chat.press(ENTER).see("Switch to eyes").press(ENTER).see("Cut by max-tokens").see("eyes · cpu").see(IDLE);

    chat.send("/model").see("eyes (loaded) ◉").see("blind").press("vision").see_no("blind").see("◉ sees pictures");
}

#[test]
fn a_missing_mmproj_is_offered_with_the_first_picture_and_the_message_goes_on() {
    let (mut sandbox, hub) = (with_models(), MockHub::start());
    let file = |name| std::fs::read(Path::new(&assemble::vision_case("gguf-idefics3")).join(name)).unwrap();
    hub.add("o/m", "m-Q8_0.gguf", file("model.gguf"));
    hub.add("o/m", "mmproj-F16.gguf", file("mmproj-model.gguf"));
    sandbox.online(&hub).run(&["pull", "o/m:Q8_0"]).expect(0);
    let is_asked_for = || hub.requests().iter().any(|request| request.path.contains("mmproj"));
    let mut chat = open(&sandbox, &["o/m:Q8_0", "--threads", "1"]);
    chat.see("only with its mmproj file").run("/set max-tokens 2").run("/set seed 1").run("Hi").run("/attach wide.png");
    assert!(!is_asked_for());
    chat.send("What?").see("needs its mmproj file. Download it from o/m").press(ESC).see("[wide.png");
    assert!(chat.composer().ends_with("› What?"));
    chat.press(ENTER).see("Download it").press(ENTER).see("› What? [wide.png · 200×100 seen as").see(IDLE);
    assert!(!chat.see("Cut by max-tokens. /continue").shows("not see"));

    // No download can help a file that came from elsewhere.
    sandbox.write("alone/m.gguf", file("model.gguf"));
    let mut chat = open(&sandbox, &["./alone/m.gguf", "--threads", "1"]);
    chat.run("/attach wide.png").send("What?").see("its mmproj cannot be downloaded").see("which can?");
}

#[test]
fn a_retry_goes_on_without_an_mmproj_that_is_declined_or_cannot_be_had() {
    let (mut sandbox, hub) = (with_models(), MockHub::start());
    let file = |name| std::fs::read(Path::new(&assemble::vision_case("gguf-idefics3")).join(name)).unwrap();
    hub.add("o/m", "m-Q8_0.gguf", file("model.gguf"));
    hub.add("o/m", "mmproj-F16.gguf", file("mmproj-model.gguf"));
    sandbox.online(&hub).run(&["pull", "o/m:Q8_0"]).expect(0);
    sandbox.write("alone/m.gguf", file("model.gguf"));
    let mut chat = open(&sandbox, &["eyes", "--threads", "1"]);
    chat.resize_and_wait(100, 60).run("/set max-tokens 2").run("/attach wide.png").run("Hi");
    assert!(!chat.run("/retry ./alone/m.gguf").see("answers again without them").see("2/2").shows("Could not"));
    chat.send("/retry o/m:Q8_0").see("Esc answer without the pictures").press(ESC).see("3/3");
}

#[test]
fn a_summary_names_the_pictures_that_its_model_could_not_see() {
    let models = r#"{"data": [{"id": "m", "architecture": {"input_modalities": ["text"]}}]}"#;
    let server = MockServer::start(move |request| match request.path.as_str() {
        "/v1/models" => Response::new(200, models),
        "/v1/chat/completions" => openai::says("A summary."),
        _ => Response::new(404, ""),
    });
    let sandbox = with_models();
    let catalogue = std::fs::read_to_string(sandbox.path("sconce/models.toml")).unwrap();
    sandbox.write("sconce/models.toml", catalogue + &openai::entry("far", &server));
    let mut chat = open(&sandbox, &["eyes"]);
    chat.run("/attach wide.png").run("Hi").run("/model far").run("/compact").see("without seeing wide.png.");
}

#[test]
fn a_picture_is_read_once_for_a_retry_and_after_a_resume() {
    let sandbox = with_models();
    // A reply always reads the last token of its prompt itself.
    let is_cached = |chat: &Pty| {
        let screen = chat.screen();
        let (total, rest) = screen.rsplit_once("prompt ").unwrap().1.split_once(" (").unwrap();
        rest.starts_with(&format!("{} cached", total.parse::<usize>().unwrap() - 1))
    };
    let mut chat = open(&sandbox, &["eyes"]);
    assert!(!is_cached(chat.run("/set read-ahead off").ctrl('o').run("/attach wide.png").run("Hi")));
    assert!(is_cached(chat.run("/retry").see("2/2")), "{}", chat.screen());
    chat.ctrl('d').exits_with(0);
    let mut chat = open(&sandbox, &["--continue"]);
    assert!(is_cached(chat.ctrl('o').run("/retry").see("3/3")), "{}", chat.screen());
}

#[test]
fn pictures_that_do_not_fit_say_so_when_they_are_dropped() {
    let sandbox = with_models();
    let mut chat = open(&sandbox, &["eyes", "--context", "64"]);
    let file = sandbox.write("square.png", png(50, 50, [RED, BLUE]));
    chat.paste(file.to_str().unwrap()).see("/set picture-detail low").see(WAITING);
}

/// The photograph's pixels lie on their side, and its EXIF data turns them upright. The model can also read this word
/// sideways, so it is the size on the chip that shows the turn.
#[test]
fn smolvlm_reads_a_screenshot_and_a_turned_photograph_and_esc_stops_its_tower() {
    let sandbox = Sandbox::new();
    let file =
        |name| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/chat/pictures").join(name).display().to_string();
    let mut chat = open(&sandbox, &[smolvlm().to_str().unwrap(), "--threads", "1"]);
    chat.run("/set temperature 0").run("/set max-tokens 20");
    chat.paste(&file("screenshot.png")).see("reading pictures").press(ESC).see_no("reading pictures");
    chat.press(ENTER).see("reading pictures").see("Esc stop").press(ESC).see("stopped");
    chat.run("/set picture-detail low");
    for (name, size, word) in [("screenshot.png", "960×600", "pelican"), ("photograph.jpg", "600×440", "bakery")] {
        chat.run("/new")
            .paste(&file(name))
            .see(&format!("[{name} · {size} seen as"))
            .run("What is the large word in this picture?");
        assert!(chat.screen().to_lowercase().contains(word), "{}", chat.screen());
    }
}
