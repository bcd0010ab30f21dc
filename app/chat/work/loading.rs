//! Finds a model by its name, downloads it if the user agrees, and has the worker load it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, Event, LoadOptions};
use sconce_session::{ModelEntry, ModelInfo, Place, Settings};
use sconce_ui::Input;
use tokio::task::spawn_blocking;

use super::{ResultSender, TaskResult, Work};
use crate::abort::Abort;
use crate::load_options::load_options;
use crate::models::hub::{self, HubId};
use crate::models::{self, MemoryBudget, Model, Source, Speeds};
use crate::nvrtc::{self, Download};

impl Work {
    /// `if_same` has the settings to use instead if `name` resolves to the model that it names.
    pub fn load(&mut self, name: &str, settings: &Settings, if_same: Option<&(String, Settings)>, download: bool) {
        self.listing.cancel();
        self.control = Control::default();
        let results = ResultSender(self.sender.clone());
        let catalogue = self.catalogue();
        let model = match catalogue.resolve(name) {
            Ok(model) => model,
            Err(diagnostic) => return results.abort(diagnostic.into()),
        };
        let settings = if_same.filter(|(name, _)| *name == model.name).map_or(settings, |(_, whole)| whole);
        let draft = match catalogue.draft_for(&model, settings) {
            Ok(draft) => draft,
            Err(diagnostic) => return results.abort(diagnostic.into()),
        };
        let adapter = match models::adapter_for(&model, settings) {
            Ok(adapter) => adapter,
            Err(diagnostic) => return results.abort(diagnostic.into()),
        };
        let lora = settings.lora.clone().map(|typed| adapter.as_ref().map_or(typed, |adapter| adapter.name.clone()));
        results.input(Input::Resolved(Box::new(ModelInfo { lora, ..describe(&model, draft.as_ref()) })));
        if let Some(warning) = models::unused_on_server(&model, settings) {
            results.input(Input::Work(Event::Diagnostic(warning)));
        }
        let mut options = load_options(&settings.or(&model.settings()), self.kernels);
        options.draft = draft.and_then(|draft| draft.path());
        options.adapter = adapter.map(|adapter| adapter.path);
        let Some(id) = model.missing().cloned() else {
            return self.start_load(model, options);
        };
        self.download(id.to_string(), move |control, results| {
            fetch(model, &id, catalogue.active_share(&id), options, download, control, results)
        });
    }

    /// Downloads the `mmproj` file of the model `name` and loads the model again, or without `download` offers to.
    pub fn fetch_projector(&mut self, name: String, settings: Settings, download: bool) {
        self.control = Control::default();
        let model = self.catalogue().resolve(&name);
        self.download(name.clone(), move |control, results| {
            let emit = |event| results.input(Input::Work(event));
            let plan = hub::plan_projector(&model?.path().unwrap_or_default(), control, &emit)?;
            if download {
                plan.download(control, &emit)?;
                return Ok(TaskResult::LoadAgain(name, Box::new(settings)));
            }
            let (format, bytes) = (plan.format(), Some(plan.missing_bytes()));
            let offer = ModelEntry { name: plan.id().to_string(), format, bytes, ..ModelEntry::default() };
            Ok(TaskResult::Input(Input::Offer(Box::new(offer))))
        });
    }

    /// Tells the chat what a download of NVRTC would be. It hears of this before the running load ends.
    pub(super) fn offer_compiler(&self) {
        if let Ok(download) = nvrtc::setup().and_then(|setup| Download::for_this_machine(&setup)) {
            ResultSender(self.sender.clone()).input(Input::CompilerOffer(download.offer()));
        }
    }

    /// Downloads NVRTC, and loads the model `name` again.
    pub fn fetch_compiler(&mut self, name: String, settings: Settings) {
        self.control = Control::default();
        self.download("NVRTC".to_owned(), move |control, results| {
            let setup = nvrtc::setup()?;
            // `sconce setup cuda` may have run while the question was open.
            if setup.nvrtc.is_err() {
                Download::for_this_machine(&setup)?.run(control, &|event| results.input(Input::Work(event)))?;
                nvrtc::require_usable()?;
            }
            Ok(TaskResult::LoadAgain(name, Box::new(settings)))
        });
    }

    /// Runs a task that asks a server about `subject`, under the present control.
    fn download(
        &self,
        subject: String,
        task: impl FnOnce(&Control, &ResultSender) -> Result<TaskResult, Abort> + Send + 'static,
    ) {
        let (control, results) = (self.control.clone(), ResultSender(self.sender.clone()));
        spawn_blocking(move || {
            let hint = "This is a bug in sconce; please report it.";
            let panicked =
                |_| Err(Diagnostic::new(Code::InternalError, subject, "The download panicked.", hint).into());
            match catch_unwind(AssertUnwindSafe(|| task(&control, &results))).unwrap_or_else(panicked) {
                Ok(arrival) => results.send(arrival),
                Err(abort) => results.abort(abort),
            }
        });
    }

    pub(super) fn start_load(&mut self, model: Model, options: LoadOptions) {
        self.await_worker(self.worker.load(&model, options));
        self.loading = Some(model);
    }
}

fn describe(model: &Model, draft: Option<&Model>) -> ModelInfo {
    let server = if let Source::Server(server) = &model.source { Some(server.host()) } else { None };
    let draft = draft.map(|draft| draft.name.clone());
    ModelInfo {
        name: model.name.clone(),
        label: model.label().to_owned(),
        server,
        defaults: model.settings(),
        draft,
        lora: None,
    }
}

/// Downloads the model if `download` is set, and otherwise returns the offer to.
fn fetch(
    model: Model,
    id: &HubId,
    active_share: Option<f64>,
    options: LoadOptions,
    download: bool,
    control: &Control,
    results: &ResultSender,
) -> Result<TaskResult, Abort> {
    let emit = |event| results.input(Input::Work(event));
    let plan = hub::plan(id, control, &emit)?;
    if download {
        plan.download(control, &emit)?;
        return Ok(TaskResult::Downloaded(Box::new(model), options));
    }
    let (total, missing) = (plan.total_bytes(), plan.missing_bytes());
    let left = (missing < total - total / 100).then(|| format!("{} left", sconce_session::format::bytes(missing)));
    let substituted = plan.gone_tag().map(|tag| format!("in place of {tag}, which is gone"));
    let budget = MemoryBudget::new(&options);
    let mut offer = ModelEntry {
        name: plan.id().to_string(),
        format: plan.format(),
        bytes: Some(total),
        place: Place::Download,
        verdict: Some(budget.verdict(total)),
        ..ModelEntry::default()
    };
    let speed = Speeds::load(&options, &budget).of_row(&offer, active_share);
    let speed = speed.map(|speed| format!("{} tok/s, estimated", speed.marked()));
    offer.about = substituted.into_iter().chain(left).chain(speed).collect::<Vec<_>>().join(" · ");
    Ok(TaskResult::Input(Input::Offer(Box::new(offer))))
}
