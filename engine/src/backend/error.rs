//! The error type of every back end.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. Users see the message, so it is plain text without a backtrace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The device refused memory. A shorter context or a smaller model may fit.
    OutOfMemory(String),
    /// The caller cancelled the upload of the weights, the check at load, or a vision tower's pass.
    Cancelled,
    /// The host refused a read, a write, a mapping or a thread.
    Io(String),
    /// A kernel must be compiled, and there is no NVRTC that fits the GPU.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    NoCompiler(String),
    /// The device is missing or has failed, or a kernel gave wrong results or cannot take its inputs.
    Failed(String),
}

impl Error {
    pub fn failed(message: impl Into<String>) -> Self {
        Self::Failed(message.into())
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory(_))
    }

    pub fn lacks_compiler(&self) -> bool {
        matches!(self, Self::NoCompiler(_))
    }

    /// Adds context to the message, and keeps the kind of error.
    pub fn map_message(self, change: impl FnOnce(&str) -> String) -> Self {
        match self {
            Self::OutOfMemory(message) => Self::OutOfMemory(change(&message)),
            Self::Cancelled => Self::Cancelled,
            Self::Io(message) => Self::Io(change(&message)),
            // It does not matter which work first wanted the compiler.
            Self::NoCompiler(message) => Self::NoCompiler(message),
            Self::Failed(message) => Self::Failed(change(&message)),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory(message) | Self::Io(message) | Self::NoCompiler(message) | Self::Failed(message) => {
                f.write_str(message)
            }
            Self::Cancelled => f.write_str("the load was cancelled"),
        }
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
