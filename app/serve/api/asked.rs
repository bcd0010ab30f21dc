//! What a request asks for, in whichever API, and how that becomes the engine's request.

use sconce_protocol::{Code, Diagnostic, LoadReport, Message, RawPrompt, Request, Tool, ToolChoice};
use sconce_session::{ReplyRequest, Settings};
use serde_json::Value;

use crate::models::Model;
use crate::worker::LoadedModel;

#[derive(Default)]
pub struct Asked {
    pub messages: Vec<Message>,
    /// The text that is continued without a chat template, in place of `messages`.
    pub prompt: Option<RawPrompt>,
    /// The request's own settings, which win over the model's.
    pub settings: Settings,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub single_call: bool,
    pub schema: Option<Value>,
    pub continue_last: bool,
    /// How many of the likeliest tokens go with each token, if logprobs are wanted.
    pub top_logprobs: Option<usize>,
    /// Whether the prompt's tokens are only counted.
    pub only_count: bool,
    pub warnings: Vec<Diagnostic>,
}

impl Asked {
    fn reply_request(&mut self, model: &Model) -> ReplyRequest {
        // An effort asks for reasoning, also of a model whose own settings turn that off.
        self.settings.think = self.settings.think.or(self.settings.reasoning_effort.map(|_| true));
        let mut request = ReplyRequest::new(std::mem::take(&mut self.messages), &self.settings.or(&model.settings()));
        let options = &mut request.options;
        options.tools = std::mem::take(&mut self.tools);
        options.tool_choice = self.tool_choice.clone();
        options.single_call = self.single_call;
        options.schema = self.schema.take();
        options.continue_last = self.continue_last;
        options.token_probabilities = self.top_logprobs.is_some();
        options.alternatives = self.top_logprobs;
        options.refuse_overflow = true;
        options.shared_cache = true;
        request
    }

    /// The request for the reply, and the warnings that go with it.
    pub fn into_request(mut self, loaded: &LoadedModel) -> (Request, Vec<Diagnostic>) {
        let mut request = self.reply_request(&loaded.model);
        self.warnings.extend(unheeded_reasoning(&self.settings, &loaded.report));
        // If tools are offered to a model that takes none, the engine refuses them.
        if request.options.tools.is_empty() {
            self.warnings.extend(request.offer_tools(Vec::new(), loaded.report.tools));
        }
        let request = match self.prompt {
            Some(prompt) => Request::Complete { prompt, options: request.options },
            None => request.into(),
        };
        (request, self.warnings)
    }

    /// The request that renders the prompt, which needs no loaded model.
    pub fn into_count(mut self, model: &Model) -> Request {
        let ReplyRequest { messages, mut options, .. } = self.reply_request(model);
        options.renderer = model.modelfile.renderer.clone();
        options.projector = model.projector().path;
        Request::Prompt { path: model.path().unwrap_or_default(), messages, options }
    }
}

/// Warns of a wish about reasoning that the model has no means to follow. Agents send one to every model.
fn unheeded_reasoning(settings: &Settings, report: &LoadReport) -> Option<Diagnostic> {
    let has_effort = settings.reasoning_effort.is_some() && settings.think != Some(false);
    let message = if !report.reasons && (has_effort || settings.think == Some(true)) {
        "This model does not reason."
    } else if has_effort && !report.reasoning_effort {
        "This model has no levels of effort, so it reasons as long as it likes."
    } else {
        return None;
    };
    Some(Diagnostic::new(Code::SettingIgnored, "reasoning", message, "Leave it out, or choose another model."))
}
