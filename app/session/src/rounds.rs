//! The rounds of a reply that uses tools: what the model called, and what came back.

use sconce_protocol::Message;
use serde::{Deserialize, Serialize};

/// A message of the model that ended in calls, and their results.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub message: Message,
    /// The results so far, in the order of `message.tool_calls`. A call without one has not been started.
    #[serde(default)]
    pub results: Vec<CallResult>,
}

/// How a call ended, and what the model reads of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallResult {
    pub status: CallStatus,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallStatus {
    /// The call was started. It is stored so before it runs, and stays so for good if the program is killed meanwhile.
    Started,
    Done,
    /// The tool reported an error, or could not be reached in time.
    Failed,
    /// The user did not allow the call.
    Refused,
    /// The user stopped the call while it ran.
    Cancelled,
}
