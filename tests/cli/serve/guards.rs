//! Who may use the server, what they may send, and what it keeps of that.

use serde_json::json;

use super::{CHAT, MESSAGES, Served, asking, with, with_models};
use crate::assert_has;

#[test]
fn a_foreign_host_or_origin_is_refused_before_routing() {
    let served = Served::configured("origins = ['http://localhost:3000/']\nhosts = ['desk.local']");
    for host in ["localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:80", "desk.local:11435"] {
        served.send("GET /v1/models", &[&format!("Host: {host}")], b"").json(200);
    }
    for host in ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "192.168.1.2", "0.0.0.0", ""] {
        for start in ["GET /v1/models", "GET /health", "POST /nothing", "OPTIONS /v1/messages"] {
            assert_has(
                &served.send(start, &[&format!("Host: {host}")], b"").refusal(403),
                &["access-denied: Host", "`hosts`"],
            );
        }
    }
    let body = asking("greeter", "Q").to_string();
    for origin in ["https://evil.example", "null", "http://localhost:3001", "http://localhost:3000.evil.example"] {
        for method in ["POST", "OPTIONS"] {
            let answer = served.send(&format!("{method} {CHAT}"), &[&format!("Origin: {origin}")], body.as_bytes());
            assert_has(&answer.refusal(403), &["access-denied: Origin", origin]);
            assert!(!answer.headers.contains("access-control"));
        }
    }
    let listed = ["Origin: http://localhost:3000", "Access-Control-Request-Headers: authorization"];
    let preflight = served.send(&format!("OPTIONS {CHAT}"), &listed, b"");
    assert_has(&preflight.headers, &[" 204 ", "allow-origin: http://localhost:3000", "allow-headers: authorization"]);
    assert_has(&served.send(&format!("POST {CHAT}"), &listed, body.as_bytes()).headers, &[" 200 ", "allow-origin"]);
    // A page may send a form's type without a preflight.
    served.send(&format!("POST {CHAT}"), &["Content-Type: text/plain"], body.as_bytes()).refusal(415);
}

#[test]
fn any_address_but_loopback_needs_a_key_and_a_key_guards_every_route() {
    let mut sandbox = with_models();
    for key in ["", "short"] {
        let refused = sandbox.set("SCONCE_API_KEY", key).run(&["serve", "--host", "0.0.0.0", "--port", "0"]).expect(1);
        assert_has(&refused.stderr, &["serve-failed", "SCONCE_API_KEY"]);
    }
    sandbox.set("SCONCE_API_KEY", "0123456789abcdef\n");
    let served = Served::start(sandbox, &[]);
    for start in ["GET /v1/models", "GET /", "POST /nothing", "OPTIONS /v1/models", "POST /v1/messages/count_tokens"] {
        for headers in [&[][..], &["Authorization: Bearer 0123456789abcde"], &["x-api-key: "]] {
            assert_has(&served.send(start, headers, b"").refusal(401), &["access-denied"]);
        }
    }
    for header in ["Authorization: bearer 0123456789abcdef", "x-api-key: 0123456789abcdef"] {
        served.send("GET /v1/models", &[header], b"").json(200);
    }
    assert!(!served.log().contains("0123456789"));
    let port = served.0.rsplit(':').next().unwrap();
    assert_has(&served.sandbox.run(&["serve", "--port", port]).expect(1).stderr, &["serve-failed", "in use"]);
}

#[test]
fn bodies_and_headers_have_limits() {
    let served = Served::new();
    let post = |headers: &[&str], body: &[u8]| served.send(&format!("POST {CHAT}"), headers, body);
    assert_has(&post(&["Content-Length: 32000001"], b"").refusal(413), &["32 MB"]);
    let zeros = format!(r#"{{"metadata": [{}0]}}"#, "0,".repeat(1_000_000));
    assert_has(&post(&[], zeros.as_bytes()).refusal(413), &["1,000,000 JSON values"]);
    assert_has(&post(&[], format!(r#"{{"a": {}"#, "[".repeat(100_000)).as_bytes()).refusal(400), &["recursion"]);
    assert_eq!(post(&[&format!("X-Long: {}", "a".repeat(70_000))], b"").status, 431);
    assert_has(&post(&[], b"{\"model\": \"\xff\"}").refusal(400), &["UTF-8"]);
    post(&[], format!("\u{feff}{}\r\n", asking("greeter", "Q")).as_bytes()).json(200);
}

#[test]
fn a_picture_is_never_fetched_or_opened() {
    let (served, bait) = (Served::new(), crate::openai::serve([]));
    let file = served.sandbox.write("secret.png", crate::pictures::png(8, 8)).display().to_string();
    for url in [bait.url().to_owned(), format!("file://{file}"), file] {
        let parts = [
            (CHAT, json!({"type": "image_url", "image_url": {"url": url}})),
            (MESSAGES, json!({"type": "image", "source": {"type": "url", "url": url}})),
        ];
        for (path, part) in parts {
            let body = with(asking("seeing", ""), json!({"messages": [{"role": "user", "content": [part]}]}));
            assert_has(&served.post(path, &body).refusal(400), &["messages[0].content[0]", "not a data: URL"]);
        }
    }
    assert!(bait.requests().is_empty());
}

#[test]
fn prompts_are_neither_logged_nor_stored() {
    let served = Served::new();
    served.sandbox.write("thinker/chat_template.jinja", "{{ messages[-1].content }}:");
    let secret = "Rumpelstiltskin";
    let two = json!({"messages": [{"role": "system", "content": secret}, {"role": "user", "content": "Q"}]});
    let dropped = served.post(CHAT, &with(asking("thinker", ""), two)).json(200);
    assert_has(&dropped["warnings"].to_string(), &["text-dropped", secret]);
    assert_has(&served.post(CHAT, &with(asking("greeter", secret), json!({"seed": secret}))).refusal(400), &[secret]);
    served.says(&asking("greeter", secret));
    served.logs("greeter · read");
    assert_has(&served.log(), &["warning text-dropped", "error input-invalid", "refused with 400"]);
    assert!(!served.log().contains(secret) && !served.log().contains("Hello"), "{}", served.log());
    assert_eq!(served.sandbox.files_holding(secret), Vec::<String>::new());
}
