//! How much memory there is, and how much this process took.

mod cgroup;

use std::sync::atomic::{AtomicU64, Ordering};

use sconce_protocol::{Device, Event, Outcome, Progress, Stage};
use sysinfo::System;

/// The loaded model's bytes, if it runs on a GPU that shares the host's memory. The driver wires them, and the system
/// then does not count them as available.
static WIRED: AtomicU64 = AtomicU64::new(0);

/// Keeps [`WIRED`] up to date. It must be given each event of a load.
pub fn follow_load(event: &Event) {
    if let Some(bytes) = wired_after(event) {
        WIRED.store(bytes, Ordering::Relaxed);
    }
}

/// Notes that the model has been unloaded, with no other in its place.
pub fn note_release() {
    WIRED.store(0, Ordering::Relaxed);
}

/// The wired bytes after `event`. Returns `None` if the event changes nothing, as when a model is refused.
fn wired_after(event: &Event) -> Option<u64> {
    match event {
        Event::Finished(Outcome::Loaded(report)) if report.device != Device::Cpu && report.division.is_none() => {
            Some(report.memory.total_bytes())
        }
        Event::Finished(Outcome::Loaded(_)) | Event::Progress(Progress { stage: Stage::Loading, .. }) => Some(0),
        _ => None,
    }
}

/// The bytes that a model may take, counting those that the loaded one gives back.
pub fn free() -> Option<u64> {
    Some(available_with(WIRED.load(Ordering::Relaxed))? + own_status("RssAnon:").unwrap_or(0))
}

/// The bytes that this process could still take, if it let go of the mapped weights. The engine asks while a model
/// runs, so what a GPU holds of that model counts as taken.
pub fn available() -> Option<u64> {
    available_with(0)
}

fn available_with(wired: u64) -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    // Mapped weights are page cache, and so already count as available unless they are locked.
    let locked = own_status("VmLck:").unwrap_or(0) + wired;
    let on_machine = (system.available_memory() + locked).min(system.total_memory());
    let under_limits = [cgroup::available(), left_under_resident_limit()].into_iter().flatten();
    (system.total_memory() > 0).then(|| under_limits.fold(on_machine, u64::min))
}

/// The bytes that are left under `ulimit -m`. Linux does not enforce that limit, but it is how a user or a job
/// scheduler says what a process may take.
fn left_under_resident_limit() -> Option<u64> {
    let limits = std::fs::read_to_string("/proc/self/limits").ok()?;
    let soft = limits.lines().find_map(|line| line.strip_prefix("Max resident set")?.split_whitespace().next())?;
    Some(soft.parse::<u64>().ok()?.saturating_sub(own_status("RssAnon:")?))
}

/// The most bytes that this process has had in memory, mapped weights included.
pub fn peak() -> Option<u64> {
    #[cfg(target_os = "macos")]
    return usage().map(|usage| usage.ru_maxrss as u64);
    #[cfg(not(target_os = "macos"))]
    own_status("VmHWM:")
}

/// How often this process has had to wait for a page from the disk.
pub fn major_faults() -> Option<u64> {
    #[cfg(unix)]
    return usage().map(|usage| usage.ru_majflt as u64);
    #[cfg(not(unix))]
    None
}

#[cfg(unix)]
fn usage() -> Option<libc::rusage> {
    // SAFETY: `rusage` is plain integers, and `getrusage` only writes to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0).then_some(usage)
    }
}

/// Reads a size from `/proc/self/status`, in bytes.
fn own_status(key: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB"))?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use sconce_protocol::LoadReport;

    use super::*;

    #[test]
    fn a_model_in_unified_memory_counts_as_free_until_it_is_released() {
        let loaded = |device| {
            let mut report = LoadReport::default();
            (report.device, report.memory.weights_bytes, report.memory.cache_bytes) = (device, 700, 50);
            Event::Finished(Outcome::Loaded(Box::new(report)))
        };
        let released = Event::Progress(Progress { stage: Stage::Loading, done: 0, total: 2 });
        let events = [loaded(Device::Metal), Event::Finished(Outcome::Failed), released, loaded(Device::Cpu)];
        assert_eq!(events.each_ref().map(wired_after), [Some(750), None, Some(0), Some(0)]);

        let mut on_a_card = LoadReport::default();
        (on_a_card.device, on_a_card.division) = (Device::Cuda, Some(Default::default()));
        on_a_card.memory.weights_bytes = 700;
        let events = [loaded(Device::Cuda), Event::Finished(Outcome::Loaded(Box::new(on_a_card)))];
        assert_eq!(events.each_ref().map(wired_after), [Some(750), Some(0)]);
    }
}
