//! The kinds of tool in Responses. A model knows only plain functions, so each kind is turned into one, and back.

use std::collections::HashMap;

use sconce_protocol::{Code, Diagnostic, Tool, ToolCall};
use serde_json::json;

use crate::call_form;
use crate::serve::api::{Asked, Fields, openai};
use crate::serve::refusal::Refusal;

/// The one argument of the function that stands for a custom tool, whose input is free text.
pub const INPUT: &str = "input";

/// What the client knows a function as.
pub struct Kind {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// Each offered function's kind, by the name that the model calls.
pub type Kinds = HashMap<String, Kind>;

fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

pub fn read(fields: &mut Fields, asked: &mut Asked) -> Result<Kinds, Refusal> {
    let mut kinds = Kinds::new();
    for mut tool in fields.list("tools")? {
        if tool.peek("type") != "namespace" {
            add(tool, None, asked, &mut kinds)?;
            continue;
        }
        let namespace: String = tool.require("name")?;
        let first = asked.tools.len();
        for member in tool.list("tools")? {
            add(member, Some(&namespace), asked, &mut kinds)?;
        }
        if let (Some(about), Some(first)) = (tool.take::<String>("description")?, asked.tools.get_mut(first)) {
            first.description += &format!("\n\nAbout the tools of {namespace}: {about}");
        }
    }
    Ok(kinds)
}

fn add(mut fields: Fields, namespace: Option<&str>, asked: &mut Asked, kinds: &mut Kinds) -> Result<(), Refusal> {
    let kind: String = fields.require("type")?;
    let mut tool = match kind.as_str() {
        "function" => openai::function(&mut fields, "parameters")?,
        "custom" => custom(&mut fields, asked)?,
        // Codex always offers a search, and cannot work with a server that refuses it.
        _ if kind.starts_with("web_search") => {
            let (message, hint) =
                ("sconce runs no tool itself, so the model is not offered it.", "Turn it off in the client.");
            asked.warnings.push(Diagnostic::new(Code::SettingIgnored, "web_search", message, hint));
            return Ok(());
        }
        _ => {
            return Err(
                fields.unsupported("type", "sconce runs no tool itself. It takes function, custom and namespace.")
            );
        }
    };
    let flat = flat_name(namespace, &tool.name);
    let name = std::mem::replace(&mut tool.name, flat.clone());
    kinds.insert(flat, Kind { namespace: namespace.map(str::to_owned), name, is_custom: kind == "custom" });
    asked.tools.push(tool);
    Ok(())
}

fn custom(fields: &mut Fields, asked: &mut Asked) -> Result<Tool, Refusal> {
    let mut tool = openai::function(fields, "parameters")?;
    tool.parameters = json!({"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]});
    if let Some(grammar) = fields.peek("format")["definition"].as_str() {
        tool.description += &format!("\n\nThe {INPUT} must follow this grammar:\n{grammar}");
        let message = "The model is shown the tool's grammar, and is not held to it.";
        asked.warnings.push(Diagnostic::new(Code::SettingIgnored, fields.name("format"), message, "Check its calls."));
    }
    Ok(tool)
}

/// Reads an earlier call, whose item has the type `kind`.
pub fn read_call(mut item: Fields, kind: &str) -> Result<ToolCall, Refusal> {
    let name = flat_name(item.take::<String>("namespace")?.as_deref(), &item.require::<String>("name")?);
    let arguments = match kind {
        "custom_tool_call" => json!({INPUT: item.require::<String>("input")?}),
        _ => call_form::read_arguments(&call_form::text_of(item.peek("arguments")))
            .map_err(|problem| item.invalid("arguments", problem))?,
    };
    Ok(ToolCall::new(item.require::<String>("call_id")?, name, arguments))
}
