//! Chat templates for a model that has none, such as a file of Ollama's. The vocabulary's markers tell its format.

mod declarations;
mod formats;
mod tools;

use serde_json::{Map, Value};

pub use self::declarations::deepseek as declare_for_deepseek;
use self::formats::{CHATML, FORMATS};
use self::tools::ToolPrompt;
use super::tokenizer::Tokenizer;

/// What tells apart the models that share their markers and not their format.
pub struct ModelTraits {
    /// The `model_type` or the GGUF architecture without its punctuation, on which the two differ.
    family: String,
    context: u64,
    sliding_window: bool,
    per_layer_embeddings: bool,
    /// The name of the format in Ollama's own code, or nothing. It alone tells a Thinking model from an Instruct one.
    renderer: String,
}

impl ModelTraits {
    pub fn from_config(config: &Value) -> Self {
        let text = if config["text_config"].is_object() { &config["text_config"] } else { config };
        Self {
            family: config["model_type"].as_str().unwrap_or_default().replace(['_', '-'], ""),
            context: text["max_position_embeddings"].as_u64().unwrap_or(0),
            sliding_window: text["sliding_window"].as_u64() > Some(0),
            per_layer_embeddings: text["hidden_size_per_layer_input"] != 0,
            renderer: String::new(),
        }
    }

    pub fn from_gguf(metadata: &Map<String, Value>) -> Self {
        let architecture = metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
        let number = |key: &str| metadata.get(&format!("{architecture}.{key}")).and_then(Value::as_u64).unwrap_or(0);
        Self {
            family: architecture.replace(['_', '-'], ""),
            context: number("context_length"),
            sliding_window: number("attention.sliding_window") > 0,
            per_layer_embeddings: number("embedding_length_per_layer_input") > 0,
            renderer: String::new(),
        }
    }

    pub fn with_renderer(self, renderer: Option<&str>) -> Self {
        Self { renderer: renderer.unwrap_or_default().to_owned(), ..self }
    }
}

/// A chat format. `start`, `turns` and `reply` are Jinja expressions, which may use these variables:
///
/// - `role` and `text`, of the turn;
/// - `lead`, the system prompt just before the turn, and `system`, all of the conversation's system prompts;
/// - `has_system`, which tells whether the conversation starts with one;
/// - `thinks`, which is true unless reasoning is off, and `enable_thinking`, which is true only if it is on;
/// - the model's `per_layer_embeddings`.
pub struct FallbackTemplate {
    pub name: &'static str,
    /// The tokens that a vocabulary must have.
    markers: &'static [&'static str],
    suits: fn(&ModelTraits) -> bool,
    /// The tokens that end a reply, which a file without a template may not declare.
    pub ends: &'static [&'static str],
    /// Whether the BOS token leads the prompt even if the tokenizer does not ask for it.
    needs_bos: bool,
    start: &'static str,
    /// A turn of the system, of the user and of the assistant.
    turns: [&'static str; 3],
    reply: &'static str,
    /// The format's additions for tools, of which the first that suits the model is used.
    tools: &'static [ToolPrompt],
}

const TOOL_VARIABLES: &str = "{% set instructions = messages[0].content if has_system else '' %}\
    {% set question = namespace(at=-1) %}\
    {% for message in messages %}{% if message.role == 'user' %}{% set question.at = loop.index0 %}{% endif %}{% endfor %}";

const TOOL_TURN_VARIABLES: &str = "{% set calls = message.calls %}{% set is_current = loop.index0 > question.at %}\
    {% set reasoning = message.reasoning_content | default('') | trim if is_current else '' %}\
    {% set after_result = not loop.first and loop.previtem.role == 'tool' %}{% set is_first = not after_result %}\
    {% set is_last = loop.last or loop.nextitem.role != 'tool' %}";

impl FallbackTemplate {
    /// The first format that suits the model, or else ChatML.
    pub fn of(tokenizer: &Tokenizer, model: &ModelTraits) -> &'static Self {
        let has_markers = |format: &Self| format.markers.iter().all(|marker| tokenizer.id(marker).is_some());
        FORMATS.iter().find(|format| (format.suits)(model) && has_markers(format)).unwrap_or(&CHATML)
    }

    /// The format's additions for tools, if the model is one that has tools.
    pub fn tool_prompt(&self, tokenizer: &Tokenizer, model: &ModelTraits) -> Option<&'static ToolPrompt> {
        let has_markers = |prompt: &ToolPrompt| prompt.markers.iter().all(|marker| tokenizer.id(marker).is_some());
        self.tools.iter().find(|prompt| (prompt.suits)(model) && has_markers(prompt))
    }

    /// The format as a Jinja template, which takes tools if it has their additions.
    pub fn text(&self, tokenizer: &Tokenizer, model: &ModelTraits, tools: Option<&ToolPrompt>) -> String {
        let Self { start, turns: [system, user, assistant], reply, .. } = self;
        let asks_for_bos = tokenizer.start_tokens().first().is_some_and(|&id| !start.contains(tokenizer.spelling(id)));
        let bos = if self.needs_bos || asks_for_bos { "bos_token" } else { "''" };
        let print = |expression: &str| ["{{ ", expression, " }}"].concat();
        let (mut start, mut tool_turns, mut reply) = (print(start), String::new(), print(reply));
        if let Some(tools) = tools {
            start =
                [TOOL_VARIABLES, "{% if declared %}", &print(tools.head), "{% else %}", &start, "{% endif %}"].concat();
            tool_turns = [
                "{% elif role == 'tool' or message.calls %}",
                TOOL_TURN_VARIABLES,
                "{% if calls %}",
                &print(tools.calling),
                "{% else %}",
                &print(tools.result),
                "{% endif %}",
            ]
            .concat();
            if let Some(answer) = tools.answer_in_turn {
                let follows_result =
                    "{% elif role == 'assistant' and not loop.first and loop.previtem.role == 'tool' %}";
                tool_turns.extend([follows_result, &print(answer)]);
                reply = ["{% if messages[-1].role != 'tool' %}", &reply, "{% endif %}"].concat();
            }
        }
        [
            &format!("{{% set per_layer_embeddings = {} %}}", model.per_layer_embeddings),
            "{% set thinks = enable_thinking is not defined or enable_thinking %}",
            "{% set has_system = messages and messages[0].role == 'system' %}",
            r"{% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n\n') %}",
            "{% set before = namespace(lead='') %}",
            &print(bos),
            &start,
            "{% for message in messages %}",
            "{% set role = message.role %}{% set text = message.content %}{% set lead = before.lead %}",
            r"{% set before.lead = (lead ~ '\n\n' ~ text if lead else text) if role == 'system' else '' %}",
            "{% if role == 'system' and loop.first and declared %}",
            &tool_turns,
            "{% elif role == 'system' %}",
            &print(system),
            "{% elif role == 'user' %}",
            &print(user),
            "{% else %}",
            &print(assistant),
            "{% endif %}{% endfor %}",
            &reply,
        ]
        .concat()
    }
}
