//! Joins glyphs into spans, which are runs of text without a wide gap, and spans into rows.

use super::canvas::Glyph;
use super::characters;
use super::grids::Rules;
use crate::documents::notation;

/// The least gap between words, in ems.
const WORD_GAP: f64 = 0.15;
/// The least gap between spans, in ems.
pub const SPAN_GAP: f64 = 0.75;

#[derive(Clone)]
pub struct Span {
    pub text: String,
    pub left: f64,
    pub right: f64,
    pub top: f64,
    pub baseline: f64,
    pub size: f64,
    /// Its place in the order of drawing.
    pub order: usize,
    /// The width of each character, if its font is monospace.
    pub pitch: Option<f64>,
    /// Whether it is a whole table, already written.
    pub is_table: bool,
}

impl Span {
    pub fn width(&self) -> f64 {
        self.right - self.left
    }

    pub fn words(&self) -> usize {
        self.text.split(' ').count() + self.text.chars().filter(|&c| characters::is_unspaced(c)).count() / 2
    }

    pub fn is_number(&self) -> bool {
        self.text.contains(|c: char| c.is_ascii_digit()) && !self.text.contains(char::is_alphabetic)
    }
}

/// Spans on one baseline, from left to right. It is never empty.
pub type Row = Vec<Span>;

pub fn join(glyphs: Vec<Glyph>, rules: &Rules) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut start = 0;
    while let Some(first) = glyphs.get(start) {
        let mut main = first;
        let mut right = first.right;
        let mut end = start + 1;
        while let Some(next) = glyphs.get(end) {
            let size = main.size.max(next.size);
            let is_script = main.size.min(next.size) < 0.9 * size;
            // A subscript goes back to where the superscript started.
            let overlap = if next.size < 0.9 * size { 5.0 } else { 0.6 };
            let is_near = (-overlap..SPAN_GAP).contains(&((next.left - right) / size)) && next.left > first.left - 1.0;
            let is_level = (next.baseline - main.baseline).abs() < size * if is_script { 0.62 } else { 0.45 };
            let is_drop_cap = main.size.min(next.size) < 0.4 * size;
            let is_ruled_off =
                next.left - right > 0.1 * size && rules.separate(right, next.left, next.baseline - 0.3 * size);
            if !is_near || !is_level || is_drop_cap || is_ruled_off {
                break;
            }
            if next.size > 1.1 * main.size {
                main = next;
            }
            right = right.max(next.right);
            end += 1;
        }
        let run = &glyphs[start..end];
        let is_monospace = run.iter().all(|glyph| glyph.is_monospace);
        spans.push(Span {
            text: text(run),
            left: first.left,
            right,
            top: main.baseline - 0.75 * main.size,
            baseline: main.baseline,
            size: main.size,
            order: start,
            pitch: Some(main.right - main.left).filter(|&pitch| is_monospace && pitch > 0.2 * main.size),
            is_table: false,
        });
        start = end;
    }
    spans
}

/// Writes glyphs in their order, with spaces at the gaps, and with raised and lowered ones marked.
pub fn text(glyphs: &[Glyph]) -> String {
    let Some(main) = glyphs.iter().reduce(|a, b| if b.size > 1.1 * a.size { b } else { a }) else {
        return String::new();
    };
    let mark_of = |glyph: &Glyph| match (glyph.baseline - main.baseline) / main.size {
        _ if glyph.size > 0.9 * main.size => None,
        ..-0.2 => Some('^'),
        0.1.. => Some('_'),
        _ => None,
    };
    // Spaced-out letters would otherwise each be a word.
    let gaps = glyphs.windows(2).map(|pair| pair[1].left - pair[0].right);
    let is_lettering = glyphs.len() > 3 && glyphs.iter().all(|glyph| glyph.text.starts_with(char::is_alphabetic));
    let tracking = if is_lettering { gaps.fold(f64::MAX, f64::min) } else { 0.0 };
    let tracking = if (0.0..0.24 * main.size).contains(&tracking) { tracking } else { 0.0 };

    let mut written = String::new();
    let mut right = glyphs[0].left;
    let mut rest = glyphs;
    while let [first, others @ ..] = rest {
        let mark = mark_of(first);
        let is_in_script = |glyph: &&Glyph| mark.is_some() && (mark_of(glyph) == mark || glyph.size < 0.9 * first.size);
        let (run, after) = rest.split_at(1 + others.iter().take_while(is_in_script).count());
        let gap = (first.left - right - tracking) / main.size;
        let is_unspaced = written.ends_with(characters::is_unspaced) && first.text.starts_with(characters::is_unspaced);
        let has_gap = gap > if is_unspaced { 0.45 } else { WORD_GAP } || (first.follows_space && gap > 0.03);
        if has_gap && !written.is_empty() {
            written.push(' ');
        }
        match mark {
            None => written += &first.text,
            Some(mark) => {
                let script = text(run);
                let is_plain = notation::is_ordinal_suffix(&written, &script);
                written += &if is_plain { script } else { notation::script(mark, &script) };
            }
        }
        right = run.iter().map(|glyph| glyph.right).fold(right, f64::max);
        rest = after;
    }
    written
}

/// Sorts spans into rows from top to bottom, and joins those that touch.
pub fn rows(mut spans: Vec<Span>) -> Vec<Row> {
    let level = |span: &Span| if span.is_table { span.top } else { span.baseline };
    spans.sort_by(|a, b| level(a).total_cmp(&level(b)));
    let mut rows: Vec<Row> = Vec::new();
    for span in spans {
        let is_level = |first: &Span| {
            !first.is_table && !span.is_table && span.baseline - first.baseline < 0.5 * first.size.min(span.size * 1.5)
        };
        match rows.last_mut() {
            Some(row) if is_level(&row[0]) => row.push(span),
            _ => rows.push(vec![span]),
        }
    }
    rows.into_iter().map(join_touching).collect()
}

fn join_touching(mut row: Row) -> Row {
    row.sort_by(|a, b| a.left.total_cmp(&b.left));
    let mut joined: Row = Vec::new();
    for span in row {
        match joined.last_mut() {
            Some(last) if span.left - last.right < 0.4 * last.size.min(span.size) => {
                if !(-0.5..WORD_GAP).contains(&((span.left - last.right) / span.size)) {
                    last.text.push(' ');
                }
                last.text += &span.text;
                last.right = last.right.max(span.right);
                last.pitch = last.pitch.and(span.pitch);
            }
            _ => joined.push(span),
        }
    }
    joined
}

/// The text of spans that stand side by side.
pub fn line<'a>(spans: impl IntoIterator<Item = &'a Span>) -> String {
    characters::logical_order(spans.into_iter().map(|span| span.text.as_str()).collect::<Vec<_>>().join(" "))
}
