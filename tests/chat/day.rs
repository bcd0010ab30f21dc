//! A working day: one long session from the first run to a resumed conversation.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::open;
use crate::support::pty::{CTRL_END, ENTER, ESC, IDLE, LEFT, PAGE_UP, Pty, TAB};
use crate::support::{Finished, MockHub, Sandbox, openai, program, smollm2};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The models that follow SmolLM2.
struct Cast {
    /// The model that writes code, and a text from its load report.
    coder: (&'static str, &'static str),
    /// The model that reads an attachment, if the coder is a script and cannot.
    reader: Option<&'static str>,
    reasoner: &'static str,
}

#[test]
fn with_smollm2_and_stand_ins() {
    let sandbox = Sandbox::new();
    let server = openai::serve([openai::says("Here it is:\n\n```python\ndef add(a, b):\n    return a + b\n```\n")]);
    sandbox.write("sconce/models.toml", openai::entry("coder", &server));
    // SmolLM2 reasons, after a fashion, if its template opens the reasoning for it.
    copy_of_smollm2(&sandbox, "reasoner", &[]);
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
        <|im_start|>assistant\n{% if enable_thinking is not false %}<think>\n{% endif %}";
    sandbox.write("reasoner/chat_template.jinja", template);
    a_working_day(
        sandbox,
        &Cast { coder: ("coder", "Connected to coder"), reader: Some(SMOLLM2), reasoner: "./reasoner" },
    );
}

#[test]
#[ignore = "downloads 9 GB of models, and takes minutes"]
fn with_three_real_models() {
    let (granite, smollm3) = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B");
    let sandbox = Sandbox::new();
    for (name, id) in [("granite", granite), ("smollm3", smollm3)] {
        let pulled = Command::new(program()).args(["pull", id]).output().unwrap();
        symlink(Finished::from(pulled).expect(0).stdout.trim_end(), sandbox.path(name)).unwrap();
    }
    a_working_day(sandbox, &Cast { coder: ("./granite", "granitemoe"), reader: None, reasoner: "./smollm3" });
}

fn a_working_day(mut sandbox: Sandbox, cast: &Cast) {
    let hub = MockHub::start();
    hub.add_folder(SMOLLM2, &smollm2());
    sandbox.online(&hub).set("VISUAL", "echo three >>");
    let mut chat = Pty::start(&sandbox, &["--device", "cpu"]);
    chat.see("No models on this machine yet");
    assert!(hub.requests().is_empty());

    first_questions(&mut chat);
    drafts(&mut chat);
    a_story_and_its_versions(&mut chat);
    code(&mut chat, cast);
    an_attachment_and_a_full_context(&mut chat, &sandbox, cast);
    damaged_models(&mut chat, &sandbox);
    reasoning(&mut chat, cast);
    explanations(&mut chat);
    leaving_and_coming_back(chat, &mut sandbox);
}

fn first_questions(chat: &mut Pty) {
    chat.press(SMOLLM2).see(&format!("› {SMOLLM2}")).press(ENTER).see("Enter download").see("271 MB").see("fits");
    chat.press(ENTER).see("downloading").see("llama, 30 layers").see("cpu").see(IDLE);
    assert!(!chat.shows("warning"), "{}", chat.screen());

    chat.run("/set temperature 0").run("/set max-tokens 48").run("What is the capital of France?");
    chat.see("Paris").see("tok/s").see_no(" cached)").ctrl('o').see(" cached)");
    let (prompt, context) = (last_number_after(chat, "prompt "), last_number_after(chat, "context "));
    chat.run("And of Italy?");
    assert!(cached(chat) >= prompt && last_number_after(chat, "context ") > context, "{}", chat.screen());
    chat.ctrl('o').see_no(" cached)");
}

fn drafts(chat: &mut Pty) {
    let transcript = chat.lines()[..16].to_vec();
    chat.press("one").see("› one").ctrl('j').press("two").see("› one two");
    assert_eq!(chat.composer(), "› one\n  two");
    assert_eq!(chat.ctrl('g').see("two three").composer(), "› one\n  two\n  three");
    chat.ctrl('c').see(IDLE).paste(&format!("/exit\n{}", "line\n".repeat(39))).see("› [pasted 40 lines]");
    assert_eq!(chat.ctrl('c').see(IDLE).press("a\rb\r").see("› a b").composer(), "› a\n  b\n");
    assert_eq!(chat.ctrl('c').see(IDLE).lines()[..16], transcript);
}

fn a_story_and_its_versions(chat: &mut Pty) {
    chat.run("/set max-tokens 400").send("Write a long story about a lighthouse.");
    let first_words = text_after(chat.see("answering"), "a lighthouse.").split_whitespace().next().unwrap().to_owned();
    chat.press(ESC).see("stopped").see(&format!("a lighthouse. {first_words}"));

    chat.send("/continue").see_no("stopped").see(IDLE);
    let top = chat.press(PAGE_UP).see("↓ Ctrl+End").lines()[0].clone();
    assert_eq!(chat.resize_and_wait(50, 16).resize_and_wait(80, 24).lines()[0], top);
    chat.press(CTRL_END).see_no("↓ Ctrl+End").see("tok/s");

    chat.run("/set max-tokens 24").run("/retry").see("‹ 2/2 › ←→ switch ·");
    chat.send("/edit").see("editing").ctrl('u').run("Name one colour.").see("› Name one colour. ‹ 2/2 ›");
    chat.press(TAB).see("←→ versions").press(LEFT).see("a lighthouse. ▌ ‹ 1/2 ›").press(ESC).see(IDLE);
}

fn code(chat: &mut Pty, cast: &Cast) {
    chat.run("/set max-tokens 100")
        .run(&format!("/model {}", cast.coder.0))
        .see(cast.coder.1)
        .see("‹ 2/2 › ←→ switch ·");
    chat.run("Write a Python function that adds two numbers, in a code block.").see("/copy code 1").see("def");
    assert!(!chat.shows("```"), "{}", chat.screen());

    let output = chat.run("/copy code 1").see("to the terminal's clipboard").output();
    let [_, sequence] = output.split("\x1b]52;c;").collect::<Vec<_>>()[..] else { panic!("not one OSC 52 sequence") };
    let copied = String::from_utf8(BASE64_STANDARD.decode(sequence.split('\x1b').next().unwrap()).unwrap()).unwrap();
    assert!(copied.lines().any(|line| line.starts_with("def ")) && !copied.contains(['`', '─']), "{copied}");
}

fn an_attachment_and_a_full_context(chat: &mut Pty, sandbox: &Sandbox, cast: &Cast) {
    if let Some(reader) = cast.reader {
        chat.run(&format!("/model {reader}"));
    }
    sandbox.write("note.txt", "The door code is 4711.\n");
    chat.run("/new")
        .run("/system Answer briefly.")
        .run("/attach note.txt")
        .see("tokens]")
        .run("What is the door code?");
    assert!(text_after(chat, "tokens]").contains("4711"), "{}", chat.screen());

    chat.run("/set auto-compact off").run("/set context 512").run("/set max-tokens 16");
    for animal in ["cat", "dog", "fox", "owl"] {
        chat.run(&format!("The {animal} sat on the mat. ").repeat(21));
    }
    chat.see("! 1 warning").send("/find context-trimmed").see("1 of 1").press(ESC).see(IDLE);
    chat.send("/find the door code?").see("[note.txt").press(ESC).see(IDLE);
    chat.send(&"The hen sat on the mat. ".repeat(140)).see("error context-exceeded").see("512");
    chat.wait_until("the draft", |chat| chat.composer().ends_with("the mat."));
    chat.ctrl('c').see(IDLE).run("/set context 4096");
}

fn damaged_models(chat: &mut Pty, sandbox: &Sandbox) {
    copy_of_smollm2(sandbox, "cut", &["model.safetensors"]);
    let weights = fs::read(smollm2().join("model.safetensors")).unwrap();
    sandbox.write("cut/model.safetensors", &weights[..weights.len() / 2]);
    chat.run("/model ./cut").see("error file-corrupt").see("model.safetensors").see("stays loaded");

    copy_of_smollm2(sandbox, "bare", &["tokenizer_config.json"]);
    let mut config = read_json(&smollm2().join("tokenizer_config.json"));
    config.as_object_mut().unwrap().remove("chat_template").unwrap();
    sandbox.write("bare/tokenizer_config.json", config.to_string());
    chat.run("/model ./bare").see("warning template-missing").see("! 1 warning");
}

fn reasoning(chat: &mut Pty, cast: &Cast) {
    chat.run(&format!("/model {}", cast.reasoner)).run("/new").run("/set max-tokens 128").run("/think 32");
    chat.send("What is 17 times 23?").see("Ctrl+T answer now").see("▸ Thought").see(IDLE);
    assert!(last_number_after(chat, " s · ") <= 32 && has_answer(chat), "{}", chat.screen());
    chat.ctrl('o').see("▾ Thought").see("│").ctrl('o').see("▸ Thought");

    chat.run("/think on").send("Is 1001 prime?").see("Ctrl+T answer now").ctrl('t').see(IDLE);
    assert!(text_after(chat, "1001 prime?").contains("cut short") && has_answer(chat), "{}", chat.screen());

    chat.run("/set max-tokens 8").run("Is 91 prime?").see("warning answer-empty").see("Hint:");
    chat.run("/think off").run("/retry").see("‹ 2/2 ›");
    assert!(!text_after(chat, "91 prime?").contains("Thought"), "{}", chat.screen());
    assert!(!chat.output().contains("think>"));
}

fn explanations(chat: &mut Pty) {
    chat.send("/why").see("Where the time went").see("prompt").see("generation").see("cpu").press(ESC).see(IDLE);
    chat.send("/tokens").see("token 1 of").see("%").press(ESC).see(IDLE);
    chat.send("/diagnostics").see("Diagnostics").see("Loaded").see("answer-empty").press(ESC).see(IDLE);
}

fn leaving_and_coming_back(mut chat: Pty, sandbox: &mut Sandbox) {
    let status_line = chat.lines()[23].split(" · context").next().unwrap().to_owned();
    chat.run("/export day.json").see("Exported").ctrl('d').exits_with(0);
    let exported = read_json(&sandbox.path("day.json"));
    let reply = exported.as_array().unwrap().iter().find(|message| message["role"] == "assistant").unwrap();
    assert!(
        ["reasoning_content", "content"].iter().all(|key| reply[key].as_str().is_some_and(|text| !text.is_empty()))
    );

    let mut chat = open(sandbox, &["--continue"]);
    chat.see(&status_line).see("/4,096").see("Is 91 prime?").run("Thanks.").ctrl('o').see(" cached)");
    assert!(cached(&chat) > 0, "{}", chat.screen());

    chat.send("Count to fifty.").see_no("Ctrl+J new line").see("› Count to fifty.").signal(libc::SIGKILL).exit_status();
    let mut chat = open(sandbox.set("NO_COLOR", "1"), &["--continue"]);
    chat.see("› Count to fifty.").send("/resume 4711").see("1 conversation").press(ENTER).see("The owl sat").see(IDLE);
    chat.ctrl('c').see("again to leave").ctrl('c').exits_with(130);
    let output = chat.output();
    let styles = output.split("\x1b[").filter_map(|rest| rest.split_once('m')).flat_map(|(codes, _)| codes.split(';'));
    let is_color = |code: &u8| matches!(code, 30..=49 | 58 | 59 | 90..=107);
    assert_eq!(styles.filter_map(|code| code.parse().ok()).find(is_color), None);
}

/// Makes a folder of links to SmolLM2's files, except those in `without`.
fn copy_of_smollm2(sandbox: &Sandbox, name: &str, without: &[&str]) {
    fs::create_dir(sandbox.path(name)).unwrap();
    for file in fs::read_dir(smollm2()).unwrap().map(Result::unwrap) {
        if !without.iter().any(|left_out| file.file_name() == *left_out) {
            symlink(file.path(), sandbox.path(name).join(file.file_name())).unwrap();
        }
    }
}

fn read_json(path: &Path) -> serde_json::Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The text after the last `marker` on the screen, or the whole screen if the marker has scrolled away.
fn text_after(chat: &Pty, marker: &str) -> String {
    chat.screen().rsplit(marker).next().unwrap().trim_start().to_owned()
}

#[track_caller]
fn last_number_after(chat: &Pty, marker: &str) -> usize {
    let screen = chat.screen();
    let number = |text: &str| text.split([' ', '/']).next()?.replace(',', "").parse().ok();
    screen.rsplit(marker).find_map(number).unwrap_or_else(|| panic!("no number after {marker:?} in\n{screen}"))
}

fn cached(chat: &Pty) -> usize {
    last_number_after(chat, " (")
}

/// Whether anything stands between the last folded reasoning and its footer.
fn has_answer(chat: &Pty) -> bool {
    !text_after(chat, "Ctrl+O").lines().next().unwrap().contains("tok/s")
}
