//! Separates the calls in a streamed answer from its text. Nothing here depends on where ordinary tokens begin and end.

use std::collections::HashSet;

use sconce_protocol::{BrokenCall, CallEvent, Tool, ToolCall};

use super::buffer::{Buffer, Miss, TokenKind};
use super::call::{CallReader, Stop, shortened};
use super::format::{CallFormat, Place};
use super::{MAX_NAME_BYTES, Output, Parsed, is_name_character, is_short_id, short_id};

/// What one reply may call.
#[derive(Clone, Default)]
pub struct CallRules<'a> {
    pub tools: &'a [Tool],
    /// Whether the text after the first complete call is ignored.
    pub single: bool,
    /// Whether the answer has a schema. The reply is then either calls or the answer, whose strings may spell a marker.
    pub has_schema: bool,
    /// The ids that the conversation has already, which no new call gets.
    pub taken_ids: HashSet<String>,
    /// The seed of new ids. Some templates show ids to the model, so a reply that is repeatable needs the same ones.
    pub seed: u64,
}

#[derive(Clone)]
enum Phase {
    Answer,
    /// The marker has come, and the rest of the format's `open` is due.
    Opening,
    Call(Box<CallReader>),
    /// A call has ended, and another or the format's `close` is due.
    Between,
    /// A call is malformed for this reason. Its end cannot be known, so the rest of the reply belongs to it.
    Malformed(String),
    Ended,
}

#[derive(Clone)]
pub struct CallParser<'a> {
    pub(super) format: &'static CallFormat,
    pub(super) rules: CallRules<'a>,
    random: fastrand::Rng,
    buffer: Buffer,
    phase: Phase,
    /// The end of the text that has been sent on, as answer or as a call's text, or has been left out.
    sent: usize,
    /// The first place at which a marker may still start.
    searched: usize,
    /// The start of the first marker.
    first_marker: Option<usize>,
    /// The start of the present call's text.
    call_start: usize,
    /// Whether nothing but white space has followed the last call.
    is_after_call: bool,
    /// Whether more than white space has been sent as the answer.
    has_answered: bool,
}

impl<'a> CallParser<'a> {
    /// `delimiter_tokens` are the spellings of the vocabulary's added tokens in [`CallFormat::delimiters`].
    pub fn new(format: &'static CallFormat, delimiter_tokens: Vec<String>, rules: CallRules<'a>) -> Self {
        Self {
            format,
            random: fastrand::Rng::with_seed(rules.seed),
            rules,
            buffer: Buffer::new(delimiter_tokens),
            phase: Phase::Answer,
            sent: 0,
            searched: 0,
            first_marker: None,
            call_start: 0,
            is_after_call: false,
            has_answered: false,
        }
    }

    /// Starts where `prompt` leaves off, which may be after a marker.
    pub fn after(mut self, prompt: &str) -> Self {
        if matches!(self.format.place, Place::Recipient(_)) && prompt.ends_with(self.format.marker) {
            self.buffer.push(self.format.marker, TokenKind::Control);
        }
        self
    }

    /// The first call in `text`, which starts with the format's marker, and its text, if it is complete.
    pub fn first_call(format: &'static CallFormat, tools: &[Tool], text: &str) -> Option<(ToolCall, String)> {
        let mut parser = CallParser::new(format, Vec::new(), CallRules { tools, ..CallRules::default() });
        let mut out = Output::default();
        if format.place == Place::Header {
            parser.begin_in_header(&mut out);
            parser.push(text.strip_prefix(format.marker)?, TokenKind::Ordinary, &mut out);
        } else {
            parser.push(text, TokenKind::Ordinary, &mut out);
        }
        match &out.0[..] {
            [Parsed::Call(CallEvent::Text(text)), Parsed::Call(CallEvent::Complete(call)), ..] => {
                Some((call.clone(), text.clone()))
            }
            _ => None,
        }
    }

    pub fn is_in_calls(&self) -> bool {
        !matches!(self.phase, Phase::Answer)
    }

    /// The text from the first marker on, once there is one.
    pub fn written(&self) -> Option<&str> {
        self.first_marker.map(|start| &self.buffer.text[start..])
    }

    pub fn is_token_of_marker(&self, spelling: &str) -> bool {
        self.buffer.is_token_of(self.format.marker, spelling)
    }

    pub fn push(&mut self, text: &str, kind: TokenKind, out: &mut Output) {
        self.buffer.push(text, kind);
        while self.advance(out) {}
        if matches!(self.phase, Phase::Opening | Phase::Call(_) | Phase::Malformed(_)) {
            self.send_call_text(self.buffer.text.len(), out);
        }
    }

    /// Begins a call whose marker has come in the header of a message.
    pub fn begin_in_header(&mut self, out: &mut Output) {
        self.send_answer_before(self.buffer.text.len(), out);
        self.begin(self.buffer.text.len());
        self.push(self.format.marker, TokenKind::Ordinary, out);
    }

    /// Releases the text that was held back. A call that is still open is broken, for the reason `unfinished`.
    pub fn finish(&mut self, unfinished: &str, out: &mut Output) {
        let end = self.buffer.text.len();
        let reason = match std::mem::replace(&mut self.phase, Phase::Ended) {
            Phase::Answer if self.is_after_call => return self.send_answer_before(end, out),
            Phase::Answer => return self.send_answer(end, out),
            Phase::Between | Phase::Ended => return,
            Phase::Opening | Phase::Call(_) => unfinished.to_owned(),
            Phase::Malformed(reason) => reason,
        };
        out.push(Parsed::Call(CallEvent::Broken(BrokenCall::new(&self.buffer.text[self.call_start..], reason))));
    }

    /// Reads on in the present phase, and returns whether another has begun.
    fn advance(&mut self, out: &mut Output) -> bool {
        let format = self.format;
        let next = match &mut self.phase {
            Phase::Answer => return self.find_marker(out),
            Phase::Opening => match self.buffer.text(self.call_start, format.open) {
                Ok(end) => Phase::Call(Box::new(CallReader::new(end))),
                Err(Miss::Wait) => return false,
                Err(Miss::Wrong) => {
                    Phase::Malformed(format!("The call is malformed: it does not start with `{}`.", format.open.trim()))
                }
            },
            Phase::Call(reader) => match reader.read(&self.buffer, format, self.rules.tools) {
                Ok(end) => {
                    let reader = std::mem::take(reader);
                    self.end_call(*reader, end, out)
                }
                Err(Stop::Wait) => return false,
                Err(Stop::Malformed(reason)) => Phase::Malformed(reason),
            },
            Phase::Between => match self.after_call() {
                Some(next) => next,
                None => return false,
            },
            Phase::Malformed(_) | Phase::Ended => return false,
        };
        self.phase = next;
        true
    }

    fn find_marker(&mut self, out: &mut Output) -> bool {
        let (marker, from) = (self.format.marker, self.searched);
        if let Some(alias) = self.format.alias.filter(|_| from == 0 && !self.rules.tools.is_empty()) {
            match self.buffer.next_visible(0).and_then(|(start, _)| self.buffer.delimiter(start, alias)) {
                Ok(end) => self.buffer.replace_start(end, marker),
                Err(Miss::Wait) => return false,
                Err(Miss::Wrong) => {}
            }
        }
        let found = match self.format.place {
            _ if self.rules.has_schema && self.has_answered => {
                self.searched = self.buffer.text.len();
                false
            }
            Place::Answer => self.buffer.seek(&mut self.searched, marker),
            Place::Recipient(user) => self.find_recipient(user, out),
            Place::AnswerStart if from == 0 && self.call_at_start() != Err(Miss::Wrong) => {
                self.call_at_start().inspect(|&start| self.searched = start).is_ok()
            }
            Place::AnswerStart | Place::Header => {
                self.searched = self.buffer.text.len();
                false
            }
        };
        // The white space before a marker belongs to it. Only new text is looked at, so a long run is passed once.
        if !self.buffer.text[from..self.searched].trim_end().is_empty() {
            self.send_answer_before(self.searched, out);
        }
        if found {
            self.begin(self.searched);
        }
        found
    }

    /// Matches the first words of a call that has no marker of its own, and returns where it starts.
    fn call_at_start(&self) -> Result<usize, Miss> {
        let (start, _) = self.buffer.next_visible(0)?;
        let at = self.buffer.one_of(start, &[self.format.marker, r#"{"type": "function", "name": ""#])?;
        let name = self.buffer.word(at, MAX_NAME_BYTES, is_name_character)?;
        if self.rules.has_schema && !self.rules.tools.iter().any(|tool| tool.name == self.buffer.text[name.clone()]) {
            return Err(Miss::Wrong);
        }
        self.buffer.one_of(name.end, &[r#"", "parameters""#, r#"", "arguments""#]).map(|_| start)
    }

    /// Advances to the next marker that a tool's name follows, and leaves out those of messages for the `user`.
    fn find_recipient(&mut self, user: &str, out: &mut Output) -> bool {
        while self.buffer.seek(&mut self.searched, self.format.marker) {
            let start = self.searched + self.format.marker.len();
            let line = self.buffer.run(start, MAX_NAME_BYTES, is_name_character);
            let name = match line.and_then(|end| self.buffer.delimiter(end, "\n")) {
                Ok(end) => &self.buffer.text[start..end],
                Err(Miss::Wait) => break,
                Err(Miss::Wrong) => "",
            };
            if self.rules.tools.iter().any(|tool| tool.name == name.trim_end()) {
                return true;
            }
            if name == user {
                self.send_answer(self.searched, out);
                self.sent = start + user.len();
            }
            self.searched = self.sent.max(start);
        }
        false
    }

    fn begin(&mut self, marker: usize) {
        (self.phase, self.call_start, self.sent) = (Phase::Opening, marker, marker);
        self.first_marker.get_or_insert(marker);
    }

    /// Sends the call that ends at `end`, and returns the next phase.
    fn end_call(&mut self, call: CallReader, end: usize, out: &mut Output) -> Phase {
        self.send_call_text(end, out);
        (self.searched, self.is_after_call) = (end, true);
        if self.rules.tools.iter().any(|tool| tool.name == call.name) {
            let mut id = call.id;
            while !is_short_id(&id) || !self.rules.taken_ids.insert(id.clone()) {
                id = short_id(&mut self.random);
            }
            out.push(Parsed::Call(CallEvent::Complete(ToolCall::new(id, call.name, call.arguments.into()))));
            if self.rules.single {
                return Phase::Ended;
            }
        } else {
            let reason = format!("The call names {:?}, which is not a tool that may be called.", shortened(&call.name));
            out.push(Parsed::Call(CallEvent::Broken(BrokenCall::new(&self.buffer.text[self.call_start..end], reason))));
        }
        // Without an opening text, each call has a marker of its own.
        if self.format.open.is_empty() || self.format.separator.is_none() { Phase::Answer } else { Phase::Between }
    }

    /// The phase that follows a call in a list, once the text tells.
    fn after_call(&mut self) -> Option<Phase> {
        let CallFormat { separator, close, .. } = self.format;
        if !close.is_empty() {
            match self.buffer.text(self.sent, close) {
                Ok(end) => {
                    (self.sent, self.searched) = (end, end);
                    return Some(Phase::Answer);
                }
                Err(Miss::Wait) => return None,
                Err(Miss::Wrong) => {}
            }
        }
        let separated = self.buffer.one_of(self.sent, &[separator.unwrap_or_default(), ""]);
        let start = match separated.and_then(|end| self.buffer.next_visible(end)) {
            Ok((start, _)) => start,
            Err(Miss::Wait) => return None,
            Err(Miss::Wrong) => self.sent,
        };
        (self.call_start, self.sent) = (start, start);
        Some(Phase::Call(Box::new(CallReader::new(start))))
    }

    /// Sends the answer up to the white space before `end`.
    fn send_answer_before(&mut self, end: usize, out: &mut Output) {
        self.send_answer(self.sent + self.buffer.text[self.sent..end].trim_end().len(), out);
    }

    fn send_answer(&mut self, end: usize, out: &mut Output) {
        let text = self.buffer.visible(self.sent..end);
        self.sent = end;
        if !text.is_empty() {
            self.is_after_call = false;
            self.has_answered |= !text.trim().is_empty();
            out.push(Parsed::Answer(text));
        }
    }

    fn send_call_text(&mut self, end: usize, out: &mut Output) {
        if end > self.sent {
            out.push(Parsed::Call(CallEvent::Text(self.buffer.text[self.sent..end].to_owned())));
        }
        self.sent = end;
    }
}
