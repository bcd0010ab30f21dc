//! Servers that are reached by streamable HTTP.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use support::{MockServer, Response, Step, openai};

use crate::*;

fn entry(server: &MockServer, path: &str) -> Value {
    json!({"url": server.url() + path, "headers": {"Authorization": "Bearer ${NO_SUCH_VARIABLE:-top-secret}"}})
}

/// A server whose calls all get this response.
fn calls_get(mock: &Mock, response: Response) -> MockServer {
    let usual = mock.http();
    MockServer::start(move |it| {
        if it.method == "POST" && it.json()["method"] == "tools/call" { response.clone() } else { usual(it) }
    })
}

#[test]
fn a_session_carries_its_headers_and_is_closed() {
    let mock = Mock::new();
    let server = mock.serve_http();
    let mut bench = Bench::with(entry(&server, "/mcp"));
    assert_eq!(bench.done("mock__add", json!({"a": 2, "b": 3})), "5");
    let control = bench.begin("mock__hang", json!({}));
    support::wait_until("the call arrives", || mock.calls().len() == 2);
    control.cancel();
    assert_eq!(bench.finish().status, CallStatus::Cancelled);
    mock.wait_for("notifications/cancelled");
    assert_eq!(bench.diagnostics, []);
    bench.close();
    support::wait_until("the session is closed", || server.requests().iter().any(|it| it.method == "DELETE"));
    for (index, request) in server.requests().iter().enumerate() {
        assert_eq!(request.header("authorization"), Some("Bearer top-secret"));
        assert_eq!(request.header("mcp-session-id"), (index > 0).then_some("session-1"));
        assert_eq!(request.header("mcp-protocol-version"), (index > 0).then_some("2025-06-18"));
    }
}

#[test]
fn an_expired_session_is_renewed_and_the_call_runs_once() {
    let mock = Mock::new();
    let (usual, has_expired) = (mock.http(), AtomicBool::new(false));
    let server = MockServer::start(move |request| {
        let is_call = request.method == "POST" && request.json()["method"] == "tools/call";
        if is_call && !has_expired.swap(true, SeqCst) { Response::new(404, "") } else { usual(request) }
    });
    assert_eq!(Bench::with(entry(&server, "/mcp")).done("mock__echo", json!({"text": "hi"})), "hi");
    assert_eq!(mock.calls().len(), 1);
}

#[test]
fn a_redirect_is_named_and_not_followed() {
    let elsewhere = Mock::new().serve_http();
    let location = elsewhere.url() + "/mcp?key=top-secret";
    let server = MockServer::start(move |_| Response::new(307, "").with("location", &location));
    let told = Bench::with(entry(&server, "/mcp")).failure();
    assert_has(&told, &[&format!("redirects to {}/mcp.", elsewhere.url())]);
    assert_eq!(elsewhere.requests().len(), 0);
}

#[test]
fn a_refusal_is_explained_without_secrets() {
    let challenge = Response::new(401, "").with("www-authenticate", "Bearer resource_metadata=\"/.well-known/x\"");
    let server = MockServer::start(move |_| challenge.clone());
    assert_has(&Bench::with(json!({"url": server.url()})).failure(), &["OAuth", "mcp-remote"]);
    for (response, path, expected) in [
        (Response::new(401, "top-secret is not valid"), "/mcp", "401 Unauthorized: [hidden] is not valid."),
        (Response::new(500, "at /mcp?k=query-secret"), "/mcp?k=query-secret", "at /mcp?k=[hidden]"),
        (Response::new(400, "Bad tenant"), "/mcp", "Bad tenant"),
        (Response::new(405, ""), "/sse", "old HTTP+SSE transport"),
        (Response::new(200, "<html>").with("content-type", "text/html"), "/", "not MCP (text/html)"),
    ] {
        let server = MockServer::start(move |_| response.clone());
        let mut bench = Bench::with(entry(&server, path));
        let told = bench.failure();
        assert_has(&told, &[expected]);
        assert!(!format!("{told} {:?}", bench.servers).contains("-secret"), "{told}");
    }
}

#[test]
fn a_call_that_breaks_off_fails_and_is_not_repeated() {
    for (response, expected) in [(openai::stream([]), "closed the connection"), (Response::new(502, "Down"), "Down")] {
        let server = calls_get(&Mock::new(), response);
        let mut bench = Bench::with(entry(&server, "/mcp"));
        assert_has(&bench.failed("mock__echo", json!({})), &[expected]);
        assert_has(&bench.told(Code::ToolServerFailed), &[expected]);
        let calls =
            server.requests().into_iter().filter(|it| it.method == "POST" && it.json()["method"] == "tools/call");
        assert_eq!((calls.count(), &bench.server("mock").state), (1, &ServerState::Ready));
    }
}

#[test]
fn an_endless_event_or_a_flood_ends_the_server() {
    for (piece, expected) in
        [("data: ".repeat(200_000), "over 16 MB"), ("event: ping\ndata: x\n\n".repeat(2000), "flood")]
    {
        let server = calls_get(&Mock::new(), openai::stream(vec![Step::send(piece); 100]));
        let mut bench = Bench::with(entry(&server, "/mcp"));
        bench.failed("mock__echo", json!({}));
        assert_has(&bench.failure(), &[expected]);
    }
}
