//! Computes RoPE's frequencies from a config, in its old spelling (`rope_scaling`) or its new one (`rope_parameters`).

use std::f64::consts::TAU;

use sconce_protocol::{Code, Diagnostic};
use serde_json::{Value, json};

use super::spec::{AttentionTemperature, RopeSpec};
use crate::backend::Pairing;
use crate::checkpoint::Config;

#[derive(Clone, Copy, PartialEq)]
enum Scaling {
    None,
    Linear,
    Llama3,
    Yarn,
    Long,
    Proportional,
}

/// `dynamic` changes nothing within the declared context, and `mrope` only names the sections.
const SCALINGS: [(&str, Scaling); 9] = [
    ("default", Scaling::None),
    ("dynamic", Scaling::None),
    ("mrope", Scaling::None),
    ("linear", Scaling::Linear),
    ("llama3", Scaling::Llama3),
    ("yarn", Scaling::Yarn),
    ("longrope", Scaling::Long),
    ("su", Scaling::Long),
    ("proportional", Scaling::Proportional),
];

const CONTEXT_LIMIT: usize = 1 << 30;

pub struct Rope<'a> {
    config: Config<'a>,
    scaling: Scaling,
}

impl<'a> Rope<'a> {
    pub fn read(config: &Config<'a>) -> Self {
        Self::from_flat(config.with_nested("rope_parameters").with_nested("rope_scaling"))
    }

    /// The RoPE of the full layers, in a model whose sliding-window layers have their own.
    pub fn of_full_layers(config: &Config<'a>) -> Self {
        Self::from_flat(config.with_nested("rope_parameters").with_nested("full_attention").with_nested("rope_scaling"))
    }

    /// The RoPE of those sliding-window layers. It has the family's `settings` and no scaling, unless
    /// `rope_parameters` has an entry for them.
    pub fn of_sliding_layers(config: &Config<'a>, settings: Value) -> Self {
        let unscaled = config.with_nested("rope_parameters").with(json!({ "rope_type": null, "type": null }));
        Self::from_flat(unscaled.with(settings).with_nested("sliding_attention"))
    }

    /// Reads a config that has RoPE's keys at its top level.
    fn from_flat(config: Config<'a>) -> Self {
        let scaling = config.choice(config.any_of(&["rope_type", "type"]), &SCALINGS).unwrap_or(Scaling::None);
        Self { config, scaling }
    }

    fn declared_context(&self) -> usize {
        self.config.count_in("max_position_embeddings", 2..=CONTEXT_LIMIT).unwrap_or(2048)
    }

    fn original_context(&self) -> f64 {
        self.config.positive("original_max_position_embeddings").unwrap_or(self.declared_context() as f64)
    }

    fn factor(&self) -> f64 {
        self.config.positive("factor").unwrap_or_else(|| {
            match self.scaling {
                Scaling::Yarn | Scaling::Long => return self.declared_context() as f64 / self.original_context(),
                Scaling::Linear | Scaling::Llama3 => {
                    self.config.reject("factor", "given with this kind of rope scaling")
                }
                Scaling::None | Scaling::Proportional => {}
            }
            1.0
        })
    }

    /// The longest context that the model supports. People add YaRN to a config to lengthen its context, and leave
    /// `max_position_embeddings` as it was.
    pub fn context_limit(&self) -> usize {
        let stretched = self.scaling == Scaling::Yarn && self.config.get("original_max_position_embeddings").is_some();
        let stretched = if stretched { (self.factor() * self.original_context()) as usize } else { 0 };
        self.declared_context().max(stretched.min(CONTEXT_LIMIT))
    }

    /// How many of a head's values are rotated.
    pub fn width(&self, head_width: usize) -> usize {
        if self.scaling == Scaling::Proportional && head_width.is_multiple_of(2) {
            return head_width;
        }
        let partial = |share: f64| (head_width as f64 * share) as usize;
        let key = self.config.any_of(&["rotary_dim", "partial_rotary_factor", "head_dim", "hidden_size"]);
        let width =
            self.config.optional_size("rotary_dim").or(self.config.positive("partial_rotary_factor").map(partial));
        let width = width.unwrap_or(head_width);
        if !self.config.findings.has_errors() && (!(2..=head_width).contains(&width) || width % 2 == 1) {
            self.config.reject(key, format!("such that an even number of a head's {head_width} values are rotated"));
        }
        width.min(head_width)
    }

    /// YaRN's `mscale`: the factor by which attention's logits grow with the context.
    fn mscale(&self, multiplier: f64) -> f64 {
        1.0 + 0.1 * multiplier * self.factor().max(1.0).ln()
    }

    pub fn attention_temperature(&self) -> Option<AttentionTemperature> {
        let beta = self.config.number("llama_4_scaling_beta").filter(|&it| it > 0.0)? as f32;
        Some(AttentionTemperature { beta, period: (self.original_context() as usize).max(1) })
    }

    /// The factor on latent attention's softmax scale.
    pub fn latent_scale(&self) -> f32 {
        let multiplier = self.config.number("mscale_all_dim").filter(|_| self.scaling != Scaling::None);
        multiplier.map_or(1.0, |multiplier| self.mscale(multiplier).powi(2)) as f32
    }

    pub fn spec(&self, width: usize) -> RopeSpec {
        let theta = self.config.positive("rope_theta").unwrap_or(10_000.0);
        let rotated_pairs =
            (self.config.positive("partial_rotary_factor").unwrap_or(1.0) * width as f64 / 2.0) as usize;
        let frequency = |pair: usize| {
            let plain = theta.powf(-2.0 * pair as f64 / width as f64);
            let interpolated = match self.scaling {
                Scaling::None | Scaling::Long => return plain,
                Scaling::Proportional if pair >= rotated_pairs => return 0.0,
                Scaling::Proportional => 1.0,
                Scaling::Linear => 1.0,
                Scaling::Llama3 => self.llama3_share(plain),
                Scaling::Yarn => self.yarn_share(pair, width, theta),
            };
            plain * (interpolated / self.factor() + 1.0 - interpolated)
        };
        let divided_by = |key: &str| -> Vec<f32> {
            let divisors = self.divisors(key, width / 2);
            (0..width / 2).map(|pair| (frequency(pair) / divisors.get(pair).unwrap_or(&1.0)) as f32).collect()
        };
        let is_long = self.scaling == Scaling::Long;
        RopeSpec {
            // A GGUF stores Llama 3's scaling, and the proportional kind, as a divisor for each frequency.
            frequencies: divided_by(if is_long { "short_factor" } else { "frequency_divisors" }),
            long: is_long.then(|| (self.original_context() as usize, divided_by("long_factor"))),
            magnitude: match self.scaling {
                Scaling::Yarn => self.yarn_magnitude(),
                Scaling::Long => self.long_magnitude(),
                _ => 1.0,
            } as f32,
            pairing: if self.config.flag("rope_interleave") { Pairing::Adjacent } else { Pairing::Halves },
            sections: None,
        }
    }

    /// M-RoPE's sections for rows and columns. A config lists that of time first, and a GGUF adds a fourth.
    pub fn sections(&self) -> Option<[usize; 2]> {
        self.config.read("mrope_section", "a list of three counts", |value| {
            let counts: Vec<usize> = serde_json::from_value(value.clone()).ok()?;
            match counts[..] {
                [_, rows, columns] | [_, rows, columns, _] => Some([rows, columns]),
                _ => None,
            }
        })
    }

    /// The list of frequency divisors at `key`, or an empty one if the config has none.
    fn divisors(&self, key: &str, pairs: usize) -> Vec<f64> {
        let expected = format!("a list of {pairs} positive numbers");
        if self.scaling == Scaling::Long && self.config.get(key).is_none() {
            self.config.reject(key, &expected);
        }
        let positive = |value: &Value| value.as_f64().filter(|&it| it > 0.0);
        let list = |value: &Value| value.as_array().filter(|it| it.len() == pairs)?.iter().map(positive).collect();
        self.config.read(key, expected, list).unwrap_or_default()
    }

    fn long_magnitude(&self) -> f64 {
        let mscale = || (1.0 + self.factor().max(1.0).ln() / self.original_context().ln()).sqrt();
        self.config.positive("attention_factor").unwrap_or_else(mscale)
    }

    /// The weight of the interpolated frequency against the original one, under Llama 3's scaling.
    fn llama3_share(&self, frequency: f64) -> f64 {
        let low = self.config.positive("low_freq_factor").unwrap_or(1.0);
        let high = self.config.positive("high_freq_factor").unwrap_or(4.0);
        1.0 - ramp(self.original_context() * frequency / TAU, low, high)
    }

    fn yarn_share(&self, pair: usize, width: usize, theta: f64) -> f64 {
        // The index of the pair that makes so many full rotations within the original context.
        let pair_with_rotations = |key: &str, default: f64| {
            let rotations = self.config.positive(key).unwrap_or(default);
            width as f64 * (self.original_context() / (TAU * rotations)).ln() / (2.0 * theta.ln())
        };
        let (mut first, mut last) = (pair_with_rotations("beta_fast", 32.0), pair_with_rotations("beta_slow", 1.0));
        if self.config.get("truncate").is_none() || self.config.flag("truncate") {
            (first, last) = (first.floor(), last.ceil());
        }
        ramp(pair as f64, first.max(0.0), last.min(width as f64 - 1.0))
    }

    fn yarn_magnitude(&self) -> f64 {
        let multiplier = |key| self.config.number(key).filter(|&it| it > 0.0);
        let usual = match (multiplier("mscale"), multiplier("mscale_all_dim")) {
            (Some(own), Some(all)) => self.mscale(own) / self.mscale(all),
            _ => self.mscale(1.0),
        };
        let magnitude = self.config.positive("attention_factor").unwrap_or(usual);
        // vLLM multiplies the magnitude by `attn_factor`. A GGUF stores that key and `attention_factor`, which replaces
        // the magnitude, under one name, so its meaning is lost there.
        if let Some(factor) = self.config.number("attn_factor").filter(|&it| it != 1.0 && (it - magnitude).abs() > 1e-4)
        {
            let message = format!(
                "The model declares a factor of {factor:.4} for YaRN's attention. As in transformers and llama.cpp it is \
                 not used, and the magnitude is {magnitude:.4}."
            );
            self.config.findings.add(Diagnostic::new(Code::DefaultUnused, "attn_factor", message, ""));
        }
        magnitude
    }
}

/// A linear ramp that is zero up to `start` and one from `end` on.
fn ramp(value: f64, start: f64, end: f64) -> f64 {
    ((value - start) / if start == end { 0.001 } else { end - start }).clamp(0.0, 1.0)
}
