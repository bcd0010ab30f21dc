//! What a caller can ask of the engine, and the options of each request.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Message, Picture, PictureDetail, Sampling, Tool, ToolChoice};

/// One piece of work for the engine. Each ends in exactly one [`Outcome`](crate::Outcome).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Request {
    /// Replaces the loaded model by the folder or GGUF file at `path`. If the new model's headers or config are
    /// refused, the old one stays loaded.
    Load { path: PathBuf, options: LoadOptions },
    /// Reports what `Load` would, from headers alone. The loaded model stays.
    ///
    /// No GPU kernel is compiled, so a GPU in the report is only the device that `Load` would try first.
    Check { path: PathBuf, options: LoadOptions },
    /// Generates the next reply of a conversation. Always send the whole conversation: the engine reuses the prefix
    /// that its KV cache already holds.
    Reply { messages: Vec<Message>, options: ReplyOptions },
    /// Continues a text without a chat template, and ends as `Reply` does. All of it comes as `Text`. The options for
    /// conversations, reasoning and tools do not apply.
    Complete { prompt: RawPrompt, options: ReplyOptions },
    /// Prefills what is settled of a prompt that is still being written, so that its `Reply` starts sooner. It changes no
    /// reply. Cancel it as soon as there is other work: the KV cache keeps all but its last, short step.
    ReadAhead(UnsentMessage),
    /// Renders and tokenizes a conversation for the model at `path`, without loading its weights.
    Prompt { path: PathBuf, messages: Vec<Message>, options: ReplyOptions },
    /// Computes the log-probability of each token after the first. `chunk` is the number of tokens in a step, and
    /// defaults to that of a prompt.
    Score { input: ScoreInput, chunk: Option<usize> },
    /// Measures the speed of prefill and decoding, on random tokens.
    Bench(BenchPlan),
    /// Counts the tokens that a text takes inside a message.
    Count { text: String },
    /// Counts the tokens of each text, as `Count` does.
    CountEach { texts: Vec<String> },
    /// Says what the loaded model would be given of each picture. It reads only their headers, and loads no tower.
    MeasurePictures { pictures: Vec<Picture>, detail: PictureDetail },
    /// Counts the tokens that each tool takes in the loaded model's prompt.
    MeasureTools { tools: Vec<Tool> },
    /// Writes the KV cache to `path`. The file is written whole or not at all, and not if it would take more than
    /// `limit_bytes`. What `ReadAhead` has read of an unsent message is dropped first.
    SaveCache { path: PathBuf, limit_bytes: Option<u64> },
    /// Restores the KV cache from a file that `SaveCache` wrote. A file that is absent, stale or damaged restores
    /// nothing, and is not a failure.
    RestoreCache { path: PathBuf },
}

/// The hardware that runs a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Device {
    /// The build's GPU if it can run the model, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU alone.
    Cpu,
    /// An NVIDIA GPU. The CPU runs the part of a model that does not fit on it.
    Cuda,
    /// The GPU of a Mac with Apple silicon.
    Metal,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Which implementation of the arithmetic runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kernels {
    /// sconce's own kernels, which read the weights in their stored format.
    #[default]
    Fast,
    /// Plain candle operations in f32 on the CPU. They are slow, and are what the fast kernels are tested against.
    Reference,
}

/// The options of [`Request::Load`] and [`Request::Check`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The hardware to run on. A GPU that is named here and cannot be used is an error.
    pub device: Device,
    /// The kernels to run.
    pub kernels: Kernels,
    /// The number of CPU threads. The default is one for each physical core.
    pub threads: Option<usize>,
    /// The context, in tokens. The default is the longest that fits in memory with room to spare, up to the model's
    /// limit and 65,536.
    pub context: Option<usize>,
    /// The least that the default context may be, if the model's limit allows. It does not apply if `context` is set.
    pub min_context: usize,
    /// Sampler defaults for the settings that the model's files leave unset.
    pub advised_sampling: Sampling,
    /// The bytes of host memory that the model may take, including those that the loaded model gives back. If unset,
    /// memory is not checked.
    pub memory_free: Option<u64>,
    /// A folder in which compiled GPU kernels are kept. If unset, each load compiles them again.
    pub kernel_cache: Option<PathBuf>,
    /// An absolute path whose folders may each hold a copy of NVRTC. They are searched after the system's library path.
    pub nvrtc_downloads: Option<PathBuf>,
    /// The folder or GGUF file that drafts tokens for speculative decoding: a smaller model with the same vocabulary,
    /// Gemma 4's assistant, or an MTP head in a file of its own.
    pub draft: Option<PathBuf>,
    /// The LoRA adapter to apply: a folder from PEFT or mlx-lm, the safetensors file in one, or a GGUF file.
    pub adapter: Option<PathBuf>,
    /// The `mmproj` file with a GGUF's vision tower. If unset, one is looked for beside the model.
    pub projector: Option<PathBuf>,
    /// Whether a fault of `projector` costs only the pictures, as for a file that the caller has found and the user has
    /// not named. Otherwise it fails the load.
    pub projector_is_optional: bool,
    /// The `renderer` in the config of an Ollama model. It helps to choose the chat format if the file has no template.
    pub renderer: Option<String>,
    /// Whether to leave out the MTP head in the model's own files, which saves its memory and its work on each prompt.
    pub skip_own_head: bool,
}

/// How long a model reasons, where its template has such a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ReasoningEffort {
    Low,
    Medium,
    High,
}

impl fmt::Display for ReasoningEffort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The options of [`Request::Reply`] and [`Request::Prompt`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ReplyOptions {
    /// [`LoadOptions::renderer`] for [`Request::Prompt`], which has no load. A reply follows the loaded model's.
    pub renderer: Option<String>,
    /// [`LoadOptions::projector`] for [`Request::Prompt`], likewise.
    pub projector: Option<PathBuf>,
    /// The sampler settings. Those that are unset take the model's defaults.
    pub sampling: Sampling,
    /// The most tokens to generate, including reasoning. If unset, the reply may fill the context.
    pub max_tokens: Option<usize>,
    /// Stop strings: the answer ends before the first of these texts. They are not looked for in reasoning.
    pub stop: Vec<String>,
    /// Whether a reply that keeps repeating one passage is ended. The default is on.
    pub loop_guard: Option<bool>,
    /// Whether the model reasons before it answers. If unset, the chat template decides.
    pub think: Option<bool>,
    /// How long the model reasons. It applies if [`LoadReport::reasoning_effort`](crate::LoadReport::reasoning_effort)
    /// is set, unless `think` is off.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// The most tokens of reasoning. After that many, the reasoning is closed and the model goes on to answer.
    pub think_budget: Option<usize>,
    /// The time that chat templates see, in seconds since 1970. The default is now. Keep it fixed within a
    /// conversation: a template that prints the date would otherwise void the KV cache at midnight.
    pub started_at: Option<i64>,
    /// Whether to continue the last message, which must be a reply. The model goes on inside its reasoning if it has no
    /// answer yet. Events carry only the new text, which is to be appended as it is.
    pub continue_last: bool,
    /// Whether to send an [`Event::Token`](crate::Event::Token) for each generated token.
    pub token_probabilities: bool,
    /// How many alternatives each such event lists, up to [`MAX_ALTERNATIVES`]. The default is five.
    pub alternatives: Option<usize>,
    /// Whether to use speculative decoding, which verifies several drafted tokens in one step. It changes the speed, and
    /// not the distribution. The default is on.
    pub speculate: Option<bool>,
    /// How finely the model looks at pictures.
    pub picture_detail: PictureDetail,
    /// The tools that the model is offered. Its calls come as [`Event::Call`](crate::Event::Call).
    pub tools: Vec<Tool>,
    /// Whether the reply must call one of `tools`.
    pub tool_choice: ToolChoice,
    /// Whether the reply ends after its first call.
    pub single_call: bool,
    /// The JSON Schema that the answer must obey. Reasoning and calls are not bound by it.
    pub schema: Option<serde_json::Value>,
    /// The indices of the messages whose exchanges stay when old ones are dropped to fit the context.
    pub pinned: Vec<usize>,
    /// Whether to end with [`Outcome::Overflowed`](crate::Outcome::Overflowed) rather than drop an exchange.
    pub keep_all: bool,
    /// Whether to drop no exchange, and fail with `context-exceeded` if the whole prompt does not fit.
    pub refuse_overflow: bool,
    /// Whether the request is one of several callers'. The engine then keeps the KV caches of their conversations side by
    /// side, and apart from the one that all other requests use.
    pub shared_cache: bool,
}

/// The most that [`ReplyOptions::alternatives`] may be.
pub const MAX_ALTERNATIVES: usize = 20;

/// The input of [`Request::Complete`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum RawPrompt {
    /// A text, which gets the tokenizer's start tokens if it lacks them. A control token that it spells is that token.
    Text(String),
    /// Token ids, which are read as they are.
    Tokens(Vec<u32>),
}

/// The input of [`Request::ReadAhead`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct UnsentMessage {
    /// The conversation. It ends in the user's message as it stands, which may be empty, or else in the reply that
    /// `options` continues.
    pub messages: Vec<Message>,
    /// The options that the reply will have.
    pub options: ReplyOptions,
    /// How many bytes at the message's end are being typed, and so may well be deleted again. The rest, such as an
    /// attachment, is kept in a snapshot by a model that cannot rewind freely.
    pub typed_bytes: usize,
    /// Whether only to report what is unread, and leave the KV cache as it is.
    pub only_count: bool,
    /// Whether only to count if reading would discard many tokens that were sent or generated. The outcome is then
    /// `CacheSpared`. Set it while the user may still take back what changed the prompt.
    pub spare_cache: bool,
}

/// Says what is wrong with a list of stop strings. Internal: the limits bound the work for each token.
#[doc(hidden)]
pub fn check_stop(stop: &[String]) -> Result<(), String> {
    const MOST: usize = 256;
    const MOST_BYTES: usize = 1024;
    if stop.len() > MOST {
        return Err(format!("stop may hold {MOST} texts, not {}", stop.len()));
    }
    match stop.iter().find(|text| !(1..=MOST_BYTES).contains(&text.len())) {
        Some(text) => Err(format!("stop must be a text of 1 to {MOST_BYTES} bytes, not {}", text.len())),
        None => Ok(()),
    }
}

/// The input of [`Request::Score`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ScoreInput {
    /// Token ids, which are scored as they are.
    Tokens(Vec<u32>),
    /// Plain text, which is tokenized with the tokenizer's start tokens and without a chat template.
    Text(String),
    /// A conversation, which may have pictures. The tokens are the prompt that `Reply` would read with these options.
    /// A picture's rows count as its placeholder token.
    Messages { messages: Vec<Message>, options: Box<ReplyOptions> },
}

/// The sizes of a benchmark, in tokens, as in `llama-bench`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BenchPlan {
    /// The tokens to read as a prompt. Zero skips the prefill phase.
    pub prompt: usize,
    /// The tokens to generate. Zero skips the decoding phase.
    pub generate: usize,
    /// The tokens in each step of the decoding phase. Every token of a step gets logits, as when a draft is verified.
    pub step: usize,
    /// The tokens that are already in the KV cache when a run starts.
    pub depth: usize,
    /// How many times each phase is timed.
    pub repeats: usize,
}

impl Default for BenchPlan {
    fn default() -> Self {
        Self { prompt: 512, generate: 128, step: 1, depth: 0, repeats: 5 }
    }
}
