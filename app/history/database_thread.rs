//! The thread that owns the database: it runs the chat's jobs in order, and tries again what has failed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{Export, HistoryEvent, Id, SavedConversation};
use tokio::sync::oneshot;

use super::database::{hint_for, is_locked};
use super::erase::Traces;
use super::journal::Folder;
use super::storage::Senders;
use super::{Change, DatabaseError, History, caches, export, journal};
use crate::paths;

const PROMPTS_RECALLED: u32 = 1000;
/// How often a failed save is tried again, and a moved file or another chat's deletion is looked for.
const ROUND: Duration = Duration::from_secs(1);
/// How long a save waits for a lock. It is short since searches wait behind it, and the journal has the text.
const SAVE_TIMEOUT: Duration = Duration::from_millis(200);
/// How long a deletion and the last save wait for a lock, and how long a lock lasts before it is reported.
const TIMEOUT: Duration = Duration::from_secs(5);

pub enum Job {
    /// Saves a change, which comes with its number in the journal.
    Save(u64, Arc<Change>),
    RememberModel(String),
    Search(String),
    Open {
        id: Id,
        words: String,
    },
    Delete(Id),
    Export(Box<Export>),
    TrimCaches,
    /// Saves for the last time. The answer is the reason if that failed.
    Finish(oneshot::Sender<Option<Diagnostic>>),
    /// Closes the database, and then drops the sender.
    Close(oneshot::Sender<()>),
}

/// The conversation that a chat opens with.
#[derive(Clone, Copy)]
pub enum Resume {
    LastChat,
    Id(Id),
}

/// What the chat needs of the history before its first frame.
#[derive(Default)]
pub struct HistoryAtStart {
    pub prompts: Vec<(Id, String)>,
    pub last_model: Option<String>,
    /// The conversation that was asked for.
    pub conversation: Option<SavedConversation>,
    pub diagnostics: Vec<Diagnostic>,
}

pub(super) struct DatabaseThread {
    history: History,
    senders: Senders,
    /// The journal's folder. It is synced on this thread, where no frame waits.
    folder: Arc<Folder>,
    cache_limit_bytes: u64,
    /// The number of the last change that has arrived.
    last_change: u64,
    /// Since when saving has failed, and what was reported.
    failing: Option<(Instant, Option<Diagnostic>)>,
    /// Whether a deleted conversation is known to have left traces.
    owes_erasure: bool,
}

impl DatabaseThread {
    pub fn new(
        recovered: Vec<(u64, Arc<Change>)>,
        folder: Arc<Folder>,
        cache_limit_bytes: u64,
        senders: Senders,
    ) -> Self {
        let mut history = History::at(paths::history_file());
        let last_change = recovered.last().map_or(0, |(number, _)| *number);
        recovered.into_iter().for_each(|(number, change)| history.add(number, change));
        // Earlier deletions are no news to this chat, which has shown none of those conversations.
        history.deletions();
        Self { history, senders, folder, cache_limit_bytes, last_change, failing: None, owes_erasure: false }
    }

    pub fn past(&mut self, resume: Option<Resume>) -> HistoryAtStart {
        let history = &mut self.history;
        let mut past = HistoryAtStart { last_model: history.last_model(), ..HistoryAtStart::default() };
        match history.prompts(PROMPTS_RECALLED) {
            Ok(prompts) => past.prompts = prompts,
            Err(problem) => past.diagnostics.push(problem),
        }
        if let Some(resume) = resume {
            let wanted = if let Resume::Id(id) = resume { Ok(Some(id)) } else { history.latest_chat() };
            match wanted.and_then(|wanted| wanted.map(|id| history.open(id)).transpose()) {
                Ok(conversation) => past.conversation = conversation,
                Err(problem) => past.diagnostics.push(problem),
            }
        }
        past.diagnostics.dedup();
        past
    }

    pub fn run(mut self, jobs: &Receiver<Job>) {
        self.catch_up(SAVE_TIMEOUT);
        self.trim_caches();
        if let Err(problem) = self.finish_erasing() {
            self.senders.event(HistoryEvent::Problem(problem));
        }
        loop {
            let mut batch: VecDeque<Job> = match jobs.recv_timeout(ROUND) {
                Ok(job) => std::iter::once(job).chain(jobs.try_iter()).collect(),
                Err(RecvTimeoutError::Timeout) => VecDeque::new(),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            if batch.is_empty() && self.owes_erasure {
                self.retry_emptying_log();
            }
            self.notice_move();
            while let Some(job) = batch.pop_front() {
                match job {
                    Job::Save(number, change) => {
                        self.last_change = number;
                        self.history.add(number, change);
                    }
                    Job::RememberModel(name) => self.history.unsaved_model = Some(name),
                    // A later search has replaced this one.
                    Job::Search(_) if batch.iter().any(|job| matches!(job, Job::Search(_))) => {}
                    Job::Search(words) => {
                        let (found, problem) = self.history.search(&words);
                        self.senders.event(HistoryEvent::Found { words, found, problem });
                    }
                    Job::Open { id, words } => {
                        let opened =
                            self.history.open(id).map(|saved| HistoryEvent::Opened { saved: Box::new(saved), words });
                        self.senders.event(opened.unwrap_or_else(HistoryEvent::JobFailed));
                    }
                    Job::Delete(id) => {
                        let outcome = self.delete(id);
                        self.senders.event(outcome.unwrap_or_else(HistoryEvent::JobFailed));
                    }
                    Job::Export(it) => self.senders.event(export::export(*it).unwrap_or_else(HistoryEvent::JobFailed)),
                    Job::TrimCaches => self.trim_caches(),
                    Job::Finish(answer) => drop(answer.send(self.finish())),
                    Job::Close(_closed) => {
                        self.folder.sync();
                        return drop(self);
                    }
                }
            }
            self.catch_up(SAVE_TIMEOUT);
            self.folder.sync();
        }
    }

    fn notice_move(&mut self) {
        // After a failure the old file stays open, and the next round tries again.
        if self.history.follow_move().unwrap_or(false) {
            let message = "The file was moved or removed while this chat had it open.";
            let hint = "The open conversation is saved whole in the file at this path, with its next change.";
            self.senders.event(HistoryEvent::Problem(Diagnostic::new(
                Code::HistoryMoved,
                self.history.subject(),
                message,
                hint,
            )));
        }
    }

    /// Saves, and tells the chat when that starts or stops failing.
    fn catch_up(&mut self, timeout: Duration) {
        match self.save(timeout) {
            // The name of the last model is not worth an error.
            Err(error) if !self.history.unsaved.is_empty() => {
                let problem = self.save_failed(&error);
                let (since, reported) = self.failing.get_or_insert((Instant::now(), None));
                if reported.is_none() && (!is_locked(&error) || since.elapsed() >= TIMEOUT) {
                    self.senders.event(HistoryEvent::Problem(reported.insert(problem).clone()));
                }
            }
            saved => {
                if let (Some((_, Some(_))), Ok(())) = (self.failing.take(), saved) {
                    self.senders.event(HistoryEvent::Note("The conversation is saved again.".to_owned()));
                }
            }
        }
    }

    fn save(&mut self, timeout: Duration) -> Result<(), DatabaseError> {
        let saved = self.history.save(timeout);
        self.notice_deletions();
        self.report_progress();
        saved
    }

    fn notice_deletions(&mut self) {
        for (id, unsaved) in self.history.deletions() {
            self.senders.event(HistoryEvent::DeletedElsewhere { id, unsaved });
        }
    }

    fn report_progress(&self) {
        self.senders.saved(self.last_change, self.history.unsaved.keys().copied().collect());
    }

    fn save_failed(&self, error: &DatabaseError) -> Diagnostic {
        let message = format!("The conversation could not be saved: {error}.");
        let hint = format!("{} sconce keeps trying, and /export writes elsewhere.", hint_for(error));
        Diagnostic::new(Code::WriteFailed, self.history.subject(), message, hint)
    }

    fn delete(&mut self, id: Id) -> Result<HistoryEvent, Diagnostic> {
        self.owes_erasure |= self.history.delete(id, TIMEOUT).map_err(|error| {
            let message = format!("The conversation was not deleted: {error}.");
            Diagnostic::new(Code::WriteFailed, self.history.subject(), message, hint_for(&error))
        })?;
        self.report_progress();
        let files = caches::remove(id).and(journal::remove_changes(id));
        let erased = self.finish_erasing();
        Ok(HistoryEvent::Deleted { traces: erased.and(files).err() })
    }

    fn erase(&mut self, places: &[Traces], timeout: Duration) -> Result<(), Diagnostic> {
        let erased = self.history.erase(places, timeout, self.owes_erasure);
        self.owes_erasure = erased.is_err();
        erased
    }

    /// Erases all traces, including those of deletions that a kill, a lock or a full disk has interrupted.
    fn finish_erasing(&mut self) -> Result<(), Diagnostic> {
        self.erase(&[Traces::Pages, Traces::Log], TIMEOUT)
    }

    /// Tries again to empty the log. Rebuilding the file would be too much work to try every round.
    fn retry_emptying_log(&mut self) {
        let needs_rebuild = self.history.database.read(|database| Traces::Pages.remain(database)).unwrap_or(true);
        if !needs_rebuild && self.erase(&[Traces::Log], SAVE_TIMEOUT).is_ok() {
            self.senders.event(HistoryEvent::Note("The deleted text is now gone from the disk.".to_owned()));
        }
    }

    /// Trims the saved KV caches. This chat may have written one after another chat deleted its conversation.
    fn trim_caches(&mut self) {
        self.notice_deletions();
        caches::trim(&paths::caches_dir(), self.cache_limit_bytes, &self.history.deleted);
    }

    fn finish(&mut self) -> Option<Diagnostic> {
        if self.owes_erasure
            && let Err(problem) = self.finish_erasing()
        {
            self.senders.event(HistoryEvent::JobFailed(problem));
        }
        let saved = self.save(if self.history.unsaved.is_empty() { SAVE_TIMEOUT } else { TIMEOUT });
        saved.err().filter(|_| !self.history.unsaved.is_empty()).map(|error| self.save_failed(&error))
    }
}
