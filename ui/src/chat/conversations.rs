//! Beginning, reopening and saving conversations.

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{Conversation, Header, HistoryEvent, Id, SavedConversation, Settings, Summary};

use super::focus::{Focus, Question};
use super::loading::Load;
use super::{Chat, Job};
use crate::Effect;
use crate::pages::Resume;

impl Chat {
    pub(super) fn history_event(&mut self, event: HistoryEvent) {
        match event {
            HistoryEvent::Found { words, found, problem } => self.conversations_found(words, found, problem),
            HistoryEvent::Opened { saved, words } => {
                self.end_storage_job();
                self.reopen(*saved, &words, None);
            }
            HistoryEvent::Deleted { traces } => self.deleted(traces),
            HistoryEvent::DeletedElsewhere { id, unsaved } => self.deleted_elsewhere(id, unsaved),
            HistoryEvent::Exported(path) => {
                self.end_storage_job();
                self.note(format!("Exported to {path}."));
            }
            HistoryEvent::FileExists(path) => {
                self.end_storage_job();
                self.focus = Focus::Ask(Question::Overwrite(path));
            }
            HistoryEvent::JobFailed(problem) => {
                self.end_storage_job();
                self.report(vec![problem]);
                self.return_to_composer(None);
            }
            HistoryEvent::Problem(problem) => self.report(vec![problem]),
            HistoryEvent::Note(text) => self.note(text),
        }
    }

    fn end_storage_job(&mut self) {
        self.job.take_if(|job| matches!(job, Job::Open | Job::Export | Job::Delete(_)));
    }

    pub(super) fn begin_conversation(&mut self, settings: Settings) {
        let (id, started_at) = (self.new_id(), self.now.as_secs() as i64);
        let model = self.model.as_ref().map(|model| model.info.name.clone());
        let header = Header { id, started_at, model, settings, persona: self.persona.clone(), ..Header::default() };
        self.show_conversation(Conversation::new(header));
        self.saved_header = Header::default();
    }

    fn conversations_found(&mut self, words: String, found: Vec<Summary>, problem: Option<Diagnostic>) {
        match std::mem::take(&mut self.focus) {
            Focus::Resume(mut resume) => {
                resume.found(words, found, problem);
                if resume.opens_when_found { self.open_chosen(resume) } else { self.focus = Focus::Resume(resume) }
            }
            other => self.focus = other,
        }
    }

    /// Handles Enter in `/resume`. It waits for a search that is still running, so that it never opens an older
    /// search's result.
    pub(super) fn open_chosen(&mut self, mut resume: Box<Resume>) {
        resume.opens_when_found = !resume.is_current();
        match resume.chosen().filter(|_| resume.is_current()) {
            Some(summary) => {
                self.effects.push(Effect::Open { id: summary.id, words: resume.query.text().to_owned() });
                self.job = Some(Job::Open);
            }
            None => self.focus = Focus::Resume(resume),
        }
    }

    /// Reopens a saved conversation. `words` are the search that found it, and `model` takes the place of its own.
    pub(super) fn reopen(&mut self, mut saved: SavedConversation, words: &str, model: Option<String>) {
        let stored = saved.header.clone();
        let (id, wanted) = (saved.header.id, model.or(saved.header.model.clone()));
        let mut flags = self.flags.clone();
        if self.flags_model.is_some() && self.flags_model != wanted {
            flags.draft = None;
        }
        let settings = flags.or(&saved.header.settings);
        saved.header.settings = settings.clone();
        let is_loaded = self.model.as_ref().is_some_and(|model| {
            Some(&model.info.name) == wanted.as_ref()
                && model.info.lora == settings.lora
                && self.transcript.header().settings.loads_like(&settings)
        });
        let mut conversation = Conversation::from(saved);
        let is_other_version = !words.trim().is_empty() && conversation.show_words(words);
        self.show_conversation(conversation);
        self.saved_header = stored;
        if is_other_version {
            self.note(format!("This is the version that holds “{}”. Its marker leads to the others.", words.trim()));
        }
        match wanted {
            Some(_) if is_loaded => {
                self.effects.push(Effect::RestoreCache(id));
                self.adopt_system_prompt(false);
                self.note_unseen_pictures();
            }
            Some(name) => {
                let load = Load::new(name, settings).restoring_cache();
                self.load(load.with_own_draft(flags.draft.is_some()).with_own_adapter(flags.lora.is_some()));
            }
            None => {}
        }
    }

    pub(super) fn show_conversation(&mut self, conversation: Conversation) {
        self.save_cache();
        self.transcript.open(conversation);
        self.editing = None;
        self.last_reply = None;
        self.tools.allowed.clear();
        let later = self.diagnostics.split_off(self.load_diagnostics.min(self.diagnostics.len()));
        let is_about_files =
            |it: &Diagnostic| matches!(it.code, Code::SettingsInvalid | Code::HistoryUnreadable | Code::WriteFailed);
        self.diagnostics.extend(later.into_iter().filter(is_about_files));
    }

    /// Fixes the model's system prompt in a conversation that has begun, unless it has one from this model already.
    /// If that changes what the model is told, a note says so.
    pub(super) fn adopt_system_prompt(&mut self, is_other_model: bool) {
        let Some(model) = self.model.as_ref().filter(|_| !self.transcript.conversation().is_empty()) else { return };
        let (new, label) = (model.info.defaults.system.clone().unwrap_or_default(), model.info.label.clone());
        let header = self.transcript.header_mut();
        if is_other_model || header.model_system.is_none() {
            let old = header.model_system.replace(new.clone()).unwrap_or_default();
            let has_own =
                header.persona.iter().map(|it| &it.settings).chain([&header.settings]).any(|it| it.system.is_some());
            if old != new && !has_own {
                self.note(format!("This conversation now follows the entry of {label}. {}", self.describe_system()));
            }
        }
    }

    /// Saves the header, and a turn with it. A conversation that is only read writes nothing.
    pub(super) fn save(&mut self, turn: Option<Id>) {
        let conversation = self.transcript.conversation();
        if !conversation.is_empty() && (turn.is_some() || conversation.header != self.saved_header) {
            let turn = turn.and_then(|id| conversation.get(id)).cloned().map(Box::new);
            let header = Box::new(conversation.header.clone());
            let before = Box::new(std::mem::replace(&mut self.saved_header, conversation.header.clone()));
            self.effects.push(Effect::Save { before, header, turn });
        }
    }

    pub(super) fn save_cache(&mut self) {
        if std::mem::take(&mut self.cache_changed) {
            self.effects.push(Effect::SaveCache(self.transcript.header().id));
        }
    }
}
