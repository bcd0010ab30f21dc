//! Cuts a page into regions that are each read from top to bottom, and orders them.

use std::collections::BTreeMap;

use super::spans::{self, Row, Span};

/// The most cuts within each other, and the most gutters that are tried for each cut. They bound the time for a page.
const DEPTH_LIMIT: usize = 8;
const GUTTER_LIMIT: usize = 12;

/// A stretch of a page in which a gutter runs just left of `x`.
struct Band {
    x: f64,
    top: f64,
    bottom: f64,
    spans: usize,
}

pub fn in_reading_order(spans: Vec<Span>) -> Vec<Vec<Row>> {
    let mut regions = Vec::new();
    cut(spans, 0, &mut regions);
    regions
}

fn cut(mut spans: Vec<Span>, depth: usize, regions: &mut Vec<Vec<Row>>) {
    if spans.is_empty() {
        return;
    }
    spans.sort_by(|a, b| a.top.total_cmp(&b.top));
    let Some(band) = (depth < DEPTH_LIMIT).then(|| find_band(&spans)).flatten() else {
        return regions.push(spans::rows(spans));
    };
    let mut parts: [Vec<Span>; 4] = Default::default();
    for span in spans {
        let part = match span.top {
            top if top < band.top => 0,
            top if top > band.bottom => 3,
            _ if span.left < band.x => 1,
            _ => 2,
        };
        parts[part].push(span);
    }
    for part in parts {
        cut(part, depth + 1, regions);
    }
}

/// Finds the band with the most text. A gutter is looked for wherever several spans start.
fn find_band(spans: &[Span]) -> Option<Band> {
    let mut starts: BTreeMap<i64, usize> = BTreeMap::new();
    for span in spans {
        *starts.entry(span.left.round() as i64).or_default() += 1;
    }
    let mut starts: Vec<_> = starts.into_iter().filter(|(_, count)| *count >= 2).collect();
    starts.sort_by_key(|(_, count)| usize::MAX - count);
    let mut best: Option<Band> = None;
    for (start, _) in starts.into_iter().take(GUTTER_LIMIT) {
        let x = start as f64 - 3.0;
        for clear in spans.split(|span| span.left < x && span.right > x) {
            let band = trim(clear, x);
            if best.as_ref().is_none_or(|best| band.len() > best.spans) && is_two_columns(band, x) {
                best = Some(Band { x, top: band[0].top, bottom: band[band.len() - 1].top, spans: band.len() });
            }
        }
    }
    best
}

fn is_prose(span: &Span) -> bool {
    !span.is_table && span.words() >= 4 && span.width() > 9.0 * span.size
}

/// Leaves out a header, a footer or a wide table that is set off above or below the columns, and is drawn across them.
fn trim(spans: &[Span], x: f64) -> &[Span] {
    let mut bottom = f64::MIN;
    let mut starts = Vec::new();
    for (index, span) in spans.iter().enumerate() {
        if span.top - bottom > 1.2 * span.size {
            starts.push(index);
        }
        bottom = bottom.max(span.baseline);
    }
    starts.push(spans.len());
    let is_body = |part: &&[usize]| {
        let part = &spans[part[0]..part[1]];
        part.iter().filter(|span| is_prose(span)).count() > 2 || (part.len() > 4 && crossings(part, x) <= 1)
    };
    let first = starts.windows(2).find(is_body).map_or(0, |part| part[0]);
    let last = starts.windows(2).rfind(is_body).map_or(0, |part| part[1]);
    &spans[first..last]
}

/// How often the drawing goes from one side of `x` to the other.
fn crossings(spans: &[Span], x: f64) -> usize {
    let mut sides: Vec<_> = spans.iter().map(|span| (span.order, span.left < x)).collect();
    sides.sort_unstable();
    sides.windows(2).filter(|pair| pair[0].1 != pair[1].1).count()
}

/// Tells columns of text from the columns of a table. Their lines are long, or they are drawn one after the other.
fn is_two_columns(spans: &[Span], x: f64) -> bool {
    let (left, right): (Vec<&Span>, Vec<&Span>) = spans.iter().partition(|span| span.left < x);
    if left.len() < 2 || right.len() < 2 {
        return false;
    }
    let margin = left.iter().map(|span| span.left).fold(f64::MAX, f64::min);
    let is_full = |span: &Span| is_prose(span) && span.width() > 0.6 * (x - margin);
    let full_left = left.iter().filter(|span| is_full(span)).count();
    let starting: Vec<_> = right.iter().filter(|span| span.left < x + 3.0 + 2.0 * span.size).collect();
    let prose_right = starting.iter().filter(|span| is_prose(span)).count();
    if crossings(spans, x) * 4 > left.len().min(right.len()).max(4) {
        return full_left >= 3
            && full_left * 4 >= left.len() * 3
            && prose_right * 4 >= starting.len() * 3
            && prose_right >= 3;
    }
    let is_worded = |side: &[&Span]| side.iter().filter(|span| span.is_number()).count() * 2 < side.len();
    let is_list = left.len().min(starting.len()) >= 8 && x - margin > 12.0 * left[0].size;
    (full_left >= 2 && prose_right >= 1)
        || (is_list && is_worded(&left) && is_worded(&right) && !is_paired(&left, &right))
}

/// Whether both sides have the same lines, as in a table that is drawn column by column.
fn is_paired(left: &[&Span], right: &[&Span]) -> bool {
    let levels = |side: &[&Span]| {
        let mut levels: Vec<_> = side.iter().map(|span| span.baseline.round() as i64).collect();
        levels.dedup();
        levels
    };
    levels(left) == levels(right)
}
