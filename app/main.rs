//! sconce: a terminal chat for language models that run on your own machine.

mod allocator;

use std::process::ExitCode;

fn main() -> ExitCode {
    sconce_engine::isolate_templates(allocator::limit);
    sconce::documents::isolate(allocator::limit);
    sconce::tools::isolate();
    sconce::crash::install();
    sconce::run()
}
