//! Walks a Word document's paragraphs and runs, and writes what a reader would see.

use std::collections::HashMap;
use std::mem;

use roxmltree::Node;

use super::numbering::{LEVELS, Numbering};
use super::package::Part;
use super::styles::{Role, Styles};
use super::{attribute, child, descend, is_on, math, name, tables, value};
use crate::documents::notation;

pub struct Writer<'a> {
    styles: Styles<'a>,
    numbering: Numbering<'a>,
    links: HashMap<String, String>,
    /// The label of each note and comment that the text refers to, by its element's name and its id.
    labels: HashMap<(&'static str, String), (usize, String)>,
    counts: HashMap<&'static str, usize>,
    /// The text boxes in the paragraph that is being written. They follow it.
    boxes: Vec<String>,
    /// The fields that have begun and not ended.
    fields: Vec<Field>,
    pub pictures: usize,
    pub objects: usize,
    pub has_changes: bool,
}

#[derive(Default)]
struct Field {
    instruction: String,
    shows_result: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Paragraph,
    Item,
    Code,
}

/// How a run is set. Neighbouring runs that are set alike are marked together.
#[derive(Clone, Copy, PartialEq)]
enum Setting {
    Plain,
    Raised,
    Lowered,
    Struck,
}

impl<'a> Writer<'a> {
    pub fn new(styles: Styles<'a>, numbering: Numbering<'a>) -> Self {
        Self {
            styles,
            numbering,
            links: HashMap::new(),
            labels: HashMap::new(),
            counts: HashMap::new(),
            boxes: Vec::new(),
            fields: Vec::new(),
            pictures: 0,
            objects: 0,
            has_changes: false,
        }
    }

    pub fn part(&mut self, part: &Part, root: Node) -> String {
        self.links = part.links();
        self.fields.clear();
        self.blocks(root)
    }

    /// Writes the footnotes, endnotes or comments that the text refers to, in the order of the references.
    pub fn notes(&mut self, part: &Part, root: Node) -> Vec<String> {
        self.links = part.links();
        let mut notes = Vec::new();
        for note in root.children() {
            let kind = ["footnote", "endnote", "comment"].into_iter().find(|kind| name(note) == *kind);
            let key = kind.zip(attribute(note, "id").map(str::to_owned));
            if let Some((count, label)) = key.and_then(|key| self.labels.get(&key).cloned()) {
                let author = attribute(note, "author").map(|author| format!("({author}) ")).unwrap_or_default();
                notes.push((count, format!("{label}: {author}{}", self.blocks(note).replace("\n\n", "\n    "))));
            }
        }
        notes.sort();
        notes.into_iter().map(|(_, note)| note).collect()
    }

    pub fn blocks(&mut self, node: Node) -> String {
        let mut blocks = Vec::new();
        self.collect(node, &mut blocks);
        let join = |group: &[(Block, String)]| {
            let texts: Vec<_> = group.iter().map(|(_, text)| text.as_str()).collect();
            match group[0].0 {
                Block::Paragraph => texts.join("\n\n"),
                Block::Item => texts.join("\n"),
                Block::Code => format!("```\n{}\n```", texts.join("\n")),
            }
        };
        blocks.chunk_by(|a, b| a.0 == b.0).map(join).collect::<Vec<_>>().join("\n\n")
    }

    fn collect(&mut self, node: Node, blocks: &mut Vec<(Block, String)>) {
        // A paragraph whose end was deleted goes on in the next one.
        let mut carried = String::new();
        for child in node.children() {
            match name(child) {
                "p" => {
                    let outer_boxes = mem::take(&mut self.boxes);
                    carried += &self.inline(child);
                    let is_drop_cap = descend(child, &["pPr", "framePr"]).and_then(|it| attribute(it, "dropCap"));
                    let is_deleted = ["del", "moveFrom"].iter().any(|it| descend(child, &["pPr", "rPr", it]).is_some());
                    self.has_changes |= is_deleted;
                    if !is_deleted && is_drop_cap.is_none_or(|place| place == "none") {
                        blocks.extend(self.paragraph(child, &mem::take(&mut carried)));
                    }
                    blocks.extend(
                        mem::replace(&mut self.boxes, outer_boxes).into_iter().map(|it| (Block::Paragraph, it)),
                    );
                }
                "tbl" => {
                    let table = tables::write(child, self);
                    blocks.extend((!table.trim().is_empty()).then_some((Block::Paragraph, table)));
                }
                "oMath" | "oMathPara" => blocks.push((Block::Paragraph, math::linear(child))),
                "altChunk" | "subDoc" => self.objects += 1,
                "del" | "moveFrom" => self.has_changes = true,
                "Fallback" if child.prev_sibling_element().is_some() => {}
                _ => self.collect(child, blocks),
            }
        }
        if !carried.trim().is_empty() {
            blocks.push((Block::Paragraph, carried.trim().to_owned()));
        }
    }

    fn paragraph(&mut self, node: Node, text: &str) -> Option<(Block, String)> {
        let depth = self.styles.number(node, &["pPr", "numPr", "ilvl"]).unwrap_or(0).min(LEVELS - 1);
        let list = self.styles.number(node, &["pPr", "numPr", "numId"]);
        let marker = list.and_then(|list| self.numbering.next(list, depth)).map(|marker| marker + " ");
        let role = self.styles.role(node);
        if role == Role::Code && marker.is_none() {
            return Some((Block::Code, text.trim_end().to_owned()));
        }
        let text = Some(text.trim()).filter(|text| !text.is_empty())?;
        Some(match (role, marker) {
            (Role::Heading(level), marker) => {
                let title = text.replace('\n', " ");
                (Block::Paragraph, format!("{} {}{title}", "#".repeat(level), marker.unwrap_or_default()))
            }
            (_, Some(marker)) => (Block::Item, format!("{}{marker}{text}", "    ".repeat(depth))),
            (Role::Quote, None) => (Block::Paragraph, format!("> {}", text.replace('\n', "\n> "))),
            (_, None) => (Block::Paragraph, text.to_owned()),
        })
    }

    fn inline(&mut self, node: Node) -> String {
        let mut runs = Vec::new();
        self.runs(node, Setting::Plain, &mut runs);
        let mut text = String::new();
        for group in runs.chunk_by(|a, b| a.0 == b.0) {
            let piece: String = group.iter().map(|(_, text)| text.as_str()).collect();
            let core = piece.trim();
            let marked = match group[0].0 {
                Setting::Raised if !notation::is_ordinal_suffix(&text, core) => notation::script('^', core),
                Setting::Lowered => notation::script('_', core),
                Setting::Struck if !core.is_empty() => format!("~~{core}~~"),
                _ => core.to_owned(),
            };
            text += &piece.replacen(core, &marked, 1);
        }
        text
    }

    fn runs(&mut self, parent: Node, setting: Setting, runs: &mut Vec<(Setting, String)>) {
        for node in parent.children() {
            let text = match name(node) {
                "pPr" | "rPr" | "sdtPr" | "rt" => continue,
                "r" if is_on(node, &["rPr", "vanish"]) && child(node, "fldChar").is_none() => continue,
                "r" => {
                    self.runs(node, setting_of(node), runs);
                    continue;
                }
                "del" | "moveFrom" => {
                    self.has_changes = true;
                    continue;
                }
                "t" if self.fields.iter().any(|field| !field.shows_result) => continue,
                "t" => text_of(node, parent),
                "tab" | "ptab" => "\t".to_owned(),
                "br" | "cr" => "\n".to_owned(),
                "noBreakHyphen" => "-".to_owned(),
                "sym" => symbol(node).unwrap_or('\u{FFFD}').to_string(),
                "oMath" | "oMathPara" => math::linear(node),
                "hyperlink" => {
                    let text = self.inline(node);
                    let address = attribute(node, "id").and_then(|id| self.links.get(id));
                    address.map(|address| notation::link(&text, address)).unwrap_or(text)
                }
                "footnoteReference" | "endnoteReference" | "commentReference" => {
                    runs.push((Setting::Plain, self.reference(node)));
                    continue;
                }
                "fldChar" | "instrText" => self.field(node),
                "drawing" | "pict" | "object" => self.drawing(node),
                // Each alternative shows the same thing.
                "Fallback" if node.prev_sibling_element().is_some() => continue,
                other => {
                    self.has_changes |= matches!(other, "ins" | "moveTo");
                    self.runs(node, setting, runs);
                    continue;
                }
            };
            if !text.is_empty() {
                runs.push((setting, text));
            }
        }
    }

    fn reference(&mut self, node: Node) -> String {
        let (kind, prefix) = match name(node) {
            "footnoteReference" => ("footnote", ""),
            "endnoteReference" => ("endnote", "endnote-"),
            _ => ("comment", "comment-"),
        };
        let id = attribute(node, "id").unwrap_or_default().to_owned();
        let (_, label) = self.labels.entry((kind, id)).or_insert_with(|| {
            let count = self.counts.entry(kind).or_default();
            *count += 1;
            (*count, format!("[^{prefix}{count}]"))
        });
        label.clone()
    }

    /// Follows a field, which is an instruction and then its result. Returns a form's checkbox, or a link's address.
    fn field(&mut self, node: Node) -> String {
        match (attribute(node, "fldCharType"), self.fields.last_mut()) {
            (Some("begin"), _) => {
                self.fields.push(Field::default());
                if let Some(checkbox) = descend(node, &["ffData", "checkBox"]) {
                    let state = if child(checkbox, "checked").is_some() { "checked" } else { "default" };
                    return if is_on(checkbox, &[state]) { "☒" } else { "☐" }.to_owned();
                }
            }
            (Some("separate"), Some(field)) => field.shows_result = true,
            (Some("end"), _) => {
                let instruction = self.fields.pop().unwrap_or_default().instruction;
                let address = instruction.trim().strip_prefix("HYPERLINK \"").and_then(|rest| rest.split('"').next());
                return address.map(|address| format!(" <{address}>")).unwrap_or_default();
            }
            (None, Some(field)) => field.instruction += node.text().unwrap_or_default(),
            _ => {}
        }
        String::new()
    }

    /// Keeps a drawing's text boxes, and returns what stands for the drawing itself.
    fn drawing(&mut self, node: Node) -> String {
        let find = |tags: &[&str]| node.descendants().find(|inner| tags.contains(&name(*inner)));
        if find(&["txbxContent"]).is_some() {
            let text = self.blocks(node);
            self.boxes.extend((!text.is_empty()).then_some(text));
            return String::new();
        }
        if find(&["OLEObject", "chart", "relIds"]).is_some() {
            self.objects += 1;
            return "[embedded object]".to_owned();
        }
        self.pictures += usize::from(find(&["blip", "imagedata"]).is_some());
        let description = find(&["docPr"]).and_then(|it| attribute(it, "descr")).filter(|it| !it.trim().is_empty());
        description.map(|it| format!("[picture: {}]", it.replace('\n', " "))).unwrap_or_default()
    }
}

fn setting_of(run: Node) -> Setting {
    match value(run, &["rPr", "vertAlign"]) {
        _ if is_on(run, &["rPr", "strike"]) || is_on(run, &["rPr", "dstrike"]) => Setting::Struck,
        Some("superscript") => Setting::Raised,
        Some("subscript") => Setting::Lowered,
        _ => Setting::Plain,
    }
}

/// The text of a `t` element. In the fonts Symbol and Wingdings, letters stand for other signs.
fn text_of(node: Node, run: Node) -> String {
    let font = descend(run, &["rPr", "rFonts"]).and_then(|fonts| attribute(fonts, "ascii")).unwrap_or_default();
    let characters = node.text().unwrap_or_default().chars().filter(|&character| character != '\u{AD}');
    characters.map(|character| notation::symbol(character, font).unwrap_or(character)).collect()
}

fn symbol(node: Node) -> Option<char> {
    let code = char::from_u32(u32::from_str_radix(attribute(node, "char")?, 16).ok()?)?;
    let is_private = ('\u{E000}'..='\u{F8FF}').contains(&code);
    notation::symbol(code, attribute(node, "font")?).or((code > '\u{FF}' && !is_private).then_some(code))
}
