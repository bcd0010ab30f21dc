//! Writes MathML as text.

use htmd::node::Node;

use super::{attribute, children, collapse, text_of};
use crate::documents::notation::{fraction, root, script};

/// The formula that `node` is or holds, as its LaTeX source if the page has that.
pub fn find(node: &Node) -> Option<String> {
    let is_math = |node: &Node| node.tag_name() == Some("math");
    let math = if is_math(node) { node.clone() } else { node.find(is_math)? };
    let annotation = math.find(|node| attribute(node, "encoding") == "application/x-tex");
    let source = annotation.map_or_else(|| attribute(&math, "alttext"), |annotation| text_of(&annotation));
    Some(if source.trim().is_empty() { linear(&math) } else { format!("${}$", collapse(&source)) })
}

fn linear(node: &Node) -> String {
    let elements = children(node).filter(|child| child.tag_name().is_some());
    let parts: Vec<String> = elements.map(|child| linear(&child)).collect();
    match (node.tag_name().unwrap_or_default(), parts.as_slice()) {
        ("annotation" | "annotation-xml" | "mphantom", _) => String::new(),
        ("msup" | "mover", [base, above]) => format!("{base}{}", script('^', above)),
        ("msub" | "munder", [base, below]) => format!("{base}{}", script('_', below)),
        ("msubsup" | "munderover", [base, below, above]) => {
            format!("{base}{}{}", script('_', below), script('^', above))
        }
        ("mfrac", [numerator, denominator]) => fraction(numerator, denominator),
        ("msqrt", _) => root("", &parts.concat()),
        ("mroot", [radicand, degree]) => root(degree, radicand),
        ("mfenced", _) => format!("({})", parts.join(", ")),
        ("mtable", _) => parts.join("; "),
        ("mtr", _) => parts.join(", "),
        ("mspace", _) => " ".to_owned(),
        // These four operators are invisible.
        (_, []) => collapse(&text_of(node)).replace(|c| ('\u{2061}'..='\u{2064}').contains(&c), " "),
        _ => parts.concat(),
    }
}
