//! Tells what a paragraph is, from its own properties and from the styles that it inherits.

use std::collections::HashMap;
use std::iter;

use roxmltree::{Document, Node};

use super::{attribute, children, number, value};

/// How far `basedOn` is followed. Styles may refer to each other in a circle.
const INHERITANCE_LIMIT: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Body,
    Heading(usize),
    Code,
    Quote,
}

pub struct Styles<'a>(HashMap<&'a str, Node<'a, 'a>>);

impl<'a> Styles<'a> {
    pub fn new(tree: Option<&'a Document<'a>>) -> Self {
        let styles = tree.into_iter().flat_map(|tree| children(tree.root_element(), "style"));
        Self(styles.filter_map(|style| Some((attribute(style, "styleId")?, style))).collect())
    }

    /// A paragraph's style, and then the styles that it is based on.
    fn lineage(&self, paragraph: Node) -> impl Iterator<Item = Node<'a, 'a>> {
        let first = value(paragraph, &["pPr", "pStyle"]).and_then(|id| self.0.get(id).copied());
        iter::successors(first, |style| self.0.get(value(*style, &["basedOn"])?).copied()).take(INHERITANCE_LIMIT)
    }

    pub fn number(&self, paragraph: Node, path: &[&str]) -> Option<usize> {
        number(paragraph, path).or_else(|| self.lineage(paragraph).find_map(|style| number(style, path)))
    }

    pub fn role(&self, paragraph: Node) -> Role {
        // A built-in style has its English name in every language's Word, while its id is translated.
        let names = self.lineage(paragraph).filter_map(|style| value(style, &["name"]));
        let named = names.chain(value(paragraph, &["pPr", "pStyle"])).find_map(|name| {
            match name.to_lowercase().replace(' ', "").as_str() {
                "title" => Some(Role::Heading(1)),
                "subtitle" => Some(Role::Body),
                "sourcecode" | "code" | "htmlpreformatted" | "preformattedtext" => Some(Role::Code),
                "quote" | "intensequote" | "blocktext" | "quotations" => Some(Role::Quote),
                name => Some(Role::Heading(name.strip_prefix("heading")?.parse::<usize>().ok()?.clamp(1, 6))),
            }
        });
        let outline = || self.number(paragraph, &["pPr", "outlineLvl"]).filter(|&level| level < 9);
        named.or_else(|| outline().map(|level| Role::Heading(level.min(5) + 1))).unwrap_or(Role::Body)
    }
}
