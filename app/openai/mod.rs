//! The client for a model on an OpenAI-compatible server. It answers the engine's requests with the engine's events.

mod body;
mod calls;
mod chunk;
mod pictures;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod reasoning;
mod reply;
mod room;
mod server;
mod signatures;
mod sse;
mod tools;
mod trimming;

use std::cell::RefCell;

use sconce_engine::Control;
use sconce_protocol::{Event, LoadReport, Outcome, Request, Vision};
use sconce_session::{BYTES_PER_TOKEN, tool_bytes};
use serde_json::Value;

pub use server::Server;

use self::body::Dialect;
use self::pictures::PictureUrls;
use self::room::Room;
use self::server::Connection;
use self::signatures::Signatures;
use self::trimming::PromptSize;
use crate::abort::Abort;

pub struct RemoteModel {
    connection: Connection,
    model: String,
    dialect: Dialect,
    /// The model's context in tokens, or zero if the server does not say.
    context: usize,
    /// Whether the server says that the model takes no pictures.
    is_blind: bool,
    /// Whether the model takes tools, which is assumed unless the server says otherwise.
    takes_tools: bool,
    signatures: RefCell<Signatures>,
    picture_urls: RefCell<PictureUrls>,
    prompt_size: RefCell<PromptSize>,
    room: RefCell<Room>,
}

impl RemoteModel {
    /// Asks the server what it serves, so that a wrong address or key shows before the first message.
    pub fn connect(server: &Server, control: &Control) -> Result<Self, Abort> {
        let connection = Connection::new(server)?;
        let listing = connection.models(control)?;
        let served = listing["data"].as_array().map_or(&[][..], Vec::as_slice);
        let ids: Vec<_> = served.iter().filter_map(|model| model["id"].as_str()).collect();
        let model = match (&server.model, ids.as_slice()) {
            (Some(model), _) => model.clone(),
            (None, [only]) => (*only).to_owned(),
            (None, _) => {
                let names = if ids.is_empty() { "none".to_owned() } else { ids[..ids.len().min(20)].join(", ") };
                let problem = format!("Its entry names no model, and the server lists {names}");
                return Err(connection.failed(&problem, "Add `model = \"…\"` to its entry in models.toml.").into());
            }
        };
        let card = served.iter().find(|card| card["id"] == *model).or(served.first()).unwrap_or(&Value::Null);
        let context = card["max_model_len"].as_u64().or(card["meta"]["n_ctx"].as_u64()).unwrap_or(0) as usize;
        let room = RefCell::new(Room::new(context));
        let dialect = Dialect::of(card);
        let listed_as_seeing = pictures::listed_as_seeing(&listing, &model);
        let (sees, takes_tools) = match dialect {
            // Ollama may answer without the pictures that its model cannot see, and only its own API tells.
            Dialect::Ollama => {
                let capabilities = &connection.ollama_details(&model, control)["capabilities"];
                (pictures::holds(capabilities, "vision"), pictures::holds(capabilities, "tools"))
            }
            // llama-server answers without the tools that its template has no place for.
            Dialect::LlamaCpp => (
                listed_as_seeing,
                connection.llama_properties(control)["chat_template_caps"]["supports_tools"].as_bool(),
            ),
            _ if card["id"] == *model => (listed_as_seeing, pictures::holds(&card["supported_parameters"], "tools")),
            _ => (listed_as_seeing, None),
        };
        Ok(Self {
            connection,
            model,
            dialect,
            context,
            is_blind: sees == Some(false),
            takes_tools: takes_tools != Some(false),
            signatures: RefCell::default(),
            picture_urls: RefCell::default(),
            prompt_size: RefCell::default(),
            room,
        })
    }

    pub fn report(&self) -> LoadReport {
        let mut report = LoadReport::default();
        report.architecture = "remote".into();
        report.format.clone_from(&self.model);
        (report.context, report.context_limit) = (self.context, self.context);
        // A server does not say whether its model reasons, so the switch is always passed on.
        (report.reasons, report.reasoning_switch, report.reasoning_effort) = (true, true, true);
        report.vision = if self.is_blind { Vision::None } else { Vision::Ready { bytes: 0 } };
        report.tools = self.takes_tools;
        report
    }

    pub fn run(&self, request: Request, control: &Control, emit: &mut dyn FnMut(Event)) -> Result<Outcome, Abort> {
        match request {
            Request::Reply { messages, options } => reply::run(self, &messages, options, control, emit),
            // The server keeps its own cache and its own tokenizer.
            Request::SaveCache { .. } => Ok(Outcome::CacheSaved { tokens: 0, bytes: 0 }),
            Request::RestoreCache { .. } => Ok(Outcome::CacheRestored { tokens: 0 }),
            Request::ReadAhead(_) => Ok(Outcome::ReadAhead { tokens: 0 }),
            Request::MeasureTools { tools } => {
                let tokens = tools.iter().map(|tool| tool_bytes(tool).div_ceil(BYTES_PER_TOKEN)).collect();
                Ok(Outcome::MeasuredTools { tokens, overhead: 0 })
            }
            Request::Count { .. } | Request::CountEach { .. } | Request::MeasurePictures { .. } => {
                Ok(Outcome::Cancelled)
            }
            _ => Err(self.connection.failed("A server can only reply", "Use a model on this machine.").into()),
        }
    }
}
