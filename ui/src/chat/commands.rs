//! Executes the messages and commands that the user enters.

use sconce_protocol::ReasoningEffort;
use sconce_session::settings::NO_DRAFT;
use sconce_session::{DEFAULT_MAX_ROUNDS, Settings};

use super::attaching::Attaching;
use super::deleting::Deletion;
use super::focus::{Focus, Question};
use super::loading::Load;
use super::seeing::has_pictures;
use super::{Chat, Flash, Job};
use crate::Effect;
use crate::cards::LoadedModel;
use crate::command::{AUTO_COMPACT, CHAT_KEYS, Command, MOUSE, READ_AHEAD, message_in, set_keys};
use crate::format::count;
use crate::pages::{Pager, Picker, TokenCursor, Topic};
use crate::prompt_history::State;
use crate::transcript::Content;

pub(super) const MUST_WAIT: &str = "That has to wait until the model is done.";

impl Chat {
    /// Handles Enter in the composer.
    pub(super) fn submit(&mut self) {
        if self.composer.is_shell_command() && self.composer.expand_chips() {
            self.flash = Some(Flash::Info("Not run yet: this is the whole command. Send again to run it.".to_owned()));
            return;
        }
        let typed = self.composer.typed();
        if !self.may_be_dropped_file(&typed) {
            return self.submit_as_typed(&typed);
        }
        match Command::parse(&typed) {
            Ok(Command::Send(_)) => self.effects.push(Effect::CheckPath(typed)),
            Ok(_) => self.submit_as_typed(&typed),
            // The reason shows, unless the line turns out to name a file.
            Err(_) => {
                self.submit_as_typed(&typed);
                self.effects.push(Effect::CheckPath(typed));
            }
        }
    }

    pub(super) fn submit_as_typed(&mut self, typed: &str) {
        // Pictures that a queued message has not claimed are a message by themselves.
        let has_own_pictures = self.queue.is_empty() && (has_pictures(&self.attachments) || !self.incoming.is_empty());
        if typed.trim().is_empty() && !has_own_pictures {
            return;
        }
        // Only a command can be wrong, and parsing a message would copy it.
        if message_in(typed).is_none()
            && let Err(reason) = Command::parse(typed)
        {
            self.completion.dismissed = true;
            self.flash = Some(Flash::Error(reason));
            return;
        }
        self.composer.set("");
        self.prompts.add(typed, self.transcript.header().id, State::Sent);
        self.transcript.follow();
        self.run(typed);
        self.keep_unsent();
        self.effects.push(Effect::AwaitDisk);
    }

    /// Runs a line now, or queues it.
    pub(super) fn run(&mut self, typed: &str) {
        match Command::parse(typed) {
            Ok(command) if command.must_be_queued() && self.is_busy() => self.queue.push_back(typed.to_owned()),
            command => {
                if let Err(reason) = command.and_then(|command| self.execute(command, typed)) {
                    self.refuse(typed, reason);
                }
            }
        }
    }

    /// Runs the command of a key, which leaves the draft alone even if it is refused.
    pub(super) fn run_for_key(&mut self, line: &str) {
        let result = Command::parse(line).and_then(|command| match command.must_be_queued() && self.is_busy() {
            true => Err(MUST_WAIT.to_owned()),
            false => self.execute(command, line),
        });
        self.flash_error(result);
    }

    fn execute(&mut self, command: Command, typed: &str) -> Result<(), String> {
        let (chosen, head) = (self.transcript.header().settings.clone(), self.transcript.header().head);
        match command {
            Command::Send(text) if self.attach_mentions(&text) || self.reread_attachments() => {
                self.queue.push_front(typed.to_owned());
            }
            Command::Send(text) if text.is_empty() && !has_pictures(&self.attachments) => {}
            Command::Send(_) if self.is_blind() && has_pictures(&self.attachments) => self.hold_for_vision(typed),
            Command::Send(text) => self.send(text)?,
            Command::Retry => self.retry()?,
            Command::RetryWith(name) => {
                self.last_message().ok_or("There is nothing to answer again yet.")?;
                self.load(Load::new(name, chosen).then_retrying());
            }
            Command::Continue => self.continue_reply()?,
            Command::Edit => self.edit(self.last_message())?,
            Command::Attach(path) => {
                self.effects.push(Effect::Attach(path));
                self.job = Some(Job::Attach(Attaching::Typed(typed.to_owned())));
            }
            Command::Shell(command) => {
                self.effects.push(Effect::RunCommand(command.clone()));
                self.job = Some(Job::Attach(Attaching::Command(command)));
            }
            Command::Attachments => self.list_attachments(None)?,

            Command::Undo => self.undo_exchange()?,
            Command::Redo => self.redo_exchange()?,
            Command::Fork(title) => self.fork(head, title)?,
            Command::Compare => self.compare(head)?,
            Command::Compact(action) => self.compact(action)?,
            Command::Pin => self.pin(head, true).map(|done| self.note(done))?,
            Command::Unpin => {
                let pinned = self.transcript.conversation().backwards().find(|turn| turn.pinned);
                let id = pinned.ok_or("Nothing is pinned.")?.id;
                self.pin(Some(id), false).map(|done| self.note(done))?;
            }
            Command::Persona(name) => self.ask_for_persona(name),
            Command::Tools => self.focus = Focus::Tools(Box::default()),
            Command::Serve(port) => self.serve(port)?,
            Command::StopServing => self.stop_serving()?,
            Command::ShowSchema => self.show_schema(),
            Command::Schema(Some(path)) => self.read_schema(path, typed),
            Command::Schema(None) => self.set_schema(None),

            Command::Picker => self.open_picker(Picker::default()),
            Command::Model(name) => self.load(Load::new(name, chosen)),

            Command::New => {
                let saved = if self.transcript.conversation().is_empty() { "" } else { " /resume finds the last one." };
                let schema = self.transcript.header().schema.clone();
                self.begin_conversation(chosen);
                self.transcript.header_mut().schema = schema;
                self.note(format!("New conversation.{saved}"));
                if self.warning_count() > 0 {
                    self.note("The status line counts warnings that still apply. /diagnostics shows them.");
                }
            }
            Command::Resume(query) => self.open_resume(&query),
            Command::Rename(title) => {
                self.note(format!("This conversation is now “{title}”."));
                self.transcript.header_mut().title = title;
                self.save(None);
            }
            Command::Delete => {
                self.require_turns()?;
                let header = self.transcript.header();
                let deletion = Deletion { id: header.id, title: header.title.clone(), query: None };
                self.focus = Focus::Ask(Question::Delete(deletion));
            }
            Command::Export(path) => {
                self.require_turns()?;
                self.export(path, false);
            }
            Command::Copy(part) => self.copy(part)?,
            Command::Code => self.list_code(None)?,
            Command::SaveCode(number, path) => self.save_code(self.last_code(number)?, path),
            Command::Find(query) => {
                let matches = self.transcript.find(&query).ok_or("That is nowhere in this transcript.")?;
                self.focus = Focus::Find(matches);
            }

            Command::ShowThink => self.note(self.describe_thinking()),
            Command::Think { on, effort } => {
                self.think(Settings { think: Some(on), reasoning_effort: effort, think_budget: None, ..chosen });
            }
            Command::ThinkBudget(budget) => {
                self.think(Settings { think: Some(true), think_budget: Some(budget), ..chosen });
            }
            Command::ShowSystem => self.note(self.describe_system()),
            Command::System(text) => {
                self.change_settings(Settings { system: Some(text), ..chosen });
                self.note(self.describe_system());
            }
            Command::ShowSettings => {
                let rows = set_keys().map(|(key, about)| [key.to_owned(), self.value_of(key), about.to_owned()]);
                self.transcript.push(Content::Settings(rows.collect()));
                // The list is taller than a small screen, and starts with the settings that are changed most.
                if let Some(list) = self.transcript.last_block() {
                    self.transcript.reveal_block(list);
                }
            }
            Command::Set { key, value } => {
                // A stop string joins those in force, which may be the model's.
                let stop = if key == "stop" { self.settings().stop } else { chosen.stop.clone() };
                self.set(&key, Settings { stop, ..chosen }.with(&key, &value, &CHAT_KEYS)?);
            }
            Command::SaveSettings => {
                let model = self.model.as_ref().ok_or("No model is loaded to keep settings for.")?;
                self.effects.push(Effect::SaveSettings { model: model.info.name.clone(), settings: chosen });
            }
            Command::Mouse(on) => {
                self.mouse = on;
                self.effects.push(Effect::SetMouse(on));
                self.note(if on { "mouse is on." } else { "mouse is off: the terminal does the selecting." });
            }
            Command::ReadAhead(on) => {
                self.read_ahead.is_on = on;
                self.effects.push(Effect::SaveReadAhead(on));
                self.note(format!("{READ_AHEAD} is {}.", self.value_of(READ_AHEAD)));
            }
            Command::AutoCompact(on) => {
                self.auto_compact = on;
                self.stop_reading_ahead();
                self.effects.push(Effect::SaveAutoCompact(on));
                self.note(format!("{AUTO_COMPACT} is {}.", self.value_of(AUTO_COMPACT)));
            }
            Command::Themes => {
                self.focus = Focus::Themes(self.themes.names().position(|name| name == self.theme).unwrap_or(0));
            }
            Command::Theme(name) if self.themes.has(&name) => self.choose_theme(name),
            Command::Theme(name) => return Err(self.themes.unknown(&name)),

            Command::Help => self.focus = Focus::Pager(Pager::new(Topic::Help)),
            Command::Diagnostics => self.focus = Focus::Pager(Pager::new(Topic::Diagnostics)),
            Command::Why if self.last_reply.is_none() => return Err("No reply has been timed yet.".to_owned()),
            Command::Why => self.focus = Focus::Pager(Pager::new(Topic::Why)),
            Command::Tokens => match &self.last_reply {
                None => return Err("There is no reply from this run to step through.".to_owned()),
                Some(last) if self.transcript.conversation().backwards().all(|turn| turn.id != last.id) => {
                    return Err("Only the reply that was written last has probabilities, and it is not shown.".into());
                }
                Some(last) if last.tokens.is_empty() => {
                    return Err("The last reply came without probabilities.".to_owned());
                }
                Some(_) => self.focus = Focus::Tokens(TokenCursor::default()),
            },
            Command::Exit => self.exit(0),
        }
        Ok(())
    }

    fn require_turns(&self) -> Result<(), String> {
        if self.transcript.conversation().is_empty() {
            Err("This conversation is still empty.".to_owned())
        } else {
            Ok(())
        }
    }

    pub(super) fn choose_theme(&mut self, name: String) {
        self.flash = Some(Flash::Info(format!("The theme is now {name}.")));
        self.effects.push(Effect::SaveTheme(name.clone()));
        self.theme = name;
    }

    fn change_settings(&mut self, settings: Settings) {
        self.transcript.header_mut().settings = settings;
        self.save(None);
    }

    /// Makes the saved settings the model's defaults from now on, as they would be after a reload.
    pub(super) fn settings_saved(&mut self, name: &str, settings: &Settings, file: &str) {
        if let Some(model) = self.model.as_mut().filter(|model| model.info.name == name) {
            model.info.defaults = settings.or(&model.info.defaults);
        }
        self.note(format!("Kept these settings for {name} in {file}."));
    }

    fn set(&mut self, key: &str, settings: Settings) {
        // Naming the same adapter again reads its files again, as after more training.
        let needs_load = key == "lora" || !settings.loads_like(&self.transcript.header().settings);
        let names_draft = settings.draft.as_ref().is_some_and(|draft| draft != NO_DRAFT);
        match &self.model {
            Some(model) if key == "draft" && model.info.server.is_some() && names_draft => {
                self.note(format!("{} runs on a server, which cannot use a draft model here.", model.info.label));
            }
            Some(model) if key == "lora" && model.info.server.is_some() && settings.adapter().is_some() => {
                self.note(format!("{} runs on a server, which cannot use an adapter here.", model.info.label));
            }
            Some(model) if needs_load && model.info.server.is_some() => {
                self.note(format!("{key} is the server's to decide. It is kept for the next local model."));
                self.change_settings(settings);
            }
            Some(model) if needs_load => {
                let load = Load::new(model.info.name.clone(), settings);
                self.load(load.with_own_draft(key == "draft").with_own_adapter(key == "lora"));
            }
            _ => {
                self.change_settings(settings);
                self.note(format!("{key} is {}.", self.value_of(key)));
            }
        }
    }

    /// The value in force for a key of `/set`, wherever it comes from.
    pub(super) fn value_of(&self, key: &str) -> String {
        let mut in_force = Settings { max_rounds: Some(DEFAULT_MAX_ROUNDS), ..Settings::default() };
        if let Some(model) = self.model.as_ref().filter(|model| model.info.server.is_none()) {
            let report = &model.report;
            in_force.sampling = report.sampling.clone();
            (in_force.context, in_force.threads) = (Some(report.context), Some(report.threads));
            (in_force.device, in_force.speculate) = (Some(report.device), Some(true));
            in_force.loop_guard = Some(true);
        }
        let unset = match key {
            MOUSE if self.mouse => "on",
            READ_AHEAD if self.read_ahead.is_on => "on",
            AUTO_COMPACT if self.auto_compact => "on",
            MOUSE | READ_AHEAD | AUTO_COMPACT => "off",
            "seed" => "random",
            "picture-detail" => "normal",
            "stop" | "draft" | "lora" => "off",
            "max-tokens" => "unlimited",
            _ => "default",
        };
        self.settings().or(&in_force).get(key).unwrap_or_else(|| unset.to_owned())
    }

    pub(super) fn describe_system(&self) -> String {
        match self.settings().system.filter(|text| !text.is_empty()) {
            Some(text) => format!("System prompt: {text}"),
            None => "There is no system prompt.".to_owned(),
        }
    }

    pub(super) fn think(&mut self, settings: Settings) {
        self.change_settings(settings);
        self.note(self.describe_thinking());
    }

    pub(super) fn is_thinking_on(&self) -> bool {
        let by_default = |model: &LoadedModel| model.report.reasons_by_default || model.info.server.is_some();
        self.settings().think.unwrap_or_else(|| self.model.as_ref().is_none_or(by_default))
    }

    /// The effort that was chosen, if the model can be asked for one.
    pub(super) fn reasoning_effort(&self) -> Option<ReasoningEffort> {
        self.settings().reasoning_effort.filter(|_| self.model.as_ref().is_none_or(|it| it.report.reasoning_effort))
    }

    fn describe_thinking(&self) -> String {
        let settings = self.settings();
        let mut mode = if self.is_thinking_on() { "on" } else { "off" }.to_owned();
        if self.is_thinking_on() {
            mode.extend(self.reasoning_effort().map(|effort| format!(", at {effort} effort")));
            mode.extend(settings.think_budget.map(|budget| format!(", for at most {} tokens", count(budget))));
        }
        let lacks_effort = self.is_thinking_on() && settings.reasoning_effort != self.reasoning_effort();
        match self.model.as_ref().filter(|model| model.info.server.is_none()) {
            Some(model) if !model.report.reasons => {
                format!("{} cannot reason. For models that can, thinking is {mode}.", model.info.label)
            }
            Some(model) if lacks_effort => {
                format!(
                    "Thinking is {mode}. {} has no levels of effort; /think N limits its reasoning.",
                    model.info.label
                )
            }
            _ => format!("Thinking is {mode}."),
        }
    }
}
