//! The chat formats of models that have no template.

use sconce_engine::protocol::{Code, Diagnostic, Event, ReasoningEffort, ReplyOptions};
use serde_json::{Value, json};

use crate::support::{Files, assistant, payloads, system, user, with};

/// A folder with this config and no template, whose added `tokens` start with its BOS token.
fn bare(config: &Value, tokens: &[Value]) -> Files {
    let files = Files::case("llama");
    let added = |(id, content)| json!({ "id": id, "content": content, "special": true });
    files.set("tokenizer.json", "added_tokens", (256..).zip(tokens).map(added).collect());
    files.write("tokenizer_config.json", json!({ "bos_token": tokens[0] }).to_string());
    files.write("config.json", config.to_string());
    files
}

/// `formats.json` has a model's markers, and what its published template renders under Jinja. Phi-4's, Olmo 3's and that
/// of Mistral's version 7 with SentencePiece follow llama.cpp's and Ollama's own code instead.
#[test]
fn a_model_without_a_template_is_given_the_prompts_of_its_published_one() {
    let whole = [system("Be brief."), user("Hi"), assistant("", "Yes"), user("Why?")];
    for model in serde_json::from_str::<Vec<Value>>(include_str!("formats.json")).unwrap() {
        let files = bare(&model["config"], model["tokens"].as_array().unwrap());
        for (kind, expected) in model["prompts"].as_object().unwrap() {
            let options = with(|options: &mut ReplyOptions| {
                // This is noon on 15 June 2001, in the time zone of the test.
                let noon =
                    jiff::civil::date(2001, 6, 15).at(12, 0, 0, 0).to_zoned_datetime(jiff::tz::TimeZone::system());
                options.started_at = Some(noon.unwrap().timestamp().as_second());
                options.think =
                    if kind == "off" { Some(false) } else { kind.split(", ").find(|it| *it == "on").map(|_| true) };
                options.reasoning_effort = (kind == "high").then_some(ReasoningEffort::High);
            });
            let run = files.prompt(if kind.starts_with("whole") { &whole } else { &whole[1..2] }, options);
            let is_missing = |it: &&Diagnostic| it.code == Code::TemplateMissing;
            let warning = payloads!(run, Event::Diagnostic).find(is_missing).unwrap();
            assert!(warning.message.contains(model["format"].as_str().unwrap()), "{model}: {warning:?}");
            assert_eq!(run.prompt().0, expected, "{}, {kind}", model["format"]);
        }
    }
}

#[test]
fn every_system_prompt_reaches_a_format_that_has_no_turn_for_it() {
    let files = bare(&json!({}), &["<bos>", "<start_of_turn>"].map(Value::from));
    let run = files.prompt(&[system("a"), system("b"), user("c")], ReplyOptions::default());
    assert_eq!(run.prompt().0, "<bos><start_of_turn>user\na\n\nb\n\nc<end_of_turn>\n<start_of_turn>model\n");
}

/// Mistral Small 3.2 is published with this file, and with neither a `tokenizer.json` nor a template.
#[test]
fn a_folder_with_only_tekken_json_chats_in_mistrals_format() {
    let files = Files::case("llama");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::remove_file(files.path.join(name)).unwrap();
    }
    // In order: a, b, a space, ab, and " ab", which is past the model's tokens.
    let token = |(rank, bytes)| json!({ "rank": rank, "token_bytes": bytes });
    let vocab: Value = (0..).zip(["YQ==", "Yg==", "IA==", "YWI=", "IGFi"]).map(token).collect();
    let config =
        json!({"pattern": r" ?\p{L}+", "default_vocab_size": 104, "default_num_special_tokens": 100, "version": "v7"});
    files.write("tekken.json", json!({ "config": config, "vocab": vocab }).to_string());
    let ids = || files.prompt(&[system("a"), user("ab ab")], ReplyOptions::default()).prompt().1.to_vec();
    assert_eq!(ids(), [1, 17, 100, 18, 3, 103, 102, 103, 4]);

    let control = |(rank, spelling)| json!({ "rank": rank, "token_str": spelling });
    let listed = ["<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"];
    files.set("tekken.json", "special_tokens", (50..).zip(listed).map(control).collect());
    assert_eq!(ids(), [50, 54, 100, 55, 52, 103, 102, 103, 53]);

    files.set("tekken.json", "special_tokens", (99..).zip(listed).map(control).collect());
    files.prompt(&[user("a")], ReplyOptions::default()).refused(Code::TokenizerUnusable);
}

#[test]
fn a_chatml_fine_tune_of_gemma_gets_chatml() {
    for own in ["<start_of_turn>", "<|turn>"] {
        let files = bare(&json!({}), &["<bos>", own, "<|im_start|>", "<|im_end|>"].map(Value::from));
        let run = files.prompt(&[user("a")], ReplyOptions::default());
        assert_eq!(run.prompt().0, "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n");
    }
}
