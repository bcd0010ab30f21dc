//! How a summary, and what was attached, look in the transcript.

use ratatui::style::Style;
use sconce_session::{Attachment, Gathered};

use crate::format::{count, dotted, plural};
use crate::markdown::Markdown;
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

/// How many names of each kind, and how many lines of output, show while a card is folded.
const FOLDED_NAMES: usize = 8;
const OUTPUT_LINES: usize = 6;
/// The most characters of one line of output.
const LONGEST_LINE: usize = 300;

#[derive(Debug, Default)]
pub(crate) struct SummaryCard {
    pub title: String,
    pub text: String,
    pub warning: String,
    pub is_done: bool,
}

/// What one command or message has attached, without the texts.
#[derive(Debug, Default)]
pub(crate) struct AttachedCard {
    title: String,
    /// Each file's label and size, the largest first.
    files: Vec<String>,
    /// The names that were left out, by their reason.
    left_out: Vec<(String, Vec<String>)>,
    /// The last lines that a command wrote.
    output: Vec<String>,
    warnings: Vec<String>,
}

impl SummaryCard {
    pub(super) fn lay_out(&self, sheet: &mut Sheet, mut markdown: Markdown) {
        let theme = markdown.theme;
        let muted = theme.style(ColorRole::Muted);
        sheet.text(Span::new("◇ ", theme.style(ColorRole::Accent)), &self.title, muted);
        markdown.offset = sheet.record(&self.text);
        sheet.rows.extend(markdown.render(&self.text));
        warn(sheet, theme, &self.warning);
        if self.is_done {
            sheet.label(&[Span::new("  /compact edit · /compact undo", muted)], &[]);
        }
    }
}

impl AttachedCard {
    /// Describes `files`, which were gathered with the rest of `gathered`. A plain file needs no card besides its chip.
    pub fn new(files: &[&Attachment], gathered: Gathered) -> Option<Self> {
        let mut card = Self { warnings: gathered.warnings, ..Self::default() };
        for entry in gathered.left_out {
            match card.left_out.iter_mut().find(|(reason, _)| *reason == entry.reason) {
                Some((_, names)) => names.push(entry.name),
                None => card.left_out.push((entry.reason, vec![entry.name])),
            }
        }
        let has_remarks = !card.left_out.is_empty() || !card.warnings.is_empty();
        // Pictures have their chips and thumbnails.
        if files.is_empty() || !has_remarks && files.iter().all(|file| file.picture.is_some()) {
            return None;
        }
        if let [file] = files {
            let source = file.document.clone().or_else(|| file.ending.clone());
            if source.is_none() && file.group.is_none() && !has_remarks {
                return None;
            }
            card.title = dotted([file.label(), source.unwrap_or_default(), file.size()]);
            if file.ending.is_some() {
                let lines = file.text.trim_end().lines();
                let hidden = lines.clone().count().saturating_sub(OUTPUT_LINES);
                card.output.extend((hidden > 0).then(|| format!("… {} above", plural(hidden, "line"))));
                card.output.extend(lines.skip(hidden).map(|line| line.chars().take(LONGEST_LINE).collect()));
            }
            return Some(card);
        }
        let tokens: Option<usize> = files.iter().map(|file| file.counted_tokens()).sum();
        card.title = dotted([plural(files.len(), "file"), tokens.map(|it| plural(it, "token")).unwrap_or_default()]);
        let mut largest = files.to_vec();
        largest.sort_by_key(|file| std::cmp::Reverse(file.counted_tokens().unwrap_or(file.text.len())));
        let entry = |file: &&Attachment| match file.counted_tokens() {
            Some(tokens) => format!("{} ({})", file.label(), count(tokens)),
            None => file.label(),
        };
        card.files = largest.iter().map(entry).collect();
        Some(card)
    }

    pub(super) fn lay_out(&self, sheet: &mut Sheet, theme: &Theme, unfolded: bool, fold_key: &str) {
        let muted = theme.style(ColorRole::Muted);
        let title = [Span::new("Attached ", Style::new()), Span::new(&self.title, theme.style(ColorRole::Code))];
        sheet.styled(Span::new("● ", theme.style(ColorRole::Success)), &title);
        let list = |names: &[String]| match names.len().checked_sub(FOLDED_NAMES) {
            Some(more @ 1..) if !unfolded => {
                dotted([format!("{} and {} more", names[..FOLDED_NAMES].join(", "), count(more)), fold_key.to_owned()])
            }
            _ => names.join(", "),
        };
        if !self.files.is_empty() {
            sheet.text(Span::gap(2), &list(&self.files), Style::new());
        }
        for (reason, names) in &self.left_out {
            sheet.text(Span::gap(2), &format!("Left out, {reason}: {}", list(names)), muted);
        }
        for line in &self.output {
            sheet.label(&[Span::new("  │ ", theme.style(ColorRole::Border)), Span::new(line, muted)], &[]);
        }
        self.warnings.iter().for_each(|warning| warn(sheet, theme, warning));
    }
}

fn warn(sheet: &mut Sheet, theme: &Theme, text: &str) {
    if !text.is_empty() {
        sheet.text(Span::new("  ! ", theme.style(ColorRole::Warning).bold()), text, Style::new());
    }
}
