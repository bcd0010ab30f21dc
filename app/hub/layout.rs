//! Which of a repository's files make up a model. The Hub's listing and a folder on disk go through the same rules.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// Needed only where there is no [`TOKENIZER`].
pub const OLDER_TOKENIZERS: [&str; 4] = ["tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"];
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const COMPANIONS: [&str; 8] = [
    "generation_config.json",
    "hf_quant_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// What a repository of GGUF files gives when no tag is named, most wanted first.
const DEFAULT_TAGS: [&str; 6] = ["Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0"];

/// One loadable model of a repository.
#[derive(Clone, Debug, PartialEq)]
pub struct Variant {
    /// A GGUF's tag, or `safetensors`.
    pub format: String,
    /// The one that shows the model to be present comes last.
    pub files: Vec<String>,
    /// The file to load; none to load the folder.
    pub entry: Option<String>,
}

/// The model that `tag` names among `names`, or why there is none. `read` gives the shard index, if that is needed.
pub fn choose(
    names: &[String],
    tag: Option<&str>,
    read: impl FnOnce(&str) -> Option<Value>,
) -> Result<Variant, String> {
    if tag.is_none() && has_safetensors(names) {
        return safetensors(names, read);
    }
    let offered = quantizations(names);
    let chosen = match (tag, offered.as_slice()) {
        (Some(tag), _) => with_tag(&offered, tag),
        (None, [only]) => Some(only),
        (None, _) => DEFAULT_TAGS.iter().find_map(|tag| with_tag(&offered, tag)),
    };
    let tags = offered.iter().map(|variant| variant.format.as_str()).collect::<Vec<_>>().join(", ");
    chosen.cloned().ok_or_else(|| match (tag, offered.is_empty()) {
        (Some(tag), false) => format!("It has no {tag}, but it has {tags}."),
        (None, false) => format!("It has several quantizations: {tags}."),
        (Some(_), true) => "It has no GGUF file for a tag to name.".to_owned(),
        (None, true) => "It has neither safetensors weights with a config.json nor a GGUF file.".to_owned(),
    })
}

pub fn has_safetensors(names: &[String]) -> bool {
    names.iter().any(|name| name == CONFIG) && names.iter().any(|name| name == INDEX || is_loose_weights(name))
}

fn is_loose_weights(name: &str) -> bool {
    name.ends_with(".safetensors") && !name.contains('/')
}

fn safetensors(names: &[String], read: impl FnOnce(&str) -> Option<Value>) -> Result<Variant, String> {
    let present: BTreeSet<&str> = names.iter().map(String::as_str).collect();
    let older: &[&str] = if present.contains(TOKENIZER) { &[] } else { &OLDER_TOKENIZERS };
    let mut files: Vec<&str> = COMPANIONS.iter().chain(older).copied().filter(|name| present.contains(name)).collect();
    if present.contains(WEIGHTS) {
        files.push(WEIGHTS);
    } else if present.contains(INDEX) {
        let index = read(INDEX).unwrap_or_default();
        let map = index["weight_map"].as_object().ok_or(format!("Its {INDEX} has no weight_map."))?;
        files.push(INDEX);
        for shard in map.values().filter_map(Value::as_str).collect::<BTreeSet<_>>() {
            files.push(present.get(shard).ok_or(format!("Its {INDEX} names {shard}, which it does not hold."))?);
        }
    } else {
        let loose: Vec<_> = present.iter().copied().filter(|name| is_loose_weights(name)).collect();
        if loose.iter().any(|name| split_part(name.trim_end_matches(".safetensors")).1 > loose.len()) {
            return Err("It lacks some of its shards.".to_owned());
        }
        files.extend(loose);
    }
    files.push(CONFIG);
    Ok(Variant { format: "safetensors".into(), files: files.into_iter().map(str::to_owned).collect(), entry: None })
}

/// The GGUF models among `names` that have all their parts. No two have the same tag.
pub fn quantizations(names: &[String]) -> Vec<Variant> {
    let mut groups: BTreeMap<(&str, usize), Vec<String>> = BTreeMap::new();
    for name in names {
        if let Some(key) = gguf_stem(name) {
            groups.entry(key).or_default().push(name.clone());
        }
    }
    let mut whole: Vec<_> = groups.into_iter().filter(|((_, parts), files)| files.len() == *parts).collect();
    // The plainest name gets the tag. Another file of that type, such as a draft model, goes by its full name.
    whole.sort_by_key(|((stem, _), _)| stem.len());
    whole.dedup_by_key(|((stem, _), _)| *stem);
    let mut variants: Vec<Variant> = Vec::new();
    for ((stem, _), mut files) in whole {
        let tag = tag_of(stem).filter(|tag| variants.iter().all(|variant| variant.format != *tag));
        files.sort_by(|a, b| b.cmp(a));
        variants.push(Variant { format: tag.unwrap_or_else(|| stem.to_owned()), entry: files.last().cloned(), files });
    }
    variants.sort_by(|a, b| a.format.cmp(&b.format));
    variants
}

/// `tag` is a quantization in any case, with or without its `UD-`, or a file's name.
pub fn with_tag<'a>(variants: &'a [Variant], tag: &str) -> Option<&'a Variant> {
    let tagged = |tag: &str| variants.iter().find(|variant| variant.format.eq_ignore_ascii_case(tag));
    let named = || {
        let stem = gguf_stem(tag).map_or(tag, |(stem, _)| stem);
        variants.iter().find(|variant| variant.files.iter().filter_map(|file| gguf_stem(file)).any(|it| it.0 == stem))
    };
    tagged(tag).or_else(|| tagged(&format!("UD-{tag}"))).or_else(named)
}

/// A GGUF model's path without extension and part number, and how many parts it has.
pub fn gguf_stem(name: &str) -> Option<(&str, usize)> {
    let file = name.rsplit('/').next()?.to_lowercase();
    let is_model = !file.contains("mmproj") && !file.starts_with("imatrix") && !file.ends_with("imatrix.gguf");
    name.strip_suffix(".gguf").filter(|_| is_model).map(split_part)
}

/// Takes `-00001-of-00003` off a stem.
fn split_part(stem: &str) -> (&str, usize) {
    let split = || {
        let (front, parts) = stem.rsplit_once("-of-")?;
        let (base, part) = front.rsplit_once('-')?;
        part.parse::<usize>().ok().and(Some((base, parts.parse().ok()?)))
    };
    split().unwrap_or((stem, 1))
}

/// The last quantization that a path names, as `Q4_K_M` or `UD-IQ2_XXS`.
pub fn tag_of(stem: &str) -> Option<String> {
    let upper = stem.to_uppercase();
    let words: Vec<_> = upper.split(['-', '.', '/']).collect();
    words.iter().enumerate().rev().find_map(|(index, word)| {
        let starts = std::iter::once(0).chain(word.match_indices('_').map(|(at, _)| at + 1));
        let tag = starts.map(|start| &word[start..]).find(|rest| is_quantization(rest))?;
        Some(if index > 0 && words[index - 1] == "UD" { format!("UD-{tag}") } else { tag.to_owned() })
    })
}

fn is_quantization(word: &str) -> bool {
    let mut numbered = ["Q", "IQ", "TQ", "MXFP", "NVFP"].iter().filter_map(|prefix| word.strip_prefix(prefix));
    ["F16", "FP16", "BF16", "F32", "FP32"].contains(&word)
        || numbered.any(|rest| rest.starts_with(|digit: char| digit.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn chosen(names: &str, tag: Option<&str>) -> Result<String, String> {
        let names: Vec<_> = names.split_whitespace().map(str::to_owned).collect();
        let index = json!({"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}});
        choose(&names, tag, |_| Some(index)).map(|variant| variant.files.join(" "))
    }

    #[test]
    fn a_tag_names_exactly_one_quantization() {
        let names = "m-Q2_K.gguf m-Q2_K_L.gguf m-UD-Q2_K_XL.gguf m-Q4_K_M.gguf m-UD-Q4_K_M.gguf draft-m-Q4_K_M.gguf \
                     m-BF16.gguf mmproj-F16.gguf m.i1-IQ4_XS.gguf m_q5_0.gguf m-Q6_K-00001-of-00002.gguf \
                     Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf";
        for (tag, files) in [
            ("Q2_K", "m-Q2_K.gguf"),
            ("q4_k_m", "m-Q4_K_M.gguf"),
            ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
            ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
            ("IQ4_XS", "m.i1-IQ4_XS.gguf"),
            ("Q5_0", "m_q5_0.gguf"),
            ("draft-m-Q4_K_M.gguf", "draft-m-Q4_K_M.gguf"),
            ("Q8_0", "Q8_0/m-Q8_0-00002-of-00002.gguf Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ] {
            assert_eq!(chosen(names, Some(tag)).as_deref(), Ok(files));
        }
        assert_eq!(chosen(names, None).as_deref(), Ok("m-Q4_K_M.gguf"));
        for absent in ["F16", "mmproj-F16.gguf", "Q6_K", "Q4_K"] {
            assert!(chosen(names, Some(absent)).unwrap_err().contains("it has BF16, IQ4_XS"), "{absent}");
        }
    }

    #[test]
    fn only_the_indexed_shards_are_taken() {
        let names = "README.md config.json consolidated.safetensors original/model.safetensors pytorch_model.bin \
                     modeling.py tokenizer.json tokenizer.model model.safetensors.index.json model-1-of-2.safetensors";
        assert!(chosen(names, None).unwrap_err().contains("model-2-of-2"));
        assert_eq!(
            chosen(&format!("{names} model-2-of-2.safetensors"), None).unwrap(),
            "tokenizer.json model.safetensors.index.json model-1-of-2.safetensors model-2-of-2.safetensors config.json"
        );
    }
}
