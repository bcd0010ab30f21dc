//! What users are told when a back end fails, or leaves work to a slower kernel.

use sconce_protocol::{Code, Device, Diagnostic, HintPhrase};

use crate::backend::{Error, Fallback};

pub const REPORT_IT: &str = "Please report this, with all of the message and the model's name.";

/// The name of a GPU's back end.
pub fn name(device: Device) -> &'static str {
    if device == Device::Cuda { "CUDA" } else { "Metal" }
}

/// The hint for a GPU that has too little memory.
pub fn take_less(device: Device) -> String {
    match device {
        Device::Cuda => format!(
            "Close other programs that use the GPU (nvidia-smi lists them), or use a shorter {}.",
            HintPhrase::Context
        ),
        _ => format!("A shorter {} or a smaller model may fit.", HintPhrase::Context),
    }
}

/// The hint for a GPU that lacks only NVRTC.
pub fn get_compiler() -> String {
    format!("{}. If you have it already, add its folder to LD_LIBRARY_PATH (PATH on Windows).", HintPhrase::GetCompiler)
}

/// The hint for a loaded model that needs a kernel which is not in the cache.
pub fn get_compiler_and_reload() -> String {
    format!("{} Then {}.", get_compiler(), HintPhrase::Reload)
}

/// The info that a bug report needs: the GPU's name and sconce's version.
pub fn machine(gpu: &str) -> String {
    format!("{gpu}, sconce {}", env!("CARGO_PKG_VERSION"))
}

pub fn kernel_fallback(device: Device, Fallback { kernel, reason, declined }: Fallback, gpu: &str) -> Diagnostic {
    let machine = machine(gpu);
    let what = if declined { "does not take some of this model's work" } else { "failed its check" };
    let message = format!("{}'s {kernel} {what}, so a plainer path runs: {reason} ({machine}).", name(device));
    let mut hint = "The answers are the same, but may be slower.".to_owned();
    if !declined {
        hint = format!("{hint} {REPORT_IT}");
    }
    Diagnostic::new(Code::KernelFallback, device.to_string(), message, hint)
}

pub fn cache_refused(context: usize, error: &Error) -> Diagnostic {
    let message = format!("The system refused a cache of {context} tokens: {error}.");
    Diagnostic::new(Code::MemoryShort, "memory", message, format!("Use a shorter {}.", HintPhrase::Context))
}

/// Describes an error of a network that is running on `device`.
pub fn failure(device: Device, error: &Error) -> Diagnostic {
    if device == Device::Cpu {
        let hint = "This is a fault in sconce. Please report it, with the model's name.";
        return Diagnostic::new(Code::InternalError, "decoder", error.to_string(), hint);
    }
    let (subject, text) = (device.to_string(), error.to_string());
    let text = text.trim_end_matches('.');
    if error.is_out_of_memory() {
        let hint = format!("{} Then load the model again, so that it is fitted to what is free.", take_less(device));
        return Diagnostic::new(Code::MemoryShort, subject, format!("The GPU ran out of memory: {text}."), hint);
    }
    if error.lacks_compiler() {
        let hint = get_compiler_and_reload();
        return Diagnostic::new(Code::DeviceFailed, subject, format!("CUDA lacks its compiler: {text}."), hint);
    }
    let hint = format!("If loading the model again does not help, start sconce again. {REPORT_IT}");
    Diagnostic::new(Code::DeviceFailed, subject, format!("{} failed: {text}.", name(device)), hint)
}
