//! Calls the tools of a server that is ready.

use std::time::Duration;

use rmcp::model::{CallToolRequestParams, CallToolResponse};
use rmcp::{Peer, RoleClient, ServiceError};
use sconce_protocol::Code;
use serde_json::Value;

use super::content;
use super::link::{self, Link, Problem};
use crate::tools::output::{Output, Stop};

/// The wait before a call is repeated for a server that is not done, and has asked for that.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Connection {
    peer: Peer<RoleClient>,
    link: Link,
}

impl Connection {
    pub(super) fn new(peer: Peer<RoleClient>, link: Link) -> Self {
        Self { peer, link }
    }

    pub fn fault(&self) -> Option<Problem> {
        self.link.fault()
    }

    /// Calls a tool by the server's own name for it. Dropping the future tells the server to stop.
    pub async fn call(&self, name: &str, arguments: &Value) -> Output {
        let Some(arguments) = arguments.as_object() else {
            return Output::error("The call was not run: its arguments must be a JSON object.");
        };
        let request = CallToolRequestParams::new(name.to_owned()).with_arguments(arguments.clone());
        let answer = tokio::select! {
            biased;
            answer = self.exchange(request) => answer,
            _ = self.link.failed() => Err(ServiceError::TransportClosed),
        };
        let mut output = match (answer, self.fault()) {
            (Ok(output), _) => output,
            (Err(ServiceError::McpError(error)), _) => {
                let details = error.data.map(|data| format!(" {data}")).unwrap_or_default();
                Output::error(format!("The server refused the call: {}{details}", error.message))
            }
            // The user hears of a fault as the server's failure.
            (Err(_), Some(fault)) => Output::error(format!("The server ended during the call. {fault}")),
            (Err(error), None) => {
                let Problem { message, hint } = self.link.redacted(link::service_problem(error));
                let mut output = Output::error(format!("The server gave no result. {message}"));
                output.alerts.push((Code::ToolServerFailed, message, hint));
                output
            }
        };
        // A failed request is often quoted, with its key.
        if output.is_error {
            output.text = self.link.hide(&output.text);
        }
        output
    }

    async fn exchange(&self, mut request: CallToolRequestParams) -> Result<Output, ServiceError> {
        loop {
            match self.peer.call_tool_once(request.clone()).await? {
                CallToolResponse::Complete(result) => return Ok(content::output(result)),
                CallToolResponse::InputRequired(wait)
                    if wait.request_state.is_some() && wait.input_requests.as_ref().is_none_or(|it| it.is_empty()) =>
                {
                    request.request_state = wait.request_state;
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                CallToolResponse::InputRequired(_) => {
                    return Ok(Output::error(
                        "The tool asks for more input during the call, which sconce cannot give.",
                    ));
                }
                _ => return Err(ServiceError::UnexpectedResponse),
            }
        }
    }

    /// The output of a call that was stopped. The log of a server that hangs often says what it waits for.
    pub fn stopped(&self, stop: Stop) -> Output {
        Output { last_words: self.link.last_words(), ..Output::stopped(stop) }
    }
}
