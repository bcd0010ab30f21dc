//! Tells a page's tables of data from those that only lay it out, and writes the former.

use htmd::node::Node;

use super::writer::Writer;
use super::{attribute, children, is_hidden};
use crate::documents::table;

/// The most columns that a cell spans, as in browsers.
const SPAN_LIMIT: usize = 1000;

/// The table as Markdown, or `None` if it only lays the page out.
pub fn data_table(node: &Node, writer: &mut Writer) -> Option<String> {
    let mut sections = parts(node, &["thead", "tbody", "tfoot"]);
    sections.sort_by_key(|section| ["thead", "tbody", "tfoot"].iter().position(|tag| section.tag_name() == Some(tag)));
    let cells_by_row = |section| parts(section, &["tr"]).iter().map(|row| parts(row, &["td", "th"])).collect();
    let sections: Vec<Vec<Vec<Node>>> = sections.iter().map(cells_by_row).collect();
    if is_layout(node, &sections.concat()) {
        return None;
    }
    let grid: Vec<_> = sections.iter().flat_map(|rows| place_cells(rows, writer)).collect();
    let mut blocks: Vec<_> = parts(node, &["caption"]).iter().map(|caption| writer.blocks(caption)).collect();
    blocks.push(table::markdown(&grid));
    Some(blocks.join("\n\n"))
}

fn parts<'a>(node: &Node<'a>, tags: &[&str]) -> Vec<Node<'a>> {
    children(node)
        .filter(|child| child.tag_name().is_some_and(|tag| tags.contains(&tag)) && !is_hidden(child))
        .collect()
}

fn is_layout(node: &Node, rows: &[Vec<Node>]) -> bool {
    let cells = || rows.iter().flatten();
    let is_block = |node: &Node| matches!(node.tag_name(), Some("table" | "pre" | "h1" | "h2" | "h3" | "form"));
    let has_headers = cells().any(|cell| cell.tag_name() == Some("th"));
    matches!(attribute(node, "role").as_str(), "presentation" | "none")
        || rows.len() < 2
        || rows.iter().all(|row| row.len() < 2)
        || (!has_headers && cells().any(|cell| cell.find(is_block).is_some()))
}

/// Gives each cell its place in the grid, around the cells that span several rows or columns.
fn place_cells(rows: &[Vec<Node>], writer: &mut Writer) -> Vec<Vec<String>> {
    let mut grid: Vec<Vec<Option<String>>> = vec![Vec::new(); rows.len()];
    for (top, cells) in rows.iter().enumerate() {
        let mut left = 0;
        for cell in cells {
            while grid[top].get(left).is_some_and(Option::is_some) {
                left += 1;
            }
            let span = |name| attribute(cell, name).trim().parse().unwrap_or(1usize);
            let right = left + span("colspan").clamp(1, SPAN_LIMIT);
            let height = if span("rowspan") == 0 { rows.len() } else { span("rowspan") };
            let text = writer.blocks(cell);
            for row in grid[top..].iter_mut().take(height) {
                row.resize(row.len().max(right), None);
                // A cell that is alone in its row is a heading within the table, and is not repeated.
                row[left..right].fill(Some(if cells.len() == 1 && left == 0 {
                    String::new()
                } else {
                    table::merged(&text)
                }));
            }
            grid[top][left] = Some(text);
        }
    }
    grid.into_iter().map(|row| row.into_iter().map(Option::unwrap_or_default).collect()).collect()
}
