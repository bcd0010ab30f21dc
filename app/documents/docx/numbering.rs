//! Counts list items and numbered headings. A document stores only the rules, and not the numbers that Word shows.

use std::collections::{HashMap, HashSet};

use roxmltree::{Document, Node};

use super::{attribute, child, children, is_on, number, value};
use crate::documents::notation;

pub const LEVELS: usize = 9;

#[derive(Default)]
pub struct Numbering<'a> {
    /// The `num` elements, which paragraphs refer to.
    lists: HashMap<usize, Node<'a, 'a>>,
    /// The `abstractNum` elements. The lists that refer to one share its counters.
    definitions: HashMap<usize, Node<'a, 'a>>,
    /// The definitions that other definitions refer to by the name of a style.
    linked: HashMap<&'a str, usize>,
    counters: HashMap<usize, [Option<usize>; LEVELS]>,
    /// The levels of lists that have had an item. A list may restart the count with its first one.
    started: HashSet<(usize, usize)>,
}

impl<'a> Numbering<'a> {
    pub fn new(tree: Option<&'a Document<'a>>) -> Self {
        let Some(tree) = tree else { return Self::default() };
        let by_id = |tag, id| -> HashMap<usize, Node> {
            children(tree.root_element(), tag).filter_map(|it| Some((attribute(it, id)?.parse().ok()?, it))).collect()
        };
        let definitions = by_id("abstractNum", "abstractNumId");
        let linked = definitions.iter().filter_map(|(id, node)| Some((value(*node, &["styleLink"])?, *id))).collect();
        Self { lists: by_id("num", "numId"), definitions, linked, ..Self::default() }
    }

    /// Counts an item, and returns its marker, such as `-` or `2.1.`.
    pub fn next(&mut self, list_id: usize, depth: usize) -> Option<String> {
        let list = *self.lists.get(&list_id)?;
        let mut id = number(list, &["abstractNumId"])?;
        if let Some(style) = value(*self.definitions.get(&id)?, &["numStyleLink"]) {
            id = *self.linked.get(style)?;
        }
        let definition = *self.definitions.get(&id)?;
        let at_depth = |parent: Node<'a, 'a>, tag, depth: usize| {
            children(parent, tag).find(|node| attribute(*node, "ilvl").is_some_and(|it| it.parse() == Ok(depth)))
        };
        let level = |depth| {
            let overridden = at_depth(list, "lvlOverride", depth).and_then(|node| child(node, "lvl"));
            overridden.or_else(|| at_depth(definition, "lvl", depth))
        };
        let restart = |depth| number(at_depth(list, "lvlOverride", depth)?, &["startOverride"]);
        let start = |depth| restart(depth).or_else(|| number(level(depth)?, &["start"])).unwrap_or(0);

        let own = level(depth)?;
        let counters = self.counters.entry(id).or_default();
        if self.started.insert((list_id, depth)) && restart(depth).is_some() {
            counters[depth] = None;
        }
        counters[depth] = Some(counters[depth].map_or_else(|| start(depth), |count| count.saturating_add(1)));
        for (deeper, counter) in counters.iter_mut().enumerate().skip(depth + 1) {
            if level(deeper).and_then(|level| number(level, &["lvlRestart"])).is_none_or(|after| depth < after) {
                *counter = None;
            }
        }
        let mut marker = value(own, &["lvlText"]).unwrap_or_default().trim().to_owned();
        if value(own, &["numFmt"]) == Some("bullet") && !marker.is_empty() {
            return Some(if matches!(marker.as_str(), "☐" | "☒") { format!("- {marker}") } else { "-".to_owned() });
        }
        for (outer, counter) in counters.iter_mut().enumerate().take(depth + 1) {
            let count = *counter.get_or_insert_with(|| start(outer));
            let format = level(outer).and_then(|level| value(level, &["numFmt"])).filter(|_| !is_on(own, &["isLgl"]));
            marker = marker.replace(&format!("%{}", outer + 1), &counter_text(count, format));
        }
        Some(marker).filter(|marker| !marker.is_empty())
    }
}

fn counter_text(count: usize, format: Option<&str>) -> String {
    let style = match format {
        Some("none") => return String::new(),
        Some("decimalZero") => return format!("{count:02}"),
        Some("lowerLetter") => "a",
        Some("upperLetter") => "A",
        Some("lowerRoman") => "i",
        Some("upperRoman") => "I",
        _ => "1",
    };
    notation::counter(count as i64, style)
}
