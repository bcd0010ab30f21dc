//! Draws a picture as text, with two pixels to a cell.

use image::RgbaImage;
use ratatui::buffer::{Buffer, Cell};
use ratatui::layout::Rect;
use ratatui::style::Color;
use sconce_ui::ColorDepth;

/// The shades that stand for brightness without colour, from the least ink to the most.
const SHADES: [char; 5] = [' ', '░', '▒', '▓', '█'];

/// Returns the rows of cells for `pixels`, which has two rows for each. A transparent pixel is outside the picture, and
/// leaves its cell as it is.
pub fn cells(pixels: &RgbaImage, depth: ColorDepth, is_light: bool) -> Vec<Vec<Option<Cell>>> {
    let color = |x, y| {
        let [red, green, blue, alpha] = pixels.get_pixel(x, y).0;
        (alpha > 0).then_some([red, green, blue])
    };
    let cell = |x, y| {
        let (upper, lower) = (color(x, 2 * y)?, color(x, 2 * y + 1));
        let mut cell = Cell::EMPTY;
        if depth == ColorDepth::None {
            let brightness = (luma(upper) + luma(lower.unwrap_or(upper))) / 2.0;
            let ink = if is_light { 1.0 - brightness } else { brightness };
            cell.set_char(SHADES[(ink * (SHADES.len() - 1) as f32).round() as usize]);
        } else {
            cell.set_char('▀').set_fg(depth.color(upper)).set_bg(lower.map_or(Color::Reset, |it| depth.color(it)));
        }
        Some(cell)
    };
    (0..pixels.height() / 2).map(|y| (0..pixels.width()).map(|x| cell(x, y)).collect()).collect()
}

/// Paints as many of `rows` as `area` has room for. A cell without a background of its own keeps the one under it.
pub fn paint(buffer: &mut Buffer, area: Rect, rows: &[Vec<Option<Cell>>]) {
    for (line, cells) in area.rows().zip(rows) {
        for (position, cell) in line.positions().zip(cells) {
            let Some(cell) = cell else { continue };
            let background = if cell.bg == Color::Reset { buffer[position].bg } else { cell.bg };
            buffer[position].set_symbol(cell.symbol()).set_fg(cell.fg).set_bg(background);
        }
    }
}

/// The brightness of a colour from 0 to 1, by the weights of Rec. 601.
fn luma(color: [u8; 3]) -> f32 {
    color.into_iter().zip([0.299, 0.587, 0.114]).map(|(part, weight)| f32::from(part) / 255.0 * weight).sum()
}
