//! Drives the tool loop for `ask`. The flags have allowed the tools, so no call waits for an answer.

use sconce_protocol::{Code, Diagnostic, LoadReport, ToolCall};
use sconce_session::{ReplyRequest, Settings, Step, ToolLoop};

use super::answer::Answer;
use super::calling::AllowedTools;
use super::thread::Thread;
use crate::commands::CommandError;
use crate::commands::runner::Runner;

pub struct Replying<'a> {
    pub answer: &'a mut Answer,
    pub thread: &'a mut Thread,
    pub tools: &'a mut AllowedTools,
    pub report: &'a LoadReport,
}

impl Replying<'_> {
    /// Writes the whole reply to the `first` request, with all of its rounds.
    pub async fn run(
        mut self,
        runner: &mut Runner<'_>,
        first: &ReplyRequest,
        settings: &Settings,
    ) -> Result<(), CommandError> {
        let mut tool_loop = ToolLoop::new(&self.answer.turn, settings);
        loop {
            let mut request = first.after_rounds(&self.answer.turn);
            if let Some(warning) = request.offer_tools(self.tools.offered.clone(), self.report.tools) {
                runner.console.report(warning);
            }
            match tool_loop.next(&mut self.answer.turn) {
                Step::Reply => {
                    if !self.answer.write(runner, request).await? {
                        return Ok(());
                    }
                }
                Step::Call(call) => {
                    self.call(runner, &mut tool_loop, call, request.room_for_result(self.report.context)).await?;
                }
                Step::Cut(warning) => {
                    runner.console.report(warning);
                    return Err(CommandError::Failed);
                }
            }
        }
    }

    async fn call(
        &mut self,
        runner: &mut Runner<'_>,
        tool_loop: &mut ToolLoop,
        call: ToolCall,
        room: Option<usize>,
    ) -> Result<(), CommandError> {
        // A signal that has just come must stop the call before it starts.
        runner.until_interrupted(tokio::task::yield_now()).await?;
        let (unstarted, was_stored) = (self.answer.turn.clone(), self.thread.has_stored_reply());
        tool_loop.start_call(&mut self.answer.turn);
        // An exchange that cannot be saved at all goes on. One that is saved must not say that this call never ran.
        if let Err(failure) = self.thread.save(self.answer.to_turn(runner, None))
            && was_stored
            && !failure.is_in_journal
        {
            self.answer.turn = unstarted;
            let message = format!("The call was not run, because its start could not be saved. {}", failure.reason);
            return Err(Diagnostic::new(Code::WriteFailed, call.name, message, "--no-save asks without saving.").into());
        }
        if let Some(result) = self.tools.run(runner, call, room).await {
            tool_loop.end_call(&mut self.answer.turn, result);
            // The save at the reply's end reports a failure.
            let _ = self.thread.save(self.answer.to_turn(runner, None));
        }
        runner.unless_interrupted()
    }
}
