//! The table of settings: the name, type, range and help of each.
//!
//! The rows of the sampler settings are the protocol's [`SAMPLER_SETTINGS`], because the engine checks their ranges too.

use sconce_protocol::{SAMPLER_SETTINGS, SamplerSetting};

use super::Settings;

pub const MAX_TOKENS: usize = 1 << 30;
const MAX_THREADS: usize = 1024;
const MAX_ROUNDS: usize = 1000;

/// The value of `draft` that overrides a lower layer's draft model with none.
pub const NO_DRAFT: &str = "off";
/// The value of `lora` that overrides a lower layer's adapter with none.
pub const NO_ADAPTER: &str = "off";

pub const SWITCH: [&str; 2] = ["on", "off"];
pub const THINK_MODES: [&str; 5] = ["on", "off", "low", "medium", "high"];
pub const PICTURE_DETAILS: [&str; 3] = ["low", "normal", "high"];
pub const DEVICES: [&str; 4] = ["auto", "cpu", "cuda", "metal"];

/// One row of the table.
#[derive(Clone, Copy)]
pub struct Setting {
    /// The name in kebab case, which is the flag and the key of `/set`.
    pub name: &'static str,
    pub kind: Kind,
    pub phase: Phase,
    /// The description in the list of `/set`. It is `None` if the chat has another command for the setting.
    pub about: Option<&'static str>,
    /// The description in `--help`.
    pub help: &'static str,
}

/// When a setting takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The setting is fixed when a model is loaded, so a change loads the model again.
    Load,
    /// The setting goes with each request for a reply.
    Reply,
}

/// The type and range of a setting, and the field of [`Settings`] that holds it.
#[derive(Clone, Copy)]
pub enum Kind {
    Text(Field<String>),
    /// The name of a model, which the program resolves.
    Model(Field<String>),
    /// The name of a file or a folder, which the program resolves.
    Path(Field<String>),
    /// A whole number from `least` to `most`.
    Count {
        field: Field<usize>,
        least: usize,
        most: usize,
    },
    /// One of [`SWITCH`].
    Switch(Field<bool>),
    Sampler(SamplerSetting),
    /// A list of stop strings, to which each new value is added.
    Stop,
    /// One of [`THINK_MODES`], which sets both `think` and `reasoning_effort`.
    Think,
    /// One of [`PICTURE_DETAILS`].
    PictureDetail,
    /// One of [`DEVICES`].
    Device,
}

/// Reads and writes one field of [`Settings`].
#[derive(Clone)]
pub struct Field<T> {
    pub(super) get: fn(&Settings) -> Option<T>,
    pub(super) set: fn(&mut Settings, Option<T>),
}

impl<T: Clone> Copy for Field<T> {}

macro_rules! field {
    ($name:ident) => {
        Field { get: |settings| settings.$name.clone(), set: |settings, value| settings.$name = value }
    };
}

const SYSTEM: Setting = Setting {
    name: "system",
    kind: Kind::Text(field!(system)),
    phase: Phase::Reply,
    about: None,
    help: "The system prompt",
};

const OTHERS: [Setting; 13] = [
    Setting {
        name: "max-tokens",
        kind: Kind::Count { field: field!(max_tokens), least: 1, most: MAX_TOKENS },
        phase: Phase::Reply,
        about: Some("The longest reply"),
        help: "The longest reply, reasoning included [default: until the context is full]",
    },
    Setting {
        name: "stop",
        kind: Kind::Stop,
        phase: Phase::Reply,
        about: Some("Adds a text that ends the answer; off for none"),
        help: "End the answer before this text; it may be given several times",
    },
    Setting {
        name: "loop-guard",
        kind: Kind::Switch(field!(loop_guard)),
        phase: Phase::Reply,
        about: Some("off lets a reply repeat itself without end"),
        help: "Whether to cut a reply that keeps repeating one passage [default: on]",
    },
    Setting {
        name: "think",
        kind: Kind::Think,
        phase: Phase::Reply,
        about: None,
        help: "Whether the model reasons before it answers, or with what effort [default: as its template has it]",
    },
    Setting {
        name: "think-budget",
        kind: Kind::Count { field: field!(think_budget), least: 0, most: usize::MAX },
        phase: Phase::Reply,
        about: None,
        help: "Close the reasoning after this many tokens",
    },
    Setting {
        name: "speculate",
        kind: Kind::Switch(field!(speculate)),
        phase: Phase::Reply,
        about: Some("off checks no guessed tokens"),
        help: "Whether to check several guessed tokens at once, which changes only the speed [default: on]",
    },
    Setting {
        name: "picture-detail",
        kind: Kind::PictureDetail,
        phase: Phase::Reply,
        about: Some("low, normal or high; more detail is slower"),
        help: "How finely the model looks at pictures; more detail takes more tokens and time [default: normal]",
    },
    Setting {
        name: "max-rounds",
        kind: Kind::Count { field: field!(max_rounds), least: 1, most: MAX_ROUNDS },
        phase: Phase::Reply,
        about: Some("The most rounds of tool calls in a reply"),
        help: "The most rounds of tool calls in a reply [default: 20]",
    },
    Setting {
        name: "draft",
        kind: Kind::Model(field!(draft)),
        phase: Phase::Load,
        about: Some("A small model that guesses tokens; reloads"),
        help: "A smaller model with the same vocabulary, which guesses tokens for this one, or off",
    },
    Setting {
        name: "lora",
        kind: Kind::Path(field!(lora)),
        phase: Phase::Load,
        about: Some("A LoRA adapter, or off; reloads the model"),
        help: "A LoRA adapter for the model: a PEFT or MLX folder, a GGUF file or a Hub id, or off",
    },
    Setting {
        name: "device",
        kind: Kind::Device,
        phase: Phase::Load,
        about: Some("auto, cpu, cuda or metal; reloads the model"),
        help: "Where the model runs [default: auto]",
    },
    Setting {
        name: "threads",
        kind: Kind::Count { field: field!(threads), least: 1, most: MAX_THREADS },
        phase: Phase::Load,
        about: Some("Processor threads; reloads the model"),
        help: "Processor threads [default: one for each physical core]",
    },
    Setting {
        name: "context",
        kind: Kind::Count { field: field!(context), least: 1, most: MAX_TOKENS },
        phase: Phase::Load,
        about: Some("Tokens that the model sees; reloads it"),
        help: "Tokens that the model can see [default: the most that fit in memory, up to its own limit and 65536]",
    },
];

/// Every setting, in the order in which they are listed and saved.
pub fn all() -> impl Iterator<Item = Setting> {
    let samplers = SAMPLER_SETTINGS.map(|sampler| Setting {
        name: sampler.flag,
        kind: Kind::Sampler(sampler),
        phase: Phase::Reply,
        about: Some(sampler.about),
        help: sampler.help,
    });
    [SYSTEM].into_iter().chain(samplers).chain(OTHERS)
}
