//! The conversation that `ask` begins or follows up, and adds its exchange to.

use std::path::Path;

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{Conversation, Header, MESSAGE_LIMIT, ReplyRequest, Schema, Settings, Turn, format};
use serde_json::json;

use crate::cli::Ask;
use crate::commands::CommandError;
use crate::commands::runner::Runner;
use crate::config::Config;
use crate::history::{self, Archive, Change, NotSaved, code};
use crate::models::{Catalogue, Model, adapter_for};
use crate::{personas, schema};

pub struct Thread {
    conversation: Conversation,
    /// The header as the history has it. A new conversation has none.
    stored: Option<Header>,
    /// The user's turn, if the exchange is to be saved.
    question: Option<Turn>,
}

impl Thread {
    /// Opens the conversation with the persona and the system prompt that the flags give, and says which they are.
    pub fn open(runner: &mut Runner<'_>, arguments: &Ask, config: &Config) -> Result<Self, Diagnostic> {
        let mut thread = match arguments.reopen.wanted() {
            Some(typed) => {
                let saved = Archive::open().read(typed)?;
                let Header { id, title, .. } = &saved.header;
                runner.console.record(json!({"conversation": code::whole(*id)}));
                runner.console.tell(&format!("Following up “{title}” ({})", code::short(*id)));
                Self { stored: Some(saved.header.clone()), conversation: saved.into(), question: None }
            }
            None => {
                let started_at = jiff::Timestamp::now().as_second();
                let header = Header { id: history::random_id(), started_at, ..Header::default() };
                Self { conversation: Conversation::new(header), stored: None, question: None }
            }
        };
        let header = &mut thread.conversation.header;
        let default = config.persona.as_ref().filter(|_| thread.stored.is_none() && arguments.messages.is_none());
        match arguments.persona.as_ref().or(default).map(String::as_str) {
            None => {}
            Some(personas::OFF) => header.persona = None,
            Some(name) => {
                let (persona, mistakes) = personas::load(name)?;
                mistakes.into_iter().for_each(|mistake| runner.console.report(mistake));
                // An earlier system prompt would hide the persona's.
                header.settings.system.take_if(|_| persona.settings.system.is_some());
                header.persona = Some(persona);
            }
        }
        if let Some(persona) = &header.persona {
            runner.console.record(json!({"persona": persona.name}));
            if arguments.persona.is_none() {
                runner.console.tell(&format!("The persona is {}. `--persona off` asks without it.", persona.name));
            }
        }
        header.settings.system = arguments.settings().system.or(header.settings.system.take());
        Ok(thread)
    }

    /// The model that the conversation used last. One that has been removed since is not downloaded again unasked.
    pub fn last_model(&self, catalogue: &Catalogue) -> Option<Result<Model, Diagnostic>> {
        let name = self.conversation.header.model.as_ref()?;
        let gone = || {
            let message = "The conversation used this model, which is no longer on this machine.";
            Diagnostic::new(Code::ModelNotFound, name, message, "Name a model with -m.")
        };
        Some(catalogue.resolve(name).ok().filter(|model| model.missing().is_none()).ok_or_else(gone))
    }

    /// Keeps the adapter that `flags` name with the conversation, so that a follow-up has it too. The conversation's own
    /// adapter stays with the model that it was chosen for. This comes before [`Self::take_model`].
    pub fn choose_adapter(
        &mut self,
        runner: &mut Runner<'_>,
        model: &Model,
        flags: &Settings,
    ) -> Result<(), Diagnostic> {
        let header = &mut self.conversation.header;
        if let Some(typed) = &flags.lora {
            header.settings.lora = Some(adapter_for(model, flags)?.map_or_else(|| typed.clone(), |it| it.name));
        } else if header.model.as_ref() != Some(&model.name) {
            if let Some(adapter) = header.settings.adapter() {
                let message = format!(
                    "The conversation's adapter is for another model, so {} answers without it.",
                    model.label()
                );
                let hint = "To apply it to this model, name it with --lora.";
                runner.console.report(Diagnostic::new(Code::AdapterIgnored, adapter, message, hint));
            }
            header.settings.lora = None;
        }
        Ok(())
    }

    /// Gives the conversation to `model`, and returns the settings that then hold where no flag is given.
    pub fn take_model(&mut self, model: &Model) -> Settings {
        let (header, defaults) = (&mut self.conversation.header, model.settings());
        if header.model.as_ref() != Some(&model.name) {
            header.model_system = None;
            // A draft model suits only the model that it was chosen for.
            header.settings.draft = None;
        }
        header.model = Some(model.name.clone());
        header.model_system.get_or_insert_with(|| defaults.system.clone().unwrap_or_default());
        self.conversation.settings(&defaults)
    }

    /// The settings that the chat has made for this conversation.
    pub fn own_settings(&self) -> &Settings {
        &self.conversation.header.settings
    }

    /// The system prompt that a new conversation has from `--system` or its persona.
    pub fn chosen_system(&self) -> Option<&str> {
        let Header { settings, persona, .. } = &self.conversation.header;
        settings.system.as_deref().or_else(|| persona.as_ref()?.settings.system.as_deref())
    }

    /// The request that answers `question` after the saved turns, if there are any.
    pub fn follow_up(&self, question: &Turn, settings: &Settings) -> Option<ReplyRequest> {
        self.stored.as_ref()?;
        let question = Turn { parent: self.conversation.header.head, ..question.clone() };
        Some(ReplyRequest::for_unsent_turn_with(&self.conversation, &question, settings))
    }

    /// Applies what `--schema` has given, if anything. Otherwise the conversation keeps its schema.
    pub fn choose_schema(&mut self, runner: &mut Runner<'_>, given: Option<Option<Schema>>) {
        match (given, &mut self.conversation.header.schema) {
            (Some(given), own) => *own = given,
            (None, Some(Schema { name, .. })) => {
                runner.console.tell(&format!("The conversation's schema is {name}. `--schema off` asks without it."));
            }
            (None, None) => {}
        }
    }

    pub fn schema(&self) -> Option<&Schema> {
        self.conversation.header.schema.as_ref()
    }

    /// Has [`Self::save`] keep the exchange that `question` begins. Without this, it saves nothing.
    pub fn keep(&mut self, mut question: Turn) {
        let header = &mut self.conversation.header;
        question.parent = header.head;
        if header.title.is_empty() {
            let first_file = question.attachments.first().map(|file| file.group.clone().unwrap_or(file.label()));
            let text = Some(&question.message.content).filter(|text| !text.is_empty()).or(first_file.as_ref());
            header.title = format::title(text.map_or("", String::as_str));
        }
        header.head = Some(question.id + 1);
        self.question = Some(question);
    }

    /// Whether the history or its journal holds an earlier state of the reply.
    pub fn has_stored_reply(&self) -> bool {
        self.stored
            .as_ref()
            .is_some_and(|stored| self.question.is_some() && stored.head == self.conversation.header.head)
    }

    /// Saves the exchange with its reply as it stands, and returns the conversation's id if the exchange is kept.
    pub fn save(&mut self, reply: Turn) -> Result<Option<String>, NotSaved> {
        let (Some(question), header) = (&self.question, &self.conversation.header) else { return Ok(None) };
        let change = |before, turn| Change::Save {
            before: Box::new(before),
            header: Box::new(header.clone()),
            turn: Some(Box::new(turn)),
        };
        let mut changes = Vec::new();
        if !self.has_stored_reply() {
            if question.to_message().content.len() > MESSAGE_LIMIT {
                let reason = format!("The history takes no message over {}.", format::bytes(MESSAGE_LIMIT as u64));
                return Err(NotSaved { reason, is_in_journal: false });
            }
            changes.push(change(self.stored.clone().unwrap_or_default(), question.clone()));
        }
        changes.push(change(header.clone(), Turn { id: question.id + 1, parent: Some(question.id), ..reply }));
        let saved = Archive::open().save(changes);
        if saved.as_ref().err().is_none_or(|failure| failure.is_in_journal) {
            self.stored = Some(header.clone());
        }
        saved.map(|()| Some(code::whole(header.id)))
    }
}

/// Reads the file that `--schema` names. The inner value is `None` for `off`.
pub async fn read_schema(runner: &mut Runner<'_>, arguments: &Ask) -> Result<Option<Option<Schema>>, CommandError> {
    let Some(path) = arguments.schema.clone() else { return Ok(None) };
    let read = move || (path != Path::new(schema::OFF)).then(|| schema::read(&path)).transpose();
    runner.read("Waiting for the end of the file that --schema names.".into(), read).await.map(Some)
}
