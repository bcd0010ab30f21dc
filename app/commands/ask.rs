//! `sconce ask`.

use std::io::{self, IsTerminal};
use std::path::Path;

use sconce_protocol::{Code, Diagnostic, Event, FinishReason, Message, Outcome, ReplyOptions, Request, Role, Usage};
use sconce_ui::Settings;
use serde_json::json;

use super::session::Session;
use super::{Halt, usage};
use crate::cli::Ask;
use crate::history::History;
use crate::models::{Catalogue, Model};
use crate::worker::Ticket;
use crate::{files, paths};

pub async fn run(session: &mut Session<'_>, arguments: &Ask) -> Result<(), Halt> {
    if !arguments.dry_run {
        session.console.record(Answer::default().json());
    }
    let flags = arguments.settings();
    flags.sampling.check().map_err(|problem| usage(format!("--{problem}.")))?;
    let mut messages = conversation(session, arguments).await?;
    let model = match &arguments.model {
        Some(text) => session.catalogue.resolve(text)?,
        None => usual_model(&session.catalogue)?,
    };

    // The flag replaces the file's system prompt, which replaces that of models.toml.
    let own = (messages[0].role == Role::System).then(|| messages.remove(0).content);
    let system = flags.system.clone().or(own).or(model.settings.system.clone());
    messages.splice(..0, system.map(|text| Message::new(Role::System, text)));
    let options = reply_options(flags.or(&model.settings));

    if arguments.dry_run {
        let path = session.files_of(&model, "--dry-run").await?;
        let ticket = session.worker.send(Request::Prompt { path, messages, options });
        return match session.outcome(&ticket).await? {
            Outcome::Prompt { text, tokens } => {
                session.console.record(json!({"prompt": text, "tokens": tokens}));
                session.console.print(&text)
            }
            other => Err(other.into()),
        };
    }
    session.load(&model, &flags, arguments.load.kernels()).await?;
    let ticket = session.worker.send(Request::Reply { messages, options });
    let mut answer = Answer::default();
    let result = answer.follow(session, &ticket).await;
    session.console.record(answer.json());
    session.unless_interrupted().and(result)
}

#[derive(Default)]
struct Answer {
    content: String,
    reasoning: String,
    /// Unset unless the model ended the reply, or its room did.
    finish_reason: Option<FinishReason>,
    usage: Usage,
}

impl Answer {
    async fn follow(&mut self, session: &mut Session<'_>, ticket: &Ticket) -> Result<(), Halt> {
        let reason = loop {
            match session.next(ticket).await? {
                Event::Reasoning(text) => {
                    session.console.aside(&text);
                    self.reasoning += &text;
                }
                Event::Text(text) => {
                    session.console.print(&text)?;
                    self.content += &text;
                }
                Event::Finished(Outcome::Replied { finish_reason, usage }) => {
                    self.usage = usage;
                    break finish_reason;
                }
                Event::Finished(other) => return Err(other.into()),
                _ => {}
            }
        };
        match reason {
            FinishReason::Stop => {}
            FinishReason::Length => session.console.tell(&format!(
                "The reply was cut after {} tokens, by --max-tokens or the context.",
                self.usage.completion_tokens
            )),
            FinishReason::Cancelled => return Err(Halt::Interrupted),
            _ => return Err(Halt::Failed),
        }
        self.finish_reason = Some(reason);
        Ok(())
    }

    fn json(&self) -> serde_json::Value {
        let Usage { prompt_tokens, completion_tokens, .. } = self.usage;
        json!({
            "content": self.content,
            "reasoning_content": self.reasoning,
            "finish_reason": self.finish_reason.unwrap_or(FinishReason::Error),
            "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens},
        })
    }
}

fn reply_options(settings: Settings) -> ReplyOptions {
    let mut options = ReplyOptions::default();
    options.sampling = settings.sampling;
    options.max_tokens = settings.max_tokens;
    options.think = settings.think;
    options.think_budget = settings.think_budget;
    options
}

/// The file's messages, then the prompt with the piped input. It is never empty.
async fn conversation(session: &mut Session<'_>, arguments: &Ask) -> Result<Vec<Message>, Halt> {
    let file = arguments.messages.clone();
    let (mut messages, piped) =
        session.blocking(move |_, _| Ok((read_messages(file.as_deref())?, read_piped()?))).await?;
    let parts = [arguments.prompt.join(" "), piped];
    let prompt = parts.into_iter().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join("\n\n");
    if !prompt.is_empty() {
        messages.push(Message::new(Role::User, prompt));
    }
    if messages.is_empty() {
        return Err(usage("There is nothing to ask: give a PROMPT, pipe text in, or name a file with --messages."));
    }
    Ok(messages)
}

fn read_piped() -> Result<String, Diagnostic> {
    if io::stdin().is_terminal() {
        return Ok(String::new());
    }
    files::read_text(io::stdin()).map_err(|error| files::read_failed(Path::new("standard input"), error))
}

fn read_messages(path: Option<&Path>) -> Result<Vec<Message>, Diagnostic> {
    let Some(path) = path else { return Ok(Vec::new()) };
    let text = files::read_text_file(path).map_err(|error| files::read_failed(path, error))?;
    serde_json::from_str(&text).map_err(|error| {
        let message = format!("It is not a list of messages: {error}.");
        let hint = r#"Write a JSON list such as [{"role": "user", "content": "Hello"}]."#;
        Diagnostic::new(Code::InputInvalid, path.display().to_string(), message, hint)
    })
}

fn usual_model(catalogue: &Catalogue) -> Result<Model, Diagnostic> {
    if let Some(name) = paths::history_file().exists().then(|| History::open().0.last_model()).flatten() {
        return catalogue.resolve(&name);
    }
    match catalogue.stored().as_slice() {
        [only] => catalogue.resolve(&only.name),
        all => Err(Diagnostic::new(
            Code::ModelNotFound,
            "--model",
            format!("No model is named, the chat has not used one, and this machine has {}.", all.len()),
            "Name one with -m. `sconce list --all` shows the names.",
        )),
    }
}
