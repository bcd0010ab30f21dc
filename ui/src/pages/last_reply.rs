//! The record of the last reply, and the page of `/why`, which says where its time went.

use std::time::Duration;

use ratatui::style::Style;
use sconce_protocol::{Device, Kernels, TokenChoice, Usage};
use sconce_session::Id;

use super::pager::{definitions, heading};
use crate::cards::LoadedModel;
use crate::format::{self, bytes, count, dotted, duration, plural};
use crate::keymap::{Action, Keymap};
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

/// Fewer major page faults than this in one reply are ordinary.
const MANY_FAULTS: u64 = 100;

#[derive(Default)]
pub(crate) struct LastReply {
    pub id: Id,
    pub model: Option<LoadedModel>,
    pub usage: Usage,
    pub tokens: Vec<TokenChoice>,
    pub page_faults: Option<u64>,
}

impl LastReply {
    pub fn why(&self, theme: &Theme, width: usize, keymap: &Keymap) -> Sheet {
        let (usage, mut sheet) = (&self.usage, Sheet::new(width));
        let read = usage.prompt_tokens.saturating_sub(usage.cached_tokens);
        let prompt = [
            duration(usage.prompt_time),
            format!("{} read, {} cached", plural(read, "token"), count(usage.cached_tokens)),
            format::rate(read, usage.prompt_time).unwrap_or_default(),
        ];
        let generation = [
            duration(usage.generation_time),
            plural(usage.completion_tokens, "token"),
            format::generation_rate(usage).unwrap_or_default(),
        ];
        let mut times = vec![("prompt", dotted(prompt)), ("generation", dotted(generation))];
        if usage.reasoning_tokens > 0 {
            times.push((
                "  reasoning",
                dotted([duration(usage.reasoning_time), plural(usage.reasoning_tokens, "token")]),
            ));
        }
        if !usage.sampling_time.is_zero() {
            times.push(("  sampling", duration(usage.sampling_time)));
        }
        if usage.drafted_tokens > 0 {
            let guessed = format!("{} of {} right", usage.accepted_tokens, plural(usage.drafted_tokens, "token"));
            times.push(("  guessed", guessed));
        }
        if let Some(model) = &self.model {
            times.push(("device", dotted([model.hardware(), model.report.instruction_set.clone()])));
            if model.info.server.is_none() {
                let weights = dotted([bytes(model.report.memory.weights_bytes), model.report.format.clone()]);
                times.push(("weights", weights));
                times.extend(self.page_faults.map(|faults| ("paging", plural(faults as usize, "read") + " from disk")));
                times.push(("cache", plural(usage.discarded_tokens, "token") + " discarded"));
            }
        }
        heading(
            &mut sheet,
            theme,
            &format!("The last reply took {}", duration(usage.prompt_time + usage.generation_time)),
        );
        definitions(&mut sheet, theme.style(ColorRole::Muted), times.iter().map(|(name, text)| (*name, text.as_str())));
        heading(&mut sheet, theme, "What would make it faster");
        for advice in self.advice(read, keymap) {
            sheet.text(Span::new("  • ", theme.style(ColorRole::Accent)), &advice, Style::new());
        }
        sheet
    }

    /// Advice on what would make replies faster, with the likeliest gain first.
    fn advice(&self, tokens_read: usize, keymap: &Keymap) -> Vec<String> {
        let (usage, mut advice) = (&self.usage, Vec::new());
        let mut add = |applies: bool, text: &str| advice.extend(applies.then(|| text.to_owned()));
        add(
            usage.reasoning_tokens * 2 > usage.completion_tokens,
            &format!(
                "Most of the reply was reasoning. /think 128 limits it, and /think off skips it. {}",
                keymap.hint(Action::Think, "ends it early.")
            ),
        );
        match &self.model {
            Some(model) if model.info.server.is_none() => {
                let report = &model.report;
                let slow_prompt = usage.prompt_time > usage.generation_time.max(Duration::from_secs(1));
                add(
                    report.kernels == Kernels::Reference,
                    "These are the reference kernels. Start without --kernels reference.",
                );
                add(
                    report.experts_on_disk,
                    "The model is larger than the free memory, so experts are read from disk. One that fits is far faster.",
                );
                add(
                    crate::format::on_cpu(report).is_some(),
                    "The model is larger than the GPU's free memory, so the CPU runs a part. A smaller quantization or \
                     a lower /set context may fit, and be far faster.",
                );
                add(
                    self.page_faults.is_some_and(|faults| faults > MANY_FAULTS),
                    "Weights were read from disk. That is normal right after a load; if it goes on, memory is short: \
                     close other programs, lower /set context, or choose a smaller model.",
                );
                add(
                    slow_prompt && usage.discarded_tokens > tokens_read / 2,
                    "Earlier text changed, so the rest was read again. Edits, a new system prompt and trimming do that.",
                );
                add(
                    slow_prompt && usage.discarded_tokens <= tokens_read / 2,
                    "Most of the time went into reading new text. It is cached now, so the next turn starts sooner.",
                );
                add(usage.sampling_time * 5 > usage.generation_time, "Sampling was slow. /set top-k 40 shortens it.");
                let is_wide = ["f32", "f16", "bf16"].contains(&report.format.to_lowercase().as_str());
                add(
                    is_wide,
                    "Each token reads the weights from memory. A Q4_K_M file of this model is far smaller, and faster.",
                );
                add(
                    !is_wide && report.device == Device::Cpu,
                    "Each token reads the weights from memory, so only a smaller model generates much faster.",
                );
            }
            _ => add(true, "The server sets the speed; the times include the network."),
        }
        if advice.is_empty() {
            advice.push("Nothing stands out.".to_owned());
        }
        advice
    }
}
