//! Joins glyphs that are stacked into one: accented letters, fractions, roots, and operators with limits.
//!
//! It relies on the order in which TeX draws: a numerator, its bar, and then the denominator.

use super::canvas::{AXIS, Glyph, Rule};
use super::{characters, spans};
use crate::documents::notation;

/// How far from its bar or its operator a part of a formula is looked for, in glyphs.
const REACH: usize = 200;

/// The glyphs in the order of drawing. One that has become part of another leaves a hole.
struct Slots(Vec<Option<Glyph>>);

pub fn assemble(glyphs: Vec<Glyph>, rules: &[Rule]) -> Vec<Glyph> {
    let mut slots = Slots(glyphs.into_iter().map(Some).collect());
    for index in 0..slots.0.len() {
        slots.accent(index);
    }
    for index in 0..slots.0.len() {
        slots.limits(index);
    }
    let mut bars: Vec<_> = rules.iter().filter(|rule| rule.line.width() > rule.line.height()).collect();
    // An inner fraction's bar is shorter than the outer one's.
    bars.sort_by(|a, b| a.line.width().total_cmp(&b.line.width()));
    for bar in bars {
        slots.fraction_or_root(bar);
    }
    slots.0.into_iter().flatten().collect()
}

impl Slots {
    /// The places of the glyphs among `places`, up to the first glyph that does not belong.
    fn run(&self, places: impl Iterator<Item = usize>, belongs: impl Fn(&Glyph) -> bool) -> Vec<usize> {
        let filled = places.take(REACH).filter_map(|place| Some((place, self.0[place].as_ref()?)));
        let mut run: Vec<_> = filled.take_while(|(_, glyph)| belongs(glyph)).map(|(place, _)| place).collect();
        run.sort_unstable();
        run
    }

    fn glyphs(&self, places: &[usize]) -> impl Iterator<Item = &Glyph> {
        places.iter().filter_map(|&place| self.0[place].as_ref())
    }

    fn extent(&self, places: &[usize]) -> (f64, f64) {
        self.glyphs(places).fold((f64::MAX, f64::MIN), |(left, right), it| (left.min(it.left), right.max(it.right)))
    }

    fn take_text(&mut self, places: &[usize]) -> String {
        spans::text(&places.iter().filter_map(|&place| self.0[place].take()).collect::<Vec<_>>())
    }

    fn accent(&mut self, index: usize) {
        let Some(accent) = &self.0[index] else { return };
        let Some(mark) = characters::combining_accent(&accent.text) else { return };
        // An accent without width, such as the stroke of ≠, is drawn to the right of its origin.
        let middle = if mark == '\u{338}' { accent.left + 0.3 * accent.size } else { accent.middle() };
        let (baseline, follows_space) = (accent.baseline, accent.follows_space);
        for neighbour in [index + 1, index.wrapping_sub(1)] {
            if let Some(Some(base)) = self.0.get_mut(neighbour)
                && (base.left + 0.05 * base.size..base.right + 0.05 * base.size).contains(&middle)
                && (base.baseline - baseline).abs() < 0.6 * base.size
            {
                base.text = characters::accented(&base.text, mark);
                base.follows_space |= follows_space;
                self.0[index] = None;
                return;
            }
        }
    }

    fn limits(&mut self, index: usize) {
        let Some(sign) = self.0[index].clone().filter(|sign| sign.text.starts_with(['∑', '∏', '⋃', '⋂', '⨁']))
        else {
            return;
        };
        let is_limit = |glyph: &Glyph, side: f64| {
            glyph.size < 0.9 * sign.size
                && (0.7..2.0).contains(&(side * (glyph.baseline - sign.baseline) / sign.size))
                && (glyph.middle() - sign.middle()).abs() < 3.0 * sign.size
        };
        let below = self.run(index + 1..self.0.len(), |glyph| is_limit(glyph, 1.0));
        let above = self.run((0..index).rev(), |glyph| is_limit(glyph, -1.0));
        if below.is_empty() {
            return;
        }
        let (left, right) = self.extent(&[&above[..], &below, &[index]].concat());
        let lower = notation::script('_', &self.take_text(&below));
        let upper = notation::script('^', &self.take_text(&above));
        self.0[index] = Some(Glyph::new(format!("{}{lower}{upper}", sign.text), left, right, sign.baseline, sign.size));
    }

    fn fraction_or_root(&mut self, bar: &Rule) {
        let line = bar.line;
        let is_beside = |glyph: &Glyph, side: f64| {
            glyph.left > line.x0 - 1.0
                && glyph.right < line.x1 + 1.0
                && (0.0..2.6).contains(&(side * (glyph.baseline - line.y0) / glyph.size))
        };
        let below = self.run(bar.position..self.0.len(), |glyph| is_beside(glyph, 1.0));
        if below.is_empty() {
            return;
        }
        let radical = self.run((0..bar.position).rev(), |it| it.text == "√" && (it.right - line.x0).abs() < 1.0);
        if let [place] = radical[..] {
            let largest = self.glyphs(&below).reduce(|a, b| if b.size > a.size { b } else { a });
            let (baseline, size) = largest.map_or((line.y0, 1.0), |glyph| (glyph.baseline, glyph.size));
            let (left, _) = self.extent(&radical);
            let text = notation::root("", &self.take_text(&below));
            self.0[place] = Some(Glyph::new(text, left, line.x1, baseline, size));
            return;
        }
        let above = self.run((0..bar.position).rev(), |glyph| is_beside(glyph, -1.0));
        let Some(size) = self.glyphs(&above).map(|glyph| glyph.size).reduce(f64::max) else { return };
        // Unlike a table's rule, a fraction's bar is just as long as the longer part, and both parts are centred.
        let extents = [self.extent(&above), self.extent(&below)];
        let is_centred =
            extents.iter().all(|(left, right)| (left.midpoint(*right) - line.center().x).abs() < 0.2 * size);
        if !is_centred || extents.iter().all(|(left, right)| line.width() - (right - left) > 0.4 * size) {
            return;
        }
        // In running text, the parts are smaller than the line that the fraction stands in.
        let outside = self.0[..above[0]].iter().rev().take(REACH).flatten().next();
        let outside = outside.filter(|glyph| (glyph.baseline - AXIS * glyph.size - line.y0).abs() < 0.1 * glyph.size);
        let size = outside.map_or(size, |glyph| glyph.size);
        let text = notation::fraction(&self.take_text(&above), &self.take_text(&below));
        self.0[above[0]] = Some(Glyph::new(text, line.x0, line.x1, line.y0 + AXIS * size, size));
    }
}
