//! Which model answers, and when it is loaded and released.

use std::fs;

use serde_json::json;

use super::{CHAT, Served, asking, endless, with, with_models};
use crate::support::client::Answer;
use crate::support::{MockHub, wait_until};
use crate::{assemble, assert_has};

#[test]
fn a_model_is_an_installed_name_and_never_a_path_a_download_or_a_server() {
    let (mut sandbox, hub, far) = (with_models(), MockHub::start(), crate::openai::serve([]));
    let listed = fs::read_to_string(sandbox.path("sconce/models.toml")).unwrap();
    sandbox.online(&hub).write("sconce/models.toml", listed + &crate::openai::entry("far", &far));
    let unlisted = assemble::assemble("qwen3", &sandbox.path("unlisted"));
    let served = Served::start(sandbox, &[]);
    let list = served.send("GET /v1/models", &[], b"").json(200);
    let ids: Vec<_> = list["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap()).collect();
    assert_eq!(ids, ["caller", "greeter", "patcher", "seeing", "thinker", "tiny"]);
    for name in [unlisted.to_str().unwrap(), "unlisted", "./greeter", "owner/name", "smollm2-135m", "far", ""] {
        assert_has(&served.post(CHAT, &asking(name, "Q")).refusal(404), &["model-not-found"]);
    }
    assert!(hub.requests().is_empty() && far.requests().is_empty());
    assert_has(&served.post(CHAT, &asking("greter", "Q")).refusal(404), &["Did you mean greeter?"]);
    assert_eq!(served.says(&asking("Greeter:latest", "Q")), "Hello, world");
    assert_eq!(served.send("GET /v1/models/greeter", &[], b"").json(200)["max_model_len"], 4096);
}

#[test]
fn the_model_of_the_command_line_answers_to_no_name_and_its_path_is_not_shown() {
    let sandbox = with_models();
    fs::rename(sandbox.path("greeter"), sandbox.path("own")).unwrap();
    let served = Served::start(sandbox, &["./own"]);
    assert_eq!(served.post(CHAT, &asking("", "Q")).json(200)["model"], "own");
    assert_eq!(served.says(&asking("thinker", "Q")), "Yes");
    assert_eq!(served.says(&asking("own", "Q")), "Hello, world");
    assert!(!served.send("GET /v1/models", &[], b"").body.contains('/'));
}

#[test]
fn another_name_of_the_first_model_loads_nothing() {
    let sandbox = with_models();
    sandbox.write("sconce/models.toml", "[models.alias]\nsource = '../greeter'");
    let served = Served::start(sandbox, &["./greeter"]);
    served.post(CHAT, &asking("alias", "Q")).json(200);
    assert_eq!(served.log().matches("Loaded").count(), 1);
}

#[test]
fn a_refused_model_and_a_loads_warnings_reach_the_client_and_the_log() {
    let served = Served::new();
    served.sandbox.write("caller/model.safetensors", "cut");
    assert_has(
        &served.post(CHAT, &with(asking("caller", "Q"), json!({"stream": true}))).refusal(400),
        &["file-corrupt"],
    );
    fs::remove_file(served.sandbox.path("greeter/chat_template.jinja")).unwrap();
    for _ in 0..2 {
        assert_has(
            &served.post(CHAT, &asking("greeter", "Q")).json(200)["warnings"].to_string(),
            &["template-missing"],
        );
    }
    assert_has(&served.log(), &["error file-corrupt", "warning template-missing"]);

    let listed = fs::read_to_string(served.sandbox.path("sconce/models.toml")).unwrap();
    served.sandbox.write(
        "sconce/models.toml",
        format!("{listed}[models.far]\nurl = 'http://{}/v1'\nmodel = 'greeter'", served.0),
    );
    served
        .sandbox
        .run(&["ask", "-m", "far", "Q", "--max-tokens", "2", "--json"])
        .expect(0)
        .diagnostic("template-missing");
}

#[test]
fn an_idle_model_is_released_and_comes_back() {
    let served = Served::configured("idle_minutes = 0.001");
    served.says(&asking("greeter", "Q"));
    served.logs("Released greeter");
    assert_eq!(served.says(&asking("greeter", "Q")), "Hello, world");
    assert_eq!(served.log().matches("Loaded greeter").count(), 2);
}

#[test]
fn the_queue_is_bounded_and_a_client_that_leaves_frees_it() {
    let served = Served::new();
    let running = served.start(CHAT, &endless(&served));
    let body = asking("greeter", "Q").to_string();
    let mut waiting: Vec<_> = (0..31).map(|_| served.open(&format!("POST {CHAT}"), &[], body.as_bytes())).collect();
    wait_until("the queue is full", || served.post(CHAT, &json!({})).status == 429);
    assert_has(&served.post("/v1/messages", &json!({})).refusal(429), &["queue-full"]);
    served.send("GET /v1/models", &[], b"").json(200);

    waiting.truncate(3);
    wait_until("those who left have given up their places", || served.post(CHAT, &json!({})).status == 400);
    drop(running);
    for stream in waiting {
        assert_eq!(Answer::from(stream).json(200)["choices"][0]["message"]["content"], "Hello, world");
    }
    assert_has(&served.log(), &["until the client left"]);
}

#[test]
fn a_failure_in_mid_stream_is_an_error_event_and_the_model_is_loaded_again() {
    let served = Served::new();
    let body = endless(&served);
    let input = json!({"model": "endless", "input": "Go", "loop_guard": false, "temperature": 0});
    for (path, body, kind) in [
        (CHAT, &body, None),
        ("/v1/messages", &body, Some("error")),
        ("/v1/responses", &input, Some("response.failed")),
    ] {
        let stream = served.start(path, body);
        let weights =
            fs::OpenOptions::new().write(true).open(served.sandbox.path("endless/model.safetensors")).unwrap();
        weights.set_modified(std::time::SystemTime::now()).unwrap();
        let last = Answer::from(stream).events().pop().unwrap();
        assert_eq!((last["type"].as_str(), &last["error"]["code"]), (kind, &json!("model-changed")));
    }
}
