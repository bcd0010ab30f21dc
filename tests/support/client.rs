//! A client of sconce's own server, which sends exactly the bytes that a test asks for.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::TIMEOUT;

/// The server's address, as `127.0.0.1:PORT`.
#[derive(Clone)]
pub struct Client(pub String);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// The header lines, in lower case.
    pub headers: String,
    pub body: String,
}

impl Client {
    /// Sends `start`, such as `GET /`, and leaves the connection open. `headers` replace the usual ones of their names.
    /// With HTTP/1.0, the body of the answer comes without chunks.
    pub fn open(&self, start: &str, headers: &[&str], body: &[u8]) -> TcpStream {
        let usual = [
            format!("Host: {}", self.0),
            "Content-Type: application/json".into(),
            format!("Content-Length: {}", body.len()),
        ];
        let is_replaced = |line: &&str| headers.iter().any(|own| own.split(':').next() == line.split(':').next());
        let lines = usual.iter().map(String::as_str).filter(|line| !is_replaced(line)).chain(headers.iter().copied());
        let head = lines.fold(format!("{start} HTTP/1.0\r\n"), |head, line| head + line + "\r\n") + "\r\n";
        let mut stream = TcpStream::connect(&self.0).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        // The server may refuse a request before it has read all of it.
        let _ = stream.write_all(&[head.as_bytes(), body].concat());
        stream
    }

    pub fn send(&self, start: &str, headers: &[&str], body: &[u8]) -> Answer {
        self.open(start, headers, body).into()
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send(&format!("POST {path}"), &[], body.to_string().as_bytes())
    }

    /// Starts a streamed request, and returns once the model has begun to read it.
    pub fn start(&self, path: &str, body: &Value) -> TcpStream {
        let mut body = body.clone();
        body["stream"] = true.into();
        let stream = self.open(&format!("POST {path}"), &[], body.to_string().as_bytes());
        stream.peek(&mut [0]).unwrap();
        stream
    }
}

impl From<TcpStream> for Answer {
    fn from(mut stream: TcpStream) -> Self {
        let mut bytes = Vec::new();
        // A server that has left a part of the request unread resets the connection after its answer.
        let _ = stream.read_to_end(&mut bytes);
        let text = String::from_utf8(bytes).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no answer: {text:?}"));
        Self { status: head[9..12].parse().unwrap(), headers: head.to_lowercase(), body: body.to_owned() }
    }
}

impl Answer {
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self:#?}");
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// The code and the message of a refusal, as `code: message`.
    #[track_caller]
    pub fn refusal(&self, status: u16) -> String {
        let error = &self.json(status)["error"];
        assert_ne!(error["hint"].as_str().unwrap(), "");
        format!("{}: {}", error["code"].as_str().unwrap(), error["message"].as_str().unwrap())
    }

    /// The JSON of each server-sent event. An event that has a name is named by its type.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.headers.contains("content-type: text/event-stream"), "{self:#?}");
        let event = |text: &str| {
            let field = |name| text.lines().find_map(|line| line.strip_prefix(name));
            let data: Value = field("data: ").filter(|data| *data != "[DONE]")?.parse().unwrap();
            assert_eq!(field("event: "), data["type"].as_str());
            Some(data)
        };
        self.body.split("\n\n").filter_map(event).collect()
    }
}
