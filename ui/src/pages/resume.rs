//! The page of `/resume`, which lists and searches the saved conversations.

use crossterm::event::KeyEvent;
use ratatui::style::Style;
use sconce_protocol::Diagnostic;
use sconce_session::{Id, Summary};

use super::{Page, column, field_row, list_row, list_step, moved};
use crate::editor::Editor;
use crate::format::{age, dotted, plural};
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};
use crate::{Time, cards};

const AGE_WIDTH: usize = 15;
const WIDEST_TITLE: usize = 70;

#[derive(Default)]
pub(crate) struct Resume {
    pub query: Editor,
    found: Vec<Summary>,
    chosen: usize,
    /// The search that `found` answers.
    searched: Option<String>,
    problem: Option<Diagnostic>,
    /// Whether Enter was pressed before the search's answer had come.
    pub opens_when_found: bool,
}

impl Resume {
    pub fn new(query: &str) -> Self {
        let mut resume = Self::default();
        resume.query.paste_words(query);
        resume
    }

    pub fn found(&mut self, words: String, found: Vec<Summary>, problem: Option<Diagnostic>) {
        let was_chosen = self.chosen().map(|summary| summary.id).filter(|_| self.searched.as_ref() == Some(&words));
        self.chosen = found.iter().position(|summary| Some(summary.id) == was_chosen).unwrap_or(0);
        (self.searched, self.found, self.problem) = (Some(words), found, problem);
    }

    /// Whether the list answers what is typed now.
    pub fn is_current(&self) -> bool {
        self.searched.as_deref() == Some(self.query.text())
    }

    pub fn chosen(&self) -> Option<&Summary> {
        self.found.get(self.chosen)
    }

    /// Moves in the list, and returns whether `key` was one that does.
    pub fn key(&mut self, key: KeyEvent) -> bool {
        list_step(key).inspect(|_| self.chosen = moved(self.chosen, key, self.found.len())).is_some()
    }

    pub fn page(&self, theme: &Theme, width: usize, now: Time, open: Id) -> Page {
        let muted = theme.style(ColorRole::Muted);
        let (mut body, mut details) = (Sheet::new(width), Sheet::new(width));
        let nothing = match self.searched.as_deref() {
            None => "Searching…",
            Some(_) if self.problem.is_some() => "The saved conversations could not be read",
            Some("") => "No saved conversations yet",
            Some(_) => "No conversation holds that",
        };
        for (index, summary) in self.found.iter().enumerate() {
            let title = format!("{}{}", summary.title, if summary.id == open { " (open)" } else { "" });
            let mut spans = column(Span::new(title, Style::new()), (width - AGE_WIDTH - 3).min(WIDEST_TITLE));
            let age = age((now.as_secs() as i64).saturating_sub(summary.updated_at));
            spans.push(Span::new(format!(" {age:>AGE_WIDTH$}"), muted));
            body.push(list_row(theme, spans, index == self.chosen, width));
        }
        if let Some(problem) = &self.problem {
            cards::diagnostic(&mut details, theme, problem, 0);
        } else if let Some(summary) = self.chosen() {
            let facts = dotted([plural(summary.turns, "saved message"), summary.model.clone().unwrap_or_default()]);
            details.label(&[Span::new(facts, muted)], &[]);
            let excerpt = summary.excerpt.split_whitespace().collect::<Vec<_>>().join(" ");
            details.label(&[Span::new(excerpt, Style::new())], &[]);
        }
        Page {
            problem: None,
            title: "Conversations",
            aside: if self.is_current() { plural(self.found.len(), "conversation") } else { String::new() },
            field: Some(field_row(theme, &self.query, "Type to search titles and text", width)),
            banner: self.found.is_empty().then(|| nothing.to_owned()),
            body,
            focus: self.chosen,
            details,
            keys: "↑↓ move · Enter open · Ctrl+D delete · Esc close",
        }
    }
}
