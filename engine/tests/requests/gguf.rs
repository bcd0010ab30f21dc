//! GGUF files as other writers make them, and damaged ones, edited from the reference cases.

use std::fs;

use sconce_engine::protocol::{Code, Event, FinishReason, Outcome, ReplyOptions, Request, ScoreInput};

use crate::assemble;
use crate::defaults::filters;
use crate::support::{Files, Run, at_most, payloads, user, with};

const STRING: u32 = 8;
const ARRAY: u32 = 9;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

pub fn typed(kind: u32, bytes: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes(), bytes].concat()
}

pub fn whole(value: u32) -> Vec<u8> {
    typed(4, &value.to_le_bytes())
}

pub fn float(value: f32) -> Vec<u8> {
    typed(6, &value.to_le_bytes())
}

pub fn text(value: &str) -> Vec<u8> {
    typed(STRING, &string(value))
}

/// A GGUF array of `values`, which are all of one type.
pub fn list(values: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    let values: Vec<_> = values.into_iter().collect();
    let start = typed(ARRAY, &[&values[0][..4], &(values.len() as u64).to_le_bytes()].concat());
    values.iter().fold(start, |all, value| [&all, &value[4..]].concat())
}

fn number(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn value_length(kind: usize, bytes: &[u8]) -> usize {
    match kind as u32 {
        STRING => 8 + number(&bytes[..8]),
        ARRAY => (0..number(&bytes[4..12])).fold(12, |at, _| at + value_length(number(&bytes[..4]), &bytes[at..])),
        _ => [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8][kind],
    }
}

/// Names, each with the bytes that follow it in the header.
type Entries = Vec<(String, Vec<u8>)>;

pub struct Gguf {
    files: Files,
    keys: Entries,
    tensors: Entries,
    data: Vec<u8>,
}

impl Gguf {
    pub fn case(name: &str) -> Self {
        Self::of(Files::case(name))
    }

    pub fn of(files: Files) -> Self {
        let (file, mut at) = (fs::read(&files.path).unwrap(), 24);
        let mut entries = |count: &[u8], length: fn(usize, &[u8]) -> usize| -> Entries {
            let entry = |_| {
                let (name, rest) = file[at + 8..].split_at(number(&file[at..][..8]));
                let bytes = &rest[..4 + length(number(&rest[..4]), &rest[4..])];
                at += 8 + name.len() + bytes.len();
                (String::from_utf8(name.to_vec()).unwrap(), bytes.to_vec())
            };
            (0..number(count)).map(entry).collect()
        };
        let (keys, tensors) = (entries(&file[16..24], value_length), entries(&file[8..16], |rank, _| 8 * rank + 12));
        Self { files, keys, tensors, data: file[at.next_multiple_of(32)..].to_vec() }
    }

    pub fn without(mut self, start: &str) -> Self {
        self.keys.retain(|(key, _)| !key.starts_with(start));
        self
    }

    pub fn with(mut self, key: &str, value: Vec<u8>) -> Self {
        self.keys.retain(|(known, _)| known != key);
        self.keys.push((key.into(), value));
        self
    }

    pub fn renaming(mut self, usual: &str, other: &str) -> Self {
        assert!(self.tensors.iter().any(|(name, _)| name.contains(usual)));
        self.tensors.iter_mut().for_each(|(name, _)| *name = name.replace(usual, other));
        self
    }

    /// Renames every key that starts with `usual`.
    pub fn renaming_keys(mut self, usual: &str, other: &str) -> Self {
        assert!(self.keys.iter().any(|(key, _)| key.starts_with(usual)), "{usual}");
        for (key, _) in self.keys.iter_mut().filter(|(key, _)| key.starts_with(usual)) {
            key.replace_range(..usual.len(), other);
        }
        self
    }

    /// Gives the file a SentencePiece vocabulary: these control tokens from id 0 on, and then a token for each byte.
    pub fn with_pieces(self, controls: &[&str]) -> Self {
        let others = ["▁".to_owned()].into_iter().chain((0..=255).map(|byte| format!("<0x{byte:02X}>")));
        let tokens: Vec<_> = controls.iter().map(|&it| it.to_owned()).chain(others).collect();
        self.without("tokenizer.")
            .with("tokenizer.ggml.model", text("llama"))
            .with("tokenizer.ggml.bos_token_id", whole(0))
            .with("tokenizer.ggml.token_type", list(controls.iter().map(|_| whole(3))))
            .with("tokenizer.ggml.tokens", list(tokens.iter().map(|token| text(token))))
    }

    /// Adds a tensor of f32 values. Its `shape` has the outermost axis first.
    pub fn with_tensor(mut self, name: &str, shape: &[usize], values: &[f32]) -> Self {
        self.data.resize(self.data.len().next_multiple_of(32), 0);
        let mut record = (shape.len() as u32).to_le_bytes().to_vec();
        record.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        record.extend(typed(0, &(self.data.len() as u64).to_le_bytes()));
        self.tensors.push((name.into(), record));
        self.data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        self
    }

    pub fn saved(self) -> Files {
        let mut file = typed(u32::from_le_bytes(*b"GGUF"), &3u32.to_le_bytes());
        file.extend([self.tensors.len(), self.keys.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
        file.extend(
            self.keys.iter().chain(&self.tensors).flat_map(|(name, bytes)| [string(name), bytes.clone()].concat()),
        );
        file.resize(file.len().next_multiple_of(32), 0);
        fs::write(&self.files.path, [file, self.data].concat()).unwrap();
        self.files
    }
}

/// The log-probabilities of a case's tokens.
pub fn scores(case: &str, file: Gguf) -> Vec<f64> {
    let tokens = serde_json::from_value(assemble::expected(case)["tokens"].take()).unwrap();
    match file.saved().load().run(Request::Score { input: ScoreInput::Tokens(tokens), chunk: None }).outcome {
        Outcome::Scored { logprobs, .. } => logprobs,
        outcome => panic!("{outcome:?}"),
    }
}

/// llama.cpp's converter lists the key heads of Granite 4.0 for each layer.
#[test]
fn a_size_that_is_listed_for_each_layer_loads_if_all_are_equal() {
    let listing = |key: &str, sizes: &dyn Fn(u32) -> Vec<u32>| {
        let (file, key) = (Gguf::case("gguf-granite"), format!("granite.{key}"));
        let size = number(&file.keys.iter().find(|(known, _)| *known == key).unwrap().1[4..]) as u32;
        file.with(&key, list(sizes(size).into_iter().map(whole)))
    };
    let layers = assemble::expected("gguf-granite")["layers"].as_u64().unwrap() as usize;
    let expected = scores("gguf-granite", Gguf::case("gguf-granite"));
    for key in ["attention.head_count_kv", "attention.head_count", "feed_forward_length"] {
        assert_eq!(scores("gguf-granite", listing(key, &|size| vec![size; layers])), expected, "{key}");
        let unequal = listing(key, &|size| [vec![size; layers - 1], vec![2 * size]].concat());
        for refused in [unequal, listing(key, &|size| vec![size; layers + 1])] {
            let run = refused.saved().check();
            assert!(payloads!(run, Event::Diagnostic).any(|it| it.is_error() && it.subject.ends_with(key)), "{run:?}");
        }
    }
}

#[test]
fn a_lora_adapter_is_not_taken_for_a_damaged_model() {
    let run = Gguf::case("gguf-llama").with("general.type", text("adapter")).saved().check();
    assert!(run.refused(Code::ArchitectureUnsupported).message.contains("LoRA adapter"));
}

pub const ADDS_START: &str = "tokenizer.ggml.add_bos_token";

pub fn flag(value: bool) -> Vec<u8> {
    typed(7, &[value.into()])
}

fn ids(file: Gguf, template: &str) -> Vec<u32> {
    let files = file.with("tokenizer.chat_template", text(template)).saved();
    files.prompt(&[user("a")], ReplyOptions::default()).prompt().1.to_vec()
}

#[test]
fn a_prompt_has_one_start_token_if_the_file_asks_for_it_or_the_template_writes_it() {
    let file = |adds_start| Gguf::case("gguf-llama").with(ADDS_START, flag(adds_start));
    assert_eq!(ids(file(true), "{{ bos_token }}!"), [256, 0]);
    assert_eq!(ids(file(true), "!"), [256, 0]);
    assert_eq!(ids(file(false), "{{ bos_token }}!"), [256, 0]);
    assert_eq!(ids(file(false), "!"), [0]);

    // SentencePiece's vocabularies add a BOS token unless they say otherwise, and Gemma 4's whatever they say.
    let pieces = || Gguf::case("gguf-llama").with_pieces(&["<s>", "<a>"]);
    assert_eq!(ids(pieces(), "<a>"), [0, 1]);
    assert_eq!(ids(pieces().without("tokenizer.ggml.bos"), "<s>"), [1, 0]);
    assert_eq!(ids(pieces().with(ADDS_START, flag(false)), "<a>"), [1]);
    assert_eq!(ids(pieces().with(ADDS_START, flag(false)).with("tokenizer.ggml.model", text("gemma4")), "<a>"), [0, 1]);
}

#[test]
fn phi_3s_markers_swallow_the_white_space_after_them() {
    let pieces = |case| Gguf::case(case).with_pieces(&["<s>", "<|user|>", "<|end|>"]);
    let (template, [space, line, letter]) = ("<|user|>\na<|end|>{{ '\n' }}", [3, 4 + 10, 4 + 97]);
    assert_eq!(ids(pieces("gguf-llama"), template), [0, 1, space, line, letter, 2, space, line]);
    for file in [pieces("gguf-llama").with("general.name", text("Phi-3.5-mini")), pieces("gguf-phi3")] {
        assert_eq!(ids(file, template), [0, 1, space, letter, 2]);
    }
}

#[test]
fn an_end_of_turn_stored_as_an_ordinary_token_is_still_a_marker() {
    let file = Gguf::case("gguf-llama").with_pieces(&["<s>", "<end_of_turn>"]);
    assert_eq!(ids(file.with("tokenizer.ggml.token_type", list([3, 1].map(whole))), "<end_of_turn>"), [0, 1]);
}

/// Without the date in a variable, Llama 3.1's template falls back on a day in 2024.
#[test]
fn a_ggufs_template_is_given_the_date_as_in_llama_cpp_and_a_folders_is_not() {
    let template = "{{ date_string | default('26 Jul 2024') }}{{ messages[0].content }}";
    let (gguf, folder) =
        (Gguf::case("gguf-llama").with("tokenizer.chat_template", text(template)).saved(), Files::case("llama"));
    folder.write("chat_template.jinja", template);
    // Noon in mid-June 2001 is in that month in every time zone.
    let options = with(|options: &mut ReplyOptions| options.started_at = Some(992_606_400));
    assert_eq!(&gguf.prompt(&[user("!")], options.clone()).prompt().0[2..], " Jun 2001!");
    assert_eq!(folder.prompt(&[user("!")], options).prompt().0, "26 Jul 2024!");
}

#[test]
fn text_is_composed_if_the_file_asks_for_it() {
    let file = |composes| Gguf::case("gguf-llama").with("tokenizer.ggml.normalizer.nfc", flag(composes));
    assert_eq!(ids(file(true), "e\u{301}"), ids(file(false), "é"));
    assert_ne!(ids(file(false), "e\u{301}"), ids(file(false), "é"));
}

#[test]
fn a_files_sampler_keys_are_applied_or_named() {
    let with = |keys: &[(&str, Vec<u8>)]| {
        let set =
            |file: Gguf, (key, value): &(&str, Vec<u8>)| file.with(&format!("general.sampling.{key}"), value.clone());
        keys.iter().fold(Gguf::case("gguf-llama"), set).saved().check()
    };
    let run = with(&[("temp", float(0.5)), ("xtc_probability", float(0.25)), ("mirostat", whole(0))]);
    assert_eq!((filters(run.report()), run.report().sampling.xtc_probability), ((0.5, 40, 0.95, 0.05), Some(0.25)));
    assert_eq!(run.codes(), []);
    assert_eq!(with(&[("mirostat", whole(2))]).only(Code::SettingIgnored).subject, "general.sampling.mirostat");

    let signed = |value: i32| typed(5, &value.to_le_bytes());
    for (window, expected) in [(None, (1.5, 64)), (Some(9), (1.5, 9)), (Some(-1), (1.5, 0)), (Some(0), (1.0, 0))] {
        let mut keys = vec![("penalty_repeat", float(1.5))];
        keys.extend(window.map(|it| ("penalty_last_n", signed(it))));
        let sampling = with(&keys).report().sampling.clone();
        assert_eq!(sampling.repeat_penalty.zip(sampling.penalty_window), Some(expected));
    }
}

#[test]
fn a_files_suppressed_tokens_are_never_written() {
    let letters = u32::from(b'a' - b'!')..=u32::from(b'c' - b'!');
    let others = list((0..264).filter(|id| !letters.contains(id)).map(|id| typed(5, &id.to_le_bytes())));
    let files = Gguf::case("gguf-llama").with("tokenizer.ggml.suppress_tokens", others).saved();
    let answer = files.load().reply(&[user("Hi")], with(|it: &mut ReplyOptions| it.max_tokens = Some(20))).answer();
    assert!(answer.len() == 20 && answer.chars().all(|letter| "abc".contains(letter)), "{answer}");
}

/// llama.cpp reads `yarn_attn_factor` for no architecture that sconce runs.
#[test]
fn yarn_attn_factor_changes_no_score_and_is_named() {
    let (case, key) = ("gguf-gpt-oss", "gpt-oss.rope.scaling.yarn_attn_factor");
    assert_eq!(scores(case, Gguf::case(case).with(key, float(0.878))), scores(case, Gguf::case(case)));
    assert!(
        Gguf::case(case).with(key, float(0.878)).saved().check().only(Code::DefaultUnused).message.contains("0.878")
    );
}

#[test]
fn every_key_for_an_end_token_ends_the_reply() {
    let reply = |file: Gguf| file.saved().load().reply(&[user("Hi")], at_most(1));
    let all = || list((0..264).map(whole));
    assert_eq!(reply(Gguf::case("gguf-llama")).ending().0, FinishReason::Length);
    for key in ["eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids"] {
        let run = reply(Gguf::case("gguf-llama").with(&format!("tokenizer.ggml.{key}"), all()));
        assert_eq!((run.ending().0, &*run.answer()), (FinishReason::Stop, ""), "{key}");
    }
}

#[track_caller]
fn assert_corrupt(run: Run, cause: &str) {
    let fault = run.refused(Code::FileCorrupt);
    assert!(fault.message.starts_with("model.gguf ") && fault.message.contains(cause), "{fault:?}");
}

#[test]
fn a_header_that_llama_cpp_refuses_is_refused() {
    let edited = |edit: &dyn Fn(&mut Gguf)| {
        let mut file = Gguf::case("gguf-llama");
        edit(&mut file);
        file.saved().check()
    };
    let moved = |by: isize| {
        edited(&|file| {
            let offset = file.tensors[1].1.last_chunk_mut::<8>().unwrap();
            *offset = (number(offset).strict_add_signed(by) as u64).to_le_bytes();
        })
    };
    assert_corrupt(edited(&|file| file.keys.push(file.keys[4].clone())), "twice");
    assert_corrupt(edited(&|file| file.tensors[1].0 = file.tensors[0].0.clone()), "twice");
    assert_corrupt(edited(&|file| file.keys.push(("general.alignment".into(), whole(24)))), "alignment");
    assert_corrupt(edited(&|file| file.keys.push(("new".into(), typed(13, &[])))), "value type 13");
    for by in [-32, 4, 32] {
        assert_corrupt(moved(by), "cannot start at byte");
    }
}

#[test]
fn a_count_past_its_limit_is_refused_before_what_it_counts_is_read() {
    let with = |value| Gguf::case("gguf-llama").with("split.count", value).saved().check();
    assert_corrupt(with(whole(10_001)), "the limit is 10000");
    assert_corrupt(with(typed(ARRAY, &typed(0, &(1u64 << 22).to_le_bytes()))), "limit of 4194304 metadata values");
    assert_corrupt(with((0..5).fold(whole(1), |inner, _| list([inner]))), "more than 4 deep");
    for (at, limit) in [(8, "the limit is 1048576"), (16, "the limit is 65536")] {
        let files = Files::case("gguf-llama");
        let mut file = fs::read(&files.path).unwrap();
        file[at + 2] = 0x11;
        fs::write(&files.path, file).unwrap();
        assert_corrupt(files.check(), limit);
    }
}

#[test]
fn a_number_that_is_not_finite_does_not_pass_for_one_that_is_not_set() {
    for value in [f32::NAN, f32::INFINITY] {
        let run = Gguf::case("gguf-llama").with("llama.rope.freq_base", float(value)).saved().check();
        assert_eq!(run.refused(Code::ConfigInvalid).subject, "llama.rope.freq_base");
    }
}

#[test]
fn a_score_of_minus_infinity_is_the_lowest() {
    let file = Gguf::case("gguf-llama")
        .with("tokenizer.ggml.model", text("llama"))
        .with(ADDS_START, flag(false))
        .with("tokenizer.ggml.add_space_prefix", flag(false))
        .with("tokenizer.ggml.tokens", list(["a", "b", "ab", "ba"].map(text)))
        .with("tokenizer.ggml.scores", list([-1.0, -1.0, f32::NEG_INFINITY, -5.0].map(float)))
        .with("tokenizer.chat_template", text("aba"));
    assert_eq!(file.saved().prompt(&[user("a")], ReplyOptions::default()).prompt().1, [0, 3]);
}
