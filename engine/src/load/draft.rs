//! Checks and loads the draft model that the user names. A draft that is a head belongs to [`head`](super::head).

use std::path::Path;

use sconce_protocol::{Code, Diagnostic, HintPhrase, LoadOptions, format_bytes};

use super::{Plan, head};
use crate::checkpoint::{Checkpoint, Findings, excerpt};
use crate::family::Spec;
use crate::job::{Abort, Job};
use crate::model::{MemoryGauge, Network, Sequence};
use crate::text::{ChatFormat, Tokenizer};

/// A draft model that has passed the checks of its own files.
pub struct DraftPlan {
    pub plan: Plan,
    pub name: String,
    target_name: String,
    tokenizer: Option<Tokenizer>,
}

/// A draft model on its target's back end.
pub struct LoadedDraft {
    pub name: String,
    pub sequence: Sequence,
}

impl DraftPlan {
    /// The draft model that `options` name for `target`, if they name one that can serve. Faults go to `findings`.
    pub fn find(target: &Checkpoint, spec: &Spec, options: &LoadOptions, findings: &Findings) -> Option<Self> {
        let path = options.draft.as_deref()?;
        let (name, target_name) = (name_of(path), name_of(target.path()));
        let (plan, tokenizer) = match read(path, options) {
            Ok(read) => read?,
            Err(faults) => {
                for mut fault in faults.into_iter().filter(Diagnostic::is_error) {
                    fault.message = format!("The draft model {name} cannot be used. {}", fault.message);
                    findings.add_for(&fault.subject.clone(), fault);
                }
                return None;
            }
        };
        let draft = Self { plan, name, target_name, tokenizer };
        if draft.plan.spec.diffusion.is_some() {
            findings.add(draft.mismatch("it decodes by block diffusion, and not one token after another"));
            return None;
        }
        if spec.diffusion.is_some() {
            let reason = format!("{} decodes by block diffusion, which takes no drafts.", draft.target_name);
            findings.add(unused(&draft.name, &reason, "Load this model without a draft model."));
            return None;
        }
        Some(draft)
    }

    /// The draft model's context beside a target that has this one.
    pub fn context_beside(&self, context: usize) -> usize {
        context.min(self.plan.spec.context_limit)
    }

    /// Requires each id to mean the same to both models. The target's embedding table has so many `rows`.
    pub fn check_vocabulary(&self, target: &Tokenizer, rows: usize) -> Result<(), Diagnostic> {
        let Some(own) = &self.tokenizer else {
            return Err(self.mismatch("it has no tokenizer, so their vocabularies cannot be compared"));
        };
        let own_rows = self.plan.spec.vocabulary;
        for id in 0..rows.max(own_rows) as u32 {
            let (ours, theirs) = (token(own, own_rows, id), token(target, rows, id));
            // Only the larger models of a family may have a row for a control token, such as the one for pictures.
            let is_extra = id as usize >= rows.min(own_rows) && (own.is_control(id) || target.is_control(id));
            if !is_extra && !same_token(ours, theirs) {
                let [ours, theirs] =
                    [ours, theirs].map(|it| it.map_or("unused".into(), |it| excerpt(format!("{it:?}"))));
                let (name, target_name) = (&self.name, &self.target_name);
                let difference = format!("token {id} is {ours} in {name}, and {theirs} in {target_name}");
                return Err(self.mismatch(&format!("their vocabularies differ, as {difference}")));
            }
        }
        Ok(())
    }

    /// The warning for a draft model that does not fit beside a target with this `context`.
    pub fn no_room(&self, context: usize) -> Diagnostic {
        let bytes = format_bytes(self.plan.estimate().beside_another(self.context_beside(context)).total_bytes());
        let reason = format!("The memory of one device does not hold its {bytes} beside all of {}.", self.target_name);
        let hint = format!("Free some memory, or use a smaller draft model or a shorter {}.", HintPhrase::Context);
        unused(&self.name, &reason, &hint)
    }

    /// Loads the draft model beside `target`, whose weights take `target_bytes` of the host's memory. The target runs
    /// without it, so a failure is only a warning.
    pub fn load(
        self,
        target: &Network,
        target_bytes: u64,
        gauge: Option<MemoryGauge>,
        job: &mut Job<'_>,
    ) -> Result<Option<LoadedDraft>, Abort> {
        let context = self.context_beside(target.context);
        let Self { mut plan, name, .. } = self;
        plan.place_beside(context, target_bytes);
        match plan.load_on(&target.backend, gauge, job).and_then(|network| Ok(Sequence::new(network)?)) {
            Ok(sequence) => Ok(Some(LoadedDraft { name, sequence })),
            Err(Abort::Cancelled) => Err(Abort::Cancelled),
            Err(Abort::Failed(causes)) => {
                job.report_all(causes.iter().map(|cause| unused(&name, &cause.message, &cause.hint)));
                Ok(None)
            }
        }
    }

    fn mismatch(&self, reason: &str) -> Diagnostic {
        let message = format!("{} cannot draft for {}: {reason}.", self.name, self.target_name);
        let hint = "Choose a smaller model of the same family as the draft model, or use none.";
        Diagnostic::new(Code::DraftMismatch, &self.name, message, hint)
    }
}

/// Checks the model at `path`, or returns `None` if it is a head. Its warnings are dropped, as it changes no reply.
fn read(path: &Path, options: &LoadOptions) -> Result<Option<(Plan, Option<Tokenizer>)>, Vec<Diagnostic>> {
    let checkpoint = Checkpoint::open(path)?;
    if head::is_head(&checkpoint) {
        return Ok(None);
    }
    let faults = Findings::default();
    let plan = Plan::check(&checkpoint, options, &faults);
    let chat = ChatFormat::load(checkpoint.source(), &mut Vec::new()).map_err(|fault| faults.add(fault));
    match (plan, chat) {
        (Some(plan), Ok(chat)) => Ok(Some((plan, chat.map(|chat| chat.tokenizer)))),
        _ => Err(faults.into_diagnostics()),
    }
}

fn unused(name: &str, reason: &str, hint: &str) -> Diagnostic {
    let message = format!("The draft model {name} is not used, which changes no answer. {reason}");
    Diagnostic::new(Code::DraftUnused, name, message, hint)
}

/// The spelling of `id` in a model with so many `rows`, or `None` for padding. A GGUF spells padding `[PAD<id>]`.
fn token(tokenizer: &Tokenizer, rows: usize, id: u32) -> Option<&str> {
    let spelling = tokenizer.spelling(id);
    let padded_id = spelling.strip_prefix("[PAD").and_then(|rest| rest.strip_suffix(']')?.parse().ok());
    ((id as usize) < rows && !spelling.is_empty() && padded_id != Some(id)).then_some(spelling)
}

/// A GGUF may spell SentencePiece's `▁` as a space.
fn same_token(a: Option<&str>, b: Option<&str>) -> bool {
    a == b || a.zip(b).is_some_and(|(a, b)| a.replace('▁', " ") == b.replace('▁', " "))
}

/// The name of a model's file or folder. In Hugging Face's cache a folder is named for a commit, as in
/// `models--owner--name/snapshots/commit`, so there it is the repository's name.
fn name_of(path: &Path) -> String {
    let mut parts = path.iter().rev().map(|part| part.to_string_lossy());
    match (parts.next(), parts.next(), parts.next()) {
        (_, Some(folder), Some(repository)) if folder == "snapshots" && repository.starts_with("models--") => {
            repository.rsplit("--").next().unwrap_or_default().to_owned()
        }
        (name, ..) => name.unwrap_or_default().into_owned(),
    }
}
