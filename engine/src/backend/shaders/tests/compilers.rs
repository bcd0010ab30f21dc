//! Compiles the shaders' complete texts with compilers that know address spaces, which the emulator's C++ does not.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use super::all_dequantizers;
use crate::backend::shaders::Shader;

/// Every text that a Mac may compile.
fn texts() -> BTreeSet<String> {
    let mut texts = BTreeSet::new();
    for &shader in Shader::ALL {
        if !shader.file().1.contains("MATRICES(") {
            texts.insert(shader.source(None));
            continue;
        }
        for dequantizer in all_dequantizers() {
            texts.insert(shader.source(Some(dequantizer)));
            if shader != Shader::Tiles {
                texts.extend(dequantizer.by_words().map(|words| shader.source(Some(words))));
            }
        }
    }
    texts
}

/// Gives `text` to a compiler on its standard input. Returns its output, or its report if it fails.
fn compile(compiler: &mut Command, text: &str) -> Result<String, String> {
    compiler.arg("-").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = compiler.spawn().expect("the compiler starts");
    // A compiler that refuses its flags closes its input, and says why in its report.
    let _ = child.stdin.take().unwrap().write_all(text.as_bytes());
    let output = child.wait_with_output().unwrap();
    let [printed, report] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(printed) } else { Err(report) }
}

#[cfg(target_os = "macos")]
#[test]
#[ignore = "needs Xcode's Metal compiler, but no GPU"]
fn apples_compiler_takes_every_shader() {
    use candle_metal_kernels::source::{QUANTIZED, SDPA};

    // These are the versions and the math modes of `metal/pipelines.rs`.
    let ours = texts().into_iter().map(|text| (text, ["-std=macos-metal2.4", "-fno-fast-math"]));
    let candles = [QUANTIZED, SDPA].map(|text| (text.to_owned(), ["-std=metal3.1", "-ffast-math"]));
    let folder = tempfile::tempdir().unwrap();
    for (text, flags) in ours.chain(candles) {
        let mut compiler = Command::new("xcrun");
        compiler.args(["-sdk", "macosx", "metal", "-x", "metal", "-c"]).args(flags);
        compile(compiler.arg("-o").arg(folder.path().join("shader.air")), &text).unwrap_or_else(|it| panic!("{it}"));
    }
}

/// Parses a text as C++ for OpenCL, whose address spaces are Metal's under other names.
#[cfg(not(target_os = "macos"))]
fn parse_as_opencl(text: &str) -> Result<(), String> {
    let mut clang = Command::new(std::env::var_os("SCONCE_TEST_CLANG").unwrap_or("clang".into()));
    clang.args(["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "--target=spir64", "-fsyntax-only"]);
    // Metal has no doubles.
    clang.args(["-Xclang", "-cl-ext=-__opencl_c_fp64,-cl_khr_fp64", "-Werror", "-Wno-unknown-attributes"]);
    let text = text.replacen("#include <metal_stdlib>", include_str!("opencl.h"), 1);
    // OpenCL gives a bare pointer or reference its generic address space, and Metal refuses one.
    match compile(clang.args(["-Xclang", "-ast-print"]), &text)?.lines().find(|line| line.contains("__generic")) {
        Some(line) => Err(format!("an address space is missing in `{line}`")),
        None => Ok(()),
    }
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs clang 15 or later; SCONCE_TEST_CLANG names it"]
fn address_spaces_are_consistent_in_every_shader() {
    for text in texts() {
        parse_as_opencl(&text).unwrap_or_else(|report| panic!("{report}"));
    }
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs clang 15 or later; SCONCE_TEST_CLANG names it"]
fn address_spaces_that_are_mixed_up_are_noticed() {
    let text = Shader::Normalize.source(None);
    let faults = [
        ("float value, SHARED(float) parts", "float value, OUT(float) parts", "from '__local float[4]' to '__global"),
        ("apply_gate(constant Gate& how", "apply_gate(thread Gate& how", "address space '__constant'"),
        ("IN(float) angles, uint index", "const float* angles, uint index", "an address space is missing"),
        ("float part = simd_sum", "SHARED_FLOATS(more, 4); float part = simd_sum", "non-kernel function variable"),
    ];
    for (right, wrong, complaint) in faults {
        let report = parse_as_opencl(&text.replace(right, wrong)).expect_err(wrong);
        assert!(report.contains(complaint), "{report}");
    }
}
