//! How calls and their results look. Folded, each takes two rows.

use ratatui::style::Style;
use sconce_protocol::{BrokenCall, ToolCall};
use sconce_session::{CallResult, CallStatus};

use crate::arguments;
use crate::format::plural;
use crate::text::{Sheet, Span, fit};
use crate::theme::{ColorRole, Theme};

/// How many rows of a call show while the model writes it, and of a broken call while it is folded.
const TAIL_ROWS: usize = 4;

pub(super) struct CallStyle<'a> {
    pub theme: &'a Theme,
    pub unfolded: bool,
    pub fold_key: &'a str,
}

/// How far a call has come.
#[derive(Clone, Copy)]
pub(super) enum Standing<'a> {
    /// The reply goes on, and the call has not had its turn.
    Waiting,
    NotRun,
    Running,
    Ended(&'a CallResult),
}

impl CallStyle<'_> {
    /// Adds a call. The sheet's source gets the same text whether it is folded or not.
    pub fn call(&self, sheet: &mut Sheet, call: &ToolCall, standing: Standing) {
        let (theme, muted) = (self.theme, self.theme.style(ColorRole::Muted));
        let name = Span::verbatim(&call.name, Style::new().bold(), sheet.record(&call.name));
        let gist = if self.unfolded { String::new() } else { arguments::gist(&call.arguments, sheet.width) };
        self.title(sheet, vec![name, Span::new(format!("  {gist}"), muted)]);
        arguments::lay_out(sheet, theme, &call.arguments, self.unfolded);

        let (mark, role, text) = match standing {
            Standing::Waiting => ("waiting", ColorRole::Muted, ""),
            Standing::NotRun => ("not run", ColorRole::Warning, ""),
            Standing::Running => ("running…", ColorRole::Accent, ""),
            Standing::Ended(CallResult { status, text }) => match status {
                CallStatus::Done if text.trim().is_empty() => ("done, with no result", ColorRole::Muted, ""),
                CallStatus::Done => ("", ColorRole::Muted, text.as_str()),
                CallStatus::Failed => ("failed", ColorRole::Error, text.as_str()),
                CallStatus::Cancelled => ("stopped", ColorRole::Warning, text.as_str()),
                CallStatus::Refused => ("refused", ColorRole::Warning, ""),
                CallStatus::Started => ("interrupted: it may have run", ColorRole::Warning, ""),
            },
        };
        let text = text.trim_end();
        let start = sheet.record(text);
        let mut outcome = vec![Span::new("  ╰ ", theme.style(ColorRole::Border)), Span::new(mark, theme.style(role))];
        let (lines, separator) = (text.lines().count(), if mark.is_empty() { "" } else { " · " });
        if self.unfolded && lines > 0 {
            outcome[0].text = "  ├ ".to_owned();
            outcome.push(Span::new(format!("{separator}result, {}", plural(lines, "line")), muted));
            sheet.label(&outcome, &[]);
            return arguments::block(sheet, theme, text, start, |_| muted);
        }
        if lines > 0 {
            let size = if lines > 1 { format!("{} · ", plural(lines, "line")) } else { String::new() };
            let words = text.split_whitespace().flat_map(|word| word.chars().chain([' '])).take(sheet.width);
            outcome.push(Span::new(format!("{separator}{size}{}", words.collect::<String>().trim_end()), muted));
        }
        sheet.label(&outcome, &[]);
    }

    /// Adds the end of the call that the model is writing.
    pub fn streaming(&self, sheet: &mut Sheet, text: &str) {
        let (accent, muted) = (self.theme.style(ColorRole::Accent), self.theme.style(ColorRole::Muted));
        sheet.label(&[Span::new("▾ ", accent), Span::new("Writing a call…", muted)], &[]);
        self.tail(sheet, text, false);
    }

    /// Adds a call that was never run. Its reason is left out if a diagnostic gives it.
    pub fn broken(&self, sheet: &mut Sheet, broken: &BrokenCall, with_reason: bool) {
        self.title(sheet, vec![Span::new("Broken call, not run", self.theme.style(ColorRole::Warning))]);
        self.tail(sheet, &broken.text, self.unfolded);
        if with_reason {
            sheet.text(Span::gap(2), &broken.reason, self.theme.style(ColorRole::Muted));
        }
    }

    fn title(&self, sheet: &mut Sheet, mut spans: Vec<Span>) {
        spans.insert(0, Span::new(if self.unfolded { "▾ " } else { "▸ " }, self.theme.style(ColorRole::Accent)));
        let key = Span::new(self.fold_key, self.theme.style(ColorRole::Muted));
        // In a narrow terminal, the call needs the room more than the hint does.
        let room = if sheet.width < 60 { sheet.width } else { sheet.width.saturating_sub(key.width() + 2) };
        sheet.label(&fit(&spans, room).spans, &[key]);
    }

    /// Adds the last rows of `text`, or all of them if it shows `whole`.
    fn tail(&self, sheet: &mut Sheet, text: &str, whole: bool) {
        let text = text.trim();
        let (start, first) = (sheet.record(text), sheet.rows.len());
        // Skipping whole rows' worth of bytes keeps a long line from shifting with every token.
        let step = TAIL_ROWS * sheet.width * 4;
        let skipped = if whole { 0 } else { text.floor_char_boundary((text.len() / step).saturating_sub(1) * step) };
        arguments::block(sheet, self.theme, &text[skipped..], start + skipped, |_| self.theme.style(ColorRole::Muted));
        if !whole {
            sheet.rows.drain(first..sheet.rows.len().saturating_sub(TAIL_ROWS).max(first));
        }
    }
}
