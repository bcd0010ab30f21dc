//! The chat's end of the toolbox. It holds each call back until the history knows that the call was started.

use sconce_engine::Control;
use sconce_protocol::ToolCall;
use sconce_session::{CallResult, CallStatus};
use sconce_ui::Input;
use tokio::sync::oneshot;

use crate::tools::{ToolEvent, Toolbox};

pub struct Tools {
    pub toolbox: Toolbox,
    held: Option<HeldCall>,
    /// The control of the call that ran last.
    control: Control,
}

struct HeldCall {
    call: ToolCall,
    room: Option<usize>,
    /// The journal's answer, which comes once the call's turn would outlast a kill.
    saved: oneshot::Receiver<bool>,
}

impl Tools {
    pub fn start() -> Self {
        Self { toolbox: Toolbox::for_chat(), held: None, control: Control::default() }
    }

    pub fn run_once_saved(&mut self, call: ToolCall, room: Option<usize>, saved: oneshot::Receiver<bool>) {
        self.held = Some(HeldCall { call, room, saved });
    }

    /// Stops the call, if there is one. One that was still held back ends at once, in the input that is returned.
    pub fn cancel(&mut self) -> Option<Input> {
        self.control.cancel();
        self.held.take()?;
        let text = "The user stopped this call before it ran.".to_owned();
        Some(Input::CallEnded(CallResult { status: CallStatus::Cancelled, text }, Vec::new()))
    }

    /// Waits for the next input. It is cancel-safe: nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Input {
        loop {
            tokio::select! {
                biased;
                Some(saved) = async { Some((&mut self.held.as_mut()?.saved).await) } => {
                    let Some(HeldCall { call, room, .. }) = self.held.take() else { continue };
                    if saved != Ok(true) {
                        let text = "The call was not run, because the history could not save that it starts.".to_owned();
                        return Input::CallEnded(CallResult { status: CallStatus::Failed, text }, Vec::new());
                    }
                    self.control = self.toolbox.run(call, room);
                }
                event = self.toolbox.next() => return match event {
                    ToolEvent::Servers(servers) => Input::ToolServers(servers),
                    ToolEvent::Diagnostic(diagnostic) => Input::Problem(diagnostic),
                    ToolEvent::Previewed { call, preview } => Input::CallPreviewed(call, preview),
                    ToolEvent::Finished { result, diagnostics, .. } => Input::CallEnded(result, diagnostics),
                },
            }
        }
    }
}
