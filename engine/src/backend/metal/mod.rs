//! The driver for Apple's GPUs, which runs the portable shaders and some kernels of candle-metal-kernels.
//!
//! Only `candle` and `heartbeat` compile on other systems, for their tests.

mod candle;
#[cfg(target_os = "macos")]
mod driver;
mod heartbeat;
#[cfg(target_os = "macos")]
mod pipelines;
#[cfg(target_os = "macos")]
mod queue;
#[cfg(target_os = "macos")]
mod residency;

#[cfg(test)]
pub use candle::*;
#[cfg(target_os = "macos")]
pub use driver::Metal;
