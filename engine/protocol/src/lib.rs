//! The requests that sconce's engine takes, and the events and outcomes that it answers with. This crate has only
//! types.
//!
//! Enums and structs here may gain members in any release. Build a struct from its `Default` or its constructor, and
//! give every `match` a wildcard arm. The compiler does not insist on that arm for [`Role`], [`Event`],
//! [`FinishReason`] and [`HintPhrase`], so that sconce's own crates can match them exhaustively.

mod diagnostic;
mod event;
mod hint;
mod message;
mod picture;
mod request;
mod sampling;
mod tool;

pub use diagnostic::{Code, Diagnostic, Severity};
pub use event::{
    AdapterReport, BenchRates, Candidate, Division, Event, FinishReason, Limit, LoadReport, Memory, Outcome, Progress,
    Stage, TokenChoice, Unread, Usage,
};
pub use hint::HintPhrase;
pub use message::{Message, Role};
pub use picture::{Picture, PictureDetail, PictureSize, PlacedPicture, Vision};
pub use request::{
    BenchPlan, Device, Kernels, LoadOptions, MAX_ALTERNATIVES, RawPrompt, ReasoningEffort, ReplyOptions, Request,
    ScoreInput, UnsentMessage, check_stop,
};
pub use sampling::{SAMPLER_SETTINGS, SamplerField, SamplerSetting, Sampling, SamplingSource};
pub use tool::{BrokenCall, CallEvent, Tool, ToolCall, ToolChoice};

/// Formats a size as `271 MB` or `1.9 GB`. Internal: it is here so that diagnostics and screens spell a size alike.
#[doc(hidden)]
pub fn format_bytes(bytes: u64) -> String {
    let bytes = bytes as f64;
    match bytes {
        ..999.5e3 => format!("{:.0} kB", (bytes / 1e3).ceil()),
        ..999.5e6 => format!("{:.0} MB", bytes / 1e6),
        _ => format!("{:.1} GB", bytes / 1e9),
    }
}
