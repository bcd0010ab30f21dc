//! A reply as the APIs see it, and what each of them must be able to write of it.

use std::fmt::Write;
use std::hash::{BuildHasher, RandomState};

use sconce_protocol::{Diagnostic, FinishReason, TokenChoice, ToolCall, Usage};
use serde_json::{Value, json};

use crate::serve::refusal::Refusal;

pub struct Reply {
    /// The random part of the ids of the reply and of its blocks.
    pub id: String,
    pub created: i64,
    pub model: String,
    pub blocks: Vec<Block>,
    pub warnings: Vec<Diagnostic>,
    pub finish_reason: FinishReason,
    pub usage: Usage,
}

/// A stretch of a reply, or the next piece of one.
pub enum Block {
    Reasoning(String),
    /// A text of the answer, with its tokens if logprobs are wanted.
    Text(String, Vec<TokenChoice>),
    /// A call comes whole, so that a client never gets the start of one that turns out broken.
    Call(ToolCall),
}

impl Reply {
    pub fn new(model: String) -> Self {
        Self {
            id: format!("{:016x}", RandomState::new().hash_one(())),
            created: jiff::Timestamp::now().as_second(),
            model,
            blocks: Vec::new(),
            warnings: Vec::new(),
            finish_reason: FinishReason::Stop,
            usage: Usage::default(),
        }
    }

    /// The block that is being written, and its index.
    pub fn last(&self) -> (usize, &Block) {
        (self.blocks.len() - 1, &self.blocks[self.blocks.len() - 1])
    }

    /// The answer, and its tokens.
    pub fn answer(&self) -> (String, Vec<TokenChoice>) {
        let (mut answer, mut all) = (String::new(), Vec::new());
        for block in &self.blocks {
            if let Block::Text(text, tokens) = block {
                answer += text;
                all.extend_from_slice(tokens);
            }
        }
        (answer, all)
    }

    /// Returns `object` with the reply's warnings, if it has any.
    pub fn with_warnings(&self, mut object: Value) -> Value {
        if !self.warnings.is_empty() {
            object["warnings"] = json!(self.warnings);
        }
        object
    }
}

impl Block {
    pub fn goes_on_with(&self, piece: &Self) -> bool {
        matches!((self, piece), (Self::Reasoning(_), Self::Reasoning(_)) | (Self::Text(..), Self::Text(..)))
    }

    /// The block that this piece starts, without its text.
    pub fn emptied(&self) -> Self {
        match self {
            Self::Reasoning(_) => Self::Reasoning(String::new()),
            Self::Text(..) => Self::Text(String::new(), Vec::new()),
            Self::Call(call) => Self::Call(call.clone()),
        }
    }

    pub fn append(&mut self, piece: Self) {
        match (self, piece) {
            (Self::Reasoning(text), Self::Reasoning(more)) => *text += &more,
            (Self::Text(text, tokens), Self::Text(more, more_tokens)) => {
                *text += &more;
                tokens.extend(more_tokens);
            }
            _ => {}
        }
    }
}

/// Writes a reply in one API's shape. A stream is `begin`; `open`, some `delta`s and `close` for each block, which is
/// then the reply's last; and `end` or `fail`.
pub trait Output: Send {
    fn whole(&self, reply: &Reply) -> Value;

    fn begin(&mut self, _reply: &Reply, _stream: &mut Sse) {}

    fn open(&mut self, _reply: &Reply, _stream: &mut Sse) {}

    fn delta(&mut self, reply: &Reply, piece: &Block, stream: &mut Sse);

    fn close(&mut self, _reply: &Reply, _stream: &mut Sse) {}

    fn end(&mut self, reply: &Reply, stream: &mut Sse);

    fn fail(&mut self, _reply: &Reply, refusal: &Refusal, stream: &mut Sse) {
        stream.data(json!({"error": refusal.for_openai()}));
    }

    fn keep_alive(&mut self, _reply: &Reply, stream: &mut Sse) {
        stream.0 += ": working\n\n";
    }
}

/// Server-sent events that wait to be sent.
#[derive(Default)]
pub struct Sse(String);

impl Sse {
    /// Adds an event without a name. `data` must be one line, as JSON is.
    pub fn data(&mut self, data: impl std::fmt::Display) {
        let _ = write!(self.0, "data: {data}\n\n");
    }

    /// Adds an event that is named by its `type`.
    pub fn named(&mut self, event: Value) {
        let _ = writeln!(self.0, "event: {}", event["type"].as_str().unwrap_or_default());
        self.data(event);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self) -> Option<String> {
        (!self.is_empty()).then(|| std::mem::take(&mut self.0))
    }
}
