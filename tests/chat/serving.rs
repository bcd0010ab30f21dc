//! `/serve`: a client and the user share one model.

use std::net::TcpStream;

use sconce_assemble::scripted::write_saying;
use serde_json::{Value, json};

use crate::open;
use crate::support::Sandbox;
use crate::support::client::Client;
use crate::support::pty::Pty;

const CHAT: &str = "/v1/chat/completions";
const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}:";

fn serving(sandbox: &Sandbox) -> (Pty, Client) {
    write_saying(&sandbox.path("greeter"), TEMPLATE, &[":~Hello~,~ world", "!~a~b~a"]);
    write_saying(&sandbox.path("other"), TEMPLATE, &[":~Good~bye"]);
    let config = std::fs::read_to_string(sandbox.path("greeter/config.json")).unwrap();
    sandbox.write("greeter/config.json", config.replace("4096", "1000000"));
    let mut chat = open(sandbox, &["./greeter", "--threads", "1", "--context", "1000000"]);
    let screen = chat.run("/serve 0").see("serving :").lines().join("\n");
    let port: String = screen.split("serving :").nth(1).unwrap().chars().take_while(char::is_ascii_digit).collect();
    (chat, Client(format!("127.0.0.1:{port}")))
}

fn asking(model: &str, text: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0})
}

#[test]
fn clients_get_the_loaded_model_and_nothing_of_theirs_is_stored() {
    let sandbox = Sandbox::new();
    let (mut chat, client) = serving(&sandbox);
    let answer = |model| client.post(CHAT, &asking(model, "Rumpelstiltskin")).json(200);
    chat.run("/set temperature 0").run("Rumpel").see("Hello, world");
    let first = answer("greeter");
    assert_eq!(first["choices"][0]["message"]["content"], "Hello, world");
    assert_eq!(first["usage"]["prompt_tokens_details"]["cached_tokens"], 0, "the user's cache is not the clients'");
    assert!(client.post(CHAT, &asking("other", "Q")).refusal(404).contains("which is greeter"));
    chat.see("a client of /serve, other");

    chat.run("/model ./other").run("Again").see("Goodbye");
    assert_eq!(answer("other")["choices"][0]["message"]["content"], "Goodbye");
    chat.run("/serve off").see("no longer shared");
    crate::support::wait_until("the port is closed", || TcpStream::connect(&client.0).is_err());
    assert!(!chat.lines().join("\n").contains("serving :"));
    assert_eq!(sandbox.files_holding("stiltskin"), Vec::<String>::new());
}

#[test]
fn the_user_can_stop_waiting_behind_a_client_and_can_stop_the_client() {
    let sandbox = Sandbox::new();
    let (mut chat, client) = serving(&sandbox);
    let endless = json!({"prompt": "!", "max_tokens": -1, "temperature": 0, "loop_guard": false});
    let _running = client.start("/v1/completions", &endless);
    chat.see("(1 request)").run("/set temperature 0").send("Hi").see("waiting for another program's request");
    chat.press("\x1b").see_no("waiting for another").see_no("stopping").see("(1 request)");
    chat.run("/serve off").run("Hi again").see("Hello, world");
}
