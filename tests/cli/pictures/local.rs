//! Pictures for the tiny models that can see, and for one that cannot.

use std::fs;

use serde_json::{Value, json};

use super::{file_in, image_part, png, run};
use crate::assemble::{assemble, expected, vision_case};
use crate::support::Sandbox;
use crate::{assert_has, with_tiny};

/// A sandbox with the text model `tiny`, and with `eye`, which can see. `m.json` is the case's own conversation.
fn with_eye(case: &str) -> Sandbox {
    let sandbox = with_tiny();
    assemble(&vision_case(case), &sandbox.path("eye"));
    sandbox.write("m.json", fs::read(vision_case("messages.json")).unwrap());
    sandbox.write("sconce/models.toml", "[models.eye]\nsource = '../eye'\nmax_tokens = 2\nthreads = 1");
    sandbox
}

#[test]
fn image_parts_give_the_prompt_and_the_sizes_that_transformers_does() {
    let (sandbox, expected) = (with_eye("qwen3_5"), expected(&vision_case("qwen3_5")));
    assert_eq!(run(&sandbox, "ask -m eye --messages m.json --dry-run").expect(0).json()["tokens"], expected["tokens"]);
    let asked = run(&sandbox, "ask -m eye --messages m.json").expect(0);
    assert_eq!(asked.json()["usage"]["prompt_tokens"], expected["tokens"].as_array().unwrap().len());
    // The case merges patches into cells of 8×8 pixels, and puts a marker on each side of a picture.
    for (index, view) in expected["views"].as_array().unwrap().iter().enumerate() {
        let [width, height] = ["width", "height"].map(|side| view[side].as_u64().unwrap());
        let tokens = width * height / 64 + 2;
        assert_eq!(
            asked.json()["pictures"][index]["seen"],
            json!({"width": width, "height": height, "tokens": tokens})
        );
        assert_has(&asked.stderr, &[&format!("seen as {width}×{height} · {tokens} tokens")]);
    }
}

#[test]
fn a_file_is_asked_about_as_an_image_part_is() {
    let sandbox = with_eye("idefics3");
    let messages: Value = serde_json::from_slice(&fs::read(sandbox.path("m.json")).unwrap()).unwrap();
    sandbox.write("a.png", file_in(&messages[2]["content"][0]).1);
    sandbox.write("last.json", json!([messages[2]]).to_string());
    let ask = |arguments: &[&str]| {
        let json =
            sandbox.run(&[&["ask", "-m", "eye", "--temperature", "0", "--json"], arguments].concat()).expect(0).json();
        (
            json["content"].clone(),
            json["usage"]["prompt_tokens"].as_u64().unwrap(),
            json["pictures"][0]["seen"]["tokens"].as_u64().unwrap(),
        )
    };
    let normal = ask(&["-f", "a.png", "And now?"]);
    assert_eq!(normal, ask(&["--messages", "last.json"]));
    let low = ask(&["-f", "a.png", "And now?", "--picture-detail", "low"]);
    assert!(low.2 < normal.2);
    assert_eq!(normal.1 - low.1, normal.2 - low.2);
    let refusal = run(&sandbox, &format!("ask -m eye -f a.png --context {}", normal.2)).expect(1);
    assert_has(&refusal.diagnostic("context-exceeded"), &["a.png", "--picture-detail low"]);
}

#[test]
fn a_model_that_cannot_see_refuses_a_new_picture_and_is_told_of_an_earlier_one() {
    let sandbox = with_eye("idefics3");
    sandbox.write("a.png", png(20, 20));
    for line in ["-f a.png", "-f a.png --dry-run", "--messages m.json", "--messages m.json Well?"] {
        let refusal = run(&sandbox, &format!("ask -m tiny {line}")).expect(1).diagnostic("vision-unavailable");
        assert_has(&refusal, &["tiny cannot see", "`-m eye`"]);
    }
    let earlier =
        json!([{"role": "user", "content": [image_part(&png(20, 20))]}, {"role": "assistant", "content": "Red."}]);
    sandbox.write("earlier.json", earlier.to_string());
    let asked = run(&sandbox, "ask -m tiny --messages earlier.json And? --max-tokens 1").expect(0);
    assert_has(&asked.diagnostic("picture-unseen"), &["picture 1 of message 1"]);
    run(&sandbox, "ask -m eye -f a.png What?").expect(0);
    let asked = run(&sandbox, "ask -c -m tiny And? --dry-run").expect(0);
    assert_has(asked.json()["prompt"].as_str().unwrap(), &["you cannot see it.]\n\nWhat?"]);
    let asked = run(&sandbox, "ask -c -m tiny And? --max-tokens 2").expect(0);
    assert_has(&asked.diagnostic("picture-unseen"), &["a.png", "`-m eye`"]);
}
