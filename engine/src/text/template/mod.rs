//! Chat templates. A template is a program from a model's files, so it runs in a child process where the host allows.

mod child;
mod input;
mod jinja;
mod python;
mod watchdog;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use sconce_protocol::{Code, Diagnostic, Message, ReasoningEffort, Role};
use serde::{Deserialize, Serialize};

use self::child::Isolated;
pub use self::child::isolate_templates;
pub use self::input::{TemplateInput, TemplateMessage};
use self::jinja::{Compiled, Definition};

pub const GGUF_TEMPLATE_KEY: &str = "tokenizer.chat_template";
pub const GGUF_TOOL_TEMPLATE_KEY: &str = "tokenizer.chat_template.tool_use";

/// The limit on a template's size. The longest published templates take about 20 KB.
const SOURCE_LIMIT: usize = 256 << 10;
/// The stack for a template that runs in this process. An overflow would end the process, so it holds the deepest
/// values that a short conversation's fuel can build. Only the part that is used takes memory.
const IN_PROCESS_STACK_BYTES: usize = 512 << 20;

/// The message with which a template is tried out.
const PROBE: &str = "Hello";

#[derive(Clone)]
pub struct TemplateSource {
    pub text: String,
    /// The file or key that holds it.
    pub origin: String,
}

/// What a request sets for a template, beside the messages.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TemplateOptions {
    pub think: Option<bool>,
    pub effort: Option<ReasoningEffort>,
    /// The time that the template sees, in seconds since 1970. The default is now.
    pub time: Option<i64>,
}

/// Which messages a template gets as a list of parts, and not as a string.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Parts {
    /// Whether all do.
    always: bool,
    /// The text that stands for a picture. A message that has it always does.
    marker: Option<String>,
}

/// Why a template gave no text.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Failure {
    /// What the template did, as the rest of a sentence about it.
    Template(String),
    TimedOut {
        seconds: u32,
    },
    /// Why the system refused a thread or a process. The template is not at fault.
    NoResources(String),
}

enum Renderer {
    Isolated(Isolated),
    InProcess {
        compiled: Box<Compiled>,
        /// The time limit of a rendering whose thread was abandoned. No other rendering is started after that.
        abandoned: OnceLock<u32>,
    },
}

impl Renderer {
    fn new(definition: Definition) -> Result<Self, Failure> {
        if child::is_available() {
            return Isolated::new(definition).map(Self::Isolated);
        }
        let compiled = Box::new(Compiled::new(definition, IN_PROCESS_STACK_BYTES)?);
        Ok(Self::InProcess { compiled, abandoned: OnceLock::new() })
    }

    fn render(&self, input: &TemplateInput, options: TemplateOptions, parts: &Parts) -> Result<String, Failure> {
        match self {
            Self::Isolated(isolated) => isolated.render(input, options, parts),
            Self::InProcess { compiled, abandoned } => {
                if let Some(&seconds) = abandoned.get() {
                    return Err(Failure::TimedOut { seconds });
                }
                let rendered = compiled.render(input, options, parts);
                if let Err(Failure::TimedOut { seconds }) = rendered {
                    abandoned.get_or_init(|| seconds);
                }
                rendered
            }
        }
    }
}

pub struct Template {
    renderer: Renderer,
    source: TemplateSource,
    /// Whether a probe has timed out. A load probes several times, and should wait for the time limit only once.
    probe_timed_out: AtomicBool,
    needs_parts: OnceLock<bool>,
}

impl Template {
    pub fn new(source: TemplateSource, named_tokens: &[(String, String)]) -> Result<Self, Diagnostic> {
        let is_from_gguf = source.origin.starts_with(GGUF_TEMPLATE_KEY);
        let renderer = match source.text.len() {
            ..=SOURCE_LIMIT => Renderer::new(Definition::new(&source.text, named_tokens, is_from_gguf)),
            _ => Err(Failure::Template(format!("it is over the limit of {SOURCE_LIMIT} bytes."))),
        };
        let unreadable = |reason: &str| {
            let hint = match is_from_gguf {
                true => "Use another GGUF of this model.",
                false => "Download the model again, or put a working chat_template.jinja in its folder.",
            };
            let message = format!("The chat template cannot be read: {reason}");
            Diagnostic::new(Code::TemplateFailed, &source.origin, message, hint)
        };
        let renderer = renderer.map_err(|failure| failure.into_diagnostic(unreadable))?;
        Ok(Self { renderer, source, probe_timed_out: AtomicBool::new(false), needs_parts: OnceLock::new() })
    }

    /// The file or key that holds the template.
    pub fn origin(&self) -> &str {
        &self.source.origin
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.text.contains(text)
    }

    /// Renders the conversation, up to where the model's next turn begins. Each `marker` in a message reaches the
    /// template as a picture. The messages' own pictures must have been taken out.
    pub fn render(
        &self,
        input: &TemplateInput,
        options: TemplateOptions,
        marker: Option<&str>,
    ) -> Result<String, Diagnostic> {
        let rendered = self.renderer.render(input, options, &self.parts(marker));
        rendered.map_err(|failure| failure.into_diagnostic(|what| self.failure(what)))
    }

    /// Renders the simplest conversation, to find out how the template treats `options`.
    pub fn probe(&self, options: TemplateOptions) -> Option<String> {
        self.probe_with(PROBE, options, &self.parts(None))
    }

    /// Renders a conversation that is made up, to find out how the template treats it.
    pub fn probe_input(&self, input: &TemplateInput) -> Option<String> {
        self.try_render(input, TemplateOptions::default(), &self.parts(None))
    }

    /// Whether the template writes `marker` for a picture among a message's parts.
    pub fn writes_marker(&self, marker: &str) -> bool {
        let text = self.probe_with(&format!("{marker}{PROBE}"), TemplateOptions::default(), &self.parts(Some(marker)));
        text.is_some_and(|text| text.contains(PROBE) && text.matches(marker).count() == 1)
    }

    fn parts(&self, marker: Option<&str>) -> Parts {
        // Some templates of models that can see, such as SmolVLM's first one, silently skip a content that is a string.
        let shows_text = |always| {
            let text = self.probe_with(PROBE, TemplateOptions::default(), &Parts { always, marker: None });
            text.is_some_and(|text| text.contains(PROBE))
        };
        let always = *self.needs_parts.get_or_init(|| self.mentions("image") && !shows_text(false) && shows_text(true));
        Parts { always, marker: marker.map(str::to_owned) }
    }

    fn probe_with(&self, content: &str, options: TemplateOptions, parts: &Parts) -> Option<String> {
        self.try_render(&vec![Message::new(Role::User, content)].into(), options, parts)
    }

    fn try_render(&self, input: &TemplateInput, options: TemplateOptions, parts: &Parts) -> Option<String> {
        if self.probe_timed_out.load(Ordering::Relaxed) {
            return None;
        }
        let rendered = self.renderer.render(input, options, parts);
        self.probe_timed_out.store(matches!(rendered, Err(Failure::TimedOut { .. })), Ordering::Relaxed);
        rendered.ok()
    }

    pub fn failure(&self, what: &str) -> Diagnostic {
        let hint = "Some templates take no system prompt, or only turns that alternate. Change the conversation, or \
                    choose another model.";
        Diagnostic::new(Code::TemplateFailed, &self.source.origin, format!("The chat template {what}"), hint)
    }
}

impl Failure {
    /// `blame` makes the diagnostic for a failure that is the template's own.
    fn into_diagnostic(self, blame: impl Fn(&str) -> Diagnostic) -> Diagnostic {
        match self {
            Self::Template(what) => blame(&what),
            Self::TimedOut { seconds } => blame(&format!("passed its limit of {seconds} s.")),
            Self::NoResources(reason) => {
                let message = format!("The system refused a thread or a process for the chat template: {reason}.");
                let hint =
                    "Free some memory, or raise the limits that `ulimit -v` and `ulimit -u` show, and try again.";
                Diagnostic::new(Code::MemoryShort, "memory", message, hint)
            }
        }
    }
}
