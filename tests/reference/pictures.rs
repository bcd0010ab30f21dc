//! Compares the pixels that a tower is given with those of the family's own processor.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sconce_engine::picture;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::check::Verdict;

/// A tile, a slice or a whole picture.
#[derive(Debug, Deserialize, PartialEq)]
pub struct View {
    width: usize,
    height: usize,
    /// What a byte of 0 is normalized to. In every case, 255 becomes 1.
    black: f32,
    /// The digest of the bytes that the pixels were normalized from, channels first.
    sha256: String,
}

/// `messages` is a conversation's file, whose pictures must give the `wanted` views in order.
pub fn check_views(model: &Path, messages: &Path, wanted: &[View]) -> Verdict {
    let black = wanted[0].black;
    let mut found = Vec::new();
    for file in pictures_in(messages) {
        for view in picture::views(model, &file).map_err(|faults| format!("views: {faults:?}"))? {
            let bytes = view.pixels.iter().map(|&pixel| level(pixel, black)).collect::<Verdict<Vec<u8>>>()?;
            let sha256 = Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect();
            found.push(View { width: view.width, height: view.height, black, sha256 });
        }
    }
    match (0..found.len().max(wanted.len())).find(|&index| found.get(index) != wanted.get(index)) {
        Some(index) => Err(format!("view {index} is {:?}, not {:?}", found.get(index), wanted.get(index))),
        None => Ok(()),
    }
}

/// The byte that a pixel was made from.
fn level(pixel: f32, black: f32) -> Verdict<u8> {
    let level = 255.0 * (pixel - black) / (1.0 - black);
    let byte = level.round() as u8;
    if (level - f32::from(byte)).abs() < 1e-3 { Ok(byte) } else { Err(format!("no byte gives the pixel {pixel}")) }
}

fn pictures_in(messages: &Path) -> Vec<Vec<u8>> {
    let messages: Vec<Value> = serde_json::from_slice(&fs::read(messages).unwrap()).unwrap();
    let parts = messages.iter().filter_map(|message| message["content"].as_array()).flatten();
    let encoded = parts.filter_map(|part| part["image_url"]["url"].as_str()?.strip_prefix("data:image/png;base64,"));
    encoded.map(|text| BASE64_STANDARD.decode(text).unwrap()).collect()
}
