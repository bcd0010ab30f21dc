//! The chat's state, and how each input changes it.

mod approval;
mod attaching;
mod calling;
mod commands;
mod compacting;
mod compiler;
mod completion;
mod conversations;
mod copying;
mod deleting;
mod draw;
mod focus;
mod keys;
mod loading;
mod mentions;
mod page_keys;
mod pasting;
mod personas;
mod read_ahead;
mod readiness;
mod replying;
mod schema;
mod seeing;
mod serving;
mod status;
#[cfg(test)]
mod tests;
mod tools;
mod unsent;
mod versions;

use std::collections::VecDeque;
use std::time::Duration;

use crossterm::event::{Event as TerminalEvent, KeyEventKind};
use sconce_protocol::{Code, Diagnostic, Event, FinishReason, Outcome};
use sconce_session::{Attachment, Header, Id, Persona, Settings};

use self::approval::approval_of;
use self::attaching::{Attaching, Counting};
use self::compacting::{Compacting, SummarySeen};
use self::completion::Completion;
use self::deleting::Deletion;
use self::focus::Focus;
use self::loading::Load;
use self::mentions::Mentions;
use self::read_ahead::ReadAhead;
use self::replying::Reply;
use self::seeing::Measures;
use self::tools::Tools;
use self::unsent::SavedDraft;
use crate::cards::LoadedModel;
use crate::editor::Editor;
use crate::pages::{LastReply, Picker};
use crate::prompt_history::{PromptHistory, State};
use crate::theme::AUTO;
use crate::transcript::{Content, Transcript};
use crate::{ColorDepth, Effect, HighlightJob, Input, Keymap, Opening, PictureSource, Startup, Themes, Time};

/// How long the spinner shows each of its frames.
const SPINNER_STEP: Duration = Duration::from_millis(120);

#[derive(Default)]
pub struct Chat {
    now: Time,
    next_id: Id,
    effects: Vec<Effect>,

    transcript: Transcript,
    /// The conversation's header as it was last saved or read.
    saved_header: Header,
    focus: Focus,
    flash: Option<Flash>,
    /// A key that acts when it is pressed again, and until when it does.
    armed: Option<(DoublePress, Time)>,

    composer: Editor,
    composer_width: usize,
    completion: Completion,
    prompts: PromptHistory,
    attachments: Vec<Attachment>,
    mentions: Mentions,
    /// The sources of pictures that are yet to be attached. The first is being read.
    incoming: VecDeque<PictureSource>,
    /// The message that the draft will be a new version of.
    editing: Option<Id>,
    /// The lines that were entered while the model was busy, as they were typed.
    queue: VecDeque<String>,
    kept: SavedDraft,
    /// A path that the user has chosen to send as text.
    declined_path: Option<String>,

    job: Option<Job>,
    /// Whether the user has asked the job to stop. Its result may already be on its way.
    is_stopping: bool,
    model: Option<LoadedModel>,
    /// The settings from the command line. They also hold for a conversation that is reopened.
    flags: Settings,
    /// The model that was first loaded with the draft model of `flags`, which holds for no other.
    flags_model: Option<String>,
    /// The diagnostics since the last load. Those of replies are dropped when their conversation is closed.
    diagnostics: Vec<Diagnostic>,
    /// How many of `diagnostics` came with the load, or before it.
    load_diagnostics: usize,
    /// Whether the user has been asked about NVIDIA's compiler, which happens once.
    has_offered_compiler: bool,
    measures: Measures,
    last_reply: Option<LastReply>,
    /// Whether the KV cache holds more of this conversation than is saved.
    cache_changed: bool,
    read_ahead: ReadAhead,
    /// The persona of new conversations.
    persona: Option<Persona>,
    auto_compact: bool,
    /// The last turn when the summary last changed. Until another follows, the size of the context is unknown.
    compacted_at: Option<Id>,
    summary_seen: SummarySeen,
    tools: Tools,
    serving: Option<serving::Serving>,

    themes: Themes,
    theme: String,
    color_depth: ColorDepth,
    light_terminal: bool,
    shift_enter: bool,
    mouse: bool,
}

/// The one piece of background work that the chat is waiting for.
enum Job {
    Load(Box<Load>),
    Reply(Box<Reply>),
    Compact(Box<Compacting>),
    Attach(Attaching),
    Count(Box<Counting>),
    FindSeeingModel,
    Persona,
    /// Reading the file of a `/schema`.
    Schema {
        path: String,
        typed: String,
    },
    Reread,
    Open,
    Export,
    Delete(Deletion),
    /// Waiting for the end of a reply or a call that is no longer wanted.
    Stop,
}

/// A message under the composer, which is shown until the next key.
enum Flash {
    Info(String),
    Error(String),
}

/// A key that acts when it is pressed twice.
#[derive(Clone, Copy, PartialEq)]
enum DoublePress {
    Escape,
    Interrupt,
}

impl Chat {
    pub fn start(startup: Startup, now: Time) -> (Self, Vec<Effect>) {
        let Startup { themes, color_depth, light_terminal, mouse, mut diagnostics, .. } = startup;
        let mut theme = startup.theme.unwrap_or_else(|| AUTO.to_owned());
        if !themes.has(&theme) {
            let (message, hint) = (themes.unknown(&theme), "Choose one with /theme.");
            diagnostics.push(Diagnostic::new(Code::SettingsInvalid, "theme in config.toml", message, hint));
            theme = AUTO.to_owned();
        }
        let (next_id, flags) = (startup.first_id, startup.settings);
        let mut chat =
            Self { now, next_id, flags, themes, theme, color_depth, light_terminal, mouse, ..Self::default() };
        chat.transcript.keymap = startup.keymap;
        chat.transcript.shows_thumbnails = startup.thumbnails;
        (chat.persona, chat.auto_compact) = (startup.persona, startup.auto_compact);
        for (conversation, prompt) in &startup.prompts {
            chat.prompts.add(&crate::command::escape(prompt), *conversation, State::Sent);
        }
        chat.set_draft(&startup.draft);
        chat.composer.disarm();
        chat.kept = SavedDraft::new(startup.draft, &startup.attachments);
        chat.attachments = startup.attachments;
        chat.read_ahead = ReadAhead::new(startup.read_ahead);
        chat.tools = Tools::new(startup.tools_file);
        chat.begin_conversation(chat.flags.clone());
        match startup.opening {
            Opening::Picker => chat.open_picker(Picker::first_screen()),
            Opening::Model(name) => chat.load(Load::new(name, chat.flags.clone())),
            Opening::Conversation { saved, model } => chat.reopen(*saved, "", model),
        }
        if startup.replaces_persona && chat.transcript.header().persona != chat.persona {
            chat.take_persona(chat.persona.clone());
        }
        chat.report(diagnostics);
        let effects = chat.finish_update();
        (chat, effects)
    }

    pub fn update(&mut self, input: Input, now: Time) -> Vec<Effect> {
        self.now = now;
        self.armed.take_if(|(_, until)| *until <= now);
        if matches!(input, Input::Terminal(TerminalEvent::Key(_) | TerminalEvent::Paste(_))) {
            self.kept.touch(now);
        }
        match input {
            Input::Terminal(TerminalEvent::Key(key)) if key.kind != KeyEventKind::Release => self.key(key),
            Input::Terminal(TerminalEvent::Paste(text)) => self.paste(&text),
            Input::Terminal(TerminalEvent::Mouse(mouse)) => self.mouse(mouse),
            // Even if the size is back to what it was, the terminal has moved things.
            Input::Terminal(TerminalEvent::Resize(..)) => self.effects.push(Effect::Redraw),
            Input::Terminal(_) => {}
            Input::Tick => {
                self.save_stalled_reply();
                if let Some(approval) = approval_of(&mut self.job) {
                    approval.tick(now);
                }
                if let Some(question) = self.open_compiler_question() {
                    question.tick(now);
                }
            }
            Input::Background { light } => self.light_terminal = light,
            Input::ShiftEnterWorks => self.shift_enter = true,
            Input::Work(event) => self.work(event),
            Input::ReadAhead(event) => self.read_ahead_event(event),
            Input::Resolved(info) => self.resolved(*info),
            Input::SettingsSaved { model, settings, file } => self.settings_saved(&model, &settings, &file),
            Input::Offer(entry) => self.offer(*entry),
            Input::CompilerOffer(offer) => self.compiler_offered(offer),
            Input::PageFaults(faults) => self.page_faults(faults),
            Input::Models { entries, free_bytes } => {
                self.completion.models = Some(entries.iter().map(|entry| entry.name.clone()).collect());
                self.with_picker(|picker| picker.listed(entries, free_bytes));
            }
            Input::Examined(entry) => self.with_picker(|picker| picker.examined(*entry)),
            Input::Quantizations { of, found } => self.with_picker(|picker| picker.quantizations(&of, found)),
            Input::Highlighted(done) => self.transcript.highlighted(done),
            Input::Paths(paths) => self.paths_listed(paths),
            Input::History(event) => self.history_event(event),
            Input::Attached(file) => self.attached(file),
            Input::Mentioned(found) => self.mentioned(found),
            Input::FilesFound { typed, paths } => self.files_found(typed, paths),
            Input::Reread(files) => self.reread(files),
            Input::Personas { personas, folder } => self.personas_listed(personas, &folder),
            Input::Persona(loaded) => self.persona_loaded(loaded),
            Input::CodeSaved(file, written) => self.code_saved(file, written),
            Input::PathChecked { typed, is_file } => self.path_checked(typed, is_file),
            Input::PicturesDropped(paths) => self.pictures_dropped(paths),
            Input::PicturesRead(source, gathered) => self.pictures_read(&source, gathered),
            Input::PictureMeasured(digest, size) => self.picture_measured(digest, size),
            Input::SeeingModel(name) => self.seeing_model_found(name),
            Input::ToolServers(servers) => self.servers_changed(servers),
            Input::ToolsMeasured { tokens, overhead } => self.tools_measured(tokens, overhead),
            Input::CallPreviewed(call, preview) => self.call_previewed(call, preview),
            Input::CallEnded(result, diagnostics) => self.call_ended(result, diagnostics),
            Input::Schema(path, read) => self.schema_read(&path, read),
            Input::Edited(text) => {
                self.composer.revise(&text);
                self.keep_unsent();
            }
            Input::Note(text) => self.note(text),
            Input::Server(news) => self.server_news(news),
            Input::Problem(diagnostic) => self.report(vec![diagnostic]),
            Input::Flash(text) => self.flash = Some(Flash::Info(text)),
            Input::FlashError(text) => self.flash = Some(Flash::Error(text)),
        }
        self.finish_update()
    }

    /// Stops the work and saves what there is. The last effect is `Exit`.
    pub fn quit(&mut self, status: u8) -> Vec<Effect> {
        self.exit(status);
        std::mem::take(&mut self.effects)
    }

    /// The open conversation, if the history holds it.
    pub fn saved_conversation(&self) -> Option<Id> {
        let id = self.transcript.header().id;
        let is_being_deleted = matches!(&self.job, Some(Job::Delete(deletion)) if deletion.id == id);
        (!self.transcript.conversation().is_empty() && !is_being_deleted).then_some(id)
    }

    /// Takes the highlighting that the last frame had no time for. Run it on another thread, and send `Highlighted`.
    pub fn take_highlighting(&mut self) -> Option<HighlightJob> {
        self.transcript.highlighter.take_job()
    }

    /// How long to wait before sending a `Tick`. An idle chat needs none.
    pub fn wake_after(&self) -> Option<Duration> {
        let for_screen = match self.armed {
            // A question may wait for hours, and has no spinner.
            _ if self.approval().is_some() => self.shown_approval().filter(|it| !it.is_ready()).map(|_| SPINNER_STEP),
            _ if self.is_working() => Some(SPINNER_STEP),
            _ if matches!(&self.focus, Focus::Ask(focus::Question::Compiler(it)) if !it.is_ready()) => {
                Some(SPINNER_STEP)
            }
            Some((DoublePress::Interrupt, until)) => Some(until.saturating_sub(self.now)),
            _ => None,
        };
        for_screen.into_iter().chain(self.kept.due_in(self.now)).chain(self.read_ahead.due_in(self.now)).min()
    }

    /// Does what follows from any change, such as running the queue, and returns the effects.
    fn finish_update(&mut self) -> Vec<Effect> {
        self.is_stopping &= self.job.is_some();
        while !self.is_busy()
            && let Some(typed) = self.queue.pop_front()
        {
            self.prompts.reassign(&typed, self.transcript.header().id);
            self.run(&typed);
        }
        self.drop_unmentioned(None);
        self.watch_summary();
        self.measure_pictures();
        self.keep_unsent_if_due();
        self.read_ahead_if_due();
        self.watch_tools();
        if let Some(model) = &self.model {
            self.transcript.add_model(&model.info.name);
        }
        let shown = if let Focus::Themes(index) = self.focus { self.themes.names().nth(index) } else { None };
        let name = self.themes.resolve(shown.unwrap_or(&self.theme), self.light_terminal);
        if name != self.transcript.theme().name {
            self.transcript.set_theme(self.themes.at_depth(name, self.color_depth));
        }
        std::mem::take(&mut self.effects)
    }

    /// Whether there is work that Esc would stop.
    fn is_working(&self) -> bool {
        self.job.is_some() || !self.incoming.is_empty()
    }

    fn is_busy(&self) -> bool {
        self.is_working() || matches!(self.focus, Focus::Ask(_) | Focus::Resume(_) | Focus::Compare(_))
    }

    fn work(&mut self, event: Event) {
        match (self.job.take(), event) {
            (Some(Job::Load(load)), event) => self.load_event(load, event),
            (Some(Job::Reply(reply)), event) => self.reply_event(reply, event),
            (Some(Job::Compact(job)), event) => self.compaction_event(job, event),
            (Some(Job::Count(counting)), Event::Finished(outcome)) => self.counted(*counting, outcome),
            (Some(Job::Stop), Event::Finished(_)) => {}
            (job, _) => self.job = job,
        }
    }

    fn stop(&mut self) {
        if self.job.is_none() {
            self.incoming.clear();
        }
        self.effects.push(Effect::Cancel);
        self.is_stopping = true;
        self.return_to_composer(None);
        if let Some(reply) = self.take_reply(|phase| !phase.is_under_way()) {
            self.finish(*reply, FinishReason::Cancelled);
        }
        // The file may be a pipe that never ends, so its answer is not waited for.
        if let Some(Job::Schema { typed, .. }) = self.job.take_if(|job| matches!(job, Job::Schema { .. })) {
            self.return_to_composer(Some(&typed));
        }
    }

    fn exit(&mut self, status: u8) {
        if let Some(job) = self.job.take() {
            self.stop();
            match job {
                Job::Reply(reply) => self.reply_event(reply, Event::Finished(Outcome::Cancelled)),
                Job::Compact(job) => self.stop_compacting(*job),
                Job::Attach(Attaching::Typed(typed)) | Job::Schema { typed, .. } => {
                    self.return_to_composer(Some(&typed))
                }
                // Saving the KV cache must not bring the deleted conversation back.
                Job::Delete(deletion) if deletion.id == self.transcript.header().id => {
                    self.cache_changed = false;
                    self.job = Some(Job::Delete(deletion));
                }
                _ => {}
            }
        }
        self.return_to_composer(None);
        self.stop_reading_ahead();
        self.read_ahead.hold();
        self.save_cache();
        self.keep_unsent();
        self.effects.push(Effect::Exit(status));
    }

    /// Puts `first` and the queue back in the composer, ahead of the draft.
    fn return_to_composer(&mut self, first: Option<&str>) {
        let mut parts: Vec<String> = first.map(str::to_owned).into_iter().chain(self.queue.drain(..)).collect();
        // A message of pictures alone has no text.
        parts.retain(|part| !part.is_empty());
        if !parts.is_empty() {
            parts.extend((!self.composer.is_empty()).then(|| self.composer.text().to_owned()));
            self.set_draft(&parts.join("\n"));
            // The lines after a shell command were never meant for the shell.
            if parts.len() > 1 && self.composer.is_shell_command() {
                self.flash = Some(Flash::Info("The command has not run. With these lines it is a message.".to_owned()));
                self.composer.disarm();
            }
            self.kept.touch(self.now);
        }
    }

    /// Leaves what was typed in the composer, and shows why it was refused.
    fn refuse(&mut self, typed: &str, reason: String) {
        self.return_to_composer(Some(typed));
        self.flash = Some(Flash::Error(reason));
    }

    fn set_draft(&mut self, typed: &str) {
        self.composer.set(typed);
        self.completion.dismissed = true;
    }

    fn note(&mut self, text: impl Into<String>) {
        self.transcript.push(Content::Note(text.into()));
    }

    fn report(&mut self, diagnostics: Vec<Diagnostic>) {
        if !diagnostics.is_empty() {
            self.diagnostics.extend_from_slice(&diagnostics);
            self.transcript.push(Content::Diagnostics(diagnostics));
        }
    }

    fn new_id(&mut self) -> Id {
        self.next_id += 1;
        self.next_id
    }

    fn keymap(&self) -> &Keymap {
        &self.transcript.keymap
    }

    fn flash_error(&mut self, result: Result<(), String>) {
        if let Err(reason) = result {
            self.flash = Some(Flash::Error(reason));
        }
    }

    /// The settings in force.
    fn settings(&self) -> Settings {
        self.transcript.conversation().settings(&self.model_defaults())
    }

    fn model_defaults(&self) -> Settings {
        self.model.as_ref().map(|model| model.info.defaults.clone()).unwrap_or_default()
    }
}
