//! Keeps the weights and the KV caches wired between turns.
//!
//! macOS unwires the buffers of an idle GPU, and wiring a model again delays the next reply. A residency set prevents
//! that for as long as its residency is requested again and again.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use candle_metal_kernels::metal::{Buffer, Device, ResidencySet};
use objc2::available;
use objc2::rc::autoreleasepool;
use objc2_metal::MTLResidencySet;

use super::heartbeat::Heartbeat;
use crate::backend::{Error, Result};

/// The time between two requests, which is ggml's.
const PERIOD: Duration = Duration::from_millis(5);
/// The requests last for three minutes after the last launch, as ggml's do. macOS can then take the memory back.
const REQUESTS: usize = 36_000;

/// A residency set is not thread-safe, and the heartbeat has a thread of its own.
struct Set(Mutex<ResidencySet>);

impl Set {
    fn with(&self, work: impl FnOnce(&ResidencySet)) {
        autoreleasepool(|_| work(&self.0.lock().unwrap_or_else(PoisonError::into_inner)));
    }
}

pub struct Residency {
    set: Arc<Set>,
    heartbeat: Heartbeat,
}

/// Keeps a buffer in the set until it is dropped.
pub struct Membership {
    set: Arc<Set>,
    buffer: Buffer,
}

impl Residency {
    /// Returns `None` before macOS 15, which has no residency sets.
    pub fn start(device: &Device) -> Result<Option<Self>> {
        if !available!(macos = 15.0) {
            return Ok(None);
        }
        let set = Arc::new(Set(Mutex::new(autoreleasepool(|_| ResidencySet::new(device)))));
        let shared = set.clone();
        let request = move || {
            shared.with(|set| {
                if let Some(set) = set.raw() {
                    set.requestResidency();
                }
            });
        };
        let heartbeat = Heartbeat::start(PERIOD, REQUESTS, request).map_err(|error| {
            Error::failed(format!("the thread that keeps the model in memory did not start: {error}"))
        })?;
        Ok(Some(Self { set, heartbeat }))
    }

    pub fn add(&self, buffer: &Buffer) -> Membership {
        self.set.with(|set| set.insert(buffer));
        Membership { set: self.set.clone(), buffer: buffer.clone() }
    }

    /// Notes that the GPU is in use.
    pub fn renew(&self) {
        self.heartbeat.renew();
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        self.set.with(|set| {
            if let Some(set) = set.raw() {
                set.endResidency();
            }
        });
    }
}

impl Drop for Membership {
    /// A launch that still uses the buffer has bound it, and that keeps it resident.
    fn drop(&mut self) {
        self.set.with(|set| set.remove(&self.buffer));
    }
}
