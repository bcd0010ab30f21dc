//! MTP heads and Gemma 4's assistant. Their logits are tested beside the decoder; here they must change no reply.

use std::path::PathBuf;

use sconce_engine::protocol::{Code, Kernels, LoadOptions, Outcome, ReplyOptions, Request, ScoreInput};
use serde_json::json;

use crate::assemble::{self, Shard, Tensor};
use crate::support::{Files, Run, Session, assistant, at_most, user, with};

fn head_file(name: &str) -> PathBuf {
    assemble::cases().join("../heads").join(name)
}

/// The safetensors of a case in `heads`, with the tokenizer, after `edit`.
fn edited(case: &str, edit: impl FnOnce(&mut Shard)) -> Files {
    let files = Files::case("llama");
    for name in ["config.json", "model.safetensors"] {
        files.write(name, std::fs::read(head_file(case).join(name)).unwrap());
    }
    let mut shard = Shard::read(files.path.join("model.safetensors"));
    edit(&mut shard);
    shard.write();
    files
}

fn drop_head(shard: &mut Shard) {
    shard.tensors.retain(|name, _| !name.starts_with("model.layers.2."));
}

fn open(session: &mut Session, model: PathBuf, options: LoadOptions) -> Run {
    session.run(Request::Load { path: model, options })
}

fn with_draft(draft: Option<&str>) -> LoadOptions {
    with(|options: &mut LoadOptions| (options.draft, options.threads) = (draft.map(head_file), Some(1)))
}

/// With these kernels and a seed, drafts do not go by the clock.
fn repeatable() -> LoadOptions {
    with(|options: &mut LoadOptions| options.kernels = Kernels::Reference)
}

fn seeded(tokens: usize) -> ReplyOptions {
    let mut options = at_most(tokens);
    (options.sampling.temperature, options.sampling.seed) = (Some(1.0), Some(3));
    options
}

#[test]
fn a_conversation_is_the_same_with_a_head_as_without_drafts() {
    for (model, draft, name) in [
        ("qwen3_5/model.gguf", None, "MTP head"),
        ("qwen3_5/model.gguf", Some("qwen3_5/mtp-model.gguf"), "MTP head"),
        ("glm_moe_dsa/model.gguf", None, "MTP head"),
        ("gemma4/model.gguf", Some("gemma4/assistant.gguf"), "Gemma 4 assistant"),
    ] {
        let [plain, drafted] = [Some(false), None].map(|speculate| {
            let (mut session, mut options) = (Session::default(), seeded(24));
            let loaded = open(&mut session, head_file(model), with_draft(draft));
            assert_eq!((loaded.codes(), loaded.report().drafter.as_deref()), (vec![], Some(name)));
            options.speculate = speculate;
            let first = session.reply(&[user("One")], options.clone()).answer();
            let second = session.reply(&[user("One"), assistant("", "Yes"), user("Two")], options).answer();
            assert!(!first.is_empty() && !second.is_empty());
            [first, second]
        });
        assert_eq!(plain, drafted, "{model}");
    }
}

/// Leaves a model whose next token depends only on the last one, and a head that computes the same.
fn make_head_exact(shard: &mut Shard) {
    const ONE: [u8; 2] = [0x80, 0x3f];
    let final_norm = shard.tensors["model.norm.weight"].data.clone();
    for (name, Tensor { data, .. }) in &mut shard.tensors {
        if name.ends_with("o_proj.weight") || name.ends_with("down_proj.weight") {
            data.fill(0);
        } else if name.ends_with("enorm.weight") {
            *data = ONE.repeat(32);
        } else if name.ends_with("shared_head.norm.weight") {
            data.clone_from(&final_norm);
        } else if name.ends_with("eh_proj.weight") {
            *data = (0..32 * 64).flat_map(|at| if at / 64 == at % 64 { ONE } else { [0; 2] }).collect();
        } else if name == "lm_head.weight" {
            // Eight times the logits, so that the head is confident.
            for value in data.as_chunks_mut().0 {
                *value = (u16::from_le_bytes(*value) + (3 << 7)).to_le_bytes();
            }
        }
    }
}

#[test]
fn the_guesses_of_a_right_head_are_accepted() {
    let without = edited("deepseek_v3", |shard| {
        make_head_exact(shard);
        drop_head(shard);
    });
    let [plain, drafted] = [without, edited("deepseek_v3", make_head_exact)]
        .map(|files| files.load_with(repeatable()).reply(&[user("Hello")], seeded(12)));
    assert_eq!(drafted.answer(), plain.answer());
    let usage = drafted.usage();
    assert!(usage.accepted_tokens > plain.usage().accepted_tokens, "{usage:?} {:?}", plain.usage());
}

/// Multiplies a bf16 tensor by `factor`.
fn scale(tensor: &mut Tensor, factor: f32) {
    for value in tensor.data.as_chunks_mut().0 {
        let scaled = f32::from_bits(u32::from(u16::from_le_bytes(*value)) << 16) * factor;
        *value = ((scaled.to_bits() >> 16) as u16).to_le_bytes();
    }
}

/// A model whose layers add little to the embedding, with a head that guesses from the embedding alone. The head is
/// thus wrong where the model's state decides the token.
fn with_a_fair_head(case: &str) -> Files {
    const ONE: [u8; 2] = [0x80, 0x3f];
    let is_qwen = case == "qwen3_5";
    let files = edited(case, |shard| {
        let embedding = &shard.tensors
            [if is_qwen { "model.language_model.embed_tokens.weight" } else { "model.embed_tokens.weight" }];
        // Tied to the embedding, the output matrix would repeat one token for ever.
        let data = embedding.data.chunks(2).rev().flatten().copied().collect();
        let mut output = Tensor { dtype: embedding.dtype.clone(), shape: embedding.shape.clone(), data };
        // Large logits make the head confident, so that its guesses are verified.
        scale(&mut output, 16.0);
        shard.tensors.insert("lm_head.weight".into(), output);
        for (name, tensor) in &mut shard.tensors {
            let is = |parts: &[&str]| parts.iter().any(|part| name.ends_with(&format!("{part}.weight")));
            if is(&["o_proj", "out_proj", "down_proj"]) {
                scale(tensor, 0.075);
            } else if is(&["model.norm", "mtp.norm", "shared_head.norm", "enorm", "norm_embedding"]) {
                // Qwen3.5 stores its norms less one.
                tensor.data = if is_qwen { [0; 2] } else { ONE }.repeat(32);
            } else if is(&["eh_proj", "mtp.fc"]) {
                tensor.data = (0..32 * 64).flat_map(|at| if at / 64 == at % 64 { ONE } else { [0; 2] }).collect();
            }
        }
    });
    let config = std::fs::read_to_string(files.path.join("config.json")).unwrap();
    files.write("config.json", config.replace("\"tie_word_embeddings\": true", "\"tie_word_embeddings\": false"));
    files
}

#[test]
fn a_conversation_is_the_same_when_a_head_is_both_right_and_wrong() {
    for case in ["qwen3_5", "glm_moe_dsa"] {
        let files = with_a_fair_head(case);
        let converse = |speculate, skip_own_head| {
            let mut loading = repeatable();
            loading.skip_own_head = skip_own_head;
            let mut session = files.load_with(loading);
            let (mut answers, mut accepted, mut rejected) = (Vec::new(), 0, 0);
            // Long replies would repeat themselves, and leave the drafts to prompt lookup.
            for seed in 0..12 {
                let mut options = at_most(10);
                (options.sampling.seed, options.sampling.temperature) = (Some(seed), Some(6.0));
                options.speculate = Some(speculate);
                let run = session.reply(&[user("One"), assistant("", "Yes"), user(&seed.to_string())], options);
                answers.push(run.answer());
                accepted += run.usage().accepted_tokens;
                rejected += run.usage().drafted_tokens - run.usage().accepted_tokens;
            }
            (answers, accepted, rejected)
        };
        let (plain, ..) = converse(false, true);
        let (_, accepted_from_lookup, rejected_from_lookup) = converse(true, true);
        let (answers, accepted, rejected) = converse(true, false);
        assert_eq!(answers, plain, "{case}");
        assert!(accepted > accepted_from_lookup && rejected > rejected_from_lookup, "{case}: {accepted} {rejected}");
    }
}

#[test]
fn a_layer_that_the_config_fails_to_count_is_not_taken_for_a_head() {
    let without_head = edited("deepseek_v3", drop_head);
    for files in [edited("deepseek_v3", |_| {}), without_head, edited("glm4_moe", |_| {})] {
        let run = files.set("config.json", "num_hidden_layers", json!(1)).check();
        assert!(run.codes().contains(&Code::TensorUnused) && !run.codes().contains(&Code::DraftUnused), "{run:?}");
    }

    let qwen = edited("qwen3_5", |shard| shard.tensors.retain(|name, _| !name.starts_with("mtp.")));
    let mut shard = Shard::read(qwen.path.join("model.safetensors"));
    let stray = Tensor { dtype: "BF16".into(), shape: json!([32]), data: vec![0; 64] };
    shard.tensors.insert("model.language_model.layers.2.input_layernorm.weight".into(), stray);
    shard.write();
    assert_eq!(qwen.check().codes(), [Code::TensorUnused, Code::VisionIgnored]);
}

#[test]
fn a_head_that_is_turned_off_costs_nothing_and_needs_no_word() {
    let files = edited("deepseek_v3", |_| {});
    let options = with(|it: &mut LoadOptions| it.skip_own_head = true);
    let run = Session::default().run(Request::Check { path: files.path.clone(), options });
    assert_eq!((run.codes(), run.report()), (vec![], edited("deepseek_v3", drop_head).check().report()));
}

#[test]
fn a_named_head_that_is_overwritten_is_dropped_and_replies_go_on() {
    let folder = tempfile::tempdir().unwrap();
    let (draft, cache) = (folder.path().join("mtp-model.gguf"), folder.path().join("cache"));
    std::fs::write(&draft, std::fs::read(head_file("qwen3_5/mtp-model.gguf")).unwrap()).unwrap();
    let (mut session, mut options) = (Session::default(), repeatable());
    options.draft = Some(draft.clone());
    open(&mut session, head_file("qwen3_5/model.gguf"), options).report();
    let before = session.reply(&[user("One")], seeded(12));

    std::fs::write(&draft, "").unwrap();
    let [first, second] = [(); 2].map(|()| session.reply(&[user("One")], seeded(12)));
    assert!(first.only(Code::DraftUnused).message.contains("mtp-model.gguf"), "{first:?}");
    assert_eq!((first.answer(), second.answer(), second.codes()), (before.answer(), before.answer(), vec![]));

    // What is saved from here on is the cache of a model without a head.
    let saved = session.run(Request::SaveCache { path: cache.clone(), limit_bytes: None });
    let Outcome::CacheSaved { tokens: tokens @ 1.., .. } = saved.outcome else { panic!("{saved:?}") };
    assert_eq!(session.run(Request::RestoreCache { path: cache }).outcome, Outcome::CacheRestored { tokens });
}

#[test]
fn heads_in_published_layouts_load_without_a_word() {
    // DeepSeek's head has FP8 in its layer, like the model, and bf16 around it.
    let fp8 = Files::case("fp8-deepseek_v3");
    let mut shard = Shard::read(fp8.path.join("model.safetensors"));
    let copy = |it: &Tensor| Tensor { dtype: it.dtype.clone(), shape: it.shape.clone(), data: it.data.clone() };
    let layer = shard.tensors.iter().filter_map(|(name, it)| Some((name.strip_prefix("model.layers.1.")?, copy(it))));
    let around = [
        ("enorm.weight", "model.norm.weight"),
        ("hnorm.weight", "model.norm.weight"),
        ("shared_head.norm.weight", "model.norm.weight"),
        ("shared_head.head.weight", "lm_head.weight"),
        ("embed_tokens.weight", "model.embed_tokens.weight"),
    ];
    let input = Tensor { dtype: "BF16".into(), shape: json!([144, 288]), data: vec![0; 2 * 144 * 288] };
    let parts = layer.chain(around.map(|(part, like)| (part, copy(&shard.tensors[like]))));
    let head: Vec<_> =
        parts.chain([("eh_proj.weight", input)]).map(|(part, it)| (format!("model.layers.2.{part}"), it)).collect();
    shard.tensors.extend(head);
    shard.write();

    let cases = ["deepseek_v3-mtp", "gguf-glm4moe", "gguf-qwen35", "gguf-qwen35-fused", "gguf-qwen35moe"];
    for files in cases.map(Files::case).into_iter().chain([fp8]) {
        let run = files.check();
        assert_eq!((run.codes(), run.report().drafter.as_deref()), (vec![], Some("MTP head")), "{run:?}");
    }
}

#[test]
fn a_head_that_is_counted_and_absent_is_normal() {
    let run = edited("deepseek_v3", drop_head).check();
    assert_eq!((run.codes(), &run.report().drafter), (vec![], &None));
}

#[test]
fn a_damaged_head_is_named_and_the_model_loads_as_without_it() {
    let without = edited("deepseek_v3", drop_head).check();
    let tensor = |dtype: &str| Tensor { dtype: dtype.into(), shape: json!([2]), data: vec![0; 8] };
    for (part, replacement) in [
        ("hnorm.weight", None),
        ("mlp.experts.3.up_proj.weight", None),
        ("eh_proj.weight", Some(tensor("F32"))),
        ("self_attn.o_proj.weight", Some(tensor("I32"))),
        ("mixer.weight", Some(tensor("F32"))),
    ] {
        let name = format!("model.layers.2.{part}");
        let run = edited("deepseek_v3", |shard| match replacement {
            Some(tensor) => _ = shard.tensors.insert(name.clone(), tensor),
            None => _ = shard.tensors.remove(&name),
        })
        .check();
        assert!(run.only(Code::DraftUnused).message.contains(&name), "{run:?}");
        assert_eq!(run.report(), without.report());
    }
}

#[test]
fn a_head_that_gives_no_numbers_is_dropped_and_the_reply_goes_on() {
    let poisoned = edited("deepseek_v3", |shard| {
        make_head_exact(shard);
        shard.tensors.get_mut("model.layers.2.eh_proj.weight").unwrap().data.fill(0xff);
    });
    let [plain, run] = [edited("deepseek_v3", make_head_exact), poisoned]
        .map(|files| files.load_with(repeatable()).reply(&[user("Hello")], seeded(12)));
    assert_eq!(run.answer(), plain.answer());
    assert!(run.only(Code::DraftUnused).message.contains("not finite"));
}

#[test]
fn a_dropped_head_keeps_no_cache() {
    let files =
        edited("deepseek_v3", |it| it.tensors.get_mut("model.layers.2.eh_proj.weight").unwrap().data.fill(0xff));
    let (mut session, path) = (files.load_with(repeatable()), files.folder.path().join("cache"));
    session.reply(&[user("Hello")], seeded(12)).only(Code::DraftUnused);
    let saved = session.run(Request::SaveCache { path: path.clone(), limit_bytes: None });
    let Outcome::CacheSaved { tokens: tokens @ 1.., .. } = saved.outcome else { panic!("{saved:?}") };
    for (skip_own_head, restored) in [(true, tokens), (false, 0)] {
        let mut options = repeatable();
        options.skip_own_head = skip_own_head;
        let run = files.load_with(options).run(Request::RestoreCache { path: path.clone() });
        assert_eq!(run.outcome, Outcome::CacheRestored { tokens: restored });
    }
}

#[test]
fn further_mtp_layers_are_left_out_with_a_note() {
    let second = Tensor { dtype: "F32".into(), shape: json!([2]), data: vec![0; 8] };
    let run = edited("deepseek_v3", |it| _ = it.tensors.insert("model.layers.3.enorm.weight".into(), second)).check();
    run.only(Code::MtpLayersIgnored);
    assert!(run.report().drafter.is_some());
}

#[test]
fn a_model_that_fits_only_without_its_head_goes_without() {
    let check = |files: &Files, free| {
        let options = with(|it: &mut LoadOptions| (it.context, it.memory_free) = (Some(512), free));
        Session::default().run(Request::Check { path: files.path.clone(), options })
    };
    let files = edited("deepseek_v3", |_| {});
    let whole = check(&files, None).report().memory;
    let lean = check(&edited("deepseek_v3", drop_head), None).report().memory;
    assert!(whole.weights_bytes > lean.weights_bytes && whole.cache_bytes > lean.cache_bytes);
    assert!(check(&files, Some(whole.total_bytes())).report().drafter.is_some());

    let run = check(&files, Some(whole.total_bytes() - 1));
    assert!(run.only(Code::DraftUnused).message.contains("memory"));
    assert_eq!((run.report().memory, &run.report().drafter), (lean, &None));
}

#[test]
fn a_head_of_another_model_is_refused_by_name() {
    for (model, draft, difference) in [
        ("qwen3_5/model.gguf", "gemma4/assistant", "a Gemma 4 model"),
        ("../cases/gguf-Q8_0/model.gguf", "gemma4/assistant.gguf", "hidden size is 32, and this model's is 64"),
        ("gemma4/model.gguf", "qwen3_5/mtp-model.gguf", "number of layers"),
    ] {
        let run = open(&mut Session::default(), head_file(model), with_draft(Some(draft)));
        let message = &run.refused(Code::DraftMismatch).message;
        assert!([model, draft, difference].iter().all(|it| message.contains(it)), "{message}");
    }
}

#[test]
fn an_assistant_is_no_model_by_itself() {
    let run = open(&mut Session::default(), head_file("gemma4/assistant.gguf"), with_draft(None));
    assert!(run.refused(Code::ArchitectureUnsupported).message.contains("assistant"));
}

#[test]
fn a_saved_cache_serves_only_the_same_head() {
    let (folder, model) = (tempfile::tempdir().unwrap(), head_file("qwen3_5/model.gguf"));
    let (mut session, path) = (Session::default(), folder.path().join("cache"));
    open(&mut session, model.clone(), with_draft(None)).report();
    session.ask("Hello");
    let saved = session.run(Request::SaveCache { path: path.clone(), limit_bytes: None });
    let Outcome::CacheSaved { tokens: tokens @ 1.., .. } = saved.outcome else { panic!("{saved:?}") };
    for (draft, restored) in
        [(None, tokens), (Some("qwen3_5/mtp-model.gguf"), 0), (Some("../cases/gguf-llama/model.gguf"), 0)]
    {
        open(&mut session, model.clone(), with_draft(draft)).report();
        let run = session.run(Request::RestoreCache { path: path.clone() });
        assert_eq!(run.outcome, Outcome::CacheRestored { tokens: restored }, "{draft:?}");
    }
}

#[test]
fn a_reply_reuses_nothing_that_was_scored_without_the_head() {
    let files = edited("deepseek_v3", |_| {});
    let (mut session, prompt) = (files.load(), files.prompt(&[user("Hello")], at_most(1)));
    session.run(Request::Score { input: ScoreInput::Tokens(prompt.prompt().1.to_vec()), chunk: None });
    assert_eq!(session.ask("Hello").usage().cached_tokens, 0);
    assert!(session.ask("Hello").usage().cached_tokens > 0);
}
