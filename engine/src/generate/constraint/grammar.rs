//! The grammar of what a request allows in a reply, apart from the text of its reasoning.

use llguidance::Matcher;
use serde_json::Value;

use super::calls::{self, Callable};
use super::lark::{ANY_TEXT, Lark, MAYBE_SPACE, NO_TEXT, sequence};
use super::schema::{Schema, Types};
use super::vocabulary::{Span, Vocabulary};
use crate::text::calls::{CallFormat, Piece, Place};
use crate::text::{ReasoningFormat, Tokenizer};

/// llguidance recurses over a schema's definitions and properties, with large frames.
const STACK_BYTES: usize = 64 << 20;

/// Where in a reply a grammar begins.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// Where the reply does. If the model opens its reasoning, the grammar allows any text.
    Reply { may_reason: bool },
    /// After the marker that closes the reasoning.
    AfterReasoning,
    /// In the answer, past any header.
    Answer,
    /// At the marker of the calls.
    Calls,
}

pub struct Grammar<'a> {
    pub tokenizer: &'a Tokenizer,
    pub reasoning: ReasoningFormat,
    /// The schema of the answer. Without one, the grammar allows only calls.
    pub answer: Option<Value>,
    pub call_format: Option<&'static CallFormat>,
    pub tools: Vec<Callable<'a>>,
    pub single_call: bool,
}

impl Grammar<'_> {
    pub fn compile(&mut self, vocabulary: &Vocabulary, start: Start) -> Result<Matcher, String> {
        with_large_stack(|| {
            let first = vocabulary.compile(self.write(vocabulary, start));
            let (Err(_), Some(format)) = (&first, self.call_format) else { return first };
            // One tool's schema must not cost the others theirs.
            let tokenizer = self.tokenizer;
            let spans = splitter(|marker| vocabulary.spans(tokenizer, marker));
            for tool in &mut self.tools {
                let mut lark = Lark::new(&spans);
                let alone = calls::write(&mut lark, format, std::slice::from_mut(tool), true);
                if let Err(cause) = vocabulary.compile(lark.finish(&alone)) {
                    tool.fault.get_or_insert(format!("cannot be compiled: {cause}"));
                }
            }
            vocabulary.compile(self.write(vocabulary, start))
        })
    }

    fn write(&mut self, vocabulary: &Vocabulary, start: Start) -> String {
        let tokenizer = self.tokenizer;
        let spans = splitter(|marker| vocabulary.spans(tokenizer, marker));
        let mut lark = Lark::new(&spans);
        let format = self.call_format.filter(|_| !self.tools.is_empty());
        let calls = format.map(|format| calls::write(&mut lark, format, &mut self.tools, self.single_call));
        let calls = calls.map(|calls| format!("{calls} {MAYBE_SPACE}"));
        if start == Start::Calls {
            return lark.finish(&calls.unwrap_or(NO_TEXT.into()));
        }

        let answer_opening = if start == Start::Answer { "" } else { self.reasoning.answer_opening() };
        let mut choices = Vec::new();
        if let Some(schema) = self.answer.clone() {
            let recipient = match self.call_format.map(|format| (format.place, format.marker)) {
                Some((Place::Recipient(user), marker)) if matches!(start, Start::Reply { .. }) => {
                    format!("{} {}", lark.exact(marker), lark.exact(user))
                }
                _ => String::new(),
            };
            choices.push(format!("{} {recipient} {}", lark.exact(answer_opening), lark.json(schema)));
        }
        if let (Some(format), Some(calls)) = (format, calls) {
            choices.push(format!("{} {calls}", before_calls(&lark, format, answer_opening)));
        }
        if start == (Start::Reply { may_reason: true }) {
            choices.push(open_ended(&mut lark, self.reasoning.open()));
        }
        let next_turn = if start == Start::AfterReasoning { self.reasoning.next_turn() } else { "" };
        let start = format!("{} {MAYBE_SPACE} ({})", lark.exact(next_turn), choices.join(" | "));
        lark.finish(&start)
    }
}

/// What may stand between the start of a message and the marker of its calls.
fn before_calls(lark: &Lark<'_>, format: &CallFormat, answer_opening: &str) -> String {
    let channels =
        format.call.iter().find_map(|piece| if let Piece::OneOf(texts) = piece { Some(*texts) } else { None });
    match (format.place, channels) {
        // The channel may come before the recipient as well as after it.
        (Place::Header, Some(channels)) => {
            let channels = channels.iter().filter(|it| !it.is_empty()).map(|it| lark.marker(&format!("{it} ")));
            format!("({})?", channels.collect::<Vec<_>>().join(" | "))
        }
        _ if answer_opening.is_empty() => String::new(),
        _ => format!("({})?", lark.exact(answer_opening)),
    }
}

/// A marker, and whatever else the token that ends it may hold.
fn open_ended(lark: &mut Lark<'_>, marker: &str) -> String {
    let spans = lark.spans(marker);
    match spans.split_last() {
        Some((last @ Span::Text(_), before)) => {
            let end = lark.terminal(format!("{} {ANY_TEXT}", sequence(std::slice::from_ref(last))));
            format!("{} {end}", sequence(before))
        }
        _ => sequence(&spans),
    }
}

/// Reads an answer's schema for llguidance. The error is what is wrong with it, as sentences.
pub fn answer_schema(schema: &Value) -> Result<Value, Vec<String>> {
    with_large_stack(|| {
        let schema = Schema::read(schema).map_err(|fault| vec![format!("The schema {fault}")])?;
        if !schema.unenforced.is_empty() {
            return Err(schema.unenforced.iter().map(ToString::to_string).collect());
        }
        let schema = schema.standalone(&schema.root, Types::ALL);
        let spans = splitter(|marker| vec![Span::Text(marker)]);
        let mut lark = Lark::new(&spans);
        let start = lark.json(schema.clone());
        match Vocabulary::of_bytes().and_then(|bytes| bytes.compile(lark.finish(&start))) {
            Ok(_) => Ok(schema),
            Err(cause) => Err(vec![format!("The schema cannot be compiled: {cause}")]),
        }
    })
}

/// Gives a closure the lifetimes that [`Lark::new`] needs.
fn splitter<F: for<'t> Fn(&'t str) -> Vec<Span<'t>>>(split: F) -> F {
    split
}

fn with_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let done = thread.spawn_scoped(scope, work).expect("the system can start a thread").join();
        done.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
