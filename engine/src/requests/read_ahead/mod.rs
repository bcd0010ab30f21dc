//! Prefills the prompt of a message that is still being written, so that its reply starts sooner.

mod outline;
mod pace;

use std::time::Instant;

use outline::Outline;
use pace::Pace;
use sconce_protocol::{Diagnostic, Event, Outcome, Progress, ReplyOptions, Stage, Unread, UnsentMessage};

use super::Loaded;
use crate::generate::PromptPictures;
use crate::generate::prefill::{self, SNAPSHOT_MARGIN};
use crate::generate::sampler::Sampler;
use crate::job::{Abort, Job};
use crate::model::{Contents, Segment, Sequence};
use crate::text::Prompt;

/// A request that spares the KV cache discards at most this many tokens that were sent or generated.
const MOST_DISCARDED: usize = 256;

/// What the engine remembers of reading ahead with the loaded model.
#[derive(Default)]
pub struct ReadAhead {
    pace: Pace,
    /// The first slot of the KV cache that may have been read ahead.
    read_from: Option<usize>,
    /// The first slot of the KV cache that may hold text that was never sent.
    unsent_from: Option<usize>,
}

impl ReadAhead {
    pub fn run(&mut self, loaded: &mut Loaded, unsent: UnsentMessage, job: &mut Job<'_>) -> Result<Outcome, Abort> {
        let could_change_reply = could_change_reply(loaded, &unsent.options);
        let (only_counts, spares_cache) = (unsent.only_count || could_change_reply, unsent.spare_cache);
        let (sequence, chat) = (&mut loaded.sequence, loaded.chat.as_ref().map_err(Diagnostic::clone)?);
        let network = sequence.network().clone();
        let keeps_all = unsent.options.keep_all;
        let outline = Outline::new(unsent, chat, &network, job)?;
        if keeps_all && outline.dropped > 0 {
            return Ok(Outcome::Overflowed);
        }
        let prompt = &outline.prompt;
        let shared = sequence.contents().common_prefix(&outline.contents);
        let usable = self.read_from.filter(|_| could_change_reply).map_or(shared, |from| from.min(shared));
        let cached = sequence.rewindable(usable.min(prefill::most_cached(&network, prompt.tokens.len())));
        self.report_unread(prompt.tokens.len() - cached, job);
        let nothing_read = Ok(Outcome::ReadAhead { tokens: 0 });
        if only_counts {
            return nothing_read;
        }

        let message = outline.locate_message(job)?;
        // Such a rewind may lose much more than what differs, which is then better read again now than after Enter.
        let needs_slow_rewind = network.needs_snapshots()
            && shared < sequence.tokens().len()
            && shared + SNAPSHOT_MARGIN < prompt.tokens.len();
        let mut pictures = PromptPictures::new(loaded.picture_encoder.as_mut(), &prompt.views);
        if shared >= message.settled && !needs_slow_rewind {
            // The tower can already read the pictures that the decoder has to leave for the reply.
            pictures.encode_from(cached, &network, job)?;
            return nothing_read;
        }
        let retry =
            if shared < message.start || needs_slow_rewind { outline.retry_prompt(job)? } else { Contents::default() };
        // Until something is written, a retry is as likely as a new message, and keeps what it needs.
        if outline.is_blank && sequence.contents().common_prefix(&retry) > shared + SNAPSHOT_MARGIN {
            return nothing_read;
        }

        let sent = self.unsent_from.unwrap_or(usize::MAX).min(sequence.tokens().len());
        if spares_cache && sent > sequence.rewindable(shared) + MOST_DISCARDED {
            return Ok(Outcome::CacheSpared);
        }

        pictures.encode_from(cached, &network, job)?;
        sequence.rewind(shared);
        let kept = sequence.tokens().len();
        self.read_from = Some(self.read_from.map_or(kept, |from| from.min(kept)));
        let newly_unsent = (message.start < message.settled).then_some(message.start.max(kept));
        self.unsent_from = self.unsent_from.filter(|&from| from < kept).or(newly_unsent);

        // A history that is read again gets the snapshot that its last prompt would have left.
        let for_retry = retry.whole_segments(retry.tokens().len().saturating_sub(SNAPSHOT_MARGIN));
        if network.needs_snapshots()
            && (kept..=message.settled).contains(&for_retry)
            && retry.common_prefix(&outline.contents) >= for_retry
        {
            self.read_to(network.whole_blocks(for_retry), prompt, &mut pictures, sequence, job)?;
            sequence.snapshot()?;
        }
        // Deleting what was typed then does not cost the attachments before it.
        if network.needs_snapshots() && (sequence.tokens().len()..message.settled).contains(&message.typed) {
            self.read_to(message.typed, prompt, &mut pictures, sequence, job)?;
            sequence.provisional_snapshot()?;
        }
        self.read_to(message.settled, prompt, &mut pictures, sequence, job)?;
        Ok(Outcome::ReadAhead { tokens: sequence.tokens().len() - kept })
    }

    /// Extends `sequence` to the first `length` tokens of `prompt`, in steps so short that a cancellation loses little.
    fn read_to(
        &mut self,
        length: usize,
        prompt: &Prompt,
        pictures: &mut PromptPictures<'_>,
        sequence: &mut Sequence,
        job: &mut Job<'_>,
    ) -> Result<(), Abort> {
        while sequence.tokens().len() < length {
            let start = sequence.tokens().len();
            let end = length.min(start + self.pace.step_tokens(sequence.network()));
            let segment = match prompt.views.iter().find(|view| view.span.start >= start) {
                Some(view) if view.span.start == start => Segment::Embeddings(&view.blank),
                next => Segment::Tokens(&prompt.tokens[start..next.map_or(end, |view| end.min(view.span.start))]),
            };
            // Without a mark, a cancelled step would take recurrent state back to its last snapshot.
            sequence.mark()?;
            let began = Instant::now();
            pictures.step(sequence, segment, 0, job)?;
            self.pace.note(segment.tokens().len(), began.elapsed());
            self.report_unread(prompt.tokens.len() - sequence.tokens().len(), job);
        }
        Ok(())
    }

    fn report_unread(&self, tokens: usize, job: &mut Job<'_>) {
        job.send(Event::Unread(Unread { tokens, time: self.pace.time_for(tokens) }));
    }

    /// Runs `reply` without what was read ahead if that could change it, and learns the speed of its prefill.
    pub fn around_reply(
        &mut self,
        loaded: &mut Loaded,
        options: &ReplyOptions,
        job: &mut Job<'_>,
        reply: impl FnOnce(&mut Loaded, &mut Job<'_>) -> Result<Outcome, Abort>,
    ) -> Result<Outcome, Abort> {
        let held = loaded.sequence.tokens().len();
        if could_change_reply(loaded, options)
            && let Some(from) = self.read_from.take()
        {
            loaded.sequence.rewind(from);
        }
        let rewound = held - loaded.sequence.tokens().len();
        let control = job.control;
        let mut last_progress = None;
        let mut emit = |event: Event| {
            if let Event::Progress(Progress { stage: Stage::ReadingPrompt, done, .. }) = event {
                // The KV cache now holds nothing but the start of a prompt that was sent.
                self.unsent_from = None;
                if let Some((before, then)) = last_progress.replace((done, Instant::now())) {
                    self.pace.note(done.saturating_sub(before) as usize, then.elapsed());
                }
            } else if matches!(event, Event::Progress(_)) {
                // The tower's time is no part of the speed of prefill.
                last_progress = None;
            }
            job.send(event);
        };
        let mut outcome = reply(loaded, &mut Job { control, emit: &mut emit })?;
        if let Outcome::Replied { usage, .. } = &mut outcome {
            usage.discarded_tokens += rewound;
        }
        Ok(outcome)
    }

    /// Removes unsent text from the KV cache, which is about to be written to disk.
    pub fn drop_unsent(&mut self, sequence: &mut Sequence) {
        if let Some(from) = self.unsent_from.take() {
            sequence.rewind(from);
        }
    }

    /// Notes that the KV cache has been replaced as a whole.
    pub fn cache_replaced(&mut self) {
        (self.read_from, self.unsent_from) = (None, None);
    }
}

/// Whether the reply must be repeatable, while its rounding would depend on where the typing paused.
fn could_change_reply(loaded: &Loaded, options: &ReplyOptions) -> bool {
    !loaded.sequence.network().backend.is_batch_invariant()
        && Sampler::new(&options.sampling.or(&loaded.sampling)).is_repeatable()
}
