//! Parses the LaTeX that models write. Each function returns `None` for what is unknown, broken or in doubt.

mod commands;
mod grids;

use super::node::{Class, GridKind, Node, Scripts, Stroke};
use super::symbols::{self, Font};

/// The most bytes of a formula. With the limit on nesting, it bounds the cost of each byte.
const LONGEST: usize = 4000;
/// The most groups, arguments and brackets that may be open at once.
const DEEPEST: usize = 32;

pub fn parse(tex: &str) -> Option<Vec<Node>> {
    if tex.len() > LONGEST {
        return None;
    }
    let mut parser = Parser { rest: tex, depth: 0, font: Font::Plain };
    let nodes = parser.equations(GridKind::Gathered)?;
    parser.rest.is_empty().then_some(nodes)
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
    font: Font,
}

impl<'a> Parser<'a> {
    /// Takes `wanted` if it comes next, after any white space.
    fn eat(&mut self, wanted: &str) -> bool {
        self.rest.trim_start().strip_prefix(wanted).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, wanted: &str) -> Option<()> {
        self.eat(wanted).then_some(())
    }

    /// The name of the command that comes next.
    fn next_command(&self) -> Option<&'a str> {
        let rest = self.rest.trim_start().strip_prefix('\\')?;
        let letters = rest.bytes().take_while(u8::is_ascii_alphabetic).count();
        Some(&rest[..letters.max(rest.chars().next()?.len_utf8())])
    }

    fn eat_command(&mut self, name: &str) -> bool {
        self.next_command() == Some(name) && self.eat(&format!("\\{name}"))
    }

    fn descend(&mut self) -> Option<()> {
        self.depth += 1;
        (self.depth <= DEEPEST).then_some(())
    }

    /// Parses nodes up to the end of their group, cell or formula.
    fn list(&mut self) -> Option<Vec<Node>> {
        let depth = self.depth;
        let mut nodes = Vec::new();
        // The indices of the delimiters that are still open.
        let mut open = Vec::new();
        let start = self.rest;
        loop {
            let rest = self.rest.trim_start();
            let follows_space = rest.len() < self.rest.len();
            if follows_space && separates_words(&start[..start.len() - self.rest.len()], rest) {
                nodes.push(Node::Space(1));
            }
            if is_program_notation(rest) {
                return None;
            }
            let first = nodes.len();
            self.rest = rest;
            let Some(next) = rest.chars().next() else { break };
            if matches!(next, '}' | '&') || matches!(self.next_command(), Some("\\" | "end" | "right")) {
                break;
            }
            self.depth = depth + open.len();
            match next {
                '^' | '_' | '\'' => {
                    // A bar with scripts, as in `F(x)|_a^b`, opens nothing.
                    open.pop_if(|at| *at + 1 == nodes.len() && nodes.last().map(Node::class) == Some(Class::Bar));
                    self.script(&mut nodes)?;
                }
                '0'..='9' => nodes.push(self.number()?),
                // A negative space takes the space from a comma, as in `1,\!000`.
                ',' if self.eat(r",\!") => nodes.push(Node::symbol(',', Class::Ordinary)),
                _ => {
                    let mut item = self.item()?;
                    let is_base = next == '{' && self.rest.trim_start().starts_with(['^', '_']);
                    if next == '{' && are_braces_meant(nodes.last(), rest, &item, self.rest) {
                        return None;
                    }
                    match item[..] {
                        // An empty group is the base of the scripts in `{}^{14}C`.
                        [] if is_base => nodes.push(nothing()),
                        [Node::Symbol(_, Class::Open | Class::Close | Class::Bar)] => {
                            pair(item.remove(0), &mut nodes, &mut open);
                        }
                        _ => nodes.append(&mut item),
                    }
                }
            }
            if follows_space && first > 0 && nodes.get(first).is_some_and(|it| joins_text(&nodes[first - 1], it)) {
                nodes.insert(first, Node::Space(1));
            }
        }
        self.depth = depth;
        Some(nodes)
    }

    /// Parses a number, with the points and commas between its digits, and a percent sign after it.
    fn number(&mut self) -> Option<Node> {
        let bytes = self.rest.as_bytes();
        let is_digit = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_digit);
        let is_part = |&at: &usize| is_digit(at) || matches!(bytes[at], b'.' | b',') && is_digit(at + 1);
        let length = (0..bytes.len()).take_while(is_part).count();
        let (number, rest) = self.rest.split_at(length + usize::from(bytes.get(length) == Some(&b'%')));
        // TeX shows `1e-3` as a difference.
        if matches!(rest.as_bytes(), [b'e' | b'E', b'-' | b'+', b'0'..=b'9', ..]) {
            return None;
        }
        self.rest = rest;
        // A bold number is only stressed, but a bold 0 or 1 may be a vector.
        let font = if self.font == Font::Bold && !matches!(number, "0" | "1") { Font::Plain } else { self.font };
        Some(Node::Symbol(number.chars().map(|c| font.styled(c)).collect(), Class::Number))
    }

    /// Parses one character, group or command, which is also what TeX takes for an argument.
    fn item(&mut self) -> Option<Vec<Node>> {
        self.descend()?;
        let nodes = if self.eat("{") {
            let mut nodes = self.list()?;
            self.expect("}")?;
            // Braces take the space from a comma, as in `1{,}000`.
            if let [Node::Symbol(_, class @ Class::Punctuation)] = &mut nodes[..] {
                *class = Class::Ordinary;
            }
            nodes
        } else if let Some(name) = self.next_command() {
            self.eat_command(name);
            self.command(name)?
        } else {
            let mut chars = self.rest.trim_start().chars();
            let symbol = symbols::typed(chars.next()?)?;
            self.rest = chars.as_str();
            vec![self.styled(symbol)]
        };
        self.depth -= 1;
        Some(nodes)
    }

    fn styled(&self, node: Node) -> Node {
        match node {
            Node::Symbol(text, class @ (Class::Ordinary | Class::Number)) => {
                Node::Symbol(text.chars().map(|c| self.font.styled(c)).collect(), class)
            }
            other => other,
        }
    }

    /// Parses a subscript, a superscript or a prime, and gives it to the last of `nodes`.
    fn script(&mut self, nodes: &mut Vec<Node>) -> Option<()> {
        let (sign, rest) = self.rest.split_at(1);
        self.rest = rest;
        if sign != "'" && is_missing_braces(rest.trim_start()) {
            return None;
        }
        let script = if sign == "'" { vec![Node::symbol('′', Class::Ordinary)] } else { self.item()? };
        let base = nodes.pop_if(|last| !last.is_space() && last.class() != Class::Open).unwrap_or_else(nothing);
        let mut scripts = match base {
            Node::Scripts(scripts) => *scripts,
            base => {
                let is_brace = matches!(base, Node::Stroked(Stroke::Overbrace | Stroke::Underbrace, _));
                let is_operator = matches!(base.class(), Class::Function | Class::Large);
                let is_stacked = is_brace || is_operator && symbols::takes_limits(base.text());
                Scripts { base, below: Vec::new(), above: Vec::new(), is_stacked }
            }
        };
        let place = if sign == "_" { &mut scripts.below } else { &mut scripts.above };
        // TeX refuses a second script in one place, unless it follows primes.
        if place.iter().any(|node| node.text() != "′") {
            return None;
        }
        place.extend(script);
        nodes.push(Node::Scripts(Box::new(scripts)));
        Some(())
    }
}

fn nothing() -> Node {
    Node::symbol("", Class::Ordinary)
}

/// Whether the space between `before` and `after` is kept. TeX drops every space, which would join the words of `n log n`.
fn separates_words(before: &str, after: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_alphabetic();
    let is_digit = |c: char| c.is_ascii_digit();
    let stem = before.trim_end_matches(is_letter);
    let follows_word = before.len() - stem.len() > 1;
    let starts_word = after.get(..2).is_some_and(|start| start.chars().all(is_letter));
    let follows_operand = before.ends_with(|c: char| c.is_ascii_alphanumeric() || "})".contains(c));
    !stem.ends_with('\\')
        && (follows_word && after.starts_with(|c: char| c.is_ascii_alphanumeric())
            || follows_operand && starts_word
            || before.ends_with(is_digit) && after.starts_with(is_digit))
}

/// Whether the text of `\text` would run into its neighbour without the space that was written between them.
fn joins_text(before: &Node, node: &Node) -> bool {
    let is_word = |it: &Node| matches!(it.class(), Class::Text | Class::Ordinary | Class::Number);
    [before, node].into_iter().all(is_word)
        && (before.class() == Class::Text || node.class() == Class::Text)
        && before.base().text().ends_with(char::is_alphanumeric)
        && node.text().starts_with(char::is_alphanumeric)
}

/// Whether `rest` starts with an operator of a programming language, which TeX takes apart: `x != 0` becomes x! = 0.
fn is_program_notation(rest: &str) -> bool {
    ["!=", "->", "**"].iter().any(|operator| rest.starts_with(operator))
}

/// Whether braces that are no argument were meant as those of a set, as in `{0, 1}`, or as parentheses, as in `{a+b}^2`
/// and `1/{2a}`. TeX would drop them. `source` starts at the group, and `after` follows it.
fn are_braces_meant(before: Option<&Node>, source: &str, group: &[Node], after: &str) -> bool {
    let is_base = after.trim_start().starts_with(['^', '_']);
    let holds = |classes: &[Class]| group.iter().any(|node| classes.contains(&node.class()));
    let takes_set = before.is_some_and(|it| it.class() == Class::Relation || matches!(it.text(), "∪" | "∩" | "∖"));
    let is_operand = before.is_some_and(|it| matches!(it.text(), "/" | "÷" | "√"));
    let is_switch = [r"\color", r"\displaystyle", r"\textstyle", r"\rm"]
        .iter()
        .any(|switch| source[1..].trim_start().starts_with(switch));
    match group {
        [_, _, ..] if is_base && (holds(&[Class::Binary]) || group[0].class() == Class::Number) => true,
        _ if is_switch => false,
        [] => takes_set && after.trim().is_empty(),
        [Node::Symbol(text, Class::Number)] if text.contains(',') => true,
        [Node::Symbol(_, Class::Number | Class::Ordinary)] => takes_set && !is_base,
        [_] => false,
        _ => is_operand || holds(&[Class::Binary, Class::Relation, Class::Punctuation]),
    }
}

/// Whether more of `script` was meant than the one character that TeX takes, as in `2^10`, `x^(n+1)` or `file_name`.
fn is_missing_braces(script: &str) -> bool {
    match script.as_bytes() {
        [b'(' | b'[', ..] => true,
        [b'0'..=b'9', b'0'..=b'9', ..] | [b'0'..=b'9', b'.', b'0'..=b'9', ..] => true,
        [b'-' | b'+', next, ..] => next.is_ascii_alphanumeric() || *next == b'\\',
        [a, b, c, ..] => [a, b, c].into_iter().all(u8::is_ascii_alphabetic),
        _ => false,
    }
}

/// Adds a delimiter to `nodes`. If it closes one of those that are `open`, the pair and its contents become one node.
fn pair(delimiter: Node, nodes: &mut Vec<Node>, open: &mut Vec<usize>) {
    let opener = match delimiter.class() {
        Class::Close => {
            // A bar that is still open only separates, as in `P(A|B)`.
            while open.pop_if(|at| nodes[*at].class() == Class::Bar).is_some() {}
            open.pop()
        }
        Class::Bar => open.pop_if(|at| nodes[*at] == delimiter && *at + 1 < nodes.len()),
        _ => None,
    };
    if let Some(at) = opener {
        let body = nodes.split_off(at + 1);
        nodes[at] =
            Node::Fenced { open: nodes[at].text().chars().next(), body, close: delimiter.text().chars().next() };
        return;
    }
    if delimiter.class() != Class::Close {
        open.push(nodes.len());
    }
    nodes.push(delimiter);
}
