//! Keeps what has not been sent on disk, so that no way out of the program loses it.

use std::time::Duration;

use sconce_session::Attachment;

use super::attaching::{Attaching, Identity, identity};
use super::focus::{Focus, Question};
use super::{Chat, Job};
use crate::{Effect, Time};

/// How long typing may go unsaved.
const KEEP_AFTER: Duration = Duration::from_millis(500);

/// The unsent text and attachments as they were last handed over to be saved.
#[derive(Default)]
pub(super) struct SavedDraft {
    text: String,
    attachments: Vec<Identity>,
    /// How many lines were waiting their turn.
    waiting: usize,
    /// When the draft may first have changed since it was saved.
    touched_at: Option<Time>,
}

impl SavedDraft {
    pub fn new(text: String, attachments: &[Attachment]) -> Self {
        Self { text, attachments: outline(attachments), ..Self::default() }
    }

    pub fn touch(&mut self, now: Time) {
        self.touched_at.get_or_insert(now);
    }

    /// How long until the draft must be saved. It allows for a clock that has been set back.
    pub fn due_in(&self, now: Time) -> Option<Duration> {
        self.touched_at.map(|since| KEEP_AFTER.saturating_sub(now.abs_diff(since)))
    }
}

/// The identity of each attachment, which is enough to notice a change without comparing megabytes of text at
/// every key.
pub(super) fn outline(attachments: &[Attachment]) -> Vec<Identity> {
    attachments.iter().map(identity).collect()
}

impl Chat {
    /// The lines that were entered and have not run yet.
    fn waiting_lines(&self) -> impl Iterator<Item = &str> {
        let attaching = if let Some(Job::Attach(Attaching::Typed(typed))) = &self.job { Some(typed) } else { None };
        let offered = if let Focus::Ask(Question::Attach(typed)) = &self.focus { Some(typed) } else { None };
        attaching.into_iter().chain(&self.queue).chain(offered).map(String::as_str)
    }

    /// Saves what is unsent, if that is due. Typing is saved after a moment, and a queued line or an attachment before
    /// the screen shows it.
    pub(super) fn keep_unsent_if_due(&mut self) {
        let waiting = self.waiting_lines().count();
        if waiting != self.kept.waiting || outline(&self.attachments) != self.kept.attachments {
            self.keep_unsent();
            self.effects.push(Effect::AwaitDisk);
        } else if self.kept.due_in(self.now).is_some_and(|wait| wait.is_zero()) {
            self.keep_unsent();
        }
    }

    pub(super) fn keep_unsent(&mut self) {
        let attachments = outline(&self.attachments);
        if attachments != self.kept.attachments {
            self.effects.push(Effect::KeepAttachments(self.attachments.clone()));
        }
        let shown = self.composer.typed();
        let text = self
            .waiting_lines()
            .filter(|line| !line.is_empty())
            .chain(self.prompts.unsent(&shown))
            .collect::<Vec<_>>()
            .join("\n");
        if text != self.kept.text {
            self.effects.push(Effect::KeepDraft(text.clone()));
        }
        self.kept = SavedDraft { text, attachments, waiting: self.waiting_lines().count(), touched_at: None };
    }
}
