//! Pictures in the commands: how they are gathered, sent, saved and exported, and the `mmproj` files that GGUFs need.

mod gathering;
mod history;
mod local;
mod projectors;
mod servers;

use std::io::Cursor;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::{Value, json};

use crate::support::{Finished, MockServer, Sandbox};

/// A picture whose left half is red, and whose right half is blue.
fn picture(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
    let pixels = RgbImage::from_fn(width, height, |x, _| Rgb(if x < width / 2 { [255, 0, 0] } else { [0, 0, 255] }));
    let mut file = Cursor::new(Vec::new());
    pixels.write_to(&mut file, format).unwrap();
    file.into_inner()
}

pub fn png(width: u32, height: u32) -> Vec<u8> {
    picture(width, height, ImageFormat::Png)
}

/// A JPEG of 48×32 pixels whose EXIF data turns it clockwise, and holds the text `secret`.
fn photograph(secret: &str) -> Vec<u8> {
    let orientation_6 = b"Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let (plain, length) = (picture(48, 32, ImageFormat::Jpeg), 2 + orientation_6.len() + secret.len());
    [&plain[..2], b"\xff\xe1", &(length as u16).to_be_bytes(), orientation_6, secret.as_bytes(), &plain[2..]].concat()
}

fn image_part(file: &[u8]) -> Value {
    json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))}})
}

/// The media type and the file of an image part.
fn file_in(part: &Value) -> (&str, Vec<u8>) {
    let url = part["image_url"]["url"].as_str().unwrap();
    let (media_type, data) = url.strip_prefix("data:").unwrap().split_once(";base64,").unwrap();
    (media_type, BASE64_STANDARD.decode(data).unwrap())
}

/// The messages of the server's last request, with each picture as its size, such as `<4×3>`.
fn sent(server: &MockServer) -> Vec<String> {
    let part = |part: &Value| match part["text"].as_str() {
        Some(text) => text.to_owned(),
        None => {
            let pixels = image::load_from_memory(&file_in(part).1).unwrap();
            format!("<{}×{}>", pixels.width(), pixels.height())
        }
    };
    let content = |message: &Value| match &message["content"] {
        Value::Array(parts) => parts.iter().map(part).collect(),
        text => text.as_str().unwrap().to_owned(),
    };
    server.requests().last().unwrap().json()["messages"].as_array().unwrap().iter().map(content).collect()
}

/// Runs a command line of words without spaces, with `--json`.
fn run(sandbox: &Sandbox, line: &str) -> Finished {
    sandbox.run(&line.split(' ').chain(["--json"]).collect::<Vec<_>>())
}
