//! Walks a page's tree, and writes what a reader would see. Nothing is escaped, since a model reads the result.

use std::mem;

use htmd::node::Node;

use super::{attribute, children, collapse, is_hidden, math, tables, text_of};
use crate::documents::notation;

#[rustfmt::skip]
const PARAGRAPHS: [&str; 17] = [
    "address", "article", "aside", "center", "details", "dl", "fieldset", "figure", "footer", "form", "header", "hr",
    "main", "nav", "p", "section", "dialog",
];
const LINES: [&str; 10] = ["caption", "dd", "div", "dt", "figcaption", "legend", "li", "summary", "td", "th"];

#[derive(Default)]
pub struct Writer {
    text: String,
    /// The pictures that have no description.
    pub pictures: usize,
    pub frames: usize,
    pub noscript_bytes: usize,
    /// Whether the walk is in a menu, whose links would cost many tokens and say nothing.
    in_navigation: bool,
}

impl Writer {
    /// The text of a node's children, apart from what has been written so far.
    pub fn blocks(&mut self, node: &Node) -> String {
        let outer = mem::take(&mut self.text);
        self.children(node);
        mem::replace(&mut self.text, outer).trim().to_owned()
    }

    fn children(&mut self, node: &Node) {
        for child in children(node) {
            self.node(&child);
        }
    }

    fn node(&mut self, node: &Node) {
        if let Some(text) = node.text() {
            return self.words(&text);
        }
        let Some(tag) = node.tag_name() else { return };
        let class = attribute(node, "class");
        // KaTeX, MathJax and Wikipedia give each formula twice: drawn, and as MathML that is hidden.
        let is_formula = tag == "mjx-container"
            || class.split(' ').any(|class| matches!(class, "katex" | "mwe-math-element"))
            || tag == "math";
        if is_formula && let Some(formula) = math::find(node) {
            return self.text.push_str(&formula);
        }
        if tag == "script" && attribute(node, "type").starts_with("math/tex") {
            return self.text.push_str(&format!("${}$", text_of(node).trim()));
        }
        if is_hidden(node) {
            return;
        }
        let was_in_navigation = self.in_navigation;
        self.in_navigation |= matches!(tag, "nav" | "footer") || attribute(node, "role") == "navigation";
        self.element(node, tag);
        self.in_navigation = was_in_navigation;
    }

    fn element(&mut self, node: &Node, tag: &str) {
        match tag {
            "h1" | "h2" | "h3" | "h4" | "h5" | "h6" => {
                let title = collapse(&self.blocks(node));
                if !title.is_empty() {
                    self.block(&format!("{} {title}", "#".repeat(tag[1..].parse().unwrap_or(1))));
                }
            }
            "pre" | "xmp" | "listing" => self.code_block(node),
            "code" | "kbd" | "samp" | "tt" if node.find(|inner| inner.tag_name() == Some("pre")).is_none() => {
                self.code_span(node);
            }
            "ul" | "ol" | "menu" => self.list(node, tag == "ol"),
            "blockquote" => {
                let lines: Vec<_> = self.blocks(node).lines().map(|line| format!("> {line}")).collect();
                self.block(&lines.join("\n"));
            }
            "table" => match tables::data_table(node, self) {
                Some(table) => self.block(&table),
                None => self.between_breaks(node, 2),
            },
            "a" => self.link(node),
            "sup" | "sub" => self.rewrite(node, |before, text| {
                let is_plain = notation::is_ordinal_suffix(before, text) || text.starts_with('[');
                let after = if text.ends_with(' ') { " " } else { "" };
                let mark = if tag == "sup" { '^' } else { '_' };
                if is_plain { text.to_owned() } else { notation::script(mark, text) + after }
            }),
            "del" | "s" | "strike" => self.rewrite(node, |_, text| match text.trim() {
                "" => text.to_owned(),
                struck => text.replacen(struck, &format!("~~{struck}~~"), 1),
            }),
            "rt" => self.rewrite(node, |_, text| format!("({text})")),
            "br" => {
                self.trim_spaces();
                if !self.text.ends_with("\n\n") {
                    self.text.push('\n');
                }
            }
            "img" => self.picture(node),
            "iframe" | "frame" => self.frames += 1,
            "input" => self.input(node),
            "select" => {
                let chosen = node.find(|option| option.attr("selected").is_some());
                self.words(&format!(" {} ", chosen.map(|option| text_of(&option)).unwrap_or_default()));
            }
            "button" | "label" | "textarea" => self.rewrite(node, |_, text| format!("{} ", text.trim_end())),
            "noscript" => {
                let text = self.blocks(node);
                self.noscript_bytes += text.len();
                self.block(&text);
            }
            _ if PARAGRAPHS.contains(&tag) => self.between_breaks(node, 2),
            _ if LINES.contains(&tag) => self.between_breaks(node, 1),
            _ => self.children(node),
        }
    }

    fn words(&mut self, text: &str) {
        for character in text.chars().filter(|character| !matches!(character, '\u{AD}' | '\u{200B}')) {
            if !character.is_ascii_whitespace() && character != '\u{A0}' {
                self.text.push(character);
            } else if !self.text.is_empty() && !self.text.ends_with([' ', '\n']) {
                self.text.push(' ');
            }
        }
    }

    /// Writes a node's children, and replaces their text with what `change` makes of the text before them and theirs.
    fn rewrite(&mut self, node: &Node, change: impl FnOnce(&str, &str) -> String) {
        let start = self.text.trim_end_matches(' ').len();
        self.children(node);
        let start = self.text.len() - self.text[start..].trim_start_matches([' ', '\n']).len();
        let text = self.text.split_off(start);
        let changed = change(&self.text, &text);
        self.text += &changed;
    }

    fn trim_spaces(&mut self) {
        self.text.truncate(self.text.trim_end_matches(' ').len());
    }

    /// Makes the text end in at least so many line feeds.
    fn end_line(&mut self, feeds: usize) {
        self.trim_spaces();
        let present = self.text.len() - self.text.trim_end_matches('\n').len();
        if !self.text.is_empty() {
            self.text += &"\n".repeat(feeds.saturating_sub(present));
        }
    }

    fn between_breaks(&mut self, node: &Node, feeds: usize) {
        self.end_line(feeds);
        self.children(node);
        self.end_line(feeds);
    }

    fn block(&mut self, text: &str) {
        self.end_line(2);
        self.text += text;
        self.end_line(2);
    }

    fn code_block(&mut self, node: &Node) {
        let code = text_of(node);
        if code.trim().is_empty() {
            return;
        }
        let classes = [Some(node.clone()), node.first_child()].map(|it| it.map(|it| attribute(&it, "class")));
        let mut classes = classes.iter().flatten().flat_map(|classes| classes.split_whitespace());
        let language = classes.find_map(|class| class.strip_prefix("language-")).unwrap_or_default();
        let fence = "`".repeat(backticks_around(&code).max(3));
        self.block(&format!("{fence}{language}\n{}\n{fence}", code.strip_suffix('\n').unwrap_or(&code)));
    }

    fn code_span(&mut self, node: &Node) {
        let code = text_of(node);
        if node.find(|inner| inner.tag_name() == Some("br")).is_some() {
            return self.code_block(node);
        }
        if code.trim().is_empty() {
            return self.words(&code);
        }
        let fence = "`".repeat(backticks_around(&code));
        let pad = if fence.len() > 1 { " " } else { "" };
        self.text += &format!("{fence}{pad}{}{pad}{fence}", code.replace('\n', " "));
    }

    fn list(&mut self, node: &Node, is_ordered: bool) {
        let items: Vec<_> = children(node).filter(|item| !is_hidden(item)).collect();
        let is_item = |node: &Node| node.tag_name() == Some("li");
        let step = if node.attr("reversed").is_some() { -1 } else { 1 };
        let first = if step < 0 { items.iter().filter(|item| is_item(item)).count() as i64 } else { 1 };
        let mut number = attribute(node, "start").parse().unwrap_or(first);
        let feeds = if node.parent().is_some_and(|parent| is_item(&parent)) { 1 } else { 2 };
        self.end_line(feeds);
        for item in &items {
            if !is_item(item) {
                self.node(item);
                continue;
            }
            number = attribute(item, "value").parse().unwrap_or(number);
            let counter = notation::counter(number, &attribute(node, "type"));
            let marker = if is_ordered { counter + ". " } else { "- ".to_owned() };
            number = number.saturating_add(step);
            let text = self.blocks(item);
            let indent = " ".repeat(marker.len());
            self.end_line(1);
            for (index, line) in text.lines().enumerate() {
                if !line.is_empty() {
                    self.text += if index == 0 { &marker } else { &indent };
                }
                self.text += line;
                self.text.push('\n');
            }
        }
        self.end_line(feeds);
    }

    /// Keeps the address only of a link to another site. A relative one means nothing away from the page.
    fn link(&mut self, node: &Node) {
        const ADDRESS_BYTES: usize = 200;
        let address = attribute(node, "href");
        if address.starts_with('#') && matches!(text_of(node).trim(), "¶" | "§" | "#" | "🔗") {
            return;
        }
        let is_absolute = ["http://", "https://", "mailto:"].iter().any(|scheme| address.starts_with(scheme));
        if is_absolute && address.len() <= ADDRESS_BYTES && !self.in_navigation {
            self.rewrite(node, |_, text| notation::link(text, &address));
        } else {
            self.children(node);
        }
    }

    fn picture(&mut self, node: &Node) {
        const ICON_PIXELS: u32 = 100;
        let is_icon = attribute(node, "width").parse().is_ok_and(|width: u32| width < ICON_PIXELS);
        match node.attr("alt").map(|description| collapse(&description)) {
            // An empty description marks a picture as decoration.
            Some(description) if description.is_empty() => {}
            Some(description) => self.words(&format!("[picture: {description}]")),
            None if is_icon || self.in_navigation => {}
            None => self.pictures += 1,
        }
    }

    fn input(&mut self, node: &Node) {
        match attribute(node, "type").to_ascii_lowercase().as_str() {
            "checkbox" | "radio" => self.words(if node.attr("checked").is_some() { "[x] " } else { "[ ] " }),
            "hidden" | "password" | "image" | "file" => {}
            _ => self.words(&format!(" {} ", attribute(node, "value"))),
        }
    }
}

/// How many backticks it takes to enclose `code`.
fn backticks_around(code: &str) -> usize {
    code.split(|character| character != '`').map(str::len).max().unwrap_or(0) + 1
}
