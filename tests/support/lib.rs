//! What the tests of the real binary share: a home of their own, a terminal, a real model, and servers on loopback.
#![cfg(unix)]

pub mod client;
pub mod documents;
mod http;
mod hub;
pub mod mcp;
pub mod openai;
#[cfg(target_os = "linux")]
pub mod process;
pub mod pty;
mod sandbox;
pub mod seed;
#[cfg(target_os = "linux")]
pub mod usage;

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

pub use http::{Gate, MockServer, Request, Response, Step};
pub use hub::{COMMIT, MockHub, etag};
pub use sandbox::{Finished, Sandbox};

/// The longest wait for anything. Only a test that has already failed waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// The path of the program under test. `SCONCE_UNDER_TEST` turns the tests on another build, such as an installed one.
pub fn program() -> &'static str {
    static PATH: OnceLock<String> = OnceLock::new();
    PATH.get_or_init(|| {
        let named = ["SCONCE_UNDER_TEST", "CARGO_BIN_EXE_sconce"].into_iter().find_map(|name| std::env::var(name).ok());
        named.expect("Cargo runs the tests, or SCONCE_UNDER_TEST names the program")
    })
}

/// The folder of the real SmolLM2-135M-Instruct in the user's Hugging Face cache, downloaded if it is not there.
pub fn smollm2() -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| published("HuggingFaceTB/SmolLM2-135M-Instruct")).clone()
}

/// The folder of the real SmolVLM-256M-Instruct, likewise.
pub fn smolvlm() -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| published("HuggingFaceTB/SmolVLM-256M-Instruct")).clone()
}

fn published(id: &str) -> PathBuf {
    let pull = |offline: &str| {
        let home = Sandbox::new();
        let mut command = Command::new(program());
        command.args(["pull", id]);
        Finished::from(command.env("SCONCE_HOME", home.home()).env("HF_HUB_OFFLINE", offline).output().unwrap())
    };
    let cached = Some(pull("1")).filter(|run| run.status == 0 && has_tokenizer(run.stdout.trim_end()));
    cached.unwrap_or_else(|| pull("0")).expect(0).stdout.trim_end().into()
}

fn has_tokenizer(folder: &str) -> bool {
    PathBuf::from(folder).join("tokenizer.json").exists()
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
