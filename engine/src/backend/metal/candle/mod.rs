//! The kernels of candle-metal-kernels that we use: when each fits, and how it is launched.
//!
//! They are launched by name, because that crate's functions cannot bind weights at an offset in a buffer, and reach
//! neither the experts' kernels nor the i-quants'. The arguments follow the sources of the version in `Cargo.toml`.

mod attention;
mod products;

pub use attention::AttentionKernel;
pub use products::ProductKernel;

use crate::backend::shaders::arguments::{CacheLayout, split};
use crate::backend::shaders::{AttentionCall, Binding, Launch, LibraryKernel, ProductCall};
use crate::backend::{Attend, CacheShape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CandleKernel {
    /// A kernel of `quantized.metal`, which comes from ggml.
    Product(ProductKernel),
    /// A kernel of `scaled_dot_product_attention.metal`, which comes from MLX.
    Attention(AttentionKernel),
}

impl LibraryKernel for CandleKernel {
    fn name(self) -> String {
        match self {
            Self::Product(kernel) => kernel.name(),
            Self::Attention(kernel) => kernel.name(),
        }
    }

    fn for_product(call: &ProductCall) -> Option<Self> {
        ProductKernel::choose(call).map(Self::Product)
    }

    fn product<'a, B>(self, call: &ProductCall, work: usize, buffers: Vec<Binding<'a, B>>) -> Launch<'a, B, Self> {
        let Self::Product(kernel) = self else { unreachable!("`for_product` chose the kernel") };
        kernel.launch(call, work, buffers)
    }

    fn for_attention(shape: CacheShape, how: &Attend, tokens: usize) -> Option<AttentionCall<Self>> {
        attention::choose(shape, how, tokens)
    }

    fn attention<'a, B>(
        call: &AttentionCall<Self>,
        heads: usize,
        cache: CacheLayout,
        scale: f32,
        work: usize,
        buffers: [Binding<'a, B>; 4],
    ) -> Launch<'a, B, Self> {
        attention::launch(call, heads, cache, scale, work, buffers)
    }
}

fn long(number: usize) -> Vec<u32> {
    split(number).map(|half| half as u32).into()
}

fn int(number: usize) -> Vec<u32> {
    vec![number as u32]
}
