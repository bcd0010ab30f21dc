//! The loop of a reply that uses tools. It only decides, and the chat or `ask` does the work.
//!
//! 1. [`ToolLoop::new`] comes when a reply is begun or continued, and [`ToolLoop::next`] says what to do.
//! 2. On [`Step::Reply`], request the reply, and give its calls to [`Turn::add_call`]. When the request ends, call
//!    [`Turn::end_round`]. The loop goes on only if that made a round, and the finish reason is `ToolCalls`.
//! 3. On [`Step::Call`], get the user's leave. Then call [`ToolLoop::start_call`], **save the turn**, and run the call.
//!    [`ToolLoop::end_call`] takes the result, also that of a call which was refused and never started.
//!
//! To stop, leave the loop at any point. A call that was started is never offered again, and one that was not is offered
//! if the reply is continued. The model is told the truth about both.

use sconce_protocol::{Code, Diagnostic, FinishReason, Limit, ToolCall};

use crate::format::plural;
use crate::{CallResult, Settings, Turn};

/// The default of `max-rounds`.
pub const DEFAULT_MAX_ROUNDS: usize = 20;

/// What a reply needs next.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// The model is to write on.
    Reply,
    /// This call is to be allowed and run, or refused.
    Call(ToolCall),
    /// The limit of rounds has ended the reply. The turn has its finish reason, and the caller reports the diagnostic.
    Cut(Diagnostic),
}

#[derive(Clone, Debug)]
pub struct ToolLoop {
    max_rounds: usize,
    /// The rounds that the reply had finished before this loop, which do not count against the limit.
    earlier_rounds: usize,
    is_call_running: bool,
}

impl ToolLoop {
    /// Begins the loop that writes or continues `reply`.
    pub fn new(reply: &Turn, settings: &Settings) -> Self {
        let earlier_rounds = reply.rounds.len() - usize::from(reply.pending_call().is_some());
        Self { max_rounds: settings.max_rounds.unwrap_or(DEFAULT_MAX_ROUNDS), earlier_rounds, is_call_running: false }
    }

    pub fn next(&self, reply: &mut Turn) -> Step {
        let Some(call) = reply.pending_call() else { return Step::Reply };
        if reply.rounds.len() <= self.earlier_rounds + self.max_rounds {
            return Step::Call(call.clone());
        }
        let message = format!(
            "The reply was cut after {} of tool calls, before its answer. Its call of {} was not run.",
            plural(self.max_rounds, "round"),
            call.name
        );
        let hint = "In the chat, /continue goes on. --max-rounds, or /set max-rounds, raises the limit.";
        let metadata = reply.reply.get_or_insert_default();
        metadata.finish_reason = Some(FinishReason::Length);
        metadata.usage.cut_by = Some(Limit::MaxRounds);
        Step::Cut(Diagnostic::new(Code::ReplyCut, "max-rounds", message, hint))
    }

    /// Marks the call of the last [`Step::Call`] as started. The turn must be saved before the call runs.
    pub fn start_call(&mut self, reply: &mut Turn) {
        self.end_call(reply, CallResult::started());
        self.is_call_running = true;
    }

    /// Records the result of the call of the last [`Step::Call`].
    pub fn end_call(&mut self, reply: &mut Turn, result: CallResult) {
        let Some(round) = reply.rounds.last_mut() else { return };
        if std::mem::take(&mut self.is_call_running) {
            round.results.pop();
        }
        round.results.push(result);
    }
}
