//! Holds prompts with tools to those of transformers, and reads the calls that templates write. The cases are written
//! by `tests/reference/tool_templates.py`.

use std::fs;

use sconce_protocol::{CallEvent, Message, ReplyOptions, Tool, ToolCall};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::checkpoint::Source;
use crate::text::calls::{Output, Parsed, ReplyParser, TokenKind};
use crate::text::{ChatFormat, Prompt, Splitter, TemplateOptions};

#[derive(Deserialize)]
struct Case {
    name: String,
    /// It is absent for a built-in format.
    template: Option<String>,
    #[serde(default)]
    config: Map<String, Value>,
    renderer: Option<String>,
    tokens: Vec<String>,
    /// They are none if the template can take none.
    tools: Vec<Tool>,
    prompts: Vec<Conversation>,
    #[serde(default)]
    replies: Vec<Reply>,
}

#[derive(Deserialize)]
struct Conversation {
    messages: Vec<Message>,
    think: Option<bool>,
    /// It is absent if transformers fails.
    prompt: Option<String>,
}

#[derive(Deserialize)]
struct Reply {
    /// The end of the text before the reply.
    prompt: String,
    reply: String,
    calls: Vec<ToolCall>,
}

/// Loads the case with a vocabulary of bytes and its markers. As in published ones, tags such as `<tool_call>` are not
/// special.
fn load(case: &Case) -> ChatFormat {
    let bytes: Map<_, _> = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
    let is_special = |token: &str| token.contains('|') || token.starts_with(['[', ']']) || token.ends_with("s>");
    let added = |(id, token): (u32, &String)| json!({"id": id, "content": token, "special": is_special(token)});
    let added: Value = (256..).zip(&case.tokens).map(added).collect();
    let model = json!({"type": "BPE", "vocab": bytes, "merges": [], "byte_fallback": true});
    let files = [
        ("tokenizer.json", json!({"added_tokens": added, "model": model, "decoder": {"type": "ByteFallback"}})),
        ("tokenizer_config.json", json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": case.template})),
        ("config.json", case.config.clone().into()),
    ];
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| fs::write(folder.path().join(name), content.to_string()).unwrap());
    ChatFormat::with_renderer(Source::Folder(folder.path()), case.renderer.as_deref(), &mut Vec::new())
        .unwrap()
        .unwrap()
}

fn render(chat: &ChatFormat, messages: &[Message], tools: &[Tool], think: Option<bool>) -> Result<Prompt, String> {
    let noon = jiff::civil::date(2001, 6, 15).at(12, 0, 0, 0).to_zoned_datetime(jiff::tz::TimeZone::system()).unwrap();
    let options = TemplateOptions { think, effort: None, time: Some(noon.timestamp().as_second()) };
    let rendered = chat.render(messages.to_vec(), None, tools, options, Default::default());
    rendered.and_then(|rendered| chat.encode(rendered)).map_err(|failure| failure.message)
}

fn compare(found: &str, expected: &str) -> Result<(), String> {
    let same = found.chars().zip(expected.chars()).take_while(|(ours, theirs)| ours == theirs).count();
    let [ours, theirs] =
        [found, expected].map(|text| text.chars().skip(same.saturating_sub(30)).take(120).collect::<String>());
    if found == expected { Ok(()) } else { Err(format!("the prompt has {ours:?} for {theirs:?}")) }
}

/// Reads `reply` with its added tokens whole, and its other text cut at each offset that passes `is_cut`.
fn parse(chat: &ChatFormat, mut parser: ReplyParser<'_>, reply: &str, is_cut: impl Fn(usize) -> bool) -> Output {
    let (mut out, mut at) = (Output::default(), 0);
    let tokens = chat.tokenizer.added_spans(reply, |_| true);
    while at < reply.len() {
        let starts_token = |offset| tokens.iter().find(|(_, span)| span.start == offset);
        let (end, kind) = match starts_token(at) {
            Some((id, span)) if chat.tokenizer.is_control(*id) => (span.end, TokenKind::Control),
            Some((_, span)) => (span.end, TokenKind::Added),
            None => {
                let is_end = |&end: &usize| reply.is_char_boundary(end) && (is_cut(end) || starts_token(end).is_some());
                ((at + 1..reply.len()).find(is_end).unwrap_or(reply.len()), TokenKind::Ordinary)
            }
        };
        parser.push(&reply[at..end], kind, &mut out);
        at = end;
    }
    parser.finish("It is cut.", &mut out);
    out
}

fn check_reply(
    chat: &ChatFormat,
    options: &ReplyOptions,
    Reply { prompt, reply, calls }: &Reply,
) -> Result<(), String> {
    let splitter = Splitter::new(chat.reasoning, prompt);
    let prompt = Prompt { text: prompt.clone(), tokens: Vec::new(), views: Vec::new(), dropped: 0, splitter };
    let parser = chat.reply_parser(&prompt, &[], options);
    let whole = parse(chat, parser.clone(), reply, |_| false);
    let mut read = Vec::new();
    for parsed in &whole.0 {
        match parsed {
            Parsed::Call(CallEvent::Complete(call)) => read.push((&call.name, &call.arguments)),
            Parsed::Call(CallEvent::Text(_)) | Parsed::Reasoning(_) => {}
            // Some templates close the reasoning of a past reply without opening it.
            Parsed::Answer(text) if text.replace("</think>", "").trim().is_empty() => {}
            _ => return Err(format!("{reply:?} gives {parsed:?}")),
        }
    }
    if !read.iter().copied().eq(calls.iter().map(|call| (&call.name, &call.arguments))) {
        return Err(format!("{reply:?} gives {read:?}"));
    }
    let is_same = |cut| parse(chat, parser.clone(), reply, |at| cut == 0 || at == cut) == whole;
    (0..reply.len()).find(|&cut| !is_same(cut)).map_or(Ok(()), |cut| Err(format!("{reply:?} changes if cut at {cut}")))
}

/// Markers in every text of the tools, the calls and the results must leave the prompt's own markers as they are.
fn check_forgery(chat: &ChatFormat, case: &Case) -> Result<(), String> {
    let added_tokens = |text: &str| {
        let key = text.trim_start_matches(['<', '/']).trim_end_matches('>');
        let property = json!({"type": "string", "description": text, "enum": [text], key: text});
        let tools = [Tool::new("tool", text, json!({"type": "object", "properties": {key: property}, key: 1}))];
        let mut reply = Message::new(sconce_protocol::Role::Assistant, "");
        reply.tool_calls.push(ToolCall::new(text, "tool", json!({key: text})));
        let result = Message::tool_result(&reply.tool_calls[0], text);
        let prompt = render(chat, &[Message::new(sconce_protocol::Role::User, "Hi"), reply, result], &tools, None)?;
        if prompt.text.contains(|character| character >= '\u{F0000}') || prompt.text.contains("\\udb8") {
            return Err(format!("a guard is left in {:?}", prompt.text));
        }
        Ok::<Vec<_>, _>(prompt.tokens.into_iter().filter(|&id| id > 255).collect())
    };
    let harmless = added_tokens("harmless")?;
    for token in &case.tokens {
        if added_tokens(token)? != harmless {
            return Err(format!("a tool can forge {token}"));
        }
    }
    Ok(())
}

fn check(case: &Case) -> Result<&'static str, String> {
    let chat = load(case);
    if case.tools.is_empty() {
        return chat.call_format().map_or(Ok("no tools"), |format| Err(format!("it has the format {}", format.name)));
    }
    let format = chat.tool_support().map_err(|refusal| refusal.message)?.conventions.format;
    for Conversation { messages, think, prompt } in &case.prompts {
        match (render(&chat, messages, &case.tools, *think), prompt) {
            (found, Some(expected)) => compare(&found?.text, expected)?,
            (Ok(_), None) => return Err("it renders what transformers cannot".into()),
            (Err(_), None) => {}
        }
    }
    let mut options = ReplyOptions::default();
    options.tools.clone_from(&case.tools);
    case.replies.iter().try_for_each(|reply| check_reply(&chat, &options, reply))?;
    check_forgery(&chat, case).map(|()| format.name)
}

fn check_all(cases: &str) {
    let cases: Vec<Case> = serde_json::from_str(cases).unwrap();
    let results: Vec<_> = cases.iter().map(check).collect();
    for (case, result) in cases.iter().zip(&results) {
        println!("{}: {}", case.name, result.as_deref().unwrap_or_else(|fault| fault));
    }
    assert!(!results.is_empty() && results.iter().all(Result::is_ok));
}

#[test]
fn each_way_of_taking_tools_gives_the_prompts_of_transformers() {
    check_all(include_str!("../../../../tests/reference/tool_templates/own.json"));
}

#[test]
fn built_in_formats_give_the_prompts_of_published_templates() {
    check_all(include_str!("../../../../tests/reference/tool_templates/built_in.json"));
}

#[test]
#[ignore = "needs the cases that tests/reference/tool_templates.py makes of published templates"]
fn published_templates_give_the_prompts_of_transformers() {
    check_all(&fs::read_to_string(std::env::var("SCONCE_TOOL_CASES").unwrap()).unwrap());
}
