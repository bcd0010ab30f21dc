//! The tools that are on, what they cost, what the user has allowed, and the keys of `/tools`.

use std::collections::BTreeMap;

use crossterm::event::{KeyCode, KeyEvent};
use sconce_protocol::{Diagnostic, Tool};
use sconce_session::{CallPreview, ReplyRequest, ServerState, ToolServer};

use super::calling::Phase;
use super::focus::Focus;
use super::{Chat, Job};
use crate::Effect;
use crate::editor::typed_char;
use crate::format::{count, plural};
use crate::pages::{ToolCosts, ToolFacts, ToolList};
use crate::transcript::Content;

#[derive(Default)]
pub(super) struct Tools {
    servers: Vec<ToolServer>,
    /// Whether the first list of servers has yet to come.
    is_unknown: bool,
    /// The path of `mcp.json`.
    file: String,
    /// The tools that are on, and a number that changes whenever they do.
    offered: Vec<Tool>,
    pub revision: usize,
    /// The scope key of each kind of call that the user has allowed for this conversation, with its tool's name.
    pub allowed: BTreeMap<String, String>,
    costs: ToolCosts,
    /// Whether the loaded model has been asked for the costs of the present tools.
    is_measured: bool,
    /// Whether a note has said that the loaded model cannot use tools.
    has_noted_inability: bool,
}

impl Tools {
    pub fn new(file: Option<String>) -> Self {
        Self { is_unknown: file.is_some(), file: file.unwrap_or_default(), ..Self::default() }
    }

    pub fn allows(&self, preview: &CallPreview) -> bool {
        self.allowed.contains_key(&preview.scope_key)
    }

    pub fn origin_of(&self, name: &str) -> String {
        let server = self.servers.iter().find(|server| server.tools.iter().any(|it| it.tool.name == name));
        server.map(|server| server.origin.clone()).unwrap_or_default()
    }

    /// The names of the servers that are starting.
    pub fn starting(&self) -> Vec<String> {
        self.servers.iter().filter(|it| it.state == ServerState::Starting).map(|it| it.name.clone()).collect()
    }

    pub fn failed_count(&self) -> usize {
        self.servers.iter().filter(|server| matches!(server.state, ServerState::Failed(_))).count()
    }

    pub fn facts(&self, problem: Option<String>) -> ToolFacts<'_> {
        let allowed = self.allowed.values().map(String::as_str).collect();
        ToolFacts { servers: &self.servers, costs: &self.costs, file: &self.file, allowed, problem }
    }

    /// Forgets what was known of the last model.
    pub fn model_changed(&mut self) {
        (self.costs, self.is_measured, self.has_noted_inability) = Default::default();
    }
}

impl Chat {
    fn takes_tools(&self) -> bool {
        self.model.as_ref().is_some_and(|model| model.report.tools)
    }

    /// Whether a prompt that is made now would lack tools that are about to come.
    pub(super) fn awaits_servers(&self) -> bool {
        self.takes_tools() && (self.tools.is_unknown || !self.tools.starting().is_empty())
    }

    /// Adds the tools to a request. The result is a warning if the model cannot read the conversation's calls as such.
    pub(super) fn offer_tools(&self, request: &mut ReplyRequest) -> Option<Diagnostic> {
        request.offer_tools(self.tools.offered.clone(), self.takes_tools())
    }

    pub(super) fn servers_changed(&mut self, servers: Vec<ToolServer>) {
        let offered = ToolServer::offered(&servers);
        self.tools.revision += usize::from(offered != self.tools.offered);
        self.tools.is_measured &= servers == self.tools.servers;
        (self.tools.servers, self.tools.offered, self.tools.is_unknown) = (servers, offered, false);
        if let Some(reply) = self.take_reply(|phase| matches!(phase, Phase::Starting)) {
            self.advance(reply);
        }
    }

    /// Says why the loaded model is offered no tools, if it cannot take them.
    pub(super) fn tool_inability(&self) -> Option<String> {
        let model = self.model.as_ref().filter(|model| !model.report.tools)?;
        Some(format!("{} cannot use tools, because its chat template has no place for them.", model.info.label))
    }

    /// Does what follows from a change of tools, model or page: names a model without tools, and asks for the costs.
    pub(super) fn watch_tools(&mut self) {
        if !self.tools.offered.is_empty()
            && !self.tools.has_noted_inability
            && let Some(problem) = self.tool_inability()
        {
            self.tools.has_noted_inability = true;
            self.transcript.push_above_live(Content::Note(format!("{problem} It answers without them.")));
        }
        let can_measure = self.has_local_model() && self.takes_tools() && !matches!(self.job, Some(Job::Load(_)));
        if matches!(self.focus, Focus::Tools(_)) && can_measure && !std::mem::replace(&mut self.tools.is_measured, true)
        {
            let ready = self.tools.servers.iter().filter(|server| server.state == ServerState::Ready);
            let tools: Vec<Tool> = ready.flat_map(|server| &server.tools).map(|it| it.tool.clone()).collect();
            if !tools.is_empty() {
                self.effects.push(Effect::MeasureTools(tools));
            }
        }
    }

    pub(super) fn tools_measured(&mut self, tokens: Vec<(String, usize)>, overhead: usize) {
        self.tools.costs = ToolCosts { by_name: tokens.into_iter().collect(), overhead };
    }

    /// The status line's words for the tools. They are empty if none is on.
    pub(super) fn tools_status(&self) -> Option<String> {
        match self.tools.offered.len() {
            _ if !self.tools.starting().is_empty() => Some("tools starting".to_owned()),
            0 => None,
            _ if !self.takes_tools() => Some("cannot use tools".to_owned()),
            on => Some(plural(on, "tool")),
        }
    }

    pub(super) fn failed_servers(&self) -> Option<String> {
        match self.tools.failed_count() {
            0 => None,
            1 => Some("! 1 server failed".to_owned()),
            failed => Some(format!("! {} servers failed", count(failed))),
        }
    }

    pub(super) fn tools_key(&mut self, mut list: Box<ToolList>, key: KeyEvent) {
        match (list.opened.is_some(), key.code, typed_char(key)) {
            (true, KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q'), _) => list.opened = None,
            (false, KeyCode::Esc, _) | (false, _, Some('q')) => return,
            (false, KeyCode::Enter, _) => list.open(&self.tools.servers, &self.tools.file),
            (false, _, Some(' ')) => {
                let switch = list.switch(&self.tools.servers);
                self.effects.extend(switch.map(|(name, is_on)| Effect::SwitchTool { name, is_on }));
            }
            (_, _, Some('r')) => {
                list.opened = None;
                self.effects.push(Effect::ReloadTools);
            }
            (false, _, Some('f')) if !self.tools.allowed.is_empty() => self.tools.allowed.clear(),
            // A message that is typed here goes on in the composer, so that its spaces switch nothing.
            (false, _, Some(_)) => return self.composer_key(key, None),
            _ => list.key(key, &self.tools.servers),
        }
        self.focus = Focus::Tools(list);
    }
}
