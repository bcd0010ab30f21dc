//! Pictures for a model on a server: whether it can see them, and the files that it is sent.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use sconce_engine::Control;
use sconce_engine::picture::{self, Format};
use sconce_protocol::{Code, Diagnostic, Event, Message, Picture};
use serde_json::Value;

use crate::abort::Abort;
use crate::content_parts::data_url;

const JPEG_QUALITY: u8 = 92;
/// A PNG of more bytes than this is most likely a photograph, and some servers refuse pictures over 5 MB in base64.
const LARGEST_PNG: usize = 3_500_000;

/// Whether the server's list of models says that `model` takes pictures. It is `None` if the list does not say.
pub fn listed_as_seeing(listing: &Value, model: &str) -> Option<bool> {
    let card = |list: &str, key: &str| listing[list].as_array()?.iter().find(|card| card[key] == model);
    // OpenRouter and newer llama-servers give the modalities. Older ones give only capabilities, in a second list.
    let by_modality = || holds(&card("data", "id")?["architecture"]["input_modalities"], "image");
    let by_capability = || holds(&card("models", "model")?["capabilities"], "multimodal");
    let is_llama_server = card("data", "id").is_some_and(|card| card["owned_by"] == "llamacpp");
    by_modality().or_else(|| by_capability().filter(|_| is_llama_server))
}

/// Whether `list` has `word`, if it is a list.
pub fn holds(list: &Value, word: &str) -> Option<bool> {
    Some(list.as_array()?.iter().any(|item| item == word))
}

/// The `data:` URLs of the last request's pictures, by their digests. Every request repeats the whole conversation.
#[derive(Default)]
pub struct PictureUrls(HashMap<[u8; 32], String>);

impl PictureUrls {
    /// Encodes the pictures of `messages` that are new, and forgets those that are gone.
    pub fn update(
        &mut self,
        messages: &[Message],
        control: &Control,
        emit: &mut dyn FnMut(Event),
    ) -> Result<(), Abort> {
        let mut earlier = std::mem::take(&mut self.0);
        for placed in messages.iter().flat_map(|message| &message.pictures) {
            let digest = placed.picture.digest();
            if control.is_cancelled() {
                return Err(Abort::Cancelled);
            }
            if let Entry::Vacant(entry) = self.0.entry(digest) {
                entry.insert(earlier.remove(&digest).map_or_else(|| encode(&placed.picture, emit), Ok)?);
            }
        }
        Ok(())
    }

    /// The URL of a picture that [`Self::update`] has been given.
    pub fn of(&self, picture: &Picture) -> &str {
        &self.0[&picture.digest()]
    }
}

/// Writes the pixels as a new PNG or JPEG. Servers differ in the formats that they take and in whether they obey EXIF
/// and transparency, and a file's metadata may say where it was taken.
fn encode(picture: &Picture, emit: &mut dyn FnMut(Event)) -> Result<String, Diagnostic> {
    let (header, pixels) = (picture::probe(picture.bytes())?, picture::decode(picture.bytes())?);
    if header.animated {
        let message = "It is an animation, and the server is sent its first frame.";
        emit(Event::Diagnostic(Diagnostic::new(Code::PictureAnimated, "picture", message, "")));
    }
    let failed = |error| {
        let message = format!("It could not be encoded for the server: {error}.");
        Diagnostic::new(Code::PictureUnsupported, "picture", message, "Save the picture at a smaller size.")
    };
    let mut file = Vec::new();
    if header.format != Format::Jpeg {
        pixels.write_with_encoder(PngEncoder::new(&mut file)).map_err(failed)?;
        if file.len() <= LARGEST_PNG {
            return Ok(data_url(Format::Png.media_type(), &file));
        }
        file.clear();
    }
    pixels.write_with_encoder(JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY)).map_err(failed)?;
    Ok(data_url(Format::Jpeg.media_type(), &file))
}
