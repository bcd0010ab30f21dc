//! Turns text into rows of cells that remember where in their source they came from.

mod highlight;
mod invisible;
mod row;
mod scripts;
mod sheet;
mod wrap;

pub(crate) use highlight::Highlighter;
pub use highlight::{HighlightJob, HighlightResult};
pub(crate) use invisible::spelled_out;
pub(crate) use row::{Row, Source, Span};
pub(crate) use scripts::{subscript, superscript};
pub(crate) use sheet::Sheet;
pub(crate) use wrap::{fit, spread, unwrapped_width, wrap};

/// The columns before a reply's text, which line it up with the user's text after `› `.
pub(crate) const MARGIN: usize = 2;
/// The most columns that prose takes, with its margin. Longer rows are hard to follow.
pub(crate) const READABLE_WIDTH: usize = 100;
