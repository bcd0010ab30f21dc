//! Loading, switching and downloading models in the chat.

use crate::assemble::{assemble, copy_adapter};
use crate::support::pty::{ENTER, ESC, IDLE, Pty, TAB};
use crate::support::seed::wait_for_turns;
use crate::support::{Gate, MockHub, Sandbox, Step, smollm2};
use crate::{open, with_cases};

#[test]
fn ask_stop_switch_meet_a_refusal_and_leave() {
    let sandbox = with_cases(&["qwen3", "file-truncated"]);
    let mut chat = open(&sandbox, &[smollm2().to_str().unwrap(), "--threads", "1"]);
    chat.see("llama, 30 layers").run("/set temperature 0").run("/set max-tokens 16");
    chat.run("What is the capital of France?").see("Paris").see("tok/s");

    chat.run("/set max-tokens 4000").run("/set repeat-penalty 0.5").send("Write a long story.").see("answering");
    chat.press("still typing").see("› still typing").press(ESC).see("stopped").ctrl('u').see(IDLE);

    chat.run("/new").run("/set max-tokens 3").run("/model ./qwen3").see("Loaded qwen3");
    chat.run("/model ./file-truncated").see("error file-corrupt").see("qwen3 stays loaded");
    chat.run("/set seed 1").run("Hi").see("tok/s").send("/exit").exits_with(0);

    open(&sandbox, &[]).see("Loaded qwen3");
}

#[test]
fn a_rejected_quantization_mode_shows_with_its_hint() {
    let sandbox = with_cases(&["mode-capital"]);
    let told = sandbox.run(&["inspect", "./mode-capital", "--json"]).json()["diagnostics"][0].clone();
    let mut chat = Pty::start(&sandbox, &["./mode-capital"]);
    chat.see("error quant-mode-rejected").see("Affine").see("mxfp4").see("No model is loaded");
    chat.see(&format!("Hint: {}", told["hint"].as_str().unwrap()));
    chat.send("Hello?").see("/model chooses one").see("› Hello?");
}

#[test]
fn a_skipped_group_mask_shows_with_its_hint() {
    let sandbox = with_cases(&["mask-topk-zero"]);
    let told = sandbox.run(&["inspect", "./mask-topk-zero", "--json"]).json()["diagnostics"][0].clone();
    let hint = format!("Hint: {}", told["hint"].as_str().unwrap());
    let mut chat = open(&sandbox, &["./mask-topk-zero"]);
    chat.see("warning group-mask-skipped").see("TopkGroupOutOfRange").see(&hint).see("! 1 warning");
    chat.send("/diagnostics").see("Diagnostics").see("warning group-mask-skipped").see(&hint);
}

#[test]
fn a_download_fails_into_the_picker_stops_on_esc_and_resumes() {
    let (mut sandbox, hub) = (with_cases(&["qwen3"]), MockHub::start());
    hub.add_folder("tiny/model", &sandbox.path("qwen3"));
    sandbox.online(&hub);
    let mut chat = Pty::start(&sandbox, &[]);
    chat.see("No models on this machine yet").press("tiny/absent").see("As typed").press(ENTER);
    chat.wait_until("the cause", |chat| chat.shows("× error") && chat.shows("Esc close"));

    hub.misbehave(|request, response| match request.path.ends_with(".safetensors") && request.method == "GET" {
        true => response.cut_at(9000).then(Step::Wait(Gate::default())),
        false => response,
    });
    chat.ctrl('u').press("tiny/model").see("› tiny/model").press(ENTER).see("Download tiny/model?").press(ENTER);
    let has_begun =
        || hub.requests().iter().any(|request| request.method == "GET" && request.path.ends_with("tensors"));
    chat.see("downloading").wait_until("the weights", |_| has_begun()).press(ESC).see("Stopped downloading");

    hub.behave();
    chat.send("/model tiny/model").see("Download tiny/model?").press(ENTER).see("Loaded model");
    chat.send("/model").see("tiny/model (loaded)").see("HF cache").see("Needs");
}

#[test]
fn the_picker_lists_a_repositorys_quantizations() {
    let (mut sandbox, hub) = (Sandbox::new(), MockHub::start());
    for (tag, case) in [("Q4_0", "gguf-Q4_0"), ("F32", "gguf-llama")] {
        let file = assemble(case, &sandbox.path(case));
        hub.add("tiny/gguf", &format!("tiny-{tag}.gguf"), std::fs::read(file).unwrap());
    }
    let mut chat = Pty::start(sandbox.online(&hub), &[]);
    chat.see("Models").press("tiny/gguf").see("As typed").press(TAB).see("tiny/gguf:Q4_0").see("tiny/gguf:F32");
    chat.press(ENTER).see("Download tiny/gguf:").press(ENTER).see("Loaded gguf:");
}

#[test]
fn saved_settings_hold_for_the_model_next_time() {
    let sandbox = with_cases(&["qwen3"]);
    open(&sandbox, &["./qwen3"]).run("/set top-k 7").run("/set save").see("Kept these").ctrl('d').exits_with(0);
    open(&sandbox, &[]).run("/set").see("top-k 7");
}

#[test]
fn an_entry_that_is_added_while_the_chat_is_open_can_be_loaded() {
    let sandbox = with_cases(&["qwen3"]);
    let mut chat = open(&sandbox, &["./qwen3"]);
    sandbox.write("sconce/models.toml", "[models.added]\nsource = '../qwen3'\ntop_k = 7");
    chat.run("/model added").run("/set").see("top-k 7");
}

#[test]
fn offline_the_chat_makes_no_request_and_loads_what_is_cached() {
    let (mut sandbox, hub) = (with_cases(&["qwen3"]), MockHub::start());
    hub.add_folder("tiny/model", &sandbox.path("qwen3"));
    sandbox.online(&hub).run(&["pull", "tiny/model"]).expect(0);
    let asked = hub.requests().len();
    let mut chat = open(sandbox.set("HF_HUB_OFFLINE", "1"), &["tiny/model"]);
    chat.see("Loaded model").run("/model tiny/other").see("HF_HUB_OFFLINE is set").see("model stays loaded");
    chat.send("/model").see("tiny/model (loaded)").see("Needs").press(TAB).see("HF_HUB_OFFLINE");
    assert_eq!(hub.requests().len(), asked);
}

#[test]
fn a_draft_model_stays_with_its_model_and_is_saved_by_its_full_path() {
    let sandbox = with_cases(&["qwen3", "llama", "gguf-llama"]);
    let mut chat = open(&sandbox, &["./qwen3", "--draft", "./llama"]);
    chat.see("drafter: llama").run("/set max-tokens 2").run("/set save").see("Kept these").run("Hi").run("/new");
    let saved = std::fs::read_to_string(sandbox.path("sconce/models.toml")).unwrap();
    assert!(saved.contains("draft = \"/") && saved.contains("/llama\""), "{saved}");

    chat.run("/model ./gguf-llama/model.gguf").see("Loaded model").see("llama was left behind");
    chat.run("/set draft ./absent").see("error model-not-found").see("/set draft off").see("model stays loaded");
    chat.resize_and_wait(80, 50).send("/resume").see("1 conversation").press(ENTER).see("Loaded qwen3");
    chat.see("drafter: llama").see(IDLE).run("/set draft off").run("/set").see("draft off");
    assert_eq!(chat.screen().matches("drafter:").count(), 1, "{}", chat.screen());
}

#[test]
fn an_adapter_stays_with_its_model_and_its_conversation() {
    let sandbox = with_cases(&["llama"]);
    assemble("llama", &sandbox.path("twin"));
    copy_adapter("peft-patterns-on-llama", &sandbox.path("tuned"));
    copy_adapter("gguf-on-llama", &sandbox.path("other"));
    let mut chat = open(&sandbox, &["./llama", "--lora", "tuned"]);
    chat.resize_and_wait(160, 50).see("adapter: /").see("PEFT, rank 5");
    chat.run("/set max-tokens 2").run("/set seed 1").run("Hi").see("tok/s").run("/new");
    chat.run("/model ./twin").see("Loaded twin").see("tuned was left behind").see_no("adapter: /");
    chat.run("/set lora absent").see("error model-not-found").see("/set lora off").see("twin stays loaded");
    chat.send("/exit").exits_with(0);

    // The conversation's own adapter wins over the one that the chat was opened with.
    let mut chat = open(&sandbox, &["./llama", "--lora", "other"]);
    chat.resize_and_wait(160, 50).see("GGUF, rank 3").send("/resume").see("1 conversation").press(ENTER);
    chat.see("PEFT, rank 5").see(IDLE).see_no("cache-stale").run("/set save").see("Kept these");
    let saved = std::fs::read_to_string(sandbox.path("sconce/models.toml")).unwrap();
    assert!(saved.contains("lora = \"/") && saved.contains("/tuned\""), "{saved}");
    chat.run("/new").run("/set lora off").see("Loaded llama").see_no("adapter: /");
}

#[test]
fn another_name_for_the_same_model_keeps_its_adapter() {
    let sandbox = with_cases(&["llama"]);
    copy_adapter("peft-patterns-on-llama", &sandbox.path("tuned"));
    let mut chat = open(&sandbox, &["./llama", "--lora", "tuned"]);
    chat.run("/set max-tokens 2").run("/set seed 1").run("Hi").see("tok/s").send("/exit").exits_with(0);

    let mut chat = open(&sandbox, &["./llama", "--continue"]);
    chat.resize_and_wait(160, 50).see("PEFT, rank 5").run("/model ./llama");
    chat.wait_until("a second load with the adapter", |chat| chat.screen().matches("PEFT, rank 5").count() == 2);
    chat.see_no("left behind").run("/new").run("/set").see("/tuned");
}

#[test]
fn a_conversation_whose_adapter_is_gone_is_not_answered_without_it_unasked() {
    let sandbox = with_cases(&["llama"]);
    copy_adapter("peft-patterns-on-llama", &sandbox.path("tuned"));
    let mut chat = open(&sandbox, &["./llama", "--lora", "tuned"]);
    chat.run("/set max-tokens 2").run("/set seed 1").run("Hi").see("tok/s").send("/exit").exits_with(0);
    std::fs::remove_dir_all(sandbox.path("tuned")).unwrap();

    let mut chat = open(&sandbox, &["./llama"]);
    chat.resize_and_wait(80, 50).send("/resume").see("1 conversation").press(ENTER).see("llama stays loaded");
    chat.press("More").see("› More").press(ENTER).see("The adapter is not loaded.").see("/set lora off drops it.");
    assert!(chat.composer().contains("More"), "{}", chat.screen());
    chat.ctrl('c').run("/set lora off").run("Again");
    wait_for_turns(&sandbox, 4);
}
