//! Decodes a picture, scales it to its cells and encodes it for the terminal. All of that runs on another thread.

use std::io::Cursor;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageFormat, RgbaImage};
use ratatui::buffer::Cell;
use ratatui::layout::Size;
use sconce_ui::{ColorDepth, Thumbnail};

use super::blocks;
use super::protocol::Protocol;
use super::sixel::Sixel;

/// All that a rendering depends on, besides the picture and its size in cells.
#[derive(Clone, Copy, PartialEq)]
pub struct Look {
    pub protocol: Protocol,
    /// The size of a cell in pixels.
    pub cell: Size,
    pub depth: ColorDepth,
    pub is_light: bool,
}

pub enum Rendering {
    Blocks(Vec<Vec<Option<Cell>>>),
    /// A PNG in base64.
    Kitty(String),
    /// The sequence that draws each row of cells. iTerm2's protocol cannot clip, so each row is a picture of its own.
    Iterm2(Vec<String>),
    Sixel(Sixel),
    Failed,
}

pub fn render(thumbnail: &Thumbnail, look: Look) -> Rendering {
    let Ok(picture) = sconce_engine::picture::decode(thumbnail.picture.bytes()) else { return Rendering::Failed };
    let pixels = fit(&picture.into(), thumbnail.size, look);
    let rendering = match look.protocol {
        Protocol::Blocks => Some(Rendering::Blocks(blocks::cells(&pixels, look.depth, look.is_light))),
        Protocol::Kitty => png(&pixels.into()).map(|png| Rendering::Kitty(BASE64_STANDARD.encode(png))),
        Protocol::Iterm2 => iterm2_rows(&pixels.into(), thumbnail.size).map(Rendering::Iterm2),
        Protocol::Sixel => Some(Rendering::Sixel(Sixel::new(&pixels))),
    };
    rendering.unwrap_or(Rendering::Failed)
}

/// Scales the picture to fit in `cells`, in its own proportions. The pixels to its right or below it are transparent.
fn fit(picture: &DynamicImage, cells: Size, look: Look) -> RgbaImage {
    let cell = if look.protocol == Protocol::Blocks { Size::new(1, 2) } else { look.cell };
    let mut canvas = RgbaImage::new(
        u32::from(cells.width) * u32::from(cell.width),
        u32::from(cells.height) * u32::from(cell.height),
    );
    // A half block is seldom quite square, so the shares are taken in the screen's pixels.
    let across = f64::from(cells.width) * f64::from(look.cell.width) / f64::from(picture.width());
    let down = f64::from(cells.height) * f64::from(look.cell.height) / f64::from(picture.height());
    let side = |whole: u32, share: f64| (f64::from(whole) * share.min(1.0)).round().max(1.0) as u32;
    let (width, height) = (side(canvas.width(), down / across), side(canvas.height(), across / down));
    // Averaging boxes of pixels is much quicker than a filter, but is only good for shrinking.
    let scaled = if 2 * width <= picture.width() && 2 * height <= picture.height() {
        picture.thumbnail_exact(width, height)
    } else {
        picture.resize_exact(width, height, FilterType::Triangle)
    };
    imageops::replace(&mut canvas, &scaled.into_rgba8(), 0, 0);
    canvas
}

fn iterm2_rows(pixels: &DynamicImage, cells: Size) -> Option<Vec<String>> {
    let height = pixels.height() / u32::from(cells.height);
    let row = |index: u32| {
        let png = png(&pixels.crop_imm(0, index * height, pixels.width(), height))?;
        let keys = format!("inline=1;size={};width={};height=1;preserveAspectRatio=0", png.len(), cells.width);
        Some(format!("\x1b]1337;File={keys}:{}\x07", BASE64_STANDARD.encode(png)))
    };
    (0..u32::from(cells.height)).map(row).collect()
}

fn png(pixels: &DynamicImage) -> Option<Vec<u8>> {
    let mut file = Cursor::new(Vec::new());
    pixels.write_to(&mut file, ImageFormat::Png).ok()?;
    Some(file.into_inner())
}
