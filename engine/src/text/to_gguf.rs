//! Restates what a folder says about chatting in the keys of a GGUF, and checks that the GGUF then chats alike.

use std::path::Path;

use sconce_protocol::{Code, Diagnostic, Message, Role, SamplerField, SamplerSetting, Sampling};
use serde_json::{Map, Value};

use super::generation::GGUF_KEYS;
use super::settings::{self, Settings, TOKEN_NAMES};
use super::template::{GGUF_TEMPLATE_KEY, GGUF_TOOL_TEMPLATE_KEY};
use super::tokenizer::{END_SPELLINGS, Tokenizer, hard_text};
use super::{ChatFormat, TemplateOptions};
use crate::checkpoint::{excerpt, read_json};

/// Text of the kinds that people send, which a GGUF must tokenize exactly as its folder does.
const USUAL_TEXT: &str = "The quick brown fox doesn't jump over 1,234 lazy dogs; it's 56789 km away (really!).\n\n\
    def main(args):\n\treturn {\"key\": [x_1 + 2.5 for x_1 in args]}\n\
    Grüße aus Köln, ça va? Привет, мир. 你好，世界。こんにちは 🙂";

/// What the chat's keys depend on, beside the folder.
pub struct GgufTarget<'a> {
    pub architecture: &'a str,
    /// The rows of the embedding.
    pub vocabulary: usize,
    pub context: usize,
    /// The sampler settings for those that the folder does not declare.
    pub advised: &'a Sampling,
}

impl ChatFormat {
    /// Returns the keys for this format, which was loaded from `folder`. What has no key is added to `notices`.
    pub fn to_gguf(
        &self,
        folder: &Path,
        target: &GgufTarget<'_>,
        notices: &mut Vec<Diagnostic>,
    ) -> Result<Map<String, Value>, Diagnostic> {
        let mut keys =
            self.tokenizer.to_gguf(target.vocabulary, target.architecture == "gemma4").map_err(|reason| {
                let message = format!("A GGUF cannot hold the model's tokenizer: {}.", excerpt(reason));
                Diagnostic::new(Code::TokenizerUnusable, "tokenizer", message, "Download a GGUF of the model instead.")
            })?;
        let settings =
            Settings::from_folder(folder, &settings::tokenizer_config(folder)?, &self.tokenizer, &mut Vec::new())?;
        let config = read_json(&folder.join("config.json"))?.unwrap_or_default();
        self.add_special_tokens(&mut keys, &settings, &config, target.vocabulary);
        if !self.generation.suppressed.is_empty() {
            keys.insert("suppress_tokens".into(), self.generation.suppressed.clone().into());
        }
        let mut keys: Map<_, _> = keys.into_iter().map(|(key, it)| (format!("tokenizer.ggml.{key}"), it)).collect();
        keys.extend(settings.template.map(|template| (GGUF_TEMPLATE_KEY.into(), template.text.into())));
        if let Some(template) = settings.tool_template {
            keys.insert(GGUF_TOOL_TEMPLATE_KEY.into(), template.text.into());
            keys.insert("tokenizer.chat_templates".into(), vec!["tool_use"].into());
        }

        let sampling = self.generation.sampling.or(target.advised);
        let lost = [
            ("presence_penalty", sampling.presence_penalty.is_some_and(|it| it != 0.0)),
            ("frequency_penalty", sampling.frequency_penalty.is_some_and(|it| it != 0.0)),
            ("stop_strings", !self.generation.stop.is_empty()),
        ];
        for (key, _) in lost.into_iter().filter(|(_, is_set)| *is_set) {
            let message = format!("A GGUF has no key for the model's {key}, so the quantized model lacks it.");
            notices.push(Diagnostic::new(
                Code::SettingIgnored,
                key,
                message,
                "Set it yourself when you use the model.",
            ));
        }
        add_sampling(&mut keys, sampling, target.context);
        Ok(keys)
    }

    fn add_special_tokens(&self, keys: &mut Map<String, Value>, settings: &Settings, config: &Value, rows: usize) {
        let tokenizer = &self.tokenizer;
        let is_embedded = |id: &u32| (*id as usize) < rows;
        let start = tokenizer.start_tokens().first().copied();
        let mut ends: Vec<u32> = self.end_tokens.iter().copied().filter(is_embedded).collect();
        for (variable, name) in TOKEN_NAMES {
            let named =
                settings.named_tokens.iter().find(|(it, _)| it == variable).and_then(|(_, it)| tokenizer.id(it));
            let in_config = [config, &config["text_config"]].map(|it| it[format!("{variable}_id")].as_u64());
            let in_config = in_config.into_iter().flatten().find_map(|id| u32::try_from(id).ok());
            let id = match name {
                "bos" => start.or(named).or(in_config),
                "eos" => named.or(in_config).or(ends.first().copied()),
                _ => named.or(in_config),
            };
            if let Some(id) = id.filter(is_embedded) {
                keys.insert(format!("{name}_token_id"), id.into());
                ends.retain(|&end| name != "eos" || end != id);
            }
        }
        keys.insert("add_bos_token".into(), start.is_some().into());

        // Readers of a GGUF know the usual end tokens by their spelling.
        ends.retain(|&id| !END_SPELLINGS.contains(&tokenizer.spelling(id)));
        keys.extend(["eot_token_id", "eom_token_id"].into_iter().zip(&ends).map(|(key, &id)| (key.into(), id.into())));
        if ends.len() > 2 {
            keys.insert("eos_token_ids".into(), ends.into());
        }
    }

    /// Fails with the difference if `gguf` tokenizes usual text otherwise, and returns warnings of smaller differences.
    pub fn compare_with_gguf(&self, gguf: &Self) -> Result<Vec<Diagnostic>, String> {
        let plain = |text: &str| {
            let [ours, theirs] = [self, gguf].map(|chat| chat.tokenizer.encode_plain(text).map(|it| it.tokens));
            Ok::<_, String>(difference(&self.tokenizer, &ours?, &theirs?))
        };
        if let Some(difference) = plain(USUAL_TEXT)? {
            return Err(format!("Its tokenizer would change: {difference}."));
        }
        let conversation = [(Role::User, "Hello!"), (Role::Assistant, "Hi there."), (Role::User, "How are you?")];
        let prompt = |chat: &Self| {
            let messages = conversation.map(|(role, text)| Message::new(role, text)).to_vec();
            let options = TemplateOptions { time: Some(0), ..TemplateOptions::default() };
            chat.render(messages, None, &[], options, Default::default())
                .and_then(|it| chat.encode(it))
                .map(|prompt| prompt.tokens)
        };
        let in_prompts = match (prompt(self), prompt(gguf)) {
            (Ok(ours), Ok(theirs)) => difference(&self.tokenizer, &ours, &theirs),
            (Ok(_), Err(fault)) => return Err(fault.message),
            (Err(_), _) => None,
        };
        let warning = |(what, difference): (&str, Option<String>)| {
            let message = format!("A GGUF cannot tokenize {what} exactly as the folder does: {}.", difference?);
            let hint = "Answers may differ a little. The folder stays the most exact form of the model.";
            Some(Diagnostic::new(Code::TokenizerGuessed, "tokenizer", message, hint))
        };
        let differences =
            [("this model's prompts", in_prompts), ("unusual text", plain(&format!("a{}", hard_text()))?)];
        Ok(differences.into_iter().filter_map(warning).collect())
    }
}

fn add_sampling(keys: &mut Map<String, Value>, mut sampling: Sampling, context: usize) {
    // A GGUF without a window gets a short one, while a folder's penalty covers the whole context.
    if sampling.repeat_penalty.is_some_and(|it| it != 1.0) && sampling.penalty_window.unwrap_or(0) == 0 {
        sampling.penalty_window = Some(context as u64);
    }
    for (key, flag) in GGUF_KEYS {
        let value = match SamplerSetting::named(flag).expect("the table names settings that exist").field {
            SamplerField::Real(field, ..) => field(&mut sampling).map(Value::from),
            SamplerField::Whole(field) => field(&mut sampling).map(Value::from),
        };
        keys.extend(value.map(|value| (key.to_owned(), value)));
    }
}

/// Shows the first place at which two lists of tokens differ.
fn difference(tokenizer: &Tokenizer, ours: &[u32], theirs: &[u32]) -> Option<String> {
    let first = (0..ours.len().max(theirs.len())).find(|&at| ours.get(at) != theirs.get(at))?;
    let [ours, theirs] = [ours, theirs].map(|tokens| {
        let spellings: Vec<_> = tokens[first..].iter().take(3).map(|&id| tokenizer.spelling(id)).collect();
        excerpt(format_args!("{spellings:?}"))
    });
    Some(format!("{ours} becomes {theirs}"))
}
