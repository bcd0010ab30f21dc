//! The notations in which families describe their tools to the model, where that is not plain JSON.

use std::fmt::Write;

use sconce_protocol::Tool;
use serde_json::{Map, Value};

use crate::text::calls::{CallFormat, Piece, gemma_value, spaced_json};

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn is_required(schema: &Value, key: &str) -> bool {
    schema["required"].as_array().is_some_and(|keys| keys.iter().any(|required| required == key))
}

/// Writes JSON as Llama's template does, with an indent of four spaces.
pub fn indented_json(value: &Value) -> String {
    let double_indent = |line: &str| [&line[..line.len() - line.trim_start_matches(' ').len()], line].concat();
    format!("{value:#}").split_inclusive('\n').map(double_indent).collect()
}

/// The system prompt that DeepSeek's model cards give for tools.
pub fn deepseek(tools: &[Tool], format: &CallFormat) -> String {
    let mut text = "## Tools\nYou have access to the following tools:\n".to_owned();
    for Tool { name, description, parameters, .. } in tools {
        let _ = writeln!(text, "\n### {name}\nDescription: {description}\n\nParameters: {}", spaced_json(parameters));
    }
    text.extend(["\nIMPORTANT: ALWAYS adhere to this exact format for tool use:\n", format.open]);
    text.extend(format.call.iter().map(|piece| match piece {
        Piece::Text(text) => text,
        Piece::Name => "tool_call_name",
        _ => "tool_call_arguments",
    }));
    text + "{{additional_tool_calls}}"
        + format.close
        + "\n\nWhere:\n\n- `tool_call_name` must be an exact match to one of the available tools\n\
           - `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n\
           - For multiple tool calls, chain them directly without separators or spaces"
}

/// gpt-oss reads its tools as TypeScript.
pub fn typescript(tools: &[Tool], _: &CallFormat) -> String {
    let mut text = String::new();
    for Tool { name, description, parameters, .. } in tools {
        let mut fields = String::new();
        for (key, schema) in members(&parameters["properties"]) {
            if let Some(description) = schema["description"].as_str() {
                let _ = writeln!(fields, "// {description}");
            }
            fields += &typescript_field(parameters, key, schema);
            match schema.get("default") {
                Some(Value::String(default)) if schema["enum"].is_array() => {
                    _ = write!(fields, ", // default: {default}")
                }
                Some(default) => _ = write!(fields, ", // default: {}", spaced_json(default)),
                None => {}
            }
            fields += ",\n";
        }
        let argument = if fields.is_empty() { fields } else { format!("_: {{\n{fields}}}") };
        let _ = write!(text, "// {description}\ntype {name} = ({argument}) => any;\n\n");
    }
    text
}

fn typescript_field(object: &Value, key: &str, schema: &Value) -> String {
    format!("{key}{}: {}", if is_required(object, key) { "" } else { "?" }, typescript_type(schema))
}

fn typescript_type(schema: &Value) -> String {
    let union = |items: &[Value], write: fn(&Value) -> String| items.iter().map(write).collect::<Vec<_>>().join(" | ");
    if let Some(values) = schema["enum"].as_array() {
        return union(values, Value::to_string);
    }
    if let Some(variants) = schema["oneOf"].as_array().or(schema["anyOf"].as_array()) {
        return union(variants, typescript_type);
    }
    if let Some(names) = schema["type"].as_array() {
        return union(names, |name| name.as_str().unwrap_or("any").to_owned());
    }
    match schema["type"].as_str() {
        Some("array") => format!("{}[]", typescript_type(&schema["items"])),
        Some("object") if schema["properties"].is_object() => {
            let fields = members(&schema["properties"]).map(|(key, field)| typescript_field(schema, key, field));
            format!("{{\n{}}}", fields.collect::<Vec<_>>().join(", "))
        }
        Some("integer") => "number".to_owned(),
        name => name.unwrap_or("any").to_owned(),
    }
}

pub fn gemma(tools: &[Tool], _: &CallFormat) -> String {
    let declare = |Tool { name, description, parameters, .. }: &Tool| {
        let (description, parameters) = (gemma_value(&description.as_str().into()), gemma_schema(parameters));
        format!("<|tool>declaration:{name}{{description:{description},parameters:{}}}<tool|>", gemma_value(&parameters))
    };
    tools.iter().map(declare).collect()
}

/// The keys of a schema that Gemma is trained on, with the names of types in capitals.
fn gemma_schema(schema: &Value) -> Value {
    let restate = |(key, value): (&String, &Value)| {
        let value = match (key.as_str(), value) {
            ("properties", Value::Object(fields)) if !fields.is_empty() => {
                fields.iter().map(|(name, field)| (name, gemma_schema(field))).collect()
            }
            ("anyOf" | "oneOf", Value::Array(variants)) => variants.iter().map(gemma_schema).collect(),
            ("items", _) => gemma_schema(value),
            ("type", Value::String(name)) => name.to_uppercase().into(),
            ("description" | "enum" | "nullable" | "required" | "type", _) => value.clone(),
            _ => return None,
        };
        Some((key.clone(), value))
    };
    members(schema).filter_map(restate).collect::<Map<_, _>>().into()
}

pub fn qwen_coder(tools: &[Tool], _: &CallFormat) -> String {
    tools.iter().map(|tool| xml(tool, &["type", "description"], false)).collect()
}

pub fn nemotron(tools: &[Tool], _: &CallFormat) -> String {
    tools.iter().map(|tool| xml(tool, &["type", "description", "enum"], true)).collect()
}

/// Writes a tool as XML elements. A parameter's keys in `first` come before its others.
fn xml(tool: &Tool, first: &[&str], is_required_last: bool) -> String {
    let element = |(key, value): (&str, &Value)| {
        let text = match value {
            Value::String(text) if key == "description" => text.trim().to_owned(),
            Value::String(text) => text.clone(),
            Value::Bool(is_true) => (if *is_true { "True" } else { "False" }).to_owned(),
            Value::Null => "None".to_owned(),
            _ => spaced_json(value),
        };
        format!("\n<{key}>{text}</{key}>")
    };
    let mut text = format!("\n<function>\n<name>{}</name>", tool.name);
    text.extend([&element(("description", &tool.description.as_str().into())), "\n<parameters>"]);
    for (name, schema) in members(&tool.parameters["properties"]) {
        let mut keys: Vec<_> = members(schema).map(|(key, value)| (key.as_str(), value)).collect();
        keys.sort_by_key(|(key, _)| first.iter().position(|known| known == key).unwrap_or(first.len()));
        let keys: String = keys.into_iter().map(element).collect();
        let _ = write!(text, "\n<parameter>\n<name>{name}</name>{keys}\n</parameter>");
    }
    let mut others: Vec<_> = members(&tool.parameters).map(|(key, value)| (key.as_str(), value)).collect();
    others.retain(|(key, _)| !["type", "properties"].contains(key));
    others.sort_by_key(|(key, _)| is_required_last && *key == "required");
    text.extend(others.into_iter().map(element));
    text + "\n</parameters>\n</function>"
}
