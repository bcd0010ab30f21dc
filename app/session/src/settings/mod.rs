//! The settings that a user can choose for a model and its replies.
//!
//! The table in `table.rs` describes each setting once. The command line's flags, `/set` and its completion
//! (`text.rs`) and `models.toml` (`toml.rs`) all read that table.

mod table;
#[cfg(test)]
mod tests;
mod text;
mod toml;

use sconce_protocol::{Device, PictureDetail, ReasoningEffort, Sampling, check_stop};
use serde::{Deserialize, Serialize};

pub use self::table::{
    DEVICES, Kind, MAX_TOKENS, NO_ADAPTER, NO_DRAFT, PICTURE_DETAILS, Phase, SWITCH, Setting, THINK_MODES, all,
};
pub use self::text::{listed, think_mode};
pub use self::toml::count;

/// One layer of settings, such as a command's flags or a model's entry. A setting that is unset takes the next layer's
/// value, and in the end the model's own default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub system: Option<String>,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub max_rounds: Option<usize>,
    pub stop: Option<Vec<String>>,
    pub loop_guard: Option<bool>,
    pub think: Option<bool>,
    pub reasoning_effort: Option<ReasoningEffort>,
    pub think_budget: Option<usize>,
    pub speculate: Option<bool>,
    pub picture_detail: Option<PictureDetail>,
    /// The draft model, by any name that a model can have, or [`NO_DRAFT`].
    pub draft: Option<String>,
    /// The LoRA adapter, by its path or its Hub id, or [`NO_ADAPTER`].
    pub lora: Option<String>,
    pub context: Option<usize>,
    pub device: Option<Device>,
    pub threads: Option<usize>,
}

impl Settings {
    /// Returns these settings, with the unset ones taken from `defaults`.
    pub fn or(&self, defaults: &Self) -> Self {
        Self {
            system: self.system.clone().or_else(|| defaults.system.clone()),
            sampling: self.sampling.or(&defaults.sampling),
            max_tokens: self.max_tokens.or(defaults.max_tokens),
            max_rounds: self.max_rounds.or(defaults.max_rounds),
            stop: self.stop.clone().or_else(|| defaults.stop.clone()),
            loop_guard: self.loop_guard.or(defaults.loop_guard),
            think: self.think.or(defaults.think),
            reasoning_effort: self.reasoning_effort.or(defaults.reasoning_effort),
            think_budget: self.think_budget.or(defaults.think_budget),
            speculate: self.speculate.or(defaults.speculate),
            picture_detail: self.picture_detail.or(defaults.picture_detail),
            draft: self.draft.clone().or_else(|| defaults.draft.clone()),
            lora: self.lora.clone().or_else(|| defaults.lora.clone()),
            context: self.context.or(defaults.context),
            device: self.device.or(defaults.device),
            threads: self.threads.or(defaults.threads),
        }
    }

    /// Checks the ranges of the sampler settings, and the limits of the stop strings. The error starts with the name of
    /// the setting at fault.
    pub fn check(&self) -> Result<(), String> {
        self.sampling.check()?;
        check_stop(self.stop.as_deref().unwrap_or_default())
    }

    /// The adapter that these settings name, unless that is [`NO_ADAPTER`].
    pub fn adapter(&self) -> Option<&str> {
        self.lora.as_deref().filter(|name| *name != NO_ADAPTER)
    }

    /// The reasoning effort, unless reasoning is off.
    fn effort_in_use(&self) -> Option<ReasoningEffort> {
        self.reasoning_effort.filter(|_| self.think != Some(false))
    }

    /// Whether a model that was loaded with these settings also suits `other`.
    pub fn loads_like(&self, other: &Self) -> bool {
        all().filter(|setting| setting.phase == Phase::Load).all(|setting| setting.show(self) == setting.show(other))
    }
}
