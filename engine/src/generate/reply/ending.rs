//! What the user is told about a reply that is cut or empty. Each hint advises only what can work for this request.

use sconce_protocol::{Code, Diagnostic, FinishReason, HintPhrase, Limit, Sampling};

use super::Reply;
use crate::generate::window::longer_context;
use crate::job::Abort;
use crate::text::Part;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    EndToken,
    /// The request allows one call, and that is complete.
    SingleCall,
    StopString,
    Cut(Limit),
}

impl Reply<'_, '_> {
    /// Reports how the reply ended, unless the model or the request's own limits ended it with an answer.
    pub(super) fn conclude(&mut self, ending: Result<Ending, Abort>) -> FinishReason {
        let ending = match ending {
            Ok(ending) => ending,
            Err(Abort::Cancelled) => return FinishReason::Cancelled,
            Err(Abort::Failed(diagnostics)) => {
                diagnostics.into_iter().for_each(|diagnostic| self.job.report(diagnostic));
                return FinishReason::Error;
            }
        };
        if let (Ending::Cut(Limit::LoopGuard), Some(guard)) = (ending, &self.loop_guard)
            && let Some(warning) = guard.warning(self.usage.completion_tokens, &self.sampling)
        {
            self.job.report(warning);
        }
        if !self.answered && self.options.max_tokens != Some(0) {
            self.job.report(self.answer_empty(ending));
        } else if ending == Ending::Cut(Limit::Context) {
            self.job.report(self.context_full());
        }
        self.job.report_all(self.schema_unmet(ending));
        // An answer that had to be closed for the model has its limit noted already.
        let ending = self.usage.cut_by.filter(|_| ending == Ending::EndToken).map_or(ending, Ending::Cut);
        let Ending::Cut(limit) = ending else {
            return if self.called { FinishReason::ToolCalls } else { FinishReason::Stop };
        };
        self.usage.cut_by = Some(limit);
        FinishReason::Length
    }

    fn context_full(&self) -> Diagnostic {
        let (tokens, context) = (self.usage.completion_tokens, self.sequence.network().context);
        let message = format!("The reply was cut after {tokens} tokens, because the context of {context} is full.");
        Diagnostic::new(Code::ReplyCut, "context", message, format!("{}.", self.more_room()))
    }

    fn answer_empty(&self, ending: Ending) -> Diagnostic {
        let another_reply = another_reply(&self.sampling);
        let (subject, cause, remedy) = match ending {
            Ending::Cut(Limit::MaxTokens) => ("max-tokens", "reached max-tokens".into(), "Raise max-tokens".into()),
            Ending::Cut(Limit::Context) => ("context", "filled the context".into(), self.more_room()),
            Ending::Cut(_) => ("loop-guard", "was cut for repeating itself".into(), another_reply),
            Ending::StopString => {
                let found = self.stop_strings.found().unwrap_or_default();
                let is_requested = self.options.stop.iter().any(|stop| stop == found);
                let remedy = if is_requested { "Leave that stop string out".to_owned() } else { another_reply };
                ("stop", format!("met the stop string {found:?}"), remedy)
            }
            Ending::EndToken | Ending::SingleCall => {
                let subject = if self.reasoned { "reasoning" } else { "reply" };
                (subject, "was ended by the model".into(), another_reply)
            }
        };
        let place = match self.parser.splitter.part() {
            _ if !self.reasoned => "before any text",
            Part::Reasoning => "inside its reasoning",
            _ => "right after its reasoning",
        };
        let tokens = self.usage.completion_tokens;
        let message = format!("The reply {cause} at token {tokens}, {place}, so there is no answer.");
        let hint = match self.reasoned && ending != Ending::StopString {
            true => {
                format!("{remedy}. Or give reasoning a budget ({}), or turn it off.", HintPhrase::WhereToSetThinkBudget)
            }
            false => format!("{remedy}."),
        };
        Diagnostic::new(Code::AnswerEmpty, subject, message, hint)
    }

    /// A continued reply needs room, which it gets only by leaving out earlier exchanges.
    pub(super) fn more_room(&self) -> String {
        let longer = longer_context(self.sequence.network(), self.sequence.network().context + 1);
        let go_on = if self.earlier_exchanges > 0 {
            format!(". {} goes on without the oldest turns", HintPhrase::Continue)
        } else {
            String::new()
        };
        format!("Ask for a shorter reply, or {longer}{go_on}")
    }
}

/// Asking again helps only if the reply can come out otherwise.
pub fn another_reply(sampling: &Sampling) -> String {
    if sampling.temperature == Some(0.0) {
        "Raise the temperature above 0 and ask again".to_owned()
    } else if sampling.seed.is_some() {
        "Ask again with another seed".to_owned()
    } else {
        HintPhrase::Retry.to_string()
    }
}
