//! The command line. Commands, flags and their meaning are a contract: add to them, and change none.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum, ValueHint};
use clap_complete::Shell;
use sconce_engine::quantize::Mix;
use sconce_protocol::{Device, Kernels};
use sconce_session::Settings;
use sconce_session::settings::MAX_TOKENS;

use crate::doctor::models::Kind;
use crate::history::LAST;
use crate::setting_flags::{ForLoad, ForReply, SettingFlags, between};

const EXAMPLES: &str = "\
MODEL is a name from models.toml, Ollama or LM Studio, a folder, a .gguf
file, or a Hub id: owner/name, or owner/name:Q4_K_M for one GGUF.

Examples:
  sconce                                 Chat; the first time, pick a model
  sconce smollm3-3b                      Chat with a model of the catalogue
  sconce --continue                      Reopen the last conversation
  git diff | sconce ask 'Review this.'   Print one answer
  sconce serve                           Let editors and agents use the models
  sconce history search tokio            Find saved conversations
  sconce pull Qwen/Qwen3-4B-GGUF:Q4_K_M  Download one quantization
  sconce inspect ./model                 Find out why a model is refused
  sconce doctor                          Check the GPU, for a bug report

In the chat, ? lists the keys and commands.
Exit status: 0 done, 1 refused or failed, 2 wrong usage, 130 interrupted.";

const ASK_EXAMPLES: &str = "\
Examples:
  sconce ask -m smollm2-135m 'What is the capital of France?'
  sconce ask -m smollm3-3b --think off 'Summarize this.' < notes.txt
  sconce ask --messages day.json --temperature 0 --json
  sconce ask -f src -f 'tests/*.rs' -f paper.pdf:3-7 'Does the code follow the paper?'
  sconce ask -m smolvlm-256m -f screenshot.png 'What does the error say?'
  sconce ask --schema invoice.json -f invoice.pdf 'Extract the invoice.'
  sconce ask --allow-tool files 'Where is the config file read?'
  sconce ask -c 'Why not?'";

const SERVE_EXAMPLES: &str = "\
A request may name any model of `sconce list`, which is then loaded.
If SCONCE_API_KEY is set, each request must carry that key.

Examples:
  sconce serve
  sconce serve smollm3-3b --port 8080 --context 32768";

const QUANTIZE_EXAMPLES: &str = "\
q8_0 halves a 16-bit model and changes its answers very little.
q4_k_m takes about 30% of the size, and its answers are a little worse.

Examples:
  sconce quantize HuggingFaceTB/SmolLM3-3B --to q4_k_m
  sconce quantize ./my-model --to q8_0 -o my-model.gguf";

const DOCTOR_EXAMPLES: &str = "\
It downloads nothing, and its report has no personal paths or names.
The exit status is 1 if a check fails.

Examples:
  sconce doctor
  sconce doctor experts mxfp4 --device cuda";

const HISTORY_EXAMPLES: &str = "\
ID is an id from the list, or the word last.

Examples:
  sconce history -n 10
  sconce history search door code --json
  sconce history export last notes.md
  sconce history delete 3f9a01c2
  sconce --resume 3f9a01c2";

pub fn version() -> &'static str {
    if cfg!(target_os = "macos") {
        concat!(env!("CARGO_PKG_VERSION"), " (back ends: cpu, metal)")
    } else if cfg!(feature = "cuda") {
        concat!(env!("CARGO_PKG_VERSION"), " (back ends: cpu, cuda)")
    } else {
        concat!(env!("CARGO_PKG_VERSION"), " (back ends: cpu)")
    }
}

/// A terminal chat for language models that run on your own machine
#[derive(Parser)]
#[command(version = version(), args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// The model to chat with [default: the one used last]
    pub model: Option<String>,
    #[command(flatten)]
    pub reopen: Reopen,
    /// The persona to chat with, or off [default: the one in config.toml]
    #[arg(long, value_name = "NAME")]
    pub persona: Option<String>,
    // `--completions` and `--man` are flags, because a new command would hide a model of its name.
    /// Print the script that completes commands and flags in a shell
    #[arg(long, value_name = "SHELL", exclusive = true)]
    pub completions: Option<Shell>,
    /// Print the man page
    #[arg(long, exclusive = true)]
    pub man: bool,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print one answer
    #[command(after_help = ASK_EXAMPLES, allow_negative_numbers = true)]
    Ask(Box<Ask>),
    /// Let other programs use the models, through OpenAI's and Anthropic's APIs
    #[command(after_help = SERVE_EXAMPLES)]
    Serve(Serve),
    /// List, search, export or delete saved conversations
    #[command(after_help = HISTORY_EXAMPLES, disable_help_subcommand = true)]
    History(History),
    /// Load a model and print its load report
    #[command(after_help = "Example:\n  sconce inspect ./model.gguf --json")]
    Inspect(Inspect),
    /// Print the log-probability of each token of a text, and its perplexity
    #[command(after_help = "Example:\n  sconce score smollm2-135m --text-file essay.txt")]
    Score(Score),
    /// Measure prompt and generation speed
    #[command(after_help = "Example:\n  sconce bench ./model.gguf -p 0 -n 64 -d 4096 --threads 4")]
    Bench(Bench),
    /// Download NVIDIA's compiler, which a GPU needs besides its driver
    #[command(after_help = "Example:\n  sconce setup cuda")]
    Setup(Setup),
    /// Check the GPU and the CPU on small built-in models, and print a report
    #[command(after_help = DOCTOR_EXAMPLES)]
    Doctor(Doctor),
    /// Download a model into the Hugging Face cache, or bring it up to date
    #[command(after_help = "Example:\n  sconce pull Qwen/Qwen3-4B-GGUF:Q4_K_M")]
    Pull(Pull),
    /// Write a smaller, faster GGUF of a float model
    #[command(after_help = QUANTIZE_EXAMPLES)]
    Quantize(Quantize),
    /// List the models on this machine
    #[command(after_help = "Example:\n  sconce list --all")]
    List(List),
    /// Remove a model from the Hugging Face cache, or one that sconce has quantized
    #[command(after_help = "Example:\n  sconce rm Qwen/Qwen3-4B-GGUF:Q4_K_M")]
    Rm(Target),
}

#[derive(Args)]
pub struct Format {
    /// Print exactly one JSON value, also on failure
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Target {
    /// A name from models.toml, a folder, a .gguf file, owner/name or owner/name:TAG
    pub model: String,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadFlags {
    #[command(flatten)]
    settings: SettingFlags<ForLoad>,
    /// `reference` runs plain operations in f32 [default: fast]
    #[arg(long, value_parser = kernels())]
    kernels: Option<Kernels>,
}

#[derive(Args)]
pub struct Ask {
    /// Piped input is appended to it
    pub prompt: Vec<String>,
    /// The model to ask [default: the one used last in the chat, else the only one on this machine]
    #[arg(short, long)]
    pub model: Option<String>,
    /// Attach a file, a picture, a folder, a glob in quotes, FILE:10-20 or a pipe (- is standard input); can be repeated
    #[arg(short, long = "file", value_name = "PATH", value_hint = ValueHint::AnyPath)]
    pub files: Vec<String>,
    /// Bind the answer to the JSON Schema in this file, or off for a conversation that has one
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub schema: Option<PathBuf>,
    /// Let the model call, unasked, this server of mcp.json, this built-in group or this one tool; can be repeated
    #[arg(long = "allow-tool", value_name = "NAME")]
    pub allowed_tools: Vec<String>,
    /// Messages to go on from, as a JSON list of {role, content}; - reads standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["last", "id", "save"])]
    pub messages: Option<PathBuf>,
    #[command(flatten)]
    pub reopen: Reopen,
    /// Keep this exchange out of the history
    #[arg(long, overrides_with = "save")]
    pub no_save: bool,
    /// Save this exchange whatever config.toml says, and give its conversation's id in the JSON
    #[arg(long)]
    pub save: bool,
    /// The persona to ask, or off [default: the one in config.toml]
    #[arg(long, value_name = "NAME")]
    pub persona: Option<String>,
    #[command(flatten)]
    settings: SettingFlags<ForReply>,
    /// Also say how long the prompt and the reply took
    #[arg(long)]
    pub timings: bool,
    /// Render and tokenize the prompt, without loading weights
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
pub struct Serve {
    /// The model to load at once, and to answer the requests that name none
    pub model: Option<String>,
    /// The address to listen on; any but a loopback address needs SCONCE_API_KEY
    #[arg(long, value_name = "H", default_value = crate::serve::LOOPBACK)]
    pub host: String,
    /// The port to listen on; 0 takes a free one [default: the one in config.toml, else 11435]
    #[arg(long, value_name = "N")]
    pub port: Option<u16>,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
pub struct Reopen {
    /// Go on with the last conversation
    #[arg(short = 'c', long = "continue")]
    pub last: bool,
    /// Go on with this conversation of `sconce history`
    #[arg(long = "resume", value_name = "ID", conflicts_with = "last")]
    pub id: Option<String>,
}

#[derive(Args)]
pub struct History {
    #[command(subcommand)]
    pub action: Option<HistoryAction>,
    /// List only the newest N
    #[arg(short = 'n', long, value_name = "N", global = true, value_parser = between(1, u32::MAX as usize))]
    pub limit: Option<usize>,
    /// Print exactly one JSON value, also on failure
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum HistoryAction {
    /// List the conversations, newest first; this is the default
    List,
    /// List the conversations that hold all of the words
    Search {
        /// Words or parts of words, in any case
        #[arg(required = true)]
        words: Vec<String>,
    },
    /// Print a conversation as Markdown, or write it to a file
    #[command(alias = "show")]
    Export {
        /// An id from the list, or last
        id: String,
        /// A name that ends in .md or .json
        #[arg(value_hint = ValueHint::FilePath)]
        file: Option<String>,
        /// Overwrite the file if it exists
        #[arg(long, requires = "file")]
        force: bool,
    },
    /// Delete conversations, and erase their text and pictures from the disk
    #[command(alias = "rm")]
    Delete {
        /// Ids from the list, or last
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
}

#[derive(Args)]
pub struct Pull {
    #[command(flatten)]
    pub target: Target,
    /// Also download the mmproj file with which a GGUF sees pictures
    #[arg(long)]
    pub projector: bool,
}

#[derive(Args)]
pub struct Setup {
    /// The back end to set up
    pub target: SetupTarget,
    /// Agree to the download and its licence without being asked
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SetupTarget {
    Cuda,
}

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
#[command(group = ArgGroup::new("input").required(true))]
pub struct Score {
    #[command(flatten)]
    pub target: Target,
    /// Token ids, used as given, as 5,17,3
    #[arg(long, value_name = "IDS", value_delimiter = ',', group = "input")]
    pub tokens: Vec<u32>,
    /// A text to tokenize
    #[arg(long, value_name = "FILE", group = "input")]
    pub text_file: Option<PathBuf>,
    /// A conversation, as `ask --messages` takes it; its whole prompt is scored
    #[arg(long, value_name = "FILE", group = "input")]
    pub messages: Option<PathBuf>,
    /// Tokens fed in each step; 1 is the generation path [default: as in the chat]
    #[arg(long, value_name = "N", value_parser = between(1, MAX_TOKENS))]
    pub chunk: Option<usize>,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
pub struct Quantize {
    #[command(flatten)]
    pub target: Target,
    /// The quantization to write
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = mixes())]
    pub to: Mix,
    /// The file or folder to write to [default: sconce's own folder, which `sconce list` shows]
    #[arg(short, long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    pub output: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long)]
    pub force: bool,
    /// Processor threads [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = between(1, 1024))]
    pub threads: Option<usize>,
}

fn mixes() -> impl TypedValueParser<Value = Mix> {
    PossibleValuesParser::new(["q8_0", "q4_k_m"]).try_map(|name| Mix::named(&name).ok_or("it is not a quantization"))
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub target: Target,
    /// Prompt tokens; 0 skips the phase
    #[arg(short, value_name = "N", default_value_t = 512, value_parser = between(0, MAX_TOKENS))]
    pub prompt: usize,
    /// Generated tokens; 0 skips the phase
    #[arg(short = 'n', value_name = "N", default_value_t = 128, value_parser = between(0, MAX_TOKENS))]
    pub generate: usize,
    /// Generated tokens in each step, as when a draft is verified
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = between(1, MAX_TOKENS))]
    pub step: usize,
    /// Tokens already in the cache
    #[arg(short, value_name = "N", default_value_t = 0, value_parser = between(0, MAX_TOKENS))]
    pub depth: usize,
    /// Repeats, of which the median counts
    #[arg(short, value_name = "N", default_value_t = 5, value_parser = between(1, 10_000))]
    pub repeats: usize,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
pub struct Doctor {
    /// The built-in models to run [default: all]
    #[arg(value_name = "KIND")]
    pub models: Vec<Kind>,
    /// The GPU to check beside the CPU; one that is named must be there
    #[arg(long, default_value = "auto", value_parser = devices())]
    pub device: Device,
    /// Only compare the results, and measure no speed
    #[arg(long)]
    pub no_timing: bool,
    #[command(flatten)]
    pub format: Format,
}

fn devices() -> impl TypedValueParser<Value = Device> {
    PossibleValuesParser::new(["auto", "cpu", "cuda", "metal"]).try_map(|name| serde_json::from_value(name.into()))
}

#[derive(Args)]
pub struct List {
    /// Also list the catalogue's downloads and servers
    #[arg(short, long)]
    pub all: bool,
    #[command(flatten)]
    pub format: Format,
}

impl LoadFlags {
    pub fn settings(&self) -> Settings {
        self.settings.values.clone()
    }

    pub fn kernels(&self) -> Kernels {
        self.kernels.unwrap_or_default()
    }
}

impl Reopen {
    /// The conversation that the flags name, if any.
    pub fn wanted(&self) -> Option<&str> {
        self.id.as_deref().or(self.last.then_some(LAST))
    }
}

impl Ask {
    pub fn settings(&self) -> Settings {
        self.settings.values.or(&self.load.settings())
    }
}

fn kernels() -> impl TypedValueParser<Value = Kernels> {
    PossibleValuesParser::new(["fast", "reference"]).try_map(|name| serde_json::from_value(name.into()))
}
