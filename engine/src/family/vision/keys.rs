//! Reads the config keys that several towers share.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::spec::{AxialRope, BlockSpec, RopeAxes};
use crate::backend::Pointwise;
use crate::checkpoint::Config;
use crate::family::common::{HEAD_LIMIT, LAYER_LIMIT};

/// The largest side of a patch in pixels, and of a merge in patches. They keep products of sizes from overflowing.
pub const PATCH_LIMIT: usize = 128;
pub const MERGE_LIMIT: usize = 16;

/// The tower's own part of the config. Unlike a nested view, it does not show the decoder's keys of the same names.
pub fn vision_config<'a>(config: &Config<'a>, defaults: Value) -> Config<'a> {
    const NAMED_IN_FULL: [&str; 10] = [
        "model_type",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "hidden_act",
        "rms_norm_eps",
        "rope_parameters",
    ];
    if config.get("vision_config").is_none() {
        config.reject("vision_config", "an object");
    }
    let given = config.read("vision_config", "an object", Value::as_object).into_iter().flatten();
    let values: Map<_, _> = given.filter(|(_, it)| !it.is_null()).map(|(key, it)| (key.clone(), it.clone())).collect();
    let spellings = HashMap::from(NAMED_IN_FULL.map(|key| (key, format!("vision_config.{key}"))));
    let vision = Config::new(values, spellings, config.findings).with_defaults(defaults);
    require(&vision, vision.any_of(&["num_channels", "in_channels"]), 3, "3, for red, green and blue");
    vision
}

/// Reports a number at `key` that is not the `only` one that the tower can have.
pub fn require(config: &Config, key: &str, only: usize, expected: &str) {
    config.read(key, expected, |value| (value.as_f64() == Some(only as f64)).then_some(()));
}

/// The side of a square, which a config gives as one number or as two equal ones.
pub fn square(config: &Config, key: &str, limit: usize) -> Option<usize> {
    config.read(key, format_args!("a whole number from 1 to {limit}, or two equal ones"), |value| {
        let side = match value.as_array().map(Vec::as_slice) {
            Some([height, width]) => (height == width).then_some(height)?,
            _ => value,
        };
        side.as_u64().filter(|side| (1..=limit as u64).contains(side)).map(|side| side as usize)
    })
}

/// A list of different blocks, of which the tower has `count`.
pub fn block_numbers(config: &Config, key: &str, count: usize) -> Vec<usize> {
    let numbers = config.read(key, format_args!("a list of different blocks, each under {count}"), |value| {
        let list = value.as_array().filter(|list| list.len() <= count)?;
        let number = |it: &Value| it.as_u64().filter(|&it| it < count as u64).map(|it| it as usize);
        let numbers: Vec<usize> = list.iter().map(number).collect::<Option<_>>()?;
        (0..numbers.len()).all(|place| !numbers[..place].contains(&numbers[place])).then_some(numbers)
    });
    numbers.unwrap_or_default()
}

/// Blocks in which the heads share out the hidden width, and every patch sees the whole view.
pub fn blocks(vision: &Config) -> BlockSpec {
    let heads_key = vision.any_of(&["num_attention_heads", "num_heads"]);
    let (hidden, heads) = (vision.size("hidden_size"), vision.size_up_to(heads_key, HEAD_LIMIT));
    let head_width = vision.count_in("head_dim", 1..=HEAD_LIMIT).unwrap_or_else(|| {
        if !hidden.is_multiple_of(heads) {
            vision.reject(heads_key, format_args!("a divisor of the tower's hidden_size, {hidden}"));
        }
        hidden.div_ceil(heads)
    });
    let activations = [
        ("gelu_pytorch_tanh", Pointwise::Gelu),
        ("gelu_new", Pointwise::Gelu),
        ("gelu_fast", Pointwise::Gelu),
        ("gelu", Pointwise::ExactGelu),
    ];
    let activation = vision.choice(vision.any_of(&["hidden_activation", "hidden_act"]), &activations);
    BlockSpec {
        count: vision.size_up_to(vision.any_of(&["num_hidden_layers", "depth"]), LAYER_LIMIT),
        heads,
        key_heads: heads,
        head_width,
        scale: (head_width as f32).sqrt().recip(),
        rope: None,
        windows: None,
        mlp_width: vision.size("intermediate_size"),
        activation: activation.unwrap_or(Pointwise::Gelu),
        norm_epsilon: vision.number(vision.any_of(&["layer_norm_eps", "rms_norm_eps"])).unwrap_or(1e-6) as f32,
        clamps: false,
    }
}

impl BlockSpec {
    pub(super) fn with_rope(self, vision: &Config, usual_base: f32, axes: RopeAxes) -> Self {
        if !self.head_width.is_multiple_of(4) {
            let key = vision.any_of(&["head_dim", "num_attention_heads", "num_heads"]);
            vision.reject(key, "such that a head's width is a multiple of 4, for RoPE over two axes");
        }
        let rope = vision.with_nested(vision.any_of(&["rope_parameters", "rope_scaling"]));
        rope.choice(rope.any_of(&["rope_type", "type"]), &[("axial", ()), ("default", ())]);
        let base = rope.positive("rope_theta").map_or(usual_base, |base| base as f32);
        Self { rope: Some(AxialRope { base, axes }), ..self }
    }
}
