//! Drives a reply's constraint, and reports an answer that was cut before it obeyed its schema.

use std::time::Instant;

use sconce_protocol::{Code, Diagnostic, HintPhrase, Limit};

use super::ending::{Ending, another_reply};
use super::{LoopGuard, Reply};
use crate::generate::constraint::{Constraint, Next};
use crate::generate::window::opening_words;
use crate::text::Part;

/// The last tokens of the context, in which an answer of at least [`LONG_ANSWER`] tokens is closed.
const CLOSING_ROOM: usize = 128;
const LONG_ANSWER: usize = 8 * CLOSING_ROOM;
const BOUND_THE_SCHEMA: &str = "Or bound the schema's lists and strings with maxItems and maxLength";

impl<'a> Reply<'a, '_> {
    /// Calls on the constraint, if there is one. Its time counts as sampling.
    fn constrain<T>(&mut self, action: impl FnOnce(&mut Constraint<'a>, Part, Option<&str>) -> T) -> Option<T> {
        let (start, constraint) = (Instant::now(), self.constraint.as_mut()?);
        let result = action(constraint, self.parser.splitter.part(), self.parser.calls_written());
        self.usage.sampling_time += start.elapsed();
        Some(result)
    }

    pub(super) fn next_allowed(&mut self) -> Result<Next, Diagnostic> {
        self.constrain(|constraint, _, _| constraint.next()).unwrap_or(Ok(Next::Any))
    }

    /// The tokens that the grammar is likely to force from here on, if drafts are wanted.
    pub(super) fn expected_tokens(&mut self, next: &Next) -> Vec<u32> {
        let allowed = next.mask().filter(|_| self.options.speculate != Some(false));
        allowed.and_then(|allowed| self.constrain(|constraint, _, _| constraint.expected(allowed))).unwrap_or_default()
    }

    /// Passes on a token that the reply parser has just read.
    pub(super) fn advance_constraint(&mut self, token: u32) {
        self.constrain(|constraint, part, calls| constraint.push(token, part, calls));
    }

    /// Passes on the tokens that have closed the reasoning for the model.
    pub(super) fn close_constraint(&mut self, closing: &[u32]) {
        if self.constrain(|constraint, _, _| constraint.push_closing(closing)).is_some() {
            self.opening = Vec::new().into_iter();
        }
    }

    /// Whether the next message's header must be the model's own, because the call that it has to make begins there.
    pub(super) fn keeps_header_open(&self) -> bool {
        self.constraint.as_ref().is_some_and(Constraint::must_call)
            && !self.parser.splitter.format().next_turn().is_empty()
    }

    /// Whether `token` would end the reply inside its reasoning, though an answer or a call must follow. It then ends
    /// only the reasoning.
    pub(super) fn ends_only_reasoning(&mut self, token: u32) -> bool {
        let is_too_soon = self.chat.ends_reply(token)
            && self.parser.splitter.part() == Part::Reasoning
            && self.constraint.as_ref().is_some_and(Constraint::is_strict);
        self.has_ended_reasoning |= is_too_soon;
        is_too_soon
    }

    /// Closes the value in which an answer with a schema loops. To cut the reply there would leave it invalid.
    pub(super) fn close_loop_in_answer(&mut self) {
        let (Some(guard), Some(constraint)) = (&mut self.loop_guard, &mut self.constraint) else { return };
        let (what, bytes, advice) = match (constraint.runaway_digits(), guard.found_loop()) {
            (Some(digits), _) => (format!("has run into {digits} digits in a row"), digits, String::new()),
            (None, Some((passage, bytes))) => {
                let what = format!("keeps repeating one passage, {}", opening_words(passage));
                (what, bytes, format!(" {BOUND_THE_SCHEMA}."))
            }
            (None, None) => return,
        };
        if constraint.close_loop(bytes) {
            *guard = LoopGuard::default();
            let tokens = self.usage.completion_tokens;
            let message = format!("The answer {what}, so that value was closed for the model after {tokens} tokens.");
            let hint = format!("{}.{advice} If this is wanted, set loop-guard to off.", another_reply(&self.sampling));
            self.job.report(Diagnostic::new(Code::ReplyRepeats, "loop-guard", message, hint));
        }
    }

    /// Closes a long answer that has only so much `room` left, if no old turn could make room to continue it.
    pub(super) fn close_answer_at_end_of_context(&mut self, room: usize) {
        let tokens = self.usage.completion_tokens - self.usage.reasoning_tokens;
        let is_due = room < CLOSING_ROOM && tokens >= LONG_ANSWER && self.earlier_exchanges == 0;
        if is_due && self.constraint.as_mut().is_some_and(Constraint::close_answer) {
            self.usage.cut_by = Some(Limit::Context);
            let message = format!(
                "The context is nearly full, so the answer was closed for the model after {tokens} tokens. It is incomplete."
            );
            let hint = format!("{}. {BOUND_THE_SCHEMA}.", self.more_room());
            self.job.report(Diagnostic::new(Code::ReplyCut, "context", message, hint));
        }
    }

    pub(super) fn schema_unmet(&self, ending: Ending) -> Option<Diagnostic> {
        let is_answer = self.constraint.as_ref().is_some_and(|it| it.is_strict() && !it.must_call());
        let (cause, remedy) = match ending {
            _ if !is_answer || self.parser.calls_written().is_some() => return None,
            Ending::EndToken | Ending::SingleCall => return None,
            Ending::StopString => ("a stop string", "Leave out the stop strings that JSON can hold".into()),
            Ending::Cut(Limit::MaxTokens) => {
                ("max-tokens", format!("Raise max-tokens. {} finishes this answer", HintPhrase::Continue))
            }
            Ending::Cut(Limit::Context) => ("the end of the context", self.more_room()),
            Ending::Cut(_) => ("the loop guard", format!("{}. {BOUND_THE_SCHEMA}", another_reply(&self.sampling))),
        };
        let message = format!("The answer is not valid by the schema, because {cause} cut it short.");
        Some(Diagnostic::new(Code::SchemaUnmet, "schema", message, format!("{remedy}.")))
    }
}
