//! What the chat's picker is told about the machine and the Hub, and what the commands take over from the chat.

use std::fs;
use std::os::unix::fs::symlink;

use crate::assemble::assemble;
use crate::support::pty::{ENTER, IDLE, Pty, TAB};
use crate::support::{MockHub, Sandbox};
use crate::{assert_has, column, with_tiny};

#[track_caller]
fn see_row(chat: &mut Pty, cells: &[&str]) {
    let is_row = |line: &String| cells.iter().all(|cell| line.contains(cell));
    chat.wait_until(&cells.join(" "), |chat| chat.lines().iter().any(is_row));
}

#[test]
fn every_model_has_its_verdict() {
    let sandbox = Sandbox::new();
    assemble("qwen3", &sandbox.path(".lmstudio/models/me/zz-good"));
    assemble("config-unknown-type", &sandbox.path("hub/models--me--zz-odd/snapshots/c"));
    sandbox.write("sconce/models.toml", "[models.zz-vast]\nsource = 'me/vast:Q8_0'\nsize_gb = 9e5");
    let mut chat = Pty::start(&sandbox, &[]);
    chat.see("zz-good").press("zz-");
    see_row(&mut chat, &["zz-good", "LM Studio", "fits"]);
    see_row(&mut chat, &["me/zz-odd", "HF cache", "unsupported"]);
    see_row(&mut chat, &["zz-vast", "Q8_0", "too big"]);
}

#[test]
fn a_quantization_is_chosen_from_its_repository() {
    let (hub, mut sandbox) = (MockHub::start(), Sandbox::new());
    hub.add("o/m", "m-Q4_0.gguf", fs::read(assemble("gguf-llama", &sandbox.path("source"))).unwrap());
    hub.add("o/m", "mmproj-F16.gguf", "x");
    for part in 1..=2 {
        hub.add("o/m", &format!("Q8_0/m-Q8_0-0000{part}-of-00002.gguf"), vec![0; 2_000_000]);
    }
    let mut chat = Pty::start(sandbox.online(&hub), &[]);
    chat.see("No models on this machine yet").press("o/m").see("› o/m").press(TAB);
    see_row(&mut chat, &["o/m:Q8_0", "4 MB", "mit", "fits"]);
    chat.see_no("F16").press(ENTER).see("Download o/m:Q4_0?").press(ENTER).see("Loaded m:Q4_0");
}

#[test]
fn ask_takes_the_model_used_last_with_its_saved_settings() {
    let sandbox = with_tiny();
    let mut chat = Pty::start(&sandbox, &["./tiny"]);
    chat.see(IDLE).run("/system Be brief.").run("/set save").see("Kept these settings").send("/exit").exits_with(0);
    assemble("qwen3", &sandbox.path(".lmstudio/models/me/another"));
    let run = sandbox.run(&["ask", "hi", "--dry-run"]).expect(0);
    assert!(run.stdout.contains("Be brief.") && run.stderr.is_empty(), "{run:?}");
}

#[test]
fn ask_does_not_download_the_model_used_last_once_it_is_removed() {
    let (hub, mut sandbox) = (MockHub::start(), with_tiny());
    hub.add_folder("o/m", &sandbox.path("tiny"));
    sandbox.online(&hub).run(&["pull", "o/m"]).expect(0);
    Pty::start(&sandbox, &["o/m"]).see(IDLE).send("/exit").exits_with(0);
    sandbox.run(&["rm", "o/m"]).expect(0);
    let asked = hub.requests().len();
    sandbox.run(&["ask", "hi", "--json"]).expect(1).diagnostic("model-not-found");
    assert_eq!(hub.requests().len(), asked);
}

#[test]
fn own_folders_are_searched_once_and_their_models_go_by_name() {
    let sandbox = Sandbox::new();
    let gguf = fs::read(assemble("gguf-llama", &sandbox.path("source"))).unwrap();
    for name in ["Top-Q8_0", "a/Same", "b/Same", "c/Named/model", "c/mmproj-F16", ".trash/Hidden", "source"] {
        sandbox.write(&format!("mine/{name}.gguf"), &gguf);
    }
    assemble("qwen3", &sandbox.path("elsewhere/models--me--Cached/snapshots/0123"));
    symlink(sandbox.path("elsewhere"), sandbox.path("mine/link")).unwrap();
    symlink(sandbox.path("mine"), sandbox.path("mine/a/loop")).unwrap();
    sandbox.write("sconce/config.toml", "\u{feff}model_folders = [\r\n'~/mine/',\r\n'~/mine/b',\r\n]\r\n");

    let list = sandbox.run(&["list", "--json"]).expect(0).json();
    // The name `source` would mean the folder in the working folder, and `Same` means the first of that name.
    let [source, same] = ["mine/source.gguf", "mine/b/Same.gguf"].map(|path| sandbox.path(path).display().to_string());
    assert_eq!(column(&list, "name"), ["Top-Q8_0", &source, "Same", &same, "Named", "Cached"]);
    assert_eq!(column(&list, "store"), ["my folder"; 6]);
    assert!(list.get("unusable").is_none(), "{list}");
    for name in column(&list, "name") {
        sandbox.run(&["inspect", name]).expect(0);
        sandbox.run(&["rm", name]).expect(1);
    }
}

#[test]
fn a_model_in_an_own_folder_does_not_take_a_name_that_means_ollamas() {
    let sandbox = Sandbox::new();
    sandbox.write("ollama/blobs/sha256-ab", "");
    let manifest = r#"{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}]}"#;
    sandbox.write("ollama/manifests/registry.ollama.ai/library/small/latest", manifest);
    let own = sandbox.write("mine/Small.gguf", "");
    sandbox.write("sconce/config.toml", "model_folders = '~/mine'");
    let list = sandbox.run(&["list", "--json"]).expect(0).json();
    assert_eq!(column(&list, "name"), ["small:latest", own.to_str().unwrap()]);
}

#[test]
fn what_cannot_be_listed_in_own_folders_is_named_with_its_cause() {
    let sandbox = Sandbox::new();
    for name in ["whole.gguf", "big-00001-of-00003.gguf", "big-00002-of-00003.gguf", "half/config.json"] {
        sandbox.write(&format!("mine/{name}"), "{}");
    }
    sandbox.write("mine/half/model-00001-of-00002.safetensors", "");
    symlink("nowhere", sandbox.path("mine/link.gguf")).unwrap();
    symlink("circle", sandbox.path("circle")).unwrap();
    sandbox.write("sconce/config.toml", "model_folders = ['~/absent', '~/mine/whole.gguf', '~/circle', '~/mine']");
    let run = sandbox.run(&["list"]).expect(0);
    assert_has(&run.stdout, &["whole"]);
    let causes = [
        "absent is not listed. The folder does not exist.",
        "whole.gguf is not listed. It is a file, not a folder.",
        "circle is not listed. The folder cannot be read",
        "big-00001-of-00003.gguf is not listed. Some of its parts are missing.",
        "link.gguf is not listed. It leads to no file.",
        "half is not listed. It lacks some of its shards.",
    ];
    assert_has(&run.stderr, &causes);
    assert_eq!(sandbox.run(&["list", "--json"]).json()["unusable"].as_array().unwrap().len(), causes.len());

    sandbox.write("sconce/config.toml", "model_folders = ['mine']");
    let mistake = sandbox.run(&["list", "--json"]).expect(0).diagnostic("settings-invalid");
    assert_has(&mistake, &["model_folders", "full path"]);
    sandbox.write("sconce/config.toml", "model_folders = true");
    let mistake = sandbox.run(&["list", "--json"]).expect(0).diagnostic("settings-invalid");
    assert_has(&mistake, &["model_folders", "a path in quotes, or a list of paths"]);
}
