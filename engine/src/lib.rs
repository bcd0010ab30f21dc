//! The inference engine of sconce: checked loading, fast kernels, chat templates and sampling.
//!
//! An [`Engine`] takes one [`Request`](protocol::Request) at a time and runs it on the calling thread. It prints
//! nothing. Progress, text and warnings reach the caller as [`Event`](protocol::Event)s, and the result is returned as
//! an [`Outcome`](protocol::Outcome). Another thread can cancel the request through its [`Control`].
//!
//! This program loads a model and asks it one question:
//!
//! ```no_run
//! use sconce_engine::protocol::{Event, Message, Request, Role};
//! use sconce_engine::{Control, Engine};
//!
//! let show = |event| match event {
//!     Event::Text(text) => print!("{text}"),
//!     Event::Diagnostic(diagnostic) => eprintln!("{diagnostic}"),
//!     _ => {}
//! };
//! let mut engine = Engine::new();
//! engine.run(Request::Load { path: "model.gguf".into(), options: Default::default() }, &Control::default(), show);
//! let messages = vec![Message::new(Role::User, "What is the capital of France?")];
//! engine.run(Request::Reply { messages, options: Default::default() }, &Control::default(), show);
//! ```

mod backend;
mod checkpoint;
mod family;
mod generate;
mod job;
mod load;
mod model;
pub mod picture;
#[doc(hidden)]
pub mod preflight;
#[doc(hidden)]
pub mod quantize;
mod requests;
mod simd;
#[cfg(test)]
mod testing;
mod text;
mod weights;

#[doc(hidden)]
pub use checkpoint::names;
pub use generate::{SCHEMA_BYTES, check_schema};
pub use job::Control;
pub use load::gpu_memory_free;
#[doc(hidden)]
pub use load::{CudaMemory, CudaSetup, cuda_memory, cuda_setup};
pub use requests::Engine;
pub use sconce_protocol as protocol;
pub use text::isolate_templates;
#[cfg(fuzzing)]
pub use text::{check_call_parser, check_reasoning, check_tokenizer};
// The `sconce` program reads the replies of servers as the engine reads its own, and judges downloads by the engine's
// rules for memory.
#[doc(hidden)]
pub use {
    generate::{LoopGuard, pattern_as_regex},
    load::{USUAL_CONTEXT, with_room_to_spare},
    text::calls::exact_json,
    text::{Part, Splitter},
};
// `sconce doctor` names the GPU, and tells a fault from a kernel that only declines by the hint's request for a report.
#[doc(hidden)]
pub use {
    load::{GpuDescription, describe_gpu},
    model::device_errors::REPORT_IT,
};
