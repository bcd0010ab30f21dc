//! Runs any number of projections as one job: splits them by output rows, and picks a kernel for each.

use std::marker::PhantomData;
use std::ops::Range;

use super::input::Input;
use super::{Cpu, by_input, float_panel, float_rows, integer_panel, integer_rows, panel, reordered};
use crate::weights::Linear;
use crate::weights::formats::SPAN;

pub struct Product<'a> {
    pub linear: &'a Linear,
    /// Which rows of the input to project.
    pub tokens: &'a [usize],
    /// The output, with one row for each of the `tokens`.
    pub out: &'a mut [f32],
}

/// One thread's share of a product: some outputs of all its tokens.
pub struct Piece<'a> {
    pub linear: &'a Linear,
    pub tokens: &'a [usize],
    pub outputs: Range<usize>,
    out: *mut f32,
    borrowed: PhantomData<&'a mut [f32]>,
}

// SAFETY: a piece is a unique borrow of its own cells of the output, like the `&mut [f32]` that it was cut from.
unsafe impl Send for Piece<'_> {}

impl Piece<'_> {
    /// This piece's outputs for `tokens[place]`.
    #[inline]
    pub fn out(&mut self, place: usize) -> &mut [f32] {
        assert!(place < self.tokens.len());
        let start = place * self.linear.outputs() + self.outputs.start;
        // SAFETY: `split` checked that the output has a row for each token, and gave its pieces disjoint ranges within
        // a row. `&mut self` keeps this piece from lending the cells twice.
        unsafe { std::slice::from_raw_parts_mut(self.out.add(start), self.outputs.len()) }
    }

    /// Accumulates the `sum` of the section from `start` on into one output for `tokens[place]`.
    #[inline(always)]
    pub fn add(&mut self, place: usize, output: usize, start: usize, sum: f32) {
        let index = output - self.outputs.start;
        let out = &mut self.out(place)[index];
        *out = if start == 0 { 0.0 } else { *out } + sum;
    }
}

/// Splits products into pieces that shrink towards the end of the job: long ones read memory best, and short ones let
/// threads finish together.
pub fn split<'a>(products: Vec<Product<'a>>, threads: usize) -> Vec<Piece<'a>> {
    const MIN_WORK: usize = 1 << 15;
    let row_work = |product: &Product| product.linear.inputs() * product.tokens.len();
    let mut work_left: usize = products.iter().map(|it| row_work(it) * it.linear.outputs()).sum();
    let mut pieces = Vec::new();
    for product in products.into_iter().filter(|product| !product.tokens.is_empty()) {
        let (row_work, Product { linear, tokens, out }) = (row_work(&product), product);
        assert_eq!(out.len(), tokens.len() * linear.outputs());
        let (out, unit) = (out.as_mut_ptr(), if linear.transposed { SPAN } else { 2 * panel::STRIP });
        let mut start = 0;
        while start < linear.outputs() {
            let rows = (work_left / (2 * threads)).max(MIN_WORK).div_ceil(row_work).next_multiple_of(unit);
            let outputs = start..linear.outputs().min(start + rows);
            (start, work_left) = (outputs.end, work_left - outputs.len() * row_work);
            pieces.push(Piece { linear, tokens, outputs, out, borrowed: PhantomData });
        }
    }
    pieces
}

/// A row kernel and the panel kernel of its kind give the same bits, so the choice between them is one of speed alone.
#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    IntegerRows,
    IntegerPanel,
    FloatRows,
    FloatPanel,
    ByInput,
}

impl Cpu {
    fn kernel(&self, linear: &Linear, tokens: usize) -> Kernel {
        if linear.transposed {
            Kernel::ByInput
        } else if self.set.is_tuned() && !linear.matrix.format().is_float() {
            if tokens <= integer_rows::MOST_TOKENS { Kernel::IntegerRows } else { Kernel::IntegerPanel }
        } else if tokens <= float_rows::MOST_TOKENS {
            Kernel::FloatRows
        } else {
            Kernel::FloatPanel
        }
    }

    /// Runs the `products` as one job. The rows of `x` are as wide as the products' inputs.
    pub(super) fn multiply(&self, x: &[f32], products: Vec<Product>) {
        if products.iter().any(|product| product.linear.matrix.positions().is_some()) {
            products.into_iter().for_each(|product| reordered::multiply(self, x, product));
        } else {
            self.multiply_as_stored(x, products);
        }
    }

    /// The same as [`Self::multiply`], with each matrix's columns in their stored order.
    pub(super) fn multiply_as_stored(&self, x: &[f32], products: Vec<Product>) {
        let Some(first) = products.first() else { return };
        let taking = |kernel| products.iter().filter(move |it| self.kernel(it.linear, it.tokens.len()) == kernel);
        let is_taken = |kernel| taking(kernel).next().is_some();
        let lists = |kernel| is_taken(kernel).then(|| taking(kernel).map(|product| product.tokens));
        let integers = is_taken(Kernel::IntegerRows) || is_taken(Kernel::IntegerPanel);
        let input = Input::new(self, x, first.linear.inputs(), integers);
        let groups = lists(Kernel::IntegerPanel).map(|lists| integer_panel::pack(self, &input, lists));
        let floats = lists(Kernel::FloatPanel).map(|lists| float_panel::pack(self, &input, lists));

        self.pool.chunks(&mut split(products, self.pool.threads()), 1, |_, pieces| {
            for piece in pieces {
                match self.kernel(piece.linear, piece.tokens.len()) {
                    Kernel::IntegerRows => integer_rows::multiply(self.set, &input, piece),
                    Kernel::IntegerPanel => integer_panel::multiply(
                        self,
                        groups.as_ref().expect("it was packed").tiles(piece.tokens),
                        piece,
                    ),
                    Kernel::FloatRows => float_rows::multiply(self.set, &input, piece),
                    Kernel::FloatPanel => {
                        float_panel::multiply(self, floats.as_ref().expect("it was packed").tiles(piece.tokens), piece)
                    }
                    Kernel::ByInput => by_input::multiply(self, &input, piece),
                }
                add_bias(piece);
            }
        });
    }
}

fn add_bias(piece: &mut Piece) {
    let Some(bias) = &piece.linear.bias else { return };
    let bias = &bias.values()[piece.outputs.clone()];
    for place in 0..piece.tokens.len() {
        piece.out(place).iter_mut().zip(bias).for_each(|(out, bias)| *out += bias);
    }
}
