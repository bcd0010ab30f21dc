//! OpenAI's Completions: a text is continued as it is, without a chat template.

use sconce_protocol::{RawPrompt, TokenChoice};
use serde_json::{Map, Value, json};

use super::openai::{self, Envelope};
use super::{Block, Fields, Output, Parsed, Reply, Sse, settings};
use crate::serve::refusal::Refusal;

/// OpenAI's default. A base model seldom stops by itself.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn parse(fields: &mut Fields) -> Parsed {
    let mut asked = openai::common_fields(fields)?;
    let has_limit = !fields.peek("max_tokens").is_null();
    asked.settings.max_tokens =
        if has_limit { settings::max_tokens(fields, "max_tokens")? } else { Some(DEFAULT_MAX_TOKENS) };
    asked.top_logprobs = openai::top_logprobs(fields, "logprobs")?;
    asked.schema = openai::answer_format(fields.object("response_format")?)?;
    fields.only("suffix", &[], "To fill in the middle, write the model's own FIM tokens in the prompt.")?;
    let prompt = read_prompt(fields)?;
    let offset = if let RawPrompt::Text(text) = &prompt { text.chars().count() } else { 0 };
    let echo = match (fields.take("echo")?, &prompt) {
        (None | Some(false), _) => String::new(),
        (Some(true), RawPrompt::Text(text)) if asked.top_logprobs.is_none() => text.clone(),
        (Some(true), _) => {
            return Err(
                fields.unsupported("echo", "Only a text is echoed, without logprobs. `sconce score` scores one.")
            );
        }
    };
    asked.prompt = Some(prompt);
    let envelope = Envelope::new(fields, "cmpl", ["text_completion"; 2])?;
    let output = CompletionOutput { envelope, top_logprobs: asked.top_logprobs, echo, offset };
    Ok((asked, Box::new(output)))
}

fn read_prompt(fields: &mut Fields) -> Result<RawPrompt, Refusal> {
    let prompt = match fields.take_value("prompt").ok_or_else(|| fields.missing("prompt"))? {
        Value::Array(mut prompts) if prompts.iter().any(|it| it.is_string() || it.is_array()) => {
            if prompts.len() > 1 {
                return Err(fields.invalid("prompt", "it lists several prompts, and sconce takes one in each request"));
            }
            prompts.remove(0)
        }
        prompt => prompt,
    };
    match prompt {
        Value::String(text) => Ok(RawPrompt::Text(text)),
        ids => serde_json::from_value(ids)
            .map(RawPrompt::Tokens)
            .map_err(|_| fields.invalid("prompt", "it is not a text or a list of token ids")),
    }
}

struct CompletionOutput {
    envelope: Envelope,
    top_logprobs: Option<usize>,
    echo: String,
    /// The characters of the prompt, and of what has been streamed.
    offset: usize,
}

impl CompletionOutput {
    fn choice(&self, text: &str, tokens: &[TokenChoice], finish_reason: Value) -> Value {
        let logprobs = self.top_logprobs.map(|count| {
            let top = |token: &TokenChoice| -> Map<_, _> {
                let candidates = openai::likeliest(token, count).into_iter().chain([&token.chosen]);
                candidates.map(|it| (it.text.clone(), openai::logprob(it).into())).collect()
            };
            // A token that ends inside a character has the offset of that character.
            let characters =
                |token: &TokenChoice| token.chosen.bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
            let offsets =
                tokens.iter().scan(self.offset, |at, token| Some(std::mem::replace(at, *at + characters(token))));
            json!({
                "tokens": tokens.iter().map(|token| token.chosen.text.as_str()).collect::<Value>(),
                "token_logprobs": tokens.iter().map(|token| openai::logprob(&token.chosen)).collect::<Value>(),
                "top_logprobs": tokens.iter().map(top).collect::<Value>(),
                "text_offset": offsets.collect::<Value>(),
            })
        });
        json!({"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish_reason})
    }
}

impl Output for CompletionOutput {
    fn whole(&self, reply: &Reply) -> Value {
        let (answer, tokens) = reply.answer();
        self.envelope.whole(reply, self.choice(&format!("{}{answer}", self.echo), &tokens, json!(reply.finish_reason)))
    }

    fn begin(&mut self, reply: &Reply, stream: &mut Sse) {
        if !self.echo.is_empty() {
            stream.data(self.envelope.chunk(reply, self.choice(&self.echo, &[], Value::Null)));
        }
    }

    fn delta(&mut self, reply: &Reply, piece: &Block, stream: &mut Sse) {
        if let Block::Text(text, tokens) = piece {
            stream.data(self.envelope.chunk(reply, self.choice(text, tokens, Value::Null)));
            self.offset += text.chars().count();
        }
    }

    fn end(&mut self, reply: &Reply, stream: &mut Sse) {
        self.envelope.end(reply, self.choice("", &[], json!(reply.finish_reason)), stream);
    }
}
