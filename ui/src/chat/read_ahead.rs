//! Tells the model in idle time what the next prompt would be, so that it reads that before Enter is pressed.

use std::time::Duration;

use sconce_protocol::{Code, Event, Message, Outcome, Progress, Role, Stage, Unread, UnsentMessage};
use sconce_session::{Id, ReplyRequest, Schema, Settings, Turn};

use super::Chat;
use super::attaching::Identity;
use super::focus::Focus;
use super::seeing::has_pictures;
use super::unsent::outline;
use crate::format::{self, plural};
use crate::{Effect, Time};

/// How long typing goes on before the model hears of it.
const TYPING_DELAY: Duration = Duration::from_millis(300);
/// A long conversation takes a while to render and tokenize. Typing goes on for this many times as long, up to a limit.
const DELAY_PER_COUNT: u32 = 10;
const LONGEST_DELAY: Duration = Duration::from_secs(3);
/// With reading off, typing is counted only once it has paused for this long.
const PAUSE: Duration = Duration::from_secs(1);
/// How long a change must stand before it may cost much of the KV cache.
const SETTLING: Duration = Duration::from_secs(5);
/// A draft is being written once a change keeps this many of its bytes. A stray key or a recalled prompt does not.
const WRITTEN_BYTES: usize = 16;
/// A change of more bytes than this, such as a paste, stops the running request. Typing waits for its end instead, since
/// stopping loses a step.
const LARGE_CHANGE: usize = 256;
/// A message with more bytes than this for each token of the context is taken not to fit, and is not tokenized.
const MOST_BYTES_PER_TOKEN: usize = 16;
/// A prompt is long if it has this many unread tokens, or if they take this much time.
const LONG_TOKENS: usize = 256;
const LONG_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct ReadAhead {
    /// Whether the model reads. If not, it only counts the unread tokens.
    pub is_on: bool,
    /// What the model was told last. It is unset if the KV cache or the model may have changed since.
    told: Option<Told>,
    is_running: bool,
    /// The wait before the next request.
    timer: Option<Timer>,
    /// Whether the present conversation and draft are to be left alone, because their reply was stopped or has failed.
    is_held: bool,
    unread: Option<Unread>,
    /// How far the vision tower is, while it works.
    pictures: Option<Progress>,
    /// When the running request was sent, until its first count comes.
    sent_at: Option<Time>,
    /// How long that count took.
    count_time: Duration,
}

#[derive(Clone, Copy)]
struct Timer {
    since: Time,
    wait: Duration,
    /// The draft's length when the timer started.
    draft_bytes: usize,
}

struct Told {
    surroundings: Surroundings,
    draft: String,
    /// Whether reading has failed in a way that more typing will not mend.
    has_failed: bool,
    /// Whether the model has only counted, because reading would have cost much of the KV cache.
    was_spared: bool,
}

impl Told {
    fn new(surroundings: Surroundings, draft: &str) -> Self {
        Self { surroundings, draft: draft.to_owned(), has_failed: false, was_spared: false }
    }
}

/// All that the next prompt depends on, except the draft.
#[derive(PartialEq)]
struct Surroundings {
    conversation: Id,
    parent: Option<Id>,
    settings: Settings,
    schema: Option<Schema>,
    /// The revision of the tools that are on.
    tools: usize,
    attachments: Vec<Identity>,
    is_on: bool,
}

impl ReadAhead {
    pub fn new(is_on: bool) -> Self {
        Self { is_on, ..Self::default() }
    }

    /// Reads nothing until the conversation or the draft changes.
    pub fn hold(&mut self) {
        self.is_held = true;
    }

    pub fn is_reading_pictures(&self) -> bool {
        self.pictures.is_some()
    }

    /// How long until the next request is due. It allows for a clock that has been set back.
    pub fn due_in(&self, now: Time) -> Option<Duration> {
        self.timer.map(|timer| timer.wait.saturating_sub(now.abs_diff(timer.since)))
    }

    /// The status line's words for a long prompt, as `1,512 tokens unread, about 11 s`.
    pub fn status(&self) -> Option<String> {
        if let Some(progress) = self.pictures {
            return Some(format!("reading pictures {}", format::percent(progress)));
        }
        let is_long = |it: &Unread| it.tokens >= LONG_TOKENS || it.time.is_some_and(|time| time >= LONG_TIME);
        let Unread { tokens, time } = self.unread.filter(is_long)?;
        let time = match time.map(|time| time.as_secs_f64().round() as u64) {
            None => String::new(),
            Some(0) => ", under 1 s".to_owned(),
            Some(seconds @ ..60) => format!(", about {seconds} s"),
            Some(seconds) => format!(", about {}", format::duration(Duration::from_secs(seconds))),
        };
        Some(format!("{} unread{time}", plural(tokens, "token")))
    }
}

impl Chat {
    /// Starts, replaces or stops reading ahead, as the chat's state now calls for.
    pub(super) fn read_ahead_if_due(&mut self) {
        // Versions that are only looked at must not cost the KV cache of the one that the user comes back to.
        let is_looking = matches!(self.focus, Focus::Browse(_) | Focus::Compare(_));
        // The tools stand at the start of the prompt, so nothing is read until they are settled.
        let tools_may_change = matches!(self.focus, Focus::Tools(_)) || self.awaits_servers();
        if self.job.is_some() || is_looking || tools_may_change || !self.has_local_model() {
            return self.stop_reading_ahead();
        }
        let surroundings = self.surroundings();
        if std::mem::take(&mut self.read_ahead.is_held) {
            self.read_ahead.told = Some(Told::new(surroundings, self.draft()));
            return;
        }
        let mut spares_cache = true;
        if let Some(told) = self.read_ahead.told.as_ref().filter(|told| told.surroundings == surroundings) {
            spares_cache = told.draft != self.draft() && !is_being_written(&told.draft, self.draft());
            self.read_ahead.timer = self.timer_after(told);
            if self.read_ahead.due_in(self.now) != Some(Duration::ZERO) {
                return;
            }
        }
        let shown = self.read_ahead.unread;
        self.stop_reading_ahead();
        self.read_ahead.told = Some(Told::new(surroundings, self.draft()));
        if let Some(mut unsent) = self.unsent_message() {
            unsent.spare_cache = spares_cache;
            self.effects.push(Effect::ReadAhead(Box::new(unsent)));
            self.read_ahead.sent_at = Some(self.now);
            // The old figure stays until the new one comes, or the status line would flicker.
            (self.read_ahead.is_running, self.read_ahead.unread) = (true, shown);
        }
    }

    /// The wait before the request that follows `told` in the same surroundings, if one is called for.
    fn timer_after(&self, told: &Told) -> Option<Timer> {
        let (state, draft) = (&self.read_ahead, self.draft());
        let is_large = is_large_change(&told.draft, draft);
        if told.has_failed || state.is_running && !is_large {
            return None;
        }
        let delay = (state.count_time * DELAY_PER_COUNT).clamp(TYPING_DELAY, LONGEST_DELAY);
        let (wait, needs_pause) = if told.draft == draft {
            ((told.was_spared && self.settles_with_time()).then_some(SETTLING)?, false)
        } else if is_large {
            (TYPING_DELAY, false)
        } else if state.is_on {
            (delay, false)
        } else {
            (delay.max(PAUSE), true)
        };
        let goes_on = |timer: &Timer| timer.wait == wait && (!needs_pause || timer.draft_bytes == draft.len());
        Some(state.timer.filter(goes_on).unwrap_or(Timer { since: self.now, wait, draft_bytes: draft.len() }))
    }

    /// Whether waiting shows that the user means the present state. An edit that is only looked at, or a stray draft
    /// after a reply that could be continued, may be given up after any time.
    fn settles_with_time(&self) -> bool {
        let may_be_stray = !self.draft().is_empty() && self.attachments.is_empty();
        self.editing.is_none() && !(may_be_stray && self.unfinished_reply().is_ok())
    }

    pub(super) fn stop_reading_ahead(&mut self) {
        if self.read_ahead.is_running {
            self.effects.push(Effect::StopReadingAhead);
        }
        self.read_ahead = ReadAhead::new(self.read_ahead.is_on);
    }

    pub(super) fn read_ahead_event(&mut self, event: Event) {
        let state = &mut self.read_ahead;
        match event {
            Event::Diagnostic(diagnostic) => {
                if let Some(told) = &mut state.told {
                    told.has_failed |= diagnostic.is_error() && diagnostic.code != Code::ContextExceeded;
                }
                // A warning comes only once, and a bug may not come again. The reply meets and reports any other error.
                if !diagnostic.is_error() || diagnostic.code == Code::InternalError {
                    self.report(vec![diagnostic]);
                }
            }
            Event::Unread(unread) => {
                state.unread = Some(unread);
                if let Some(sent_at) = state.sent_at.take() {
                    state.count_time = self.now.saturating_sub(sent_at);
                }
            }
            Event::Finished(outcome) => {
                (state.is_running, state.pictures) = (false, None);
                match (outcome, &mut state.told) {
                    (Outcome::Failed | Outcome::Overflowed, _) => state.unread = None,
                    (Outcome::CacheSpared, Some(told)) => told.was_spared = true,
                    // Only a whole history may replace the saved cache. A few tokens are read again faster than the
                    // cache is written.
                    (Outcome::ReadAhead { tokens: LONG_TOKENS.. }, Some(told)) => {
                        let is_history = told.draft.is_empty() && self.attachments.is_empty() && self.editing.is_none();
                        self.cache_changed |= is_history && !self.transcript.conversation().is_empty();
                    }
                    _ => {}
                }
            }
            Event::Progress(progress) => {
                state.pictures = Some(progress).filter(|it| it.stage == Stage::ReadingPictures && it.done < it.total);
            }
            Event::Reasoning(_) | Event::Text(_) | Event::Call(_) | Event::Token(_) => {}
        }
    }

    fn surroundings(&self) -> Surroundings {
        Surroundings {
            conversation: self.transcript.header().id,
            parent: self.parent_of_draft(),
            settings: self.settings(),
            schema: self.transcript.header().schema.clone(),
            tools: self.tools.revision,
            attachments: outline(&self.attachments),
            is_on: self.read_ahead.is_on,
        }
    }

    /// The text that Enter would send. It is empty while the composer holds a command.
    fn draft(&self) -> &str {
        self.composer.message().unwrap_or_default()
    }

    fn unsent_message(&self) -> Option<UnsentMessage> {
        let (conversation, defaults, draft) = (self.transcript.conversation(), self.model_defaults(), self.draft());
        let bytes = draft.len() + self.attachments.iter().map(|file| file.text.len()).sum::<usize>();
        if bytes / MOST_BYTES_PER_TOKEN > self.model.as_ref()?.report.context {
            return None;
        }
        let has_pictures = has_pictures(&self.attachments);
        // Such a message is never sent to this model.
        if has_pictures && self.is_blind() {
            return None;
        }
        let has_text = |turn: &Turn| !turn.message.content.is_empty() || !turn.message.reasoning_content.is_empty();
        // Until something is written, an unfinished reply keeps the KV cache that `/continue` needs.
        let unfinished = self.unfinished_reply().ok().filter(|_| bytes == 0 && !has_pictures && self.editing.is_none());
        let mut request = match unfinished {
            Some(reply) if has_text(reply) && reply.message.tool_calls.is_empty() => {
                ReplyRequest::for_last_turn(conversation, &defaults)
            }
            // The next prompt depends on results that are yet to come.
            Some(reply) if !reply.rounds.is_empty() || has_text(reply) => return None,
            _ => {
                let (message, attachments) = (Message::new(Role::User, draft), self.attachments.clone());
                let turn = Turn { attachments, ..Turn::new(0, self.parent_of_draft(), message) };
                ReplyRequest::for_unsent_turn(conversation, &turn, &defaults)
            }
        };
        self.leave_out_unseen(&mut request);
        self.offer_tools(&mut request);
        let mut unsent = UnsentMessage::default();
        (unsent.messages, unsent.options) = (request.messages, request.options);
        unsent.options.keep_all = self.auto_compact && self.editing.is_none() && self.plan_compaction(false).is_some();
        unsent.typed_bytes = self.composer.after_last_chip().trim_end().len().min(draft.len());
        unsent.only_count = !self.read_ahead.is_on;
        Some(unsent)
    }
}

fn is_being_written(old: &str, new: &str) -> bool {
    let prefix = old.bytes().zip(new.bytes()).take_while(|(old, new)| old == new).count();
    let suffix = old.bytes().rev().zip(new.bytes().rev()).take_while(|(old, new)| old == new).count();
    (prefix + suffix).min(old.len()).min(new.len()) >= WRITTEN_BYTES
}

fn is_large_change(old: &str, new: &str) -> bool {
    let shortest_shared = old.len().max(new.len()).saturating_sub(LARGE_CHANGE);
    let (old, new) = (old.as_bytes().get(..shortest_shared), new.as_bytes().get(..shortest_shared));
    old != new
}
