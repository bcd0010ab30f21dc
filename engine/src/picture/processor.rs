//! Turns a picture into the views that a vision tower reads, as the model's own image processor does.

use image::RgbImage;
use sconce_protocol::{Diagnostic, Picture, PictureDetail};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::markup::Markup;
use super::probe;
use super::resize::{Filter, resize};
use super::sizing::{Crop, Layout, MOST_TOKENS, Size, Sizing};
use crate::checkpoint::Config;
use crate::family::vision::{VisionFamily, VisionSpec};
use crate::model::Grid;

/// The limit on a side in a processor's config. With it no size overflows.
const LONGEST_SIDE: usize = 16_384;

/// A tile, a slice or the whole of a picture, as a vision tower takes it.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub width: usize,
    pub height: usize,
    /// The normalized values: all the red ones row by row, then the green, then the blue.
    pub pixels: Vec<f32>,
}

/// How one model is shown pictures.
#[derive(Clone, Debug)]
pub struct Processor {
    pub markup: Markup,
    sizing: Sizing,
    /// The side of the square of pixels that becomes one token.
    cell: u32,
    /// Whether a view's rows take M-RoPE's positions.
    has_grid: bool,
    filter: Filter,
    rescale: f64,
    mean: [f32; 3],
    deviation: [f32; 3],
    /// What tells the tower's weights from any others.
    tower_identity: String,
}

impl Processor {
    /// Reads an image processor's `config`, and reports its faults there. A key that is absent takes the value of the
    /// family's published models, since an `mmproj` file holds few of them.
    pub fn new(config: &Config<'_>, spec: &VisionSpec, tower_identity: String) -> Self {
        let family = spec.family;
        if config.get("do_resize").is_some() && !config.flag("do_resize") {
            config.reject("do_resize", "true");
        }
        let filter = config.read("resample", "1 (Lanczos), 2 (bilinear) or 3 (bicubic)", |it| match it.as_u64()? {
            1 => Some(Filter::Lanczos),
            2 => Some(Filter::Bilinear),
            3 => Some(Filter::Bicubic),
            _ => None,
        });
        let usual_filter = match family {
            VisionFamily::SmolVlm => Filter::Lanczos,
            VisionFamily::Gemma3 | VisionFamily::YoutuVl => Filter::Bilinear,
            _ => Filter::Bicubic,
        };
        let is_gemma4 = matches!(family, VisionFamily::Gemma4 | VisionFamily::Gemma4Unified);
        let normalizes = flag(config, "do_normalize", !is_gemma4);
        let mean = channels(config, "image_mean", "three numbers", f32::is_finite);
        let deviation = channels(config, "image_std", "three positive numbers", |it| it.is_normal() && it > 0.0);
        let (usual_mean, usual_deviation) = if is_gemma4 { ([0.0; 3], [1.0; 3]) } else { ([0.5; 3], [0.5; 3]) };
        let rescale = config.positive("rescale_factor").unwrap_or(1.0 / 255.0);
        Self {
            markup: Markup::new(family, flag(config, "use_image_id", true)),
            sizing: sizing(config, spec),
            cell: spec.cell() as u32,
            has_grid: family == VisionFamily::Qwen,
            filter: filter.unwrap_or(usual_filter),
            rescale: if flag(config, "do_rescale", true) { rescale } else { 1.0 },
            mean: if normalizes { mean.unwrap_or(usual_mean) } else { [0.0; 3] },
            deviation: if normalizes { deviation.unwrap_or(usual_deviation) } else { [1.0; 3] },
            tower_identity,
        }
    }

    /// Reads a picture's header, and decides on its views.
    pub fn lay_out(&self, picture: &[u8], detail: PictureDetail) -> Result<Layout, Diagnostic> {
        let header = probe(picture)?;
        Ok(self.layout(Size { width: header.width, height: header.height }, detail))
    }

    pub fn layout(&self, picture: Size, detail: PictureDetail) -> Layout {
        self.sizing.at(detail, self.cell).layout(picture, self.cell)
    }

    fn cells(&self, view: &Crop) -> Grid {
        Grid { rows: (view.size.height / self.cell) as usize, columns: (view.size.width / self.cell) as usize }
    }

    /// How many rows of embeddings a view becomes.
    pub fn tokens(&self, view: &Crop) -> usize {
        let Grid { rows, columns } = self.cells(view);
        rows * columns
    }

    /// The grid of a view's rows, if their positions follow it.
    pub fn grid(&self, view: &Crop) -> Option<Grid> {
        self.has_grid.then(|| self.cells(view))
    }

    /// A hash of all that a view's embeddings are computed from.
    pub fn source(&self, picture: &Picture, view: &Crop) -> [u8; 32] {
        let Self { filter, rescale, mean, deviation, tower_identity, .. } = self;
        let settings = format!("{view:?} {filter:?} {rescale} {mean:?} {deviation:?} {tower_identity}");
        Sha256::new().chain_update(picture.digest()).chain_update(settings).finalize().into()
    }

    pub fn view(&self, canvas: &mut Canvas, crop: &Crop) -> View {
        let image = canvas.resized(&crop.resizes, self.filter);
        let (width, height) = (crop.size.width as usize, crop.size.height as usize);
        let mut pixels = Vec::with_capacity(3 * width * height);
        for channel in 0..3 {
            let normalized: [f32; 256] = std::array::from_fn(|value| {
                ((value as f64 * self.rescale) as f32 - self.mean[channel]) / self.deviation[channel]
            });
            let mut rows = image.chunks_exact(3 * image.width() as usize).skip(crop.top as usize);
            for _ in 0..height {
                let end = pixels.len() + width;
                let row = rows.next().unwrap_or_default().as_chunks::<3>().0;
                let shown = row.iter().skip(crop.left as usize).take(width);
                pixels.extend(shown.map(|pixel| normalized[usize::from(pixel[channel])]));
                pixels.resize(end, normalized[0]);
            }
        }
        View { width, height, pixels }
    }
}

/// A decoded picture, and the resizes that led to its last view. The next view mostly starts with the same ones.
pub struct Canvas {
    picture: RgbImage,
    /// Each is made from the one before.
    resized: Vec<RgbImage>,
}

impl Canvas {
    pub fn new(picture: RgbImage) -> Self {
        Self { picture, resized: Vec::new() }
    }

    fn resized(&mut self, sizes: &[Size], filter: Filter) -> &RgbImage {
        let is_done = |(image, size): &(&RgbImage, &Size)| image.dimensions() == (size.width, size.height);
        let done = self.resized.iter().zip(sizes).take_while(is_done).count();
        self.resized.truncate(done);
        for size in &sizes[done..] {
            let next = resize(self.resized.last().unwrap_or(&self.picture), size.width, size.height, filter);
            self.resized.push(next.into_owned());
        }
        self.resized.last().unwrap_or(&self.picture)
    }
}

fn sizing(config: &Config<'_>, spec: &VisionSpec) -> Sizing {
    let (patch, cell) = (spec.patch as u32, spec.cell() as u32);
    let number = |config: &Config<'_>, key, most: usize| config.count_in(key, 1..=most).map(|it| it as u32);
    let side = spec.side.map_or(cell, |side| side as u32);
    match spec.family {
        VisionFamily::Gemma3 => Sizing::Square { side },
        VisionFamily::SmolVlm => Sizing::Tiles {
            side,
            longest: number(&config.with_nested("size"), "longest_edge", 8 * side as usize).unwrap_or(4 * side),
            splits: flag(config, "do_image_splitting", true),
        },
        VisionFamily::MiniCpm => Sizing::Slices {
            side: number(config, "scale_resolution", LONGEST_SIDE / 8).unwrap_or(448),
            most: if flag(config, "slice_mode", true) { number(config, "max_slice_nums", 64).unwrap_or(9) } else { 1 },
        },
        VisionFamily::Gemma4 | VisionFamily::Gemma4Unified => {
            Sizing::Budget { tokens: number(config, "max_soft_tokens", MOST_TOKENS as usize).unwrap_or(280) }
        }
        VisionFamily::Qwen => {
            let size = config.with_nested("size");
            let area = |keys| number(&size, size.any_of(keys), LONGEST_SIDE * LONGEST_SIDE);
            Sizing::Area {
                least: area(&["min_pixels", "shortest_edge"]).unwrap_or(256 * 256),
                most: area(&["max_pixels", "longest_edge"]).unwrap_or(4096 * 4096),
            }
        }
        VisionFamily::KimiVl => Sizing::Patches {
            patch,
            most: number(config, "in_token_limit", 4 * MOST_TOKENS as usize).unwrap_or(4096),
            pads: flag(config, "pad_input", true),
        },
        // The model's processor always passes its own limit of 36,864 patches, so `max_num_patches` has no effect.
        VisionFamily::YoutuVl => Sizing::Steps { tokens: 36_864 / (cell / patch).pow(2) },
    }
}

fn flag(config: &Config<'_>, key: &str, default: bool) -> bool {
    if config.get(key).is_some() { config.flag(key) } else { default }
}

/// Reads a number for each colour, or one for all three.
fn channels(config: &Config<'_>, key: &str, expected: &str, is_valid: fn(f32) -> bool) -> Option<[f32; 3]> {
    let number = |value: &Value| value.as_f64().map(|it| it as f32).filter(|&it| is_valid(it));
    config.read(key, expected, |value| match value.as_array().map(Vec::as_slice) {
        Some([red, green, blue]) => Some([number(red)?, number(green)?, number(blue)?]),
        _ => number(value).map(|it| [it; 3]),
    })
}
