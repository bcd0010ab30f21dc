//! The page of `/attachments`, which lists a message's attachments and opens each as the model reads it.

use crossterm::event::KeyEvent;
use ratatui::style::Style;
use sconce_session::{Attachment, Id};

use super::viewer::Viewer;
use super::{Page, column, list_row, moved};
use crate::format::{dotted, plural};
use crate::text::{Row, Sheet, Span};
use crate::theme::{ColorRole, Theme};
use crate::thumbnail;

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

    pub fn page(&mut self, theme: &Theme, width: usize, height: usize, files: &[Attachment], thumbnails: bool) -> Page {
        let muted = theme.style(ColorRole::Muted);
        if let Some(file) = files.get(self.chosen).filter(|file| self.opened.is_some() && file.picture.is_some()) {
            return picture_page(file, width, height, thumbnails);
        }
        if let Some(viewer) = &mut self.opened {
            let (body, share) = viewer.view(width, height);
            let aside = dotted([files.get(self.chosen).map(Attachment::size).unwrap_or_default(), share]);
            let keys = "↑↓ scroll · PgDn page · Esc back";
            return Page { title: "As the model reads it", aside, body, keys, ..Page::default() };
        }
        let (mut body, mut details) = (Sheet::new(width), Sheet::new(width));
        let sizes = files.iter().filter(|file| file.picture.is_some()).map(|file| file.size().chars().count());
        let size_width = sizes.max().unwrap_or(0).min(width * 2 / 3).max(SIZE_WIDTH);
        for (index, file) in files.iter().enumerate() {
            if index.abs_diff(self.chosen) > height {
                body.push(Row::default());
                continue;
            }
            let mut spans = column(Span::new(file.label(), Style::new()), (width - size_width - 3).min(WIDEST_NAME));
            spans.push(Span::new(format!(" {:>size_width$}", file.size()), muted));
            body.push(list_row(theme, spans, index == self.chosen, width));
        }
        if let Some(file) = files.get(self.chosen) {
            let format = file.picture.as_ref().map(|picture| picture.format.clone());
            let facts =
                [&file.path, &file.document, &file.ending, &format].map(|fact| fact.clone().unwrap_or_default());
            details.label(&[Span::new(dotted(facts), muted)], &[]);
        }
        let tokens: Option<usize> = files.iter().map(Attachment::counted_tokens).sum();
        let aside =
            dotted([plural(files.len(), "attachment"), tokens.map(|it| plural(it, "token")).unwrap_or_default()]);
        let (title, keys) = match self.turn {
            Some(_) => ("Sent attachments", "↑↓ move · Enter open · Esc close"),
            None => ("Attachments", "↑↓ move · Enter open · d remove · Esc close"),
        };
        Page { title, aside, body, focus: self.chosen, details, keys, ..Page::default() }
    }
}

/// Shows a picture as large as the page allows.
fn picture_page(file: &Attachment, width: usize, height: usize, thumbnails: bool) -> Page {
    let mut body = Sheet::new(width);
    body.label(&[Span::gap(2), Span::new(file.label(), Style::new())], &[]);
    if thumbnails {
        let lines = thumbnail::lay_out(std::slice::from_ref(file), width, (width, height - Page::FRAME_ROWS - 1));
        body.rows.extend(lines.into_iter().flatten().map(Into::into));
    }
    Page { title: "Picture", aside: file.size(), body, keys: "Esc back", ..Page::default() }
}
