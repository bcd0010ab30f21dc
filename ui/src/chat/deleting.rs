//! Deleting a conversation, here or in another chat.

use sconce_protocol::Diagnostic;
use sconce_session::{Id, Turn};

use super::focus::Focus;
use super::{Chat, Job};
use crate::Effect;
use crate::command::escape;
use crate::pages::Resume;

pub(super) struct Deletion {
    pub id: Id,
    pub title: String,
    /// The search in `/resume`, if the conversation was chosen there.
    pub query: Option<String>,
}

impl Chat {
    pub(super) fn answer_delete(&mut self, deletion: Deletion, accepted: bool) {
        match deletion.query {
            _ if accepted => {
                self.effects.push(Effect::Delete(deletion.id));
                self.job = Some(Job::Delete(deletion));
            }
            Some(query) => self.open_resume(&query),
            None => self.return_to_composer(None),
        }
    }

    pub(super) fn open_resume(&mut self, query: &str) {
        self.focus = Focus::Resume(Box::new(Resume::new(query)));
        self.field_changed();
    }

    pub(super) fn deleted(&mut self, traces: Option<Diagnostic>) {
        let Some(Job::Delete(Deletion { id, title, query })) = self.job.take_if(|job| matches!(job, Job::Delete(_)))
        else {
            return;
        };
        self.forget(id);
        if let Some(problem) = traces {
            self.note(format!("“{title}” is out of the history, but not yet off the disk."));
            return self.report(vec![problem]);
        }
        self.note(format!("Deleted “{title}”."));
        // The list must not take keys that were meant for the composer.
        let is_typing = !self.composer.is_empty() || !self.queue.is_empty() || !matches!(self.focus, Focus::Composer);
        if let Some(query) = query.filter(|_| !is_typing) {
            self.open_resume(&query);
        }
    }

    /// Handles another chat's deletion of a conversation. `unsaved` are messages that this chat sent to it before it
    /// knew.
    pub(super) fn deleted_elsewhere(&mut self, id: Id, unsaved: Vec<Turn>) {
        let is_open = id == self.transcript.header().id;
        if let Some(job) = self.job.take_if(|job| is_open && matches!(job, Job::Reply(_) | Job::Compact(_))) {
            self.stop();
            self.transcript.set_live(None);
            let has_ended = matches!(job, Job::Reply(reply) if !reply.phase.is_under_way());
            self.job = (!has_ended).then_some(Job::Stop);
        }
        self.forget(id);
        if is_open {
            self.note("Another chat has deleted the conversation that was open here.");
        }
        for turn in unsaved.into_iter().rev() {
            self.return_to_composer(Some(&escape(&turn.message.content)));
            self.attachments.extend(turn.attachments);
        }
        self.keep_unsent();
        if matches!(self.focus, Focus::Resume(_)) {
            self.field_changed();
        }
    }

    /// Drops all that this chat remembers of a conversation.
    fn forget(&mut self, id: Id) {
        if id == self.transcript.header().id {
            if self.editing.is_some() {
                self.attachments.retain(|file| file.is_fresh);
            }
            self.cache_changed = false;
            self.begin_conversation(self.transcript.header().settings.clone());
            if self.focus.shows_conversation() {
                self.focus = Focus::Composer;
            }
        }
        let shown = self.composer.typed();
        if let Some(draft) = self.prompts.forget(id, shown.clone()) {
            if draft != shown {
                self.set_draft(&draft);
            }
            self.composer.forget_past();
        }
        self.keep_unsent();
    }
}
