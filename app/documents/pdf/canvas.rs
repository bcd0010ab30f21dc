//! Runs a page's drawing instructions, and records the glyphs and rules that they draw.
//!
//! Positions are in points, with y growing downwards.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hayro_interpret::font::{self, GlyphRun, PositionedGlyph};
use hayro_interpret::hayro_cmap::{BfString, WritingMode};
use hayro_interpret::hayro_syntax::object::{self, Dict};
use hayro_interpret::hayro_syntax::page::Page;
use hayro_interpret::kurbo::{Affine, BezPath, PathEl, PathSeg, Point, Rect, Shape};
use hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps, InterpreterCache,
    InterpreterSettings, InterpreterWarning, SoftMask, TransformExt, interpret_page,
};

use super::characters::{self, UNKNOWN};

/// A font's units in one em.
const EM: f64 = 1000.0;
/// The height of a formula's axis above its baseline, in ems. Fraction bars and large signs are centred on it.
pub const AXIS: f64 = 0.25;

#[derive(Clone, Default)]
pub struct Glyph {
    pub text: String,
    pub left: f64,
    pub right: f64,
    pub baseline: f64,
    pub size: f64,
    pub follows_space: bool,
    pub is_monospace: bool,
    font: u128,
    /// If its text is a guess, what the PDF itself gives.
    stated: Option<String>,
}

impl Glyph {
    pub fn new(text: String, left: f64, right: f64, baseline: f64, size: f64) -> Self {
        Self { text, left, right, baseline, size, ..Self::default() }
    }

    pub fn middle(&self) -> f64 {
        self.left.midpoint(self.right)
    }
}

/// A straight line, as a rectangle without width or without height.
pub struct Rule {
    pub line: Rect,
    /// How many of its layer's glyphs were drawn before it.
    pub position: usize,
}

/// The text that runs in one direction, turned so that it runs from left to right.
#[derive(Default)]
pub struct Layer {
    pub glyphs: Vec<Glyph>,
    pub rules: Vec<Rule>,
}

#[derive(Default)]
pub struct Canvas {
    page: Rect,
    /// The glyphs by their direction in degrees, each with the count of all glyphs before it.
    directions: BTreeMap<i32, Vec<(usize, Glyph)>>,
    rules: Vec<Rule>,
    follows_space: bool,
    /// The open spans of marked content.
    marks: Vec<Option<ActualText>>,
    /// Each glyph's code and rounded position. Some programs make text bold by drawing it twice.
    drawn: HashSet<(u32, i64, i64)>,
    outlines: HashMap<(u128, u32), Rect>,
    picture_area: f64,
    pub glyphs: usize,
    /// The glyphs that are neither in a margin nor slanted, as a stamp or a watermark is.
    pub body_glyphs: usize,
    pub unknown: usize,
    pub guessed: usize,
    pub invisible: usize,
    pub path_elements: usize,
    pub lacks_font: bool,
}

/// The text that a PDF gives for a span of glyphs, in place of their own.
struct ActualText {
    text: String,
    is_placed: bool,
}

impl Canvas {
    pub fn of<'a>(page: &Page<'a>, cache: &InterpreterCache<'a>) -> Self {
        let (width, height) = page.render_dimensions();
        let mut canvas = Self { page: Rect::new(0.0, 0.0, width.into(), height.into()), ..Self::default() };
        let lacks_font = Arc::new(AtomicBool::new(false));
        let flag = lacks_font.clone();
        let warning_sink = Arc::new(move |warning: InterpreterWarning| {
            flag.fetch_or(matches!(warning, InterpreterWarning::UnsupportedFont), Ordering::Relaxed);
        });
        let settings = InterpreterSettings { warning_sink, ..InterpreterSettings::default() };
        let mut context =
            Context::new(page.initial_transform(true).to_kurbo(), canvas.page, cache, page.xref(), settings);
        interpret_page(page, &mut context, &mut canvas);
        canvas.lacks_font = lacks_font.load(Ordering::Relaxed);
        canvas.check_guesses();
        canvas
    }

    pub fn picture_share(&self) -> f64 {
        self.picture_area / self.page.area()
    }

    /// The layer with the most text comes first.
    pub fn layers(self) -> Vec<Layer> {
        let monospace = self.monospace_fonts();
        let mut layers = Vec::new();
        for (degrees, numbered) in self.directions {
            let upright = upright(degrees);
            let rules = self.rules.iter().filter(|_| degrees % 90 == 0).map(|rule| Rule {
                line: upright.transform_rect_bbox(rule.line),
                position: numbered.partition_point(|(number, _)| *number < rule.position),
            });
            let rules = rules.collect();
            let mark = |(_, glyph): (usize, Glyph)| Glyph { is_monospace: monospace.contains(&glyph.font), ..glyph };
            layers.push(Layer { glyphs: numbered.into_iter().map(mark).collect(), rules });
        }
        layers.sort_by_key(|layer| Reverse(layer.glyphs.len()));
        layers
    }

    /// The fonts whose letters are all equally wide. A font's flags are often wrong about that.
    fn monospace_fonts(&self) -> HashSet<u128> {
        let mut fonts: HashMap<u128, HashMap<&str, f64>> = HashMap::new();
        for (_, glyph) in self.directions.values().flatten() {
            if glyph.text.len() == 1 && !glyph.text.starts_with(|c: char| c.is_ascii_digit()) {
                fonts.entry(glyph.font).or_default().insert(&glyph.text, (glyph.right - glyph.left) / glyph.size);
            }
        }
        fonts.retain(|_, widths| {
            let (least, most) = widths.values().fold((f64::MAX, 0.0), |(a, b), &it| (a.min(it), it.max(b)));
            widths.keys().filter(|text| text.starts_with(char::is_alphabetic)).count() >= 5 && most - least < 0.005
        });
        fonts.into_keys().collect()
    }

    /// Keeps the letters that were guessed from their codes only if they have the vowels of a language.
    fn check_guesses(&mut self) {
        let guesses = self.directions.values_mut().flatten().map(|(_, glyph)| glyph).filter(|it| it.stated.is_some());
        let guesses: Vec<_> = guesses.collect();
        let vowels = guesses.iter().filter(|glyph| glyph.text.contains(['a', 'e', 'i', 'o', 'u'])).count();
        let letters = guesses.iter().filter(|glyph| glyph.text.contains(char::is_lowercase)).count();
        if vowels * 4 > letters && letters * 6 > guesses.len() {
            self.guessed = guesses.len();
            return;
        }
        for glyph in guesses {
            glyph.text = glyph.stated.take().unwrap_or_default();
            self.unknown += usize::from(glyph.text == UNKNOWN);
        }
    }

    fn add(&mut self, glyph: &PositionedGlyph, transform: Affine, is_vertical: bool, em: f64) {
        let origin = transform * Point::ORIGIN;
        let along = transform * if is_vertical { Point::new(0.0, -em) } else { Point::new(em, 0.0) } - origin;
        let size = (transform.determinant() * em * em / along.hypot()).abs();
        if !size.is_normal() || !self.page.inflate(size, size).contains(origin) {
            return;
        }
        let (font, advance) = match &**glyph {
            font::Glyph::Outline(outline) => (outline.identifier().font_key(), outline.advance_width()),
            font::Glyph::Type3(drawn) => (0, drawn.advance_width()),
        };
        let mut text = glyph.as_unicode().and_then(|text| match text {
            BfString::Char(character) => characters::plain(character.encode_utf8(&mut [0; 4])),
            BfString::String(text) => characters::plain(&text),
        });
        let degrees = ((along.atan2().to_degrees() / 5.0).round() as i32 * 5).rem_euclid(360);
        let Point { x: left, y: mut baseline } = upright(degrees) * origin;
        let mut stated = None;
        match &**glyph {
            _ if text
                .as_ref()
                .is_some_and(|text| text.starts_with(|c: char| c.is_alphabetic() || c.is_ascii_digit())) => {}
            font::Glyph::Outline(outline) => {
                let key = (font, glyph.char_code());
                let ink = *self.outlines.entry(key).or_insert_with(|| outline.outline().bounding_box());
                // TeX's large signs hang from their origin. Its wide accents are in the same font, and float.
                let hangs = ink.y1 < 0.15 * EM && ink.y0 < -0.28 * EM;
                let is_accent = ink.y0 > 0.5 * EM && (98..=103).contains(&glyph.char_code());
                let is_brace_tip = ink.height() < 0.4 * EM && (122..=125).contains(&glyph.char_code());
                if hangs {
                    baseline += (AXIS - ink.center().y / EM) * size;
                }
                if text.is_none() && (hangs || is_accent || is_brace_tip) {
                    text = characters::tex_extension(glyph.char_code()).map(String::from);
                } else if text.is_none() && ink.area() == 0.0 && glyph.char_code() == 32 {
                    text = Some(" ".to_owned());
                }
            }
            // Ghostscript takes the names in TeX's bitmap fonts for those of dingbats.
            font::Glyph::Type3(_) if text.as_ref().is_none_or(|text| text.starts_with(characters::is_dingbat)) => {
                if let Some(guess) = characters::tex_text(glyph.char_code()) {
                    stated = Some(text.replace(guess).unwrap_or_else(|| UNKNOWN.to_owned()));
                }
            }
            font::Glyph::Type3(_) => {}
        }
        let advance = if is_vertical { em } else { advance.map_or(em / 2.0, f64::from).abs() };
        let right = left + advance / em * along.hypot();
        if let Some(actual) = self.marks.iter_mut().flatten().next() {
            stated = None;
            text = Some(actual.text.clone());
            if mem::replace(&mut actual.is_placed, true) {
                if let Some((_, first)) = self.directions.get_mut(&degrees).and_then(|glyphs| glyphs.last_mut()) {
                    first.right = first.right.max(right);
                }
                return;
            }
        }
        let text = text.unwrap_or_else(|| UNKNOWN.to_owned());
        if text.trim().is_empty() {
            self.follows_space |= !text.is_empty();
            return;
        }
        if self.is_drawn_again(&text, left, baseline, size) {
            return;
        }
        self.unknown += usize::from(text == UNKNOWN);
        let follows_space = mem::take(&mut self.follows_space);
        let glyph = Glyph { follows_space, font, stated, ..Glyph::new(text, left, right, baseline, size) };
        self.directions.entry(degrees).or_default().push((self.glyphs, glyph));
        self.glyphs += 1;
        let body = self.page.inflate(-0.06 * self.page.width(), -0.09 * self.page.height());
        self.body_glyphs += usize::from(degrees % 90 == 0 && body.contains(origin));
    }

    fn is_drawn_again(&mut self, text: &str, left: f64, baseline: f64, size: f64) -> bool {
        let step = size / 20.0;
        let code = text.chars().next().map_or(0, u32::from) ^ ((size * 4.0) as u32) << 21;
        let (x, y) = ((left / step) as i64, (baseline / step) as i64);
        let is_near = |dx: i64, dy: i64| self.drawn.contains(&(code, x.wrapping_add(dx), y.wrapping_add(dy)));
        (-1..=1).any(|dx| (-1..=1).any(|dy| is_near(dx, dy))) || !self.drawn.insert((code, x, y))
    }

    fn add_rule(&mut self, bounds: Rect) {
        const THICKNESS: f64 = 3.0;
        let Point { x, y } = bounds.center();
        let line = match (bounds.width() > THICKNESS, bounds.height() > THICKNESS) {
            (true, false) => Rect::new(bounds.x0, y, bounds.x1, y),
            (false, true) => Rect::new(x, bounds.y0, x, bounds.y1),
            _ => return,
        };
        self.rules.push(Rule { line, position: self.glyphs });
    }
}

fn upright(degrees: i32) -> Affine {
    Affine::rotate(-f64::from(degrees).to_radians())
}

/// The units in an em. A Type 3 font may have any scale, so an odd one is estimated from its glyphs' widths.
fn em_of(run: &GlyphRun) -> f64 {
    let widths = run.glyphs().iter().filter_map(|glyph| match &**glyph {
        font::Glyph::Type3(drawn) => drawn.advance_width(),
        font::Glyph::Outline(_) => None,
    });
    let mean = widths.map(|width| f64::from(width.abs())).sum::<f64>() / run.glyphs().len() as f64;
    if mean > 2.0 * EM || (mean > 0.0 && mean < 0.1 * EM) { 2.0 * mean } else { EM }
}

impl<'a> Device<'a> for Canvas {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, 'a>, props: DrawProps<'a>, mode: &DrawMode) {
        let before = self.glyphs;
        let is_vertical = run.writing_mode() == WritingMode::Vertical;
        let em = em_of(run);
        for glyph in run.glyphs() {
            self.add(glyph, props.transform * glyph.transform(), is_vertical, em);
        }
        if matches!(mode, DrawMode::Invisible) {
            self.invisible += self.glyphs - before;
        }
    }

    fn draw_path(&mut self, path: &BezPath, props: DrawProps<'a>, mode: &DrawMode) {
        self.path_elements += path.elements().len();
        for elements in path.elements().chunk_by(|_, next| !matches!(next, PathEl::MoveTo(_))) {
            if !matches!(elements[0], PathEl::MoveTo(_)) {
                continue;
            }
            if matches!(mode, DrawMode::Fill(_)) {
                // Many programs draw a rule as a thin rectangle.
                if elements.len() <= 6 && !elements.iter().any(|element| matches!(element, PathEl::CurveTo(..))) {
                    self.add_rule(props.transform.transform_rect_bbox(elements.bounding_box()));
                }
                continue;
            }
            for segment in elements.path_segments(0.0) {
                if let PathSeg::Line(line) = segment {
                    self.add_rule((props.transform * line).bounding_box());
                }
            }
        }
    }

    fn draw_image(&mut self, image: Image<'a, '_>, props: ImageDrawProps<'a>) {
        let pixels = Rect::new(0.0, 0.0, image.width().into(), image.height().into());
        self.picture_area += props.transform.transform_rect_bbox(pixels).intersect(self.page).area();
    }

    fn begin_marked_content(&mut self, _: &[u8], properties: Option<&Dict<'_>>) {
        let text = properties.and_then(|properties| properties.get::<object::String>("ActualText"));
        let text = text.and_then(|text| characters::plain(&characters::text_string(text.as_bytes())));
        self.marks.push(text.filter(|text| !text.is_empty()).map(|text| ActualText { text, is_placed: false }));
    }

    fn end_marked_content(&mut self) {
        self.marks.pop();
    }

    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn pop_clip(&mut self) {}
    fn push_transparency_group(&mut self, _: f32, _: Option<SoftMask<'a>>, _: BlendMode, _: bool, _: bool) {}
    fn pop_transparency_group(&mut self) {}
}
