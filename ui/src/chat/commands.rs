//! Executes the messages and commands that the user enters.

use sconce_protocol::ReasoningEffort;
use sconce_session::settings::NO_DRAFT;
use sconce_session::{Export, Settings};

use super::deleting::Deletion;
use super::focus::{Focus, Question};
use super::loading::Load;
use super::{Chat, Flash, Job};
use crate::Effect;
use crate::cards::LoadedModel;
use crate::command::{CHAT_KEYS, Command, CopyTarget, MOUSE, READ_AHEAD, set_keys};
use crate::format::{count, plural};
use crate::markdown::code_blocks;
use crate::pages::{Pager, Picker, Topic};
use crate::prompt_history::State;
use crate::transcript::Content;

impl Chat {
    /// Handles Enter in the composer.
    pub(super) fn submit(&mut self) {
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
        if typed.trim().is_empty() {
            return;
        }
        // Only a command can be wrong, and parsing a message would copy it.
        if typed.starts_with('/')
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

    fn execute(&mut self, command: Command, typed: &str) -> Result<(), String> {
        let chosen = self.transcript.header().settings.clone();
        match command {
            Command::Send(_) if self.reread_attachments() => self.queue.push_front(typed.to_owned()),
            Command::Send(text) => self.send(text)?,
            Command::Retry => self.retry()?,
            Command::Continue => self.continue_reply()?,
            Command::Edit => self.edit(self.last_message())?,
            Command::Attach(path) => {
                self.effects.push(Effect::Attach(path));
                self.job = Some(Job::Attach(typed.to_owned()));
            }

            Command::Picker => self.open_picker(Picker::default()),
            Command::Model(name) => self.load(Load::new(name, chosen)),

            Command::New => {
                let saved = if self.transcript.conversation().is_empty() { "" } else { " /resume finds the last one." };
                self.begin_conversation(chosen);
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
                self.export(if path.is_empty() { self.export_name() } else { path }, false);
            }
            Command::Copy(part) => self.effects.push(Effect::Copy(self.part(part)?)),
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
                Some(last) if last.tokens.is_empty() => {
                    return Err("The last reply came without probabilities.".to_owned());
                }
                Some(_) => self.focus = Focus::Tokens(0),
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

    pub(super) fn export(&mut self, path: String, overwrite: bool) {
        let conversation = self.transcript.conversation();
        let title = conversation.header.title.clone();
        let system = self.settings().system.filter(|text| !text.is_empty());
        let turns = conversation.path().into_iter().cloned().collect();
        let persona = conversation.header.persona.as_ref().map(|persona| persona.name.clone());
        self.effects.push(Effect::Export(Box::new(Export { path, title, persona, system, turns, overwrite })));
        self.job = Some(Job::Export);
    }

    fn export_name(&self) -> String {
        let title = self.transcript.header().title.to_lowercase();
        let words: Vec<&str> =
            title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).take(6).collect();
        format!("{}.md", if words.is_empty() { "conversation".to_owned() } else { words.join("-") })
    }

    fn part(&self, part: CopyTarget) -> Result<String, String> {
        let conversation = self.transcript.conversation();
        let reply = &conversation.last_reply().ok_or("There is no reply to copy yet.")?.message;
        let text = match part {
            CopyTarget::Answer => reply.content.clone(),
            CopyTarget::Reasoning => reply.reasoning_content.trim().to_owned(),
            CopyTarget::Code(number) => {
                let blocks = code_blocks(&reply.content);
                let block = number.map_or(blocks.last(), |number| blocks.get(number - 1));
                let missing = || format!("The last answer has {}.", plural(blocks.len(), "code block"));
                block.ok_or_else(missing)?.text.trim_end_matches(['\r', '\n']).to_owned()
            }
            CopyTarget::All => {
                let turns = conversation.path().into_iter();
                let sections = turns.map(|turn| format!("## {}\n\n{}", turn.heading(), turn.to_message().content));
                sections.collect::<Vec<_>>().join("\n\n")
            }
        };
        if text.is_empty() { Err("That part of the last reply is empty.".to_owned()) } else { Ok(text) }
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
        let needs_load = !settings.loads_like(&self.transcript.header().settings);
        let names_draft = settings.draft.as_ref().is_some_and(|draft| draft != NO_DRAFT);
        match &self.model {
            Some(model) if key == "draft" && model.info.server.is_some() && names_draft => {
                self.note(format!("{} runs on a server, which cannot use a draft model here.", model.info.label));
            }
            Some(model) if needs_load && model.info.server.is_some() => {
                self.note(format!("{key} is the server's to decide. It is kept for the next local model."));
                self.change_settings(settings);
            }
            Some(model) if needs_load => {
                self.load(Load::new(model.info.name.clone(), settings).with_own_draft(key == "draft"));
            }
            _ => {
                self.change_settings(settings);
                self.note(format!("{key} is {}.", self.value_of(key)));
            }
        }
    }

    /// The value in force for a key of `/set`, wherever it comes from.
    pub(super) fn value_of(&self, key: &str) -> String {
        let mut in_force = Settings::default();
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
            MOUSE | READ_AHEAD => "off",
            "seed" => "random",
            "stop" | "draft" => "off",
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
