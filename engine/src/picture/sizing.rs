//! Decides from a picture's size how it is resized, and into which views it is cut.
//!
//! The arithmetic follows each family's own processor step by step, since another rounding gives other tokens.

use sconce_protocol::PictureDetail;

/// The most tokens of a picture at normal detail, for the families whose own limit lets a photograph take many minutes.
/// A screenshot of 1920×1080 pixels stays whole.
const MOST_NORMAL_TOKENS: u32 = 2048;
/// The most tokens of a picture in one view, whatever a config says.
pub const MOST_TOKENS: u32 = 16_384;
/// SmolVLM's vocabulary numbers this many rows and columns of tiles.
const MOST_TILES: u32 = 6;
/// The longest side that SmolVLM's processor resizes to.
const LONGEST_TILED_SIDE: u32 = 4096;
/// Kimi-VL has positions for fewer than 512 patches on a side. Padding may add up to two.
const MOST_KIMI_PATCHES: u32 = 508;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl Size {
    fn square(side: u32) -> Self {
        Self { width: side, height: side }
    }

    fn map(self, side: impl Fn(f64) -> u32) -> Self {
        Self { width: side(self.width.into()), height: side(self.height.into()) }
    }

    fn area(self) -> f64 {
        f64::from(self.width) * f64::from(self.height)
    }

    fn aspect(self) -> f64 {
        f64::from(self.width) / f64::from(self.height)
    }

    /// The size with the same aspect and this `longest` side. `round` adjusts the shorter side, which is rounded down.
    fn with_longest(self, longest: u32, round: impl Fn(u32) -> u32) -> Self {
        if self.width >= self.height {
            Self { width: longest, height: round(((f64::from(longest) / self.aspect()) as u32).max(1)) }
        } else {
            Self { width: round(((f64::from(longest) * self.aspect()) as u32).max(1)), height: longest }
        }
    }
}

/// How a family sizes pictures. A *cell* is the square of pixels that becomes one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    /// The picture is stretched to one square (Gemma 3).
    Square { side: u32 },
    /// The picture is resized to a `longest` side and cut into square tiles, which an overview follows (SmolVLM).
    Tiles { side: u32, longest: u32, splits: bool },
    /// An overview is followed by up to `most` slices, each about as large as a square of this `side` (MiniCPM-V).
    Slices { side: u32, most: u32 },
    /// The picture grows or shrinks to take nearly so many `tokens` (Gemma 4).
    Budget { tokens: u32 },
    /// The picture keeps its size, to the nearest cell, while its area in pixels is within these bounds (Qwen).
    Area { least: u32, most: u32 },
    /// The picture shrinks to `most` patches, and is then padded with black, or cropped, to whole cells (Kimi-VL).
    Patches { patch: u32, most: u32, pads: bool },
    /// The picture's scale falls in steps until it takes at most so many `tokens` (youtu-VL).
    Steps { tokens: u32 },
}

/// The views of one picture, in the order of the prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// The size at which the model sees the picture, in all its tiles together.
    pub seen: Size,
    /// The columns and rows of tiles or slices, if there are any besides the overview.
    pub tiles: Option<Size>,
    pub views: Vec<Crop>,
}

/// How one view is made from a picture.
#[derive(Clone, Debug, PartialEq)]
pub struct Crop {
    /// The sizes that the picture is resized to, one after the other.
    pub resizes: Vec<Size>,
    pub left: u32,
    pub top: u32,
    /// The view's size. Where it reaches past the resized picture, it is black.
    pub size: Size,
}

impl Crop {
    fn whole(resizes: &[Size]) -> Self {
        Self { resizes: resizes.to_vec(), left: 0, top: 0, size: resizes[resizes.len() - 1] }
    }

    /// Cuts the resized picture into `tiles`, row by row.
    fn tiles(resizes: &[Size], tiles: Size) -> impl Iterator<Item = Self> {
        let whole = Self::whole(resizes);
        let size = Size { width: whole.size.width / tiles.width, height: whole.size.height / tiles.height };
        (0..tiles.width * tiles.height).map(move |index| Self {
            left: index % tiles.width * size.width,
            top: index / tiles.width * size.height,
            size,
            ..whole.clone()
        })
    }
}

impl Layout {
    fn single(view: Crop) -> Self {
        Self { seen: view.size, tiles: None, views: vec![view] }
    }
}

impl Sizing {
    /// Changes the sizes of a model's own files to those for `detail`.
    pub fn at(self, detail: PictureDetail, cell: u32) -> Self {
        let (is_low, is_high) = (detail == PictureDetail::Low, detail == PictureDetail::High);
        let capped = |tokens: u32| match detail {
            PictureDetail::Low => tokens.min(MOST_NORMAL_TOKENS).div_ceil(4),
            PictureDetail::High => tokens.min(MOST_TOKENS),
            _ => tokens.min(MOST_NORMAL_TOKENS),
        };
        match self {
            Self::Tiles { side, longest, .. } if is_low => Self::Tiles { side, longest, splits: false },
            Self::Tiles { side, longest, .. } if is_high => {
                Self::Tiles { side, longest: (longest * 3 / 2).min(MOST_TILES * side).max(longest), splits: true }
            }
            Self::Slices { side, .. } if is_low => Self::Slices { side, most: 1 },
            Self::Slices { side, most } if is_high => Self::Slices { side, most: (4 * most).min(36).max(most) },
            Self::Budget { tokens } if is_low => Self::Budget { tokens: tokens.div_ceil(4) },
            // Gemma 4 was trained with up to 1,120 tokens.
            Self::Budget { tokens } if is_high => Self::Budget { tokens: (4 * tokens).min(1120).max(tokens) },
            Self::Area { least, most } => {
                let tokens = most.div_ceil(cell * cell);
                let most = if capped(tokens) < tokens { capped(tokens) * cell * cell } else { most };
                Self::Area { least: least.min(most), most }
            }
            Self::Patches { patch, most, pads } if is_low => Self::Patches { patch, most: most.div_ceil(4), pads },
            Self::Steps { tokens } => Self::Steps { tokens: capped(tokens) },
            _ => self,
        }
    }

    pub fn layout(self, picture: Size, cell: u32) -> Layout {
        let resized = |size| Layout::single(Crop::whole(&[size]));
        match self {
            Self::Square { side } => resized(Size::square(side)),
            Self::Tiles { side, longest, splits } => tiles(picture, side, longest, splits),
            Self::Slices { side, most } => slices(picture, cell, side, most),
            Self::Budget { tokens } => resized(fill_budget(picture, cell, tokens)),
            Self::Area { least, most } => resized(within_area(picture, cell, least.into(), most.into())),
            Self::Patches { patch, most, pads } => Layout::single(pad_or_crop(picture, cell, patch, most, pads)),
            Self::Steps { tokens } => resized(step_down(picture, cell, tokens)),
        }
    }
}

fn tiles(picture: Size, side: u32, longest: u32, splits: bool) -> Layout {
    // The processor makes the shorter side even, unless it has rounded down to nothing.
    let is_line = u64::from(picture.width.min(picture.height)) * u64::from(longest)
        < u64::from(picture.width.max(picture.height));
    let mut first = picture.with_longest(longest, |it| if is_line { it } else { it.next_multiple_of(2) });
    if first.width.max(first.height) > LONGEST_TILED_SIDE {
        first = first.with_longest(LONGEST_TILED_SIDE, |it| it);
    }
    let whole_tiles = |length: u32| length.next_multiple_of(side);
    let seen = first.with_longest(whole_tiles(first.width.max(first.height)), whole_tiles);
    let overview = Size::square(side);
    if !splits || seen == overview {
        return Layout::single(Crop::whole(&[first, overview]));
    }
    let tiles = Size { width: seen.width / side, height: seen.height / side };
    let views = Crop::tiles(&[first, seen], tiles).chain([Crop::whole(&[first, seen, overview])]).collect();
    Layout { seen, tiles: Some(tiles), views }
}

fn slices(picture: Size, cell: u32, side: u32, most: u32) -> Layout {
    let nearest = |length: f64, multiple: u32| ((length / f64::from(multiple)).round_ties_even() as u32).max(1);
    // The size in whole cells that has this aspect, and about the area of the square.
    let fitted = |aspect: f64| {
        let height = (f64::from(side) / aspect.sqrt()).trunc();
        Size { width: nearest((height * aspect).trunc(), cell) * cell, height: nearest(height, cell) * cell }
    };
    let overview = Crop::whole(&[fitted(picture.aspect())]);
    let wanted = ((picture.area() / Size::square(side).area()).ceil() as u32).min(most);
    let counts = (wanted - 1..=wanted + 1).filter(|&count| wanted > 1 && (2..=most).contains(&count));
    let grids = counts.flat_map(|count| {
        (1..=count).filter(move |rows| count % rows == 0).map(move |rows| Size { width: count / rows, height: rows })
    });
    let error = |grid: &Size| (picture.aspect().ln() - grid.aspect().ln()).abs();
    let Some(tiles) = grids.min_by(|a, b| error(a).total_cmp(&error(b)).then(b.height.cmp(&a.height))) else {
        return Layout::single(overview);
    };
    let part = Size {
        width: nearest(picture.width.into(), tiles.width),
        height: nearest(picture.height.into(), tiles.height),
    };
    let slice = fitted(part.aspect());
    let seen = Size { width: slice.width * tiles.width, height: slice.height * tiles.height };
    Layout { seen, tiles: Some(tiles), views: [overview].into_iter().chain(Crop::tiles(&[seen], tiles)).collect() }
}

fn fill_budget(picture: Size, cell: u32, tokens: u32) -> Size {
    let factor = (f64::from(tokens) * Size::square(cell).area() / picture.area()).sqrt();
    let mut cells = picture.map(|side| (factor * side / f64::from(cell)) as u32);
    if cells.height == 0 {
        cells = Size { width: (picture.width / picture.height).clamp(1, tokens), height: 1 };
    } else if cells.width == 0 {
        cells = Size { width: 1, height: (picture.height / picture.width).clamp(1, tokens) };
    }
    Size { width: cells.width * cell, height: cells.height * cell }
}

fn within_area(picture: Size, cell: u32, least: f64, most: f64) -> Size {
    let in_cells = |length: f64| length / f64::from(cell);
    let nearest = picture.map(|side| in_cells(side).round_ties_even() as u32 * cell);
    if nearest.area() > most {
        let shrinking = (picture.area() / most).sqrt();
        picture.map(|side| (in_cells(side / shrinking) as u32).max(1) * cell)
    } else if nearest.area() < least {
        let growth = (least / picture.area()).sqrt();
        picture.map(|side| in_cells(side * growth).ceil() as u32 * cell)
    } else {
        nearest
    }
}

fn pad_or_crop(picture: Size, cell: u32, patch: u32, most: u32, pads: bool) -> Crop {
    let patches = Size { width: picture.width / patch, height: picture.height / patch }.area();
    let scale = (f64::from(most) / patches).sqrt().min(1.0);
    let mut resized = picture.map(|side| ((side * scale) as u32).max(1));
    if resized.width.max(resized.height) > MOST_KIMI_PATCHES * patch {
        resized = picture.with_longest(MOST_KIMI_PATCHES * patch, |it| it);
    }
    let whole_cells = |side: u32| if pads { side.next_multiple_of(cell) } else { (side - side % cell).max(cell) };
    let size = Size { width: whole_cells(resized.width), height: whole_cells(resized.height) };
    let (left, top) = (resized.width.saturating_sub(size.width) / 2, resized.height.saturating_sub(size.height) / 2);
    Crop { resizes: vec![resized], left, top, size }
}

fn step_down(picture: Size, cell: u32, tokens: u32) -> Size {
    let mut scale = 1.0;
    loop {
        let cells = picture.map(|side| ((side * scale / f64::from(cell)).ceil() as u32).max(1));
        if cells.area() <= f64::from(tokens) {
            return Size { width: cells.width * cell, height: cells.height * cell };
        }
        scale -= 0.02;
    }
}
