//! What the engine tells its caller: the events of a running request, and its outcome.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{CallEvent, Device, Diagnostic, Kernels, PictureSize, SAMPLER_SETTINGS, Sampling, SamplingSource, Vision};

/// Something that happens while a request runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A long stage of the request has advanced.
    Progress(Progress),
    /// A note, a warning or an error.
    Diagnostic(Diagnostic),
    /// The next piece of the model's reasoning, without its markers.
    Reasoning(String),
    /// The next piece of the answer.
    Text(String),
    /// The model is writing a call of a tool, or has ended one.
    Call(CallEvent),
    /// A generated token and its probabilities, if the request asked for them. Markers and the end token are included.
    Token(TokenChoice),
    /// How much of an unsent prompt the model has yet to read. `ReadAhead` sends it first, and after each step.
    Unread(Unread),
    /// The end of a request, for callers that pass events through a channel. It comes once for each request, and last.
    Finished(Outcome),
}

/// One generated token and its alternatives. The probabilities are the model's own, before any sampler setting.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TokenChoice {
    /// The token that was sampled.
    pub chosen: Candidate,
    /// The likeliest other tokens, likeliest first.
    pub alternatives: Vec<Candidate>,
}

/// A token and its probability.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Candidate {
    /// The token's text. A byte that is only part of a character is spelled as `<0xF0>`.
    pub text: String,
    /// The bytes that the token stands for.
    #[serde(skip)]
    pub bytes: Vec<u8>,
    /// The token's probability, from 0 to 1.
    pub probability: f32,
    /// Whether the token is no part of the reply's text, as one that ends the reply or its reasoning.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_marker: bool,
}

impl Candidate {
    /// Creates a candidate.
    pub fn new(text: impl Into<String>, probability: f32) -> Self {
        let text = text.into();
        Self { bytes: text.clone().into(), text, probability, is_marker: false }
    }
}

/// How far a stage has come. The [`Stage`] gives the unit of `done` and `total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub stage: Stage,
    pub done: u64,
    pub total: u64,
}

/// The part of a prompt that the KV cache does not hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unread {
    pub tokens: usize,
    /// The time that these tokens would take at the speed of recent prefills. It is unset until one has been timed.
    pub time: Option<Duration>,
}

/// A part of a request that can take long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// A model is being downloaded. Progress is in bytes.
    Downloading,
    /// The weights are being read. Progress is in layers.
    Loading,
    /// The model is reading the prompt (prefill). Progress is in tokens.
    ReadingPrompt,
    /// The vision tower is reading pictures. Progress is in its blocks, over all the tiles that it has yet to read.
    ReadingPictures,
    /// A benchmark is running. Progress is in timed runs.
    Measuring,
    /// The GPU is taking the weights, and its kernels are being compiled and checked. There is no count.
    PreparingGpu,
    /// A server has asked for a pause. Progress is in seconds.
    Waiting,
    /// The hashes of downloaded files are being checked. Progress is in bytes.
    Verifying,
    /// A quantized copy of a model is being written. Progress is in bytes of the copy.
    Quantizing,
}

/// How a request ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// The result of `Load` and of `Check`.
    Loaded(Box<LoadReport>),
    /// The result of a `Reply` that began to generate, however it ended.
    Replied { finish_reason: FinishReason, usage: Usage },
    /// The result of a `Reply` or `ReadAhead` that has read nothing because of `keep_all`.
    Overflowed,
    /// The result of `ReadAhead`: how many tokens it has read.
    ReadAhead { tokens: usize },
    /// The result of a `ReadAhead` that has read nothing because of `spare_cache`.
    CacheSpared,
    /// The result of `Prompt`: the rendered chat template, and its tokens.
    Prompt { text: String, tokens: Vec<u32> },
    /// The result of `Score`. `logprobs[i]` is the natural log of the probability of `tokens[i + 1]`.
    Scored { tokens: Vec<u32>, logprobs: Vec<f64> },
    /// The result of `Bench`.
    Benched(BenchRates),
    /// The result of `Count`.
    Counted { tokens: usize },
    /// The result of `CountEach`.
    CountedEach { tokens: Vec<usize> },
    /// The result of `MeasurePictures`.
    MeasuredPictures { sizes: Vec<PictureSize> },
    /// The result of `MeasureTools`: the `tokens` of each tool, and the `overhead` of the template's instructions, which
    /// a prompt with any tools has once.
    MeasuredTools { tokens: Vec<usize>, overhead: usize },
    /// The result of `SaveCache`. Both numbers are zero if nothing was written.
    CacheSaved { tokens: usize, bytes: u64 },
    /// The result of `RestoreCache`. The number is zero if nothing was restored.
    CacheRestored { tokens: usize },
    /// The request was cancelled before it had a result.
    Cancelled,
    /// The request was refused or has failed. At least one error diagnostic came before.
    Failed,
}

/// What a model is, and how it runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LoadReport {
    /// The model's family, as `model_type` spells it.
    pub architecture: String,
    /// The number of decoder layers.
    pub layers: usize,
    /// How the weights are stored, such as `bf16` or `Q4_K_M`.
    pub format: String,
    /// The LoRA adapter that the model runs with.
    pub adapter: Option<AdapterReport>,
    /// The device that runs the model. It is never `Auto`.
    pub device: Device,
    /// The kernels that run the model.
    pub kernels: Kernels,
    /// The instruction set of the CPU kernels, such as `avx2`, or the GPU's name.
    pub instruction_set: String,
    /// The number of CPU threads.
    pub threads: usize,
    /// The context, in tokens.
    pub context: usize,
    /// The longest context that the model declares.
    pub context_limit: usize,
    /// The memory that the model needs, on the GPU and the host together.
    pub memory: Memory,
    /// How the model is divided between the GPU and the host. It is set only on a GPU that has memory of its own.
    pub division: Option<Division>,
    /// Whether experts are read from disk as they are chosen, because the model is larger than the free memory.
    pub experts_on_disk: bool,
    /// What drafts tokens for speculative decoding besides prompt lookup, such as `MTP head` or a draft model's name.
    pub drafter: Option<String>,
    /// Whether the model can see pictures.
    pub vision: Vision,
    /// Whether the model can be offered tools.
    pub tools: bool,
    /// Whether the model is known to reason before it answers.
    pub reasons: bool,
    /// Whether the model reasons when the request leaves that open.
    pub reasons_by_default: bool,
    /// Whether the chat template can switch reasoning on and off.
    pub reasoning_switch: bool,
    /// Whether the chat template takes a reasoning effort.
    pub reasoning_effort: bool,
    /// The default sampler settings of a reply.
    pub sampling: Sampling,
    /// Where each default comes from, by its name in `sampling`. A setting that nothing sets has no entry.
    pub sampling_sources: BTreeMap<String, SamplingSource>,
    /// How long the load took, in milliseconds.
    pub load_ms: u64,
}

impl LoadReport {
    /// Internal: lays `sampling` over the defaults so far, and records its source.
    #[doc(hidden)]
    pub fn prefer_sampling(&mut self, sampling: &Sampling, source: SamplingSource) {
        let given = SAMPLER_SETTINGS.iter().filter(|setting| setting.show(sampling).is_some());
        self.sampling_sources.extend(given.map(|setting| (setting.key(), source)));
        self.sampling = sampling.or(&self.sampling);
    }
}

/// A LoRA adapter that is applied to a model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AdapterReport {
    /// The file of its tensors.
    pub path: String,
    /// `PEFT`, `MLX` or `GGUF`.
    pub format: String,
    /// The highest rank of its updates.
    pub rank: usize,
    /// The size of its weights in memory. The model's [`Memory`] includes it.
    pub bytes: u64,
}

/// The memory that a model needs with a full context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Memory {
    /// The weights, without the embedding tables that mostly stay on disk.
    pub weights_bytes: u64,
    /// The KV cache, recurrent state and snapshots.
    pub cache_bytes: u64,
    /// Activations, logits and the program itself.
    pub working_bytes: u64,
    /// The part of the weights that can stay on disk until it is used: nearly all routed experts.
    pub streamable_bytes: u64,
    /// The part of the weights that is routed experts, whether or not they can stay on disk.
    pub expert_bytes: u64,
}

impl Memory {
    /// The memory with which the model runs at full speed.
    pub fn total_bytes(&self) -> u64 {
        self.weights_bytes.saturating_add(self.cache_bytes).saturating_add(self.working_bytes)
    }

    /// The least memory with which the model runs at all, with its experts on disk.
    pub fn least_bytes(&self) -> u64 {
        self.total_bytes().saturating_sub(self.streamable_bytes)
    }
}

/// How a model is divided between a GPU and the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Division {
    /// What the model takes of the GPU's own memory.
    pub gpu_memory: Memory,
    /// What the model takes of the host's memory.
    pub host_memory: Memory,
    /// How many of the last layers run on the CPU.
    pub cpu_layers: usize,
    /// How many layers on the GPU have their routed experts run by the CPU.
    pub cpu_expert_layers: usize,
    /// Whether the CPU runs the output matrix.
    pub cpu_output: bool,
    /// The part of the GPU's working memory through which the CPU's layers and experts are streamed for prompts. It is
    /// zero if nothing is streamed.
    pub slab_bytes: u64,
}

impl Division {
    /// Describes what the CPU runs, such as `the experts of 12 layers`. Returns `None` if the GPU runs everything.
    pub fn on_cpu(&self) -> Option<String> {
        let mut parts = Vec::new();
        match self.cpu_expert_layers {
            0 => {}
            1 => parts.push("the experts of 1 layer".to_owned()),
            count => parts.push(format!("the experts of {count} layers")),
        }
        match self.cpu_layers {
            0 => {}
            1 => parts.push("the last layer".to_owned()),
            count => parts.push(format!("the last {count} layers")),
        }
        parts.extend(self.cpu_output.then(|| "the output matrix".to_owned()));
        let last = parts.pop()?;
        Some(if parts.is_empty() { last } else { format!("{} and {last}", parts.join(", ")) })
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// The model ended the reply, or a stop string did.
    Stop,
    /// The model ended the reply with complete calls, and waits for their results.
    #[serde(rename = "tool_calls")]
    ToolCalls,
    /// A limit cut the reply short. [`Usage::cut_by`] names it.
    Length,
    /// The caller cancelled the reply.
    Cancelled,
    /// The reply failed. An error diagnostic came before.
    Error,
}

/// What cut a reply short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Limit {
    /// The request's `max_tokens` was reached.
    MaxTokens,
    /// The context is full.
    Context,
    /// The reply kept repeating one passage.
    LoopGuard,
    /// The caller's tool loop has run its most rounds. The engine itself never sets this.
    MaxRounds,
    /// A remote server's own limit. Servers do not say which.
    Server,
}

/// The token counts and times of one reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// The tokens of the whole prompt.
    pub prompt_tokens: usize,
    /// The tokens of the prompt that the KV cache already held, including those that were read ahead.
    pub cached_tokens: usize,
    /// If exchanges were dropped to fit the context, the index of the message from which on the model saw them all.
    pub first_seen: Option<usize>,
    /// The generated tokens, including reasoning and the end token.
    pub completion_tokens: usize,
    /// The part of `completion_tokens` that was reasoning.
    pub reasoning_tokens: usize,
    /// The time from the request to the first token.
    pub prompt_time: Duration,
    /// The time from the first token to the last.
    pub generation_time: Duration,
    /// The part of `generation_time` that went into reasoning.
    pub reasoning_time: Duration,
    /// Whether a budget or "answer now" closed the reasoning.
    pub reasoning_cut_short: bool,
    /// The tokens that the KV cache held and the prompt could not use, as after an edit or a trim.
    pub discarded_tokens: usize,
    /// The part of the reply's time that went into sampling rather than running the model.
    pub sampling_time: Duration,
    /// The tokens that speculative decoding drafted and verified.
    pub drafted_tokens: usize,
    /// The drafted tokens that were right, and so needed no step of their own.
    pub accepted_tokens: usize,
    /// The limit that ended the reply, if the finish reason is `Length`.
    pub cut_by: Option<Limit>,
    /// The stop string of the request that ended the reply, if one did.
    #[serde(skip)]
    pub stop_string: Option<String>,
}

/// The median speeds of a benchmark, in tokens a second.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct BenchRates {
    /// The speed of reading a prompt, unless that phase was skipped.
    pub prefill_tps: Option<f64>,
    /// The speed of generating, unless that phase was skipped.
    pub decode_tps: Option<f64>,
}
