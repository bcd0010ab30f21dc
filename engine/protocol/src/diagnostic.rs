//! Notes, warnings and errors, as values that a front end chooses how to show.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How much a diagnostic matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Information that needs no action.
    Note,
    /// The work goes on, but not quite as the user may expect.
    Warning,
    /// The request or the action has failed.
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The kind of a diagnostic. It is shown and stored in kebab case, as `file-corrupt`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Code {
    // Loading a checkpoint.
    AdapterIgnored,
    AdapterMismatch,
    AdapterPartial,
    AdapterUnsupported,
    ArchitectureUnsupported,
    ConfigInvalid,
    ContextLimited,
    DefaultUnused,
    DeviceFallback,
    DeviceUnavailable,
    DraftMismatch,
    DraftUnused,
    ExpertsOnDisk,
    FileCorrupt,
    GpuUnused,
    GroupMaskSkipped,
    GroupSizeMissing,
    IndexStale,
    IndexerAbsent,
    KernelFallback,
    MemoryShort,
    MtpLayersIgnored,
    ProjectorMismatch,
    QuantBiasesMismatch,
    QuantLayoutMismatch,
    QuantMethodUnsupported,
    QuantModeRejected,
    QuantParamsRejected,
    TensorMissing,
    TensorShape,
    TensorUnused,
    VisionIgnored,

    // Answering.
    AnswerEmpty,
    AnswerInvalid,
    CallsAsText,
    CacheNotSaved,
    CacheStale,
    CallBroken,
    ContextExceeded,
    ContextTrimmed,
    DeviceFailed,
    InputInvalid,
    InternalError,
    ModelChanged,
    NonFiniteLogits,
    PictureAnimated,
    PictureDamaged,
    PictureTooLarge,
    PictureUnseen,
    PictureUnsupported,
    ProcessorMissing,
    ReplyCut,
    ReplyRepeats,
    SchemaUnmet,
    SchemaUnsupported,
    TemplateFailed,
    TemplateMissing,
    TextDropped,
    TokenizerGuessed,
    TokenizerMissing,
    TokenizerUnusable,
    ToolSchemaLoose,
    ToolsUnsupported,
    VisionUnavailable,

    // Finding models, and the user's own files.
    DownloadDelayed,
    DownloadFailed,
    FileReplaced,
    HistoryMoved,
    HistoryUnreadable,
    ModelNotFound,
    QuantSubstituted,
    ServerFailed,
    SettingIgnored,
    SettingsInvalid,
    TokenWithheld,
    ToolIgnored,
    ToolResultCut,
    ToolServerFailed,
    ToolTimedOut,
    TowerNotCopied,
    UpdateSkipped,
    WriteFailed,

    // Serving other programs.
    AccessDenied,
    FieldUnsupported,
    QueueFull,
    ServeFailed,
}

impl Code {
    /// The severity that every diagnostic of this kind has.
    pub fn severity(self) -> Severity {
        match self {
            Self::CacheNotSaved
            | Self::CacheStale
            | Self::DefaultUnused
            | Self::DownloadDelayed
            | Self::GpuUnused
            | Self::IndexStale
            | Self::IndexerAbsent
            | Self::MtpLayersIgnored
            | Self::PictureAnimated
            | Self::ProcessorMissing
            | Self::TokenWithheld
            | Self::TokenizerMissing
            | Self::VisionIgnored => Severity::Note,
            Self::AdapterIgnored
            | Self::AdapterPartial
            | Self::AnswerEmpty
            | Self::CallBroken
            | Self::ContextLimited
            | Self::ContextTrimmed
            | Self::DeviceFallback
            | Self::DraftUnused
            | Self::ExpertsOnDisk
            | Self::FileReplaced
            | Self::GroupMaskSkipped
            | Self::HistoryMoved
            | Self::KernelFallback
            | Self::PictureUnseen
            | Self::CallsAsText
            | Self::TowerNotCopied
            | Self::QuantSubstituted
            | Self::ReplyCut
            | Self::ReplyRepeats
            | Self::SchemaUnmet
            | Self::SettingIgnored
            | Self::SettingsInvalid
            | Self::TemplateMissing
            | Self::TensorUnused
            | Self::TextDropped
            | Self::TokenizerGuessed
            | Self::ToolSchemaLoose
            | Self::ToolIgnored
            | Self::ToolResultCut
            | Self::ToolTimedOut
            | Self::UpdateSkipped => Severity::Warning,
            _ => Severity::Error,
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One thing that the user should know, with the facts in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Diagnostic {
    /// The severity, which follows from the code.
    pub severity: Severity,
    /// The kind of diagnostic, for programs to match on.
    pub code: Code,
    /// The config key, tensor prefix or file at fault.
    pub subject: String,
    /// What was found, with the values.
    pub message: String,
    /// What the user can do. Only a note may leave it empty. See [`HintPhrase`](crate::HintPhrase) for its wording.
    pub hint: String,
}

impl Diagnostic {
    /// Creates a diagnostic with the severity of its `code`.
    pub fn new(code: Code, subject: impl Into<String>, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { severity: code.severity(), code, subject: subject.into(), message: message.into(), hint: hint.into() }
    }

    /// Whether the severity is [`Severity::Error`].
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} · {}: {}", self.severity, self.code, self.subject, self.message)
    }
}

impl std::error::Error for Diagnostic {}
