//! Computes the log-probability of each token of a text, through the KV cache and the steps that a reply uses.

use sconce_protocol::{Outcome, ScoreInput, Stage};

use super::Loaded;
use super::limits::{require_autoregressive, require_context};
use super::load::whole_prompt;
use crate::backend::sampling::{log_sum_exp, top};
use crate::generate::window::MAX_COUNTED_BYTES;
use crate::generate::{PromptPictures, logits, prefill};
use crate::job::{Abort, Job, invalid};
use crate::model::Segment;
use crate::text::unencodable;

/// How many rows of logits are held at once. A row takes up to a megabyte.
const ROWS: usize = 64;

pub fn score(
    loaded: &mut Loaded,
    input: ScoreInput,
    chunk: Option<usize>,
    job: &mut Job<'_>,
) -> Result<Outcome, Abort> {
    let network = loaded.sequence.network().clone();
    require_autoregressive(&network, "no probability of each token after those before it")?;
    let mut prompt = None;
    let tokens = match input {
        ScoreInput::Tokens(tokens) => tokens,
        ScoreInput::Text(text) => text_tokens(loaded, &text, job)?,
        ScoreInput::Messages { messages, options } => {
            prompt.insert(whole_prompt(loaded.chat()?, &messages, &options, job)?).tokens.clone()
        }
        _ => return Err(invalid("input", "This engine does not know the input.", "Update sconce-engine.")),
    };
    let vocabulary = network.spec.vocabulary;
    let chunk = chunk.unwrap_or(network.chunk);
    if chunk == 0 {
        return Err(invalid("chunk", "A chunk of 0 tokens would read nothing.", "Use 1 or more."));
    }
    if tokens.len() < 2 {
        let message = format!("Scoring takes at least 2 tokens, and the input has {}.", tokens.len());
        return Err(invalid("tokens", message, "Give a longer input."));
    }
    if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
        let message = format!("Token {id} is outside the model's vocabulary of {vocabulary}.");
        return Err(invalid("tokens", message, "Use ids from this model's own tokenizer."));
    }
    require_context(&network, "The input has", tokens.len())?;

    let sequence = &mut loaded.sequence;
    sequence.rewind(0);
    let length = tokens.len() - 1;
    let segments = prompt.as_ref().map_or_else(|| vec![Segment::Tokens(&tokens[..length])], |it| it.segments(length));
    let mut pictures =
        PromptPictures::new(loaded.picture_encoder.as_mut(), prompt.as_ref().map_or(&[], |it| &it.views));
    let mut logprobs = Vec::with_capacity(length);
    for step in prefill::steps(&segments, 0, 0, chunk) {
        job.progress(Stage::ReadingPrompt, logprobs.len(), length);
        let rows = step.tokens().len();
        pictures.step(sequence, step, rows, job)?;
        for first in (0..rows).step_by(ROWS) {
            for row in logits::finite(sequence, first..rows.min(first + ROWS))?.chunks(vocabulary) {
                let next = tokens[logprobs.len() + 1] as usize;
                logprobs.push(f64::from(row[next]) - log_sum_exp(row, top(row, 1)[0].score));
            }
        }
    }
    Ok(Outcome::Scored { tokens, logprobs })
}

fn text_tokens(loaded: &Loaded, text: &str, job: &mut Job<'_>) -> Result<Vec<u32>, Abort> {
    let tokenizer = &loaded.chat()?.tokenizer;
    if text.len() > MAX_COUNTED_BYTES {
        require_context(loaded.sequence.network(), "The input has at least", tokenizer.fewest_tokens(text.len()))?;
    }
    let encoding = tokenizer.encode_plain(text).map_err(unencodable)?;
    job.report_dropped(encoding.dropped);
    Ok([tokenizer.start_tokens(), &encoding.tokens].concat())
}
