//! The [`Engine`], which takes each request from its start to its outcome.

mod bench;
mod cache_file;
mod limits;
mod load;
mod logits;
mod measure_tools;
mod read_ahead;
mod sampling_defaults;
mod score;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use sconce_protocol::{Code, Diagnostic, Event, FinishReason, Outcome, ReplyOptions, Request, Sampling};

use self::read_ahead::ReadAhead;
use crate::generate;
use crate::job::{Abort, Control, Job, invalid};
use crate::model::{MemoryGauge, Sequence};
use crate::text::{ChatFormat, unencodable};

/// Owns at most one loaded model, and runs requests on it one at a time.
#[derive(Default)]
pub struct Engine {
    loaded: Option<Loaded>,
    memory_gauge: Option<MemoryGauge>,
    read_ahead: ReadAhead,
}

impl Engine {
    /// Creates an engine with no model loaded.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates an engine that calls `available` before its KV cache grows, and ends the request with `memory-short` if
    /// too little memory is left.
    ///
    /// `available` returns the bytes that this process could still take, with mapped weights counted as free, or `None`
    /// if that is not known.
    pub fn with_memory_gauge(available: fn() -> Option<u64>) -> Self {
        Self { memory_gauge: Some(available), ..Self::default() }
    }

    /// Runs `request` to its end on this thread, and returns its outcome.
    ///
    /// `emit` receives every event except [`Event::Finished`], whose outcome is the return value. A panic inside the
    /// engine is caught, and reported as an `internal-error` diagnostic.
    pub fn run(&mut self, request: Request, control: &Control, mut emit: impl FnMut(Event)) -> Outcome {
        let mut job = Job { control, emit: &mut emit };
        let result = catch_unwind(AssertUnwindSafe(|| self.dispatch(request, &mut job))).unwrap_or_else(|panic| {
            // The step that panicked may have left the KV cache half written.
            if let Some(loaded) = &mut self.loaded {
                loaded.sequence.rewind(0);
            }
            Err(internal_error(&*panic).into())
        });
        if let Some(loaded) = &self.loaded {
            job.report_all(loaded.sequence.network().backend.new_fallbacks());
        }
        match result {
            Ok(outcome) => outcome,
            Err(Abort::Cancelled) => Outcome::Cancelled,
            Err(Abort::Failed(diagnostics)) => {
                job.report_all(diagnostics);
                Outcome::Failed
            }
        }
    }

    fn dispatch(&mut self, request: Request, job: &mut Job<'_>) -> Result<Outcome, Abort> {
        if let Some(loaded) = &mut self.loaded {
            if uses_own_cache(&request) && !loaded.parked.switch_to_own(&mut loaded.sequence, job) {
                self.read_ahead.cache_replaced();
            }
            loaded.sequence.use_head(!matches!(request, Request::Score { .. } | Request::Bench(_)));
        }
        let loaded = self.loaded.as_mut().ok_or_else(|| invalid("model", "No model is loaded.", "Load a model first."));
        let read_ahead = &mut self.read_ahead;
        match request {
            Request::Load { path, options } => {
                let outcome = load::load(self, &path, &options, job)?;
                self.read_ahead = ReadAhead::default();
                Ok(outcome)
            }
            Request::Check { path, options } => load::check(&path, &options, job),
            Request::Prompt { path, messages, options } => load::prompt(&path, &messages, &options, job),
            Request::Reply { messages, options } => loaded?
                .generate(read_ahead, &options, job, |model, job| generate::reply(model, &messages, &options, job)),
            Request::Complete { prompt, options } => loaded?
                .generate(read_ahead, &options, job, |model, job| generate::complete(model, prompt, &options, job)),
            Request::ReadAhead(unsent) => loaded?.with_weights(job, |loaded, job| read_ahead.run(loaded, unsent, job)),
            Request::Score { input, chunk } => {
                loaded?.with_weights(job, |loaded, job| score::score(loaded, input, chunk, job))
            }
            Request::Bench(plan) => {
                loaded?.with_weights(job, |loaded, job| bench::bench(&mut loaded.sequence, &plan, job))
            }
            Request::Count { text } => {
                let encoding = loaded?.chat()?.tokenizer.encode_plain(&text).map_err(unencodable)?;
                Ok(Outcome::Counted { tokens: encoding.tokens.len() })
            }
            Request::CountEach { texts } => {
                let tokenizer = &loaded?.chat()?.tokenizer;
                let mut tokens = Vec::new();
                for text in texts {
                    job.unless_cancelled()?;
                    tokens.push(tokenizer.encode_plain(&text).map_err(unencodable)?.tokens.len());
                }
                Ok(Outcome::CountedEach { tokens })
            }
            Request::MeasurePictures { pictures, detail } => {
                let chat = loaded?.chat()?;
                let mut sizes = Vec::new();
                for picture in pictures {
                    job.unless_cancelled()?;
                    sizes.push(chat.measure(&picture, detail)?);
                }
                Ok(Outcome::MeasuredPictures { sizes })
            }
            Request::MeasureTools { tools } => measure_tools::measure_tools(loaded?.chat()?, &tools, job),
            Request::SaveCache { path, limit_bytes } => {
                let loaded = loaded?;
                read_ahead.drop_unsent(&mut loaded.sequence);
                Ok(cache_file::save(loaded, &path, limit_bytes, job))
            }
            Request::RestoreCache { path } => {
                let outcome = cache_file::restore(loaded?, &path, job)?;
                if matches!(outcome, Outcome::CacheRestored { tokens: 1.. }) {
                    read_ahead.cache_replaced();
                }
                Ok(outcome)
            }
            _ => Err(invalid("request", "This engine does not know the request.", "Update sconce-engine.")),
        }
    }
}

fn uses_own_cache(request: &Request) -> bool {
    match request {
        Request::Reply { options, .. } | Request::Complete { options, .. } => !options.shared_cache,
        Request::ReadAhead(_) | Request::Score { .. } | Request::Bench(_) => true,
        Request::SaveCache { .. } | Request::RestoreCache { .. } => true,
        _ => false,
    }
}

/// The model that an engine has loaded.
struct Loaded {
    sequence: Sequence,
    parked: generate::ParkedCaches,
    drafters: generate::Drafters,
    trie: generate::TokenTrie,
    /// It is absent if the model cannot see.
    picture_encoder: Option<generate::PictureEncoder>,
    /// An error if the model has no tokenizer. Such a model can still score token ids and run a benchmark.
    chat: Result<ChatFormat, Diagnostic>,
    /// The sampler defaults of a reply, as the load report gives them.
    sampling: Sampling,
    /// The identity that a saved cache must have to be restored.
    identity: cache_file::Identity,
}

impl Loaded {
    fn chat(&self) -> Result<&ChatFormat, Diagnostic> {
        self.chat.as_ref().map_err(Diagnostic::clone)
    }

    /// Runs a reply or a completion. What has been read ahead concerns only the engine's own cache.
    fn generate(
        &mut self,
        read_ahead: &mut ReadAhead,
        options: &ReplyOptions,
        job: &mut Job<'_>,
        generate: impl FnOnce(generate::Model<'_>, &mut Job<'_>) -> Result<Outcome, Abort>,
    ) -> Result<Outcome, Abort> {
        let run = |loaded: &mut Self, job: &mut Job<'_>| {
            let model = generate::Model {
                sequence: &mut loaded.sequence,
                parked: &mut loaded.parked,
                drafters: &mut loaded.drafters,
                trie: &loaded.trie,
                picture_encoder: loaded.picture_encoder.as_mut(),
                chat: loaded.chat.as_ref().map_err(Diagnostic::clone)?,
                defaults: &loaded.sampling,
            };
            generate(model, job)
        };
        if options.shared_cache {
            return self.with_weights(job, run);
        }
        self.with_weights(job, |loaded, job| read_ahead.around_reply(loaded, options, job, run))
    }

    /// Runs `work` only if the model's files are as they were at load, and fails it if they changed meanwhile.
    fn with_weights(
        &mut self,
        job: &mut Job<'_>,
        work: impl FnOnce(&mut Self, &mut Job<'_>) -> Result<Outcome, Abort>,
    ) -> Result<Outcome, Abort> {
        self.sequence.check_files()?;
        let control = job.control;
        let mut is_reported = false;
        let mut emit = |event: Event| {
            is_reported |= matches!(&event, Event::Diagnostic(it) if it.code == Code::ModelChanged);
            job.send(event);
        };
        let result = work(self, &mut Job { control, emit: &mut emit });
        let Err(changed) = self.sequence.check_files() else { return result };
        let Ok(Outcome::Replied { usage, .. }) = result else { return Err(changed.into()) };
        if !is_reported {
            job.report(changed);
        }
        Ok(Outcome::Replied { finish_reason: FinishReason::Error, usage })
    }
}

fn internal_error(panic: &(dyn Any + Send)) -> Diagnostic {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    let message = format!("The engine failed: {}", text.unwrap_or("no reason was given"));
    let hint = "This is a bug in sconce. Please report it, with the model.";
    Diagnostic::new(Code::InternalError, "engine", message, hint)
}
