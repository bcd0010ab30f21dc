//! Writes the result of an MCP call as text, and names the parts that have none.

use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use sconce_protocol::Code;
use sconce_session::format;
use serde_json::Value;

use crate::tools::output::{Output, shortened};

pub fn output(result: CallToolResult) -> Output {
    let mut texts = Vec::new();
    let mut left_out = Vec::new();
    let mut leave_out = |what: &str, kind: &str, base64: &str| {
        let size = format::bytes(base64.trim_end_matches('=').len() as u64 * 3 / 4);
        left_out.push(format!("{} ({}, {size})", shortened(what, 100), shortened(kind, 40)));
    };
    for block in result.content {
        match block {
            ContentBlock::Text(content) => texts.push(content.text),
            ContentBlock::Image(content) => leave_out("a picture", &content.mime_type, &content.data),
            ContentBlock::Audio(content) => leave_out("a sound", &content.mime_type, &content.data),
            ContentBlock::Resource(embedded) => match embedded.resource {
                ResourceContents::TextResourceContents { uri, text, .. } => texts.push(format!("{uri}:\n{text}")),
                ResourceContents::BlobResourceContents { uri, mime_type, blob, .. } => {
                    leave_out(&format!("the resource {uri}"), mime_type.as_deref().unwrap_or("binary"), &blob);
                }
                other => texts.push(serde_json::json!(other).to_string()),
            },
            ContentBlock::ResourceLink(link) => {
                let about = link.description.map(|about| format!(": {about}")).unwrap_or_default();
                texts.push(format!("Link to {} ({}){about}", link.uri, link.name));
            }
            other => texts.push(serde_json::json!(other).to_string()),
        }
    }
    if let Some(structured) = result.structured_content.filter(|structured| !is_repeated(structured, &texts)) {
        texts.push(structured.to_string());
    }
    let mut output = Output { is_error: result.is_error == Some(true), ..Output::text(texts.join("\n")) };
    if !left_out.is_empty() {
        let message = format!("The model gets only text, so this is left out: {}.", format::listed(&left_out));
        output.tell(Code::ToolIgnored, message, "If the tool can save it as a file, attach that file.");
    } else if output.text.is_empty() {
        output.notes.push(if output.is_error { "The call failed." } else { "The result is empty." }.to_owned());
    }
    output
}

/// Whether the texts say all that the structured content does. MCP asks a server to repeat it, and the SDKs wrap a value
/// that is no object, as in `{"result": 5}`, with one text for each item of a list.
fn is_repeated(structured: &Value, texts: &[String]) -> bool {
    let says = |text: &String, value: &Value| {
        value.as_str() == Some(text) || serde_json::from_str::<Value>(text).is_ok_and(|parsed| parsed == *value)
    };
    let is_said = |value: &Value| {
        let is_spread = |items: &Vec<Value>| {
            !items.is_empty() && items.len() == texts.len() && texts.iter().zip(items).all(|(text, it)| says(text, it))
        };
        texts.iter().any(|text| says(text, value)) || value.as_array().is_some_and(is_spread)
    };
    let wrapped = structured.as_object().filter(|object| object.len() == 1).and_then(|object| object.values().next());
    is_said(structured) || wrapped.is_some_and(is_said)
}
