//! Reads picture files as the engine does, so that a program can check and show them before it sends them.

mod file;
mod format;
mod markup;
mod processor;
mod resize;
mod sizing;

use std::path::Path;

pub use file::{Header, MAX_BYTES, MAX_PICTURES, MAX_PIXELS, MAX_SIDE, decode, probe};
pub use format::{Format, sniff};
pub(crate) use markup::{Markup, is_markup};
#[doc(hidden)]
pub use processor::View;
pub(crate) use processor::{Canvas, Processor};
use sconce_protocol::{Diagnostic, PictureDetail};
pub(crate) use sizing::{Crop, Layout};

use crate::load::Sight;

/// Internal: the pixels that the tower of the model at `path` is given of a picture's file, at normal detail.
#[doc(hidden)]
pub fn views(path: &Path, file: &[u8]) -> Result<Vec<View>, Vec<Diagnostic>> {
    let processor = Sight::of(path, None)?.0.map_err(|blind| vec![blind.refusal()])?.processor;
    let layout = processor.lay_out(file, PictureDetail::Normal).map_err(|fault| vec![fault])?;
    let mut canvas = Canvas::new(decode(file).map_err(|fault| vec![fault])?);
    Ok(layout.views.iter().map(|crop| processor.view(&mut canvas, crop)).collect())
}
