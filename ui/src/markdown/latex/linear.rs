//! Sets a formula on one line. Parentheses take over the grouping that print shows by position.

use unicode_width::UnicodeWidthStr;

use super::node::{Class, Grid, GridKind, Node, Scripts, gaps};
use super::symbols::takes_limits;
use crate::text::{subscript, superscript};

/// The text of one node.
struct Piece {
    text: String,
    /// Whether the text ends in a script with no parentheses, as `x^π` does, which what follows would seem to join.
    is_open: bool,
}

pub fn line(nodes: &[Node], is_script: bool) -> Option<String> {
    joined(nodes, is_script).map(|piece| piece.text)
}

fn joined(nodes: &[Node], is_script: bool) -> Option<Piece> {
    let (mut text, mut is_open) = (String::new(), false);
    for (index, has_gap) in gaps(nodes, is_script).into_iter().enumerate() {
        let next = piece(nodes, index, is_script)?;
        // A fraction in parentheses is the argument of the function before it.
        let is_argument = has_gap && next.text.starts_with('(') && nodes[index - 1].class() == Class::Function;
        if is_argument && splits_argument(&nodes[index - 1..]) {
            return None;
        }
        let is_apart = has_gap && (!is_argument || nodes[index].class() != Class::Ordinary);
        if is_apart || index > 0 && joins_script(&nodes[index - 1], is_open, &nodes[index]) {
            text.push(' ');
        }
        text += &next.text;
        is_open = next.is_open;
    }
    Some(Piece { text, is_open })
}

/// Whether the parentheses around a fraction or a root would seem to end a function's argument, of which it is only the
/// first factor, as in `\sin\frac{\pi}{2}x`. `nodes` starts at the function.
fn splits_argument(nodes: &[Node]) -> bool {
    let [function, Node::Fraction(..) | Node::Root { .. }, rest @ ..] = nodes else { return false };
    let next = rest.iter().find(|node| !matches!(node, Node::Space(1)));
    let is_continued = next.is_some_and(|it| {
        matches!(it, Node::Fraction(..) | Node::Root { .. }) || is_factor(it) && !is_text(it) && it.text() != "d"
    });
    is_continued && !takes_limits(function.base().text())
}

/// Whether `node` needs a space after `before`, so that neither is read as a part of the other's script.
pub fn would_join(before: &Node, node: &Node) -> bool {
    let is_open = matches!(before, Node::Scripts(scripts) if scripted(scripts, false).is_some_and(|it| it.is_open));
    joins_script(before, is_open, node)
}

fn joins_script(before: &Node, is_open: bool, node: &Node) -> bool {
    let lacks_base = matches!(node, Node::Scripts(scripts) if scripts.base == Node::symbol("", Class::Ordinary));
    let is_apart = before.is_space() || node.is_space() || node.text().starts_with(' ') || node.text() == ".";
    // A name with a subscript takes its arguments directly, as in `p_θ(x)`.
    let is_call = matches!((before, node.base()), (Node::Scripts(name), Node::Fenced { .. }) if name.above.is_empty());
    !is_apart && (lacks_base || is_open && !is_call && !matches!(node.class(), Class::Close | Class::Punctuation))
}

/// The text of the node at `index`, with the parentheses that its neighbours call for.
pub fn node(nodes: &[Node], index: usize) -> Option<String> {
    piece(nodes, index, false).map(|piece| piece.text)
}

fn piece(nodes: &[Node], index: usize, is_script: bool) -> Option<Piece> {
    let is_neighbour = |node: &&Node| !matches!(node, Node::Space(1));
    // A sign or a wide space does not end a divisor, as in `6 ÷ −(a/b)`.
    let is_passed = |node: &&Node| node.is_space() || matches!(node.text(), "+" | "−" | "±" | "∓");
    let division =
        || nodes[..index].iter().rev().find(|it| !is_passed(it)).filter(|it| matches!(it.text(), "÷" | "/" | ":"));
    let before = || division().or_else(|| nodes[..index].iter().rev().find(is_neighbour));
    let after = || nodes[index + 1..].iter().find(is_neighbour);
    let text = match &nodes[index] {
        Node::Symbol(text, _) => text.clone(),
        Node::Space(width) => " ".repeat(*width),
        Node::Scripts(scripts) => return scripted(scripts, is_script),
        Node::Fraction(above, below) => fraction(above, below, before(), after(), is_script)?,
        Node::Binomial(above, below) => format!("C({}, {})", cell(above, is_script)?, cell(below, is_script)?),
        Node::Root { index, radicand } => {
            let sign = radical(index)?;
            let is_bare = matches!(radicand[..], [Node::Symbol(..) | Node::Fenced { .. }]) && is_factor(&radicand[0]);
            let text = format!("{sign}{}", enclosed(line(radicand, is_script)?, !is_bare));
            // An index would be read as the power of what comes before it.
            let takes_before = sign.chars().count() > 1 && !is_boundary_before(before());
            enclosed(text, takes_before || is_bare && !is_boundary_after(after()))
        }
        Node::Fenced { open, body, close } => fenced(*open, body, *close, is_script)?,
        Node::Boxed(body) => format!("⟦{}⟧", line(body, is_script)?.trim()),
        Node::Grid(grid) if nodes.len() == 1 && grid.kind != GridKind::Matrix => rows(grid, is_script)?,
        Node::Grid(_) | Node::Stroked(..) => return None,
    };
    Some(Piece { text, is_open: false })
}

fn enclosed(text: String, is_needed: bool) -> String {
    if is_needed { format!("({text})") } else { text }
}

/// Whether a fraction or a root can stand beside `node` without parentheses, on either side.
fn is_boundary(node: &Node) -> bool {
    node.is_space()
        || matches!(node.class(), Class::Relation | Class::Punctuation)
        || matches!(node.text(), "+" | "−" | "±" | "∓" | "×" | "·")
}

fn is_boundary_before(node: Option<&Node>) -> bool {
    node.is_none_or(|it| {
        // Much of the world divides with a colon.
        is_boundary(it) && it.text() != ":"
            || matches!(it.class(), Class::Open | Class::Large)
            || it.text().ends_with(' ') && is_text(it)
    })
}

fn is_boundary_after(node: Option<&Node>) -> bool {
    node.is_none_or(|it| {
        is_boundary(it) || it.class() == Class::Close || it.text() == "." || it.text().starts_with(' ') && is_text(it)
    })
}

fn is_text(node: &Node) -> bool {
    node.class() == Class::Text
}

/// Whether `node` is one factor: a number, a letter or a word, or something in brackets, with its scripts.
fn is_factor(node: &Node) -> bool {
    match node.base() {
        Node::Symbol(text, Class::Text) => text.chars().all(char::is_alphanumeric),
        Node::Symbol(text, Class::Ordinary) => text.starts_with(|c: char| c.is_alphanumeric() || "∂∞".contains(c)),
        Node::Symbol(_, Class::Number) | Node::Binomial(..) => true,
        Node::Fenced { open, close, .. } => open.is_some() && close.is_some(),
        _ => false,
    }
}

/// The number of factors whose product `nodes` is. Returns `None` if it holds anything else.
fn factors(mut nodes: &[Node]) -> Option<usize> {
    let mut count = 0;
    loop {
        nodes = match nodes {
            [] => return Some(count),
            [name, argument @ Node::Fenced { .. }, rest @ ..] if name.class() == Class::Function => {
                is_factor(argument).then_some(rest)?
            }
            [factor, sign, rest @ ..] if sign.text() == "!" => is_factor(factor).then_some(rest)?,
            [factor, rest @ ..] => is_factor(factor).then_some(rest)?,
        };
        count += 1;
    }
}

fn fraction(
    above: &[Node],
    below: &[Node],
    before: Option<&Node>,
    after: Option<&Node>,
    is_script: bool,
) -> Option<String> {
    let (numerator, denominator) = (joined(above, is_script)?, joined(below, is_script)?);
    let stands_alone = is_boundary_before(before) && is_boundary_after(after);
    let is_integer = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    if !stands_alone && is_integer(&numerator.text) && is_integer(&denominator.text) {
        let common = [("1", "2", "½"), ("1", "3", "⅓"), ("2", "3", "⅔"), ("1", "4", "¼"), ("3", "4", "¾")];
        if let Some((.., text)) = common.iter().find(|it| it.0 == numerator.text && it.1 == denominator.text) {
            return Some((*text).to_owned());
        }
        // Parentheses would make a product of a mixed number.
        if matches!(before, Some(Node::Symbol(_, Class::Number))) {
            return Some(format!("{}⁄{}", raised(&numerator.text)?, lowered(&denominator.text)?));
        }
    }
    let unsigned = if above.first()?.text() == "−" { &above[1..] } else { above };
    let is_differential = |nodes: &[Node]| nodes.first().is_some_and(|it| matches!(it.base().text(), "d" | "∂" | "Δ"));
    let is_derivative = is_differential(above) && is_differential(below) && factors(below) == Some(2);
    let is_root = matches!(below, [Node::Root { index, .. }] if index.is_empty());
    let is_bare_below = factors(below) == Some(1) || is_derivative || is_root;
    let numerator = enclosed(numerator.text, numerator.is_open || factors(unsigned).is_none());
    let denominator = enclosed(denominator.text, denominator.is_open || !is_bare_below);
    Some(enclosed(format!("{numerator}/{denominator}"), !stands_alone))
}

/// The sign of a root with this index.
pub fn radical(index: &[Node]) -> Option<String> {
    Some(match line(index, true)?.as_str() {
        "3" => "∛".to_owned(),
        "4" => "∜".to_owned(),
        other => raised(other)? + "√",
    })
}

fn scripted(scripts: &Scripts, is_script: bool) -> Option<Piece> {
    let needs_parentheses = matches!(scripts.base, Node::Fraction(..) | Node::Root { .. });
    let mut text = enclosed(line(std::slice::from_ref(&scripts.base), is_script)?, needs_parentheses);
    let (below, above) = (line(&scripts.below, true)?, line(&scripts.above, true)?);
    let mut is_open = false;
    if let Some(small) = lowered(&below) {
        text += &small;
    } else {
        is_open = is_name(&below);
        text = format!("{text}_{}", enclosed(below, !is_open));
    }
    if let Some(small) = raised(&above) {
        text += &small;
        is_open = if small.is_empty() { is_open } else { small == "*" };
    } else {
        is_open = above.width() == 1;
        text = format!("{text}^{}", enclosed(above, !is_open));
    }
    Some(Piece { text, is_open })
}

/// Whether a subscript is clear after `_` with no parentheses.
pub fn is_name(script: &str) -> bool {
    script.width() == 1 || script.chars().all(char::is_alphabetic)
}

/// A superscript in raised characters, if Unicode has them all.
pub fn raised(script: &str) -> Option<String> {
    match script {
        "∘" => Some("°".to_owned()),
        "∗" => Some("*".to_owned()),
        "⊤" | "⊺" => Some("ᵀ".to_owned()),
        "†" => Some(script.to_owned()),
        _ => script.chars().map(|c| if c == '′' { Some(c) } else { superscript(c) }).collect(),
    }
}

/// A subscript in lowered characters, if Unicode has them all. A comma between two of them is low already.
pub fn lowered(script: &str) -> Option<String> {
    let is_list = !script.starts_with(',') && !script.ends_with(',');
    script.chars().map(|c| if c == ',' && is_list { Some(c) } else { subscript(c) }).collect()
}

fn fenced(open: Option<char>, body: &[Node], mut close: Option<char>, is_script: bool) -> Option<String> {
    let inside = match body {
        [Node::Grid(grid)] => {
            // One line has to show where the cases end.
            close = close.or((open == Some('{')).then_some('}'));
            open.and(close).and(rows(grid, is_script))?
        }
        _ => {
            let may_leak = body.iter().any(|node| matches!(node, Node::Fraction(..) | Node::Root { .. }));
            enclosed(line(body, is_script)?, may_leak && open.and(close).is_none())
        }
    };
    Some(open.into_iter().chain(inside.chars()).chain(close).collect())
}

/// A grid with commas between its cells and semicolons between its rows.
fn rows(grid: &Grid, is_script: bool) -> Option<String> {
    if !grid.row_rules.is_empty() {
        return None;
    }
    let rows: Option<Vec<String>> = match grid.kind {
        GridKind::Aligned | GridKind::Gathered => grid.equations().map(|nodes| line(&nodes, is_script)).collect(),
        GridKind::Matrix | GridKind::Cases => grid.rows.iter().map(|row| cells(grid, row, is_script)).collect(),
    };
    Some(rows?.iter().map(|row| row.trim().trim_end_matches([',', ';'])).collect::<Vec<_>>().join("; "))
}

fn cells(grid: &Grid, row: &[Vec<Node>], is_script: bool) -> Option<String> {
    let mut text = String::new();
    for (column, nodes) in row.iter().enumerate() {
        if column > 0 {
            text += if grid.column_rules.contains(&column) { " | " } else { ", " };
        }
        match grid.kind {
            GridKind::Cases => text += line(nodes, is_script)?.trim().trim_end_matches(','),
            _ => text += &cell(nodes, is_script)?,
        }
    }
    Some(text)
}

/// An entry of a list. Returns `None` if it is empty, or holds the commas or semicolons that separate entries.
fn cell(nodes: &[Node], is_script: bool) -> Option<String> {
    let is_list = nodes.iter().any(|node| node.class() == Class::Punctuation || node.text().contains([',', ';']));
    line(nodes, is_script).filter(|text| !is_list && !text.is_empty())
}
