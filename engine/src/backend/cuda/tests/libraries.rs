//! Tests with libraries that are in unusual places, or that have the right name but do not work. A process loads each
//! library once, so every case runs in its own process.

use std::env::{current_exe, join_paths, split_paths, var_os};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::kernel_cache;
use crate::backend::cuda::compiler::Compiler;
use crate::backend::cuda::device::CudaDevice;
use crate::backend::cuda::nvrtc::Nvrtc;
use crate::backend::cuda::program::Entry;
use crate::backend::cuda::{Cuda, libraries};
use crate::backend::shaders::Shader;
use crate::backend::{Backend, Error, Pointwise};

const IS_CHILD: &str = "SCONCE_TEST_CHILD";

/// Whether this is the process that [`run_again`] has started.
pub fn is_child() -> bool {
    var_os(IS_CHILD).is_some()
}

/// Returns a folder that holds `library`, made of the C `source`.
fn folder_with(library: &str, source: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("source.c"), source).unwrap();
    let arguments = ["-shared", "-fPIC", "source.c", "-o", library];
    assert!(Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success());
    folder
}

fn run_again_with_first(folder: &TempDir) {
    let others = var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let path = join_paths([folder.path().to_owned()].into_iter().chain(split_paths(&others))).unwrap();
    run_again(&[("LD_LIBRARY_PATH", &path)]);
}

fn assert_computes(cuda: &Cuda) {
    let mut x = cuda.upload(&[1.5; 4], 4).unwrap();
    cuda.map(&mut x, Pointwise::Scale(2.0)).unwrap();
    assert_eq!(cuda.download(&x).unwrap(), [3.0; 4]);
}

/// Runs the calling test again, in a process of its own.
pub fn run_again(variables: &[(&str, &OsStr)]) {
    let mut again = Command::new(current_exe().unwrap());
    again.args(["--include-ignored", "--exact", std::thread::current().name().unwrap()]);
    let output = again.env(IS_CHILD, "1").envs(variables.iter().copied()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{}: {report}", output.status);
}

// The two stubs answer as those of CUDA 13.0 do.
#[test]
fn the_drivers_stub_is_named() {
    if is_child() {
        let refusal = Cuda::open(None).err().expect("it is refused").to_string();
        return assert!(refusal.contains("the libcuda that was found is only a stub"), "{refusal}");
    }
    let source = "int cuDriverGetVersion() { return 34; } int cuGetErrorString() { return 34; }";
    run_again_with_first(&folder_with("libcuda.so", source));
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn an_nvrtc_that_does_not_fit_is_named_and_passed_over() {
    if is_child() {
        return assert_computes(&Cuda::open(Some(&kernel_cache())).unwrap());
    }
    let version =
        |major| format!("int nvrtcVersion(int* major, int* minor) {{ *major = {major}; *minor = 1; return 0; }}");
    for (source, flaw) in [
        ("int nvrtcVersion() { return 50; }".to_owned(), "the NVRTC that was found is only a stub"),
        (version(10), "NVRTC 10.1 does not fit"),
        (version(99), "NVRTC 99.1 does not fit"),
        (version(12), "lacks nvrtcGetNumSupportedArchs"),
    ] {
        let folder = folder_with("libnvrtc.so", &source);
        let library = libraries::open(&folder.path().join("libnvrtc.so")).unwrap();
        let refusal = Nvrtc::if_it_fits(library, CudaDevice::first().unwrap()).err().expect("it is refused");
        assert!(refusal.to_string().contains(flaw), "{refusal}");
        run_again_with_first(&folder);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn nvrtc_is_found_where_the_toolkit_conda_pip_and_sconce_put_it() {
    if is_child() {
        return assert_computes(&Cuda::open_with(None, var_os("DOWNLOADS").map(PathBuf::from).as_deref()).unwrap());
    }
    let has_nvrtc = |folder: &PathBuf| ["12", "13"].iter().any(|it| folder.join(format!("libnvrtc.so.{it}")).exists());
    let (with, without): (Vec<_>, Vec<_>) =
        split_paths(&var_os("LD_LIBRARY_PATH").unwrap_or_default()).partition(has_nvrtc);
    let real = with.first().expect("this test needs NVRTC's folder on LD_LIBRARY_PATH");
    let path = join_paths(without).unwrap();
    for (variable, folder) in [
        ("DOWNLOADS", "13.0.88-x86_64"),
        ("CUDA_HOME", "lib64"),
        ("CONDA_PREFIX", "lib"),
        ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib"),
        ("HOME", ".local/lib/python3.13/site-packages/nvidia/cu13/lib"),
    ] {
        let root = tempfile::tempdir().unwrap();
        let link = root.path().join(folder);
        std::fs::create_dir_all(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(real, link).unwrap();
        run_again(&[("LD_LIBRARY_PATH", &path), (variable, root.path().as_ref())]);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn cached_kernels_need_no_compiler_and_a_missing_one_is_named() {
    let (device, folder) = (CudaDevice::first().unwrap(), tempfile::tempdir().unwrap());
    let without_nvrtc = |cache: &Path| Compiler::new(device, Some(cache), Err(Error::NoCompiler("it is gone".into())));
    let Some(cache) = var_os("CACHE").map(PathBuf::from) else {
        assert!(without_nvrtc(folder.path()).is_err_and(|error| error.lacks_compiler()));
        for step in ["fill", "use"] {
            run_again(&[("CACHE", folder.path().as_ref()), ("STEP", step.as_ref())]);
        }
        return;
    };
    if var_os("STEP").unwrap() == "fill" {
        return assert_computes(&Cuda::open(Some(&cache)).unwrap());
    }
    let first = without_nvrtc(&cache).unwrap().name();
    assert!(first.starts_with("NVRTC 1") && first.ends_with("'s cached kernels"), "{first}");

    // Another version hides nothing, whether it only opens the GPU or compiles a kernel too.
    let library = ["libnvrtc.so.13", "libnvrtc.so.12"].iter().find_map(|it| libraries::open(Path::new(it)).ok());
    let mut other = Nvrtc::if_it_fits(library.expect("NVRTC is on the library path"), device).unwrap();
    other.version += 10;
    let other = Compiler::new(device, Some(&cache), Ok(Box::leak(Box::new(other)))).unwrap();
    assert_eq!(without_nvrtc(&cache).unwrap().name(), first);
    other.function(&Entry::Portable(Shader::Convolve, None), 0).unwrap();
    let compiler = without_nvrtc(&cache).unwrap();
    assert!(compiler.name().starts_with(&other.name()));
    compiler.function(&Entry::Portable(Shader::Map, None), 0).unwrap();
    let missing = compiler.function(&Entry::Portable(Shader::Route, None), 0).err();
    let expected = format!("the kernel {} is not in the cache, and it is gone", Shader::Route.name());
    assert_eq!(missing, Some(Error::NoCompiler(expected)));
}
