//! Pictures in the chat.

mod attaching;
mod clipboard;
mod seeing;
mod thumbnails;

use std::io::Cursor;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::Value;

use crate::support::pty::{ENTER, Pty};
use crate::support::{MockServer, Sandbox, openai};

const RED: [u8; 3] = [255, 0, 0];
const BLUE: [u8; 3] = [0, 0, 255];
/// What the composer shows when it holds pictures and no text, and nothing is going on.
const WAITING: &str = "› Send a message with this";

/// A PNG whose upper half has the first colour, and whose lower half has the second.
fn png(width: u32, height: u32, halves: [[u8; 3]; 2]) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    let pixels = RgbImage::from_fn(width, height, |_, y| Rgb(halves[(2 * y / height) as usize]));
    pixels.write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

/// A sandbox with the server's model `script`, and the pictures `wide.png` and `tall.png`.
fn with_pictures() -> (Sandbox, MockServer) {
    let (sandbox, server) = crate::scripted([openai::says("Fine.")]);
    sandbox.write("wide.png", png(200, 100, [RED, BLUE]));
    sandbox.write("tall.png", png(60, 120, [BLUE, RED]));
    (sandbox, server)
}

/// The user's messages in the server's last request, with each picture as its size.
fn last_sent(server: &MockServer) -> Vec<String> {
    let part = |part: &Value| match part["image_url"]["url"].as_str() {
        None => part["text"].as_str().unwrap().to_owned(),
        Some(url) => {
            let file = BASE64_STANDARD.decode(url.split_once(',').unwrap().1).unwrap();
            let picture = image::load_from_memory(&file).unwrap();
            format!("<{}x{}>", picture.width(), picture.height())
        }
    };
    let text = |message: &Value| match message["content"].as_array() {
        Some(parts) => parts.iter().map(part).collect(),
        None => message["content"].as_str().unwrap().to_owned(),
    };
    let request = server.requests().iter().rfind(|request| request.method == "POST").unwrap().json();
    request["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "user").map(text).collect()
}

/// Sends the waiting pictures without text, and waits for the reply.
#[track_caller]
fn send_alone(chat: &mut Pty) -> &mut Pty {
    chat.see(WAITING).press(ENTER).see("Send a message, or")
}
