//! Servers that others wrote: `server.py` on the official Python SDK, and MCP's reference server for time.
//!
//! `SCONCE_TEST_PYTHON` names a Python that has the group `mcp` of `pyproject.toml`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::*;

const SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/server.py");

fn python() -> String {
    std::env::var("SCONCE_TEST_PYTHON").expect("SCONCE_TEST_PYTHON names a Python")
}

fn exercise(entry: Value, version: &str) {
    let mut bench = Bench::with(entry);
    assert_eq!(bench.diagnostics, []);
    assert_eq!(bench.done("mock__version", json!({})), version);
    assert_eq!(bench.done("mock__add", json!({"a": 2, "b": 3})), "5");
    assert_has(&bench.failed("mock__add", json!({"a": "two", "b": 3})), &["integer"]);
    let forecast: Value = serde_json::from_str(&bench.done("mock__forecast", json!({"city": "Zürich"}))).unwrap();
    assert_eq!(forecast, json!({"city": "Zürich", "degrees": 21}));
    assert_has(&bench.done("mock__picture", json!({})), &["left out", "image/png"]);
    bench.told(Code::ToolIgnored);

    let started = bench.sandbox.path("started");
    let control = bench.begin("mock__wait", json!({"marker": started}));
    support::wait_until("the call has started", || started.exists());
    control.cancel();
    assert_eq!(bench.finish().status, CallStatus::Cancelled);
    // Without the handshake, an HTTP server learns of it only when it next writes, which takes this one half a minute.
    if version < "2026" {
        support::wait_until("the server has stopped the call", || !started.exists());
    }

    bench.done("mock__grow", json!({}));
    bench.until(|bench| bench.offered().contains(&"mock__late".to_owned()));
    assert_eq!(bench.diagnostics, []);
    bench.close();
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
#[ignore = "needs Python"]
fn the_python_sdk_over_stdio() {
    exercise(json!({"command": python(), "args": [SERVER, "stdio"]}), "2025-11-25");
}

#[test]
#[ignore = "needs Python"]
fn the_python_sdk_over_http_with_and_without_the_handshake() {
    for (mode, version) in [("http", "2025-11-25"), ("http-without-handshake", "2026-07-28")] {
        let mut server = Running(Command::new(python()).args([SERVER, mode]).stdout(Stdio::piped()).spawn().unwrap());
        let url = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        exercise(json!({"type": "http", "url": url}), version);
    }
}

#[test]
#[ignore = "needs Python"]
fn the_reference_server_for_time() {
    let mut bench =
        Bench::with(json!({"command": python(), "args": ["-m", "mcp_server_time", "--local-timezone=UTC"]}));
    assert_eq!(bench.offered(), ["mock__get_current_time", "mock__convert_time"], "{:?}", bench.diagnostics);
    let noon = json!({"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Kolkata"});
    assert_has(&bench.done("mock__convert_time", noon), &["T17:30:00+05:30"]);
    assert_has(&bench.failed("mock__get_current_time", json!({"timezone": "Mars/Olympus"})), &["Mars/Olympus"]);
}
