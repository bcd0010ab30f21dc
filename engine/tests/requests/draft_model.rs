//! A draft model is checked before anything is loaded, and changes nothing that a caller sees but the time.

use std::fs;

use sconce_engine::protocol::{Code, Event, FinishReason, LoadOptions, ReplyOptions, Request};
use serde_json::json;

use crate::scripted::{TEMPLATE, saying};
use crate::support::{Files, Run, Session, assistant, at_most, user, with};

const ALPHABET: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";

/// A model that recites `letters`. No prompt here has them, so prompt lookup has nothing to draft from.
fn reciting(letters: &str) -> Files {
    let letters: Vec<_> = letters.chars().map(String::from).collect();
    saying(TEMPLATE, &[&format!(":~{}~<|im_end|>", letters.join("~"))])
}

fn drafted_by(draft: &Files) -> LoadOptions {
    with(|options: &mut LoadOptions| options.draft = Some(draft.path.clone()))
}

fn check(target: &Files, options: LoadOptions) -> Run {
    Session::default().run(Request::Check { path: target.path.clone(), options })
}

fn name(files: &Files) -> &str {
    files.path.file_name().unwrap().to_str().unwrap()
}

#[test]
fn a_reply_is_the_targets_whatever_the_draft_model_guesses() {
    let target = reciting(ALPHABET);
    for (letters, is_ever_right) in [(ALPHABET, true), ("ABCDEGFHIJ", true), ("ZYXWVUTSRQPONMLKJIHGFEDCBA", false)] {
        let draft = reciting(letters);
        let run = target.load_with(drafted_by(&draft)).ask("Hi");
        assert_eq!((&*run.answer(), &run.codes()[..]), (ALPHABET, &[][..]));
        assert!(run.usage().drafted_tokens > 0, "{letters}");
        assert_eq!(run.usage().accepted_tokens > 0, is_ever_right, "{letters}");
    }
    let mut off = at_most(40);
    off.speculate = Some(false);
    assert_eq!(target.load_with(drafted_by(&target)).reply(&[user("Hi")], off).usage().drafted_tokens, 0);
}

#[test]
fn a_seed_gives_the_same_reply_with_and_without_a_draft_model() {
    // At this temperature, replies leave the script now and then.
    let (target, draft, mut accepted) = (reciting(ALPHABET), reciting("ABCDEGFHIJKLMNOP"), 0);
    for seed in 0..8 {
        let mut options = at_most(30);
        let sampling = &mut options.sampling;
        (sampling.seed, sampling.temperature, sampling.repeat_penalty) = (Some(seed), Some(2.0), Some(1.1));
        options.token_probabilities = true;
        let reply = |mut session: Session| session.reply(&[user("Hi")], options.clone());
        let (plain, run) = (reply(target.load()), reply(target.load_with(drafted_by(&draft))));
        assert_eq!(run.events, plain.events, "seed {seed}");
        accepted += run.usage().accepted_tokens;
    }
    assert!(accepted > 0);
}

#[test]
fn a_draft_model_with_a_shorter_context_follows_a_longer_conversation() {
    let (target, draft) = (reciting(ALPHABET), reciting(ALPHABET));
    draft.set("config.json", "max_position_embeddings", json!(40));
    let run = target.load_with(drafted_by(&draft)).ask(&"0123456789".repeat(20));
    assert_eq!((&*run.answer(), &run.codes()[..]), (ALPHABET, &[][..]));
    assert!(run.usage().accepted_tokens > 0);
}

#[test]
fn a_cancelled_reply_leaves_the_next_one_right() {
    let target = reciting(ALPHABET);
    let mut session = target.load_with(drafted_by(&target));
    for letter in ["C", "D", "E", "F"] {
        let request = Request::Reply { messages: vec![user("Hi")], options: at_most(40) };
        let run = session.steer(request, |event, control| {
            if *event == Event::Text(letter.into()) {
                control.cancel();
            }
        });
        assert!(run.ending().0 == FinishReason::Cancelled && run.answer().ends_with(letter) && run.codes().is_empty());
    }
    assert_eq!(session.reply(&[user("Hi"), assistant("", "ABC"), user("On")], at_most(40)).answer(), ALPHABET);
}

#[test]
fn a_draft_model_that_fails_warns_once_and_the_reply_goes_on() {
    let (target, draft) = (reciting(ALPHABET), reciting(ALPHABET));
    let mut weights = fs::read(draft.path.join("model.safetensors")).unwrap();
    let header = 8 + u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    weights[header..].fill(0xFF);
    draft.write("model.safetensors", weights);

    let mut session = target.load_with(drafted_by(&draft));
    let (first, second) = (session.ask("Hi"), session.ask("Again"));
    let warning = &first.only(Code::DraftUnused).message;
    assert!(warning.contains(name(&draft)) && warning.contains("NaN"), "{warning}");
    assert_eq!((&*first.answer(), first.ending().0), (ALPHABET, FinishReason::Stop));
    assert_eq!((&*second.answer(), &second.codes()[..]), (ALPHABET, &[][..]));
}

#[test]
fn another_vocabulary_is_refused_by_its_first_difference_while_the_old_model_stays() {
    let target = saying(TEMPLATE, &[":~yes~<|im_end|>"]);
    for (chain, token) in [(":~no", "\"no\""), (":~n", "unused")] {
        let draft = saying(TEMPLATE, &[chain]);
        let mut session = target.load();
        let load = session.run(Request::Load { path: target.path.clone(), options: drafted_by(&draft) });
        let expected = format!("token 258 is {token} in {}, and \"yes\" in {}", name(&draft), name(&target));
        for run in [load, check(&target, drafted_by(&draft))] {
            assert!(run.refused(Code::DraftMismatch).message.contains(&expected), "{run:?}");
        }
        assert_eq!(session.reply(&[user("Hi")], ReplyOptions::default()).answer(), "yes");
    }
}

#[test]
fn padding_is_no_difference() {
    let (target, draft) = (reciting(ALPHABET), saying(TEMPLATE, &["[PAD258]~[PAD259]"]));
    assert_eq!(check(&target, drafted_by(&draft)).report().drafter.as_deref(), Some(name(&draft)));
}

#[test]
fn a_draft_that_cannot_be_read_or_cannot_draft_is_refused_by_name() {
    let (target, draft) = (reciting(ALPHABET), reciting(ALPHABET));
    fs::remove_file(draft.path.join("tokenizer.json")).unwrap();
    assert!(check(&target, drafted_by(&draft)).refused(Code::DraftMismatch).message.contains("no tokenizer"));
    fs::remove_file(draft.path.join("config.json")).unwrap();
    let expected = format!("The draft model {} cannot be used.", name(&draft));
    assert!(check(&target, drafted_by(&draft)).refused(Code::ModelNotFound).message.starts_with(&expected));

    let diffusion = Files::case("llada2_moe");
    assert!(check(&target, drafted_by(&diffusion)).refused(Code::DraftMismatch).message.contains("diffusion"));
    let run = check(&diffusion, drafted_by(&target));
    assert!(run.codes().contains(&Code::DraftUnused) && run.report().drafter.is_none(), "{run:?}");
}

#[test]
fn a_draft_model_counts_in_the_memory_and_gives_way_to_its_target() {
    let target = reciting(ALPHABET);
    let within = |draft: bool, free| {
        let mut options = if draft { drafted_by(&target) } else { LoadOptions::default() };
        (options.context, options.memory_free) = (Some(1000), free);
        check(&target, options)
    };
    let (alone, both) = (within(false, None).report().memory, within(true, None).report().memory);
    assert_eq!((both.weights_bytes, both.cache_bytes), (2 * alone.weights_bytes, 2 * alone.cache_bytes));
    assert!(within(true, Some(both.total_bytes())).report().drafter.is_some());

    let tight = within(true, Some(both.total_bytes() - 1));
    assert!(tight.only(Code::DraftUnused).message.contains("memory"));
    assert_eq!((&tight.report().drafter, tight.report().memory), (&None, alone));
    within(true, Some(alone.total_bytes() - 1)).refused(Code::MemoryShort);
}
