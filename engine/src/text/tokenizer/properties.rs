//! Properties that hold for any tokenizer file. The tests try damaged files, and the fuzzer its own.

use super::pre_tokenizer::{Prefix, Step};
use super::{Detokenizer, Parts, Spelling, Tokenizer, WordModel, folder, json, sentencepiece};

/// `input` is a letter for the file's form, a text to encode, a zero byte, and the file.
pub fn check(input: &[u8]) {
    let Some((form, input)) = input.split_first() else { return };
    let mut halves = input.splitn(2, |&byte| byte == 0);
    let (Some(text), Some(file)) = (halves.next(), halves.next()) else { return };
    match build(*form, file) {
        Ok(tokenizer) => check_tokenizer(&tokenizer, &String::from_utf8_lossy(text)),
        Err(reason) => assert!(!reason.is_empty()),
    }
}

fn build(form: u8, file: &[u8]) -> Result<Tokenizer, String> {
    let text = String::from_utf8_lossy(file);
    match form {
        b'g' => {
            let keys = serde_json::from_str(&text).map_err(|error| error.to_string())?;
            Tokenizer::from_gguf(&keys, &mut Vec::new()).map_err(|it| it.message)?.ok_or("it has none".into())
        }
        b's' => sentencepiece::read(file, Prefix::First).and_then(Parts::finish),
        b't' => folder::tiktoken(&text).and_then(Parts::finish),
        _ => json::read(&text).and_then(Parts::finish),
    }
}

fn check_tokenizer(tokenizer: &Tokenizer, text: &str) {
    let any_ids: Vec<_> = text.bytes().map(u32::from).collect();
    decode(tokenizer, &any_ids);
    let (Ok(marked), Ok(plain)) = (tokenizer.encode(text, |_| true), tokenizer.encode_plain(text)) else { return };
    if tokenizer.added_spans(text, |id| tokenizer.is_control(id)).is_empty() {
        assert_eq!(marked.tokens, plain.tokens, "{text:?}");
    }

    let WordModel::Bpe(bpe) = &tokenizer.model else { return };
    assert!(plain.tokens.iter().all(|&id| !tokenizer.is_control(id) || Some(id) == bpe.unknown), "{text:?}");
    let keeps_every_byte = matches!(tokenizer.steps.split_last(), Some((Step::ByteLevel, pre_tokenizers)) if pre_tokenizers.iter().all(|it| matches!(it, Step::Split(_))))
        && (tokenizer.spelling, tokenizer.normalizers.len(), bpe.byte_fallback) == (Spelling::ByteLevel, 0, false);
    if keeps_every_byte && plain.dropped == 0 && plain.tokens.iter().all(|&id| tokenizer.added.get(id).is_none()) {
        assert_eq!(decode(tokenizer, &plain.tokens), text);
        assert!(plain.tokens.len() >= tokenizer.fewest_tokens(text.len()));
    }
}

/// Decodes `ids` one at a time, and compares the text with the decoding of all their bytes at once.
fn decode(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    let mut detokenizer = Detokenizer::new(tokenizer, false);
    let streamed = ids.iter().map(|&id| detokenizer.push(id)).collect::<String>() + &detokenizer.flush();
    let bytes: Vec<_> = ids.iter().flat_map(|&id| tokenizer.bytes(id)).collect();
    assert_eq!(streamed, String::from_utf8_lossy(&bytes));
    streamed
}
