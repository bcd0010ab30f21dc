//! `sconce doctor`: its report, its exit status, and what it leaves behind.

use std::fs;
use std::time::Duration;

use serde_json::Value;

use crate::support::Sandbox;
use crate::{assert_has, interrupt};

/// A sandbox with a temporary folder of its own.
fn sandbox() -> Sandbox {
    let mut sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("tmp")).unwrap();
    sandbox.set("TMPDIR", sandbox.path("tmp"));
    sandbox
}

fn temporary_files(sandbox: &Sandbox) -> usize {
    fs::read_dir(sandbox.path("tmp")).unwrap().count()
}

/// Each check, as `model device result`.
fn results(report: &Value) -> Vec<String> {
    let line = |check: &Value| ["model", "device", "result"].map(|key| check[key].as_str().unwrap()).join(" ");
    report["checks"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn every_model_holds_on_the_cpu_with_room_to_spare_and_no_file_stays() {
    let sandbox = sandbox();
    let report = sandbox.run(&["doctor", "--json", "--no-timing"]).expect(0).json();
    let models = "dense k-quants mlx experts mxfp4 latent delta-rule mamba convolution vision lora".split(' ');
    assert_eq!(results(&report), models.map(|model| format!("{model} cpu passed")).collect::<Vec<_>>());
    assert_eq!(report["passed"], true);
    for check in report["checks"].as_array().unwrap() {
        assert!(check["diagnostics"].as_array().unwrap().iter().all(|it| it["code"] == "kernel-fallback"), "{check}");
        for steps in ["many", "few", "single"] {
            // A difference of zero would mean that the reference was compared with itself.
            let share = check["differences"][steps].as_f64().unwrap() / report["bound"].as_f64().unwrap();
            assert!(share > 0.0 && share < 0.6, "{check}");
        }
    }
    assert_eq!(temporary_files(&sandbox), 0);
}

#[test]
fn the_report_describes_the_machine_and_says_that_no_gpu_was_checked() {
    let report = sandbox().run(&["doctor", "mlx"]).expect(0).stdout;
    let version = concat!("sconce ", env!("CARGO_PKG_VERSION"), " (back ends: cpu");
    assert_has(&report, &[version, std::env::consts::ARCH, " threads\n", "not checked: SCONCE_NO_GPU is set"]);
    assert_has(&report, &["The bound is 5.00%", "do not\npredict", "1 of 1 checks passed. No GPU was checked.\n"]);
    let row: Vec<_> = report.lines().find(|line| line.starts_with("mlx")).unwrap().split_whitespace().collect();
    assert!(row[6..8].iter().all(|rate| rate.parse::<u64>().is_ok()) && row[8].starts_with("ok"), "{row:?}");
}

#[test]
fn a_gpu_that_is_named_and_missing_fails_and_the_cpu_is_still_checked() {
    let device = if cfg!(target_os = "macos") { "cuda" } else { "metal" };
    let run = sandbox().run(&["doctor", "convolution", "--device", device, "--no-timing"]).expect(1);
    assert_has(&run.stdout, &["not checked: see below", "error device-unavailable", "Hint:", "1 of 1 checks passed."]);
    assert_has(&run.stderr, &["device-unavailable"]);
}

#[test]
fn nothing_personal_is_printed_even_inside_diagnostics() {
    let mut sandbox = sandbox();
    let home = sandbox.home().with_file_name("").display().to_string();
    let host = std::process::Command::new("uname").arg("-n").output().unwrap().stdout;
    let host = String::from_utf8(host).unwrap().trim().to_owned();
    // The engine quotes this variable in a warning, and a warning about models.toml would quote its line.
    sandbox.set("SCONCE_INSTRUCTION_SET", format!("lovelace@{host} {home}acme/set"));
    sandbox.set("USER", "lovelace").set("SCONCE_API_KEY", "hunter2").set("HF_TOKEN", "hunter2");
    sandbox.write("sconce/models.toml", "api_key: hunter2");
    let text = sandbox.run(&["doctor", "convolution", "--no-timing"]).expect(0);
    assert_has(
        &text.stdout,
        &["SCONCE_INSTRUCTION_SET=USER@HOST …/set", "SCONCE_INSTRUCTION_SET is \"USER@HOST …/set\""],
    );
    let json = sandbox.run(&["doctor", "convolution", "--no-timing", "--json"]).expect(0);
    sandbox.set("TMPDIR", sandbox.path("acme/absent"));
    let refused = sandbox.run(&["doctor", "--json"]).expect(1);
    assert_has(&refused.diagnostic("write-failed"), &["temporary folder"]);
    for run in [text, json, refused] {
        for personal in [home.trim_end_matches('/'), "acme", "lovelace", "hunter2"] {
            assert!(!run.stdout.contains(personal) && !run.stderr.contains(personal), "{personal}: {run:#?}");
        }
    }
}

#[test]
fn an_interruption_leaves_a_report_and_no_files() {
    let sandbox = sandbox();
    let mut child = sandbox.command(&["doctor"]).spawn().unwrap();
    while temporary_files(&sandbox) == 0 {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(5));
    }
    assert_has(&interrupt(child).expect(130).stdout, &["back ends", "The run ended early."]);
    assert_eq!(temporary_files(&sandbox), 0);
}

#[cfg(all(feature = "cuda", target_os = "linux"))]
mod cuda {
    use std::env;

    use super::*;

    /// A sandbox that sees the GPU, and shares the compiled kernels of the engine's tests.
    fn with_gpu() -> Sandbox {
        let mut sandbox = sandbox();
        sandbox.set("SCONCE_NO_GPU", "");
        sandbox.set("SCONCE_KERNEL_CACHE", env::current_exe().unwrap().with_file_name("kernels"));
        for name in ["LD_LIBRARY_PATH", "SCONCE_KERNEL_CACHE", "SCONCE_SIMULATE"] {
            if let Some(value) = env::var_os(name) {
                sandbox.set(name, value);
            }
        }
        sandbox
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn a_sound_gpu_passes_without_a_fallback() {
        let report = with_gpu().run(&["doctor", "mxfp4", "--no-timing", "--json"]).expect(0).json();
        assert_eq!(results(&report), ["mxfp4 cpu passed", "mxfp4 cuda passed"]);
        assert_eq!(report["checks"][1]["diagnostics"], serde_json::json!([]));
        assert_has(report["gpu"]["name"].as_str().unwrap(), &["CUDA 1", "NVRTC 1", "cuBLAS 1"]);
    }

    #[test]
    #[ignore = "needs the simulator"]
    fn a_faulty_kernel_fails_the_report_and_a_crash_costs_one_model() {
        let mut sandbox = with_gpu();
        sandbox.set("SCONCE_SIMULATE_IDLE", "look_up_tokens").set("SCONCE_SIMULATE_CRASH", "choose_experts");
        // Only the first of these models has experts.
        let run = sandbox.run(&["doctor", "mxfp4", "convolution", "--no-timing"]).expect(1);
        let result = |model| run.stdout.lines().rfind(|line| line.starts_with(model)).unwrap();
        assert_has(result("mxfp4"), &["cuda", "FAILED: crashed"]);
        assert_has(result("convolution"), &["cuda", "FAILED: faulty kernel"]);
        assert_has(&run.stdout, &["simulator: a crash", "look_up_tokens failed its check", "2 of 4 checks FAILED."]);
        assert_eq!(temporary_files(&sandbox), 0);
    }

    #[test]
    #[ignore = "needs the simulator"]
    fn a_machine_without_a_gpu_is_told_why_and_passes_on_the_cpu() {
        let run = with_gpu().set("SCONCE_SIMULATE", "none").run(&["doctor", "convolution", "--no-timing"]).expect(0);
        assert_has(&run.stdout, &["CUDA cannot be used", "Hint:", "1 of 1 checks passed. No GPU was checked."]);
    }
}
