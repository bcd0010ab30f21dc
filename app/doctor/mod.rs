//! The parts of `sconce doctor`, which holds each device to the reference kernels on small built-in models.
//! docs/doctor.md describes its report.

pub(crate) mod child;
pub(crate) mod machine;
pub(crate) mod models;
pub(crate) mod redact;
pub(crate) mod report;
mod tensors;
#[cfg(test)]
mod tests;
pub(crate) mod trial;
pub(crate) mod verdict;

pub use child::isolate;
