//! The phrases with which a hint refers to something that the caller controls.
//!
//! The engine does not know its caller's flags and commands, so it writes these phrases in general words. A program
//! that has a flag or a command for one of them puts that in its place, with [`HintPhrase::reword`].

use std::fmt;

/// A phrase in a hint. Its `Display` gives the engine's general words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HintPhrase {
    CpuDevice,
    CpuOrAutoDevice,
    FastKernels,
    ReferenceKernels,
    Threads,
    Context,
    /// A context of this many tokens.
    ContextOf(usize),
    WhereToSetContext,
    WhereToSetThinkBudget,
    /// The subject of a sentence about continuing a reply that was cut.
    Continue,
    Retry,
    Reload,
    Download,
    RepairDownload,
    ConnectToServer,
    ShowPrompt,
    ShowLoadReport,
    AskForReply,
    /// The end of a sentence that says how to give an adapter.
    AsAdapter,
    Quantize,
    /// A sentence, without its full stop, that says how to get NVRTC.
    GetCompiler,
}

const CONTEXT_OF: &str = "a context limit of ";

impl HintPhrase {
    /// Every phrase that holds no number.
    const FIXED: [Self; 20] = [
        Self::CpuDevice,
        Self::CpuOrAutoDevice,
        Self::FastKernels,
        Self::ReferenceKernels,
        Self::Threads,
        Self::Context,
        Self::WhereToSetContext,
        Self::WhereToSetThinkBudget,
        Self::Continue,
        Self::Retry,
        Self::Reload,
        Self::Download,
        Self::RepairDownload,
        Self::ConnectToServer,
        Self::ShowPrompt,
        Self::ShowLoadReport,
        Self::AskForReply,
        Self::AsAdapter,
        Self::Quantize,
        Self::GetCompiler,
    ];

    /// Returns `hint` with each phrase in it replaced by the caller's `words` for that phrase.
    pub fn reword(hint: &str, words: impl Fn(Self) -> String) -> String {
        let contexts = hint.split(CONTEXT_OF).skip(1).filter_map(|rest| {
            let tokens = rest.split(|c: char| !c.is_ascii_digit()).next()?;
            tokens.parse().ok().map(Self::ContextOf)
        });
        contexts.chain(Self::FIXED).fold(hint.to_owned(), |hint, it| hint.replace(&it.to_string(), &words(it)))
    }
}

impl fmt::Display for HintPhrase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CpuDevice => "the CPU as the device",
            Self::CpuOrAutoDevice => "the CPU or the automatic device",
            Self::FastKernels => "a load with fast kernels",
            Self::ReferenceKernels => "a load with reference kernels",
            Self::Threads => "CPU threads",
            Self::Context => "context length",
            Self::ContextOf(tokens) => return write!(f, "{CONTEXT_OF}{tokens}"),
            Self::WhereToSetContext => "in the load options",
            Self::WhereToSetThinkBudget => "in the reply options",
            Self::Continue => "A continued reply",
            Self::Retry => "Ask for another reply",
            Self::Reload => "load the model anew",
            Self::Download => "fetch the model with a Hub client",
            Self::RepairDownload => "a client that compares hashes",
            Self::ConnectToServer => "connect to that server",
            Self::ShowPrompt => "A request for the prompt alone",
            Self::ShowLoadReport => "The load report",
            Self::AsAdapter => "as the adapter of the load",
            Self::AskForReply => "Ask for replies instead: the engine reports",
            Self::Quantize => "quantize it to a GGUF",
            Self::GetCompiler => "Install NVRTC, which is part of the CUDA toolkit",
        })
    }
}
