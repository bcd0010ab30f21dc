//! Replies, scores and benchmarks of a loaded model.

use sconce_engine::protocol::{BenchPlan, Code, Event, FinishReason, ReplyOptions, Request, ScoreInput};
use serde_json::json;

use crate::scripted::{TEMPLATE, reciting, saying};
use crate::support::{Files, Session, assistant, at_most, payloads, user, with};

#[test]
fn a_character_in_byte_tokens_arrives_whole() {
    let bytes: Vec<_> = ":🦀 鱻".as_bytes().chunks(1).collect();
    let mut session = reciting(TEMPLATE, &[&bytes]).load();
    let run = session.ask("Hi");
    assert_eq!(payloads!(run, Event::Text).collect::<Vec<_>>(), ["🦀", " ", "鱻"]);
    assert_eq!((run.ending().0, run.usage().completion_tokens), (FinishReason::Stop, 9));
    assert_eq!(session.reply(&[user("Hi")], at_most(6)).answer(), "🦀 \u{FFFD}");
}

#[test]
fn every_declared_end_token_ends_the_reply_unseen() {
    let declarations = [
        ("generation_config.json", "eos_token_id", json!([256, 258])),
        ("config.json", "eos_token_id", json!(258)),
        ("config.json", "text_config", json!({"eos_token_id": [256, 258]})),
        ("tokenizer_config.json", "eos_token", json!({"content": "[STOP]"})),
        ("special_tokens_map.json", "eos_token", json!("[STOP]")),
    ];
    let script = [":~a~[STOP]~b"];
    assert_eq!(saying(TEMPLATE, &script).load().ask("Hi").answer(), "a[STOP]b");
    for (file, key, value) in declarations {
        let run = saying(TEMPLATE, &script).set(file, key, value).load().ask("Hi");
        assert_eq!((&*run.answer(), run.ending().0), ("a", FinishReason::Stop), "{file}");
    }
}

#[test]
fn the_templates_own_end_of_turn_ends_the_reply_though_undeclared() {
    let files = saying(&TEMPLATE.replace("<|im_end|>", "<|eot_id|>"), &[":~a~<|eot_id|>~b"]);
    assert_eq!(files.load().ask("Hi").answer(), "a");
}

#[test]
fn limits_and_cancelling_keep_the_text_so_far() {
    let mut session = saying(TEMPLATE, &[":~a~b~c~a"]).load();
    for (limit, answer) in [(0, ""), (1, "a"), (5, "abcab")] {
        let run = session.reply(&[user("Hi")], at_most(limit));
        assert_eq!((&*run.answer(), run.ending().0), (answer, FinishReason::Length));
    }
    let request = Request::Reply { messages: vec![user("Hi")], options: ReplyOptions::default() };
    let run = session.steer(request, |event, control| {
        if *event == Event::Text("c".into()) {
            control.cancel();
        }
    });
    assert_eq!((&*run.answer(), run.ending().0), ("abc", FinishReason::Cancelled));
}

#[test]
fn a_cut_answer_goes_on_with_only_the_new_text() {
    let mut session = saying(TEMPLATE, &[":~a~b~ ~c~d"]).load();
    let first = session.reply(&[user("Hi")], at_most(2));
    let options = with(|options: &mut ReplyOptions| options.continue_last = true);
    let rest = session.reply(&[user("Hi"), assistant("", &first.answer())], options.clone());
    assert_eq!(rest.answer(), " cd");
    assert_eq!(rest.usage().cached_tokens, rest.usage().prompt_tokens - 1);
    session.reply(&[user("Hi")], options).refused(Code::InputInvalid);
}

#[test]
fn a_seed_repeats_a_reply_and_changes_no_other_setting() {
    let mut session = Files::case("llama").load();
    let mut answer = |temperature, seed| {
        let mut options = at_most(24);
        (options.sampling.temperature, options.sampling.seed) = (temperature, seed);
        session.reply(&[user("Hi")], options).answer()
    };
    assert_eq!(answer(Some(1.0), Some(1)), answer(Some(1.0), Some(1)));
    assert_ne!(answer(Some(1.0), Some(1)), answer(Some(1.0), Some(2)));
    assert_eq!(answer(None, Some(1)), answer(Some(0.8), Some(1)));
    assert_eq!(answer(Some(0.0), Some(1)), answer(Some(0.0), None));
}

#[test]
fn a_sampler_value_out_of_range_is_refused() {
    let mut options = at_most(4);
    options.sampling.temperature = Some(f32::NAN);
    let run = Files::case("llama").load().reply(&[user("Hi")], options);
    assert!(run.refused(Code::InputInvalid).message.contains("temperature"));
}

#[test]
fn token_probabilities_are_the_models_own() {
    let mut options = at_most(9);
    (options.token_probabilities, options.sampling.temperature, options.sampling.top_k) = (true, Some(9.0), Some(1));
    let run = saying(TEMPLATE, &[":~a"]).load().reply(&[user("Hi")], options);
    let choices: Vec<_> = payloads!(run, Event::Token).collect();
    assert_eq!(choices.iter().map(|choice| &*choice.chosen.text).collect::<Vec<_>>(), ["a", "<|im_end|>"]);
    // `lead` is e to the logit of the scripted token, which is the height of a one-hot row of 288 after its norm. The
    // other 287 logits are 0.
    let lead = (1.0f32 / 288.0 + 1e-5).powf(-0.5).exp();
    let relative_error = |found: f32, weight: f32| (found * (lead + 287.0) / weight - 1.0).abs();
    assert!(relative_error(choices[0].chosen.probability, lead) < 1e-6);
    assert_eq!(choices[0].alternatives.len(), 5);
    assert!(
        choices[0].alternatives.iter().all(|other| other.text != "a" && relative_error(other.probability, 1.0) < 1e-3)
    );
}

#[test]
fn non_finite_logits_stop_the_reply_and_drop_the_cache() {
    let files = Files::case("tensor-nan");
    let mut session = files.load();
    for _ in 0..2 {
        let run = session.ask("Hi");
        run.only(Code::NonFiniteLogits);
        let (reason, usage) = run.ending();
        assert_eq!((reason, usage.completion_tokens, usage.cached_tokens), (FinishReason::Error, 0, 0));
    }
    session
        .run(Request::Score { input: ScoreInput::Tokens(vec![1, 2, 3]), chunk: None })
        .refused(Code::NonFiniteLogits);
}

#[test]
fn a_row_that_is_not_finite_stops_the_reply_at_the_step_that_meets_it() {
    for value in [f32::NAN, f32::INFINITY] {
        let files = saying(TEMPLATE, &[":~A~B~C"]);
        let mut weights = std::fs::read(files.path.join("model.safetensors")).unwrap();
        // The embedding comes first, and has 288 columns.
        let row = 8 + u64::from_le_bytes(*weights.first_chunk().unwrap()) as usize + 4 * 288 * usize::from(b'B');
        weights[row..][..4].copy_from_slice(&value.to_le_bytes());
        let mut session = files.write("model.safetensors", weights).load();
        for _ in 0..2 {
            let run = session.ask("Hi");
            run.only(Code::NonFiniteLogits);
            assert_eq!((&*run.answer(), run.ending().0, run.usage().cached_tokens), ("AB", FinishReason::Error, 0));
        }
    }
}

#[test]
fn a_panic_becomes_a_diagnostic_and_the_engine_goes_on() {
    let mut session = saying(TEMPLATE, &[":~a"]).load();
    let request = Request::Reply { messages: vec![user("Hi")], options: at_most(4) };
    let run = session.steer(request, |event, _| assert!(!matches!(event, Event::Text(_)), "on purpose"));
    assert!(run.refused(Code::InternalError).message.contains("on purpose"));
    assert_eq!(session.ask("Hi").answer(), "a");
}

fn score(session: &mut Session, tokens: &[u32], chunk: Option<usize>) -> crate::support::Run {
    session.run(Request::Score { input: ScoreInput::Tokens(tokens.to_vec()), chunk })
}

#[test]
fn scoring_and_measuring_refuse_what_cannot_run() {
    let mut session = Files::case("llama").load_with_context(16);
    score(&mut session, &[1], None).refused(Code::InputInvalid);
    score(&mut session, &[1, 2], Some(0)).refused(Code::InputInvalid);
    assert!(score(&mut session, &[1, 264], None).refused(Code::InputInvalid).message.contains("264"));
    assert!(score(&mut session, &[1; 17], None).refused(Code::ContextExceeded).message.contains("17"));
    session.run(Request::Bench(BenchPlan::default())).refused(Code::ContextExceeded);
    Session::default().ask("Hi").refused(Code::InputInvalid);
}
