//! Extracts the text of a web page as Markdown.

mod math;
mod tables;
mod writer;

use htmd::HtmlToMarkdown;
use htmd::node::Node;

use self::writer::Writer;
use super::{Document, Failure, pictures_warning, plain};

pub fn extract(bytes: &[u8]) -> Result<Document, Failure> {
    let source = plain::decode(bytes)?;
    let tree = HtmlToMarkdown::builder().scripting_enabled(false).build().html_to_tree(&source)?;
    let root = tree.root();
    let mut writer = Writer::default();
    let body = writer.blocks(&root);
    if is_template(&root, &body) {
        return Ok(Document { text: source, ..Document::default() });
    }
    let find = |tag: &str| root.find(|node| node.tag_name() == Some(tag));
    // The notice in a `noscript` element, or a word such as "Loading", is not the page's text.
    let own_text = body.len().saturating_sub(writer.noscript_bytes.min(NOTICE_BYTES));
    let is_placeholder = body.to_lowercase().starts_with("loading") && own_text < 20;
    if (own_text == 0 || is_placeholder) && find("script").is_some() {
        let reason = "it is a web page that has no text until its scripts run; print it to PDF from a browser, or \
                      add :1- to its name for its source";
        return Err(Failure::NeedsScripts(reason.to_owned()));
    }
    if body.is_empty() {
        return Err(Failure::Empty("it is a web page without text; add :1- to its name for its source".to_owned()));
    }
    let mut warnings = Vec::from_iter(pictures_warning(writer.pictures, &body));
    if writer.frames > 0 && body.len() < NOTICE_BYTES {
        warnings.push("It shows other pages in frames, whose text is not in this file.".to_owned());
    }
    let title = find("title").filter(|title| title.parent().is_some_and(|parent| parent.tag_name() == Some("head")));
    let title = title.map(|title| collapse(&text_of(&title))).filter(|title| !body.contains(title));
    let text = match title {
        Some(title) => format!("Title: {title}\n\n{body}\n"),
        None => body + "\n",
    };
    Ok(Document { text, extracted_from: Some("HTML".to_owned()), warnings })
}

/// The length up to which a text may be a mere notice, such as one that asks for JavaScript.
const NOTICE_BYTES: usize = 300;

/// Whether the page is the source of a template. A page about templates has their tags too, but in code, or among much
/// other text.
fn is_template(root: &Node, text: &str) -> bool {
    const BYTES_PER_TAG: usize = 400;
    template_tags(root) * BYTES_PER_TAG > text.len()
}

fn template_tags(node: &Node) -> usize {
    let count = |text: &str| ["{{", "{%", "<%", "<?php", "<?="].iter().map(|tag| text.matches(tag).count()).sum();
    if let Some(text) = node.text() {
        return count(&text);
    }
    if let Some(comment) = node.comment() {
        return usize::from(comment.starts_with("?php") || comment.starts_with("?="));
    }
    if let Some("script" | "style" | "pre" | "code" | "tt" | "textarea" | "template" | "math") = node.tag_name() {
        return 0;
    }
    let in_addresses: usize =
        ["href", "src", "action"].iter().filter_map(|it| node.attr(it)).map(|it| count(&it)).sum();
    in_addresses + children(node).map(|child| template_tags(&child)).sum::<usize>()
}

fn children<'a>(node: &Node<'a>) -> impl Iterator<Item = Node<'a>> + use<'a> {
    std::iter::successors(node.first_child(), Node::next_sibling)
}

fn attribute(node: &Node, name: &str) -> String {
    node.attr(name).map(|value| value.to_string()).unwrap_or_default()
}

/// Whether a reader of the page would not see the element. Style sheets are not applied.
fn is_hidden(node: &Node) -> bool {
    const UNSEEN: [&str; 12] = [
        "head", "script", "style", "template", "svg", "canvas", "audio", "video", "datalist", "title", "rp", "noembed",
    ];
    let Some(tag) = node.tag_name() else { return false };
    let style = attribute(node, "style").to_ascii_lowercase().replace(char::is_whitespace, "");
    let is_styled_away =
        style.split(';').any(|it| it.starts_with("display:none") || it.starts_with("visibility:hidden"));
    // Some pages hide their whole body until a script has run.
    let is_marked = !matches!(tag, "html" | "body")
        && (is_styled_away || node.attr("hidden").is_some_and(|value| &*value != "until-found"));
    UNSEEN.contains(&tag) || is_marked || (tag == "dialog" && node.attr("open").is_none())
}

/// The text in a node, with its white space as it is.
fn text_of(node: &Node) -> String {
    let mut text = node.text().map(|text| text.to_string()).unwrap_or_default();
    for child in children(node).filter(|child| !is_hidden(child)) {
        text += &text_of(&child);
        match child.tag_name() {
            Some("br") => text.push('\n'),
            Some("div" | "p" | "li" | "tr") if !text.ends_with('\n') => text.push('\n'),
            _ => {}
        }
    }
    text
}

fn collapse(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
