//! What a model's files say about chatting: its template, special tokens, end tokens and generation settings.

use std::collections::BTreeSet;
use std::path::Path;

use sconce_protocol::Diagnostic;
use serde_json::{Map, Value};

use super::fallback::ModelTraits;
use super::generation::GenerationConfig;
use super::template::{GGUF_TEMPLATE_KEY, GGUF_TOOL_TEMPLATE_KEY, TemplateSource};
use super::tokenizer::{END_SPELLINGS, Tokenizer, token_spelling};
use crate::checkpoint::{corrupt, read_json, read_text};

/// The template variables for special tokens, each with the name that GGUF gives it.
pub const TOKEN_NAMES: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
    ("sep_token", "seperator"),
    ("mask_token", "mask"),
];

/// The name of the template that a conversation without tools gets.
const DEFAULT: &str = "default";

pub struct Settings {
    pub template: Option<TemplateSource>,
    /// The template named `tool_use`, which replaces the other in a conversation with tools.
    pub tool_template: Option<TemplateSource>,
    /// Template variables such as `bos_token`, with their spellings.
    pub named_tokens: Vec<(String, String)>,
    pub end_tokens: BTreeSet<u32>,
    pub traits: ModelTraits,
    pub generation: GenerationConfig,
}

fn object(folder: &Path, name: &str) -> Result<Value, Diagnostic> {
    let path = folder.join(name);
    match read_json(&path)? {
        Some(value) if value.is_object() => Ok(value),
        None => Ok(Map::new().into()),
        Some(_) => Err(corrupt(&path, "is not a JSON object")),
    }
}

/// Reads `tokenizer_config.json`, and adds what older folders keep in `special_tokens_map.json` and
/// `added_tokens.json`.
pub fn tokenizer_config(folder: &Path) -> Result<Value, Diagnostic> {
    let mut config = object(folder, "tokenizer_config.json")?;
    let older = object(folder, "special_tokens_map.json")?;
    for (name, _) in TOKEN_NAMES {
        if config.get(name).is_none() {
            config[name] = older[name].clone();
        }
    }
    // Mistral's own tokenizer has these fixed, and may come without any config.
    if folder.join("tekken.json").exists() {
        for (name, spelling) in [("bos_token", "<s>"), ("eos_token", "</s>")] {
            if config[name].is_null() {
                config[name] = spelling.into();
            }
        }
    }
    if config.get("added_tokens_decoder").is_none() && !folder.join("tokenizer.json").exists() {
        let added = object(folder, "added_tokens.json")?;
        let entries = added.as_object().into_iter().flatten();
        let entry = |(content, id): (&String, &Value)| (id.to_string(), serde_json::json!({ "content": content }));
        config["added_tokens_decoder"] = entries.map(entry).collect();
    }
    Ok(config)
}

impl Settings {
    pub fn from_folder(
        folder: &Path,
        config: &Value,
        tokenizer: &Tokenizer,
        notices: &mut Vec<Diagnostic>,
    ) -> Result<Self, Diagnostic> {
        let (model, generation) = (object(folder, "config.json")?, object(folder, "generation_config.json")?);
        let template = folder_template(folder, config, "chat_template.jinja", DEFAULT)?;
        let tool_template = folder_template(folder, config, "additional_chat_templates/tool_use.jinja", "tool_use")?;

        let declared = [&generation, &model, &model["text_config"]].map(|section| &section["eos_token_id"]);
        let mut end_tokens: BTreeSet<_> = declared.into_iter().flat_map(ids).collect();
        end_tokens.extend(token_spelling(&config["eos_token"]).and_then(|spelling| tokenizer.id(spelling)));
        let is_written = |id| template.iter().chain(&tool_template).any(|it| it.text.contains(tokenizer.spelling(id)));
        end_tokens.extend(spelled_ends(tokenizer).filter(|&id| is_written(id)));

        // Older folders keep their generation settings in config.json, where a `do_sample` of false is only a default
        // written out.
        let is_older = generation.as_object().is_some_and(Map::is_empty) && model["do_sample"] == true;
        Ok(Self {
            template,
            tool_template,
            named_tokens: named_tokens(config),
            end_tokens,
            traits: ModelTraits::from_config(&model),
            generation: GenerationConfig::from_config(if is_older { &model } else { &generation }, notices),
        })
    }

    pub fn from_gguf(metadata: &Map<String, Value>, tokenizer: &Tokenizer, notices: &mut Vec<Diagnostic>) -> Self {
        let get = |key: &str| metadata.get(key).unwrap_or(&Value::Null);
        let token = |name: &str| ids(get(&format!("tokenizer.ggml.{name}_token_id")));
        let named =
            |(name, key): (&str, _)| Some((name.to_owned(), tokenizer.spelling(*token(key).first()?).to_owned()));
        let declared =
            ["eos", "eot", "eom"].into_iter().flat_map(token).chain(ids(get("tokenizer.ggml.eos_token_ids")));
        Self {
            template: template_in(get(GGUF_TEMPLATE_KEY), DEFAULT, GGUF_TEMPLATE_KEY),
            tool_template: template_in(get(GGUF_TOOL_TEMPLATE_KEY), DEFAULT, GGUF_TOOL_TEMPLATE_KEY),
            named_tokens: TOKEN_NAMES.into_iter().filter_map(named).collect(),
            end_tokens: declared.chain(spelled_ends(tokenizer)).collect(),
            traits: ModelTraits::from_gguf(metadata),
            generation: GenerationConfig::from_gguf(metadata, notices),
        }
    }
}

/// The special tokens that a template can use by name. As in transformers, they include a model's own, such as
/// `boi_token`.
fn named_tokens(config: &Value) -> Vec<(String, String)> {
    let sections = [&config["extra_special_tokens"], &config["model_specific_special_tokens"], config];
    let entries = sections.into_iter().filter_map(Value::as_object).flatten();
    let tokens = entries.filter(|(name, _)| name.ends_with("_token"));
    tokens.filter_map(|(name, entry)| Some((name.clone(), token_spelling(entry)?.to_owned()))).collect()
}

/// Reads the template that is in `own_file`, or else has this `name` in a config.
fn folder_template(
    folder: &Path,
    config: &Value,
    own_file: &str,
    name: &str,
) -> Result<Option<TemplateSource>, Diagnostic> {
    let origin = |file: &str| folder.join(file).display().to_string();
    let own_text = read_text(&folder.join(own_file))?.map(Value::from).unwrap_or_default();
    let found = template_in(&own_text, DEFAULT, &origin(own_file))
        .or_else(|| template_in(&config["chat_template"], name, &origin("tokenizer_config.json")));
    match found {
        Some(template) => Ok(Some(template)),
        None if name != DEFAULT => Ok(None),
        None => Ok(template_in(
            &object(folder, "chat_template.json")?["chat_template"],
            name,
            &origin("chat_template.json"),
        )),
    }
}

/// Reads the template with this `name` from `entry`, which is a list or a map of templates, or the default one's text.
fn template_in(entry: &Value, name: &str, origin: &str) -> Option<TemplateSource> {
    let text = match entry {
        Value::Array(named) => &named.iter().find(|template| template["name"] == name)?["template"],
        Value::Object(_) => &entry[name],
        _ if name == DEFAULT => entry,
        _ => return None,
    };
    let text = text.as_str().filter(|text| !text.trim().is_empty())?;
    Some(TemplateSource { text: text.to_owned(), origin: origin.to_owned() })
}

/// Reads one token id or a list of them.
fn ids(entry: &Value) -> Vec<u32> {
    let entries = entry.as_array().map_or(std::slice::from_ref(entry), Vec::as_slice);
    entries.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}

fn spelled_ends(tokenizer: &Tokenizer) -> impl Iterator<Item = u32> {
    END_SPELLINGS.into_iter().filter_map(|spelling| tokenizer.id(spelling))
}
