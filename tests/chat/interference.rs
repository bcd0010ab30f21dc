//! Other programs write to the loaded model's files, or take the memory that its cache was going to use.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::assemble::{assemble, files};
use crate::exits::{assert_crashes, start_doomed};
use crate::support::pty::{IDLE, Pty};
use crate::support::{Sandbox, program};
use crate::{open, with_cases};

/// The last file of weights in `folder`. It is made old, so that even a coarse clock tells a later write.
fn last_weights(folder: &Path) -> PathBuf {
    let path = [files(folder, "*.safetensors"), files(folder, "*.gguf")].concat().pop().unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    path
}

/// Changes a file's contents, and leaves its size as it is.
fn overwrite_in_place(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    *bytes.iter_mut().nth_back(1).unwrap() ^= 1;
    File::options().write(true).open(path).unwrap().write_all(&bytes).unwrap();
}

fn cut(path: &Path) {
    File::create(path).unwrap();
}

/// A chat in the middle of a reply that would go on for hours, and the file of its weights.
fn in_mid_reply() -> (Sandbox, Pty, PathBuf) {
    let sandbox = with_cases(&["qwen3"]);
    let mut config: Value = serde_json::from_slice(&fs::read(sandbox.path("qwen3/config.json")).unwrap()).unwrap();
    (config["max_position_embeddings"], config["rope_scaling"]) = (json!(1 << 20), Value::Null);
    sandbox.write("qwen3/config.json", config.to_string());
    let all_but_letters: Vec<_> = (0..264).filter(|id| !(70..90).contains(id)).collect();
    sandbox.write("qwen3/generation_config.json", json!({"suppress_tokens": all_but_letters}).to_string());
    let weights = last_weights(&sandbox.path("qwen3"));
    let mut chat = start_doomed(&sandbox, program(), &["./qwen3", "--threads", "2", "--context", "500000"]);
    chat.see(IDLE).run("/set loop-guard off").send("Hi").see("answering");
    (sandbox, chat, weights)
}

#[test]
fn a_model_whose_file_changed_is_refused_until_it_is_loaded_again() {
    for case in ["llama-sharded", "gguf-llama", "gguf-llama-split"] {
        for change in [overwrite_in_place, cut] {
            let sandbox = Sandbox::new();
            let model = assemble(case, &sandbox.path("m"));
            let weights = last_weights(&sandbox.path("m"));
            let (whole, name) = (fs::read(&weights).unwrap(), weights.file_name().unwrap().to_str().unwrap());
            let mut chat = open(&sandbox, &[model.to_str().unwrap()]);
            chat.run("/set max-tokens 3").run("/set seed 1");
            change(&weights);
            chat.send("Hi").see("error model-changed").see(name).see("cannot be trusted");
            assert!(!chat.shows("tok/s"), "{}", chat.screen());

            fs::write(&weights, whole).unwrap();
            chat.ctrl('u').see(IDLE).run(&format!("/model {}", model.display()));
            chat.run("Hi").see("tok/s").send("/exit").exits_with(0);
        }
    }
}

#[test]
fn a_file_that_is_renamed_over_or_removed_leaves_the_loaded_model_working() {
    let sandbox = with_cases(&["qwen3"]);
    let weights = last_weights(&sandbox.path("qwen3"));
    let mut chat = open(&sandbox, &["./qwen3"]);
    fs::rename(sandbox.write("newer", "other weights"), &weights).unwrap();
    chat.run("/set max-tokens 3").run("/set seed 1").run("Hi").see("tok/s").run("/new").see_no("tok/s");
    fs::remove_file(&weights).unwrap();
    assert!(!chat.run("Hi").see("tok/s").output().contains("model-changed"));
}

#[test]
fn a_write_in_mid_reply_ends_the_reply() {
    let (_sandbox, mut chat, weights) = in_mid_reply();
    overwrite_in_place(&weights);
    chat.see("error model-changed").see(IDLE).send("/exit").exits_with(0);
}

#[test]
fn a_cut_in_mid_reply_is_named_and_leaves_the_terminal_usable() {
    let (_sandbox, mut chat, weights) = in_mid_reply();
    cut(&weights);
    // Now and then the check between two steps sees the cut before a kernel reads past it.
    if chat.wait_until("a cause", |chat| chat.shows("SIGBUS") || chat.shows("model-changed")).shows("SIGBUS") {
        assert_crashes(&mut chat, "the model's file, or another file in use, was cut short");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_reply_stops_when_the_memory_for_its_cache_is_gone_and_goes_on_when_it_is_back() {
    use crate::support::process;

    let (_sandbox, mut chat, _) = in_mid_reply();
    process::limit(chat.id(), libc::RLIMIT_RSS, 1 << 20);
    chat.see("error memory-short").see("Memory has run short since the model was loaded").see(IDLE);
    process::limit(chat.id(), libc::RLIMIT_RSS, u64::MAX);
    // This prompt is longer than the cache has been, so it is checked too.
    chat.run("/set max-tokens 3").run("/set seed 1").run(&"word ".repeat(30)).see("tok/s").send("/exit").exits_with(0);
}
