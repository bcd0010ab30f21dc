//! Writes a page's rows as paragraphs, listings and tables.

use super::characters::is_unspaced;
use super::spans::{self, Row, Span};
use super::{hyphens, tabular};

pub fn write(regions: Vec<Vec<Row>>) -> String {
    let mut text = String::new();
    for rows in regions {
        write_region(&rows, &mut text);
    }
    text
}

fn write_region(rows: &[Row], text: &mut String) {
    let left = rows.iter().map(|row| row[0].left).fold(f64::MAX, f64::min);
    let leading = usual_leading(rows);
    let mut above: Option<&Row> = None;
    let mut index = 0;
    while let Some(row) = rows.get(index) {
        let table = if row[0].is_table { Some((row[0].text.clone(), 1)) } else { tabular::table_at(&rows[index..]) };
        if let Some((table, length)) = table {
            append(text, "\n\n", &table);
            above = None;
            index += length;
            continue;
        }
        let pitch = pitch(row);
        let line = match pitch {
            Some(pitch) => listing_line(row, left, pitch),
            None => without_leaders(&spans::line(row)),
        };
        match above {
            // A sentence may go on at the top of the next column.
            None if index == 0 && text.ends_with(is_mid_sentence) && line.starts_with(char::is_lowercase) => {
                run_on(text, &line)
            }
            Some(above) if !is_set_off(above, row, leading) => {
                let nearby = &rows[index.saturating_sub(3)..rows.len().min(index + 2)];
                if pitch.is_none() && self::pitch(above).is_none() && is_wrapped(above, row, nearby) {
                    run_on(text, &line);
                } else {
                    append(text, "\n", &line);
                }
            }
            _ => append(text, "\n\n", &line),
        }
        above = Some(row);
        index += 1;
    }
}

fn is_mid_sentence(last: char) -> bool {
    last.is_lowercase() || matches!(last, '-' | ',')
}

/// The text of a ruled cell.
pub fn cell(lines: &[Row]) -> String {
    let mut text = String::new();
    for row in lines {
        let line = spans::line(row);
        let are_numbers = row[0].is_number() && text.ends_with(|c: char| c.is_ascii_digit());
        if starts_item(&line) || are_numbers { append(&mut text, "\n", &line) } else { run_on(&mut text, &line) }
    }
    text
}

fn append(text: &mut String, separator: &str, line: &str) {
    if !text.is_empty() {
        *text += separator;
    }
    *text += line;
}

/// Continues a sentence with its next line.
pub fn run_on(text: &mut String, line: &str) {
    let before_hyphen = text.strip_suffix('-').and_then(|text| text.chars().next_back());
    if before_hyphen.is_some_and(char::is_alphabetic) && line.starts_with(char::is_lowercase) {
        text.pop();
        text.push(hyphens::BREAK);
        return text.push_str(line);
    }
    let is_joined = before_hyphen.is_some_and(char::is_alphanumeric)
        || (text.ends_with(is_unspaced) && line.starts_with(is_unspaced));
    append(text, if is_joined { "" } else { " " }, line);
}

/// The usual distance between baselines, in ems.
fn usual_leading(rows: &[Row]) -> f64 {
    let steps = rows.windows(2).map(|pair| (pair[1][0].baseline - pair[0][0].baseline) / pair[1][0].size);
    let mut steps: Vec<_> = steps.filter(|step| (0.9..2.5).contains(step)).collect();
    steps.sort_by(f64::total_cmp);
    steps.get(steps.len() / 3).copied().unwrap_or(1.2)
}

fn is_set_off(above: &Row, row: &Row, leading: f64) -> bool {
    let (above, row) = (&above[0], &row[0]);
    row.baseline - above.baseline > (leading + 0.2) * row.size.max(above.size)
        || (row.size / above.size - 1.0).abs() > 0.15
}

/// Whether a line ended only because the next word did not fit. The `nearby` lines show where the margin is.
fn is_wrapped(above: &Row, row: &Row, nearby: &[Row]) -> bool {
    let end = |row: &Row| row[row.len() - 1].right;
    let (first, last) = (&row[0], &above[above.len() - 1]);
    let margin = nearby.iter().map(end).fold(f64::MIN, f64::max);
    let word = first.text.split(' ').next().unwrap_or_default().chars().count().min(20) + 2;
    let is_full =
        margin - last.right < word as f64 * 0.55 * first.size && above.iter().map(Span::words).sum::<usize>() >= 4;
    let goes_on = first.text.starts_with(|c: char| c.is_lowercase() || is_unspaced(c));
    if starts_item(&first.text) || last.text.contains(". . . .") || last.text.contains(".....") {
        return false;
    }
    if goes_on && last.text.ends_with('-') {
        return true;
    }
    // Before a capital, only a justified line or an open sentence shows that no new item starts.
    let is_justified = nearby.iter().filter(|row| (end(row) - last.right).abs() < 0.3).count() > 2 && !last.is_number();
    let is_open = last.text.ends_with(',') || (is_justified && !last.text.ends_with(|c: char| c.is_ascii_digit()));
    is_full
        && last.right - above[0].left > 12.0 * last.size
        && (goes_on || (is_open && first.left < above[0].left + 1.0))
}

fn starts_item(line: &str) -> bool {
    line.split(' ').next().is_some_and(is_list_marker)
}

/// Whether the text is a bullet, or a counter such as `1.`, `(b)` or `[12]`.
pub fn is_list_marker(text: &str) -> bool {
    let counter = text.strip_suffix(['.', ')', ']']).map(|counter| counter.trim_start_matches(['(', '[']));
    let is_counter = |counter: &str| {
        (1..=3).contains(&counter.len()) && (counter.len() == 1 || counter.chars().all(|c| "0123456789ivx".contains(c)))
    };
    text.parse().is_ok_and(|sign: char| "•◦▪▫■□●○‣⁃–-*·►✓\u{FFFD}".contains(sign)) || counter.is_some_and(is_counter)
}

fn pitch(row: &Row) -> Option<f64> {
    row[0].pitch.filter(|_| row.iter().all(|span| span.pitch.is_some()))
}

/// Writes a line of monospace text with its indentation and its gaps, which have a meaning in code.
fn listing_line(row: &Row, margin: f64, pitch: f64) -> String {
    const GAP_LIMIT: usize = 100;
    let mut line = String::new();
    let mut right = margin;
    for span in row {
        let gap = (((span.left - right) / pitch).round() as usize).clamp(usize::from(!line.is_empty()), GAP_LIMIT);
        line += &" ".repeat(gap);
        line += &span.text;
        right = span.right;
    }
    line
}

/// Shortens the rows of dots in a table of contents, each of which would cost dozens of tokens.
fn without_leaders(line: &str) -> String {
    let characters: Vec<char> = line.chars().collect();
    let is_leader = |character: &char| matches!(character, '.' | ' ');
    let shorten = |run: &[char]| match run.iter().filter(|&&character| character == '.').count() {
        ..5 => run.iter().collect(),
        _ => " … ".to_owned(),
    };
    characters.chunk_by(|a, b| is_leader(a) == is_leader(b)).map(shorten).collect()
}
