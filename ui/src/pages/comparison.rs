//! The page of `/compare`, which shows two versions of a turn side by side.

use std::rc::Rc;

use crossterm::event::{KeyCode, KeyEvent};
use sconce_protocol::ToolCall;
use sconce_session::{Conversation, Id, Turn};

use super::{Page, moved};
use crate::arguments;
use crate::format::{self, dotted, plural};
use crate::markdown::Markdown;
use crate::text::{Highlighter, Row, Sheet, Span, fit};
use crate::theme::{ColorRole, Theme};

/// The rows above the two texts.
const HEAD_ROWS: usize = 3;

pub(crate) struct Comparison {
    versions: Vec<Id>,
    /// The indices of the versions on the left and on the right.
    shown: [usize; 2],
    top: usize,
    /// How many values `top` could have when the page was drawn last.
    places: usize,
}

impl Comparison {
    /// Compares `current` with its neighbour among at least two `versions`.
    pub fn new(versions: &[Id], current: Id) -> Self {
        let right = versions.iter().position(|id| *id == current).unwrap_or(0).max(1);
        Self { versions: versions.to_vec(), shown: [right - 1, right], top: 0, places: 1 }
    }

    /// Handles a key, and returns the version that it chooses, if any.
    pub fn key(&mut self, key: KeyEvent) -> Option<Id> {
        match key.code {
            KeyCode::Char('l') => return Some(self.versions[self.shown[0]]),
            KeyCode::Char('r') => return Some(self.versions[self.shown[1]]),
            KeyCode::Left => self.show_next(0),
            KeyCode::Right => self.show_next(1),
            _ => self.top = moved(self.top, key, self.places),
        }
        None
    }

    /// Shows on one side the next version that the other side does not show.
    fn show_next(&mut self, side: usize) {
        let mut later = (1..=self.versions.len()).map(|step| (self.shown[side] + step) % self.versions.len());
        self.shown[side] = later.find(|index| *index != self.shown[1 - side]).unwrap_or(self.shown[side]);
    }

    pub fn page(
        &mut self,
        theme: &Theme,
        highlighter: &mut Highlighter,
        conversation: &Conversation,
        (width, height): (usize, usize),
    ) -> Page {
        let half = (width - 2) / 2;
        let turns = self.shown.map(|index| conversation.get(self.versions[index]));
        let texts = turns.map(|turn| {
            // The space at which a row breaks may hang over its width.
            let mut markdown = Markdown { theme, highlighter, width: half - 1, offset: 0, copy_labels: false };
            let calls = turn.iter().flat_map(|turn| &turn.rounds).flat_map(|round| &round.message.tool_calls);
            let call = |call: &ToolCall| format!("  ▸ {}  {}", call.name, arguments::gist(&call.arguments, half));
            let call = |it| Rc::new(fit(&[Span::new(call(it), theme.style(ColorRole::Muted))], half - 1));
            let mut rows: Vec<_> = calls.map(call).collect();
            let text = turn.map_or("", |turn| &turn.message.content);
            let is_json = turn.and_then(|turn| turn.reply.as_ref()).is_some_and(|reply| reply.schema.is_some());
            rows.extend(if is_json { markdown.render_json(text) } else { markdown.render(text) });
            let chips = format::chips(turn.map_or(&[], |turn| &turn.attachments));
            let chip = |chip| fit(&[Span::gap(2), Span::new(chip, theme.style(ColorRole::Code))], half - 1);
            rows.extend(chips.into_iter().map(chip).map(Rc::new));
            rows
        });
        let room = height - Page::FRAME_ROWS - HEAD_ROWS;
        let total = texts[0].len().max(texts[1].len());
        self.places = total.saturating_sub(room) + 1;
        self.top = self.top.min(self.places - 1);

        let [left, right] = [0, 1].map(|side| {
            let mut rows = head(theme, turns[side], self.shown[side] + 1, half);
            rows.extend(texts[side].iter().skip(self.top).cloned());
            rows.resize(room + HEAD_ROWS, Rc::default());
            rows
        });
        let mut body = Sheet::new(width);
        for (left, right) in left.iter().zip(&right) {
            let bar = Span::new(" │", theme.style(ColorRole::Border));
            body.push(Row::new([padded(left, half), vec![bar], padded(right, half)].concat()));
        }
        let aside = if total > room {
            format!("lines {}–{} of {total}", self.top + 1, self.top + room)
        } else {
            String::new()
        };
        let keys = match self.versions.len() {
            2 => "l keep left · r keep right · ↑↓ scroll · Esc close",
            _ => "l keep left · r keep right · ←→ other versions · ↑↓ scroll · Esc close",
        };
        Page { title: "Versions", aside, body, keys, ..Page::default() }
    }
}

fn head(theme: &Theme, turn: Option<&Turn>, number: usize, width: usize) -> Vec<Rc<Row>> {
    let name = dotted([format!("Version {number}"), turn.and_then(Turn::author).unwrap_or_default()]);
    let figures = turn.and_then(|turn| turn.reply.as_ref()).map(|reply| {
        let (usage, ending) = (&reply.usage, format::ending(reply.finish_reason).to_owned());
        dotted([ending, plural(usage.completion_tokens, "token"), format::generation_rate(usage).unwrap_or_default()])
    });
    let name = Span::new(name, theme.style(ColorRole::Accent).bold());
    let figures = Span::new(figures.unwrap_or_default(), theme.style(ColorRole::Muted));
    [name, figures, Span::default()].map(|span| Rc::new(fit(&[Span::gap(2), span], width))).to_vec()
}

/// The row's spans, as wide as `width` and with the row's fill under them.
fn padded(row: &Row, width: usize) -> Vec<Span> {
    let mut spans = fit(&row.spans, width).spans;
    spans.push(Span::gap(width.saturating_sub(row.width())));
    spans.into_iter().map(|span| Span { style: row.fill.patch(span.style), ..span }).collect()
}
