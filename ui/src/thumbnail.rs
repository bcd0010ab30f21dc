//! Room for pictures. The screen only leaves cells blank and says where, and the program draws the pictures there.

use ratatui::layout::{Rect, Size};
use sconce_protocol::Picture;
use sconce_session::{AttachedPicture, Attachment};

use crate::text::{MARGIN, Row};

/// The columns between two thumbnails.
const GAP: usize = 2;

/// A picture that is to fit in so many cells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thumbnail {
    pub picture: Picture,
    pub size: Size,
}

/// The part of a thumbnail that is in view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub thumbnail: Thumbnail,
    pub area: Rect,
    /// The row of the thumbnail that is at the top of `area`.
    pub first_row: u16,
}

/// The row of a thumbnail that a row of the screen holds. Since each row has its own, whatever scrolls or clips rows does
/// the same to pictures.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Strip {
    thumbnail: Thumbnail,
    column: u16,
    row: u16,
}

impl Thumbnail {
    /// The largest thumbnail within `most` cells, which are taken to be twice as tall as wide. A tiny picture gets one
    /// half block for each pixel.
    fn within(picture: &AttachedPicture, (most_columns, most_rows): (usize, usize)) -> Option<Self> {
        let (columns, rows) = (f64::from(picture.width), f64::from(picture.height) / 2.0);
        let scale = (most_columns as f64 / columns).min(most_rows as f64 / rows).min(1.0);
        let cells = |side: f64| (side * scale).round().max(1.0) as u16;
        Some(Self { picture: picture.file()?.clone(), size: Size::new(cells(columns), cells(rows)) })
    }
}

impl Strip {
    /// Adds this strip of the screen's row `line` to the placement just above it, or else as a new one.
    pub fn place(&self, line: Rect, placements: &mut Vec<Placement>) {
        let area = Rect { x: line.x + self.column, width: self.thumbnail.size.width, ..line };
        let continues = |above: &&mut Placement| {
            (above.area.x, above.area.bottom(), above.first_row + above.area.height) == (area.x, area.y, self.row)
        };
        match placements.iter_mut().find(continues) {
            Some(above) => above.area.height += 1,
            None => placements.push(Placement { thumbnail: self.thumbnail.clone(), area, first_row: self.row }),
        }
    }
}

/// Lays the pictures among `files` out side by side, each within `most` cells. Returns the rows of each line of them.
pub(crate) fn lay_out(files: &[Attachment], width: usize, (most_columns, most_rows): (usize, usize)) -> Vec<Vec<Row>> {
    let most = (most_columns.min(width - MARGIN), most_rows);
    let (mut lines, mut column) = (Vec::<Vec<Row>>::new(), width);
    for thumbnail in files.iter().filter_map(|file| Thumbnail::within(file.picture.as_ref()?, most)) {
        let Size { width: columns, height: rows } = thumbnail.size;
        if column + usize::from(columns) > width {
            lines.push(Vec::new());
            column = MARGIN;
        }
        let line = lines.last_mut().expect("the first picture starts a line");
        line.resize_with(line.len().max(rows.into()), Row::default);
        for (row, cells) in (0..rows).zip(line) {
            cells.strips.push(Strip { thumbnail: thumbnail.clone(), column: column as u16, row });
        }
        column += usize::from(columns) + GAP;
    }
    lines
}
