//! The page of `/code`, which lists the code blocks of every reply, to copy or save.

use crossterm::event::KeyEvent;
use ratatui::style::Style;
use sconce_protocol::FinishReason;
use sconce_session::{Id, Turn};

use super::{Page, column, field_row, list_row, moved};
use crate::editor::Editor;
use crate::format::plural;
use crate::markdown::code_blocks;
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

const PREVIEW_LINES: usize = 20;

#[derive(Clone)]
pub(crate) struct Snippet {
    language: String,
    /// The code, without its last line break.
    pub code: String,
    /// Whether the reply broke off in or after this block.
    pub may_be_cut: bool,
}

impl Snippet {
    /// The code blocks of a turn's answer. An answer that obeys a schema is one block.
    pub fn all_in(turn: &Turn) -> Vec<Self> {
        let is_whole = turn.reply.as_ref().is_none_or(|reply| reply.finish_reason == Some(FinishReason::Stop));
        match turn.message.content.trim() {
            json if !json.is_empty() && turn.reply.as_ref().is_some_and(|reply| reply.schema.is_some()) => {
                vec![Self { language: "json".to_owned(), code: json.to_owned(), may_be_cut: !is_whole }]
            }
            _ => Self::in_markdown(&turn.message.content, is_whole),
        }
    }

    fn in_markdown(text: &str, is_whole: bool) -> Vec<Self> {
        let blocks = code_blocks(text).into_iter().map(|block| {
            let code = block.text.trim_end_matches(['\r', '\n']).to_owned();
            let may_be_cut = !is_whole && text.trim_end().ends_with(code.lines().last().unwrap_or("").trim_end());
            Self { language: block.language, code, may_be_cut }
        });
        blocks.collect()
    }
}

pub(crate) struct CodeList {
    /// Each block, with the number of its reply.
    snippets: Vec<(usize, Snippet)>,
    chosen: usize,
    /// The name of the file to save to, while it is being typed.
    pub file_name: Option<Editor>,
}

impl CodeList {
    /// Lists the blocks of `path`, unless there are none. The choice starts in the turn `from`, or else at the end.
    pub fn new(path: &[&Turn], from: Option<Id>) -> Option<Self> {
        let (mut snippets, mut chosen) = (Vec::new(), usize::MAX);
        for (number, turn) in (1..).zip(path.iter().filter(|turn| turn.is_reply())) {
            if from.is_some() && (Some(turn.id) == from || turn.parent == from) {
                chosen = snippets.len();
            }
            let earlier = turn.rounds.iter().flat_map(|round| Snippet::in_markdown(&round.message.content, true));
            snippets.extend(earlier.chain(Snippet::all_in(turn)).map(|snippet| (number, snippet)));
        }
        Some(Self { chosen: chosen.min(snippets.len().checked_sub(1)?), snippets, file_name: None })
    }

    pub fn chosen(&self) -> &Snippet {
        &self.snippets[self.chosen].1
    }

    pub fn step(&mut self, key: KeyEvent) {
        self.chosen = moved(self.chosen, key, self.snippets.len());
    }

    pub fn page(&self, theme: &Theme, width: usize) -> Page {
        let muted = theme.style(ColorRole::Muted);
        let start = |line: &str| line.chars().take(width).collect::<String>();
        let (mut body, mut details) = (Sheet::new(width), Sheet::new(width));
        for (index, (reply, snippet)) in self.snippets.iter().enumerate() {
            let first_line = snippet.code.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or_default();
            let mut spans = column(Span::new(format!("reply {reply}"), muted), 10);
            spans.extend(column(Span::new(&snippet.language, theme.style(ColorRole::Code)), 11));
            spans.extend(column(Span::new(plural(snippet.code.lines().count(), "line"), muted), 11));
            spans.push(Span::new(start(first_line), Style::new()));
            body.push(list_row(theme, spans, index == self.chosen, width));
        }
        for line in self.chosen().code.lines().take(PREVIEW_LINES) {
            details.label(&[Span::gap(2), Span::new(start(line), Style::new())], &[]);
        }
        let keys = match self.file_name {
            Some(_) => "Enter save · Esc back",
            None => "↑↓ move · Enter copy · s save to a file · Esc close",
        };
        let field = self.file_name.as_ref().map(|name| field_row(theme, name, "The file to save it to", width));
        let aside = plural(self.snippets.len(), "block");
        Page { title: "Code", aside, field, body, focus: self.chosen, details, keys, ..Page::default() }
    }
}
