//! sconce: a terminal chat for language models that run on your own machine.

mod allocator;

use std::process::ExitCode;

/// Without this variable, macOS kills GPU work that keeps the display waiting even briefly.
const RELAXED_WATCHDOG: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";

fn main() -> ExitCode {
    if cfg!(target_os = "macos") && std::env::var_os(RELAXED_WATCHDOG).is_none() {
        // SAFETY: no other thread has started yet, so nothing reads the environment meanwhile.
        unsafe { std::env::set_var(RELAXED_WATCHDOG, "1") };
    }
    sconce_engine::isolate_templates(allocator::limit);
    sconce::documents::isolate(allocator::limit);
    sconce::tools::isolate();
    sconce::crash::install();
    sconce::doctor::isolate();
    sconce::run()
}
