//! `sconce serve`, as its clients meet it on loopback.

mod apis;
mod caches;
#[cfg(target_os = "linux")]
mod endurance;
mod guards;
mod models;
mod refusals;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::process::Child;

use serde_json::{Value, json};

use crate::assemble::{self, scripted};
use crate::support::client::Client;
use crate::support::{Sandbox, wait_until};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

const TEMPLATE: &str = "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
    {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
    <|im_end|>{% endfor %}<|im_start|>assistant:";

/// The models that recite a script, whatever they are asked.
const SCRIPTS: [(&str, &str); 4] = [
    ("greeter", ":~Hello~,~ world"),
    ("thinker", ":~<think>~Hm~</think>~Yes"),
    ("caller", ":~So~<tool_call>~\n{\"name\": \"add\", ~\"arguments\": {\"a\": 1}}\n~</tool_call>"),
    ("patcher", ":~<tool_call>~\n{\"name\": \"files__patch\", ~\"arguments\": {\"input\": \"+x\"}}\n~</tool_call>"),
];

/// A sandbox with the scripted models, `tiny`, whose random replies depend on all of the prompt, and `seeing`.
fn with_models() -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, script) in SCRIPTS {
        // Reasoning that is closed for the model ends in a line break.
        scripted::write_saying(&sandbox.path(name), TEMPLATE, &[script, "\n~Yes"]);
    }
    assemble::assemble("qwen3", &sandbox.path("tiny"));
    sandbox.write("tiny/chat_template.jinja", TEMPLATE);
    assemble::assemble(&assemble::vision_case("qwen3_vl"), &sandbox.path("seeing"));
    let names = SCRIPTS.iter().map(|(name, _)| *name).chain(["tiny", "seeing"]);
    let entry = |name| format!("[models.{name}]\nsource = '../{name}'\ntemperature = 0\nthreads = 1\n");
    sandbox.write("sconce/models.toml", names.map(entry).collect::<String>());
    sandbox
}

/// A running `sconce serve`.
struct Served {
    client: Client,
    child: Child,
    sandbox: Sandbox,
}

impl Served {
    fn start(sandbox: Sandbox, arguments: &[&str]) -> Self {
        let mut command = sandbox.command(&[&["serve", "--port", "0"], arguments].concat());
        let mut child = command.stderr(File::create(sandbox.path("log")).unwrap()).spawn().unwrap();
        let mut url = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut url).unwrap();
        let address = url.strip_prefix("http://").and_then(|rest| rest.strip_suffix("/v1\n"));
        let served = Self { client: Client(address.unwrap_or_default().to_owned()), child, sandbox };
        assert!(address.is_some(), "{}", served.log());
        served
    }

    fn new() -> Self {
        Self::start(with_models(), &[])
    }

    /// With these lines under `[serve]` in `config.toml`.
    fn configured(lines: &str) -> Self {
        let sandbox = with_models();
        sandbox.write("sconce/config.toml", format!("[serve]\n{lines}"));
        Self::start(sandbox, &[])
    }

    fn log(&self) -> String {
        fs::read_to_string(self.sandbox.path("log")).unwrap()
    }

    #[track_caller]
    fn logs(&self, text: &str) {
        wait_until(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    /// The answer of a chat completion.
    #[track_caller]
    fn says(&self, body: &Value) -> String {
        self.post(CHAT, body).json(200)["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
    }
}

impl Deref for Served {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// `body`, with the fields of `more` added or replaced.
fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

/// A short request that suits Chat Completions and Messages.
fn asking(model: &str, text: &str) -> Value {
    json!({"model": model, "messages": [user(text)], "max_tokens": 12})
}

/// A request that keeps the model busy until its client leaves.
fn endless(served: &Served) -> Value {
    scripted::write_saying(&served.sandbox.path("endless"), TEMPLATE, &[":~a~b~a"]);
    let config = fs::read_to_string(served.sandbox.path("endless/config.json")).unwrap();
    served.sandbox.write("endless/config.json", config.replace("4096", "1000000"));
    let listed = fs::read_to_string(served.sandbox.path("sconce/models.toml")).unwrap();
    served.sandbox.write(
        "sconce/models.toml",
        listed + "[models.endless]\nsource = '../endless'\ncontext = 1000000\nthreads = 1\n",
    );
    json!({"model": "endless", "messages": [user("Go")], "temperature": 0, "loop_guard": false})
}

#[test]
#[ignore = "needs a Python with the openai and anthropic packages at SCONCE_TEST_PYTHON, as .ci/run installs it"]
fn official_python_packages_are_served() {
    let served = Served::new();
    let mut command = std::process::Command::new(std::env::var("SCONCE_TEST_PYTHON").expect("it is not set"));
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/official_packages.py"));
    let status = command.env("SCONCE_URL", format!("http://{}", served.0)).env("NO_PROXY", "*").status().unwrap();
    assert!(status.success(), "{}", served.log());
}
