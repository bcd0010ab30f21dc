//! How one model looks in the picker: its row in the list, and its details below the list.

use ratatui::style::Style;
use sconce_session::{ModelEntry, Place, Speed, SpeedBasis, Verdict};

use crate::cards;
use crate::format::{bytes, count};
use crate::pages::column;
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

const FORMAT_WIDTH: usize = 8;
const SIZE_WIDTH: usize = 8;
const ORIGIN_WIDTH: usize = 11;
/// The verdict and the speed share a column, since the longest verdicts have no speed.
const OUTLOOK_WIDTH: usize = 19;
/// The room that a sentence about the model needs to get a column.
const ABOUT_WIDTH: usize = 40;
/// The widest that names get on a wide screen, where one long path would push all the other columns away.
const NAME_WIDTH: usize = 60;

/// The mark after the name of a model that can see. Its details explain the mark.
pub const SEES: &str = " ◉";

/// The columns of a model's row. A narrow screen keeps only the name, the size, the verdict and the speed, and a wide
/// one adds a sentence about the model.
pub fn columns(theme: &Theme, entry: &ModelEntry, label: &str, longest: usize, width: usize) -> Vec<Span> {
    let muted = theme.style(ColorRole::Muted);
    let size = format!("{:>SIZE_WIDTH$}  ", entry.bytes.map(bytes).unwrap_or_default());
    let mut rest = vec![Span::gap(2), Span::new(size, muted)];
    if width >= 76 {
        rest.splice(1..1, column(Span::new(&entry.format, muted), FORMAT_WIDTH));
        rest.extend(column(Span::new(&entry.origin, muted), ORIGIN_WIDTH));
        rest.push(Span::gap(1));
    }
    let left = width.saturating_sub(2 + rest.iter().map(Span::width).sum::<usize>());
    let room = left.saturating_sub(OUTLOOK_WIDTH).max(14);
    let name_width = longest.clamp(20, NAME_WIDTH).min(room);
    let mark = Span::new(if entry.sees { SEES } else { "" }, theme.style(ColorRole::Accent));
    let label_width = name_width - mark.width();
    let mut spans = column(Span::new(shortened(label, label_width), Style::new()), label_width);
    // The mark goes between the name and its padding.
    spans.insert(spans.len() - 1, mark);
    match entry.place {
        Place::Server => spans.extend([Span::gap(2), Span::new(&entry.origin, muted)]),
        Place::Problem => {
            spans.extend([Span::gap(2), Span::new(first_sentence(&entry.about), theme.style(ColorRole::Warning))])
        }
        Place::Local | Place::Download => {
            spans.extend(rest);
            spans.extend(outlook(theme, entry, OUTLOOK_WIDTH.min(left.saturating_sub(name_width))));
            if room - name_width >= ABOUT_WIDTH {
                spans.extend([Span::gap(3), Span::new(first_sentence(&entry.about), muted)]);
            }
        }
    }
    spans
}

/// The verdict, and the speed at the column's right edge. The speed loses its unit if room is short.
fn outlook(theme: &Theme, entry: &ModelEntry, width: usize) -> [Span; 2] {
    let verdict = verdict_span(theme, entry.verdict);
    let room = width.saturating_sub(verdict.width());
    let mut text = entry.speed.map(|speed| format!(" {} tok/s", speed.marked())).unwrap_or_default();
    if text.len() > room {
        text.truncate(text.len() - " tok/s".len());
    }
    let is_measured = entry.speed.is_some_and(|speed| speed.basis == SpeedBasis::Measured);
    [
        verdict,
        Span::new(format!("{text:>room$}"), if is_measured { Style::new() } else { theme.style(ColorRole::Muted) }),
    ]
}

fn first_sentence(text: &str) -> &str {
    text.find(". ").map_or(text, |end| &text[..=end])
}

/// Shortens a long Hub id or path to the last parts that fit, which tell more than its start.
fn shortened(name: &str, room: usize) -> String {
    let fits = |text: &str| Span::new(text, Style::new()).width() <= room;
    let Some((owner, last)) = name.rsplit_once(['/', '\\']).filter(|_| !fits(name)) else { return name.to_owned() };
    let mut endings = owner.match_indices(['/', '\\']).map(|(at, _)| format!("…{}", &name[at..]));
    endings.find(|ending| fits(ending)).unwrap_or_else(|| last.to_owned())
}

pub(crate) fn verdict_span(theme: &Theme, verdict: Option<Verdict>) -> Span {
    let (text, role) = match verdict {
        None => (String::new(), ColorRole::Muted),
        Some(Verdict::Fits) => ("fits".to_owned(), ColorRole::Success),
        Some(Verdict::Tight) => ("tight".to_owned(), ColorRole::Warning),
        Some(Verdict::CpuOnly) => ("CPU only".to_owned(), ColorRole::Warning),
        Some(Verdict::PartlyOnCpu) => ("partly on CPU".to_owned(), ColorRole::Warning),
        Some(Verdict::FromDisk) => ("slow, from disk".to_owned(), ColorRole::Warning),
        Some(Verdict::TooBig { by_bytes }) => (format!("too big by {}", bytes(by_bytes)), ColorRole::Error),
        Some(Verdict::Unsupported) => ("unsupported".to_owned(), ColorRole::Muted),
        Some(Verdict::Missing) => ("gone".to_owned(), ColorRole::Warning),
    };
    Span::new(text, theme.style(role))
}

pub fn describe(sheet: &mut Sheet, theme: &Theme, entry: &ModelEntry, recommended: bool) {
    let muted = theme.style(ColorRole::Muted);
    let mut facts = vec![if recommended { "recommended for this machine" } else { "" }.to_owned()];
    if let Some(report) = &entry.report {
        let reasons = if report.reasons { "reasons" } else { "" }.to_owned();
        facts = vec![cards::shape(report), reasons, format!("context up to {}", count(report.context_limit))];
    }
    facts.extend(entry.sees.then(|| format!("{} sees pictures", SEES.trim())));
    facts.retain(|fact| !fact.is_empty());
    let facts: String = facts.iter().map(|fact| format!(" · {fact}")).collect();
    sheet.styled(Span::default(), &[Span::new(&entry.name, Style::new().bold()), Span::new(facts, muted)]);
    if let Some(report) = &entry.report {
        let memory = report.memory;
        let [total, weights, cache, working] =
            [memory.total_bytes(), memory.weights_bytes, memory.cache_bytes, memory.working_bytes].map(bytes);
        let needs = format!("Needs {total}: weights {weights} + cache {cache} + working memory {working}");
        sheet.label(&[Span::new(needs, muted)], &[]);
    }
    if let Some(smallest) = entry.copies.last() {
        let size = smallest.bytes.map(bytes).unwrap_or_default();
        let offer = format!("Ctrl+Q offers a smaller, faster copy: {size} in {}.", smallest.format);
        sheet.text(Span::default(), &offer, theme.style(ColorRole::Accent));
    }
    if let Some(speed) = &entry.speed {
        sheet.text(Span::default(), &explain(speed), muted);
    }
    if !entry.about.is_empty() {
        sheet.text(Span::default(), &entry.about, muted);
    }
}

fn explain(speed: &Speed) -> String {
    let (number, device) = (speed.number(), speed.device);
    let mut text = match speed.basis {
        SpeedBasis::Measured => format!("{number} tokens a second on {device}, as measured on this machine."),
        SpeedBasis::OtherModels => {
            format!("About {number} tokens a second on {device}, estimated from another model's speed.")
        }
        SpeedBasis::Bandwidth => {
            format!("About {number} tokens a second on {device}, estimated from the memory's bandwidth.")
        }
    };
    if speed.leaves_out_gpu {
        text.push_str(" The GPU has not been timed, and should be faster.");
    }
    if speed.assumes_dense {
        text.push_str(" A mixture of experts would be faster.");
    }
    text
}
