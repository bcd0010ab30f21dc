//! Offers tools to a model: how its template takes them, and how its replies are read for calls.

mod check;
mod input;
mod probe;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::OnceLock;

pub use check::{check_calls, check_tools};
pub use input::{CallsAs, Conventions, Declare, Listing, function, wrapped};
use sconce_protocol::{Code, Diagnostic, Message, ReplyOptions, Role, Tool, ToolChoice};

use super::calls::{CallFormat, CallParser, CallRules, Place, ReplyParser};
use super::guard::Markers;
use super::reasoning::CHANNEL_END;
use super::template::{Template, TemplateInput, TemplateSource};
use super::tokenizer::is_call_marker;
use super::{ChatFormat, Prompt};

/// What a model's files say about tools. The template is probed when that is first needed.
#[derive(Default)]
pub struct ToolSetup {
    /// The template for conversations with tools, if that is not the usual one, and the special tokens that it can name.
    pub template: Option<(TemplateSource, Vec<(String, String)>)>,
    /// The conventions of a built-in format, which need no probe.
    pub conventions: Option<Conventions>,
    pub support: OnceLock<Result<ToolSupport, Diagnostic>>,
}

pub struct ToolSupport {
    conventions: Conventions,
    template: Option<Template>,
    pub(super) markers: Markers,
}

impl ChatFormat {
    fn tool_support(&self) -> Result<&ToolSupport, Diagnostic> {
        self.tools.support.get_or_init(|| self.find_tool_support()).as_ref().map_err(Diagnostic::clone)
    }

    fn find_tool_support(&self) -> Result<ToolSupport, Diagnostic> {
        let own = self.tools.template.as_ref().map(|(source, tokens)| Template::new(source.clone(), tokens));
        let own = own.transpose()?;
        let template = own.as_ref().unwrap_or(&self.template);
        let found = self.tools.conventions.map_or_else(|| probe::probe(template, &self.tokenizer), Ok);
        let conventions = found.map_err(|reason| {
            let message = format!("The model cannot use tools: its chat template {reason}.");
            let hint = "Go on without tools, or choose a model that is made for them.";
            Diagnostic::new(Code::ToolsUnsupported, template.origin(), message, hint)
        })?;

        let delimiters: HashSet<_> = self.delimiter_tokens(conventions.format).collect();
        let mut markers = Markers::default();
        for (id, spelling) in self.tokenizer.added_text_tokens() {
            let is_tag = spelling.len() > 2 && spelling.starts_with(['<', '[']) && spelling.ends_with(['>', ']']);
            if delimiters.contains(&id) || is_call_marker(spelling) {
                markers.of_calls.insert(id);
            } else if is_tag && template.mentions(spelling) {
                markers.of_template.insert(id);
            }
        }
        Ok(ToolSupport { conventions, template: own, markers })
    }

    /// The vocabulary's tokens in the texts that begin calls and end strings.
    fn delimiter_tokens(&self, format: &CallFormat) -> impl Iterator<Item = u32> {
        let is_visible = |id| !self.tokenizer.spelling(id).trim().is_empty();
        format.delimiters().flat_map(move |text| self.tokenizer.added_spans(text, is_visible)).map(|(id, _)| id)
    }

    /// The format of the model's calls, if it can use tools.
    pub fn call_format(&self) -> Option<&'static CallFormat> {
        // A built-in format's template for tools takes a process, which is not started until tools are offered.
        let probed = || self.tool_support().ok().map(|support| support.conventions);
        self.tools.conventions.or_else(probed).map(|conventions| conventions.format)
    }

    /// How the model takes tools, if the conversation has tools or calls. It is refused if the model cannot.
    pub(super) fn tools_for(&self, messages: &[Message], tools: &[Tool]) -> Result<Option<&ToolSupport>, Diagnostic> {
        (!tools.is_empty() || has_calls(messages)).then(|| self.tool_support()).transpose()
    }

    pub(super) fn template_for<'a>(&'a self, support: Option<&'a ToolSupport>) -> &'a Template {
        support.and_then(|support| support.template.as_ref()).unwrap_or(&self.template)
    }

    /// Names the first of `tools` on which the template fails, if they are the cause of `failure`.
    pub(super) fn blame_tool(
        &self,
        support: Option<&ToolSupport>,
        tools: &[Tool],
        mut failure: Diagnostic,
    ) -> Diagnostic {
        let fails = |tools: &[Tool]| {
            let input = template_input(support, vec![Message::new(Role::User, "Hello")], tools);
            self.template_for(support).probe_input(&input).is_none()
        };
        if failure.code == Code::TemplateFailed && !tools.is_empty() && fails(tools) {
            let counts: Vec<_> = (1..tools.len()).collect();
            let name = &tools[counts.partition_point(|&count| !fails(&tools[..count]))].name;
            failure.hint = format!("It fails on the description or the schema of {name}. Leave that tool out.");
        }
        failure
    }

    /// The parser for the reply to `prompt`.
    pub fn reply_parser<'a>(
        &self,
        prompt: &Prompt,
        messages: &[Message],
        options: &'a ReplyOptions,
    ) -> ReplyParser<'a> {
        let tools = match &options.tool_choice {
            ToolChoice::None => &[],
            ToolChoice::Named(name) => {
                options.tools.iter().find(|tool| tool.name == *name).map_or(&[][..], std::slice::from_ref)
            }
            _ => &options.tools[..],
        };
        let is_read = |format: &&CallFormat| match format.place {
            Place::AnswerStart => !tools.is_empty(),
            // Without tools, a marker that is text stays in the answer, where a prompt may have asked for it.
            Place::Answer => {
                let is_hidden = self.tokenizer.id(format.marker).is_some_and(|id| self.tokenizer.is_control(id));
                is_hidden || !options.tools.is_empty() || has_calls(messages)
            }
            Place::Header | Place::Recipient(_) => true,
        };
        // An answer that has a schema and has begun cannot turn into a call.
        let has_begun = options.continue_last && messages.last().is_some_and(|last| !last.content.trim().is_empty());
        let is_only_answer =
            has_begun && options.schema.is_some() && matches!(options.tool_choice, ToolChoice::Auto | ToolChoice::None);
        let calls = self.call_format().filter(|format| is_read(format) && !is_only_answer).map(|format| {
            let rules = CallRules {
                tools,
                single: options.single_call,
                has_schema: options.schema.is_some(),
                taken_ids: messages.iter().flat_map(|it| &it.tool_calls).map(|call| call.id.clone()).collect(),
                seed: crc32fast::hash(prompt.text.as_bytes()).into(),
            };
            let tokens = self.delimiter_tokens(format).map(|id| self.tokenizer.spelling(id).to_owned());
            CallParser::new(format, tokens.collect(), rules).after(&prompt.text)
        });
        ReplyParser::new(prompt.splitter.clone(), calls, self.tokenizer.id(CHANNEL_END).is_some())
    }
}

/// What the template is given. `support` is absent for a conversation without tools or calls.
pub fn template_input(support: Option<&ToolSupport>, messages: Vec<Message>, tools: &[Tool]) -> TemplateInput {
    let Some(support) = support else { return messages.into() };
    let mut input = support.conventions.input(messages, tools);
    // A template that is only for tools takes their list for granted.
    if support.template.is_some() {
        input.variables.entry("tools").or_insert(serde_json::json!([]));
    }
    input
}

fn has_calls(messages: &[Message]) -> bool {
    messages.iter().any(|message| !message.tool_calls.is_empty())
}
