//! The state of one recurrent layer, and the way back into a draft.
//!
//! A mark copies the state, and the layer then keeps its projected inputs. To go back to any token since the mark, the
//! layer restores the copy and runs only the convolution and the delta rule again, which read no weight matrix.

use super::WIDEST_DRAFT_STEP;
use super::weights::DeltaNet;
use crate::backend::{Backend, Result};

pub struct RecurrentState<B: Backend> {
    /// The convolution's last inputs.
    pub conv: B::Rows,
    /// The delta rule's state, with a row for each value head.
    pub memory: B::Rows,
    /// The rows and the width of `conv` and of `memory`.
    pub sizes: [(usize, usize); 2],
    mark: Option<Mark<B>>,
}

struct Mark<B: Backend> {
    conv: B::Rows,
    memory: B::Rows,
    /// What the layer has read since, in order.
    inputs: Vec<RecurrentInput<B>>,
}

/// The projections of some tokens, which are all that the state depends on.
pub struct RecurrentInput<B: Backend> {
    pub tokens: usize,
    /// The queries, keys and values, before the convolution.
    pub qkv: B::Rows,
    pub a: B::Rows,
    pub b: B::Rows,
}

fn sizes(delta: &DeltaNet) -> [(usize, usize); 2] {
    [
        (delta.conv_history, delta.inputs[0].outputs()),
        (delta.rule.value_heads, delta.rule.key_width * delta.rule.value_width),
    ]
}

/// The memory of one copy of a layer's state.
pub fn state_bytes(delta: &DeltaNet) -> u64 {
    sizes(delta).iter().map(|(rows, width)| 4 * (rows * width) as u64).sum()
}

/// The memory of the inputs that a layer keeps for so many `tokens` after a mark.
pub fn input_bytes(delta: &DeltaNet, tokens: usize) -> u64 {
    4 * (tokens * (delta.inputs[0].outputs() + 2 * delta.rule.value_heads)) as u64
}

impl<B: Backend> RecurrentState<B> {
    pub fn new(backend: &B, delta: &DeltaNet) -> Result<Self> {
        let sizes = sizes(delta);
        let [conv, memory] = sizes.map(|(rows, width)| backend.upload(&vec![0.0; rows * width], width));
        Ok(Self { conv: conv?, memory: memory?, sizes, mark: None })
    }

    /// Takes `input` into the state, and returns what its queries read there.
    pub fn advance(&mut self, backend: &B, delta: &DeltaNet, input: RecurrentInput<B>) -> Result<B::Rows> {
        let qkv = backend.convolve(&input.qkv, &delta.conv_weights, &mut self.conv)?;
        let read = backend.delta(&qkv, [&input.a, &input.b], &delta.rule, &mut self.memory)?;
        if let Some(mark) = self.mark.as_mut().filter(|_| input.tokens <= WIDEST_DRAFT_STEP) {
            mark.inputs.push(input);
        }
        Ok(read)
    }

    pub fn mark(&mut self, backend: &B) -> Result<()> {
        let conv = backend.tokens(&self.conv, 0..self.sizes[0].0)?;
        let memory = backend.tokens(&self.memory, 0..self.sizes[1].0)?;
        self.mark = Some(Mark { conv, memory, inputs: Vec::new() });
        Ok(())
    }

    pub fn drop_mark(&mut self) {
        self.mark = None;
    }

    /// Goes back to the state that the layer had so many `tokens` after the mark, and drops the mark.
    pub fn replay(&mut self, backend: &B, delta: &DeltaNet, mut tokens: usize) -> Result<()> {
        let mark = self.mark.take().expect("every recurrent layer is marked with its sequence");
        (self.conv, self.memory) = (mark.conv, mark.memory);
        for mut input in mark.inputs {
            if tokens == 0 {
                break;
            }
            if tokens < input.tokens {
                let [qkv, a, b] = [&input.qkv, &input.a, &input.b].map(|rows| backend.tokens(rows, 0..tokens));
                input = RecurrentInput { tokens, qkv: qkv?, a: a?, b: b? };
            }
            tokens -= input.tokens;
            self.advance(backend, delta, input)?;
        }
        Ok(())
    }
}
