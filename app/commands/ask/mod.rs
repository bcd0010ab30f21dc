//! `sconce ask`.

mod attachments;
pub(super) mod messages;
mod pictures;
mod question;
mod thread;

use sconce_protocol::{
    Code, Diagnostic, Event, FinishReason, Limit, LoadReport, Message, Outcome, Request, Role, Usage, Vision,
};
use sconce_session::{Id, ReplyMetadata, ReplyRequest, Settings, Turn, first_turn_seen};
use serde_json::json;

use self::thread::Thread;
use super::runner::Runner;
use super::{CommandError, usage};
use crate::cli::Ask;
use crate::config::Config;
use crate::history;
use crate::models::{self, Catalogue, Model};
use crate::worker::RequestHandle;

pub async fn run(runner: &mut Runner<'_>, arguments: &Ask) -> Result<(), CommandError> {
    if !arguments.dry_run {
        runner.console.record(Answer::default().json());
    }
    let flags = arguments.settings();
    flags.check().map_err(|problem| usage(format!("--{problem}.")))?;
    let (config, mistakes) = Config::load();
    mistakes.into_iter().for_each(|mistake| runner.console.report(mistake));
    let (earlier, mut question) = question::gather(runner, arguments).await?;
    // In a pipeline of two `ask`s, the first has saved its exchange only once the input has ended.
    let mut thread = Thread::open(runner, arguments, &config)?;
    let model = match &arguments.model {
        Some(text) => runner.catalogue.resolve(text)?,
        None => thread.last_model(&runner.catalogue).unwrap_or_else(|| default_model(&runner.catalogue))?,
    };
    thread.choose_adapter(runner, &model, &flags)?;
    let defaults = thread.take_model(&model);
    let settings = flags.or(&defaults);
    let has_new_picture = pictures::any_is_new(&earlier, question.as_ref());
    let mut earlier_pictures = pictures::of_messages(&earlier)?;
    let follow_up = question.as_ref().and_then(|question| thread.follow_up(question, &settings));
    let mut request =
        follow_up.unwrap_or_else(|| first_request(earlier, question.as_ref(), thread.chosen_system(), &settings));
    let files = question.as_mut().map_or(&mut [][..], |question| &mut question.attachments);

    if arguments.dry_run {
        pictures::report(runner, &earlier_pictures, files);
        attachments::report(runner, files);
        return dry_run(runner, &model, request, has_new_picture).await;
    }
    let report = runner.load(&model, &flags.or(thread.own_settings()), arguments.load.kernels()).await?;
    ineffective_flags(&flags, &defaults, &report).into_iter().for_each(|warning| runner.console.report(warning));
    pictures::fit(runner, &model, &report.vision, &mut request, has_new_picture).await?;
    if !matches!(report.vision, Vision::Ready { .. }) {
        earlier_pictures.clear();
    }
    pictures::measure(runner, &mut earlier_pictures, request.options.picture_detail).await?;
    pictures::measure(runner, files, request.options.picture_detail).await?;
    attachments::count_tokens(runner, files).await?;
    pictures::report(runner, &earlier_pictures, files);
    attachments::report(runner, files);
    attachments::require_room(files, &report)?;

    let turns = std::mem::take(&mut request.turns);
    let earlier_diagnostics = runner.console.diagnostics().len();
    let handle = runner.worker.send(request.into());
    let mut answer = Answer::default();
    let result = answer.follow(runner, &handle).await;
    runner.console.record(answer.json());
    if let Some(limit) = answer.usage.cut_by {
        runner.console.record(json!({"cut_by": limit}));
    }
    if arguments.timings {
        answer.report_timings(runner);
    }
    let is_saved = arguments.messages.is_none() && !arguments.no_save && (arguments.save || config.save_ask);
    if let Some(question) = question.filter(|_| is_saved && (result.is_ok() || !answer.content.is_empty())) {
        let mut metadata = answer.metadata(&model, &result, &turns);
        metadata.diagnostics = runner.console.diagnostics()[earlier_diagnostics..].to_vec();
        match thread.save(question, answer.into_message(), metadata) {
            // Without the flag, a run with a seed prints the same JSON each time.
            Ok(id) if arguments.save => runner.console.record(json!({"conversation": id})),
            Ok(_) => {}
            Err(reason) => {
                runner.console.tell(&format!("The exchange is not saved. {reason} --no-save asks without saving."));
                runner.console.record(json!({"not_saved": reason}));
            }
        }
    }
    runner.unless_interrupted().and(result)
}

/// The request for a question that follows no saved turn.
fn first_request(
    mut messages: Vec<Message>,
    question: Option<&Turn>,
    system: Option<&str>,
    settings: &Settings,
) -> ReplyRequest {
    messages.extend(question.map(Turn::to_message));
    // `system` replaces the file's system prompt. It goes as a message, so that even an empty one reaches the template.
    if let Some(system) = system {
        let replaced = usize::from(messages[0].role == Role::System);
        messages.splice(..replaced, [Message::new(Role::System, system)]);
    }
    ReplyRequest::new(messages, settings)
}

async fn dry_run(
    runner: &mut Runner<'_>,
    model: &Model,
    mut request: ReplyRequest,
    has_new_picture: bool,
) -> Result<(), CommandError> {
    request.options.renderer = model.modelfile.renderer.clone();
    let path = runner.files_of(model, "--dry-run").await?;
    model.modelfile.notices.iter().for_each(|notice| runner.console.report(notice.clone()));
    request.options.projector = model.projector().path;
    // If the headers cannot be read, the request for the prompt says why.
    if request.has_pictures()
        && let Some(vision) = models::vision_of(&path, model.projector())
    {
        pictures::fit(runner, model, &vision, &mut request, has_new_picture).await?;
    }
    let handle = runner.worker.send(Request::Prompt { path, messages: request.messages, options: request.options });
    match runner.outcome(&handle).await? {
        Outcome::Prompt { text, tokens } => {
            runner.console.record(json!({"prompt": text, "tokens": tokens}));
            runner.console.print(&text)
        }
        other => Err(other.into()),
    }
}

#[derive(Default)]
struct Answer {
    content: String,
    reasoning: String,
    /// The finish reason. It stays unset if the reply was cancelled or has failed.
    finish_reason: Option<FinishReason>,
    usage: Usage,
}

impl Answer {
    async fn follow(&mut self, runner: &mut Runner<'_>, handle: &RequestHandle) -> Result<(), CommandError> {
        let reason = loop {
            match runner.next(handle).await? {
                Event::Reasoning(text) => {
                    runner.console.aside(&text);
                    self.reasoning += &text;
                }
                Event::Text(text) => {
                    self.content += &text;
                    runner.console.print(&text)?;
                }
                Event::Finished(Outcome::Replied { finish_reason, usage }) => {
                    self.usage = usage;
                    break finish_reason;
                }
                Event::Finished(other) => return Err(other.into()),
                Event::Progress(_) | Event::Diagnostic(_) | Event::Call(_) | Event::Token(_) | Event::Unread(_) => {}
            }
        };
        match reason {
            // The user asked for max-tokens, so it gets no warning. A warning has already named any other limit.
            FinishReason::Length if self.usage.cut_by == Some(Limit::MaxTokens) => runner.console.tell(&format!(
                "The reply was cut after token {} by max-tokens. A higher --max-tokens gives more of it.",
                self.usage.completion_tokens
            )),
            FinishReason::Stop | FinishReason::ToolCalls | FinishReason::Length => {}
            FinishReason::Cancelled => return Err(CommandError::Interrupted),
            FinishReason::Error => return Err(CommandError::Failed),
        }
        self.finish_reason = Some(reason);
        Ok(())
    }

    /// What the history keeps about the reply. `turns` has the turn behind each message of the request.
    fn metadata(&self, model: &Model, result: &Result<(), CommandError>, turns: &[Option<Id>]) -> ReplyMetadata {
        let was_stopped = matches!(result, Err(CommandError::Interrupted | CommandError::PipeClosed));
        let unfinished = if was_stopped { FinishReason::Cancelled } else { FinishReason::Error };
        ReplyMetadata {
            model: model.name.clone(),
            finish_reason: Some(self.finish_reason.unwrap_or(unfinished)),
            usage: self.usage.clone(),
            first_seen: first_turn_seen(turns, &self.usage),
            ..ReplyMetadata::default()
        }
    }

    fn into_message(self) -> Message {
        let mut message = Message::new(Role::Assistant, self.content);
        message.reasoning_content = self.reasoning;
        message
    }

    fn report_timings(&self, runner: &mut Runner<'_>) {
        let Usage { prompt_tokens, completion_tokens, drafted_tokens, accepted_tokens, .. } = self.usage;
        let [prompt_ms, generation_ms] = [self.usage.prompt_time, self.usage.generation_time].map(|it| it.as_millis());
        runner.console.record(json!({"timings": {
            "prompt_ms": prompt_ms, "generation_ms": generation_ms,
            "drafted_tokens": drafted_tokens, "accepted_tokens": accepted_tokens,
        }}));
        runner.console.tell(&format!(
            "Read {prompt_tokens} tokens in {prompt_ms} ms, and wrote {completion_tokens} in {generation_ms} ms. \
             Of {drafted_tokens} guessed ahead, {accepted_tokens} were right."
        ));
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

/// Warns of flags that the model or its defaults leave without effect.
fn ineffective_flags(flags: &Settings, defaults: &Settings, report: &LoadReport) -> Vec<Diagnostic> {
    let mut warnings = Vec::new();
    let mut warn = |subject: &str, message: &str, hint: &str| {
        warnings.push(Diagnostic::new(Code::SettingIgnored, subject, message, hint));
    };
    let sampling = &flags.sampling;
    let filters = [
        ("top-k", sampling.top_k.is_some()),
        ("top-p", sampling.top_p.is_some()),
        ("min-p", sampling.min_p.is_some()),
        ("xtc-probability", sampling.xtc_probability.is_some()),
    ];
    let given: Vec<_> = filters.into_iter().filter_map(|(flag, given)| given.then_some(flag)).collect();
    if sampling.temperature.is_none() && report.sampling.temperature == Some(0.0) && !given.is_empty() {
        let message = "This model's default temperature is 0, which always takes the likeliest token.";
        warn(&given.join(", "), message, "Add --temperature, above 0.");
    }
    let in_force = sampling.or(&report.sampling);
    let penalties = (in_force.repeat_penalty, in_force.presence_penalty, in_force.frequency_penalty);
    if sampling.penalty_window.is_some() && penalties == (Some(1.0), Some(0.0), Some(0.0)) {
        warn(
            "penalty-window",
            "No penalty is set.",
            "Add --repeat-penalty, --presence-penalty or --frequency-penalty.",
        );
    }
    let settings = flags.or(defaults);
    if flags.think == Some(true) && !report.reasons {
        let message = "This model's chat template has no way to turn reasoning on.";
        warn("think", message, "Leave --think out, or choose a model that reasons.");
    } else if settings.reasoning_effort.is_some() && settings.think == Some(true) && !report.reasoning_effort {
        let message = "This model's chat template has no levels of effort, so reasoning is only turned on.";
        warn("think", message, "To shorten its reasoning, use --think-budget.");
    }
    warnings
}

/// The model for `ask` without `--model`: the one that the chat used last, or else the only one on this machine.
fn default_model(catalogue: &Catalogue) -> Result<Model, Diagnostic> {
    let last = history::last_model();
    // A model that has been removed since is not downloaded again unasked.
    if let Some(model) = last.and_then(|name| catalogue.resolve(&name).ok()).filter(|model| model.missing().is_none()) {
        return Ok(model);
    }
    match catalogue.stored().as_slice() {
        [only] => catalogue.resolve(&only.name),
        all => {
            let count = if all.is_empty() { "none" } else { "several" };
            let message = format!("No model is named, and this machine has {count}.");
            let example = all.first().map_or("smollm2-135m", |model| &model.name);
            let hint = format!("Name one, as in `-m {example}`. `sconce list --all` shows the names.");
            Err(Diagnostic::new(Code::ModelNotFound, "--model", message, hint))
        }
    }
}
