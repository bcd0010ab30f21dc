//! Switches models: finds one, asks before a download, and follows the load.

use sconce_protocol::{Code, Diagnostic, Event, LoadReport, Outcome, Progress, Stage};
use sconce_session::settings::NO_DRAFT;
use sconce_session::{CompilerOffer, ModelEntry, ModelInfo, Settings};

use super::compiler::CompilerQuestion;
use super::focus::{Focus, Question};
use super::{Chat, Job};
use crate::cards::LoadedModel;
use crate::pages::Picker;
use crate::transcript::Content;
use crate::{Effect, Time};

#[derive(Default)]
pub(super) struct Load {
    pub info: ModelInfo,
    /// The settings of the load, which become the conversation's if it succeeds.
    settings: Settings,
    /// The draft model that was chosen for another model, and is left out of this load.
    left_draft: Option<String>,
    /// Whether the draft model in `settings` was chosen for this very model.
    has_own_draft: bool,
    /// The same two facts about the adapter.
    left_adapter: Option<String>,
    has_own_adapter: bool,
    /// The conversation's model, and the settings with nothing left behind. The typed name may yet resolve to it.
    if_same: Option<Box<(String, Settings)>>,
    download: bool,
    /// Whether the model is the loaded one, which is loaded again once its `mmproj` file has been downloaded.
    pub for_projector: bool,
    /// The float model and the format, while the model to load is a quantized copy that has yet to be written.
    pub quantizing: Option<(String, String)>,
    /// The download that would let this load use the GPU.
    pub compiler_offer: Option<CompilerOffer>,
    /// Whether NVIDIA's compiler has yet to be downloaded for this load.
    fetching_compiler: bool,
    restore_cache: bool,
    /// Whether the model answers the last message again once it is loaded.
    pub then_retry: bool,
    /// The picker in which the model was chosen, to go back to if the model cannot be had.
    picker: Option<Picker>,
    diagnostics: Vec<Diagnostic>,
    pub progress: Option<Progress>,
    /// When the download or the quantizing was first seen, and how far it was then.
    pub first_seen: Option<(Time, u64)>,
}

impl Load {
    pub fn new(name: String, settings: Settings) -> Self {
        Self { info: ModelInfo { label: name.clone(), name, ..ModelInfo::default() }, settings, ..Self::default() }
    }

    pub fn restoring_cache(self) -> Self {
        Self { restore_cache: true, ..self }
    }

    pub fn for_projector(info: ModelInfo, settings: Settings) -> Self {
        Self { info, settings, for_projector: true, ..Self::default() }
    }

    pub fn then_retrying(self) -> Self {
        Self { then_retry: true, ..self }
    }

    pub fn with_own_draft(self, has_own_draft: bool) -> Self {
        Self { has_own_draft, ..self }
    }

    pub fn quantized_from(self, source: String, format: String) -> Self {
        Self { quantizing: Some((source, format)), ..self }
    }

    pub fn with_own_adapter(self, has_own_adapter: bool) -> Self {
        Self { has_own_adapter, ..self }
    }

    pub fn chosen_in(self, picker: Picker) -> Self {
        Self { picker: Some(picker), ..self }
    }

    /// The question whether to download the compiler and to repeat this load, if that would help.
    fn compiler_question(&mut self) -> Option<CompilerQuestion> {
        let offer = self.compiler_offer.take()?;
        let again = Self::new(self.info.name.clone(), self.settings.clone());
        let again = Self { info: self.info.clone(), fetching_compiler: true, ..again };
        Some(CompilerQuestion::new(offer, again.with_own_draft(true).with_own_adapter(true)))
    }
}

impl Chat {
    pub(super) fn load(&mut self, mut load: Load) {
        let old_model = self.transcript.header().model.clone().filter(|old| *old != load.info.name);
        let (is_other_model, whole) = (old_model.is_some(), load.settings.clone());
        // An adapter would fit any model of the same sizes, and spoil its answers.
        if is_other_model && !load.has_own_adapter && load.settings.lora.is_some() {
            load.left_adapter = load.settings.adapter().map(str::to_owned);
            load.settings.lora = None;
        }
        // A draft model suits one vocabulary, so it stays with the model that it was chosen for.
        if is_other_model
            && !load.has_own_draft
            && let Some(draft) = load.settings.draft.take()
        {
            load.left_draft = Some(draft).filter(|draft| draft != NO_DRAFT);
        }
        load.if_same = old_model.filter(|_| whole != load.settings).map(|name| Box::new((name, whole)));
        let (name, settings) = (load.info.name.clone(), load.settings.clone());
        self.effects.push(match load.quantizing.clone() {
            Some((name, format)) => Effect::Quantize { name, format, settings },
            None if load.fetching_compiler => Effect::FetchCompiler { name, settings },
            None if load.for_projector => Effect::FetchProjector { name, settings, download: load.download },
            None => Effect::Load { name, settings, download: load.download, if_same: load.if_same.clone() },
        });
        self.job = Some(Job::Load(Box::new(load)));
    }

    pub(super) fn open_picker(&mut self, picker: Picker) {
        self.effects.push(Effect::ListModels(self.transcript.header().settings.clone()));
        self.focus = Focus::Picker(Box::new(picker));
    }

    pub(super) fn with_picker(&mut self, change: impl FnOnce(&mut Picker)) {
        if let Focus::Picker(picker) = &mut self.focus {
            change(picker);
        }
    }

    pub(super) fn resolved(&mut self, info: ModelInfo) {
        if let Some(Job::Load(load)) = &mut self.job {
            if let Some(same) = load.if_same.take().filter(|same| same.0 == info.name && load.quantizing.is_none()) {
                (load.settings, load.left_draft, load.left_adapter) = (same.1, None, None);
            }
            load.info = info;
            if load.quantizing.take().is_some() || std::mem::take(&mut load.fetching_compiler) {
                load.progress = None;
            }
        }
    }

    pub(super) fn offer(&mut self, entry: ModelEntry) {
        if let Some(Job::Load(load)) = self.job.take_if(|job| matches!(job, Job::Load(_))) {
            self.focus = Focus::Ask(Question::Download(Box::new(entry), load));
        }
    }

    pub(super) fn answer_offer(&mut self, load: Load, accepted: bool) {
        if accepted {
            return self.load(Load { download: true, ..load });
        }
        if load.for_projector && load.then_retry {
            return self.retry_with_what_is_seen();
        }
        self.return_to_composer(None);
        if let Some(picker) = load.picker {
            self.open_picker(picker);
        }
    }

    pub(super) fn load_event(&mut self, mut load: Box<Load>, event: Event) {
        match event {
            Event::Progress(progress) => {
                match progress.stage {
                    Stage::Downloading | Stage::Quantizing => {
                        load.first_seen = load.first_seen.or(Some((self.now, progress.done)))
                    }
                    // The engine has just let go of the old model.
                    Stage::Loading => (self.model, self.cache_changed) = (None, false),
                    _ => {}
                }
                load.progress = Some(progress);
            }
            Event::Diagnostic(diagnostic) => load.diagnostics.push(diagnostic),
            Event::Finished(Outcome::Loaded(report)) => {
                let question = load.compiler_question();
                self.loaded(*load, *report);
                return self.ask_about_compiler(question);
            }
            Event::Finished(Outcome::Cancelled) => return self.load_stopped(&load),
            Event::Finished(_) => {
                let question = load.compiler_question();
                self.load_failed(*load);
                return self.ask_about_compiler(question);
            }
            Event::Reasoning(_) | Event::Text(_) | Event::Call(_) | Event::Token(_) | Event::Unread(_) => {}
        }
        self.job = Some(Job::Load(load));
    }

    fn loaded(&mut self, load: Load, report: LoadReport) {
        let header = self.transcript.header_mut();
        let is_other_model = header.model.replace(load.info.name.clone()).is_some_and(|old| old != load.info.name);
        header.settings = load.settings;
        // A relative path would not find the draft model again from another folder, or from `models.toml`.
        if let (Some(chosen), Some(full_name)) = (&mut header.settings.draft, &load.info.draft) {
            chosen.clone_from(full_name);
        }
        header.settings.lora.clone_from(&load.info.lora);
        // `--lora` is for the first model alone. A conversation that is reopened later keeps its own adapter.
        self.flags.lora = None;
        if self.flags.draft.is_some() && self.flags_model.is_none() {
            self.flags.draft.clone_from(&header.settings.draft);
            self.flags_model = Some(load.info.name.clone());
        }
        if load.restore_cache && load.info.server.is_none() {
            self.effects.push(Effect::RestoreCache(header.id));
        }
        self.effects.push(Effect::RememberModel(load.info.name.clone()));
        let model = LoadedModel { info: load.info, report };
        self.transcript.push(Content::Loaded(Box::new(model.clone()), load.diagnostics.clone()));
        if let Some(draft) = load.left_draft.filter(|draft| model.info.draft.as_ref() != Some(draft)) {
            self.note(format!("The draft model {draft} was left behind. /set draft MODEL chooses one for this model."));
        }
        if let Some(adapter) = load.left_adapter {
            self.note(format!("The adapter {adapter} was left behind. /set lora PATH chooses one for this model."));
        }
        self.model = Some(model);
        self.tools.model_changed();
        // Mistakes in the user's files are still there, and so are the faults of their tools.
        self.diagnostics
            .retain(|it| matches!(it.code, Code::SettingsInvalid | Code::ToolServerFailed | Code::ToolIgnored));
        self.diagnostics.extend(load.diagnostics);
        self.load_diagnostics = self.diagnostics.len();
        self.adopt_system_prompt(is_other_model);
        self.see_with_new_model();
        self.completion.models = None;
        self.cache_changed = false;
        self.save(None);
        if load.then_retry && !self.is_stopping {
            if load.for_projector {
                return self.retry_with_what_is_seen();
            }
            let retried = self.retry();
            self.flash_error(retried);
        }
    }

    fn load_stopped(&mut self, load: &Load) {
        let (label, left) = (&load.info.label, self.model_left());
        match load.progress {
            _ if load.quantizing.is_some() => self.note(format!("Stopped writing {label}. {left}")),
            _ if load.fetching_compiler => self.note(format!("Stopped downloading NVIDIA's compiler. {left}")),
            Some(Progress { stage: Stage::Downloading, .. }) if load.for_projector => {
                self.note(format!("Stopped downloading the mmproj file; it resumes with the next picture. {left}"));
            }
            Some(Progress { stage: Stage::Downloading, .. }) => {
                self.note(format!("Stopped downloading {label}; it resumes when you choose it again. {left}"));
            }
            _ => self.note(format!("Stopped loading {label}. {left}")),
        }
        self.return_to_composer(None);
    }

    fn load_failed(&mut self, load: Load) {
        let Load { info, diagnostics, picker, first_seen, quantizing, for_projector, then_retry, .. } = load;
        if for_projector && then_retry && self.model.is_some() && !self.is_stopping {
            // That there is no such file to download, as for a model from elsewhere, is no failure of the retry.
            self.report(diagnostics.into_iter().filter(|it| it.code != Code::ModelNotFound).collect());
            return self.retry_with_what_is_seen();
        }
        let not_had = diagnostics.iter().find(|one| matches!(one.code, Code::DownloadFailed | Code::ModelNotFound));
        // The picker must not take keys that were meant for the composer.
        let is_typing = !self.composer.is_empty() || !matches!(self.focus, Focus::Composer);
        if let (Some(cause), Some(mut picker), false) = (not_had, picker, is_typing) {
            picker.problem = Some(cause.clone());
            // A download that began can be resumed.
            if first_seen.is_none() {
                picker.pass_over(&info.name);
            }
            self.open_picker(picker);
        }
        self.diagnostics.extend_from_slice(&diagnostics);
        let verb = match quantizing {
            Some(_) => "write",
            None if load.fetching_compiler => "get NVIDIA's compiler for",
            None if for_projector => "get the mmproj file of",
            None => "load",
        };
        let headline = format!("Could not {verb} {}. {}", info.label, self.model_left());
        self.transcript.push(Content::Refusal(headline, diagnostics));
        // A message waits for the file, and another model may be able to answer it.
        if for_projector && self.is_blind() && !self.queue.is_empty() {
            return self.find_seeing_model();
        }
        self.return_to_composer(None);
    }

    fn model_left(&self) -> String {
        match &self.model {
            Some(model) => format!("{} stays loaded.", model.info.label),
            None => "No model is loaded.".to_owned(),
        }
    }
}
