//! Parses environments: matrices, cases and lines of equations.

use super::super::node::{Alignment, Class, Grid, GridKind, Node};
use super::Parser;

impl Parser<'_> {
    /// Parses what follows `\begin`.
    pub(super) fn environment(&mut self) -> Option<Vec<Node>> {
        let name = self.text()?;
        let nodes = match name.as_str() {
            "equation" | "equation*" | "gather" | "gather*" | "gathered" | "multline" | "multline*" => {
                self.equations(GridKind::Gathered)?
            }
            "align" | "align*" | "aligned" | "split" => self.equations(GridKind::Aligned)?,
            "matrix" | "smallmatrix" => vec![Node::Grid(self.grid(Grid::new(GridKind::Matrix))?)],
            "array" => {
                let columns = array(&self.text()?)?;
                vec![Node::Grid(self.grid(columns)?)]
            }
            "cases" | "dcases" => self.fenced_grid(GridKind::Cases, '{', None)?,
            "pmatrix" => self.fenced_grid(GridKind::Matrix, '(', Some(')'))?,
            "bmatrix" => self.fenced_grid(GridKind::Matrix, '[', Some(']'))?,
            "Bmatrix" => self.fenced_grid(GridKind::Matrix, '{', Some('}'))?,
            "vmatrix" => self.fenced_grid(GridKind::Matrix, '|', Some('|'))?,
            "Vmatrix" => self.fenced_grid(GridKind::Matrix, '‖', Some('‖'))?,
            _ => return None,
        };
        (self.eat_command("end") && self.text()? == name).then_some(nodes)
    }

    /// Parses one equation, or several that `\\` separates. Models also write `&` outside any environment.
    pub(super) fn equations(&mut self, kind: GridKind) -> Option<Vec<Node>> {
        let mut grid = self.grid(Grid::new(kind)).filter(|grid| grid.row_rules.is_empty())?;
        if grid.rows.len() == 1 {
            return grid.equations().next();
        }
        if grid.rows.iter().any(|row| row.len() > 1) {
            grid.kind = GridKind::Aligned;
        }
        Some(vec![Node::Grid(grid)])
    }

    /// Parses the argument of `\substack`, whose rows become a list.
    pub(super) fn substack(&mut self) -> Option<Vec<Node>> {
        self.expect("{")?;
        let rows: Vec<_> = self.grid(Grid::new(GridKind::Gathered))?.equations().collect();
        self.expect("}")?;
        Some(rows.join(&Node::symbol(", ", Class::Punctuation)))
    }

    fn fenced_grid(&mut self, kind: GridKind, open: char, close: Option<char>) -> Option<Vec<Node>> {
        let body = vec![Node::Grid(self.grid(Grid::new(kind))?)];
        Some(vec![Node::Fenced { open: Some(open), body, close }])
    }

    /// Parses rows of cells into `grid`.
    fn grid(&mut self, mut grid: Grid) -> Option<Grid> {
        loop {
            while self.eat_command("hline") {
                grid.row_rules.push(grid.rows.len());
            }
            let mut row = vec![self.list()?];
            while self.eat("&") {
                row.push(self.list()?);
            }
            if row.len() > 1 || !row[0].is_empty() {
                grid.rows.push(row);
            }
            if !self.eat_command("\\") {
                return (!grid.rows.is_empty()).then_some(grid);
            }
            // Outside an environment, this is a command whose backslash was doubled, as in `\\le`.
            if self.depth == 0 && self.rest.starts_with(|c: char| c.is_ascii_alphabetic()) {
                return None;
            }
            // A row may ask for space under it, as in `\\[4pt]`.
            if let Some((length, rest)) = self.rest.strip_prefix('[').and_then(|rest| rest.split_once(']'))
                && ["pt", "em", "ex", "mm", "cm"].iter().filter_map(|unit| length.strip_suffix(unit)).any(is_number)
            {
                self.rest = rest;
            }
        }
    }
}

fn is_number(text: &str) -> bool {
    text.trim().parse::<f32>().is_ok()
}

/// An empty grid with the columns of an `array`, such as `cc|c`.
fn array(columns: &str) -> Option<Grid> {
    let mut grid = Grid::new(GridKind::Matrix);
    for column in columns.chars() {
        match column {
            'l' => grid.alignments.push(Alignment::Left),
            'c' => grid.alignments.push(Alignment::Center),
            'r' => grid.alignments.push(Alignment::Right),
            '|' => grid.column_rules.push(grid.alignments.len()),
            ' ' => {}
            _ => return None,
        }
    }
    Some(grid)
}
