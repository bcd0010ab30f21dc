//! Turns a conversation into token ids and tokens into text: the tokenizer, the chat template and the reply parser.

pub mod calls;
mod fallback;
mod generation;
mod guard;
mod omissions;
mod pictures;
mod prompt;
mod reasoning;
mod settings;
mod template;
mod to_gguf;
mod tokenizer;
mod tools;

use std::collections::BTreeSet;
use std::sync::OnceLock;

use sconce_protocol::{Code, Diagnostic, LoadReport, ReasoningEffort};

use crate::checkpoint::Source;
use crate::load::Blind;
use fallback::FallbackTemplate;
use generation::GenerationConfig;
pub use omissions::Omission;
use pictures::PictureFormat;
pub use pictures::{PromptView, check_pictures};
pub use prompt::{Prompt, Rendered, unencodable};
use reasoning::{CHANNEL_END, Format};
pub use reasoning::{Format as ReasoningFormat, Part, Splitter, unfinished_start};
use settings::Settings;
use template::{Template, TemplateSource};
pub use template::{TemplateOptions, isolate_templates};
pub use to_gguf::GgufTarget;
pub use tokenizer::{Detokenizer, Tokenizer};
use tools::ToolSetup;
pub use tools::{check_calls, check_tools};
#[cfg(fuzzing)]
pub use {
    calls::properties::check as check_call_parser, reasoning::properties::check as check_reasoning,
    tokenizer::properties::check as check_tokenizer,
};

/// All that a model's files say about chatting with it.
pub struct ChatFormat {
    pub tokenizer: Tokenizer,
    template: Template,
    reasoning: Format,
    /// Whether the template has markers for reasoning.
    shows_reasoning: bool,
    reasoning_modes: OnceLock<ReasoningModes>,
    /// The BOS token of a GGUF, which leads every prompt whether or not the template writes it. That is llama.cpp's
    /// rule, and not transformers'.
    start_token: Option<u32>,
    end_tokens: BTreeSet<u32>,
    pub generation: GenerationConfig,
    pictures: Result<PictureFormat, Blind>,
    tools: ToolSetup,
}

/// What a template's output shows about reasoning.
pub struct ReasoningModes {
    /// Whether the template itself can turn reasoning on and off.
    pub switch: bool,
    /// Whether the template takes a reasoning effort.
    pub effort: bool,
    /// Whether the model is known to reason.
    pub reasons: bool,
    /// Whether the model reasons when the request leaves that open.
    pub by_default: bool,
}

impl ChatFormat {
    /// Returns `None` for a model without a tokenizer. Warnings and notes are added to `notices`.
    pub fn load(source: Source<'_>, notices: &mut Vec<Diagnostic>) -> Result<Option<Self>, Diagnostic> {
        Self::with_renderer(source, None, notices)
    }

    /// Loads the format of a model for which Ollama may name a `renderer`. A template in its files comes before that.
    pub fn with_renderer(
        source: Source<'_>,
        renderer: Option<&str>,
        notices: &mut Vec<Diagnostic>,
    ) -> Result<Option<Self>, Diagnostic> {
        let (path, found) = match source {
            Source::Folder(folder) => {
                let config = settings::tokenizer_config(folder)?;
                let Some(tokenizer) = Tokenizer::from_folder(folder, &config)? else { return Ok(None) };
                (folder, (Settings::from_folder(folder, &config, &tokenizer, notices)?, tokenizer))
            }
            Source::Gguf { path, metadata } => {
                let Some(tokenizer) = Tokenizer::from_gguf(metadata, notices)? else { return Ok(None) };
                (path, (Settings::from_gguf(metadata, &tokenizer, notices), tokenizer))
            }
        };
        let (Settings { template, mut tool_template, mut named_tokens, mut end_tokens, traits, generation }, tokenizer) =
            found;
        let is_gguf = matches!(source, Source::Gguf { .. });
        let mut tools = ToolSetup::default();
        let template = template.unwrap_or_else(|| {
            let traits = traits.with_renderer(renderer);
            let fallback = FallbackTemplate::of(&tokenizer, &traits);
            end_tokens.extend(fallback.ends.iter().filter_map(|spelling| tokenizer.id(spelling)));
            // Files without a template often do not name their BOS token either. A name that they give replaces this.
            let start = tokenizer.start_tokens().first().map(|&id| tokenizer.spelling(id).to_owned());
            named_tokens.splice(..0, start.map(|spelling| ("bos_token".to_owned(), spelling)));
            notices.push(template_missing(&path.display().to_string(), fallback.name, is_gguf));
            let source = |text| TemplateSource { text, origin: fallback.name.to_owned() };
            if let (None, Some(prompt)) = (&tool_template, fallback.tool_prompt(&tokenizer, &traits)) {
                tool_template = Some(source(fallback.text(&tokenizer, &traits, Some(prompt))));
                tools.conventions = Some(prompt.conventions());
            }
            source(fallback.text(&tokenizer, &traits, None))
        });
        tools.template = tool_template.map(|source| (source, named_tokens.clone()));
        let template = Template::new(template, &named_tokens)?;

        let shown = Format::detect(|marker| template.mentions(marker));
        if let (Some(Format::Channels(_)), Some(id)) = (shown, tokenizer.id(CHANNEL_END)) {
            end_tokens.remove(&id);
        }
        let reasoning = shown.unwrap_or_else(|| Format::by_vocabulary(|token| tokenizer.id(token).is_some()));
        Ok(Some(Self {
            start_token: tokenizer.start_tokens().first().copied().filter(|_| is_gguf),
            tokenizer,
            template,
            reasoning,
            shows_reasoning: shown.is_some(),
            reasoning_modes: OnceLock::new(),
            end_tokens,
            generation,
            pictures: Err(Blind::NoTower),
            tools,
        }))
    }

    pub fn end_tokens(&self) -> impl Iterator<Item = u32> {
        self.end_tokens.iter().copied()
    }

    pub fn ends_reply(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }

    pub fn reasoning_modes(&self) -> &ReasoningModes {
        self.reasoning_modes.get_or_init(|| {
            let probe = |think, effort| self.template.probe(TemplateOptions { think, effort, time: Some(0) });
            let off = probe(Some(false), None);
            let switch = probe(Some(true), None) != off;
            let effort = self.template.mentions("reasoning_effort")
                && probe(Some(true), Some(ReasoningEffort::Low)) != probe(Some(true), Some(ReasoningEffort::High));
            let reasons = self.shows_reasoning || switch || effort;
            ReasoningModes { switch, effort, reasons, by_default: reasons && !(switch && probe(None, None) == off) }
        })
    }

    /// Adds the reasoning modes to `report`, and whether the model can use tools.
    pub fn describe(&self, report: &mut LoadReport) {
        report.tools = self.call_format().is_some();
        let modes = self.reasoning_modes();
        report.reasons = modes.reasons;
        report.reasons_by_default = modes.by_default;
        report.reasoning_switch = modes.switch;
        report.reasoning_effort = modes.effort;
    }
}

fn template_missing(model: &str, format: &str, is_gguf: bool) -> Diagnostic {
    let message = format!("The model has no chat template, so {format} is used instead.");
    let hint = match is_gguf {
        true => "If answers ramble, use a GGUF of the model's instruct release that holds its template.",
        false => "If answers ramble, use the model's instruct release, or put its chat_template.jinja in its folder.",
    };
    Diagnostic::new(Code::TemplateMissing, model, message, hint)
}
