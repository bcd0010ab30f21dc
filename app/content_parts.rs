//! OpenAI's form of a message's `content`: a text, or a list of text and image parts with `data:` URLs. `ask --messages`
//! and the server read it, and exports and requests to servers write it.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::BASE64_STANDARD;
use base64::{Engine, alphabet};
use percent_encoding::percent_decode_str;
use sconce_protocol::{Message, Picture};
use serde_json::{Value, json};

const LENIENT_BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub enum Part<'a> {
    Text(&'a str),
    /// The bytes of a picture's file, and the `detail` that is asked for it.
    Image(Vec<u8>, Option<&'a str>),
}

/// The content of a message. `image_url` gives the object of that name for a picture.
pub fn write(message: &Message, image_url: impl Fn(&Picture) -> Value) -> Value {
    if message.pictures.is_empty() {
        return json!(message.content);
    }
    let text_part = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
    let (mut parts, mut start) = (Vec::new(), 0);
    for placed in &message.pictures {
        parts.extend(text_part(&message.content[start..placed.offset]));
        parts.push(json!({"type": "image_url", "image_url": image_url(&placed.picture)}));
        start = placed.offset;
    }
    parts.extend(text_part(&message.content[start..]));
    Value::Array(parts)
}

pub fn data_url(media_type: &str, bytes: &[u8]) -> String {
    format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(bytes))
}

/// Reads one item of a list of parts, as Chat Completions or Responses spells it. The error is a clause.
pub fn read(part: &Value) -> Result<Part<'_>, String> {
    match part["type"].as_str() {
        Some("text" | "input_text" | "output_text") => {
            part["text"].as_str().map(Part::Text).ok_or_else(|| "it has no \"text\"".to_owned())
        }
        Some("image_url" | "input_image") => {
            let image = &part["image_url"];
            let url = image.as_str().or(image["url"].as_str()).ok_or("it has no \"url\" under \"image_url\"")?;
            Ok(Part::Image(decode_data_url(url)?, image["detail"].as_str().or(part["detail"].as_str())))
        }
        Some(other) => Err(format!("its type is \"{other:.40}\", and only \"text\" and \"image_url\" are read")),
        None => Err("it is not an object with a \"type\"".to_owned()),
    }
}

/// Decodes a `data:` URL. Its media type is ignored, since the bytes show the format and the label is often wrong.
pub fn decode_data_url(url: &str) -> Result<Vec<u8>, String> {
    let url = url.trim();
    let is_data = url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    let Some((label, data)) = url.split_once(',').filter(|_| is_data) else {
        return Err(format!("its url, \"{url:.60}\", is not a data: URL, and sconce opens no address or path there"));
    };
    let mut bytes: Vec<u8> = percent_decode_str(data).collect();
    if !label.to_ascii_lowercase().ends_with(";base64") {
        return Ok(bytes);
    }
    // The `base64` program wraps its lines.
    bytes.retain(|byte| !byte.is_ascii_whitespace());
    LENIENT_BASE64
        .decode(bytes)
        .map_err(|error| format!("its base64 is damaged ({})", error.to_string().trim_end_matches('.')))
}
