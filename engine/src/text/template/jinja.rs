//! The Jinja environment that transformers gives a chat template, with limits on its steps, output and time.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::LazyLock;

use fancy_regex::Regex;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use serde::{Deserialize, Serialize};

use super::{Failure, Parts, TemplateInput, TemplateMessage, TemplateOptions, python, watchdog};
use crate::checkpoint::excerpt;

const NAME: &str = "template";

/// The bytes that a template may write besides [`OUTPUT_PER_BYTE`] times the conversation.
const OUTPUT_LIMIT: usize = 1 << 20;
const OUTPUT_PER_BYTE: usize = 16;
/// Templates loop and branch over each key of a schema, so one byte of a tool or a call counts as this many of text.
const DATA_WEIGHT: usize = 16;
const LONGEST_REFUSAL: usize = 600;
/// The seconds that a rendering may take, plus one for each million steps of its fuel. A million steps really take
/// about a thirtieth of a second.
const SECONDS: u32 = 10;

/// The steps that a rendering may take. Every 64 bytes that it makes count as one step, so the fuel bounds its memory
/// too. It grows with the square of the messages, because some templates look through all of them for each one.
fn fuel(messages: usize, bytes: usize) -> u64 {
    let for_messages = messages.saturating_mul(messages.saturating_add(100)).saturating_mul(30);
    (1_000_000 + for_messages.min(30_000_000) + bytes) as u64
}

/// All that is needed to compile a template.
#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    text: String,
    named_tokens: Vec<(String, String)>,
    /// Whether today's date is also given in variables, as llama.cpp does and transformers does not.
    gives_date: bool,
}

impl Definition {
    pub fn new(text: &str, named_tokens: &[(String, String)], gives_date: bool) -> Self {
        Self { text: in_minijinja_dialect(text), named_tokens: named_tokens.to_vec(), gives_date }
    }
}

pub struct Compiled {
    environment: Environment<'static>,
    gives_date: bool,
    stack_bytes: usize,
}

impl Compiled {
    /// Compiling and each rendering run on a thread with a stack of `stack_bytes`.
    pub fn new(definition: Definition, stack_bytes: usize) -> Result<Self, Failure> {
        let Definition { text, named_tokens, gives_date } = definition;
        let compile = move || environment(&text, &named_tokens).map_err(excerpt);
        let environment = watchdog::run(SECONDS, stack_bytes, compile)?.map_err(Failure::Template)?;
        Ok(Self { environment, gives_date, stack_bytes })
    }

    pub fn render(&self, input: &TemplateInput, options: TemplateOptions, parts: &Parts) -> Result<String, Failure> {
        let TemplateInput { messages, variables } = input;
        let strftime_now = move |state: &State, format: &str| {
            // A directive of five bytes can be padded to 255.
            state.consume_fuel(format.len() as u64).and_then(|()| strftime(options.time, format))
        };
        let mut context = BTreeMap::from([
            ("messages", messages.iter().map(|message| message_value(message, parts)).collect()),
            ("strftime_now", Value::from_function(strftime_now)),
        ]);
        // FireFunction's template cannot do without the date, which its makers pass along with `functions`.
        if self.gives_date || variables.contains_key("functions") {
            for (name, format) in [("date_string", "%d %b %Y"), ("datetime", "%b %d %Y")] {
                context.extend(strftime(options.time, format).ok().map(|date| (name, date.into())));
            }
        }
        if let Some(think) = options.think {
            context.extend([("enable_thinking", think.into()), ("thinking", think.into())]);
        }
        if let Some(effort) = options.effort {
            context.insert("reasoning_effort", effort.to_string().into());
        }
        let (text_bytes, data_bytes) = (input.text_bytes(), input.data_bytes());
        let (bytes, fuel) = (text_bytes + data_bytes, fuel(messages.len(), text_bytes + DATA_WEIGHT * data_bytes));
        let mut environment = self.environment.clone();
        for (name, value) in variables {
            environment.add_global(name.clone(), Value::from(Serde(value)));
        }
        environment.set_fuel(Some(fuel));
        let render = move || environment.get_template(NAME).and_then(|template| template.render(context));
        let rendered = watchdog::run(SECONDS + (fuel / 1_000_000) as u32, self.stack_bytes, render)?;
        let text = rendered.map_err(|error| Failure::Template(explain(&error, fuel)))?;
        let limit = OUTPUT_LIMIT + OUTPUT_PER_BYTE * (bytes + 16 * messages.len());
        if text.len() > limit {
            return Err(Failure::Template(format!("wrote more than its limit of {limit} bytes.")));
        }
        Ok(text)
    }
}

fn explain(error: &Error, fuel: u64) -> String {
    match error.source().and_then(|source| source.downcast_ref::<Refusal>()) {
        Some(refusal) => format!("refused the conversation: {refusal}"),
        None if error.kind() == ErrorKind::OutOfFuel => format!("passed its limit of {fuel} steps."),
        None => format!("failed: {}", excerpt(error)),
    }
}

/// A message as a template sees it. As in transformers, its reasoning is offered under both of the names that templates
/// read.
fn message_value(message: &TemplateMessage, parts: &Parts) -> Value {
    let TemplateMessage { role, content, reasoning, fields } = message;
    let own = [("role", Value::from(Serde(role))), ("content", content_value(content, parts))];
    let fields = fields.iter().map(|(key, value)| (key.as_str(), Value::from(Serde(value))));
    let under = |name| (!reasoning.is_empty()).then(|| (name, Value::from(reasoning.as_str())));
    Value::from_pairs(under("thinking").into_iter().chain(own).chain(under("reasoning_content")).chain(fields))
}

/// A message's content: a string, or the list of texts and pictures that transformers' processors give a template.
fn content_value(content: &str, parts: &Parts) -> Value {
    let text = |text: &str| Value::from_pairs([("type", "text"), ("text", text)]);
    match parts.marker.as_deref().filter(|marker| content.contains(marker)) {
        Some(marker) => {
            let mut list = Vec::new();
            for (index, between) in content.split(marker).enumerate() {
                list.extend((index > 0).then(|| Value::from_pairs([("type", "image")])));
                list.extend((!between.is_empty()).then(|| text(between)));
            }
            list.into()
        }
        None if parts.always => vec![text(content)].into(),
        None => content.into(),
    }
}

/// The message that a template gave to `raise_exception`.
#[derive(Debug)]
struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

fn environment(text: &str, named_tokens: &[(String, String)]) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_formatter(python::print);
    environment.set_unknown_method_callback(python::call_method);
    environment.add_filter("string", python::text);
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("trim", python::trim);
    environment.add_test("iterable", python::is_iterable);
    environment.add_test("sequence", python::is_iterable);
    environment.add_function("raise_exception", |state: &State, message: Value| -> Result<Value, Error> {
        let message = python::text(state, &message)?;
        Err(Error::from(ErrorKind::InvalidOperation)
            .with_source(Refusal(message.chars().take(LONGEST_REFUSAL).collect())))
    });
    environment.add_global("add_generation_prompt", true);
    environment.add_global("tools", ());
    environment.add_global("documents", ());
    for (name, spelling) in named_tokens {
        environment.add_global(name.clone(), spelling.as_str());
    }
    environment.add_template_owned(NAME, text.to_owned())?;
    Ok(environment)
}

/// Jinja reads every line ending as `\n`, and transformers adds a `generation` block that only renders its body.
fn in_minijinja_dialect(text: &str) -> String {
    static GENERATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(\{%[-+]?[ \t\n]*)(end)?generation([ \t\n]*[-+]?%\})").expect("the pattern is valid")
    });
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let as_condition = |tag: &fancy_regex::Captures<'_>| {
        format!("{}{}{}", &tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3])
    };
    GENERATION.replace_all(&text, as_condition).into_owned()
}

fn strftime(time: Option<i64>, format: &str) -> Result<String, Error> {
    let local =
        time.map_or(Ok(Timestamp::now()), Timestamp::from_second).map(|at| at.to_zoned_datetime(TimeZone::system()));
    let text = local.and_then(|local| jiff::fmt::strtime::format(format, &local));
    text.map_err(|error| Error::new(ErrorKind::InvalidOperation, format!("strftime_now: {error}")))
}
