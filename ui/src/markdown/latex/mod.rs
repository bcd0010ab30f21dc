//! Typesets LaTeX formulas in Unicode. A formula is typeset whole and with its meaning, or not at all.

mod block;
mod linear;
mod node;
mod parser;
mod planar;
mod symbols;
#[cfg(test)]
mod tests;

use self::node::{Class, GridKind, Node};

pub struct Formula(Vec<Node>);

impl Formula {
    /// Parses a formula without its delimiters. Returns `None` if any part of it is unknown, or it is past a limit.
    pub fn parse(tex: &str) -> Option<Self> {
        parser::parse(tex).map(Self)
    }

    /// Adds the punctuation of the sentence around the formula to its last equation.
    pub fn punctuate(&mut self, mark: char) {
        let mark = Node::symbol(mark, Class::Punctuation);
        if let [Node::Grid(grid)] = &mut self.0[..]
            && let Some(cell) = grid.rows.last_mut().and_then(|row| row.last_mut())
        {
            cell.push(mark);
        } else {
            self.0.push(mark);
        }
    }

    /// The formula as one line, if it has such a form.
    pub fn inline(&self) -> Option<String> {
        one_line(&self.0)
    }

    /// The formula as the rows of a display. Each of its equations is laid out in two dimensions if that fits `width`,
    /// and is otherwise one row, which may be wider.
    pub fn display(&self, width: usize) -> Option<Vec<String>> {
        let rows = match &self.0[..] {
            [Node::Grid(grid)] if matches!(grid.kind, GridKind::Aligned | GridKind::Gathered) => {
                planar::rows(&self.0, width).or_else(|| {
                    let equations: Option<Vec<_>> = grid.equations().map(|nodes| equation(&nodes, width)).collect();
                    let equations = equations?;
                    let is_tall = equations.iter().any(|rows| rows.len() > 1);
                    Some(if is_tall { equations.join(&String::new()) } else { equations.concat() })
                })
            }
            nodes => equation(nodes, width),
        };
        rows.filter(|rows| rows.iter().any(|row| !row.is_empty()))
    }
}

fn equation(nodes: &[Node], width: usize) -> Option<Vec<String>> {
    planar::rows(nodes, width).or_else(|| Some(vec![one_line(nodes)?]))
}

fn one_line(nodes: &[Node]) -> Option<String> {
    Some(linear::line(nodes, false)?.trim().to_owned()).filter(|line| !line.is_empty())
}
