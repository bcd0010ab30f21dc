//! Generates a reply by block diffusion: a block of mask tokens is filled in over several steps, and sent when it is
//! complete.

use std::time::Instant;

use sconce_protocol::{Event, Limit, TokenChoice};

use super::{Ending, Reply};
use crate::backend::sampling::{Logprobs, SampleRequest, TokenMask, log_sum_exp, top};
use crate::family::Diffusion;
use crate::generate::constraint::Next;
use crate::generate::{logits, prefill};
use crate::job::Abort;
use crate::model::Segment;
use crate::text::Part;

/// A step unmasks every token whose probability is above this threshold, or else the likeliest one.
const CONFIDENCE_THRESHOLD: f64 = 0.95;

impl Reply<'_, '_> {
    /// Generates the reply block by block. `unread` is the end of the prompt, after its last whole block.
    pub(super) fn generate_blocks(&mut self, diffusion: Diffusion, mut unread: Vec<u32>) -> Result<Ending, Abort> {
        // The time for the first block counts as generation, or a short reply would seem to take none.
        self.usage.prompt_time = std::mem::replace(&mut self.last_token_at, Instant::now()).elapsed();
        self.reasoned |= self.parser.splitter.part() == Part::Reasoning;
        loop {
            let mut next = self.next_allowed()?;
            if next == Next::End {
                return Ok(Ending::EndToken);
            }
            let whole = self.sequence.network().whole_blocks(unread.len());
            if self.is_long_enough() {
                return Ok(Ending::Cut(Limit::MaxTokens));
            }
            if self.sequence.tokens().len() + whole + diffusion.block > self.sequence.network().context {
                return Ok(Ending::Cut(Limit::Context));
            }
            prefill::step(self.sequence, Segment::Tokens(&unread[..whole]), 0, self.job)?;
            unread.drain(..whole);

            for (index, (token, choice)) in self.denoise(diffusion, &unread, next.mask())?.into_iter().enumerate() {
                if index > 0 {
                    next = self.next_allowed()?;
                }
                // Only the first token was sampled under a mask. From one that breaks the grammar, the block is made again.
                if self.is_long_enough() || (index > 0 && !next.allows(token)) {
                    break;
                }
                if self.reasoning_must_end() || self.ends_only_reasoning(token) {
                    let closing = self.closing_tokens()?;
                    self.cut_reasoning(&closing);
                    unread.extend(closing);
                    break;
                }
                choice.into_iter().for_each(|choice| self.job.send(Event::Token(choice)));
                if let Some(ending) = self.take(token) {
                    return Ok(ending);
                }
                self.sampler.observe_reply(&[token]);
                unread.push(token);
            }
        }
    }

    /// Fills in the rest of the block that starts with `known`, and goes on with one of the `allowed` tokens. The KV
    /// cache is left as it was.
    fn denoise(
        &mut self,
        diffusion: Diffusion,
        known: &[u32],
        allowed: Option<&TokenMask>,
    ) -> Result<Vec<(u32, Option<TokenChoice>)>, Abort> {
        let (start, mut block) = (self.sequence.tokens().len(), known.to_vec());
        block.extend(self.opening.by_ref().take(diffusion.block - known.len()));
        let mut open: Vec<usize> = (block.len()..diffusion.block).collect();
        block.resize(diffusion.block, diffusion.mask_token);
        let mut choices = vec![None; diffusion.block];

        while let (Some(&first), Some(&last)) = (open.first(), open.last()) {
            prefill::step(self.sequence, Segment::Tokens(&block), block.len(), self.job)?;
            let all = logits::finite(self.sequence, first..last + 1)?;
            self.sequence.rewind(start);

            let width = self.sequence.network().spec.vocabulary;
            let row = |place: usize| &all[(place - first) * width..][..width];
            let mut guess = |&place: &usize| {
                let request =
                    SampleRequest { allowed: allowed.filter(|_| place == known.len()), ..self.sampler.next_request() };
                let (row, token) = (row(place), request.sample(row(place)).token);
                let total = log_sum_exp(row, top(row, 1)[0].score);
                (place, token, (f64::from(row[token as usize]) - total).exp())
            };
            let mut guesses: Vec<_> = open.iter().map(&mut guess).collect();
            guesses.sort_by(|a, b| b.2.total_cmp(&a.2));
            guesses.truncate(guesses.partition_point(|&(_, _, probability)| probability > CONFIDENCE_THRESHOLD).max(1));
            for (place, token, _) in guesses {
                block[place] = token;
                choices[place] =
                    self.options.token_probabilities.then(|| self.describe(token, &Logprobs::of(token, row(place))));
                open.retain(|&other| other != place);
            }
        }
        Ok(block.into_iter().zip(choices).skip(known.len()).collect())
    }
}
