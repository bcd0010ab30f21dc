//! The page of `/tools`, which lists the servers and their tools, and switches them.

use std::collections::{BTreeSet, HashMap};

use crossterm::event::KeyEvent;
use ratatui::style::Style;
use sconce_protocol::Tool;
use sconce_session::{BYTES_PER_TOKEN, ServerState, ServerTool, ToolServer, tool_bytes};

use super::viewer::Viewer;
use super::{Page, column, list_row, moved};
use crate::format::{count, dotted, plural};
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

const WIDEST_NAME: usize = 36;
/// The columns for a state or a cost. `~1,234 tokens` fills them.
const COST_WIDTH: usize = 13;

const EXAMPLE: &str = r#"{"mcpServers": {
  "time": {"command": "uvx", "args": ["mcp-server-time"]},
  "docs": {"url": "https://example.com/mcp"}
}}"#;

/// What the loaded model's prompt spends on tools, in tokens.
#[derive(Default)]
pub(crate) struct ToolCosts {
    pub by_name: HashMap<String, usize>,
    /// The template's instructions, which are there as soon as any tool is.
    pub overhead: usize,
}

impl ToolCosts {
    /// Spells the cost of these tools and `extra` tokens. It is marked as an estimate unless each has been measured.
    fn spell<'a>(&self, tools: impl Iterator<Item = &'a Tool>, extra: usize) -> String {
        let (mut tokens, mut is_estimate) = (extra, false);
        for tool in tools {
            let measured = self.by_name.get(&tool.name).copied();
            is_estimate |= measured.is_none();
            tokens += measured.unwrap_or_else(|| tool_bytes(tool).div_ceil(BYTES_PER_TOKEN));
        }
        format!("{}{}", if is_estimate { "~" } else { "" }, plural(tokens, "token"))
    }
}

/// What the page shows.
pub(crate) struct ToolFacts<'a> {
    pub servers: &'a [ToolServer],
    pub costs: &'a ToolCosts,
    /// The path of `mcp.json`.
    pub file: &'a str,
    /// The tools of which the user has allowed some or all calls for this conversation.
    pub allowed: BTreeSet<&'a str>,
    /// Why the loaded model is offered no tools, if it is not.
    pub problem: Option<String>,
}

#[derive(Clone, Copy)]
enum Entry<'a> {
    Server(&'a ToolServer),
    Tool(&'a ToolServer, &'a ServerTool),
    /// The last row, which explains `mcp.json`.
    Guide,
}

/// The names of an entry's server and tool. Unlike an index, they keep their meaning while servers start and stop.
type Place = (Option<String>, Option<String>);

impl Entry<'_> {
    fn place(self) -> Place {
        match self {
            Self::Server(server) => (Some(server.name.clone()), None),
            Self::Tool(server, it) => (Some(server.name.clone()), Some(it.tool.name.clone())),
            Self::Guide => (None, None),
        }
    }
}

fn entries(servers: &[ToolServer]) -> Vec<Entry<'_>> {
    let mut entries = Vec::new();
    for server in servers {
        entries.push(Entry::Server(server));
        if server.state == ServerState::Ready {
            entries.extend(server.tools.iter().map(|tool| Entry::Tool(server, tool)));
        }
    }
    entries.push(Entry::Guide);
    entries
}

#[derive(Default)]
pub(crate) struct ToolList {
    /// The chosen entry. It is unset until a key moves from the first.
    chosen: Option<Place>,
    pub opened: Option<Viewer>,
}

impl ToolList {
    /// The index of the chosen entry, or of its server if the tool is gone.
    fn index(&self, entries: &[Entry]) -> usize {
        let Some(chosen) = &self.chosen else { return 0 };
        let exact = entries.iter().position(|entry| entry.place() == *chosen);
        exact.or_else(|| entries.iter().position(|entry| entry.place().0 == chosen.0)).unwrap_or(0)
    }

    pub fn key(&mut self, key: KeyEvent, servers: &[ToolServer]) {
        let entries = entries(servers);
        match &mut self.opened {
            Some(viewer) => viewer.key(key),
            None => self.chosen = Some(entries[moved(self.index(&entries), key, entries.len())].place()),
        }
    }

    /// The name of the chosen server or tool, and whether switching it turns it on.
    pub fn switch(&self, servers: &[ToolServer]) -> Option<(String, bool)> {
        let entries = entries(servers);
        match entries[self.index(&entries)] {
            Entry::Server(server) => Some((server.name.clone(), server.state == ServerState::Off)),
            Entry::Tool(_, it) => Some((it.tool.name.clone(), !it.is_on)),
            Entry::Guide => None,
        }
    }

    pub fn open(&mut self, servers: &[ToolServer], file: &str) {
        let entries = entries(servers);
        let whole = |tool: &Tool| format!("{}\n\n{}\n\n{:#}", tool.name, tool.description, tool.parameters);
        self.opened = Some(Viewer::new(match entries[self.index(&entries)] {
            Entry::Server(server) => {
                let tools = server.tools.iter().map(|it| whole(&it.tool));
                let head = format!("{}\n\n{}", server.name, about(server));
                std::iter::once(head).chain(tools).collect::<Vec<_>>().join("\n\n")
            }
            Entry::Tool(_, it) => whole(&it.tool),
            Entry::Guide => format!("{}\n\n{EXAMPLE}", guide(file)),
        }));
    }

    pub fn page(&mut self, theme: &Theme, width: usize, height: usize, facts: &ToolFacts) -> Page {
        if let Some(viewer) = &mut self.opened {
            let (body, aside) = viewer.view(width, height);
            return Page {
                title: "Tools", aside, body, keys: "↑↓ scroll · PgDn page · Esc back", ..Page::default()
            };
        }
        let muted = theme.style(ColorRole::Muted);
        let entries = entries(facts.servers);
        let chosen = self.index(&entries);
        let widest = entries.iter().map(|entry| label(theme, *entry).iter().map(Span::width).sum()).max().unwrap_or(0);
        let name_width = widest.min(WIDEST_NAME).min(width - COST_WIDTH - 3);
        let mut body = Sheet::new(width);
        for (index, entry) in entries.iter().enumerate() {
            if index.abs_diff(chosen) > height {
                body.blank();
                continue;
            }
            let [mark, name] = label(theme, *entry);
            let mut spans = column(name, name_width - mark.width());
            spans.insert(0, mark);
            let state = state(theme, *entry, facts.costs);
            spans.push(Span::new(format!(" {:>COST_WIDTH$}", state.text), state.style));
            if width >= name_width + COST_WIDTH + 20 {
                let about = match entry {
                    Entry::Server(server) => &server.origin,
                    Entry::Tool(_, it) => &it.tool.description,
                    Entry::Guide => "",
                };
                spans.push(Span::new(format!("  {}", start_of(about, width)), muted));
            }
            body.push(list_row(theme, spans, index == chosen, width));
        }
        if facts.servers.iter().all(|server| server.state == ServerState::Off) {
            let welcome = "Nothing is on, so the model can only talk. With tools it can read your files, edit them, \
                           run commands or use MCP servers. Space switches the marked row on, and each call asks you \
                           first.";
            body.blank();
            body.text(Span::gap(2), welcome, Style::new());
        }

        let mut details = Sheet::new(width);
        if let Some(problem) = &facts.problem {
            details.text(Span::new("! ", theme.style(ColorRole::Warning).bold()), problem, Style::new());
        }
        match entries[chosen] {
            Entry::Server(server) => details.text(Span::default(), &about(server), Style::new()),
            Entry::Tool(_, it) => {
                details.text(Span::default(), &start_of(&it.tool.description, 8 * width), Style::new())
            }
            Entry::Guide => {
                details.text(Span::default(), &guide(facts.file), Style::new());
                details.text(Span::default(), EXAMPLE, theme.style(ColorRole::Code));
            }
        }
        let offered = ToolServer::offered(facts.servers);
        let aside = match offered.len() {
            0 => "none is on".to_owned(),
            on => dotted([format!("{} on", count(on)), facts.costs.spell(offered.iter(), facts.costs.overhead)]),
        };
        let allowed = Vec::from_iter(facts.allowed.iter().copied()).join(", ");
        let banner = (!allowed.is_empty()).then(|| format!("Allowed in this conversation: calls of {allowed}"));
        let keys = match (width, banner.is_some()) {
            (78.., true) => "Space switch · Enter details · r reload · f forget allowed calls · Esc close",
            (70.., false) => "Space switch · Enter details · r reload mcp.json, restart · Esc close",
            (_, true) => "Space switch · f forget · r reload · Enter details · Esc close",
            (_, false) => "Space switch · r reload · Enter details · Esc close",
        };
        Page { title: "Tools", aside, banner, body, focus: chosen, details, keys, ..Page::default() }
    }
}

/// An entry's check box and name.
fn label(theme: &Theme, entry: Entry) -> [Span; 2] {
    let check = |indent: &str, is_on: bool| match is_on {
        true => Span::new(format!("{indent}[x] "), theme.style(ColorRole::Success)),
        false => Span::new(format!("{indent}[ ] "), theme.style(ColorRole::Muted)),
    };
    match entry {
        Entry::Server(it) => [check("", it.state != ServerState::Off), Span::new(&it.name, Style::new().bold())],
        Entry::Tool(_, it) => [check("  ", it.is_on), Span::new(&it.tool.name, Style::new())],
        Entry::Guide => {
            [Span::new(" +  ", theme.style(ColorRole::Accent)), Span::new("Add an MCP server", Style::new())]
        }
    }
}

/// An entry's cost, or the state of a server that has none.
fn state(theme: &Theme, entry: Entry, costs: &ToolCosts) -> Span {
    let (text, role) = match entry {
        Entry::Server(server) => match server.state {
            ServerState::Off => ("off".to_owned(), ColorRole::Muted),
            ServerState::Starting => ("starting…".to_owned(), ColorRole::Accent),
            ServerState::Failed(_) => ("failed".to_owned(), ColorRole::Error),
            ServerState::Ready => {
                (costs.spell(server.tools.iter().filter(|it| it.is_on).map(|it| &it.tool), 0), ColorRole::Text)
            }
        },
        Entry::Tool(_, it) => (costs.spell(std::iter::once(&it.tool), 0), ColorRole::Muted),
        Entry::Guide => (String::new(), ColorRole::Muted),
    };
    Span::new(text, theme.style(role))
}

fn about(server: &ToolServer) -> String {
    match &server.state {
        ServerState::Failed(reason) => format!("{}\nr starts it again: {}", reason.trim_end(), server.origin),
        _ if server.tools.is_empty() => server.origin.clone(),
        _ => {
            let names: Vec<&str> = server.tools.iter().map(|it| it.tool.name.as_str()).collect();
            format!("{}\n{}: {}", server.origin, plural(names.len(), "tool"), names.join(", "))
        }
    }
}

fn guide(file: &str) -> String {
    format!("Write servers like these in {file}, and press r here.")
}

/// The first words of a text on one line, with at most `most` characters.
fn start_of(text: &str, most: usize) -> String {
    text.split_whitespace().flat_map(|word| word.chars().chain([' '])).take(most).collect()
}
