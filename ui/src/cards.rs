//! How load reports, diagnostics and settings look, in the transcript and on pages.

use std::time::Duration;

use ratatui::style::Style;
use sconce_protocol::{Device, Diagnostic, LoadReport, Severity, Vision};
use sconce_session::ModelInfo;

use crate::format::{self, bytes, count, dotted, plural};
use crate::text::{Sheet, Span, fit};
use crate::theme::{ColorRole, Theme};

/// The columns for a setting's value. `unlimited` fills them.
const VALUE_WIDTH: usize = 9;

/// The model that is loaded, or connected to.
#[derive(Clone, Debug)]
pub(crate) struct LoadedModel {
    pub info: ModelInfo,
    pub report: LoadReport,
}

impl LoadedModel {
    /// The device, or the server's address.
    pub fn place(&self) -> String {
        self.info.server.clone().unwrap_or_else(|| format::device(&self.report))
    }

    /// Where the model runs, as `cpu, 8 threads`.
    pub fn hardware(&self) -> String {
        match self.report.threads {
            0 => self.place(),
            _ if self.report.device != Device::Cpu && format::on_cpu(&self.report).is_none() => self.place(),
            threads => format!("{}, {}", self.place(), plural(threads, "thread")),
        }
    }
}

/// The model's family and depth, as `llama, 30 layers`.
pub(crate) fn shape(report: &LoadReport) -> String {
    format!("{}, {}", report.architecture, plural(report.layers, "layer"))
}

pub(crate) fn load_report(sheet: &mut Sheet, theme: &Theme, model: &LoadedModel) {
    let (report, muted) = (&model.report, theme.style(ColorRole::Muted));
    let context = if report.context == 0 { String::new() } else { format!("context {}", count(report.context)) };
    let (verb, facts, resources) = if model.info.server.is_some() {
        ("Connected to ", format!(" · {}", report.format), dotted([model.place(), context]))
    } else {
        let time = format::duration(Duration::from_millis(report.load_ms));
        let memory = &report.memory;
        let memory = format!("weights {} + cache {}", bytes(memory.weights_bytes), bytes(memory.cache_bytes));
        let facts = dotted([format!(" in {time}"), shape(report), report.format.clone()]);
        ("Loaded ", facts, dotted([model.hardware(), memory, context]))
    };
    let name = Span::new(&model.info.label, Style::new().bold());
    let headline = [Span::new(verb, Style::new()), name, Span::new(facts, muted)];
    sheet.styled(Span::new("● ", theme.style(ColorRole::Success)), &headline);
    sheet.text(Span::gap(2), &resources, muted);
    if model.info.server.is_none() && report.vision != Vision::None {
        sheet.text(Span::gap(2), &format!("sees pictures: {}", format::vision(report)), muted);
    }
    if let Some(adapter) = format::adapter(report) {
        sheet.text(Span::gap(2), &format!("adapter: {adapter}"), muted);
    }
    if let Some(drafter) = &report.drafter {
        sheet.text(Span::gap(2), &format!("drafter: {drafter}"), muted);
    }
    if let Some(sampling) = format::sampling(report) {
        sheet.text(Span::gap(2), &format!("by default {sampling}"), muted);
    }
}

/// Shows warnings and errors in full. Notes are only counted if there is a `fold_key` that would unfold them.
pub(crate) fn diagnostics(sheet: &mut Sheet, theme: &Theme, all: &[Diagnostic], indent: usize, fold_key: Option<&str>) {
    let is_shown = |one: &&Diagnostic| fold_key.is_none() || one.severity != Severity::Note;
    let (shown, folded): (Vec<_>, Vec<_>) = all.iter().partition(is_shown);
    for one in shown {
        diagnostic(sheet, theme, one, indent);
    }
    if !folded.is_empty() {
        let codes: Vec<String> = folded.iter().map(|note| note.code.to_string()).collect();
        let summary = format!("▸ {} · {}", plural(folded.len(), "note"), codes.join(", "));
        let muted = theme.style(ColorRole::Muted);
        sheet.label(&[Span::gap(indent), Span::new(summary, muted)], &[Span::new(fold_key.unwrap_or_default(), muted)]);
    }
}

pub(crate) fn diagnostic(sheet: &mut Sheet, theme: &Theme, diagnostic: &Diagnostic, indent: usize) {
    let (symbol, role) = match diagnostic.severity {
        Severity::Note => ("·", ColorRole::Muted),
        Severity::Warning => ("!", ColorRole::Warning),
        Severity::Error => ("×", ColorRole::Error),
    };
    let (style, muted) = (theme.style(role).bold(), theme.style(ColorRole::Muted));
    let mut headline = vec![Span::new(format!("{} {}", diagnostic.severity, diagnostic.code), style)];
    if !diagnostic.subject.is_empty() {
        headline.push(Span::new(format!(" · {}", diagnostic.subject), muted));
    }
    sheet.styled(Span::new(format!("{}{symbol} ", " ".repeat(indent)), style), &headline);
    sheet.text(Span::gap(indent + 2), &diagnostic.message, Style::new());
    if !diagnostic.hint.is_empty() {
        let hint = [Span::new("Hint: ", theme.style(ColorRole::Accent)), Span::new(&diagnostic.hint, Style::new())];
        sheet.styled(Span::gap(indent + 2), &hint);
    }
}

pub(crate) fn settings(sheet: &mut Sheet, theme: &Theme, settings: &[[String; 3]]) {
    let muted = theme.style(ColorRole::Muted);
    sheet.text(Span::new("○ ", muted), "/set KEY VALUE changes one, and /set KEY default undoes that.", muted);
    for [key, value, about] in settings {
        let key = Span::new(format!("  {key:<17} "), theme.style(ColorRole::Code));
        let mut spans = vec![key];
        if value.chars().count() > VALUE_WIDTH {
            sheet.text(std::mem::replace(&mut spans[0], Span::gap(20)), value, Style::new().bold());
            spans.extend(setting_value(theme, ""));
        } else {
            spans.extend(setting_value(theme, value));
        }
        spans.push(Span::new(about, muted));
        sheet.label(&spans, &[]);
    }
}

/// A setting's value in its column, and the bar that parts it from the setting's help.
pub(crate) fn setting_value(theme: &Theme, value: &str) -> Vec<Span> {
    let mut row = fit(&[Span::new(value, Style::new().bold())], VALUE_WIDTH);
    row.spans.extend([Span::gap(VALUE_WIDTH - row.width()), Span::new(" │ ", theme.style(ColorRole::Border))]);
    row.spans
}
