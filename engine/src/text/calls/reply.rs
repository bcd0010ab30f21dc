//! Splits a whole reply into reasoning, answer and calls, by passing each token to the parser that it belongs to.

use sconce_protocol::BrokenCall;

use super::{CallParser, Output, Parsed, Place, TokenKind};
use crate::text::reasoning::{Part, Splitter};

#[derive(Clone)]
pub struct ReplyParser<'a> {
    pub splitter: Splitter,
    /// It is absent if the reply is not read for calls.
    calls: Option<CallParser<'a>>,
    /// The reasoning with its control tokens, which is searched for a call at the end.
    reasoning: String,
    /// Whether the vocabulary has a token for the end of a message in channels.
    has_end_token: bool,
    /// Whether the last message ended in ordinary tokens that spell that token. The model then quotes a text, and the
    /// header that follows is no call.
    is_header_quoted: bool,
}

impl<'a> ReplyParser<'a> {
    pub fn new(splitter: Splitter, calls: Option<CallParser<'a>>, has_end_token: bool) -> Self {
        Self { splitter, calls, reasoning: String::new(), has_end_token, is_header_quoted: false }
    }

    /// The text from the marker of the first call on, once there is one outside the reasoning.
    pub fn calls_written(&self) -> Option<&str> {
        self.calls.as_ref()?.written()
    }

    /// Whether a control token with this spelling means something here. Others are not text, and are left out.
    pub fn heeds(&self, spelling: &str) -> bool {
        self.is_in_calls() || self.may_begin_calls(spelling) || self.splitter.heeds(spelling)
    }

    fn is_in_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(CallParser::is_in_calls)
    }

    fn may_begin_calls(&self, token: &str) -> bool {
        self.splitter.part() != Part::Reasoning && self.calls.as_ref().is_some_and(|it| it.is_token_of_marker(token))
    }

    pub fn push(&mut self, text: &str, kind: TokenKind, out: &mut Output) {
        match kind {
            // Any character may begin or end a call, and so decide which parser gets the next.
            TokenKind::Ordinary if self.calls.is_some() => {
                text.split_inclusive(|_| true).for_each(|character| self.route(character, kind, out));
            }
            TokenKind::Control if !self.heeds(text) => self.note_reasoning(text),
            _ => self.route(text, kind, out),
        }
    }

    fn note_reasoning(&mut self, text: &str) {
        if self.calls.is_some() && self.splitter.part() == Part::Reasoning {
            self.reasoning.push_str(text);
        }
    }

    fn route(&mut self, text: &str, kind: TokenKind, out: &mut Output) {
        if self.is_in_calls() || kind != TokenKind::Ordinary && self.may_begin_calls(text) {
            self.split(out, Splitter::begin_answer);
            if let Some(calls) = &mut self.calls {
                calls.push(text, kind, out);
            }
            return;
        }
        self.note_reasoning(text);
        let was_in_header = self.splitter.header().is_some();
        self.split(out, |splitter, emit| splitter.push(text, emit));
        let (Some(header), Some(calls)) = (self.splitter.header(), &mut self.calls) else { return };
        if !was_in_header {
            self.is_header_quoted = self.has_end_token && kind == TokenKind::Ordinary;
        }
        if calls.format.place == Place::Header && header.ends_with(calls.format.marker) && !self.is_header_quoted {
            self.splitter.begin_answer(&mut |_, _| {});
            calls.begin_in_header(out);
        }
    }

    /// Ends the reasoning from outside, as [`Splitter::interrupt`] does.
    pub fn interrupt(&mut self, out: &mut Output) {
        self.split(out, Splitter::interrupt);
    }

    /// Releases the text that was held back. A call that is still open is broken, for the reason `unfinished`.
    pub fn finish(&mut self, unfinished: &str, out: &mut Output) {
        self.split(out, Splitter::finish);
        if let Some(calls) = &mut self.calls {
            calls.finish(unfinished, out);
        }
    }

    /// The call that the last marker in the reasoning begins, if it would be complete anywhere else.
    pub fn call_in_reasoning(&self) -> Option<BrokenCall> {
        let calls = self.calls.as_ref().filter(|calls| calls.format.place == Place::Answer)?;
        let from_marker = &self.reasoning[self.reasoning.rfind(calls.format.marker)?..];
        let (call, text) = CallParser::first_call(calls.format, calls.rules.tools, from_marker)?;
        Some(BrokenCall::new(text, format!("The call of {} stands inside the model's reasoning.", call.name)))
    }

    /// Runs one action of the splitter, and passes on the text that it releases.
    fn split(&mut self, out: &mut Output, action: impl FnOnce(&mut Splitter, &mut dyn FnMut(Part, &str))) {
        action(&mut self.splitter, &mut |part, text| match (part, &mut self.calls) {
            (Part::Reasoning, _) => out.push(Parsed::Reasoning(text.to_owned())),
            (_, Some(calls)) => calls.push(text, TokenKind::Ordinary, out),
            (_, None) => out.push(Parsed::Answer(text.to_owned())),
        });
    }
}
