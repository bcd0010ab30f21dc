//! What users are told when a GPU is not used.

use std::path::Path;

use sconce_protocol::{Code, Device, Diagnostic, HintPhrase};

use crate::backend::Error;
use crate::model::device_errors::{REPORT_IT, get_compiler, name, take_less};

const OTHER_BUILD: &str = "For CUDA, take the release's cuda archive, or build sconce with --features cuda.";
/// Files that NVIDIA's driver has on Linux, under WSL, and on Windows.
const NVIDIA_FILES: [&str; 3] =
    ["/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so.1", r"C:\Windows\System32\nvcuda.dll"];

/// The code of the refusal, the reason and the hint for a GPU that cannot be opened, or that lacks its compiler.
pub fn cannot_open(device: Device, error: &Error) -> (Code, String, String) {
    let reason = format!("{} cannot be used: {error}.", name(device));
    let hint = match device {
        _ if error.is_out_of_memory() => return (Code::MemoryShort, reason, take_less(device)),
        _ if error.lacks_compiler() => get_compiler(),
        Device::Cuda => "sconce needs an NVIDIA GPU from Turing on, with a driver for CUDA 12 or later.".into(),
        _ => "sconce needs a Mac with Apple silicon for it, and not a virtual one.".into(),
    };
    (Code::DeviceUnavailable, reason, hint)
}

pub fn has_nvidia_driver() -> bool {
    NVIDIA_FILES.iter().any(|file| Path::new(file).exists())
}

/// The refusal or note of a build that lacks the back end for `device`.
pub fn not_built_in(device: Device, nvidia_driver: bool) -> Option<Diagnostic> {
    match device {
        Device::Auto if nvidia_driver => {
            let message = "This machine has an NVIDIA driver, but this build of sconce has no CUDA back end.";
            Some(Diagnostic::new(Code::GpuUnused, "cuda", message, OTHER_BUILD))
        }
        Device::Auto | Device::Cpu => None,
        _ => {
            let mut hint = format!("Use {}.", HintPhrase::CpuOrAutoDevice);
            if device == Device::Cuda && !cfg!(target_os = "macos") {
                hint = format!("{OTHER_BUILD} Or use {}.", HintPhrase::CpuOrAutoDevice);
            }
            let message = format!("This build of sconce has no {device} back end.");
            Some(Diagnostic::new(Code::DeviceUnavailable, device.to_string(), message, hint))
        }
    }
}

pub fn after_failed_check(device: Device) -> String {
    match device {
        Device::Cuda => format!("If it names kernels, try SCONCE_CUDA_WITHOUT=NAME to run without one. {REPORT_IT}"),
        _ => REPORT_IT.into(),
    }
}

/// A refusal if the device was named, and otherwise the warning that the CPU stands in.
pub fn give_up(device: Device, named: bool, refusal: Code, reason: String, hint: &str) -> Diagnostic {
    if named {
        let hint = format!("{hint} Or use {}.", HintPhrase::CpuOrAutoDevice);
        return Diagnostic::new(refusal, device.to_string(), reason, hint);
    }
    let hint = format!("{hint} With {}, {} is not tried.", HintPhrase::CpuDevice, name(device));
    Diagnostic::new(Code::DeviceFallback, device.to_string(), format!("{reason} The model runs on the CPU."), hint)
}
