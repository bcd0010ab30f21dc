//! Finds the tables whose cells are ruled off, where a cell may have several lines or cover several places.

use std::collections::BTreeMap;
use std::mem;

use super::canvas::Rule;
use super::spans::{self, Row, Span};
use super::{flow, tabular};
use crate::documents::table;

/// How far apart rules may be and still meet, in points.
const SLACK: f64 = 2.5;
/// A page with more rules in one direction holds a drawing. Comparing each pair of them would take long.
const RULE_LIMIT: usize = 1000;

/// A horizontal rule at the height `at`, or a vertical one at that distance from the left.
#[derive(Clone, Copy)]
struct Segment {
    at: f64,
    from: f64,
    to: f64,
}

impl Segment {
    fn covers(&self, position: f64) -> bool {
        (self.from - SLACK..=self.to + SLACK).contains(&position)
    }

    fn meets(&self, other: &Self) -> bool {
        self.covers(other.at) && other.covers(self.at)
    }
}

/// Both lists are sorted by `at`.
#[derive(Default)]
pub struct Rules {
    horizontal: Vec<Segment>,
    vertical: Vec<Segment>,
}

impl Rules {
    pub fn new(rules: &[Rule]) -> Self {
        let (flat, upright): (Vec<_>, Vec<_>) = rules.iter().map(|it| it.line).partition(|it| it.width() > it.height());
        let horizontal = merge(flat.iter().map(|it| Segment { at: it.y0, from: it.x0, to: it.x1 }).collect());
        let vertical = merge(upright.iter().map(|it| Segment { at: it.x0, from: it.y0, to: it.y1 }).collect());
        if horizontal.len().max(vertical.len()) > RULE_LIMIT { Self::default() } else { Self { horizontal, vertical } }
    }

    /// Whether a vertical rule passes between `left` and `right` at the height `y`.
    pub fn separate(&self, left: f64, right: f64, y: f64) -> bool {
        crosses(&self.vertical, left, right, y)
    }

    /// The groups of rules that touch each other.
    fn grids(&self) -> Vec<Self> {
        let mut horizontal = self.horizontal.clone();
        let mut vertical = self.vertical.clone();
        let mut grids = Vec::new();
        while let Some(first) = vertical.pop() {
            let mut grid = Self::default();
            let mut reached = vec![first];
            while !reached.is_empty() {
                let flat: Vec<_> = horizontal.extract_if(.., |it| reached.iter().any(|rule| rule.meets(it))).collect();
                let upright = vertical.extract_if(.., |it| flat.iter().any(|rule| rule.meets(it))).collect();
                grid.vertical.extend(mem::replace(&mut reached, upright));
                grid.horizontal.extend(flat);
            }
            if grid.horizontal.len() >= 2 {
                grid.horizontal.sort_by(|a, b| a.at.total_cmp(&b.at));
                grid.vertical.sort_by(|a, b| a.at.total_cmp(&b.at));
                grids.push(grid);
            }
        }
        grids
    }
}

fn crosses(segments: &[Segment], from: f64, to: f64, position: f64) -> bool {
    let first = segments.partition_point(|segment| segment.at < from);
    segments[first..].iter().take_while(|segment| segment.at <= to).any(|segment| segment.covers(position))
}

/// Joins the segments that continue each other, or that lie side by side as a double rule.
fn merge(mut segments: Vec<Segment>) -> Vec<Segment> {
    segments.sort_by(|a, b| a.at.total_cmp(&b.at));
    let mut merged: Vec<Segment> = Vec::new();
    for line in segments.chunk_by_mut(|a, b| b.at - a.at < SLACK) {
        let at = line[0].at;
        line.sort_by(|a, b| a.from.total_cmp(&b.from));
        for segment in line {
            match merged.last_mut() {
                Some(last) if last.at == at && segment.from < last.to + 2.0 * SLACK => {
                    last.to = last.to.max(segment.to)
                }
                _ => merged.push(Segment { at, ..*segment }),
            }
        }
    }
    merged
}

/// The borders of the columns or the rows. The ends of the `crossing` rules stand in for a missing frame.
fn borders(rules: &[Segment], crossing: &[Segment]) -> Vec<f64> {
    let mut borders: Vec<f64> = rules.iter().map(|rule| rule.at).collect();
    borders.dedup();
    let from = crossing.iter().map(|rule| rule.from).fold(f64::MAX, f64::min);
    let to = crossing.iter().map(|rule| rule.to).fold(f64::MIN, f64::max);
    if from < borders[0] - 2.0 * SLACK {
        borders.insert(0, from);
    }
    if to > borders[borders.len() - 1] + 2.0 * SLACK {
        borders.push(to);
    }
    borders
}

/// Replaces the spans in each ruled table with one span that holds the table.
pub fn extract_tables(mut spans: Vec<Span>, rules: &Rules) -> Vec<Span> {
    for grid in rules.grids() {
        let xs = borders(&grid.vertical, &grid.horizontal);
        let ys = borders(&grid.horizontal, &grid.vertical);
        if xs.len() < 3 || ys.len() < 3 {
            continue;
        }
        let inside: Vec<_> = spans.extract_if(.., |span| !span.is_table && place(span, &xs, &ys).is_some()).collect();
        match write(&inside, &grid, &xs, &ys) {
            Some(text) => spans.push(Span {
                text,
                left: xs[0],
                right: xs[xs.len() - 1],
                top: ys[0],
                baseline: ys[ys.len() - 1],
                is_table: true,
                ..inside[0].clone()
            }),
            None => spans.extend(inside),
        }
    }
    spans
}

/// The row and the column of a span's middle.
fn place(span: &Span, xs: &[f64], ys: &[f64]) -> Option<(usize, usize)> {
    let between = |borders: &[f64], position: f64| {
        borders.partition_point(|&border| border < position).checked_sub(1).filter(|index| index + 1 < borders.len())
    };
    Some((between(ys, span.baseline - 0.3 * span.size)?, between(xs, span.left.midpoint(span.right))?))
}

/// For each place in the grid, the row and the column at which its cell starts. Every cell is a rectangle.
fn owners(grid: &Rules, xs: &[f64], ys: &[f64]) -> Vec<Vec<(usize, usize)>> {
    let columns: Vec<usize> = (0..xs.len() - 1).collect();
    let mut owners: Vec<Vec<(usize, usize)>> = Vec::new();
    for (row, edges) in ys.windows(2).enumerate() {
        let (top, middle) = (edges[0], edges[0].midpoint(edges[1]));
        let mut line = Vec::new();
        for cell in columns.chunk_by(|_, &next| !crosses(&grid.vertical, xs[next], xs[next], middle)) {
            let is_open = cell.iter().all(|&it| !crosses(&grid.horizontal, top, top, xs[it].midpoint(xs[it + 1])));
            let is_as_wide = |above: &&Vec<(usize, usize)>| {
                above[cell[0]].1 == cell[0] && above.iter().filter(|owner| owner.1 == cell[0]).count() == cell.len()
            };
            let above = owners.last().filter(|above| is_open && is_as_wide(above));
            line.resize(line.len() + cell.len(), above.map_or((row, cell[0]), |above| above[cell[0]]));
        }
        owners.push(line);
    }
    owners
}

/// Writes the table, or returns `None` if the grid is a chart or a frame around running text.
fn write(spans: &[Span], grid: &Rules, xs: &[f64], ys: &[f64]) -> Option<String> {
    const CELL_BYTES: usize = 2000;
    const PLACES_PER_SPAN: usize = 12;
    let (width, height) = (xs.len() - 1, ys.len() - 1);
    if spans.len() < 3 || width * height > spans.len() * PLACES_PER_SPAN {
        return None;
    }
    let owners = owners(grid, xs, ys);
    let mut cells: BTreeMap<(usize, usize), Vec<Span>> = BTreeMap::new();
    for span in spans {
        let (row, column) = place(span, xs, ys)?;
        cells.entry(owners[row][column]).or_default().push(span.clone());
    }
    let cells: BTreeMap<_, _> = cells.into_iter().map(|(owner, spans)| (owner, spans::rows(spans))).collect();
    let bytes = |lines: &Vec<Row>| lines.iter().flatten().map(|span| span.text.len()).sum::<usize>();
    if cells.len() < 3 || cells.values().any(|lines| bytes(lines) > CELL_BYTES || tabular::has_columns(lines)) {
        return None;
    }
    let mut rows = Vec::new();
    for (row, owners) in owners.iter().enumerate() {
        let own: Vec<&[Row]> =
            (0..width).map(|column| cells.get(&(row, column)).map_or(&[][..], Vec::as_slice)).collect();
        if holds_several_rows(&own) {
            rows.extend(split_by_baseline(&own));
            continue;
        }
        let is_heading = owners.iter().all(|owner| *owner == owners[0]);
        let text = |(column, owner): (usize, &(usize, usize))| {
            let text = cells.get(owner).map(|lines| flow::cell(lines)).unwrap_or_default();
            match *owner == (row, column) {
                true => text,
                false if is_heading => String::new(),
                false => table::merged(&text),
            }
        };
        rows.push(owners.iter().enumerate().map(text).collect());
    }
    Some(table::markdown(&rows))
}

/// Whether the lines between two rules are rows of their own. Lines of numbers are, and so are short lines that
/// stand beside each other in every cell.
fn holds_several_rows(cells: &[&[Row]]) -> bool {
    let tall: Vec<_> = cells.iter().filter(|lines| lines.len() > 1).collect();
    let is_numbers =
        |lines: &[Row]| lines.iter().flatten().filter(|span| span.is_number()).count() * 4 > lines.len() * 3;
    let is_short = |lines: &[Row]| lines.iter().flatten().map(Span::words).sum::<usize>() <= 3 * lines.len();
    let is_even = || cells.iter().all(|lines| lines.is_empty() || lines.len() == tall[0].len());
    tall.len() > 1
        && (tall.iter().any(|lines| is_numbers(lines))
            || (tall[0].len() > 2 && is_even() && tall.iter().any(|it| is_short(it))))
}

fn split_by_baseline(cells: &[&[Row]]) -> Vec<Vec<String>> {
    let with_column = cells.iter().enumerate().flat_map(|(column, lines)| lines.iter().map(move |line| (column, line)));
    let mut lines: Vec<(usize, &Row)> = with_column.collect();
    lines.sort_by(|a, b| a.1[0].baseline.total_cmp(&b.1[0].baseline));
    let row = |lines: &[(usize, &Row)]| {
        let cell = |column| spans::line(lines.iter().filter(|line| line.0 == column).flat_map(|line| line.1));
        (0..cells.len()).map(cell).collect()
    };
    lines.chunk_by(|a, b| b.1[0].baseline - a.1[0].baseline < 0.4 * a.1[0].size).map(row).collect()
}
