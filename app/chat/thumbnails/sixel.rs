//! DEC's sixel format, which draws a picture in bands of six rows of pixels.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;

use color_quant::NeuQuant;
use image::RgbaImage;

const BAND: u32 = 6;
const COLORS: usize = 256;
/// About how many pixels the palette is learned from.
const SAMPLES: usize = 20_000;

/// An encoded picture. Its bands are kept apart, so that clipping it needs no encoding.
pub struct Sixel {
    width: u32,
    palette: String,
    bands: Vec<String>,
}

impl Sixel {
    /// A transparent pixel is left undrawn.
    pub fn new(pixels: &RgbaImage) -> Self {
        let opaque: Vec<u8> = pixels.pixels().filter(|pixel| pixel[3] > 0).flat_map(|pixel| pixel.0).collect();
        let quantizer = NeuQuant::new((opaque.len() / 4 / SAMPLES).clamp(1, 30) as i32, COLORS, &opaque);
        let mut palette = String::new();
        for (index, color) in quantizer.color_map_rgb().chunks(3).enumerate() {
            let percent = |part: usize| (u32::from(color[part]) * 100 + 127) / 255;
            let _ = write!(palette, "#{index};2;{};{};{}", percent(0), percent(1), percent(2));
        }
        let bands = (0..pixels.height()).step_by(BAND as usize).map(|top| band(pixels, top, &quantizer));
        Self { width: pixels.width(), palette, bands: bands.collect() }
    }

    /// The sequence that draws these rows of pixels at the cursor. It keeps to whole bands, and never draws more rows.
    pub fn draw(&self, rows: Range<u32>) -> String {
        let first = rows.start.div_ceil(BAND) as usize;
        let bands = &self.bands[first.min(self.bands.len())..];
        let bands = &bands[..bands.len().min(rows.len() / BAND as usize)];
        let (width, height) = (self.width, bands.len() as u32 * BAND);
        // The second parameter keeps the background of the pixels that are not drawn.
        format!("\x1bP0;1;0q\"1;1;{width};{height}{}{}\x1b\\", self.palette, bands.join("-"))
    }
}

/// Encodes the band that starts at the row `top`, in one pass across it for each of its colours.
fn band(pixels: &RgbaImage, top: u32, quantizer: &NeuQuant) -> String {
    let mut passes = BTreeMap::<usize, Vec<u8>>::new();
    for x in 0..pixels.width() {
        for y in (top..pixels.height().min(top + BAND)).filter(|y| pixels.get_pixel(x, *y)[3] > 0) {
            let columns = passes.entry(quantizer.index_of(&pixels.get_pixel(x, y).0)).or_default();
            columns.resize(x as usize + 1, 0);
            columns[x as usize] |= 1 << (y - top);
        }
    }
    let mut text = String::new();
    for (color, columns) in passes {
        let _ = write!(text, "#{color}");
        for run in columns.chunk_by(u8::eq) {
            let symbol = char::from(b'?' + run[0]);
            match run.len() {
                length @ ..4 => text.extend(std::iter::repeat_n(symbol, length)),
                length => _ = write!(text, "!{length}{symbol}"),
            }
        }
        text.push('$');
    }
    text
}
