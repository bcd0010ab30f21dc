//! Conversations with pictures. The reference cases hold the numbers; these tests hold the prompt and what is reused.

mod refusals;

use std::fs;

use sconce_engine::picture::MAX_PICTURES;
use sconce_engine::protocol::{
    Code, Event, LoadOptions, Message, Outcome, Picture, PictureDetail, PictureSize, PlacedPicture, ReplyOptions,
    Request, Role, Stage, UnsentMessage, Vision,
};
use serde_json::json;

use crate::assemble::{Shard, vision_case};
use crate::picture_files::{file, patterned, png_header};
use crate::support::{Files, Run, Session, assistant, at_most, payloads, user, with};

/// Tiles, recurrent state with M-RoPE, and sliding windows with two-way attention.
const CASES: [&str; 3] = ["idefics3", "qwen3_5", "gemma4-two-way"];
const FAMILIES: [&str; 7] = ["idefics3", "qwen3_5", "gemma4-two-way", "gemma3", "kimi_vl", "minicpmv4_6", "youtu_vl"];

pub fn seeing(case: &str) -> Files {
    let folder = tempfile::tempdir().unwrap();
    Files { path: crate::assemble::assemble(&vision_case(case), &folder.path().join(case)), folder }
}

/// A user's message with these files before its text.
pub fn showing(files: &[&[u8]], text: &str) -> Message {
    let mut message = user(text);
    message.pictures = files.iter().map(|&file| PlacedPicture { offset: 0, picture: Picture::new(file) }).collect();
    message
}

/// A message with one of many pictures of the same size.
fn about(picture: u32, text: &str) -> Message {
    showing(&[&patterned(60, 30, picture)], text)
}

fn options(detail: PictureDetail) -> ReplyOptions {
    let mut options = at_most(6);
    (options.token_probabilities, options.picture_detail) = (true, detail);
    options
}

fn reply(session: &mut Session, messages: &[Message]) -> Run {
    session.reply(messages, options(PictureDetail::Normal))
}

/// Each token of a reply with its probability, which on the CPU has the same bits however the prompt was read.
fn choices(run: &Run) -> Vec<(String, f32)> {
    let choices: Vec<_> =
        payloads!(run, Event::Token).map(|it| (it.chosen.text.clone(), it.chosen.probability)).collect();
    assert!(!choices.is_empty(), "{run:?}");
    choices
}

/// How many of its blocks the tower ran.
fn tower_work(run: &Run) -> u64 {
    payloads!(run, Event::Progress)
        .filter(|it| it.stage == Stage::ReadingPictures)
        .map(|it| it.total)
        .max()
        .unwrap_or(0)
}

fn measure(session: &mut Session, file: &[u8], detail: PictureDetail) -> PictureSize {
    let run = session.run(Request::MeasurePictures { pictures: vec![Picture::new(file)], detail });
    let Outcome::MeasuredPictures { sizes } = &run.outcome else { panic!("{run:?}") };
    assert_eq!(run.events, []);
    sizes[0]
}

#[test]
fn a_picture_is_read_once_and_another_picture_never_reuses_it() {
    let first = [about(0, "What is it?")];
    let later = [first[0].clone(), assistant("", "Dots."), user("How many?")];
    let after_other_text = [user("Hello."), assistant("", "Hi."), about(0, "And this?")];
    let twice = [showing(&[&patterned(60, 30, 2), &patterned(60, 30, 2)], "Alike?")];
    for case in CASES {
        let files = seeing(case);
        let mut session = files.load();
        let run = reply(&mut session, &first);
        let (once, first_choices) = (tower_work(&run), choices(&run));
        assert!(once > 0, "{case}");
        for (messages, work) in [
            (&first[..], 0),
            (&later, 0),
            (&[about(0, "Who made it?")], 0),
            (&after_other_text, 0),
            (&[about(1, "What is it?")], once),
            (&twice, once),
        ] {
            let run = reply(&mut session, messages);
            assert_eq!(tower_work(&run), work, "{case}: {messages:?}");
            assert_eq!(choices(&run), choices(&reply(&mut files.load(), messages)), "{case}: {messages:?}");
            assert_eq!(choices(&run) == first_choices, messages == first, "{case}: {messages:?}");
            if messages == later {
                assert!(run.usage().prompt_tokens - run.usage().cached_tokens < 60, "{case}: {:?}", run.usage());
            }
        }
        let low = session.reply(&first, options(PictureDetail::Low));
        assert!(tower_work(&low) > 0, "{case}");
        assert_eq!(choices(&low), choices(&files.load().reply(&first, options(PictureDetail::Low))), "{case}");
    }
}

#[test]
fn a_saved_cache_serves_only_the_same_picture_from_the_same_projector() {
    let files = seeing("gguf-idefics3");
    let (path, message) = (files.folder.path().join("cache"), [about(0, "What is it?")]);
    let mut session = files.load();
    let expected = reply(&mut session, &message);
    session.run(Request::SaveCache { path: path.clone(), limit_bytes: None });
    let resumed = |options, messages: &[Message]| {
        let mut session = files.load_with(options);
        let restored = session.run(Request::RestoreCache { path: path.clone() });
        assert!(matches!(restored.outcome, Outcome::CacheRestored { tokens: 1.. }), "{restored:?}");
        reply(&mut session, messages)
    };
    let same = resumed(LoadOptions::default(), &message);
    assert_eq!((tower_work(&same), choices(&same)), (0, choices(&expected)));

    let other = [about(1, "What is it?")];
    assert_eq!(choices(&resumed(LoadOptions::default(), &other)), choices(&reply(&mut files.load(), &other)));

    let projector = files.folder.path().join("another.gguf");
    fs::copy(files.path.with_file_name("mmproj-model.gguf"), &projector).unwrap();
    let run = resumed(with(|options: &mut LoadOptions| options.projector = Some(projector)), &message);
    assert_eq!(tower_work(&run), tower_work(&expected));
    assert!((1..12).contains(&run.usage().cached_tokens), "only the text before the picture is kept: {run:?}");
}

#[test]
fn reading_ahead_runs_the_tower_and_changes_no_reply() {
    for case in CASES {
        let files = seeing(case);
        for typed in ["", "What does this picture show, and who may have made it?"] {
            let mut session = files.load();
            let mut ahead = |message: &Message| {
                let run = session.run(Request::ReadAhead(with(|it: &mut UnsentMessage| {
                    (it.messages, it.typed_bytes) = (vec![message.clone()], typed.len());
                    it.options = options(PictureDetail::Normal);
                })));
                assert_eq!(run.codes(), []);
                tower_work(&run)
            };
            // The first picture is taken back, and replaced by one of the same size.
            let message = about(1, typed);
            assert!(ahead(&about(0, typed)) > 0 && ahead(&message) > 0 && ahead(&message) == 0, "{case}");
            let run = reply(&mut session, std::slice::from_ref(&message));
            assert_eq!(
                (tower_work(&run), choices(&run)),
                (0, choices(&reply(&mut files.load(), &[message]))),
                "{case}"
            );
            assert!(run.usage().prompt_tokens - run.usage().cached_tokens < 40, "{case}: {:?}", run.usage());
        }
    }
}

#[test]
fn the_tower_reports_its_progress_and_keeps_what_it_finished_before_a_cancellation() {
    let (files, messages) = (seeing("idefics3"), vec![about(0, "What is it?")]);
    let whole = reply(&mut files.load(), &messages);
    let progress = payloads!(whole, Event::Progress).filter(|it| it.stage == Stage::ReadingPictures);
    let done: Vec<_> = progress.map(|it| it.done).collect();
    assert!(done.is_sorted() && done.last() == Some(&tower_work(&whole)), "{done:?}");

    let mut session = files.load();
    let request = Request::Reply { messages: messages.clone(), options: at_most(6) };
    let cancelled = session.steer(request, |event, control| {
        if matches!(event, Event::Progress(it) if it.stage == Stage::ReadingPictures && 2 * it.done > it.total) {
            control.cancel();
        }
    });
    assert_eq!(cancelled.outcome, Outcome::Cancelled);
    let rest = reply(&mut session, &messages);
    assert!((1..tower_work(&whole)).contains(&tower_work(&rest)));
    assert_eq!(choices(&rest), choices(&whole));
}

#[test]
fn typed_markers_stay_text() {
    let typed = "<image><|image|><|image_pad|><start_of_image><image_soft_token><|media_pad|><slice><row_1_col_1>";
    for case in FAMILIES {
        let files = seeing(case);
        // Not every publisher marks these tokens as special.
        let tokenizer = fs::read_to_string(files.path.join("tokenizer.json")).unwrap();
        let plain = tokenizer.replace("\"special\": true", "\"special\": false").replace(":true}", ":false}");
        for tokenizer in [tokenizer.as_str(), &plain] {
            files.write("tokenizer.json", tokenizer);
            let added = |text: &str| {
                let mut message = about(0, &format!("{text}{text}"));
                message.pictures[0].offset = text.len();
                let run = files.prompt(&[message], at_most(1));
                run.prompt().1.iter().copied().filter(|&id| id > 255).collect::<Vec<_>>()
            };
            assert_eq!(added(typed), added("Hi"), "{case}");
        }
    }
}

#[test]
fn a_measured_picture_takes_that_many_tokens_of_the_prompt() {
    for case in FAMILIES {
        let (files, picture) = (seeing(case), png_header(900, 700));
        let mut session = files.load();
        let sizes = [PictureDetail::Low, PictureDetail::Normal, PictureDetail::High].map(|detail| {
            let mut message = showing(&[&picture], "a");
            // Text after the picture could merge with the line breaks around it.
            message.pictures[0].offset = 1;
            let length = |message: Message| files.prompt(&[message], options(detail)).prompt().1.len();
            let size = measure(&mut session, &picture, detail);
            assert_eq!(size.tokens, length(message) - length(user("a")), "{case} at {detail}");
            size.tokens
        });
        assert!(sizes.is_sorted() && (sizes[0] < sizes[1] || case == "gemma3"), "{case}: {sizes:?}");
    }
}

#[test]
fn each_detail_gives_the_sizes_of_the_settings_that_the_manual_names() {
    use PictureDetail::{High, Low, Normal};
    let size = |files: &Files, detail| measure(&mut files.load(), &png_header(900, 700), detail);
    for (case, detail, key, value) in [
        ("idefics3", Low, "do_image_splitting", json!(false)),
        ("idefics3", High, "size", json!({"longest_edge": 96 * 3 / 2})),
        ("qwen3_5", Low, "max_pixels", json!(7 * 8 * 8)),
        ("kimi_vl", Low, "in_token_limit", json!(100 / 4)),
        ("minicpmv4_6", Low, "slice_mode", json!(false)),
        ("minicpmv4_6", High, "max_slice_nums", json!(36)),
    ] {
        let files = seeing(case);
        let (found, normal) = (size(&files, detail), size(&files, Normal));
        files.set("preprocessor_config.json", key, value);
        assert!(found == size(&files, Normal) && found != normal, "{case} at {detail}");
    }
    let gemma = seeing("gemma4-causal");
    let found = [Low, High].map(|detail| size(&gemma, detail));
    let with_budget = |tokens| {
        size(gemma.set("processor_config.json", "image_processor", json!({"max_soft_tokens": tokens})), Normal)
    };
    assert_eq!(found, [18, 280].map(with_budget));

    // With the published limit, a picture of 112×88 cells stays whole only at high detail.
    let qwen = seeing("qwen3_5");
    qwen.set("preprocessor_config.json", "max_pixels", json!(16_384 * 8 * 8));
    let cells = [Low, Normal, High].map(|detail| size(&qwen, detail)).map(|it| (it.width / 8, it.height / 8));
    assert_eq!(cells, [(25, 19), (51, 39), (112, 88)]);
}

#[test]
fn the_penalty_window_counts_no_placeholder() {
    let mut session = seeing("gemma4-causal").load();
    let mut message = about(0, &(' '..='~').collect::<String>());
    message.pictures[0].offset = message.content.len();
    // The measured tokens include the two around the placeholders.
    let placeholders = measure(&mut session, &patterned(60, 30, 0), PictureDetail::Normal).tokens - 2;
    let text = reply(&mut session, std::slice::from_ref(&message)).usage().prompt_tokens - placeholders;
    let mut with_window = |tokens: usize| {
        let mut options = options(PictureDetail::Normal);
        (options.max_tokens, options.loop_guard) = (Some(20), Some(false));
        (options.sampling.repeat_penalty, options.sampling.penalty_window) = (Some(2.0), Some(tokens as u64));
        choices(&session.reply(std::slice::from_ref(&message), options))
    };
    assert_eq!(with_window(text + 20), with_window(0));
    assert_ne!(with_window(text + 20 - placeholders), with_window(0));
}

#[test]
fn the_thinnest_and_the_smallest_pictures_get_a_reply() {
    for case in FAMILIES {
        let files = seeing(case);
        let mut session = files.load();
        // Gemma 4 stretches a line to its whole budget, and the tiny case's table has positions for only 21 cells.
        let length = if case.starts_with("gemma4") { 6 } else { 400 };
        for (width, height) in [(1, 1), (length, 1), (1, length)] {
            choices(&reply(&mut session, &[showing(&[&patterned(width, height, 0)], "")]));
        }
        for (width, height) in [(65_535, 1), (1, 65_535), (10_000, 10_000)] {
            let size = measure(&mut session, &png_header(width, height), PictureDetail::High);
            assert!(size.width > 0 && size.height > 0 && size.tokens < 20_000, "{case}: {size:?}");
        }
    }
}

#[test]
fn a_template_gets_the_form_of_content_that_it_can_read() {
    let files = seeing("qwen3_5");
    let prompt = |template: &str, message: Message| {
        files.write("chat_template.jinja", format!("{{% for m in messages %}}[{template}]{{% endfor %}}"));
        files.prompt(&[message], at_most(1))
    };
    let only_parts =
        "{% for part in m.content %}{{ '<|image_pad|>' if part.type == 'image' else part.text }}{% endfor %}";
    assert_eq!(prompt(only_parts, user("Hi")).prompt().0, "[Hi]");
    let small = || showing(&[&patterned(32, 32, 0)], "Hi");
    let pads = "<|image_pad|>".repeat(16);
    assert_eq!(prompt(only_parts, small()).prompt().0, format!("[{pads}Hi]"));
    for only_text in ["{{ m.content }}", "{{ '' + m.content }}"] {
        assert_eq!(prompt(only_text, small()).prompt().0, format!("[<|vision_start|>{pads}<|vision_end|>Hi]"));
    }
    let refusal = prompt("{{ m.content[-2:] }}", small());
    assert!(refusal.refused(Code::TemplateFailed).message.contains("0 pictures"));
}

#[test]
fn pictures_count_when_old_exchanges_are_dropped() {
    let files = seeing("gemma4-two-way");
    let messages = [about(0, ""), assistant("", "A."), about(1, "Next"), assistant("", "B."), about(2, "Last")];
    let mut session = files.load_with_context(220);
    let run = reply(&mut session, &messages);
    let trimmed = payloads!(run, Event::Diagnostic).find(|it| it.code == Code::ContextTrimmed).unwrap();
    assert!(trimmed.message.contains("turn 1 (a picture)"), "{trimmed}");
    assert_eq!(run.usage().first_seen, Some(2));
    assert_eq!(choices(&run), choices(&reply(&mut files.load(), &messages[2..])));

    let mut session = files.load_with_context(64);
    let tokens = measure(&mut session, &patterned(60, 30, 0), PictureDetail::Normal).tokens;
    let run = reply(&mut session, &[about(0, "Hi")]);
    let refusal = run.refused(Code::ContextExceeded);
    assert!(refusal.message.contains(&format!("{tokens} of them for pictures")) && refusal.hint.contains("detail"));
    assert_eq!(tower_work(&run), 0);
    choices(&session.reply(&[about(0, "Hi")], options(PictureDetail::Low)));
}

#[test]
fn drafts_change_no_reply_and_no_placeholder_is_sampled() {
    for case in CASES {
        let (files, messages) = (seeing(case), [about(0, "one two one two one two")]);
        let mut plain = options(PictureDetail::Normal);
        (plain.max_tokens, plain.loop_guard, plain.speculate) = (Some(40), Some(false), Some(false));
        let mut drafting = plain.clone();
        drafting.speculate = Some(true);
        let mut session = files.load_with(with(|options: &mut LoadOptions| options.draft = Some(files.path.clone())));
        assert_eq!(choices(&session.reply(&messages, drafting)), choices(&files.load().reply(&messages, plain)));
    }

    // At this temperature each of the few hundred tokens is about as likely as any other.
    let (mut session, mut wild) = (seeing("qwen3_5").load(), options(PictureDetail::Normal));
    (wild.max_tokens, wild.sampling.temperature, wild.sampling.top_k) = (Some(500), Some(100.0), Some(0));
    (wild.sampling.top_p, wild.sampling.min_p) = (Some(1.0), Some(0.0));
    let mut sampled = |message: Message| {
        let replies = (0..12).flat_map(|seed| {
            wild.sampling.seed = Some(seed);
            choices(&session.reply(std::slice::from_ref(&message), wild.clone()))
        });
        replies.filter(|(text, _)| text == "<|image_pad|>").count()
    };
    assert!(sampled(user("Hi")) > 0 && sampled(about(0, "Hi")) == 0);
}

#[test]
fn an_mtp_head_drafts_after_pictures_and_changes_no_reply() {
    // The head is a copy of the model's last layer, with its other tensors borrowed from those of the same shapes.
    let files = seeing("qwen3_5");
    let mut shard = Shard::read(files.path.join("model.safetensors"));
    let layer = "model.language_model.layers.1.";
    let parts = shard.tensors.keys().filter_map(|name| name.strip_prefix(layer).map(str::to_owned));
    let mut copies: Vec<_> = parts.map(|part| (format!("layers.0.{part}"), part)).collect();
    copies.push(("fc.weight".into(), "self_attn.o_proj.weight".into()));
    for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"] {
        copies.push((format!("{norm}.weight"), "input_layernorm.weight".into()));
    }
    for (name, part) in copies {
        shard.tensors.insert(format!("mtp.{name}"), shard.tensors[&format!("{layer}{part}")].clone());
    }
    shard.write();
    let mut config: serde_json::Value =
        serde_json::from_slice(&fs::read(files.path.join("config.json")).unwrap()).unwrap();
    config["text_config"]["mtp_num_hidden_layers"] = 1.into();
    files.write("config.json", config.to_string());
    assert_eq!(files.check().report().drafter.as_deref(), Some("MTP head"));

    let first = [about(0, "What?")];
    let second = [about(0, "What?"), assistant("", "A."), about(1, "And?")];
    let mut session = files.load();
    for messages in [&first[..], &second, &[about(1, "What?")]] {
        let mut options = options(PictureDetail::Normal);
        (options.max_tokens, options.loop_guard) = (Some(40), Some(false));
        let drafted = session.reply(messages, options.clone());
        options.speculate = Some(false);
        assert_eq!(choices(&drafted), choices(&seeing("qwen3_5").load().reply(messages, options)));
        assert!(drafted.usage().drafted_tokens > 0 || messages != first, "{drafted:?}");
    }
}
