//! Runs one built-in model on one back end, through the load that every model takes.

use std::io::Cursor;
use std::path::Path;

use fastrand::Rng;
use image::{ImageFormat, RgbImage};
use sconce_engine::{Control, Engine};
use sconce_protocol::{
    BenchPlan, Device, Diagnostic, Event, Kernels, LoadOptions, LoadReport, Message, Outcome, Picture, PlacedPicture,
    Request, Role,
};
use sconce_session::Settings;
use serde::{Deserialize, Serialize};

use super::models::{CONTEXT, Kind, PICTURE_SIDE};
use crate::load_options::load_options;

/// The size of the step that stands for a draft's verification.
pub const FEW_TOKENS: usize = 5;
/// How many tokens are then read one at a time. CUDA sends the later ones as a graph.
pub const SINGLE_TOKENS: usize = 8;
pub const TIMED_PROMPT: usize = 128;
pub const TIMED_REPLY: usize = 32;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Trial {
    pub kind: Kind,
    pub device: Device,
    pub kernels: Kernels,
    pub is_timed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub report: LoadReport,
    /// A row for each token: those of the prompt, the few, and the single ones.
    pub logits: Vec<Vec<f32>>,
    pub prefill_tps: Option<f64>,
    pub decode_tps: Option<f64>,
}

pub fn options(device: Device, kernels: Kernels) -> LoadOptions {
    load_options(&Settings { device: Some(device), context: Some(CONTEXT), ..Settings::default() }, kernels)
}

impl Trial {
    /// Runs the model whose files are in `folder`. `answer` gets the logits before the timing, which may fail, and
    /// again with the rates after it.
    pub fn run(self, folder: &Path, report: &mut dyn FnMut(Diagnostic), answer: &dyn Fn(&Measured)) {
        let mut emit = |event| {
            if let Event::Diagnostic(diagnostic) = event {
                report(diagnostic);
            }
        };
        let (mut engine, control) = (Engine::new(), Control::default());
        let mut options = options(self.device, self.kernels);
        options.adapter = self.kind.adapter_in(folder);
        let load = Request::Load { path: self.kind.model_in(folder), options };
        let Outcome::Loaded(loaded) = engine.run(load, &control, &mut emit) else { return };

        let last_steps = [&[FEW_TOKENS][..], &[1; SINGLE_TOKENS]].concat();
        let Some(logits) = engine.logits(&[prompt(self.kind)], &last_steps, &mut emit) else { return };
        let mut measured = Measured { report: *loaded, logits, prefill_tps: None, decode_tps: None };
        answer(&measured);
        if self.is_timed {
            let mut plan = BenchPlan::default();
            (plan.prompt, plan.generate, plan.repeats) = (TIMED_PROMPT, TIMED_REPLY, 3);
            let Outcome::Benched(rates) = engine.run(Request::Bench(plan), &control, &mut emit) else { return };
            (measured.prefill_tps, measured.decode_tps) = (rates.prefill_tps, rates.decode_tps);
            answer(&measured);
        }
    }
}

/// Random characters, each of which is one token.
fn prompt(kind: Kind) -> Message {
    // 512 tokens of bf16 take cuBLAS on every GPU that uses it. 75 fill a tile of 64, and a part of the next.
    let many = if kind == Kind::Dense { 512 } else { 75 };
    let mut random = Rng::with_seed(3);
    let text: String = (0..many + FEW_TOKENS + SINGLE_TOKENS).map(|_| random.alphanumeric()).collect();
    let mut message = Message::new(Role::User, text);
    if kind == Kind::Vision {
        let mut pixels = RgbImage::new(PICTURE_SIDE as u32, PICTURE_SIDE as u32);
        random.fill(&mut pixels);
        let mut png = Cursor::new(Vec::new());
        pixels.write_to(&mut png, ImageFormat::Png).expect("it is written to memory");
        message.pictures.push(PlacedPicture { offset: 0, picture: Picture::new(png.into_inner()) });
    }
    message
}
