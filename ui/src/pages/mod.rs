//! The screens that take the transcript's place, and the frame that they share.

mod attachments;
mod code;
mod comparison;
mod last_reply;
mod pager;
mod picker;
mod resume;
mod themes;
mod tokens;
mod tools;
mod viewer;

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Style;

pub(crate) use self::attachments::AttachmentList;
pub(crate) use self::code::{CodeList, Snippet};
pub(crate) use self::comparison::Comparison;
pub(crate) use self::last_reply::LastReply;
pub(crate) use self::pager::{Pager, Topic, diagnostics, help};
pub(crate) use self::picker::{Choice, Picker, verdict_span};
pub(crate) use self::resume::Resume;
pub(crate) use self::themes::themes;
pub(crate) use self::tokens::TokenCursor;
pub(crate) use self::tools::{ToolCosts, ToolFacts, ToolList};
use crate::Placement;
use crate::editor::Editor;
use crate::text::{Row, Sheet, Span, fit};
use crate::theme::{ColorRole, Theme};

const PAGE_STEP: isize = 10;

#[derive(Default)]
pub(crate) struct Page {
    title: &'static str,
    /// The text beside the title.
    aside: String,
    /// A line to type in, and its cursor's column.
    field: Option<(Row, usize)>,
    /// A line that stays above the body when that scrolls.
    banner: Option<String>,
    body: Sheet,
    /// The row of the body to keep in view.
    focus: usize,
    /// The details of the chosen row.
    details: Sheet,
    keys: &'static str,
    /// Why the last key did nothing. It takes the place of the keys.
    pub problem: Option<String>,
}

impl Page {
    /// The rows around the body of a page with no field and no details.
    const FRAME_ROWS: usize = 4;

    pub fn draw(self, frame: &mut Frame, theme: &Theme) -> Vec<Placement> {
        let area = frame.area();
        let (width, height) = (usize::from(area.width), usize::from(area.height));
        let mut sheet = Sheet::new(width);
        let title = Span::new(self.title, theme.style(ColorRole::Accent).bold());
        sheet.label(&[title], &[Span::new(self.aside, theme.style(ColorRole::Muted))]);
        let cursor = self.field.map(|(row, column)| {
            sheet.push(row);
            (column, 1)
        });
        sheet.push(rule(theme, width));
        if let Some(banner) = self.banner {
            sheet.label(&[Span::gap(2), Span::new(banner, Style::new())], &[]);
        }

        let mut foot = Sheet::new(width);
        if !self.details.rows.is_empty() {
            foot.push(rule(theme, width));
            foot.rows.extend(self.details.rows.into_iter().take(if height < 16 { 1 } else { height / 3 }));
        }
        foot.push(rule(theme, width));
        match self.problem {
            Some(problem) => foot.label(&[Span::new(format!("× {problem}"), theme.style(ColorRole::Error))], &[]),
            None => foot.push(keys_row(theme, self.keys, width)),
        }

        let room = height - sheet.rows.len() - foot.rows.len();
        let first = (self.focus + 1 + room / 4).saturating_sub(room).min(self.body.rows.len().saturating_sub(room));
        let body = self.body.rows.into_iter().skip(first).chain(std::iter::repeat_with(Default::default));
        sheet.rows.extend(body.take(room).chain(foot.rows));
        paint(frame, area, &sheet, cursor)
    }
}

/// Paints a sheet into `area`, and returns where its pictures go. `cursor` is a column and a row of the sheet.
pub(crate) fn paint(frame: &mut Frame, area: Rect, sheet: &Sheet, cursor: Option<(usize, usize)>) -> Vec<Placement> {
    let mut placements = Vec::new();
    for (line, row) in sheet.rows.iter().enumerate() {
        row.paint(frame.buffer_mut(), area, line, &mut placements);
    }
    if let Some((column, line)) = cursor.filter(|(_, line)| *line < usize::from(area.height)) {
        frame.set_cursor_position((area.x + (column as u16).min(area.width - 1), area.y + line as u16));
    }
    placements
}

pub(crate) fn rule(theme: &Theme, width: usize) -> Row {
    Row::new(vec![Span::new("─".repeat(width), theme.style(ColorRole::Border))])
}

/// A rule with words near each end.
pub(crate) fn titled_rule(theme: &Theme, left: Span, right: Span, width: usize) -> Row {
    let border = theme.style(ColorRole::Border);
    let between = Span::new("─".repeat(width.saturating_sub(left.width() + right.width() + 4)), border);
    fit(&[Span::new("──", border), left, between, right, Span::new("──", border)], width)
}

/// A row of hints such as `Enter load · Esc close`, with the keys standing out.
pub(crate) fn keys_row(theme: &Theme, keys: &str, width: usize) -> Row {
    let muted = theme.style(ColorRole::Muted);
    let hints = keys.split(" · ").filter_map(|hint| hint.split_once(' '));
    let hints = hints.map(|(key, action)| vec![Span::new(key, Style::new()), Span::new(format!(" {action}"), muted)]);
    fit(&hints.collect::<Vec<_>>().join(&Span::new(" · ", muted)), width)
}

pub(crate) fn list_row(theme: &Theme, mut spans: Vec<Span>, chosen: bool, width: usize) -> Row {
    spans.insert(0, if chosen { Span::new("› ", theme.style(ColorRole::Accent)) } else { Span::gap(2) });
    fit(&spans, width).filled(if chosen { theme.chosen() } else { Style::new() })
}

/// The row of a one-line editor that holds its cursor, and the cursor's column.
pub(crate) fn field_row(theme: &Theme, editor: &Editor, placeholder: &str, width: usize) -> (Row, usize) {
    let mut layout = editor.lay_out(width - 3, Style::new());
    let mut row = layout.rows.swap_remove(layout.line);
    if editor.is_empty() {
        row = fit(&[Span::new(placeholder, theme.style(ColorRole::Muted))], width - 2);
    }
    row.spans.insert(0, Span::new("› ", theme.style(ColorRole::Accent).bold()));
    (row, layout.column + 2)
}

/// Returns `span`, cut or padded to `width`.
fn column(span: Span, width: usize) -> Vec<Span> {
    let mut row = fit(&[span], width);
    row.spans.push(Span::gap(width.saturating_sub(row.width())));
    row.spans
}

/// How far a key moves in a list.
pub(crate) fn list_step(key: KeyEvent) -> Option<isize> {
    match (key.code, key.modifiers) {
        (KeyCode::Up, _) | (KeyCode::Char('p'), KeyModifiers::CONTROL) => Some(-1),
        (KeyCode::Down, _) | (KeyCode::Char('n'), KeyModifiers::CONTROL) => Some(1),
        (KeyCode::PageUp, _) => Some(-PAGE_STEP),
        (KeyCode::PageDown, _) => Some(PAGE_STEP),
        _ => None,
    }
}

/// The index that `key` moves to in a list of `length` items.
pub(crate) fn moved(index: usize, key: KeyEvent, length: usize) -> usize {
    let target = match key.code {
        KeyCode::Home => 0,
        KeyCode::End => length,
        _ => index.saturating_add_signed(list_step(key).unwrap_or(0)),
    };
    target.min(length.saturating_sub(1))
}
