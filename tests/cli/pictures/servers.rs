//! What a model on a server is sent of a picture, and a server that cannot see.

use std::io::Cursor;

use image::{ImageFormat, Rgba, RgbaImage};
use serde_json::{Value, json};

use super::{file_in, photograph, picture, png, run, sent};
use crate::support::{MockServer, Response, openai};
use crate::{answering, assert_has, with_server};

fn last_parts(server: &MockServer) -> Value {
    server.requests().last().unwrap().json()["messages"][0]["content"].take()
}

#[test]
fn a_server_gets_upright_opaque_pixels_without_metadata() {
    let (sandbox, server) = answering(&["Seen."]);
    let mut clear = Cursor::new(Vec::new());
    RgbaImage::from_pixel(2, 2, Rgba([9, 9, 9, 0])).write_to(&mut clear, ImageFormat::WebP).unwrap();
    sandbox.write("photo", photograph("51.5N 0.1W"));
    sandbox.write("clear", clear.into_inner());
    sandbox.write("gif", picture(4, 4, ImageFormat::Gif));
    run(&sandbox, "ask -m far -f photo -f clear -f gif Well?").expect(0);
    let parts = last_parts(&server);
    let [photo, clear, gif] = [0, 1, 2].map(|index| file_in(&parts[index]));
    assert_eq!([photo.0, clear.0, gif.0], ["image/jpeg", "image/png", "image/png"]);
    assert_eq!(parts[3], json!({"type": "text", "text": "Well?"}));
    assert!(!photo.1.windows(4).any(|bytes| bytes == b"51.5" || bytes == b"Exif"));
    // Turned clockwise, the red left half is on top.
    let [photo, clear] = [photo.1, clear.1].map(|file| image::load_from_memory(&file).unwrap().into_rgba8());
    assert_eq!(photo.dimensions(), (32, 48));
    assert!(photo[(28, 4)][0] > 200 && photo[(4, 44)][2] > 200);
    assert_eq!(clear[(0, 0)].0, [255; 4]);
}

#[test]
fn the_detail_is_passed_on_or_named_as_ignored() {
    for (owner, detail) in [("openai", json!("low")), ("vllm", Value::Null)] {
        let server = openai::serve_as(owner, [openai::says("Seen.")]);
        let sandbox = with_server(&server, "picture_detail = 'low'");
        sandbox.write("a.png", png(2, 2));
        assert_eq!(run(&sandbox, "ask -m far Hi").expect(0).json()["diagnostics"], json!([]));
        let asked = run(&sandbox, "ask -m far -f a.png").expect(0);
        assert_eq!(last_parts(&server)[0]["image_url"]["detail"], detail);
        assert_eq!(asked.stderr.contains("setting-ignored · picture-detail"), detail.is_null());
    }
}

/// A server that answers as llama-server, OpenRouter or Ollama does about a model that can see or cannot.
fn server_of_kind(kind: &str, sees: bool) -> MockServer {
    let with = |word: &str, others: &str| if sees { json!([others, word]) } else { json!([others]) };
    let listing = match kind {
        "llama-server" => json!({
            "models": [{"model": "m", "capabilities": with("multimodal", "completion")}],
            "data": [{"id": "m", "owned_by": "llamacpp"}],
        }),
        "OpenRouter" => json!({"data": [{"id": "m", "architecture": {"input_modalities": with("image", "text")}}]}),
        _ => json!({"data": [{"id": "m", "owned_by": "library"}]}),
    };
    let details = json!({"capabilities": with("vision", "completion")});
    MockServer::start(move |request| match request.path.as_str() {
        "/v1/models" => Response::new(200, listing.to_string()),
        "/api/show" if request.json()["model"] == "m" => Response::new(200, details.to_string()),
        _ => openai::says("Seen."),
    })
}

#[test]
fn a_server_that_says_it_cannot_see_is_sent_no_picture() {
    for kind in ["llama-server", "OpenRouter", "Ollama"] {
        let (seeing, blind) = (server_of_kind(kind, true), server_of_kind(kind, false));
        let sandbox = with_server(&seeing, &openai::entry("blind", &blind));
        sandbox.write("a.png", png(4, 3));
        let refusal = run(&sandbox, "ask -m blind -f a.png").expect(1).diagnostic("vision-unavailable");
        assert_has(&refusal, &["blind cannot see", "can see: download it with `sconce pull "]);
        assert!(blind.requests().iter().all(|request| !request.path.contains("completions")), "{kind}");

        run(&sandbox, "ask -m far -f a.png What?").expect(0);
        assert_eq!(sent(&seeing), ["<4×3>What?"], "{kind}");
        assert_has(&run(&sandbox, "ask -c -m blind And?").expect(0).diagnostic("picture-unseen"), &["a.png"]);
        assert_eq!(sent(&blind), ["[A picture was attached here, but you cannot see it.]\n\nWhat?", "Seen.", "And?"]);
        run(&sandbox, "ask -c -m far Again?").expect(0);
        assert_eq!(sent(&seeing)[0], "<4×3>What?");
    }
}
