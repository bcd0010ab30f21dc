//! Writes a Word table, with its merged cells in their places.

use roxmltree::Node;

use super::writer::Writer;
use super::{attribute, descend, name, number};
use crate::documents::table;

/// The most columns that a cell spans. Word's own tables have at most 63.
const SPAN_LIMIT: usize = 64;

pub fn write(node: Node, writer: &mut Writer) -> String {
    let mut rows: Vec<Vec<String>> = Vec::new();
    for row in parts(node, "tr") {
        if descend(row, &["trPr", "del"]).is_some() {
            writer.has_changes = true;
            continue;
        }
        let mut texts = vec![String::new(); number(row, &["trPr", "gridBefore"]).unwrap_or(0).min(SPAN_LIMIT)];
        let cells = parts(row, "tc");
        for &cell in &cells {
            let merge = descend(cell, &["tcPr", "vMerge"]);
            let text = match rows.last().and_then(|above| above.get(texts.len())) {
                Some(above) if merge.is_some_and(|it| attribute(it, "val") != Some("restart")) => table::merged(above),
                _ => writer.blocks(cell),
            };
            // A cell that is alone in its row is a heading within the table, and is not repeated.
            let further = if cells.len() == 1 { String::new() } else { table::merged(&text) };
            let end = texts.len() + number(cell, &["tcPr", "gridSpan"]).unwrap_or(1).clamp(1, SPAN_LIMIT);
            texts.push(text);
            texts.resize(end, further);
        }
        rows.push(texts);
    }
    // A table of one column only puts a frame around its text.
    if rows.iter().all(|row| row.len() < 2) { rows.concat().join("\n\n") } else { table::markdown(&rows) }
}

/// The rows of a table or the cells of a row, which content controls may enclose.
fn parts<'a, 'x>(node: Node<'a, 'x>, tag: &str) -> Vec<Node<'a, 'x>> {
    let within = |child: Node<'a, 'x>| match name(child) {
        "sdt" | "sdtContent" | "customXml" => parts(child, tag),
        found if found == tag => vec![child],
        _ => Vec::new(),
    };
    node.children().flat_map(within).collect()
}
