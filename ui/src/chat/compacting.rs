//! Has the model summarize older turns, at `/compact` or before they would be dropped.

use sconce_protocol::{Code, Diagnostic, Event, FinishReason, Limit, Outcome, Progress, Usage};
use sconce_session::{Compaction, Id, View};

use super::replying::Reply;
use super::{Chat, Job};
use crate::Effect;
use crate::command::CompactAction;
use crate::format::{listed, plural};
use crate::transcript::{Content, SummaryCard};

pub(super) struct Compacting {
    compaction: Compaction,
    /// The summary that the running round has written so far.
    text: String,
    diagnostics: Vec<Diagnostic>,
    pub progress: Option<Progress>,
    /// Whether any round's summary was cut at its limit.
    was_cut: bool,
    /// Whether any round only repeated the summary before it.
    was_repeated: bool,
    /// The names of the pictures that the model could not be shown in any round.
    unseen: Vec<String>,
    /// The reply that waits for the room.
    reply: Option<Box<Reply>>,
}

/// The summary that was in force when the transcript last ended at `head`.
#[derive(Default)]
pub(super) struct SummarySeen {
    head: Option<Id>,
    holder: Option<Id>,
}

impl Chat {
    /// Says so if the transcript has moved to a version that the summary does not belong to.
    pub(super) fn watch_summary(&mut self) {
        let conversation = self.transcript.conversation();
        if conversation.header.head == self.summary_seen.head {
            return;
        }
        let before = self.summary_seen.holder.filter(|id| conversation.get(*id).is_some());
        let is_left = before.is_some_and(|id| conversation.backwards().all(|turn| turn.id != id));
        self.see_summary();
        if is_left {
            let note = "The summary belongs to the version that you left, so the model does not read it here.";
            self.transcript.push_above_live(Content::Note(note.to_owned()));
        }
    }

    fn see_summary(&mut self) {
        let holder = self.newest_summary().map(|(id, _)| id);
        self.summary_seen = SummarySeen { head: self.transcript.header().head, holder };
    }

    pub(super) fn compact(&mut self, action: CompactAction) -> Result<(), String> {
        let newest = self.newest_summary().ok_or("This conversation has no summary. /compact makes one.");
        match action {
            CompactAction::Summarize => {
                self.require_model()?;
                let compaction = self.plan_compaction(false).ok_or("There is nothing new to summarize.")?;
                self.start_compacting(compaction, None);
            }
            CompactAction::Show => self.show_summary(newest?.1),
            CompactAction::Edit => self.return_to_composer(Some(&format!("/compact edit {}", newest?.1))),
            CompactAction::Replace(text) => {
                self.set_summary(newest?.0, Some(text.clone()));
                self.show_summary(text);
            }
            CompactAction::Undo => {
                self.set_summary(newest?.0, None);
                let later = if self.auto_compact { " /set auto-compact off keeps it from coming back." } else { "" };
                self.note(format!("The summary is gone, and the turns that it covered are back.{later}"));
            }
        }
        Ok(())
    }

    pub(super) fn plan_compaction(&self, is_answering: bool) -> Option<Compaction> {
        Compaction::plan(self.transcript.conversation(), self.model.as_ref()?.report.context, is_answering)
    }

    pub(super) fn start_compacting(&mut self, compaction: Compaction, reply: Option<Box<Reply>>) {
        let card = SummaryCard { title: "Summarizing the older turns…".to_owned(), ..SummaryCard::default() };
        self.transcript.push_above_live(Content::Summary(card));
        let (text, diagnostics) = (String::new(), Vec::new());
        self.next_round(Box::new(Compacting {
            compaction,
            text,
            diagnostics,
            progress: None,
            was_cut: false,
            was_repeated: false,
            unseen: Vec::new(),
            reply,
        }));
    }

    fn next_round(&mut self, mut job: Box<Compacting>) {
        let mut request = job.compaction.request(self.transcript.conversation(), &self.model_defaults());
        for picture in self.leave_out_unseen(&mut request) {
            if !job.unseen.contains(&picture.name) {
                job.unseen.push(picture.name);
            }
        }
        self.offer_tools(&mut request);
        if !self.has_local_model() {
            // A server takes no budget for reasoning.
            (request.options.think, request.options.think_budget) = (Some(false), None);
        }
        (job.text, job.diagnostics, job.progress) = (String::new(), Vec::new(), None);
        self.effects.push(Effect::Request(request.into()));
        self.job = Some(Job::Compact(job));
    }

    pub(super) fn compaction_event(&mut self, mut job: Box<Compacting>, event: Event) {
        match event {
            Event::Progress(progress) => job.progress = Some(progress),
            Event::Text(text) => {
                job.progress = None;
                job.text += &text;
                self.transcript.change_summary_card(|card| card.text.clone_from(&job.text));
            }
            Event::Diagnostic(diagnostic) => job.diagnostics.push(diagnostic),
            Event::Finished(outcome) => return self.round_ended(job, outcome),
            Event::Reasoning(_) | Event::Call(_) | Event::Token(_) | Event::Unread(_) => {}
        }
        self.job = Some(Job::Compact(job));
    }

    fn round_ended(&mut self, mut job: Box<Compacting>, outcome: Outcome) {
        // Ollama cuts a request that is too long, and that shows only afterwards.
        let is_too_long = |it: &Diagnostic| matches!(it.code, Code::ContextExceeded | Code::ContextTrimmed);
        let overflowed = outcome == Outcome::Overflowed || job.diagnostics.iter().any(is_too_long);
        match outcome {
            Outcome::Cancelled | Outcome::Replied { finish_reason: FinishReason::Cancelled, .. } => {
                self.stop_compacting(*job);
            }
            // Esc may have come just as a round ended.
            _ if self.is_stopping => self.stop_compacting(*job),
            _ if overflowed && job.compaction.shrink(self.transcript.conversation()) => self.next_round(job),
            _ if overflowed => self.compaction_failed(*job, "The context is too small to write a summary in."),
            Outcome::Replied { finish_reason: FinishReason::Stop | FinishReason::Length, usage }
                if !job.text.trim().is_empty() && usage.cut_by != Some(Limit::LoopGuard) =>
            {
                self.round_succeeded(job, &usage);
            }
            _ => self.compaction_failed(*job, "The model wrote no usable summary."),
        }
    }

    fn round_succeeded(&mut self, mut job: Box<Compacting>, usage: &Usage) {
        job.was_cut |= usage.cut_by.is_some();
        // The last line of a text that was cut may end in half a name or number.
        let whole_lines = job.text.trim_start().rsplit_once('\n').filter(|_| usage.cut_by.is_some());
        let text = whole_lines.map_or(job.text.as_str(), |(lines, _)| lines).trim().to_owned();
        job.was_repeated |= job.compaction.summary().contains(&text);
        if !job.compaction.advance(self.transcript.conversation(), text) {
            return self.next_round(job);
        }
        let summary = job.compaction.summary().to_owned();
        self.set_summary(job.compaction.last_turn(), Some(summary.clone()));
        let mut card = self.summary_card(summary);
        if job.was_repeated {
            card.warning = "The model only repeated its earlier summary, so this lacks newer turns.".to_owned();
        } else if job.was_cut {
            card.warning = "The model wrote more than the summary has room for, so a part was cut.".to_owned();
        }
        let too_large = job.compaction.unseen_pictures();
        job.unseen.retain(|name| !too_large.contains(name));
        for (names, cause) in [(&job.unseen[..], ""), (too_large, ", for lack of room")] {
            if !names.is_empty() {
                let warning = format!("{} The model wrote this without seeing {}{cause}.", card.warning, listed(names));
                card.warning = warning.trim_start().to_owned();
            }
        }
        self.transcript.change_summary_card(|shown| *shown = card);
        job.diagnostics.retain(|diagnostic| diagnostic.code == Code::TextDropped);
        self.report(job.diagnostics);
        if let Some(reply) = job.reply {
            self.send_request(reply, true);
        }
    }

    pub(super) fn stop_compacting(&mut self, job: Compacting) {
        let title = "The summary was stopped. Nothing has changed.".to_owned();
        self.transcript.change_summary_card(|card| *card = SummaryCard { title, ..SummaryCard::default() });
        self.read_ahead.hold();
        if let Some(reply) = job.reply {
            self.reply_event(reply, Event::Finished(Outcome::Cancelled));
        }
    }

    fn compaction_failed(&mut self, job: Compacting, cause: &str) {
        let (title, warning) = ("No summary was made.".to_owned(), cause.to_owned());
        self.transcript.change_summary_card(|card| *card = SummaryCard { title, warning, ..SummaryCard::default() });
        self.report(job.diagnostics.into_iter().filter(Diagnostic::is_error).collect());
        match job.reply {
            Some(reply) => self.send_request(reply, false),
            None => self.return_to_composer(None),
        }
    }

    /// The turn that holds the summary in force, and that summary.
    pub(super) fn newest_summary(&self) -> Option<(Id, String)> {
        self.transcript.conversation().backwards().find_map(|turn| Some((turn.id, turn.summary.clone()?)))
    }

    fn set_summary(&mut self, id: Id, summary: Option<String>) {
        self.compacted_at = summary.as_ref().and(self.transcript.header().head);
        self.transcript.change_turn(id, |turn| turn.summary = summary);
        self.see_summary();
        self.save(Some(id));
        // What the last reply could not see says nothing about the next one any more.
        if let Some((reply, _)) = self.transcript.last_dropping() {
            self.change_metadata(reply, |metadata| metadata.first_seen = None);
            self.save(Some(reply));
        }
        self.transcript.mark_view();
        self.stop_reading_ahead();
    }

    fn summary_card(&self, text: String) -> SummaryCard {
        let path = self.transcript.conversation().path();
        let covered = path[..View::covered(&path)].iter().filter(|turn| turn.is_user() && !turn.pinned).count();
        let title = format!("The model now reads this in place of {}", plural(covered, "exchange"));
        SummaryCard { title, text, is_done: true, ..SummaryCard::default() }
    }

    fn show_summary(&mut self, text: String) {
        self.transcript.push(Content::Summary(self.summary_card(text)));
    }
}
