//! Lays a display formula out in two dimensions.

use super::block::Block;
use super::linear;
use super::node::{Alignment, Class, Grid, GridKind, Node, Scripts, Stroke, gaps};

/// The most rows of a layout.
const TALLEST: usize = 100;
/// The indent of the lines after the first, when an equation is broken.
const CONTINUED: usize = 2;

/// The rows of `nodes`, broken before relations if they are too wide. Returns `None` if they still exceed `width`.
pub fn rows(nodes: &[Node], width: usize) -> Option<Vec<String>> {
    let layout = Layout { width };
    let block = layout.list(nodes).or_else(|| layout.broken(nodes))?;
    Some(block.rows.iter().map(|row| row.trim_end().to_owned()).collect())
}

struct Layout {
    width: usize,
}

impl Layout {
    fn fitting(&self, block: Block) -> Option<Block> {
        (block.width <= self.width && block.height() <= TALLEST).then_some(block)
    }

    fn broken(&self, nodes: &[Node]) -> Option<Block> {
        let mut lines: Vec<Block> = Vec::new();
        let is_relation = |node: &Node| node.class() == Class::Relation;
        for side in nodes.chunk_by(|before, node| is_relation(before) || !is_relation(node)) {
            let side = self.list(side)?;
            let line = match lines.pop_if(|line| line.width + 1 + side.width <= self.width) {
                Some(line) => Block::beside(&[line, Block::gap(1), side]),
                None => Block::beside(&[Block::gap(if lines.is_empty() { 0 } else { CONTINUED }), side]),
            };
            lines.push(line);
        }
        self.fitting(Block::stack(spaced(lines), Alignment::Left))
    }

    fn list(&self, nodes: &[Node]) -> Option<Block> {
        let mut blocks: Vec<Block> = Vec::new();
        let mut width = 0;
        for (index, has_gap) in gaps(nodes, false).into_iter().enumerate() {
            let block = self.node(nodes, index)?;
            // A fraction's bar would run into a minus or another bar, and a script into the next script.
            let touches = blocks.last().is_some_and(|last| {
                let (before, node) = (&nodes[index - 1], &nodes[index]);
                let is_apart = before.is_space() || node.is_space() || matches!(node.text(), "," | ";" | ".");
                let has_bar = matches!(before, Node::Fraction(..)) || matches!(node, Node::Fraction(..));
                !is_apart && (has_bar || last.is_tall() && block.is_tall() || linear::would_join(before, node))
            });
            if has_gap || touches {
                blocks.push(Block::gap(1));
            }
            width += block.width;
            if width > self.width {
                return None;
            }
            blocks.push(block);
        }
        let block = self.fitting(Block::beside(&blocks))?;
        // What takes one row anyway follows the rules for one line.
        if block.is_tall() { Some(block) } else { self.fitting(Block::text(linear::line(nodes, false)?)) }
    }

    fn node(&self, nodes: &[Node], index: usize) -> Option<Block> {
        let flat = || linear::node(nodes, index).map(Block::text);
        match &nodes[index] {
            Node::Symbol(..) | Node::Space(_) => flat(),
            Node::Scripts(scripts) => {
                self.scripted(scripts).and_then(|it| if it.is_tall() { Some(it) } else { flat() })
            }
            Node::Fraction(above, below) => {
                let (above, below) = (self.list(above)?, self.list(below)?);
                let (baseline, bar) = (above.height(), Block::text("─".repeat(above.width.max(below.width) + 2)));
                Some(Block::stack(vec![above, bar, below], Alignment::Center).with_baseline(baseline))
            }
            Node::Binomial(above, below) => {
                let (above, below) = (self.list(above)?, self.list(below)?);
                let baseline = above.height();
                let both = Block::stack(vec![above, Block::gap(0), below], Alignment::Center);
                Some(fenced(Some('('), both.with_baseline(baseline), Some(')')))
            }
            Node::Root { index, radicand } => match self.list(radicand)? {
                radicand if radicand.is_tall() => {
                    let sign = linear::radical(index)?;
                    let gap = Block::gap(usize::from(sign.chars().count() > 1));
                    Some(Block::beside(&[gap, Block::text(sign), fenced(Some('('), radicand, Some(')'))]))
                }
                _ => flat(),
            },
            Node::Fenced { open, body, close } => match &body[..] {
                [Node::Grid(grid)] => {
                    let padded = Block::beside(&[Block::gap(1), self.grid(grid)?, Block::gap(1)]);
                    Some(fenced(*open, padded, *close))
                }
                _ => Some(fenced(*open, self.list(body)?, *close)),
            },
            Node::Stroked(stroke, body) => Some(stroked(*stroke, self.list(body)?)),
            Node::Boxed(body) => Some(boxed(self.list(body)?)),
            Node::Grid(grid) => self.grid(grid),
        }
    }

    /// A base with its scripts on rows of their own. Returns only the base if the scripts read well on its row.
    fn scripted(&self, scripts: &Scripts) -> Option<Block> {
        let mut base = self.node(std::slice::from_ref(&scripts.base), 0)?;
        let (below, above) = (linear::line(&scripts.below, true)?, linear::line(&scripts.above, true)?);
        let is_large = scripts.base.class() == Class::Large;
        let is_low = linear::lowered(&below).is_some() || linear::is_name(&below);
        if !scripts.is_stacked && !base.is_tall() && is_low && linear::raised(&above).is_some() {
            return Some(base);
        }
        let row = |script: &str| (!script.is_empty()).then(|| Block::text(script));
        if scripts.is_stacked || is_large {
            let baseline = base.baseline + usize::from(!above.is_empty());
            let blocks = [row(&above), Some(base), row(&below)].into_iter().flatten().collect();
            return Some(Block::stack(blocks, Alignment::Center).with_baseline(baseline));
        }
        if matches!(scripts.base, Node::Fraction(..) | Node::Root { .. }) {
            base = fenced(Some('('), base, Some(')'));
        }
        // Beside a tall base, the scripts take its first and last rows, unless one of those is the baseline.
        let rise = base.baseline.max(usize::from(!above.is_empty()));
        let drop = (base.height() - base.baseline - 1).max(usize::from(!below.is_empty()));
        let mut column: Vec<Block> = (0..=rise + drop).map(|_| Block::gap(0)).collect();
        // Small characters look right only on a row of the base.
        let above = linear::raised(&above).filter(|_| rise == base.baseline || above == "∘").unwrap_or(above);
        let below = linear::lowered(&below).filter(|_| base.baseline + drop < base.height()).unwrap_or(below);
        if let Some(above) = row(&above) {
            column[0] = above;
        }
        if let Some(below) = row(&below) {
            column[rise + drop] = below;
        }
        Some(Block::beside(&[base, Block::stack(column, Alignment::Left).with_baseline(rise)]))
    }

    fn grid(&self, grid: &Grid) -> Option<Block> {
        let is_equations = matches!(grid.kind, GridKind::Aligned | GridKind::Gathered);
        let cell = |nodes: &Vec<Node>| match (!is_equations).then(|| linear::line(nodes, false)).flatten() {
            // Entries read better on one row each.
            Some(text) => Some(Block::text(text)),
            None => self.list(nodes),
        };
        let rows: Vec<Vec<Block>> =
            grid.rows.iter().map(|row| row.iter().map(cell).collect()).collect::<Option<_>>()?;
        let mut widths = vec![0; rows.iter().map(Vec::len).max()?];
        for (column, block) in rows.iter().flat_map(|row| row.iter().enumerate()) {
            widths[column] = widths[column].max(block.width);
        }
        if rows.len() > TALLEST || widths.iter().sum::<usize>() + widths.len() > self.width + 1 {
            return None;
        }

        let mut lines: Vec<Block> = rows.into_iter().map(|row| record(grid, row, &widths)).collect();
        let rule = || {
            let line = record(grid, widths.iter().map(|_| Block::gap(0)).collect(), &widths);
            Block::text(line.rows[0].replace(' ', "─").replace('│', "┼"))
        };
        if !grid.row_rules.is_empty() {
            for at in (0..=lines.len()).rev().filter(|at| grid.row_rules.contains(at)) {
                lines.insert(at, rule());
            }
        } else if grid.kind == GridKind::Cases && lines.len() == 2 {
            // A brace needs a third row for its point.
            lines.insert(1, Block::gap(0));
        } else {
            lines = spaced(lines);
        }
        self.fitting(Block::stack(lines, Alignment::Left))
    }
}

/// One row of a grid, whose columns have these widths.
fn record(grid: &Grid, cells: Vec<Block>, widths: &[usize]) -> Block {
    let whole = Block::beside(&cells);
    let has_last_rule = cells.len() == widths.len() && grid.column_rules.contains(&widths.len());
    let mut blocks = Vec::new();
    for (column, cell) in cells.into_iter().enumerate() {
        let (gap, alignment) = match grid.kind {
            GridKind::Aligned if column % 2 == 0 && widths.len() > 1 => (3, Alignment::Right),
            GridKind::Aligned => (1, Alignment::Left),
            GridKind::Cases | GridKind::Gathered => (2, Alignment::Left),
            GridKind::Matrix => (2, grid.alignments.get(column).copied().unwrap_or(Alignment::Right)),
        };
        if grid.column_rules.contains(&column) {
            blocks.extend([Block::gap(column.min(1)), whole.delimiter('│'), Block::gap(1)]);
        } else if column > 0 {
            blocks.push(Block::gap(gap));
        }
        blocks.push(cell.widened(widths[column], alignment));
    }
    if has_last_rule {
        blocks.extend([Block::gap(1), whole.delimiter('│')]);
    }
    Block::beside(&blocks)
}

/// Puts blank rows between lines if any is tall, so that it is clear which line a row belongs to.
fn spaced(lines: Vec<Block>) -> Vec<Block> {
    if !lines.iter().any(Block::is_tall) {
        return lines;
    }
    lines.into_iter().flat_map(|line| [Block::gap(0), line]).skip(1).collect()
}

fn fenced(open: Option<char>, body: Block, close: Option<char>) -> Block {
    let [open, close] = [open, close].map(|side| side.map_or_else(|| Block::gap(0), |it| body.delimiter(it)));
    Block::beside(&[open, body, close])
}

fn stroked(stroke: Stroke, body: Block) -> Block {
    let line = |left: &str, right: &str| match body.width {
        0 | 1 => right.replace(['╮', '╯'], "─"),
        width => format!("{left}{}{right}", "─".repeat(width - 2)),
    };
    let (mark, is_over) = match stroke {
        Stroke::Overline => ("_".repeat(body.width), true),
        Stroke::Arrow => (line("─", "→"), true),
        Stroke::Overbrace => (line("╭", "╮"), true),
        Stroke::Underline => ("‾".repeat(body.width), false),
        Stroke::Underbrace => (line("╰", "╯"), false),
    };
    let baseline = body.baseline + usize::from(is_over);
    let blocks = if is_over { vec![Block::text(mark), body] } else { vec![body, Block::text(mark)] };
    Block::stack(blocks, Alignment::Left).with_baseline(baseline)
}

fn boxed(body: Block) -> Block {
    let (edge, baseline) = ("─".repeat(body.width + 2), body.baseline + 1);
    let sides = fenced(Some('│'), Block::beside(&[Block::gap(1), body, Block::gap(1)]), Some('│'));
    let blocks = vec![Block::text(format!("┌{edge}┐")), sides, Block::text(format!("└{edge}┘"))];
    Block::stack(blocks, Alignment::Left).with_baseline(baseline)
}
