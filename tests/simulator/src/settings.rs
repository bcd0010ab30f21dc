//! The simulated device, as the environment describes it.

use std::sync::LazyLock;

pub struct Settings {
    /// The compute capability, as in `sm_90`.
    pub capability: u32,
    pub shared_per_multiprocessor: u32,
    pub multiprocessors: u32,
    pub memory: u64,
    pub driver_version: u32,
    pub no_device: bool,
    pub skip_replays: bool,
    pub profile: bool,
    /// The kernel whose launches do nothing.
    pub idle_kernel: Option<String>,
    /// The kernel whose launch aborts the process.
    pub crashing_kernel: Option<String>,
}

/// The shared memory that a block may have without opting in.
pub const DEFAULT_SHARED: u32 = 48 << 10;

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let no_device = std::env::var("SCONCE_SIMULATE").is_ok_and(|value| value == "none");
    let capability = if no_device { 90 } else { number("SCONCE_SIMULATE", 90) };
    let shared_kib = match capability {
        75 => 64,
        80 => 164,
        86 | 89 | 120 | 121 => 100,
        90 => 228,
        _ => refuse("SCONCE_SIMULATE must be 75, 80, 86, 89, 90, 120, 121 or none"),
    };
    Settings {
        capability,
        shared_per_multiprocessor: shared_kib << 10,
        multiprocessors: number("SCONCE_SIMULATE_MULTIPROCESSORS", 3),
        memory: u64::from(number("SCONCE_SIMULATE_MEMORY_MIB", 8192)) << 20,
        driver_version: number("SCONCE_SIMULATE_DRIVER", 13000),
        no_device,
        skip_replays: number("SCONCE_SIMULATE_SKIP", 0) != 0,
        profile: number("SCONCE_SIMULATE_PROFILE", 0) != 0,
        idle_kernel: std::env::var("SCONCE_SIMULATE_IDLE").ok(),
        crashing_kernel: std::env::var("SCONCE_SIMULATE_CRASH").ok(),
    }
});

impl Settings {
    /// The GB10 has no memory of its own.
    pub fn is_integrated(&self) -> bool {
        self.capability == 121
    }

    /// Since Ampere the driver keeps a kibibyte of each block's shared memory.
    pub fn reserved_shared(&self) -> u32 {
        if self.capability >= 80 { 1024 } else { 0 }
    }

    pub fn shared_per_block(&self) -> u32 {
        self.shared_per_multiprocessor - self.reserved_shared()
    }
}

fn number(name: &str, default: u32) -> u32 {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| refuse(&format!("{name} must be a number, not {text:?}")))
}

/// An error code would let the tests go on without the device that was asked for.
fn refuse(reason: &str) -> ! {
    eprintln!("simulator: {reason}");
    std::process::exit(2)
}
