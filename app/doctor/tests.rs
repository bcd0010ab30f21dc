use clap::ValueEnum;
use sconce_engine::REPORT_IT;
use sconce_protocol::{Code, Device, Diagnostic, Division, Kernels, LoadReport};
use tempfile::TempDir;

use super::child::Ended;
use super::models::{BuiltIn, Kind};
use super::redact::Redactor;
use super::trial::{Measured, Trial};
use super::verdict::{BOUND, Check, Differences, Verdict};

fn logits(kind: Kind, model: &BuiltIn) -> Vec<Vec<f32>> {
    let folder = TempDir::new().unwrap();
    model.write(folder.path()).unwrap();
    let trial = Trial { kind, device: Device::Cpu, kernels: Kernels::Fast, is_timed: false };
    let logits = std::cell::Cell::new(None);
    trial.run(folder.path(), &mut |it| assert!(!it.is_error(), "{it}"), &|it| logits.set(Some(it.logits.clone())));
    logits.take().unwrap()
}

/// A tensor of zeros stands for a kernel that leaves its part out.
#[test]
fn the_loss_of_a_models_own_mechanism_exceeds_the_bound_in_each_size_of_step() {
    for &kind in Kind::value_variants() {
        let parts: &[&str] = match kind {
            Kind::Dense => &["k_proj.weight", "down_proj.weight"],
            Kind::KQuants => &["1.self_attn.k_proj.weight"],
            Kind::Mlx => &["k_proj.biases"],
            Kind::Experts => &["mlp.gate.weight"],
            Kind::Mxfp4 => &["sinks", "gate_up_proj_bias", "down_proj_blocks"],
            Kind::Latent => &["q_b_proj.weight"],
            Kind::DeltaRule => &["A_log", "in_proj_b.weight", "self_attn.k_proj.weight"],
            Kind::Mamba => &["A_log", "mamba.D", "conv1d.bias"],
            Kind::Convolution => &["conv.conv.weight"],
            Kind::Vision => &["encoder.layers.0.self_attn.k_proj.weight", "fc2.weight"],
            Kind::Lora => &["q_proj.lora_B.weight", "down_proj.lora_A.weight"],
        };
        let mut model = BuiltIn::new(kind);
        let right = logits(kind, &model);
        for part in parts {
            let swap = |model: &mut BuiltIn, bytes: Option<Vec<u8>>| {
                let mut all = model.weights.list.iter_mut().chain(&mut model.adapter.list);
                let tensor = all.find(|tensor| tensor.name.ends_with(part)).expect(part);
                let bytes = bytes.unwrap_or_else(|| vec![0; tensor.bytes.len()]);
                std::mem::replace(&mut tensor.bytes, bytes)
            };
            let kept = swap(&mut model, None);
            let Differences { many, few, single } = Differences::between(&logits(kind, &model), &right);
            // The tower runs only in the prompt.
            let least = if kind == Kind::Vision { many } else { many.min(few).min(single) };
            println!("{kind:?} without {part}: {many:.3} {few:.3} {single:.3}");
            assert!(least > BOUND, "{kind:?} without {part}: {many} {few} {single}");
            swap(&mut model, Some(kept));
        }
    }
}

fn judge(change: impl FnOnce(&mut Measured, &mut Vec<Diagnostic>)) -> Check {
    let reference = vec![vec![3.0, -4.0]; 20];
    let mut report = LoadReport::default();
    report.device = Device::Cuda;
    let mut measured = Measured { report, logits: reference.clone(), prefill_tps: None, decode_tps: None };
    let mut diagnostics = Vec::new();
    change(&mut measured, &mut diagnostics);
    let trial = Trial { kind: Kind::Dense, device: Device::Cuda, kernels: Kernels::Fast, is_timed: false };
    Check::judge(trial, Ended { answer: Some(measured), diagnostics, has_crashed: false }, &reference)
}

#[test]
fn one_wrong_token_fails_the_check_under_its_size_of_step() {
    assert_eq!(judge(|it, _| it.logits[0][0] += 0.2).result, Verdict::Passed);
    for (row, expected) in [(6, [0.1, 0.0, 0.0]), (7, [0.0, 0.1, 0.0]), (11, [0.0, 0.1, 0.0]), (12, [0.0, 0.0, 0.1])] {
        let check = judge(|it, _| it.logits[row][0] += 0.5);
        let Differences { many, few, single } = check.differences.unwrap();
        assert_eq!((check.result, [many, few, single]), (Verdict::Wrong, expected));
    }
    assert_eq!(judge(|it, _| it.logits[3][1] = f32::NAN).result, Verdict::Wrong);
    assert_eq!(judge(|it, _| it.logits.truncate(19)).result, Verdict::Wrong);
}

#[test]
fn right_logits_are_no_pass_if_the_cpu_or_a_spare_kernel_gave_them() {
    let with = |code, hint: &str| judge(|_, found| found.push(Diagnostic::new(code, "cuda", "", hint))).result;
    let mut split = Division::default();
    split.cpu_layers = 1;
    assert_eq!(judge(|it, _| it.report.device = Device::Cpu).result, Verdict::RanOnCpu);
    assert_eq!(judge(|it, _| it.report.division = Some(split)).result, Verdict::RanOnCpu);
    assert_eq!(with(Code::DeviceFallback, "Pictures take longer."), Verdict::RanOnCpu);
    assert_eq!(with(Code::KernelFallback, REPORT_IT), Verdict::FaultyKernel);
    assert_eq!(with(Code::KernelFallback, "The answers are the same."), Verdict::Passed);
}

#[test]
fn paths_and_names_are_taken_out_and_other_text_stays() {
    let folders = ["/Users/Ada Byron", r"C:\Users\Ada Byron\", "/var/tmp/", "/", ""].map(Into::into);
    let redactor = Redactor::new(
        folders.into(),
        vec![("ada".into(), "USER"), ("nvidia".into(), "USER"), ("engine-1".into(), "HOST")],
    );
    for (text, expected) in [
        ("in /Users/Ada Byron/work/acme/libnvrtc.so.12: no", "in …/libnvrtc.so.12: no"),
        ("in /Users/Ada Byron, or ~/acme/x", "in …, or …/x"),
        (r"(C:\Users\Ada Byron\acme\nvrtc.dll) D:\acme\lib\a.dll", "(…/nvrtc.dll) …/a.dll"),
        ("\"/var/tmp/sconce-doctor-x/model\" /home/grace", "\"…/model\" …"),
        ("PATH=/mnt/acme/lib/a.so:/srv/acme/b.so", "PATH=…/a.so:…/b.so"),
        ("/home/grace/Acme Merger/secret client (old)/x is gone", "…/x is gone"),
        ("/mnt/c/Users/Grace Hopper/cuda/libnvrtc.so.12", "…/libnvrtc.so.12"),
        (r#""C:\\Users\\Grace Hopper\\acme\\x.dll""#, "\"…/x.dll\""),
        ("/System/Volumes/Data/Users/grace/acme/x", "…/x"),
        ("/usr/lib/a.so (/Users/grace/acme/b.so)", "…/b.so)"),
        ("run nvidia-smi", "run nvidia-smi"),
        ("ada@engine-1 has ada_env on an adapter", "USER@HOST has USER_env on an adapter"),
    ] {
        assert_eq!(redactor.text(text), expected);
    }
    let plain = "/usr/local/cuda/lib64, /set context, tok/s, src/backend/mod.rs:3 and https://example.org/a/b/c";
    assert_eq!(redactor.text(plain), plain);
}
