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
