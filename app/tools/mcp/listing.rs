//! Reads a server's list of tools, page by page.

use std::collections::HashSet;

use rmcp::model::{ClientRequest, ErrorCode, ListToolsRequest, PaginatedRequestParams};
use rmcp::{Peer, RoleClient, ServiceError};
use sconce_protocol::Tool;
use sconce_session::format;
use serde_json::{Value, json};

use super::link::{self, Problem};
use crate::tools::output::shortened;

const TOOLS_LIMIT: usize = 1000;
const PAGES_LIMIT: usize = 1000;
const BYTES_LIMIT: usize = 4_000_000;

/// Returns the tools under the server's own names, and warnings. A malformed tool costs only itself, which is why the
/// pages are read as plain JSON.
pub async fn list(peer: &Peer<RoleClient>) -> Result<(Vec<Tool>, Vec<Problem>), Problem> {
    let mut names = HashSet::new();
    let mut tools = Vec::new();
    let mut faulty = Vec::new();
    for listed in all_pages(peer).await? {
        match tool(&listed) {
            Ok(tool) if names.insert(tool.name.clone()) => tools.push(tool),
            outcome => {
                let name = shortened(listed["name"].as_str().unwrap_or("one"), 64);
                faulty.push(format!("{name} ({})", outcome.err().unwrap_or("its name is taken")));
            }
        }
    }
    let mut warnings = Vec::new();
    if !faulty.is_empty() {
        let message = format!("These tools are left out: {}", link::quote(&format::listed(&faulty)));
        warnings.push(Problem::new(message, "Tell the server's makers."));
    } else if tools.is_empty() {
        warnings.push(Problem::new("It has no tools.", "sconce does not use a server's prompts or resources."));
    }
    Ok((tools, warnings))
}

async fn all_pages(peer: &Peer<RoleClient>) -> Result<Vec<Value>, Problem> {
    let too_much = |what: String| {
        Problem::new(
            format!("It lists over {what}."),
            "No model could take so much. Have the server offer fewer tools.",
        )
    };
    let mut listed = Vec::new();
    let mut bytes = 0;
    let mut cursor = None;
    for _ in 0..PAGES_LIMIT {
        let request = ListToolsRequest::with_param(PaginatedRequestParams::default().with_cursor(cursor));
        let mut page = match peer.send_request(ClientRequest::ListToolsRequest(request)).await {
            Err(ServiceError::McpError(error)) if error.code == ErrorCode::METHOD_NOT_FOUND => return Ok(listed),
            answer => json!(answer.map_err(link::service_problem)?),
        };
        bytes += page.to_string().len();
        let Some(Value::Array(tools)) = page.get_mut("tools").map(Value::take) else {
            return Err(link::service_problem(ServiceError::UnexpectedResponse));
        };
        listed.extend(tools);
        if listed.len() > TOOLS_LIMIT {
            return Err(too_much(format::plural(TOOLS_LIMIT, "tool")));
        }
        if bytes > BYTES_LIMIT {
            return Err(too_much(format!("{} of tools", format::bytes(BYTES_LIMIT as u64))));
        }
        cursor = page["nextCursor"].as_str().filter(|cursor| !cursor.is_empty()).map(str::to_owned);
        if cursor.is_none() {
            return Ok(listed);
        }
    }
    Err(too_much(format!("{} of tools", format::plural(PAGES_LIMIT, "page"))))
}

fn tool(listed: &Value) -> Result<Tool, &'static str> {
    let name = listed["name"].as_str().filter(|name| !name.is_empty()).ok_or("it has no name")?;
    let mut schema = match &listed["inputSchema"] {
        Value::Object(schema) if schema.get("type").is_none_or(|kind| kind == "object") => schema.clone(),
        Value::Null => serde_json::Map::new(),
        _ => return Err("its inputSchema is not the schema of an object"),
    };
    // The dialect's address only costs tokens, and templates expect the other two keys.
    schema.shift_remove("$schema");
    schema.entry("type").or_insert(json!("object"));
    schema.entry("properties").or_insert(json!({}));
    let description = listed["description"].as_str().or(listed["title"].as_str()).unwrap_or_default();
    Ok(Tool::new(name, description.trim(), Value::Object(schema)))
}
