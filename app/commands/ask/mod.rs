//! `sconce ask`.

mod answer;
mod attachments;
mod calling;
pub(super) mod messages;
mod pictures;
mod question;
mod replying;
mod thread;

use sconce_protocol::{Code, Diagnostic, LoadReport, Message, Outcome, Request, Role, Tool, Vision};
use sconce_session::{ReplyMetadata, ReplyRequest, Settings, Turn};
use serde_json::json;

use self::answer::Answer;
use self::calling::AllowedTools;
use self::replying::Replying;
use self::thread::Thread;
use super::runner::Runner;
use super::{CommandError, usage};
use crate::cli::Ask;
use crate::config::Config;
use crate::history::{self, NotSaved};
use crate::models::{self, Catalogue, Model};

pub async fn run(runner: &mut Runner<'_>, arguments: &Ask) -> Result<(), CommandError> {
    let mut tools = AllowedTools::default();
    let result = ask(runner, arguments, &mut tools).await;
    tools.close().await;
    result
}

async fn ask(runner: &mut Runner<'_>, arguments: &Ask, tools: &mut AllowedTools) -> Result<(), CommandError> {
    if !arguments.dry_run {
        runner.console.record(Answer::new(runner, ReplyMetadata::default()).json(!arguments.allowed_tools.is_empty()));
    }
    let flags = arguments.settings();
    flags.check().map_err(|problem| usage(format!("--{problem}.")))?;
    let (config, mistakes) = Config::load();
    mistakes.into_iter().for_each(|mistake| runner.console.report(mistake));
    // The schema's file may be standard input, which the question would otherwise take.
    let schema = thread::read_schema(runner, arguments).await?;
    let (earlier, mut question) = question::gather(runner, arguments).await?;
    // In a pipeline of two `ask`s, the first has saved its exchange only once the input has ended.
    let mut thread = Thread::open(runner, arguments, &config)?;
    thread.choose_schema(runner, schema);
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
    request.options.schema = thread.schema().map(|schema| schema.json.clone());
    tools.start(runner, &arguments.allowed_tools).await?;
    let files = question.as_mut().map_or(&mut [][..], |question| &mut question.attachments);

    if arguments.dry_run {
        pictures::report(runner, &earlier_pictures, files);
        attachments::report(runner, files);
        return dry_run(runner, &model, request, &tools.offered, has_new_picture).await;
    }
    let report = runner.load(&model, &flags.or(thread.own_settings()), arguments.load.kernels()).await?;
    if !tools.offered.is_empty() && !report.tools {
        return Err(takes_no_tools(&model).into());
    }
    if flags.max_rounds.is_some() && tools.offered.is_empty() {
        let (message, hint) = ("No tool is allowed, so there are no rounds.", "Name a tool with --allow-tool.");
        runner.console.report(Diagnostic::new(Code::SettingIgnored, "max-rounds", message, hint));
    }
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

    let schema = thread.schema().map(|schema| schema.name.clone());
    let mut answer =
        Answer::new(runner, ReplyMetadata { model: model.name.clone(), schema, ..ReplyMetadata::default() });
    let is_saved = arguments.messages.is_none() && !arguments.no_save && (arguments.save || config.save_ask);
    if let Some(question) = question.filter(|_| is_saved) {
        thread.keep(question);
    }
    let replying = Replying { answer: &mut answer, thread: &mut thread, tools, report: &report };
    let result = replying.run(runner, &request, &settings).await;
    runner.console.record(answer.json(!tools.offered.is_empty()));
    if arguments.timings {
        answer.report_timings(runner);
    }
    if result.is_ok() || answer.has_begun() {
        match thread.save(answer.to_turn(runner, Some(&result))) {
            // Without the flag, a run with a seed prints the same JSON each time.
            Ok(Some(id)) if arguments.save => runner.console.record(json!({"conversation": id})),
            Ok(_) => {}
            Err(NotSaved { reason, .. }) => {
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
    tools: &[Tool],
    has_new_picture: bool,
) -> Result<(), CommandError> {
    request.options.renderer = model.modelfile.renderer.clone();
    let path = runner.files_of(model, "--dry-run").await?;
    model.modelfile.notices.iter().for_each(|notice| runner.console.report(notice.clone()));
    request.options.projector = model.projector().path;
    // If the headers cannot be read, the request for the prompt says why.
    let report =
        (request.has_pictures() || request.has_rounds()).then(|| models::report_of(&path, model.projector())).flatten();
    if let Some(report) = report.as_ref().filter(|_| request.has_pictures()) {
        pictures::fit(runner, model, &report.vision, &mut request, has_new_picture).await?;
    }
    // The request for the prompt refuses tools that the template cannot take.
    let takes_tools = !tools.is_empty() || report.is_none_or(|report| report.tools);
    if let Some(warning) = request.offer_tools(tools.to_vec(), takes_tools) {
        runner.console.report(warning);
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

fn takes_no_tools(model: &Model) -> Diagnostic {
    let message = "This model cannot use tools: its chat template has no place for them, or its server says so.";
    let hint = "Choose a model that takes tools, as `sconce inspect MODEL` shows, or leave --allow-tool out.";
    Diagnostic::new(Code::ToolsUnsupported, model.label(), message, hint)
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
