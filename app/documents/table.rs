//! Writes a table as Markdown.

/// Writes rows of cells, with the first row as the header. Rows and columns that are wholly empty are left out. Cells
/// are not padded, since that would cost tokens.
pub fn markdown(rows: &[Vec<String>]) -> String {
    let is_filled = |cell: &String| !cell.trim().is_empty();
    let rows: Vec<_> = rows.iter().filter(|row| row.iter().any(is_filled)).collect();
    let width = rows.iter().map(|row| row.len()).max().unwrap_or(0);
    let is_used = |column: &usize| rows.iter().any(|row| row.get(*column).is_some_and(is_filled));
    let columns: Vec<usize> = (0..width).filter(is_used).collect();
    let mut lines = Vec::new();
    for row in &rows {
        let cells: Vec<_> =
            columns.iter().map(|&column| row.get(column).map_or(String::new(), |it| cell(it))).collect();
        lines.push(format!("| {} |", cells.join(" | ")));
        if lines.len() == 1 {
            lines.push(format!("|{}", "---|".repeat(columns.len())));
        }
    }
    lines.join("\n")
}

fn cell(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines.join("<br>").replace('|', "\\|")
}

/// The text for the further places that a merged cell covers. A label is repeated, so that each row and column can be
/// read alone. A long text is not worth its tokens, and a repeated number would be counted twice.
pub fn merged(text: &str) -> String {
    const LABEL_BYTES: usize = 60;
    let text = text.trim();
    let is_label = text.len() <= LABEL_BYTES && text.chars().any(char::is_alphabetic);
    if is_label || text.is_empty() { text.to_owned() } else { "(merged)".to_owned() }
}
