//! Replies by block diffusion.

use std::fs;

use sconce_engine::protocol::{Code, FinishReason, Kernels, LoadOptions};
use serde_json::{Value, json};

use crate::support::{Files, at_most, user, with};

#[test]
fn a_greedy_reply_is_that_of_mlx_vlm_and_a_retry_reuses_whole_blocks() {
    let files = Files::case("llada2_moe");
    let numbers: Value = serde_json::from_slice(&fs::read(files.path.join("diffusion.json")).unwrap()).unwrap();
    let (question, expected) = (numbers["question"].as_str().unwrap(), numbers["reply"].as_str().unwrap());
    let mut session = files.load_with(with(|options: &mut LoadOptions| options.kernels = Kernels::Reference));
    for cached in [0, 64] {
        let run = session.reply(&[user(question)], at_most(expected.len()));
        assert_eq!((run.answer().as_str(), run.usage().cached_tokens), (expected, cached));
    }
}

#[test]
fn a_reply_ends_with_the_last_block_that_fits() {
    let run = Files::case("llada2_moe").load_with_context(100).reply(&[user("Hi")], Default::default());
    assert_eq!(run.ending().0, FinishReason::Length);
    assert_eq!(run.usage().prompt_tokens + run.usage().completion_tokens, 96);
}

#[test]
fn its_groups_go_through_the_shared_mask() {
    let run = Files::case("llada2_moe").set("config.json", "topk_group", json!(0)).check();
    assert_eq!(run.codes(), [Code::GroupMaskSkipped]);
}
