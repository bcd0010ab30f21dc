//! Resizes pictures to the same bytes as Pillow, which the models' own processors use.
//!
//! Each axis takes one pass with fixed-point weights, and the result is rounded to bytes between the two.

use std::borrow::Cow;
use std::f64::consts::PI;

use image::RgbImage;

/// The fractional bits of a weight.
const PRECISION: u32 = 22;
/// How many rows are resized across at once. They are transposed, so that both passes run the same vector loop.
const BAND: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    /// The distance from which on the weight is zero.
    fn support(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        let x = distance.abs();
        match self {
            _ if x >= self.support() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The weights with which one output line sums the input lines from `first` on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

fn taps(filter: Filter, from: usize, to: usize) -> Vec<Taps> {
    let scale = from as f64 / to as f64;
    // Shrinking widens the filter, so that every input counts.
    let widening = scale.max(1.0);
    let support = filter.support() * widening;
    let for_output = |output: usize| {
        let centre = (output as f64 + 0.5) * scale;
        let inputs = (centre - support + 0.5) as usize..((centre + support + 0.5) as usize).min(from);
        let weight = |input: usize| filter.weight((input as f64 - centre + 0.5) * (1.0 / widening));
        let weights: Vec<f64> = inputs.clone().map(weight).collect();
        let sum: f64 = weights.iter().sum();
        let fixed = |weight: &f64| (weight / sum * f64::from(1 << PRECISION)).round() as i32;
        Taps { first: inputs.start, weights: weights.iter().map(fixed).collect() }
    };
    (0..to).map(for_output).collect()
}

pub fn resize(image: &RgbImage, width: u32, height: u32, filter: Filter) -> Cow<'_, RgbImage> {
    let lost = |from: u32, to: u32| i64::from(from) - i64::from(to);
    let (lost_columns, lost_rows) = (lost(image.width(), width), lost(image.height(), height));
    // The order of the passes changes the rounding. This is Pillow 13's rule for the cheaper one.
    let is_down_first = lost_rows > 0 && lost_rows > 2 * lost_columns;
    let mut image = Cow::Borrowed(image);
    for is_down in [is_down_first, !is_down_first] {
        if is_down && lost_rows != 0 {
            image = Cow::Owned(resize_down(&image, height, filter));
        } else if !is_down && lost_columns != 0 {
            image = Cow::Owned(resize_across(&image, width, filter));
        }
    }
    image
}

fn resize_down(image: &RgbImage, height: u32, filter: Filter) -> RgbImage {
    let mut resized = RgbImage::new(image.width(), height);
    sum_lines(image, &taps(filter, image.height() as usize, height as usize), &mut resized);
    resized
}

fn resize_across(image: &RgbImage, width: u32, filter: Filter) -> RgbImage {
    let mut resized = RgbImage::new(width, image.height());
    let (from, to) = (image.width() as usize, width as usize);
    let taps = taps(filter, from, to);
    let (mut columns, mut summed) = (vec![[0; 3]; from * BAND], vec![[0; 3]; to * BAND]);
    let bands = image.as_chunks::<3>().0.chunks(from * BAND).zip(resized.as_chunks_mut::<3>().0.chunks_mut(to * BAND));
    for (band, resized_band) in bands {
        for (row, pixels) in band.chunks_exact(from).enumerate() {
            for (column, pixel) in columns.as_chunks_mut::<BAND>().0.iter_mut().zip(pixels) {
                column[row] = *pixel;
            }
        }
        sum_lines(columns.as_flattened(), &taps, summed.as_flattened_mut());
        for (row, pixels) in resized_band.chunks_exact_mut(to).enumerate() {
            for (column, pixel) in summed.as_chunks::<BAND>().0.iter().zip(pixels) {
                *pixel = column[row];
            }
        }
    }
    resized
}

/// Writes one line of `output` for each of `taps`. The lines of `input` are as long as those.
fn sum_lines(input: &[u8], taps: &[Taps], output: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // The x86-64 baseline has no vector product of 32-bit integers.
        #[target_feature(enable = "avx2")]
        fn with_avx2(input: &[u8], taps: &[Taps], output: &mut [u8]) {
            sum_lines_inlined(input, taps, output);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(input, taps, output) };
    }
    sum_lines_inlined(input, taps, output);
}

#[inline(always)]
fn sum_lines_inlined(input: &[u8], taps: &[Taps], output: &mut [u8]) {
    let length = output.len() / taps.len();
    let mut sums = vec![0i32; length];
    for (line, Taps { first, weights }) in output.chunks_exact_mut(length).zip(taps) {
        sums.fill(1 << (PRECISION - 1));
        for (values, &weight) in input[first * length..].chunks_exact(length).zip(weights) {
            for (sum, &value) in sums.iter_mut().zip(values) {
                // No sum overflows, but a check for that would keep the loop from being vectorized.
                *sum = sum.wrapping_add(i32::from(value).wrapping_mul(weight));
            }
        }
        for (value, sum) in line.iter_mut().zip(&sums) {
            *value = (sum >> PRECISION).clamp(0, 255) as u8;
        }
    }
}
