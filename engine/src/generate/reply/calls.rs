//! Sends the calls of a reply, and reports those that must not be run.

use sconce_protocol::{BrokenCall, CallEvent, Code, Diagnostic, Event, Limit};

use super::Reply;
use super::ending::{Ending, another_reply};
use crate::job::Abort;

impl Reply<'_, '_> {
    pub(super) fn send_call(&mut self, event: CallEvent, ending: Option<&Result<Ending, Abort>>) {
        let warning = match &event {
            CallEvent::Text(_) => None,
            CallEvent::Complete(call) => {
                self.called = true;
                self.constraint.as_ref().and_then(|constraint| constraint.warning(&call.name))
            }
            CallEvent::Broken(broken) => Some(self.call_broken(broken, ending)),
        };
        self.answered = true;
        self.job.send(Event::Call(event));
        self.job.report_all(warning);
    }

    /// Reports a call in the reasoning, unless the model has gone on to make one. If the reply has nothing else, the
    /// model meant that call, and the caller is shown it.
    pub(super) fn report_call_in_reasoning(&mut self) {
        let Some(broken) = self.parser.call_in_reasoning().filter(|_| self.parser.calls_written().is_none()) else {
            return;
        };
        if self.answered {
            self.job.report(self.call_broken(&broken, None));
        } else {
            self.send_call(CallEvent::Text(broken.text.clone()), None);
            self.send_call(CallEvent::Broken(broken), None);
        }
    }

    fn call_broken(&self, broken: &BrokenCall, ending: Option<&Result<Ending, Abort>>) -> Diagnostic {
        let remedy = match ending {
            Some(Ok(Ending::Cut(Limit::MaxTokens))) => "Raise max-tokens".to_owned(),
            Some(Ok(Ending::Cut(Limit::Context))) => self.more_room(),
            _ => another_reply(&self.sampling),
        };
        Diagnostic::new(Code::CallBroken, "call", format!("{} It is not run.", broken.reason), format!("{remedy}."))
    }
}

/// Why a call is broken that is still open when the reply ends.
pub fn unfinished_reason(ending: &Result<Ending, Abort>) -> &'static str {
    match ending {
        Ok(Ending::EndToken | Ending::SingleCall) => "The model ended its reply before the call was complete.",
        Ok(Ending::StopString) => "A stop string ended the reply before the call was complete.",
        Ok(Ending::Cut(Limit::MaxTokens)) => "The call was cut short by max-tokens.",
        Ok(Ending::Cut(Limit::Context)) => "The call was cut short because the context is full.",
        Ok(Ending::Cut(_)) => "The call was cut short for repeating itself.",
        Err(Abort::Cancelled) => "The reply was cancelled before the call was complete.",
        Err(Abort::Failed(_)) => "The reply failed before the call was complete.",
    }
}
