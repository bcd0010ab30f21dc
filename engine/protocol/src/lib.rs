//! What sconce's engine and its front ends say to each other. Types only.
//!
//! Enums and structs here may gain members in any release. Build a struct from its `Default` or its constructor, and
//! give every `match` a wildcard arm.

mod diagnostic;
mod event;
mod message;
mod request;

pub use diagnostic::{Code, Diagnostic, Severity};
pub use event::{
    BenchRates, Candidate, Event, FinishReason, LoadReport, Memory, Outcome, Progress, Stage, TokenChoice, Usage,
};
pub use message::{Message, Role};
pub use request::{BenchPlan, Device, Kernels, LoadOptions, ReplyOptions, Request, Sampling, ScoreInput};
