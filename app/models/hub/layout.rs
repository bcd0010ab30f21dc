//! Which of a repository's files make up a model. The Hub's listing and a folder on disk go through the same rules.

use std::collections::{BTreeMap, BTreeSet};

use sconce_engine::names::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, AWQ_CONFIG, GPTQ_CONFIG, is_adapter, is_model_gguf, is_model_safetensors,
    shards_for_stale_index,
};
use serde_json::Value;

pub const CONFIG: &str = "config.json";
pub const QUANT_CONFIG: &str = "hf_quant_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// The tokenizer files that are needed only where there is no [`TOKENIZER`].
pub const OLDER_TOKENIZERS: [&str; 5] =
    ["tekken.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"];
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const COMPANIONS: [&str; 15] = [
    "generation_config.json",
    QUANT_CONFIG,
    GPTQ_CONFIG,
    AWQ_CONFIG,
    // This file lets each load say that the repository has an adapter too.
    ADAPTER_CONFIG,
    // This file tells an embedding model from the chat model that it was made of.
    "modules.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    // These two say how pictures are resized for a vision tower.
    "preprocessor_config.json",
    "processor_config.json",
];
/// The tag that names a repository's LoRA adapter.
pub const ADAPTER_TAG: &str = "lora";
/// The tags that are tried when none is named for a repository of GGUF files, most wanted first.
const DEFAULT_TAGS: [&str; 6] = ["Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0"];

/// One loadable model of a repository.
#[derive(Clone, Debug, PartialEq)]
pub struct Variant {
    /// A GGUF's tag, or `safetensors`.
    pub format: String,
    /// The model's files. The one that shows the model to be present comes last.
    pub files: Vec<String>,
    /// The file to load, or `None` to load the folder.
    pub entry: Option<String>,
}

impl Variant {
    /// The GGUF that was taken for an adapter by its name. Merged models have such names too, so its header must agree.
    pub fn supposed_adapter(&self) -> Option<&str> {
        self.entry.as_deref().filter(|name| self.format == ADAPTER_TAG && name.ends_with(".gguf"))
    }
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
    if let Some(adapter) = adapter(names).filter(|_| tag == Some(ADAPTER_TAG)) {
        return Ok(adapter);
    }
    let offered = quantizations(names);
    let chosen = match (tag, offered.as_slice()) {
        (Some(tag), _) => with_tag(&offered, tag),
        (None, [only]) => Some(only),
        (None, _) => DEFAULT_TAGS.iter().find_map(|tag| with_tag(&offered, tag)),
    };
    let tags = offered.iter().map(|variant| variant.format.as_str()).collect::<Vec<_>>().join(", ");
    chosen.cloned().ok_or_else(|| match (tag, offered.is_empty()) {
        (Some(ADAPTER_TAG), _) => {
            format!("It has no LoRA adapter as {ADAPTER_CONFIG} with safetensors, or as one GGUF with lora in its name.")
        }
        _ if offered.is_empty() && !has_safetensors(names) && names.iter().any(|name| is_adapter(name)) => {
            format!("It holds a LoRA adapter, not a model. Pull it with the tag :{ADAPTER_TAG}, and give it to its base model with --lora.")
        }
        (Some(tag), false) if tag.ends_with(".gguf") && !is_model_gguf(tag) => {
            format!("{tag} only goes with a model, as a draft or a projector does. The models are {tags}.")
        }
        (Some(tag), false) => format!("It has no {tag}, but it has {tags}."),
        (None, false) => format!("It has several quantizations: {tags}."),
        (Some(_), true) => "It has no GGUF file for a tag to name.".to_owned(),
        (None, true) if names.iter().any(|name| name.ends_with(".gguf")) => {
            "Its GGUF files are drafts, projectors or an incomplete set of parts, and none is a model.".to_owned()
        }
        (None, true) => "It has neither safetensors weights with a config.json nor a GGUF file.".to_owned(),
    })
}

/// The files of the LoRA adapter among `names`.
pub fn adapter(names: &[String]) -> Option<Variant> {
    let has = |wanted: &&str| names.iter().any(|name| name == wanted);
    let files: Vec<&str> = match ADAPTER_WEIGHTS.into_iter().find(has).filter(|_| has(&ADAPTER_CONFIG)) {
        // A load warns if the template is not the model's.
        Some(weights) => {
            [ADAPTER_CONFIG, "tokenizer_config.json", "chat_template.jinja", weights].into_iter().filter(has).collect()
        }
        None => {
            let is_named_so = |name: &&str| name.ends_with(".gguf") && name.to_lowercase().contains(ADAPTER_TAG);
            Some(names.iter().map(String::as_str).filter(is_named_so).collect())
                .filter(|all: &Vec<_>| all.len() == 1)?
        }
    };
    let files: Vec<_> = files.into_iter().map(str::to_owned).collect();
    Some(Variant { format: ADAPTER_TAG.into(), entry: files.last().cloned(), files })
}

pub fn has_safetensors(names: &[String]) -> bool {
    names.iter().any(|name| name == CONFIG) && names.iter().any(|name| name == INDEX || is_model_safetensors(name))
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
        let indexed = map.values().filter_map(Value::as_str).collect();
        for shard in shards_for_stale_index(&indexed, &present).unwrap_or_else(|| Vec::from_iter(indexed)) {
            files.push(present.get(shard).ok_or(format!("Its {INDEX} names {shard}, which it does not hold."))?);
        }
    } else {
        let loose: Vec<_> = present.iter().copied().filter(|name| is_model_safetensors(name)).collect();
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
    // The plainest name gets the tag. Another file of that type goes by its full name.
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

/// Finds the variant that `tag` names. That is a quantization in any case, with or without its `UD-`; or a file's path
/// or name; or the folder of one model.
pub fn with_tag<'a>(variants: &'a [Variant], tag: &str) -> Option<&'a Variant> {
    let tagged = |tag: &str| variants.iter().find(|variant| variant.format.eq_ignore_ascii_case(tag));
    let only_with_stem = |fits: &dyn Fn(&str) -> bool| {
        let mut found = variants.iter().filter(|variant| gguf_stem(&variant.files[0]).is_some_and(|it| fits(it.0)));
        found.next().filter(|_| found.next().is_none())
    };
    let wanted = gguf_stem(tag).map_or(tag, |(stem, _)| stem);
    tagged(tag)
        .or_else(|| tagged(&format!("UD-{tag}")))
        .or_else(|| only_with_stem(&|stem| stem == wanted))
        .or_else(|| only_with_stem(&|stem| stem.rsplit_once('/').is_some_and(|it| it.0 == tag || it.1 == wanted)))
}

/// The tag among `names` that is nearest to `wanted` in bits per weight. Returns `None` if `wanted` itself is there.
pub fn substitute(names: &[String], wanted: &str) -> Option<String> {
    let bits = |tag: &str| {
        let number = tag.split(|character: char| !character.is_ascii_digit()).find(|digits| !digits.is_empty());
        number?.parse::<u32>().ok()
    };
    let (offered, wanted_bits) = (quantizations(names), bits(wanted)?);
    if with_tag(&offered, wanted).is_some() {
        return None;
    }
    // A variant that goes by its file's name has the type of another, or a type that is unknown.
    let tags = offered.into_iter().map(|variant| variant.format).filter(|tag| tag_of(tag).as_ref() == Some(tag));
    tags.min_by_key(|tag| {
        let rank = DEFAULT_TAGS.iter().position(|usual| *usual == tag.trim_start_matches("UD-"));
        (bits(tag).map_or(u32::MAX, |bits| bits.abs_diff(wanted_bits)), rank.unwrap_or(usize::MAX))
    })
}

/// A GGUF model's path without extension and part number, and how many parts it has.
pub fn gguf_stem(name: &str) -> Option<(&str, usize)> {
    name.strip_suffix(".gguf").filter(|_| is_model_gguf(name)).map(split_part)
}

/// Takes `-00001-of-00003` off a stem.
fn split_part(stem: &str) -> (&str, usize) {
    sconce_engine::names::split_part(stem).map_or((stem, 1), |(base, _, parts)| (base, parts))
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

    fn list(names: &str) -> Vec<String> {
        names.split_whitespace().map(str::to_owned).collect()
    }

    fn chosen(names: &str, tag: Option<&str>) -> Result<String, String> {
        let index = json!({"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}});
        choose(&list(names), tag, |_| Some(index)).map(|variant| variant.files.join(" "))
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
        for absent in ["F16", "Q6_K", "Q4_K"] {
            assert!(chosen(names, Some(absent)).unwrap_err().contains("it has BF16, IQ4_XS"), "{absent}");
        }
    }

    #[test]
    fn a_file_is_named_by_its_path_its_name_or_its_folder() {
        let names = "big/m-Q8_0.gguf two/a-Q4_0.gguf two/b-Q5_0.gguf m-Q6_K.gguf old/m-Q6_K.gguf";
        for tag in ["big/m-Q8_0.gguf", "m-Q8_0.gguf", "big"] {
            assert_eq!(chosen(names, Some(tag)).as_deref(), Ok("big/m-Q8_0.gguf"));
        }
        for path in ["m-Q6_K.gguf", "old/m-Q6_K.gguf"] {
            assert_eq!(chosen(names, Some(path)).as_deref(), Ok(path));
        }
        assert!(chosen(names, Some("two")).is_err());
    }

    #[test]
    fn what_only_goes_with_a_model_is_never_chosen() {
        for start in ["mtp-", "MTP/mtp-", "dflash-", "eagle3-", "Eagle3-", "dspark-", "._", "mmproj-", "imatrix-"] {
            let companion = format!("{start}m-Q8_0.gguf");
            let names = format!("{companion} m-MXFP4.gguf");
            assert_eq!(chosen(&names, None).as_deref(), Ok("m-MXFP4.gguf"));
            assert!(chosen(&names, Some("Q8_0")).unwrap_err().contains("it has MXFP4"));
            assert!(chosen(&names, Some(&companion)).unwrap_err().contains("only goes with a model"));
            assert!(chosen(&companion, None).unwrap_err().contains("none is a model"));
        }
        // MTP in the middle of a name marks a whole model with its multi-token-prediction layers.
        assert!(chosen("m-MTP-Q8_0.gguf", None).is_ok());
        let names = "config.json ._w.safetensors adapter_model.safetensors 0000100_adapters.safetensors w.safetensors";
        assert_eq!(chosen(names, None).as_deref(), Ok("w.safetensors config.json"));
    }

    #[test]
    fn a_tag_that_is_gone_is_replaced_by_the_nearest() {
        for (wanted, tags, expected) in [
            ("Q4_K_M", "BF16 Q4_0 Q8_0", Some("Q4_0")),
            ("Q4_K_M", "IQ4_XS Q4_0 Q4_K_S Q5_K_M", Some("Q4_K_S")),
            ("Q4_K_M", "Q3_K_M Q5_K_M", Some("Q5_K_M")),
            ("Q4_K_M", "BF16 Q8_0", Some("Q8_0")),
            ("Q8_0", "BF16 Q4_K_M Q6_K", Some("Q6_K")),
            ("MXFP4", "F16 UD-Q4_K_XL", Some("UD-Q4_K_XL")),
            ("Q4_K_M", "Q4_0 UD-Q4_K_M", None),
            ("Q4_K_M", "4b", None),
        ] {
            let names: Vec<_> = tags.split(' ').map(|tag| format!("m-{tag}.gguf")).collect();
            assert_eq!(substitute(&names, wanted).as_deref(), expected, "{wanted} among {tags}");
        }
    }

    #[test]
    fn a_stale_index_gives_way_only_to_one_complete_set() {
        let with = |shards: &[&str]| {
            let shards: Vec<_> = shards.iter().map(|shard| format!("model-{shard}.safetensors")).collect();
            chosen(&format!("config.json model.safetensors.index.json {}", shards.join(" ")), None)
        };
        assert_eq!(with(&["1-of-1", "1-of-3"]).unwrap(), format!("{INDEX} model-1-of-1.safetensors config.json"));
        for shards in [&["1-of-3", "3-of-3"][..], &["1-of-1", "1-of-2"], &["1-of-1", "1-of-3", "2-of-3", "3-of-3"]] {
            assert!(with(shards).unwrap_err().contains("which it does not hold"), "{shards:?}");
        }
    }

    #[test]
    fn the_settings_of_a_quantization_are_taken() {
        let names = "hf_quant_config.json quantize_config.json quant_config.json model.safetensors config.json";
        assert_eq!(chosen(&format!("recipe.yaml {names}"), None).as_deref(), Ok(names));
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
