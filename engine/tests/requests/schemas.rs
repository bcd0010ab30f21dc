//! Answers that obey a JSON Schema. The grammars themselves are tested beside their code.

use sconce_engine::protocol::{Code, Event, FinishReason, Limit, LoadOptions, Message, ReplyOptions, Request};
use sconce_engine::{SCHEMA_BYTES, check_schema};
use serde_json::{Map, Value, json};

use crate::assemble;
use crate::scripted::{TEMPLATE, saying};
use crate::support::{Files, Run, Session, assistant, at_most, payloads, system, user, with};

fn schema() -> Value {
    json!({"type": "object", "required": ["favourite_colour", "sizes"], "properties": {
        "favourite_colour": {"enum": ["red", "green"]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "minItems": 1, "maxItems": 3}}})
}

fn sampled(seed: u64) -> ReplyOptions {
    let mut options = at_most(900);
    (options.schema, options.sampling.temperature, options.sampling.seed) = (Some(schema()), Some(1.0), Some(seed));
    options
}

#[track_caller]
fn assert_valid(answer: &str) {
    let value: Value = serde_json::from_str(answer).unwrap_or_else(|error| panic!("{error}: {answer:?}"));
    let sizes = value["sizes"].as_array().unwrap();
    assert!((1..=3).contains(&sizes.len()) && sizes.iter().all(|size| (1..=9).contains(&size.as_u64().unwrap())));
    assert!(["red", "green"].contains(&value["favourite_colour"].as_str().unwrap()), "{answer}");
}

#[track_caller]
fn assert_ends_valid(run: &Run) {
    assert_eq!((run.ending().0, &run.codes()[..]), (FinishReason::Stop, &[][..]), "{run:?}");
    assert_valid(&run.answer());
}

/// A model that reasons with `script`, and would then answer in prose.
fn reasoning(script: &str) -> Session {
    saying(&format!("{TEMPLATE}{{# <think> #}}{{{{ '<think>' if false }}}}"), &[&format!(":~<think>~{script}")]).load()
}

/// A reference case with room for the schema in its prompt.
fn roomy(case: &str) -> Files {
    let files = Files::case(case);
    files.set("config.json", "max_position_embeddings", json!(2048));
    files
}

#[test]
fn a_random_model_answers_by_the_schema_under_every_sampler_stage() {
    let mut session = roomy("llama").load();
    for seed in 0..8 {
        let mut options = sampled(seed);
        let sampling = &mut options.sampling;
        (sampling.top_k, sampling.top_p) =
            (Some([0, 1, 3, 40][seed as usize % 4]), Some([0.1, 1.0][seed as usize / 4]));
        (sampling.min_p, sampling.xtc_probability, sampling.repeat_penalty) = (Some(0.2), Some(0.5), Some(5.0));
        assert_ends_valid(&session.reply(&[user("Hi")], options));
    }
    assert!(!session.ask("Hi").answer().contains("favourite_colour"));
}

#[test]
fn the_model_is_told_the_schema_in_the_first_message_so_that_turns_share_their_cache() {
    let files = saying(TEMPLATE, &[]);
    for first in [system("Be brief."), user("Hi")] {
        let run = files.prompt(&[first.clone(), assistant("", "{}"), user("More")], sampled(0));
        let (opening, rest) = run.prompt().0.split_once("<|im_end|>").unwrap();
        assert!(opening.contains(&first.content) && opening.ends_with(&schema().to_string()), "{opening}");
        assert!(!rest.contains("sizes"));
    }
}

#[test]
fn reasoning_is_free_and_the_answer_follows_however_it_ends() {
    let run = reasoning("Free~ words~</think>~Prose").reply(&[user("Hi")], sampled(1));
    assert_eq!(run.reasoning(), "Free words");
    assert_ends_valid(&run);

    let run = reasoning("Free~ words~<|im_end|>").reply(&[user("Hi")], sampled(2));
    assert_eq!((&*run.reasoning(), run.usage().reasoning_cut_short), ("Free words", false));
    assert_ends_valid(&run);

    let mut options = sampled(3);
    options.think_budget = Some(2);
    let run = reasoning("Free~ words~ go~ on~</think>").reply(&[user("Hi")], options);
    assert!(run.usage().reasoning_cut_short && !run.reasoning().contains("go"));
    assert_ends_valid(&run);
}

#[test]
fn a_model_that_is_not_known_to_reason_goes_straight_to_the_answer() {
    let run = saying(TEMPLATE, &[":~<think>~Free~</think>"]).load().reply(&[user("Hi")], sampled(1));
    assert_eq!(run.reasoning(), "");
    assert_ends_valid(&run);
}

#[test]
fn a_cut_answer_says_that_it_is_not_valid_and_can_be_continued() {
    let mut session = roomy("llama").load();
    let whole = session.reply(&[user("Hi")], sampled(1));
    let mut options = sampled(1);
    options.max_tokens = Some(whole.usage().completion_tokens);
    assert_ends_valid(&session.reply(&[user("Hi")], options.clone()));

    for tokens in [10, whole.usage().completion_tokens - 1] {
        options.max_tokens = Some(tokens);
        let cut = session.reply(&[user("Hi")], options.clone());
        assert!(cut.only(Code::SchemaUnmet).message.contains("max-tokens"));
        let mut go_on = sampled(2);
        go_on.continue_last = true;
        let rest = session.reply(&[user("Hi"), assistant("", &cut.answer())], go_on);
        assert_eq!(rest.codes(), []);
        assert_valid(&(cut.answer() + &rest.answer()));
    }

    options = sampled(1);
    options.stop = vec!["}".into()];
    assert!(session.reply(&[user("Hi")], options).only(Code::SchemaUnmet).message.contains("stop string"));
}

#[test]
fn only_the_start_of_a_valid_answer_can_be_continued() {
    let (mut session, mut options) = (roomy("llama").load(), sampled(1));
    options.continue_last = true;
    let mut go_on = |last: Message| session.reply(&[user("Hi"), last], options.clone());
    assert_eq!(go_on(assistant("", "Prose")).refused(Code::InputInvalid).subject, "schema");
    let complete = go_on(assistant("", r#"{"favourite_colour": "red", "sizes": [1]}"#));
    assert_eq!((&*complete.answer(), complete.ending().0, &complete.codes()[..]), ("", FinishReason::Stop, &[][..]));
    options.think_budget = Some(1);
    assert_ends_valid(&reasoning("A~B").reply(&[user("Hi"), assistant("So far", "")], options));
}

#[test]
fn a_value_in_which_the_model_loops_is_closed_with_a_warning() {
    let then_b = |a: Value| json!({"type": "array", "prefixItems": [a, {"const": "b"}], "minItems": 2, "maxItems": 2});
    let nested = json!({"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "string"}]}});
    for (schema, script) in [
        (json!({"type": "string"}), r#":~"~again \"and ~again], and ~again \"and "#),
        (then_b(json!({"type": "string"})), r#":~["~again and ~again, and ~again and "#),
        (then_b(json!({"type": "array"})), r#":~[["~again"~, "~once more"~,"~again""#),
        (then_b(json!({"type": "number"})), ":~[0.~12~345~12"),
        (json!({"type": "integer"}), ":~12~345~12"),
        (json!({"type": "string"}), ":~\"~12~3~12"),
        (nested, r#":~["~again and again"~,["~again and again""#),
    ] {
        // Once its script is masked, the model takes the lowest token, a line break.
        let (mut session, mut options) = (saying(TEMPLATE, &[script, "\n~]~]"]).load(), at_most(3000));
        options.schema = Some(schema.clone());
        let run = session.reply(&[user("Hi")], options.clone());
        assert!(run.only(Code::ReplyRepeats).message.contains("was closed") && run.ending().0 == FinishReason::Stop);
        let answer: Value = serde_json::from_str(&run.answer()).unwrap_or_else(|error| panic!("{error}: {run:?}"));
        assert!(schema.get("prefixItems").is_none() || answer[1] == "b", "{answer}");

        (options.loop_guard, options.max_tokens) = (Some(false), Some(400));
        assert_eq!(session.reply(&[user("Hi")], options).codes(), [Code::SchemaUnmet], "{script}");
    }
}

#[test]
fn after_a_second_loop_the_whole_answer_is_closed() {
    let mut options = at_most(3000);
    options.schema = Some(json!({"type": "array", "items": {"type": "number"}}));
    // In the second script, the token after the 100th digit would end the number and begin the next.
    let hundred = format!(":~[0.~{0}~,0.~{0}", "1".repeat(100));
    for script in [&[":~[0.~12~345~12", "\n~,0.~12"][..], &[&hundred]] {
        let run = saying(TEMPLATE, script).load().reply(&[user("Hi")], options.clone());
        assert_eq!(run.codes(), [Code::ReplyRepeats; 2]);
        assert_eq!(serde_json::from_str::<Vec<f64>>(&run.answer()).unwrap().len(), 2);
    }
}

#[test]
fn a_long_answer_that_could_not_be_continued_is_closed_before_the_context_ends() {
    let mut options = at_most(3000);
    (options.schema, options.loop_guard) = (Some(json!({"type": "array", "items": {"type": "string"}})), Some(false));
    let mut session = saying(TEMPLATE, &[":~[\"~on and ~on, and ~on and ", "\n~]"]).load_with_context(1500);
    let run = session.reply(&[user("Hi")], options.clone());
    assert!(run.only(Code::ReplyCut).message.contains("incomplete"));
    assert_eq!((run.ending().0, run.usage().cut_by), (FinishReason::Length, Some(Limit::Context)));
    assert_eq!(serde_json::from_str::<Vec<String>>(&run.answer()).unwrap().len(), 1);

    let run = session.reply(&[user("Hi"), assistant("", "[]"), user("More")], options);
    assert_eq!(run.codes(), [Code::ReplyCut, Code::SchemaUnmet]);
}

#[test]
fn a_loop_that_the_schema_does_not_let_end_is_cut_and_called_invalid() {
    let mut options = at_most(3000);
    options.schema = Some(json!({"type": "string", "minLength": 100_000}));
    let run = saying(TEMPLATE, &[":~\"~again and ~again, and ~again and "]).load().reply(&[user("Hi")], options);
    assert_eq!((run.usage().cut_by, run.codes().last()), (Some(Limit::LoopGuard), Some(&Code::SchemaUnmet)));
}

#[test]
fn drafts_change_nothing_but_the_time() {
    let (model, head) = (roomy("llama"), assemble::cases().join("../heads/qwen3_5/model.gguf"));
    let (mut drafted, mut accepted) = (0, 0);
    for (path, draft) in [(&model.path, None), (&model.path, Some(&model.path)), (&head, None)] {
        let mut session = Session::default();
        let options = with(|it: &mut LoadOptions| (it.draft, it.threads) = (draft.cloned(), Some(1)));
        session.run(Request::Load { path: path.clone(), options }).report();
        for seed in 0..3 {
            let [plain, run] = [Some(false), None].map(|speculate| {
                let mut options = sampled(seed);
                (options.speculate, options.token_probabilities) = (speculate, true);
                options.schema = Some(
                    json!({"items": {"enum": ["red or blue", "green"]}, "type": "array", "maxItems": 3, "minItems": 2}),
                );
                session.reply(&[user("Hi")], options)
            });
            assert!(payloads!(run, Event::Token).eq(payloads!(plain, Event::Token)), "{path:?} with seed {seed}");
            assert_eq!(run.ending().0, FinishReason::Stop);
            (drafted, accepted) = (drafted + run.usage().drafted_tokens, accepted + run.usage().accepted_tokens);
        }
    }
    assert!(accepted > 0 && drafted >= accepted);
}

#[test]
fn block_diffusion_obeys_the_schema() {
    let mut session = roomy("llada2_moe").load();
    assert_ends_valid(&session.reply(&[user("Hi")], sampled(1)));
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name_and_place() {
    let kinds = [json!({"required": ["a"]}), json!({"required": ["b"]})];
    for (keyword, value) in [
        ("uniqueItems", json!(true)),
        ("not", json!({"type": "null"})),
        ("if", json!(true)),
        ("contains", json!({"const": 1})),
        ("dependentRequired", json!({"a": ["b"]})),
        ("propertyNames", json!({"maxLength": 3})),
        ("unevaluatedProperties", json!(false)),
        ("contentEncoding", json!("base64")),
        ("maxlength", json!(3)),
        ("format", json!("iri")),
        ("format", json!("unknown")),
        ("pattern", json!("(?=a)b")),
        ("pattern", json!(r"\bword\b")),
        ("oneOf", json!(kinds)),
        ("oneOf", json!([{"const": 1}, {"const": 1.0}])),
        ("minProperties", json!(2)),
        ("const", json!(u64::MAX)),
        ("$ref", json!("other.json")),
        ("$ref", json!("#/$defs/missing")),
        ("minLength", json!("3")),
        ("type", json!("text")),
    ] {
        // llguidance ignores the keywords that the declared draft does not have.
        let schema =
            json!({"$schema": "http://json-schema.org/draft-04/schema#", "properties": {"p": {keyword: value}}});
        let error = check_schema(&schema).unwrap_err();
        assert_eq!(error.code, Code::SchemaUnsupported);
        assert!(error.message.starts_with(&format!("`{keyword}` at #/properties/p ")), "{error}");
    }
    let mut options = at_most(5);
    options.schema = Some(json!({"uniqueItems": true}));
    let run = saying(TEMPLATE, &[]).load().reply(&[user("Hi")], options);
    assert!(run.refused(Code::SchemaUnsupported).message.contains("uniqueItems"));

    let harmless = json!({"title": "T", "x-order": 1, "uniqueItems": false, "propertyNames": {"type": "string"},
                          "properties": {"not": {"default": {"if": 1}}}, "$defs": {"unused": {"not": {"const": 1}}}});
    for schema in [harmless, json!(true), json!({})] {
        assert_eq!(check_schema(&schema), Ok(()));
    }
}

#[test]
fn a_schema_that_is_huge_or_allows_nothing_is_refused() {
    let chain = |count: usize, link: &dyn Fn(Value) -> Value| {
        let next = |index: usize| json!({"$ref": format!("#/$defs/{}", index + 1)});
        let mut definitions: Map<_, _> = (0..count).map(|index| (index.to_string(), link(next(index)))).collect();
        definitions.insert(count.to_string(), json!({"type": "object"}));
        json!({"$ref": "#/$defs/0", "$defs": definitions})
    };
    let doubling = |next: Value| {
        let copy = json!({"type": "object", "$ref": next["$ref"]});
        json!({"properties": {"a": copy, "b": copy}})
    };
    let keys = Vec::from_iter((0..10).map(|key| key.to_string()));
    let patterns = Map::from_iter((0..501).map(|key| (key.to_string(), json!({"pattern": "a"}))));
    let either = json!({"anyOf": [{"minLength": 1}, {"maxLength": 9}]});
    for (schema, cause) in [
        (json!({"description": "a".repeat(SCHEMA_BYTES)}), "larger than the limit"),
        ((0..200).fold(json!(true), |inner, _| json!({"items": inner})), "nested deeper"),
        (chain(3000, &|next| json!({"items": next})), "nested deeper"),
        (chain(40, &doubling), "grows past"),
        (json!({"allOf": vec![either; 60]}), "grows past"),
        (json!({"properties": Map::from_iter((0..1001).map(|key| (key.to_string(), json!(true))))}), "limit of 1000"),
        ((0..12).fold(json!({}), |inner, _| json!({"required": keys, "additionalProperties": inner})), "grows past"),
        (json!({"properties": patterns}), "limit of 500 patterns"),
        (json!({"$ref": "#"}), "no value"),
        (json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}), "no value"),
        (json!(false), "no value"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"type": "string", "pattern": "^aa$", "maxLength": 1}), "Unsatisfiable"),
        (json!([]), "neither"),
    ] {
        let error = check_schema(&schema).expect_err(cause);
        assert!(error.message.contains(cause) && error.message.len() < 400, "{error}");
    }
    let repeating = |inner: Value, _| json!({"properties": {"a": inner}, "required": vec!["a"; 10]});
    assert_eq!(check_schema(&(0..12).fold(json!({}), repeating)), Ok(()));
    let wide = Map::from_iter((0..1000).map(|key| (key.to_string(), json!({"type": "string"}))));
    for schema in [json!({"properties": wide}), json!({"enum": Vec::from_iter((0..10_000).map(|it| format!("v{it}")))})]
    {
        assert_eq!(check_schema(&schema), Ok(()));
    }
}
