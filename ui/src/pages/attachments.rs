//! The page of `/attachments`, which lists a message's attachments and opens each as the model reads it.

use crossterm::event::KeyEvent;
use ratatui::style::Style;
use sconce_session::{Attachment, Id};

use super::viewer::Viewer;
use super::{Page, column, list_row, moved};
use crate::format::{dotted, plural};
use crate::text::{Row, Sheet, Span};
use crate::theme::{ColorRole, Theme};

const SIZE_WIDTH: usize = 16;
const WIDEST_NAME: usize = 70;

#[derive(Default)]
pub(crate) struct AttachmentList {
    /// The message that was sent with the attachments. It is unset for those of the next message.
    pub turn: Option<Id>,
    pub chosen: usize,
    pub opened: Option<Viewer>,
}

impl AttachmentList {
    pub fn open(&mut self, files: &[Attachment]) {
        self.opened = files.get(self.chosen).map(|file| Viewer::new(file.for_model().trim_end().to_owned()));
    }

    pub fn key(&mut self, key: KeyEvent, files: &[Attachment]) {
        match &mut self.opened {
            Some(viewer) => viewer.key(key),
            None => self.chosen = moved(self.chosen, key, files.len()),
        }
    }

    pub fn page(&mut self, theme: &Theme, width: usize, height: usize, files: &[Attachment]) -> Page {
        let muted = theme.style(ColorRole::Muted);
        if let Some(viewer) = &mut self.opened {
            let (body, share) = viewer.view(width, height);
            let aside = dotted([files.get(self.chosen).map(Attachment::size).unwrap_or_default(), share]);
            let keys = "↑↓ scroll · PgDn page · Esc back";
            return Page { title: "As the model reads it", aside, body, keys, ..Page::default() };
        }
        let (mut body, mut details) = (Sheet::new(width), Sheet::new(width));
        for (index, file) in files.iter().enumerate() {
            if index.abs_diff(self.chosen) > height {
                body.push(Row::default());
                continue;
            }
            let mut spans = column(Span::new(file.label(), Style::new()), (width - SIZE_WIDTH - 3).min(WIDEST_NAME));
            spans.push(Span::new(format!(" {:>SIZE_WIDTH$}", file.size()), muted));
            body.push(list_row(theme, spans, index == self.chosen, width));
        }
        if let Some(file) = files.get(self.chosen) {
            let facts = [&file.path, &file.document, &file.ending].map(|fact| fact.clone().unwrap_or_default());
            details.label(&[Span::new(dotted(facts), muted)], &[]);
        }
        let tokens: Option<usize> = files.iter().map(|file| file.tokens).sum();
        let aside =
            dotted([plural(files.len(), "attachment"), tokens.map(|it| plural(it, "token")).unwrap_or_default()]);
        let (title, keys) = match self.turn {
            Some(_) => ("Sent attachments", "↑↓ move · Enter open · Esc close"),
            None => ("Attachments", "↑↓ move · Enter open · d remove · Esc close"),
        };
        Page { title, aside, body, focus: self.chosen, details, keys, ..Page::default() }
    }
}
