//! Asking for a reply, and following it to its end.

use std::time::Duration;

use sconce_protocol::{Code, Diagnostic, Event, FinishReason, Message, Outcome, Progress, Role, Stage, Usage};
use sconce_session::format::title;
use sconce_session::{Attachment, Id, ReplyMetadata, ReplyRequest, Settings, ToolLoop, Turn, first_turn_seen};

use super::calling::Phase;
use super::seeing::has_pictures;
use super::{Chat, Job};
use crate::command::escape;
use crate::format::short_name;
use crate::pages::{LastReply, TokenCursor};
use crate::transcript::Content;
use crate::{Effect, Time};

const SAVE_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Reply {
    pub id: Id,
    origin: Origin,
    pub tool_loop: ToolLoop,
    pub phase: Phase,
    /// Whether a round or a result has been added, which no later failure may take back.
    pub has_used_tools: bool,
    // The other fields are about the present request.
    pub progress: Option<Progress>,
    has_read_prompt: bool,
    pub first_piece: Option<Time>,
    pieces: usize,
    pub is_reasoning: bool,
    pub is_calling: bool,
    saved_at: Time,
    saved_pieces: usize,
    record: LastReply,
    /// The turn behind each message of the request.
    turns: Vec<Option<Id>>,
}

impl Reply {
    fn new(origin: Origin, tool_loop: ToolLoop, record: LastReply, now: Time) -> Box<Self> {
        Box::new(Self {
            id: record.id,
            origin,
            tool_loop,
            phase: Phase::Writing,
            has_used_tools: false,
            progress: None,
            has_read_prompt: false,
            first_piece: None,
            pieces: 0,
            is_reasoning: false,
            is_calling: false,
            saved_at: now,
            saved_pieces: 0,
            record,
            turns: Vec::new(),
        })
    }

    /// The same reply, before its next request.
    fn after_round(self, now: Time) -> Box<Self> {
        let record = LastReply { id: self.id, model: self.record.model, ..LastReply::default() };
        let mut next = Self::new(self.origin, self.tool_loop, record, now);
        next.has_used_tools = true;
        next
    }

    /// The tokens so far. A server reports only pieces of text, which are counted instead.
    pub fn tokens(&self) -> usize {
        self.pieces.max(self.record.tokens.len())
    }
}

/// What started a reply, which is undone if the reply is refused.
enum Origin {
    Message { question: Id, head: Option<Id>, editing: Option<Id> },
    Retry { head: Option<Id> },
    Continue(Box<ReplyMetadata>),
}

/// The text of a message, or the name of its first attachment if it has none.
pub(super) fn gist(turn: &Turn) -> &str {
    let first = turn.attachments.first().filter(|_| turn.message.content.is_empty());
    first.map_or(&turn.message.content, short_name)
}

impl Chat {
    pub(super) fn send(&mut self, text: String) -> Result<(), String> {
        self.require_model()?;
        self.require_room(text.len())?;
        let parent = self.parent_of_draft();
        let (editing, head) = (self.editing.take(), self.transcript.header().head);
        if self.transcript.conversation().is_empty() {
            let system = self.model.as_ref().and_then(|model| model.info.defaults.system.clone());
            self.transcript.header_mut().model_system = Some(system.unwrap_or_default());
        }
        let question = self.new_id();
        let attachments = self.attachments.drain(..).map(|file| Attachment { is_fresh: false, ..file }).collect();
        self.mentions_sent();
        let message = Message::new(Role::User, text);
        let turn = Turn { attachments, ..Turn::new(question, parent, message) };
        if self.lacks_title(parent) {
            self.transcript.header_mut().title = title(gist(&turn));
        }
        self.transcript.add_turn(turn);
        self.save(Some(question));
        self.answer(question, Origin::Message { question, head, editing });
        Ok(())
    }

    /// Whether a message after `parent` names the conversation, which has no title or that of a message taken back.
    fn lacks_title(&self, parent: Option<Id>) -> bool {
        let conversation = self.transcript.conversation();
        let mut firsts = conversation.versions_after(None).iter().filter_map(|id| conversation.get(*id));
        let gave_title = |turn: &Turn| turn.undone && title(gist(turn)) == conversation.header.title;
        conversation.header.title.is_empty() || parent.is_none() && firsts.any(gave_title)
    }

    /// The turn that the draft will follow.
    pub(super) fn parent_of_draft(&self) -> Option<Id> {
        let edited = self.editing.and_then(|id| self.transcript.conversation().get(id));
        edited.map_or(self.transcript.header().head, |turn| turn.parent)
    }

    pub(super) fn retry(&mut self) -> Result<(), String> {
        let question = self.last_message().ok_or("There is nothing to answer again yet.")?;
        self.require_model()?;
        match self.projector_load().filter(|_| has_pictures(self.attachments_of(Some(question)))) {
            Some(load) => self.load(load.then_retrying()),
            None => self.answer(question, Origin::Retry { head: self.transcript.header().head }),
        }
        Ok(())
    }

    /// Answers the last message again once its model's `mmproj` file has been asked for, whether that came or not.
    pub(super) fn retry_with_what_is_seen(&mut self) {
        let Some(question) = self.last_message() else { return };
        if let Some(problem) = self.blindness() {
            self.note(format!("{problem} It answers again without them."));
        }
        self.answer(question, Origin::Retry { head: self.transcript.header().head });
    }

    /// The reply that `/continue` would extend, or why there is none.
    pub(super) fn unfinished_reply(&self) -> Result<&Turn, &'static str> {
        let last = self.transcript.conversation().backwards().next().filter(|turn| turn.is_reply());
        let last = last.ok_or("There is no reply to continue.")?;
        let finish_reason = last.reply.as_ref().and_then(|reply| reply.finish_reason);
        if finish_reason == Some(FinishReason::Stop) && !last.message.content.is_empty() {
            return Err("The last reply is complete. /retry answers again.");
        }
        if last.summary.is_some() {
            return Err("The summary covers this reply. To continue it, first use /compact undo.");
        }
        Ok(last)
    }

    pub(super) fn continue_reply(&mut self) -> Result<(), String> {
        let last = self.unfinished_reply()?;
        self.require_same_schema(last)?;
        let (id, before) = (last.id, last.reply.clone().unwrap_or_default());
        self.require_model()?;
        // A kill may have come between a call and the end of its request.
        self.transcript.change_turn(id, |turn| _ = turn.end_round(&before.usage));
        self.extend_reply(id, Origin::Continue(Box::new(before)));
        Ok(())
    }

    fn schema_name(&self) -> Option<String> {
        self.transcript.header().schema.as_ref().map(|schema| schema.name.clone())
    }

    /// Fails if the reply's answer was begun under another schema than the one in force, or under none.
    fn require_same_schema(&self, reply: &Turn) -> Result<(), String> {
        let own = reply.reply.as_ref().and_then(|metadata| metadata.schema.clone());
        if reply.message.content.is_empty() || own == self.schema_name() {
            return Ok(());
        }
        Err("The schema has changed since this answer was begun. /retry answers again.".to_owned())
    }

    /// Starts a new version of the last reply, which takes another token at the cursor and goes on from there.
    pub(super) fn branch(&mut self, cursor: TokenCursor) -> Result<(), String> {
        self.require_model()?;
        let last = self.last_reply.as_ref().ok_or("There is no reply to go on from.")?;
        let old = self.transcript.conversation().get(last.id).ok_or("That reply is gone.")?;
        self.require_same_schema(old)?;
        let (message, tokens) = last.branch(&old.message, cursor)?;
        let rounds = old.rounds.clone();
        let old_metadata = old.reply.clone().unwrap_or_default();
        let (model, continued_by, parent) = (old_metadata.model, old_metadata.continued_by, old.parent);
        let reply = Some(ReplyMetadata { model, continued_by, ..ReplyMetadata::default() });
        let (id, head) = (self.new_id(), self.transcript.header().head);
        self.transcript.add_turn(Turn { reply, rounds, ..Turn::new(id, parent, message) });
        self.extend_reply(id, Origin::Retry { head });
        if let Some(Job::Reply(reply)) = &mut self.job {
            reply.record.tokens = tokens;
        }
        self.save(Some(id));
        Ok(())
    }

    fn extend_reply(&mut self, id: Id, origin: Origin) {
        let model = self.model.as_ref().map(|model| model.info.name.clone()).unwrap_or_default();
        self.change_metadata(id, |metadata| {
            (metadata.finish_reason, metadata.diagnostics) = (None, Vec::new());
            if *metadata.continued_by.last().unwrap_or(&metadata.model) != model {
                metadata.continued_by.push(model);
            }
        });
        self.request_reply(id, origin);
    }

    /// Puts a message in the composer, to be sent as its next version.
    pub(super) fn edit(&mut self, id: Option<Id>) -> Result<(), String> {
        let turn = id.and_then(|id| self.transcript.conversation().get(id)).cloned();
        let turn = turn.ok_or("There is no message to edit yet.")?;
        self.return_to_composer(Some(&escape(&turn.message.content)));
        self.attach_again(turn.attachments);
        self.editing = id;
        Ok(())
    }

    pub(super) fn last_message(&self) -> Option<Id> {
        self.transcript.conversation().backwards().find(|turn| turn.is_user()).map(|turn| turn.id)
    }

    pub(super) fn has_local_model(&self) -> bool {
        self.model.as_ref().is_some_and(|model| model.info.server.is_none())
    }

    pub(super) fn require_model(&self) -> Result<(), String> {
        let model = self.model.as_ref().ok_or("No model is loaded. Ctrl+C puts this aside; /model chooses one.")?;
        // The two differ if a conversation was reopened and its load failed or was stopped.
        let loaded = Settings { lora: model.info.lora.clone(), ..Settings::default() }.or(&model.info.defaults);
        let problem = match self.transcript.header().settings.or(&model.info.defaults).adapter() {
            wanted if wanted == loaded.adapter() => return Ok(()),
            Some(_) => "The adapter is not loaded.",
            None => "Another adapter is loaded.",
        };
        Err(format!("{problem} Ctrl+C puts this aside; /set lora off drops it."))
    }

    fn answer(&mut self, question: Id, origin: Origin) {
        let model = self.model.as_ref().map(|model| model.info.name.clone()).unwrap_or_default();
        let (id, reply) = (self.new_id(), Some(ReplyMetadata { model, ..ReplyMetadata::default() }));
        let message = Message::new(Role::Assistant, "");
        self.transcript.add_turn(Turn { reply, ..Turn::new(id, Some(question), message) });
        self.save(Some(id));
        self.request_reply(id, origin);
    }

    fn request_reply(&mut self, id: Id, origin: Origin) {
        let earlier = self.last_reply.as_ref().filter(|last| last.id == id);
        let tokens = earlier.map(|last| last.tokens.clone()).unwrap_or_default();
        let record = LastReply { id, tokens, model: self.model.clone(), ..LastReply::default() };
        let Some(turn) = self.transcript.conversation().get(id) else { return };
        let (tool_loop, schema) = (ToolLoop::new(turn, &self.settings()), self.schema_name());
        self.change_metadata(id, |metadata| metadata.schema = schema);
        self.transcript.set_live(Some(id));
        self.transcript.follow();
        self.advance(Reply::new(origin, tool_loop, record, self.now));
    }

    /// Asks the model for the reply. If `may_compact`, old turns are summarized first if they would be dropped.
    pub(super) fn send_request(&mut self, mut reply: Box<Reply>, may_compact: bool) {
        // The model answers in order, so a size that was asked for later would come only after the reply.
        self.measure_pictures();
        let mut request = ReplyRequest::for_last_turn(self.transcript.conversation(), &self.model_defaults());
        self.leave_out_unseen(&mut request);
        if let Some(warning) = self.offer_tools(&mut request)
            && !self.diagnostics.contains(&warning)
        {
            self.reply_diagnostic(reply.id, warning);
        }
        request.options.token_probabilities = true;
        request.options.keep_all = may_compact && self.auto_compact && self.plan_compaction(true).is_some();
        if !request.options.continue_last {
            reply.record.tokens.clear();
        }
        reply.turns = std::mem::take(&mut request.turns);
        self.effects.push(Effect::Request(request.into()));
        self.job = Some(Job::Reply(reply));
    }

    pub(super) fn page_faults(&mut self, faults: u64) {
        if let Some(Job::Reply(reply)) = &mut self.job {
            reply.record.page_faults = Some(faults);
        }
    }

    pub(super) fn reply_event(&mut self, mut reply: Box<Reply>, event: Event) {
        match event {
            Event::Progress(progress) => {
                reply.has_read_prompt |= progress.stage == Stage::ReadingPrompt && progress.done > 0;
                reply.progress = Some(progress);
            }
            Event::Unread(_) => {}
            Event::Call(event) => self.call_event(&mut reply, event),
            Event::Token(token) => reply.record.tokens.push(token),
            Event::Reasoning(text) => self.append(&mut reply, &text, true),
            Event::Text(text) => self.append(&mut reply, &text, false),
            Event::Diagnostic(diagnostic) => self.reply_diagnostic(reply.id, diagnostic),
            Event::Finished(Outcome::Overflowed) => {
                return match self.plan_compaction(true) {
                    _ if self.is_stopping => self.finish(*reply, FinishReason::Cancelled),
                    Some(compaction) => self.start_compacting(compaction, Some(reply)),
                    None => self.send_request(reply, false),
                };
            }
            Event::Finished(Outcome::Replied { finish_reason, usage }) => {
                return self.request_ended(*reply, finish_reason, Some(usage));
            }
            Event::Finished(Outcome::Cancelled) => return self.request_ended(*reply, FinishReason::Cancelled, None),
            // What has been shown is never taken back.
            Event::Finished(_) if reply.pieces > 0 || reply.has_used_tools => {
                return self.request_ended(*reply, FinishReason::Error, None);
            }
            Event::Finished(_) => return self.undo(*reply),
        }
        self.job = Some(Job::Reply(reply));
    }

    pub(super) fn reply_diagnostic(&mut self, id: Id, mut diagnostic: Diagnostic) {
        let is_trim = |it: &Diagnostic| it.code == Code::ContextTrimmed;
        // After the first time, the rule in the transcript says that turns are dropped.
        let is_marked = is_trim(&diagnostic) && self.has_local_model() && self.transcript.last_dropping().is_some();
        if is_trim(&diagnostic) {
            self.diagnostics.retain(|earlier| !is_trim(earlier));
            if !self.auto_compact {
                diagnostic.hint.insert_str(0, "/compact summarizes them, and /pin keeps an exchange. ");
            }
        }
        if diagnostic.code == Code::ContextExceeded && self.newest_summary().is_some() {
            diagnostic.hint +=
                " The summary counts as pinned: /compact edit shortens it, and /compact undo removes it.";
        }
        // Each round of a reply may give the same diagnostic again.
        let earlier = self.transcript.conversation().get(id).and_then(|turn| turn.reply.as_ref());
        if !is_trim(&diagnostic) && earlier.is_some_and(|metadata| metadata.diagnostics.contains(&diagnostic)) {
            return;
        }
        self.diagnostics.push(diagnostic.clone());
        if !is_marked {
            self.change_metadata(id, |metadata| {
                metadata.diagnostics.retain(|earlier| !(is_trim(earlier) && is_trim(&diagnostic)));
                metadata.diagnostics.push(diagnostic);
            });
        }
    }

    fn append(&mut self, reply: &mut Reply, text: &str, is_reasoning: bool) {
        let thought_for = reply.first_piece.filter(|_| reply.is_reasoning).map(|first| self.now.saturating_sub(first));
        self.transcript.change_turn(reply.id, |turn| {
            let message = &mut turn.message;
            if is_reasoning { &mut message.reasoning_content } else { &mut message.content }.push_str(text);
            // This time stands in for the engine's own until the reply ends.
            if let (Some(time), Some(metadata)) = (thought_for, &mut turn.reply) {
                metadata.usage.reasoning_time = time;
            }
        });
        self.count_piece(reply, is_reasoning);
    }

    pub(super) fn count_piece(&mut self, reply: &mut Reply, is_reasoning: bool) {
        reply.first_piece.get_or_insert(self.now);
        reply.pieces += 1;
        (reply.is_reasoning, reply.is_calling) = (is_reasoning, false);
        self.save_if_due(reply);
    }

    /// Saves the reply so far if that is due, since its next piece may be long in coming.
    pub(super) fn save_stalled_reply(&mut self) {
        if let Some(Job::Reply(mut reply)) = self.job.take_if(|job| matches!(job, Job::Reply(_))) {
            self.save_if_due(&mut reply);
            self.job = Some(Job::Reply(reply));
        }
    }

    fn save_if_due(&mut self, reply: &mut Reply) {
        if reply.pieces > reply.saved_pieces && self.now.abs_diff(reply.saved_at) >= SAVE_EVERY {
            (reply.saved_at, reply.saved_pieces) = (self.now, reply.pieces);
            self.save(Some(reply.id));
        }
    }

    /// Records the end of a request. The reply goes on if the model now waits for the results of its calls.
    fn request_ended(&mut self, mut reply: Reply, reason: FinishReason, usage: Option<Usage>) {
        let mut made_round = false;
        self.transcript.change_turn(reply.id, |turn| {
            let metadata = turn.reply.get_or_insert_default();
            if let Some(usage) = &usage {
                metadata.usage = usage.clone();
                metadata.first_seen = first_turn_seen(&reply.turns, usage);
                if let (Origin::Continue(before), false) = (&reply.origin, reply.has_used_tools) {
                    metadata.usage.reasoning_tokens += before.usage.reasoning_tokens;
                    metadata.usage.reasoning_time += before.usage.reasoning_time;
                    metadata.usage.reasoning_cut_short |= before.usage.reasoning_cut_short;
                }
            }
            let of_request = metadata.usage.clone();
            made_round = turn.end_round(&of_request);
            // The round has taken the reasoning, and its figures with it.
            if let Some(ReplyMetadata { usage, .. }) = turn.reply.as_mut().filter(|_| made_round) {
                (usage.reasoning_tokens, usage.reasoning_time, usage.reasoning_cut_short) = Default::default();
            }
        });
        self.compacted_at.take_if(|_| usage.is_some());
        // Until the model has read some of this conversation, its cache holds another, which may have been deleted.
        let has_read = reply.tokens() > 0 || reply.has_read_prompt;
        self.cache_changed |= has_read && self.has_local_model();
        let (id, model, page_faults) = (reply.id, reply.record.model.clone(), reply.record.page_faults);
        // `/tokens` goes on from a token of the answer, and those of a round are in no answer.
        let tokens = if made_round { Vec::new() } else { std::mem::take(&mut reply.record.tokens) };
        self.last_reply = usage.map(|usage| LastReply { id, model, usage, tokens, page_faults });
        if made_round && reason == FinishReason::ToolCalls {
            self.save(Some(id));
            self.transcript.mark_view();
            self.advance(reply.after_round(self.now));
        } else {
            self.finish(reply, reason);
        }
    }

    pub(super) fn finish(&mut self, reply: Reply, reason: FinishReason) {
        self.transcript.set_live(None);
        self.change_metadata(reply.id, |metadata| metadata.finish_reason = Some(reason));
        self.save(Some(reply.id));
        self.transcript.mark_view();
        if matches!(reason, FinishReason::Cancelled | FinishReason::Error) {
            self.read_ahead.hold();
        }
        if reason == FinishReason::Error {
            self.return_to_composer(None);
        }
    }

    /// Leaves the conversation and the composer as they were before a reply that was refused.
    fn undo(&mut self, reply: Reply) {
        self.transcript.set_live(None);
        let mut diagnostics = Vec::new();
        self.change_metadata(reply.id, |metadata| diagnostics = std::mem::take(&mut metadata.diagnostics));
        match reply.origin {
            Origin::Message { question, head, editing } => {
                if let Some(turn) = self.transcript.conversation().get(question).cloned() {
                    self.return_to_composer(Some(&escape(&turn.message.content)));
                    self.attach_again(turn.attachments);
                }
                self.editing = editing;
                // The text is kept as a draft before it leaves the history.
                self.keep_unsent();
                self.remove_turns(&[reply.id, question], head);
            }
            Origin::Retry { head } => self.remove_turns(&[reply.id], head),
            Origin::Continue(before) => self.change_metadata(reply.id, |metadata| *metadata = *before),
        }
        self.return_to_composer(None);
        self.read_ahead.hold();
        self.transcript.push(Content::Diagnostics(diagnostics));
    }

    fn remove_turns(&mut self, turns: &[Id], head: Option<Id>) {
        self.transcript.remove_turns(turns, head);
        let conversation = self.transcript.header().id;
        self.effects.extend(turns.iter().map(|turn| Effect::RemoveTurn { conversation, turn: *turn }));
        if self.transcript.conversation().is_empty() {
            let header = self.transcript.header_mut();
            (header.title, header.model_system) = (String::new(), None);
        }
        self.save(None);
    }

    pub(super) fn change_metadata(&mut self, id: Id, change: impl FnOnce(&mut ReplyMetadata)) {
        self.transcript.change_turn(id, |turn| change(turn.reply.get_or_insert_default()));
    }
}
