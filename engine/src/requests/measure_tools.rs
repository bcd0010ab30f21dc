//! Counts the tokens that tools take in a prompt.

use sconce_protocol::{Diagnostic, Message, Outcome, Role, Tool, ToolChoice};
use serde_json::json;

use crate::job::{Abort, Job};
use crate::text::{ChatFormat, TemplateOptions, check_tools};

/// A template writes its instructions once for all tools, so each tool is measured beside another that bears those.
pub fn measure_tools(chat: &ChatFormat, tools: &[Tool], job: &Job<'_>) -> Result<Outcome, Abort> {
    check_tools(tools, &ToolChoice::Auto)?;
    let prompt_tokens = |tools: &[Tool]| -> Result<usize, Diagnostic> {
        let (messages, options) = (vec![Message::new(Role::User, "Hello")], TemplateOptions::default());
        Ok(chat.encode(chat.render(messages, None, tools, options, Default::default())?)?.tokens.len())
    };
    let first = Tool::new("first", "First", json!({"type": "object", "properties": {}}));
    let with_first = prompt_tokens(std::slice::from_ref(&first))?;
    let mut tokens = Vec::new();
    for tool in tools {
        job.unless_cancelled()?;
        tokens.push(prompt_tokens(&[first.clone(), tool.clone()])?.saturating_sub(with_first));
    }
    // Some templates can render no prompt without tools.
    let without = prompt_tokens(&[]).unwrap_or(0);
    let overhead = prompt_tokens(tools).unwrap_or(0).saturating_sub(without + tokens.iter().sum::<usize>());
    Ok(Outcome::MeasuredTools { tokens, overhead })
}
