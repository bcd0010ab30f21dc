//! The defaults of a reply, and how it ends.

use serde_json::Value;

use crate::support::{Sandbox, smollm2};
use crate::{open, with_cases};

#[test]
fn a_gguf_that_declares_nothing_samples_and_retry_gives_another_reply() {
    let sandbox = with_cases(&["gguf-llama"]);
    let mut chat = open(&sandbox, &["./gguf-llama/model.gguf"]);
    chat.see("temperature 0.8, top-k 40, top-p 0.95, min-p 0.05 (llama.cpp's)").run("/set max-tokens 40").run("Hi");
    let mut answers = Vec::new();
    for file in ["1.json", "2.json", "3.json", "4.json"] {
        chat.run("/retry").run(&format!("/export {file}")).see(file);
        let messages: Value = serde_json::from_slice(&std::fs::read(sandbox.path(file)).unwrap()).unwrap();
        answers.push(messages[1].clone());
    }
    assert!(answers.iter().any(|answer| *answer != answers[0]), "{answers:?}");
}

#[test]
fn a_loop_is_cut_and_continued_and_a_stop_string_never_shows() {
    let sandbox = Sandbox::new();
    let mut chat = open(&sandbox, &[smollm2().to_str().unwrap(), "--threads", "1"]);
    chat.run("/set temperature 0").run("/set stop ance is").run("What is the capital of France? Answer in one word.");
    assert!(chat.see("The capital of Fr").lines().iter().any(|line| line.trim() == "The capital of Fr"));

    // A negative penalty rewards repeats.
    chat.run("/new").run("/set frequency-penalty -2").run("Describe a lighthouse.").see("warning reply-repeats");
    chat.run("/set max-tokens 5").run("/continue").see("Cut by max-tokens. /continue goes on").ctrl('o').see("reply 5");
}

#[test]
fn saved_settings_are_the_defaults_at_once_and_a_key_written_meanwhile_stays() {
    let sandbox = with_cases(&["qwen3"]);
    let entry = format!("[models.mine]\nsource = {:?}\n", sandbox.path("qwen3"));
    let file = sandbox.write("sconce/models.toml", &entry);
    let mut chat = open(&sandbox, &["mine"]);
    chat.run("/set top-k 7");
    std::fs::write(&file, entry.clone() + "min_p = 0.25\n").unwrap();
    chat.run("/set save").see("Kept these").run("/set top-k 9").run("/set top-k default").run("/set seed 1");
    assert_eq!(chat.see("seed is 1.").lines().iter().filter(|line| line.contains("top-k is 7.")).count(), 2);
    let saved = std::fs::read_to_string(file).unwrap();
    assert!(saved.starts_with(&(entry + "min_p = 0.25\ntop_k = 7\n")), "{saved}");
}
