//! The pages that are only read and scrolled: help, diagnostics and `/why`.

use crossterm::event::KeyEvent;
use ratatui::style::Style;
use sconce_protocol::{Diagnostic, Kernels};

use super::{Page, moved};
use crate::cards::{self, LoadedModel};
use crate::command::COMMANDS;
use crate::format::{bytes, count, dotted};
use crate::keymap::Keymap;
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Help,
    Diagnostics,
    Why,
}

pub(crate) struct Pager {
    pub topic: Topic,
    top: usize,
    /// How many values `top` could have when the page was drawn last.
    places: usize,
}

impl Pager {
    pub fn new(topic: Topic) -> Self {
        Self { topic, top: 0, places: usize::MAX }
    }

    pub fn scrolled(self, key: KeyEvent) -> Self {
        Self { top: moved(self.top, key, self.places), ..self }
    }

    pub fn page(&mut self, mut body: Sheet, height: usize) -> Page {
        let (total, room) = (body.rows.len(), height - Page::FRAME_ROWS);
        self.places = total.saturating_sub(room) + 1;
        self.top = self.top.min(self.places - 1);
        body.rows.drain(..self.top);
        let title = match self.topic {
            Topic::Help => "Help",
            Topic::Diagnostics => "Diagnostics",
            Topic::Why => "Where the time went",
        };
        if total <= room {
            return Page { title, body, keys: "Esc close", ..Page::default() };
        }
        let aside = format!("lines {}–{} of {total}", self.top + 1, self.top + room);
        Page { title, aside, body, keys: "↑↓ scroll · PgDn page · Esc close", ..Page::default() }
    }
}

pub(super) fn heading(sheet: &mut Sheet, theme: &Theme, text: &str) {
    if !sheet.rows.is_empty() {
        sheet.blank();
    }
    sheet.label(&[Span::new(text, theme.style(ColorRole::Heading).bold())], &[]);
}

/// Adds names in a column of their own, each with its text wrapped beside it, or under it if there is no room.
pub(super) fn definitions<'a>(sheet: &mut Sheet, style: Style, entries: impl IntoIterator<Item = (&'a str, &'a str)>) {
    let entries: Vec<_> = entries.into_iter().filter(|(_, text)| !text.is_empty()).collect();
    let widest = entries.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    for (name, text) in entries {
        if widest + 4 > sheet.width / 2 {
            sheet.label(&[Span::gap(2), Span::new(name, style)], &[]);
            sheet.text(Span::gap(4), text, Style::new());
        } else {
            sheet.text(Span::new(format!("  {name:<widest$}  "), style), text, Style::new());
        }
    }
}

pub(crate) fn help(theme: &Theme, width: usize, keymap: &Keymap, shift_enter: bool) -> Sheet {
    let bound = keymap.help(shift_enter);
    let fixed = [
        ("Esc", "Close, or stop the work. Twice: edit the last message"),
        ("Ctrl+C", "Stop the work, or clear the draft. Twice: leave"),
        ("Tab", "Complete a command or an @path"),
        ("←, →", "With no draft: other versions of the last exchange"),
        ("Ctrl+A E B F K U W Y", "As in readline, with Alt+B F D; Ctrl+_ undoes"),
        ("Drag", "Select, and copy the source text"),
    ];
    let mut keys: Vec<(&str, &str)> = bound.iter().map(|(keys, about)| (keys.as_str(), *about)).collect();
    // The keys that stop and close follow those that send.
    keys.splice(keys.len().min(2)..keys.len().min(2), fixed[..2].iter().copied());
    keys.extend(&fixed[2..]);
    let usages = COMMANDS.each_ref().map(|spec| format!("/{} {}", spec.name, spec.arguments));
    let mut sheet = Sheet::new(width);
    heading(&mut sheet, theme, "Keys");
    definitions(&mut sheet, theme.style(ColorRole::Code), keys);
    heading(&mut sheet, theme, "Commands");
    let commands = usages.iter().zip(&COMMANDS).map(|(usage, spec)| (usage.as_str(), spec.about));
    definitions(
        &mut sheet,
        theme.style(ColorRole::Code),
        commands.chain([
            ("@PATH", "Attach a file that the message mentions"),
            ("!COMMAND", "Run it in your shell, and attach its output"),
            ("//, !!", "Send a message that starts with / or !"),
        ]),
    );
    sheet
}

pub(crate) fn diagnostics(
    theme: &Theme,
    width: usize,
    model: Option<&LoadedModel>,
    since_load: &[Diagnostic],
) -> Sheet {
    let (mut sheet, muted) = (Sheet::new(width), theme.style(ColorRole::Muted));
    match model {
        Some(model) => {
            cards::load_report(&mut sheet, theme, model);
            definitions(&mut sheet, muted, details(model).iter().map(|(name, text)| (*name, text.as_str())));
        }
        None => sheet.text(Span::default(), "No model is loaded.", muted),
    }
    for diagnostic in since_load {
        sheet.blank();
        cards::diagnostic(&mut sheet, theme, diagnostic, 0);
    }
    if since_load.is_empty() {
        sheet.blank();
        sheet.text(Span::default(), "Nothing to report.", muted);
    }
    sheet
}

/// What the load report in the transcript leaves out.
fn details(model: &LoadedModel) -> Vec<(&'static str, String)> {
    let report = &model.report;
    let mut details = vec![("model", model.info.name.clone())];
    if model.info.server.is_none() {
        let kernels = if report.kernels == Kernels::Reference { "reference" } else { "fast" };
        let reasoning = match (report.reasons, report.reasons_by_default) {
            (false, _) => "no",
            (true, true) => "yes, on by default",
            (true, false) => "yes, off by default",
        };
        let effort = if report.reasoning_effort { ", with low, medium or high effort" } else { "" };
        let (total, working) = (bytes(report.memory.total_bytes()), bytes(report.memory.working_bytes));
        details.extend([
            ("kernels", dotted([kernels.to_owned(), report.instruction_set.clone()])),
            ("memory", format!("{total} with a full context, {working} of it working memory")),
            ("context", format!("{} of the model's {}", count(report.context), count(report.context_limit))),
            ("reasoning", format!("{reasoning}{effort}")),
        ]);
        details.extend(crate::format::division(report).map(|division| ("placed", division)));
    }
    details
}
