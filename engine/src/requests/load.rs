//! The requests that open a model's files.

use std::path::Path;
use std::time::Instant;

use sconce_protocol::{Code, Diagnostic, LoadOptions, LoadReport, Message, Outcome, ReplyOptions, Stage, format_bytes};

use super::cache_file::Identity;
use super::{Engine, Loaded, sampling_defaults};
use crate::checkpoint::{Checkpoint, Source};
use crate::generate::Drafters;
use crate::generate::ParkedCaches;
use crate::generate::window::{Conversation, MAX_COUNTED_BYTES};
use crate::job::{Abort, Job, invalid};
use crate::load::{Plan, Sight, Started};
use crate::text::{ChatFormat, Prompt};

/// Reports every problem that headers and small files can show, and not only the first. A model without a tokenizer
/// has no chat format.
fn examine(path: &Path, options: &LoadOptions, job: &mut Job<'_>) -> Result<(Plan, Option<ChatFormat>), Abort> {
    let advice = options.advised_sampling.check();
    advice.map_err(|reason| invalid("advised_sampling", format!("{reason}."), "Choose a value in range."))?;
    let checkpoint = Checkpoint::open(path).map_err(Abort::Failed)?;
    let mut found = Vec::new();
    let plan = Plan::new(&checkpoint, options, &mut found);
    // The adapter in the model's own folder is not ignored if it is the one that was named.
    if options.adapter.as_deref().is_some_and(|adapter| is_in_folder(adapter, path)) {
        found.retain(|it| it.code != Code::AdapterIgnored);
    }
    let chat = ChatFormat::with_renderer(checkpoint.source(), options.renderer.as_deref(), &mut found)
        .map_err(|error| found.push(error));
    let (Some(mut plan), Ok(mut chat)) = (plan, chat) else { return Err(Abort::Failed(found)) };
    found.extend(plan.prepare_pictures(chat.as_mut()));
    job.report_all(found);
    if let Some(chat) = &chat {
        plan.check_draft_vocabulary(&chat.tokenizer)?;
    }
    if chat.is_none() {
        job.report(no_tokenizer(Code::TokenizerMissing, path));
    }
    Ok((plan, chat))
}

/// Whether `path` is `folder` itself, or a file in it.
fn is_in_folder(path: &Path, folder: &Path) -> bool {
    let own = if path.is_dir() { path.to_owned() } else { Path::new(".").join(path).with_file_name("") };
    own.canonicalize().is_ok_and(|own| folder.canonicalize().is_ok_and(|folder| own == folder))
}

/// Adds what the chat template can do and the sampler defaults to a report.
fn describe_chat(report: &mut LoadReport, chat: Option<&ChatFormat>, options: &LoadOptions) {
    if let Some(chat) = chat {
        chat.describe(report);
        sampling_defaults::describe(report, &chat.generation.sampling, &options.advised_sampling);
    }
}

fn no_tokenizer(code: Code, path: &Path) -> Diagnostic {
    let message =
        "The model has no tokenizer. It can score token ids and be measured, but it cannot read or write text.";
    let hint = "Put the model's tokenizer.json in its folder, or use a GGUF that has a vocabulary.";
    Diagnostic::new(code, path.display().to_string(), message, hint)
}

pub fn check(path: &Path, options: &LoadOptions, job: &mut Job<'_>) -> Result<Outcome, Abort> {
    let (plan, chat) = examine(path, options, job)?;
    let mut report = plan.report();
    describe_chat(&mut report, chat.as_ref(), options);
    Ok(Outcome::Loaded(Box::new(report)))
}

pub fn load(engine: &mut Engine, path: &Path, options: &LoadOptions, job: &mut Job<'_>) -> Result<Outcome, Abort> {
    let start = Instant::now();
    let (plan, chat) = examine(path, options, job)?;
    job.unless_cancelled()?;
    // Two models may not fit at once. The first progress event tells the caller that the old one is gone.
    engine.loaded = None;
    job.progress(Stage::Loading, 0, plan.report().layers);
    let Started { sequence, mut report, draft, picture_encoder } = plan.load(engine.memory_gauge, job)?;
    let network = sequence.network();
    describe_chat(&mut report, chat.as_ref(), options);
    engine.loaded = Some(Loaded {
        identity: Identity::new(path, &report, network.uses_long_rope).with_head(network, options.draft.as_deref()),
        parked: ParkedCaches::new(&report, options.memory_free),
        drafters: Drafters::new(network, draft),
        trie: Default::default(),
        sequence,
        picture_encoder,
        chat: chat.ok_or_else(|| no_tokenizer(Code::TokenizerUnusable, path)),
        sampling: report.sampling.clone(),
    });
    report.load_ms = start.elapsed().as_millis() as u64;
    Ok(Outcome::Loaded(Box::new(report)))
}

pub fn prompt(path: &Path, messages: &[Message], options: &ReplyOptions, job: &mut Job<'_>) -> Result<Outcome, Abort> {
    let (mut notices, renderer) = (Vec::new(), options.renderer.as_deref());
    // The weights of a folder need not even be there.
    let chat = if path.is_dir() {
        ChatFormat::with_renderer(Source::Folder(path), renderer, &mut notices)
    } else {
        ChatFormat::with_renderer(Checkpoint::open(path).map_err(Abort::Failed)?.source(), renderer, &mut notices)
    };
    job.report_all(notices);
    let Some(mut chat) = chat? else {
        // A folder without a tokenizer may be no model at all.
        Checkpoint::open(path).map_err(Abort::Failed)?;
        return Err(no_tokenizer(Code::TokenizerUnusable, path).into());
    };
    let has_pictures = messages.iter().any(|message| !message.pictures.is_empty());
    if has_pictures || chat.has_unmarked_picture_tokens() {
        match Sight::of(path, options.projector.as_deref()) {
            Ok((mut sight, spec)) => chat.take_pictures(&mut sight, spec.vocabulary),
            Err(faults) if has_pictures => return Err(Abort::Failed(faults)),
            Err(_) => {}
        }
    }
    let prompt = whole_prompt(&chat, messages, options, job)?;
    Ok(Outcome::Prompt { text: prompt.text, tokens: prompt.tokens })
}

/// The prompt of a conversation with no exchange dropped.
pub fn whole_prompt(
    chat: &ChatFormat,
    messages: &[Message],
    options: &ReplyOptions,
    job: &mut Job<'_>,
) -> Result<Prompt, Abort> {
    let conversation = Conversation::new(messages, options)?;
    let rendered = conversation.render(chat, 0)?;
    // Tokenizing cannot be cancelled, and takes some 50 times the text's memory.
    if options.refuse_overflow && rendered.text.len() > MAX_COUNTED_BYTES {
        let message = format!("The prompt has over {}, which is not counted.", format_bytes(MAX_COUNTED_BYTES as u64));
        return Err(Diagnostic::new(Code::ContextExceeded, "context", message, "Shorten the conversation.").into());
    }
    let prompt = chat.encode(rendered)?;
    conversation.report_omissions(chat, 0, job);
    job.report_dropped(prompt.dropped);
    Ok(prompt)
}
