//! Drives the tool loop of a reply: asks about each call, has it run, and goes back to the model.

use sconce_protocol::{CallEvent, Diagnostic, FinishReason, ToolCall};
use sconce_session::{CallPreview, CallResult, ReplyRequest, Step};

use super::approval::{Answer, Approval};
use super::replying::Reply;
use super::{Chat, Job};
use crate::{Effect, Time};

/// What a reply is waiting for.
pub(super) enum Phase {
    /// The model.
    Writing,
    /// Servers that are still starting, whose tools the model would otherwise lack.
    Starting,
    Previewing(ToolCall),
    Asking(Box<Approval>),
    Running {
        name: String,
        since: Time,
    },
}

impl Phase {
    /// Whether work is under way elsewhere, which answers even if it is cancelled.
    pub fn is_under_way(&self) -> bool {
        matches!(self, Self::Writing | Self::Running { .. })
    }
}

impl Chat {
    /// Takes the reply's next step.
    pub(super) fn advance(&mut self, mut reply: Box<Reply>) {
        if self.is_stopping {
            return self.finish(*reply, FinishReason::Cancelled);
        }
        if self.awaits_servers() {
            return self.wait(reply, Phase::Starting);
        }
        let mut step = Step::Reply;
        self.transcript.change_turn(reply.id, |turn| step = reply.tool_loop.next(turn));
        match step {
            Step::Reply => {
                reply.phase = Phase::Writing;
                self.send_request(reply, true);
            }
            Step::Call(call) => {
                self.effects.push(Effect::PreviewCall(call.clone()));
                self.wait(reply, Phase::Previewing(call));
            }
            Step::Cut(diagnostic) => {
                self.reply_diagnostic(reply.id, diagnostic);
                self.finish(*reply, FinishReason::Length);
            }
        }
    }

    fn wait(&mut self, mut reply: Box<Reply>, phase: Phase) {
        reply.phase = phase;
        self.job = Some(Job::Reply(reply));
    }

    /// Takes the reply out of the job, if its phase is the one that is wanted.
    pub(super) fn take_reply(&mut self, is_wanted: impl FnOnce(&Phase) -> bool) -> Option<Box<Reply>> {
        let job = self.job.take_if(|job| matches!(job, Job::Reply(reply) if is_wanted(&reply.phase)))?;
        if let Job::Reply(reply) = job { Some(reply) } else { None }
    }

    pub(super) fn call_event(&mut self, reply: &mut Reply, event: CallEvent) {
        self.count_piece(reply, false);
        reply.is_calling = matches!(event, CallEvent::Text(_));
        match event {
            CallEvent::Text(text) => self.transcript.change_live(|live| live.call_text += &text),
            ended => {
                self.transcript.change_live(|live| live.call_text.clear());
                self.transcript.change_turn(reply.id, |turn| turn.add_call(ended));
            }
        }
    }

    pub(super) fn call_previewed(&mut self, call: ToolCall, preview: Result<CallPreview, CallResult>) {
        let Some(reply) = self.take_reply(|phase| matches!(phase, Phase::Previewing(it) if *it == call)) else {
            return;
        };
        match preview {
            Err(result) => self.record_result(reply, result),
            Ok(preview) if self.tools.allows(&preview) => self.run_call(reply, call),
            Ok(preview) => {
                let origin = self.tools.origin_of(&call.name);
                self.wait(reply, Phase::Asking(Box::new(Approval::new(call, preview, origin))));
            }
        }
    }

    pub(super) fn answer_call(&mut self, answer: Answer) {
        let Some(mut reply) = self.take_reply(|phase| matches!(phase, Phase::Asking(_))) else { return };
        let Phase::Asking(approval) = std::mem::replace(&mut reply.phase, Phase::Writing) else { return };
        self.transcript.follow();
        match answer {
            Answer::No => self.record_result(reply, CallResult::refused()),
            Answer::Once => self.run_call(reply, approval.call),
            Answer::Always => {
                self.tools.allowed.insert(approval.preview.scope_key, approval.call.name.clone());
                self.run_call(reply, approval.call);
            }
        }
    }

    fn run_call(&mut self, mut reply: Box<Reply>, call: ToolCall) {
        self.transcript.change_turn(reply.id, |turn| reply.tool_loop.start_call(turn));
        self.transcript.change_live(|live| live.is_call_running = true);
        self.save(Some(reply.id));
        let mut request = ReplyRequest::for_last_turn(self.transcript.conversation(), &self.model_defaults());
        self.offer_tools(&mut request);
        let room = self.model.as_ref().and_then(|model| request.room_for_result(model.report.context));
        let phase = Phase::Running { name: call.name.clone(), since: self.now };
        self.effects.push(Effect::RunCall { call, room });
        self.wait(reply, phase);
    }

    pub(super) fn call_ended(&mut self, result: CallResult, diagnostics: Vec<Diagnostic>) {
        self.job.take_if(|job| matches!(job, Job::Stop));
        let Some(reply) = self.take_reply(|phase| matches!(phase, Phase::Running { .. })) else { return };
        for diagnostic in diagnostics {
            self.reply_diagnostic(reply.id, diagnostic);
        }
        self.record_result(reply, result);
    }

    fn record_result(&mut self, mut reply: Box<Reply>, result: CallResult) {
        self.transcript.change_turn(reply.id, |turn| reply.tool_loop.end_call(turn, result));
        self.transcript.change_live(|live| live.is_call_running = false);
        reply.has_used_tools = true;
        self.save(Some(reply.id));
        self.advance(reply);
    }
}
