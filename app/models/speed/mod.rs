//! The speed at which a model will generate on this machine: measured where it has run, and otherwise estimated.
//!
//! Decoding reads each active weight once for each token. So a machine's rate in bytes a second, divided by the bytes
//! that a token reads, gives the tokens a second.

mod active;
mod bandwidth;
mod timings;

use std::path::Path;
use std::sync::LazyLock;

use sconce_protocol::{Device, LoadOptions, LoadReport};
use sconce_session::{ModelEntry, Speed, SpeedBasis, Verdict, format};
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, System};

pub use self::active::token_bytes;
pub use self::timings::Stopwatch;
use self::timings::{Bandwidth, Timing, Timings, Weights};
use super::MemoryBudget;

/// The share of the memory's bandwidth that decoding reaches on a CPU. Quantized weights cost more arithmetic for each
/// byte. See `docs/picker.md` for the measurements.
const FLOAT_EFFICIENCY: f64 = 0.9;
const QUANTIZED_EFFICIENCY: f64 = 0.6;
/// A model that reads less than this for a token is not bound by the memory. Its speed cannot be estimated, and says
/// nothing about larger models.
const LEAST_TELLING_BYTES: f64 = 64e6;

/// The CPU's name, which keeps apart the timings of machines that share a home folder.
static PROCESSOR: LazyLock<String> = LazyLock::new(|| {
    let Ok(mut system) = System::new() else { return String::new() };
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    system.cpus().first().map(|cpu| cpu.brand().to_owned()).unwrap_or_default()
});

/// What runs a model. A speed holds only for the hardware that it was measured on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    processor: String,
    device: Device,
    /// The CPU's threads, or 0 if a GPU runs the whole model.
    threads: usize,
    experts_on_disk: bool,
}

impl Hardware {
    fn new(device: Device, threads: usize) -> Self {
        Self { processor: PROCESSOR.clone(), device, threads, experts_on_disk: false }
    }

    fn of(report: &LoadReport) -> Self {
        let uses_cpu = report.device == Device::Cpu || format::on_cpu(report).is_some();
        let threads = if uses_cpu { report.threads } else { 0 };
        Self { experts_on_disk: report.experts_on_disk, ..Self::new(report.device, threads) }
    }

    /// Whether a GPU and the CPU each run a part. The parts differ from model to model, and so does the rate.
    fn is_split(&self) -> bool {
        self.device != Device::Cpu && self.threads > 0
    }
}

/// The work of decoding one token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    token_bytes: f64,
    is_quantized: bool,
}

impl Workload {
    fn new(token_bytes: f64, format: &str) -> Self {
        let is_float = ["bf16", "f16", "fp16", "f32", "fp32", "safetensors"].contains(&format.to_lowercase().as_str());
        Self { token_bytes, is_quantized: !is_float }
    }

    fn of(path: &Path, report: &LoadReport) -> Option<Self> {
        Some(Self::new(active::token_bytes(path, report)?, &report.format))
    }

    /// The bytes that the device's memory could deliver in the time of one token.
    fn cost(self, device: Device) -> f64 {
        match device {
            Device::Cpu if self.is_quantized => self.token_bytes / QUANTIZED_EFFICIENCY,
            Device::Cpu => self.token_bytes / FLOAT_EFFICIENCY,
            _ => self.token_bytes,
        }
    }
}

/// Tells the speeds of models from the timings that were on disk when it was made.
pub struct Speeds {
    timings: Timings,
    /// The CPU threads that a download would run with.
    threads: usize,
    device: Device,
}

impl Speeds {
    pub fn load(options: &LoadOptions, budget: &MemoryBudget) -> Self {
        let has_metal = cfg!(all(target_os = "macos", target_arch = "aarch64")) && options.device != Device::Cpu;
        let device = match budget.uses_cuda() {
            true => Device::Cuda,
            false if has_metal => Device::Metal,
            false => Device::Cpu,
        };
        Self { timings: Timings::load(), threads: options.threads.unwrap_or_else(usable_cores).max(1), device }
    }

    /// The device that a download would run on if it fits there.
    pub(super) fn device(&self) -> Device {
        self.device
    }

    /// Whether the first estimate has to measure the memory's bandwidth, which takes a moment.
    pub fn needs_measuring(&self) -> bool {
        let cpu = Hardware::new(Device::Cpu, self.threads);
        self.telling_timings(&cpu).next().is_none() && self.known_bandwidth(&cpu).is_none()
    }

    /// The speed of a model on this machine, whose headers gave `report`.
    pub(super) fn of_installed(&mut self, path: &Path, report: &LoadReport) -> Option<Speed> {
        let (weights, hardware) = (Weights::at(path), Hardware::of(report));
        let own = self.timings.models.iter().find(|timing| timing.weights == weights && timing.hardware == hardware);
        match own.and_then(Timing::median) {
            Some(rate) => Some(Speed::new(rate, SpeedBasis::Measured, hardware.device)),
            None if hardware.experts_on_disk => None,
            None => self.estimate(Workload::of(path, report)?, &hardware, report.threads),
        }
    }

    /// The speed of the download in a row that has its size and its verdict.
    pub fn of_row(&mut self, row: &ModelEntry, active_share: Option<f64>) -> Option<Speed> {
        self.of_download(row.bytes?, &row.format, active_share, row.verdict?)
    }

    /// The speed of a download of so many `bytes`. A token reads `active_share` of them, or all if that is not known.
    fn of_download(&mut self, bytes: u64, format: &str, active_share: Option<f64>, verdict: Verdict) -> Option<Speed> {
        let hardware = match verdict {
            Verdict::Fits | Verdict::Tight if self.device != Device::Cpu => Hardware::new(self.device, 0),
            Verdict::Fits | Verdict::Tight | Verdict::PartlyOnCpu => Hardware::new(self.device, self.threads),
            _ => return None,
        };
        let workload = Workload::new(bytes as f64 * active_share.unwrap_or(1.0), format);
        Some(Speed { assumes_dense: active_share.is_none(), ..self.estimate(workload, &hardware, self.threads)? })
    }

    /// Estimates from the timings of other models on `hardware`. Without any, it gives the speed on the CPU's `threads`.
    fn estimate(&mut self, workload: Workload, hardware: &Hardware, threads: usize) -> Option<Speed> {
        if workload.token_bytes < LEAST_TELLING_BYTES {
            return None;
        }
        if let Some(rate) = self.by_nearest_timing(workload, hardware) {
            return Some(Speed::new(rate, SpeedBasis::OtherModels, hardware.device));
        }
        if hardware.device != Device::Cpu {
            let on_cpu = self.estimate(workload, &Hardware::new(Device::Cpu, threads), threads)?;
            return Some(Speed { leaves_out_gpu: true, ..on_cpu });
        }
        Some(Speed::new(self.bandwidth(hardware)? / workload.cost(Device::Cpu), SpeedBasis::Bandwidth, Device::Cpu))
    }

    /// Scales the speed of the timed model that is most alike: first in its kind of weights, and then in its size.
    fn by_nearest_timing(&self, workload: Workload, hardware: &Hardware) -> Option<f64> {
        let distance = |other: &Workload| (other.token_bytes / workload.token_bytes).ln().abs();
        let differs = |other: &Workload| other.is_quantized != workload.is_quantized;
        let (nearest, rate) = self
            .telling_timings(hardware)
            .min_by(|(a, _), (b, _)| differs(a).cmp(&differs(b)).then(distance(a).total_cmp(&distance(b))))?;
        Some(rate * nearest.cost(hardware.device) / workload.cost(hardware.device))
    }

    /// The workloads and speeds on `hardware` that other models' speeds can be told from.
    fn telling_timings(&self, hardware: &Hardware) -> impl Iterator<Item = (Workload, f64)> {
        let timings = self.timings.models.iter().filter(move |it| it.hardware == *hardware && !hardware.is_split());
        let timings = timings.filter_map(|timing| timing.workload.zip(timing.median()));
        timings.filter(|(workload, _)| workload.token_bytes >= LEAST_TELLING_BYTES)
    }

    fn known_bandwidth(&self, cpu: &Hardware) -> Option<f64> {
        let known = self.timings.bandwidths.iter().find(|known| known.hardware == *cpu && known.is_fresh());
        known.map(|known| known.bytes_per_second).filter(|rate| *rate > 0.0)
    }

    fn bandwidth(&mut self, cpu: &Hardware) -> Option<f64> {
        if let Some(known) = self.known_bandwidth(cpu) {
            return Some(known);
        }
        let bytes_per_second = bandwidth::measure(cpu.threads.min(usable_cores()))?;
        let keep = |timings: &mut Timings| {
            timings.bandwidths.retain(|known| known.hardware != *cpu && known.is_fresh());
            timings.bandwidths.push(Bandwidth::new(cpu.clone(), bytes_per_second));
        };
        keep(&mut self.timings);
        // If the file cannot be written, the next list only measures again.
        let _ = Timings::update(keep);
        Some(bytes_per_second)
    }
}

/// The number of threads that the engine takes by default.
fn usable_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |physical| allowed.min(physical)).max(1)
}

#[cfg(test)]
impl Speeds {
    /// A machine on which no model has been timed, and whose memory has this bandwidth.
    pub(super) fn with_bandwidth(bytes_per_second: f64, device: Device) -> Self {
        let hardware = Hardware::new(Device::Cpu, 2);
        let bandwidths = vec![Bandwidth::new(hardware, bytes_per_second)];
        Self { timings: Timings { models: Vec::new(), bandwidths }, threads: 2, device }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    fn add_timing(speeds: &mut Speeds, hardware: Hardware, workload: Workload, rate: f64) {
        let weights = Weights::at(Path::new("timed.gguf"));
        speeds.timings.models.push(Timing { weights, hardware, workload: Some(workload), rates: vec![rate] });
    }

    /// `docs/performance.md` gives these speeds, each with the bandwidth that was measured beside it.
    #[test]
    fn estimates_from_the_bandwidth_are_near_the_published_speeds() {
        for (bytes, format, share, bandwidth, measured) in [
            (145_000_000, "Q8_0", 1.0, 22.3e9, 83.4),
            (271_000_000, "BF16", 1.0, 20.5e9, 72.5),
            (822_000_000, "Q4_K_M", 0.31, 20.2e9, 44.9),
            (1_920_000_000, "Q4_K_M", 1.0, 19.2e9, 6.7),
        ] {
            let mut speeds = Speeds::with_bandwidth(bandwidth, Device::Cpu);
            let speed = speeds.of_download(bytes, format, Some(share), Verdict::Fits).unwrap();
            assert_eq!(speed.basis, SpeedBasis::Bandwidth);
            assert!((0.8..1.2).contains(&(speed.tokens_per_second / measured)), "{speed:?} for {measured}");
        }
    }

    #[test]
    fn the_most_alike_timed_model_takes_the_place_of_the_bandwidth() {
        let mut speeds = Speeds::with_bandwidth(20e9, Device::Cpu);
        let cpu = Hardware::new(Device::Cpu, 2);
        add_timing(&mut speeds, cpu.clone(), Workload::new(1e6, "Q4_0"), 900.0);
        add_timing(&mut speeds, Hardware::new(Device::Cpu, 1), Workload::new(4e9, "Q4_0"), 1.0);
        let estimate = |speeds: &mut Speeds| speeds.of_download(4 * GB, "Q4_K_M", Some(1.0), Verdict::Fits).unwrap();
        assert_eq!(estimate(&mut speeds).basis, SpeedBasis::Bandwidth);

        for (bytes, format, rate) in [(4e9, "bf16", 50.0), (2e9, "Q8_0", 16.0), (2e8, "Q4_0", 60.0)] {
            add_timing(&mut speeds, cpu.clone(), Workload::new(bytes, format), rate);
        }
        let speed = estimate(&mut speeds);
        assert_eq!((speed.tokens_per_second.round(), speed.basis), (8.0, SpeedBasis::OtherModels));
    }

    #[test]
    fn a_model_that_runs_from_the_caches_has_no_estimate() {
        let mut speeds = Speeds::with_bandwidth(20e9, Device::Cpu);
        assert_eq!(speeds.of_download(100_000, "bf16", Some(1.0), Verdict::Fits), None);
    }

    #[test]
    fn a_gpu_has_an_estimate_of_its_own_only_once_it_has_been_timed() {
        let mut speeds = Speeds::with_bandwidth(20e9, Device::Cuda);
        let untimed = speeds.of_download(4 * GB, "Q4_K_M", Some(1.0), Verdict::Fits).unwrap();
        assert_eq!((untimed.device, untimed.leaves_out_gpu, untimed.basis), (Device::Cpu, true, SpeedBasis::Bandwidth));

        add_timing(&mut speeds, Hardware::new(Device::Cuda, 0), Workload::new(2e9, "Q4_0"), 200.0);
        add_timing(&mut speeds, Hardware::new(Device::Cuda, 2), Workload::new(2e9, "Q4_0"), 100.0);
        let timed = speeds.of_download(4 * GB, "Q4_K_M", Some(1.0), Verdict::Fits);
        assert_eq!(timed, Some(Speed::new(100.0, SpeedBasis::OtherModels, Device::Cuda)));
        assert_eq!(speeds.of_download(4 * GB, "Q4_K_M", Some(1.0), Verdict::PartlyOnCpu), Some(untimed));
    }

    #[test]
    fn a_timing_on_the_cpu_is_not_the_measured_speed_on_a_gpu() {
        let mut speeds = Speeds::with_bandwidth(20e9, Device::Cuda);
        add_timing(&mut speeds, Hardware::new(Device::Cpu, 2), Workload::new(2e9, "Q4_0"), 7.0);
        let mut report = LoadReport::default();
        (report.threads, report.memory.weights_bytes) = (2, 2 * GB);
        let bases = [Device::Cpu, Device::Cuda, Device::Metal].map(|device| {
            report.device = device;
            speeds.of_installed(Path::new("timed.gguf"), &report).map(|speed| (speed.basis, speed.leaves_out_gpu))
        });
        let on_gpu = Some((SpeedBasis::OtherModels, true));
        assert_eq!(bases, [Some((SpeedBasis::Measured, false)), on_gpu, on_gpu]);
    }
}
