//! Reads prompts into a sequence, and reuses the prefix that its KV cache already holds.

use sconce_protocol::{Stage, Usage};

use super::PromptPictures;
use crate::job::{Abort, Job};
use crate::model::{Contents, Network, Segment, Sequence};

/// How many tokens before a prompt's end its snapshot is taken. The next turn's prompt may differ from this one in its
/// last few tokens, where a template opens the reasoning that it later drops.
pub const SNAPSHOT_MARGIN: usize = 8;

/// Brings `sequence` to hold exactly `prompt`, with logits for the last row if the model predicts a next token.
///
/// The rounds of a tool loop replace each other's snapshots. That keeps the one at the user's message, to which the next
/// turn must go back if the template then drops the rounds' reasoning.
pub fn prefill(
    sequence: &mut Sequence,
    prompt: &[Segment<'_>],
    is_later_round: bool,
    mut pictures: PromptPictures<'_>,
    usage: &mut Usage,
    job: &mut Job<'_>,
) -> Result<(), Abort> {
    let network = sequence.network().clone();
    let wanted = Contents::of(prompt);
    let length = wanted.tokens().len();
    let held = sequence.tokens().len();
    let outputs = usize::from(network.spec.diffusion.is_none());
    let reusable = sequence.contents().common_prefix(&wanted).min(most_cached(&network, length));
    // The tower runs first, so that a damaged picture or a cancellation there costs the KV cache nothing.
    pictures.encode_from(sequence.rewindable(reusable), &network, job)?;
    sequence.rewind(reusable);
    usage.cached_tokens = sequence.tokens().len();
    usage.discarded_tokens = held - usage.cached_tokens;

    let snapshot_at =
        if network.needs_snapshots() { wanted.whole_segments(length.saturating_sub(SNAPSHOT_MARGIN)) } else { 0 };
    for segment in steps(prompt, usage.cached_tokens, snapshot_at, network.chunk) {
        let start = sequence.tokens().len();
        job.progress(Stage::ReadingPrompt, start, length);
        if start == snapshot_at && is_later_round {
            sequence.provisional_snapshot()?;
        } else if start == snapshot_at {
            sequence.snapshot()?;
        }
        let is_last = start + segment.tokens().len() == length;
        pictures.step(sequence, segment, if is_last { outputs } else { 0 }, job)?;
    }
    job.progress(Stage::ReadingPrompt, length, length);
    Ok(())
}

/// How many of a prompt's `length` slots can come from the KV cache. A last row that needs logits is always read again,
/// as they are not kept.
pub fn most_cached(network: &Network, length: usize) -> usize {
    length.saturating_sub(usize::from(network.spec.diffusion.is_none()))
}

/// Cuts the prompt from slot `first` on into steps. Tokens are cut at slot `cut` and into chunks; embeddings stay whole.
pub fn steps<'a>(prompt: &[Segment<'a>], first: usize, cut: usize, chunk: usize) -> Vec<Segment<'a>> {
    let mut steps = Vec::new();
    let mut start = 0;
    for &segment in prompt {
        let length = segment.tokens().len();
        let [skipped, cut] = [first, cut.max(first)].map(|slot| slot.saturating_sub(start).min(length));
        match segment {
            Segment::Tokens(tokens) => {
                let chunks = tokens[skipped..cut].chunks(chunk).chain(tokens[cut..].chunks(chunk));
                steps.extend(chunks.map(Segment::Tokens));
            }
            Segment::Embeddings(_) if skipped < length => steps.push(segment),
            Segment::Embeddings(_) => {}
        }
        start += length;
    }
    steps
}

/// Runs one step, with logits for its last `outputs` rows, unless the request is cancelled.
pub fn step(sequence: &mut Sequence, segment: Segment<'_>, outputs: usize, job: &Job<'_>) -> Result<(), Abort> {
    job.unless_cancelled()?;
    sequence.step(segment, outputs, &|| job.control.is_cancelled())
}

/// Appends `tokens` in as many steps as they take, with logits for the last token if `outputs` is one.
pub fn append(sequence: &mut Sequence, tokens: &[u32], outputs: usize, job: &Job<'_>) -> Result<(), Abort> {
    let mut chunks = tokens.chunks(sequence.network().chunk).peekable();
    while let Some(chunk) = chunks.next() {
        step(sequence, Segment::Tokens(chunk), if chunks.peek().is_none() { outputs } else { 0 }, job)?;
    }
    Ok(())
}
