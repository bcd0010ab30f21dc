//! Extracts the text of a Word document as Markdown.

mod math;
mod numbering;
mod package;
mod styles;
mod tables;
mod writer;

use roxmltree::Node;
use sconce_session::{Range, format};

use self::numbering::Numbering;
use self::package::{Package, Part};
use self::styles::Styles;
use self::writer::Writer;
use super::{Document, Failure, TEXT_LIMIT, pictures_warning, plain};

pub fn extract(bytes: &[u8], range: Option<Range>) -> Result<Document, Failure> {
    let mut package = Package::open(bytes)?;
    let main = package.main_part()?;
    let styles = package.related(&main, &["styles"])?;
    let numbering = package.related(&main, &["numbering"])?;
    let notes = package.related(&main, &["footnotes", "endnotes", "comments"])?;
    let margins = package.related(&main, &["header", "footer"])?;
    let styles = styles.first().map(Part::parse).transpose()?;
    let numbering = numbering.first().map(Part::parse).transpose()?;
    let mut writer = Writer::new(Styles::new(styles.as_ref()), Numbering::new(numbering.as_ref()));

    let document = main.parse()?;
    let body = child(document.root_element(), "body").ok_or_else(|| package::damaged("it has no body"))?;
    let mut sections = vec![writer.part(&main, body)];
    let pictures = writer.pictures;
    for part in &notes {
        sections.extend(writer.notes(part, part.parse()?.root_element()));
    }
    let mut margin_texts = Vec::new();
    for part in &margins {
        let tree = part.parse()?;
        let text = writer.part(part, tree.root_element());
        let label = if name(tree.root_element()) == "hdr" { "Page header" } else { "Page footer" };
        let labelled = format!("{label}: {text}");
        if text.contains(char::is_alphabetic) && !margin_texts.contains(&labelled) {
            margin_texts.push(labelled);
        }
    }
    sections.extend(margin_texts);
    sections.retain(|section| !section.is_empty());
    if sections.is_empty() {
        return Err(match pictures + writer.objects {
            0 => Failure::Empty("it is a Word document without text".to_owned()),
            _ => Failure::Scanned("it is a Word document with only pictures, such as scanned pages".to_owned()),
        });
    }
    let text = sections.join("\n\n") + "\n";

    let mut warnings = Vec::from_iter(pictures_warning(pictures, &text));
    if writer.has_changes {
        warnings.push("It has tracked changes, and is read as if they were all accepted.".to_owned());
    }
    if writer.objects > 0 {
        let objects = format::plural(writer.objects, "embedded object");
        warnings.push(format!("The text of {objects}, such as a chart or an old equation, is left out."));
    }
    let mut document = match range {
        Some(range) => plain::select_lines(text.as_bytes(), range, TEXT_LIMIT)?,
        None => Document { text, ..Document::default() },
    };
    document.warnings.extend(warnings);
    Ok(Document { extracted_from: Some("Word".to_owned()), ..document })
}

/// An element's name without its namespace, which differs between Word's strict and transitional formats.
fn name<'a>(node: Node<'a, '_>) -> &'a str {
    node.tag_name().name()
}

fn child<'a, 'x>(node: Node<'a, 'x>, wanted: &str) -> Option<Node<'a, 'x>> {
    node.children().find(|child| name(*child) == wanted)
}

fn children<'a, 'x>(node: Node<'a, 'x>, wanted: &'static str) -> impl Iterator<Item = Node<'a, 'x>> {
    node.children().filter(move |child| name(*child) == wanted)
}

fn attribute<'a>(node: Node<'a, '_>, wanted: &str) -> Option<&'a str> {
    node.attributes().find(|attribute| attribute.name() == wanted).map(|attribute| attribute.value())
}

fn descend<'a, 'x>(node: Node<'a, 'x>, path: &[&str]) -> Option<Node<'a, 'x>> {
    path.iter().try_fold(node, |node, step| child(node, step))
}

/// The `val` attribute of the element at the end of `path`.
fn value<'a>(node: Node<'a, '_>, path: &[&str]) -> Option<&'a str> {
    attribute(descend(node, path)?, "val")
}

fn number(node: Node, path: &[&str]) -> Option<usize> {
    value(node, path)?.parse().ok()
}

/// Whether the switch at the end of `path` is there and is not turned off.
fn is_on(node: Node, path: &[&str]) -> bool {
    descend(node, path).is_some_and(|switch| !matches!(attribute(switch, "val"), Some("0" | "false" | "off")))
}
