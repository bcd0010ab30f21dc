//! The chat's end of the two threads that touch the disk, and the first of them, which writes the journal.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, mpsc};
use std::thread;

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{Attachment, HistoryEvent, Turn};
use tempfile::{NamedTempFile, TempPath};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::database_thread::DatabaseThread;
use super::journal::{Folder, Journal};
use super::{Change, HistoryAtStart, Job, Resume, rescue};
use crate::files;

/// A message to the journal's thread. Everything passes through that thread, so the database sees it in the order that
/// it was sent.
enum Message {
    Change(Change),
    Draft(String),
    Attachments(Vec<Attachment>),
    /// Messages that were sent to a deleted conversation, and that the chat can no longer take back.
    Refused(Vec<Turn>),
    Discard(TempPath),
    Job(Job),
    /// The database's thread is done with the changes up to `last`, except those in `unsaved`.
    Saved {
        last: u64,
        unsaved: BTreeSet<u64>,
    },
    /// Asks for an answer once all earlier messages are in the journal, or have failed to get there. It says
    /// whether all the turns are there.
    Sync(oneshot::Sender<bool>),
    /// Closes the journal. The answer tells the user where the text is, if it is not where it belongs.
    Finish {
        is_saved: bool,
        answer: oneshot::Sender<Option<String>>,
    },
}

/// Sends events to the chat, and messages to the journal's thread. They are dropped once the chat has closed.
#[derive(Clone)]
pub(super) struct Senders {
    events: UnboundedSender<HistoryEvent>,
    journal: mpsc::Sender<Message>,
}

impl Senders {
    pub fn event(&self, event: HistoryEvent) {
        let _ = self.events.send(event);
    }

    pub fn saved(&self, last: u64, unsaved: BTreeSet<u64>) {
        self.send(Message::Saved { last, unsaved });
    }

    fn send(&self, message: Message) {
        let _ = self.journal.send(message);
    }
}

/// What earlier chats left unsent.
pub struct Unsent {
    pub draft: String,
    pub attachments: Vec<Attachment>,
}

/// The chat's handle to the history. No method but `start` waits for the disk on the caller's thread.
pub struct Storage {
    senders: Senders,
    events: UnboundedReceiver<HistoryEvent>,
    folder: Arc<Folder>,
}

impl Storage {
    /// Recovers the journal and starts both threads. `resume` asks for a conversation too.
    pub fn start(resume: Option<Resume>, cache_limit_bytes: u64) -> io::Result<(Self, HistoryAtStart, Unsent)> {
        let (journal, problems) = Journal::recover();
        let unsent = Unsent { draft: journal.draft.clone(), attachments: journal.attachments.clone() };
        let (folder, recovered) = (journal.folder.clone(), journal.changes.clone().into_iter().collect());

        let (sender, events) = unbounded_channel();
        let (to_journal, messages) = mpsc::channel();
        let (to_database, jobs) = mpsc::channel();
        let (give_past, past) = mpsc::channel();
        let senders = Senders { events: sender, journal: to_journal };
        let (database_senders, journal_senders, database_folder) = (senders.clone(), senders.clone(), folder.clone());
        thread::Builder::new().name("history".into()).spawn(move || {
            let mut database_thread =
                DatabaseThread::new(recovered, database_folder, cache_limit_bytes, database_senders);
            let _ = give_past.send(database_thread.past(resume));
            database_thread.run(&jobs);
        })?;
        let write = move || write_journal(journal, &messages, &to_database, &journal_senders);
        thread::Builder::new().name("journal".into()).spawn(write)?;

        let mut past = past.recv().unwrap_or_default();
        past.diagnostics.extend(problems);
        Ok((Self { senders, events, folder }, past, unsent))
    }

    /// Waits for the next event. It is cancel-safe: nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> HistoryEvent {
        self.events.recv().await.expect("this end holds a sender too")
    }

    pub fn change(&self, change: Change) {
        self.senders.send(Message::Change(change));
    }

    pub fn keep_draft(&self, draft: String) {
        self.senders.send(Message::Draft(draft));
    }

    pub fn keep_attachments(&self, attachments: Vec<Attachment>) {
        self.senders.send(Message::Attachments(attachments));
    }

    pub fn run(&self, job: Job) {
        self.senders.send(Message::Job(job));
    }

    /// Returns a function to call whenever a KV cache has been written.
    pub fn cache_trimmer(&self) -> impl Fn() + 'static {
        let senders = self.senders.clone();
        move || senders.send(Message::Job(Job::TrimCaches))
    }

    /// Returns a future that resolves once all that was sent so far would outlast a kill, to false if a turn would not.
    pub fn sync(&self) -> oneshot::Receiver<bool> {
        let (answer, synced) = oneshot::channel();
        self.senders.send(Message::Sync(answer));
        synced
    }

    pub fn file_to_edit(&self) -> io::Result<NamedTempFile> {
        self.folder.file_to_edit()
    }

    /// Removes the editor's file once the draft that came of it is in the journal.
    pub fn discard(&self, edited: TempPath) {
        self.senders.send(Message::Discard(edited));
    }

    /// Saves for the last time, and returns what went wrong, in words for the user.
    pub async fn finish(&mut self) -> Vec<String> {
        let (answer, failure) = oneshot::channel();
        self.run(Job::Finish(answer));
        let failure = failure.await.unwrap_or_else(|_| Some(thread_lost()));
        let mut problems = Vec::new();
        // The chat no longer listens, so a job that has failed since is told here.
        while let Ok(event) = self.events.try_recv() {
            match event {
                HistoryEvent::JobFailed(problem) | HistoryEvent::Deleted { traces: Some(problem) } => {
                    problems.push(problem)
                }
                HistoryEvent::FileExists(path) => {
                    problems.push(files::write_failed(path.as_ref(), "it exists already"))
                }
                HistoryEvent::DeletedElsewhere { unsaved, .. } if !unsaved.is_empty() => {
                    self.senders.send(Message::Refused(unsaved))
                }
                _ => {}
            }
        }
        let (answer, whereabouts) = oneshot::channel();
        self.senders.send(Message::Finish { is_saved: failure.is_none(), answer });
        let problems = problems.into_iter().chain(failure).map(|it| format!("{}: {}", it.subject, it.message));
        problems.chain(whereabouts.await.unwrap_or_else(|_| Some(thread_lost().message))).collect()
    }

    /// Waits for the jobs that are left, and closes the database.
    pub async fn close(self) {
        let (sender, closed) = oneshot::channel();
        self.run(Job::Close(sender));
        let _ = closed.await;
    }
}

fn thread_lost() -> Diagnostic {
    let (message, hint) = ("Saving ended in a panic.", "This is a bug in sconce; please report it.");
    Diagnostic::new(Code::InternalError, "history", message, hint)
}

/// Runs the journal's thread. The database's thread sends a message every round, so a failed write is tried again that
/// often.
fn write_journal(
    mut journal: Journal,
    messages: &mpsc::Receiver<Message>,
    database_thread: &mpsc::Sender<Job>,
    senders: &Senders,
) {
    let (mut is_failing, mut database_thread_is_lost) = (false, false);
    while let Ok(first) = messages.recv() {
        let (mut jobs, mut waiting, mut discarded) = (Vec::new(), Vec::new(), Vec::new());
        for message in std::iter::once(first).chain(messages.try_iter()) {
            match message {
                Message::Change(change) => {
                    let (number, change) = journal.add(change);
                    jobs.push(Job::Save(number, change));
                }
                Message::Draft(draft) => journal.set_draft(draft),
                Message::Attachments(attachments) => journal.set_attachments(attachments),
                Message::Refused(turns) => journal.add_to_draft(turns),
                Message::Discard(file) => discarded.push(file),
                Message::Job(job) => jobs.push(job),
                Message::Saved { last, unsaved } => journal.release(last, &unsaved),
                Message::Sync(answer) => waiting.push(answer),
                Message::Finish { is_saved, answer } => drop(answer.send(finish(&mut journal, is_saved))),
            }
        }
        let flushed = journal.flush();
        drop(discarded);
        for answer in waiting {
            let _ = answer.send(journal.has_written_all_turns());
        }
        for job in jobs {
            if database_thread.send(job).is_err() && !std::mem::replace(&mut database_thread_is_lost, true) {
                senders.event(HistoryEvent::JobFailed(thread_lost()));
            }
        }
        // Only a lost draft is reported here, since the database's thread reports on the changes.
        let has_draft = !journal.draft.is_empty() || !journal.attachments.is_empty();
        match flushed {
            Err(error) if has_draft && !std::mem::replace(&mut is_failing, true) => {
                let message = format!("The draft could not be saved: {error}.");
                let hint = "Check the free space on its disk, and its permissions. sconce keeps trying.";
                let subject = journal.folder.path.display().to_string();
                senders.event(HistoryEvent::Problem(Diagnostic::new(Code::WriteFailed, subject, message, hint)));
            }
            Err(_) => {}
            Ok(()) => is_failing = false,
        }
    }
}

fn finish(journal: &mut Journal, is_saved: bool) -> Option<String> {
    let flushed = journal.flush();
    journal.close();
    let folder = journal.folder.path.display();
    match flushed {
        Err(error) if !journal.is_empty() => {
            Some(format!("{folder} could not be written: {error}. {}", rescue::rescue(journal)))
        }
        _ if is_saved => None,
        _ => Some(format!("It waits in {folder}, and a later start adds it to the history.")),
    }
}
