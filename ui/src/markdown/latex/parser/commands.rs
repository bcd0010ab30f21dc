//! Parses commands and their arguments.

use super::super::node::{Class, Node, Scripts, Stroke};
use super::super::symbols::{self, Font};
use super::{Parser, is_missing_braces};

/// The combining overline. Unlike the macron of `\bar`, it joins that of the next character.
const OVERLINE: char = '\u{305}';

impl Parser<'_> {
    /// Parses what follows the command `name`.
    pub(super) fn command(&mut self, name: &str) -> Option<Vec<Node>> {
        if let Some(font) = Font::named(name) {
            let outer = std::mem::replace(&mut self.font, font);
            let nodes = self.item();
            self.font = outer;
            return nodes;
        }
        if let Some(mark) = symbols::accent(name) {
            return accented(name, mark, self.item()?);
        }
        let node = match name {
            "frac" | "dfrac" | "tfrac" | "cfrac" => Node::Fraction(self.operand()?, self.operand()?),
            "binom" | "dbinom" | "tbinom" => Node::Binomial(self.operand()?, self.operand()?),
            "sqrt" => Node::Root { index: self.optional()?, radicand: self.radicand()? },
            "ket" => Node::Fenced { open: Some('|'), body: self.operand()?, close: Some('⟩') },
            "bra" => Node::Fenced { open: Some('⟨'), body: self.operand()?, close: Some('|') },
            "boxed" => Node::Boxed(self.item()?),
            "fbox" => Node::Boxed(vec![Node::Symbol(self.text()?, Class::Text)]),
            "overbrace" => Node::Stroked(Stroke::Overbrace, self.operand()?),
            "underbrace" => Node::Stroked(Stroke::Underbrace, self.operand()?),
            "text" | "textrm" | "textbf" | "textit" | "textsf" | "texttt" | "textnormal" | "mbox" => {
                Node::Symbol(self.text()?, Class::Text)
            }
            "operatorname" => {
                self.eat("*");
                Node::Symbol(self.text()?, Class::Function)
            }
            "left" => {
                let open = self.delimiter()?;
                let body = self.list()?;
                self.eat_command("right").then_some(())?;
                Node::Fenced { open, body, close: self.delimiter()? }
            }
            "middle" => Node::symbol(self.delimiter()??, Class::Relation),
            "not" => match &self.item()?[..] {
                [relation] => Node::symbol(symbols::negated(relation.text())?, Class::Relation),
                _ => return None,
            },
            "overset" | "stackrel" => {
                let above = self.item()?;
                return stacked(self.item()?, Vec::new(), above);
            }
            "underset" => {
                let below = self.item()?;
                return stacked(self.item()?, below, Vec::new());
            }
            "xrightarrow" | "xleftarrow" => {
                let arrow = Node::symbol(if name == "xrightarrow" { '→' } else { '←' }, Class::Relation);
                return stacked(vec![arrow], self.optional()?, self.item()?);
            }
            "pmod" => {
                let body = [vec![Node::symbol("mod ", Class::Text)], self.item()?].concat();
                return Some(vec![Node::Space(1), Node::parenthesized(body)]);
            }
            "tag" => return Some(vec![Node::Space(4), Node::Symbol(format!("({})", self.text()?), Class::Text)]),
            "begin" => return self.environment(),
            "substack" => return self.substack(),
            "," | ":" | ";" | ">" | " " | "\n" | "thinspace" | "enspace" => Node::Space(1),
            "quad" => Node::Space(2),
            "qquad" => Node::Space(4),
            "hspace" => self.text().map(|_| Node::Space(2))?,
            // The rest change only sizes, colours and numbering.
            "color" | "label" => return self.text().map(|_| Vec::new()),
            "textcolor" => return self.text().and_then(|_| self.item()),
            "big" | "Big" | "bigg" | "Bigg" | "bigl" | "Bigl" | "biggl" | "Biggl" | "bigr" | "Bigr" | "biggr"
            | "Biggr" | "!" | "displaystyle" | "textstyle" | "limits" | "nolimits" | "nonumber" | "notag" | "rm" => {
                return Some(Vec::new());
            }
            _ => self.styled(symbols::named(name)?),
        };
        Some(vec![node])
    }

    /// Parses an argument that must not be empty. In `\sqrt(x)`, TeX would take only the parenthesis for it.
    fn operand(&mut self) -> Option<Vec<Node>> {
        self.item().filter(|nodes| !matches!(nodes[..], [] | [Node::Symbol(_, Class::Open | Class::Binary)]))
    }

    /// Parses what a root is taken of. In `\sqrt 25`, TeX would take only the first digit for it.
    fn radicand(&mut self) -> Option<Vec<Node>> {
        if is_missing_braces(self.rest.trim_start()) { None } else { self.operand() }
    }

    /// Parses an argument in square brackets, which is empty if it was left out.
    fn optional(&mut self) -> Option<Vec<Node>> {
        if !self.eat("[") {
            return Some(Vec::new());
        }
        let (inside, after) = self.rest.split_once(']')?;
        self.rest = inside;
        let nodes = self.list().filter(|_| self.rest.is_empty());
        self.rest = after;
        nodes
    }

    /// Parses the delimiter after `\left` or `\right`. A full stop stands for none.
    fn delimiter(&mut self) -> Option<Option<char>> {
        match &self.item()?[..] {
            [Node::Symbol(text, Class::Open | Class::Close | Class::Bar)] => Some(text.chars().next()),
            [node] if node.text() == "." => Some(None),
            _ => None,
        }
    }

    /// Parses an argument that is plain text.
    pub(super) fn text(&mut self) -> Option<String> {
        self.expect("{")?;
        let (mut text, mut chars) = (String::new(), self.rest.chars());
        loop {
            let c = match chars.next()? {
                '}' => break,
                '\\' => match chars.next()? {
                    ' ' | ',' | ';' => ' ',
                    escaped @ ('%' | '$' | '&' | '_' | '#' | '{' | '}') => escaped,
                    _ => return None,
                },
                c if c == '~' || c.is_whitespace() => ' ',
                c if c == '{' || c == '$' || c.is_control() => return None,
                c => c,
            };
            if c != ' ' || !text.ends_with(' ') {
                text.push(c);
            }
        }
        self.rest = chars.as_str();
        Some(text)
    }
}

/// Puts the accent of the command `name` on `body`. `mark` is its combining character.
fn accented(name: &str, mark: char, mut body: Vec<Node>) -> Option<Vec<Node>> {
    let single = match &mut body[..] {
        // The subscript in `\hat{x_i}` is a part of the name.
        [Node::Scripts(scripts)] if scripts.above.is_empty() => Some(&mut scripts.base),
        [node] => Some(node),
        _ => None,
    };
    if let Some(Node::Symbol(text, _)) = single
        && text.chars().count() == 1
    {
        text.push(mark);
        return Some(body);
    }
    let is_word = |node: &Node| !node.text().is_empty() && node.text().chars().all(char::is_alphanumeric);
    let stroke = match name {
        "bar" | "overline" if body.iter().all(is_word) => {
            let overlined = body.iter().flat_map(|node| node.text().chars()).flat_map(|c| [c, OVERLINE]);
            return Some(vec![Node::Symbol(overlined.collect(), Class::Text)]);
        }
        "bar" | "overline" => Stroke::Overline,
        "underline" => Stroke::Underline,
        "vec" | "overrightarrow" => Stroke::Arrow,
        _ => return None,
    };
    Some(vec![Node::Stroked(stroke, body)])
}

/// Sets scripts under and over an operator or a relation. Over anything else, one line would show them as a power.
fn stacked(mut nodes: Vec<Node>, below: Vec<Node>, above: Vec<Node>) -> Option<Vec<Node>> {
    let base = nodes.pop().filter(|base| !base.text().is_empty())?;
    matches!(base.class(), Class::Relation | Class::Function | Class::Large).then_some(())?;
    nodes.push(Node::Scripts(Box::new(Scripts { base, below, above, is_stacked: true })));
    Some(nodes)
}
