//! Answers that obey a schema.

use serde_json::{Value, json};

use crate::support::openai::says;
use crate::support::{Sandbox, smollm2};
use crate::{open, scripted};

#[test]
fn an_answer_under_a_schema_is_shown_and_saved_as_json_also_after_a_resume() {
    let answer = r#"{"name":"*a* __b__ \"c\", $x^2$","tags":[]}"#;
    let (sandbox, server) = scripted([says(answer), says("*Plain* again.")]);
    let schema = json!({"type": "object", "properties": {"name": {"type": "string"}}});
    sandbox.write("pet.json", schema.to_string());
    let mut chat = open(&sandbox, &["script"]);
    chat.send("/schema nowhere.json").see("error").ctrl('u').run("/schema pet.json").see("· schema pet.json");
    chat.run("A pet?").run("/save answer.json").see("Saved").ctrl('d').exits_with(0);
    assert_eq!(std::fs::read_to_string(sandbox.path("answer.json")).unwrap().trim_end(), answer);
    assert_eq!(server.requests().last().unwrap().json()["response_format"]["json_schema"]["schema"], schema);

    std::fs::remove_file(sandbox.path("pet.json")).unwrap();
    let mut chat = open(&sandbox, &["--continue"]);
    let lines = chat.see("· schema pet.json").lines();
    assert!(lines.iter().any(|line| line.trim() == r#""name": "*a* __b__ \"c\", $x^2$","#), "{lines:#?}");
    chat.run("/schema")
        .see(r#""type": "string""#)
        .run("/schema off")
        .see_no("· schema")
        .run("And?")
        .see("Plain again.");
    assert_eq!(server.requests().last().unwrap().json()["response_format"], Value::Null);
}

#[test]
fn a_local_model_obeys_a_schema() {
    let sandbox = Sandbox::new();
    let properties = json!({"capital": {"enum": ["Paris", "Rome"]}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["capital"], "additionalProperties": false});
    sandbox.write("city.json", schema.to_string());
    let mut chat = open(&sandbox, &[smollm2().to_str().unwrap(), "--threads", "1"]);
    chat.run("/set temperature 0").run("/schema city.json").run("What is the capital of France?");
    chat.see(r#"{ "capital": "Paris" }"#);
}
