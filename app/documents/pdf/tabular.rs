//! Finds the tables that have no grid, by the gaps that line up from row to row.

use super::flow::{is_list_marker, run_on};
use super::spans::{self, Row, Span};
use crate::documents::table;

/// The left and right edge of each column.
type Columns = Vec<(f64, f64)>;

/// The table that `rows` starts with, and the number of rows that it takes.
pub fn table_at(rows: &[Row]) -> Option<(String, usize)> {
    if !has_cells(&rows[0]) {
        return None;
    }
    let mut columns: Columns = rows[0].iter().map(|span| (span.left, span.right)).collect();
    let mut length = 1;
    let mut full_rows = 1;
    for (index, row) in rows.iter().enumerate().skip(1) {
        let is_near = row[0].top - rows[index - 1][0].baseline < 2.2 * row[0].size;
        // A cell's text may go on for some lines, but not for a paragraph.
        if !is_near
            || row[0].is_table
            || is_formula(row)
            || index > length + 3
            || !add(&mut columns, row, full_rows > 2)
        {
            break;
        }
        if has_cells(row) {
            length = index + 1;
            full_rows += 1;
        } else if index == length && row[0].left > columns[0].1 && is_wrapped(&rows[index - 1], row) {
            length += 1;
        }
    }
    let rows = &rows[..length];
    let is_code = rows.iter().flatten().all(|span| span.pitch.is_some());
    if full_rows < 2 || (full_rows == 2 && columns.len() < 3 && !rows[1][rows[1].len() - 1].is_number()) || is_code {
        return None;
    }
    let cells = |row: &Row| -> Vec<String> {
        let cell = |column: &(f64, f64)| spans::line(row.iter().filter(|span| overlaps(span, column)));
        columns.iter().map(cell).collect()
    };
    let mut written = vec![cells(&rows[0])];
    for pair in rows.windows(2) {
        let next = cells(&pair[1]);
        // A lone line that goes on with a phrase belongs to the cell above it.
        let lone = next
            .iter()
            .position(|cell| cell.starts_with(char::is_lowercase))
            .filter(|&column| column > 0 && pair[1].len() == 1);
        match lone.and_then(|column| Some((written.last_mut()?.get_mut(column)?, &next[column]))) {
            Some((cell, line)) if cell.contains(' ') && is_wrapped(&pair[0], &pair[1]) => run_on(cell, line),
            _ => written.push(next),
        }
    }
    Some((table::markdown(&written), length))
}

/// Whether the lines of one ruled cell are themselves a table of some size.
pub fn has_columns(lines: &[Row]) -> bool {
    lines.iter().filter(|line| line.len() > 2 && line.iter().any(Span::is_number)).count() > 2
}

fn is_wrapped(above: &Row, row: &Row) -> bool {
    row[0].baseline - above[0].baseline < 1.4 * row[0].size
}

/// Whether a row's gaps may be those of a table, and not those of a list, a formula or a table of contents.
fn has_cells(row: &Row) -> bool {
    match &row[..] {
        [_] => false,
        _ if is_formula(row) => false,
        [first, _] if is_list_marker(&first.text) => false,

        _ => !row.iter().any(|span| span.text.contains(". . . .") || span.text.contains(".....")),
    }
}

/// Whether a row is a part of a displayed equation, whose matrices line up as a table does.
fn is_formula(row: &Row) -> bool {
    let last = &row[row.len() - 1];
    let is_numbered = last.text.starts_with('(') && last.text.ends_with(')') && last.is_number();
    row.iter().any(|span| {
        ["=", "∥", "‖"].contains(&span.text.as_str())
            || (is_numbered && span.text.contains('='))
            || span.text.contains(|c| ('⎛'..='⎭').contains(&c))
    })
}

fn overlaps(span: &Span, column: &(f64, f64)) -> bool {
    span.left < column.1 && span.right > column.0
}

/// Widens the columns to hold a row, unless one of its spans would join two. Until the table `is_settled`, two spans in
/// one column are taken to mean that the rows so far were a heading above several columns.
fn add(columns: &mut Columns, row: &Row, is_settled: bool) -> bool {
    let mut widened = columns.clone();
    let mut previous = None;
    for span in row {
        let index = widened.partition_point(|column| column.1 <= span.left);
        match widened[index..].iter().take_while(|column| overlaps(span, column)).count() {
            0 => widened.insert(index, (span.left, span.right)),
            1 if is_settled || previous != Some(index) => {
                widened[index] = (widened[index].0.min(span.left), widened[index].1.max(span.right));
            }
            _ => return false,
        }
        previous = Some(index);
    }
    *columns = widened;
    true
}
