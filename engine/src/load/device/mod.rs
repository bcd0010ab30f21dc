//! Decides whether a model runs on the GPU, and how much of it. Its headers decide first, and the check at load has the
//! last word.

mod description;
mod gpu;
mod messages;
mod placement;
mod setup;
#[cfg(all(test, any(feature = "cuda", target_os = "macos", all(target_os = "linux", target_arch = "x86_64"))))]
mod tests;

pub use description::{GpuDescription, describe_gpu};
pub use gpu::OpenGpu;
pub use placement::{Placement, WORKING_MEMORY_FACTOR, add_draft_head};
use sconce_protocol::{Code, Device, Diagnostic, Division, HintPhrase, LoadOptions, LoadReport, Memory, format_bytes};
pub use setup::{CudaSetup, cuda_setup};

use super::context::{Fit, with_room_to_spare};
use super::memory::{self, MemoryEstimate};
use crate::backend::{Error, MIN_STREAMED_ROWS};
use crate::checkpoint::Findings;
use crate::model::device_errors::{self, kernel_fallback, name, take_less};
use crate::model::state;
use crate::model::weights::Weights;

/// No hint advises a shorter context than this: a slow model is more useful than one with so little room.
const SHORTEST_ADVISED: usize = 2048;

/// Returns the bytes of GPU memory that a model loaded with `options` could take, including those that the loaded model
/// would give back.
///
/// Returns `None` if the model would not run on a GPU with memory of its own.
pub fn gpu_memory_free(options: &LoadOptions) -> Option<u64> {
    cuda_memory(options)?.own_bytes()
}

/// The memory of an NVIDIA GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CudaMemory {
    /// The GPU has memory of its own, of which a model could take these bytes.
    Own(u64),
    Unified,
}

impl CudaMemory {
    pub fn own_bytes(self) -> Option<u64> {
        if let Self::Own(bytes) = self { Some(bytes) } else { None }
    }
}

/// Returns `None` if a model loaded with `options` would not run on CUDA.
pub fn cuda_memory(options: &LoadOptions) -> Option<CudaMemory> {
    // A Mac's GPU is Metal's, which is not opened to ask.
    if cfg!(target_os = "macos") {
        return None;
    }
    let gpu = OpenGpu::built_in(options, &Findings::default())?;
    Some(if gpu.unified_memory { CudaMemory::Unified } else { CudaMemory::Own(gpu.working_set) })
}

/// A GPU that has room for a model, or for a part of it.
pub struct GpuPlan {
    pub gpu: OpenGpu,
    pub placement: Placement,
    /// The model's memory on the GPU and on the host together.
    memory: Memory,
    division: Option<Division>,
    pub experts_on_disk: bool,
}

impl OpenGpu {
    /// How well the model would fit on this GPU. `estimate` is for the CPU alone, and `host_free` is the host's free
    /// memory. `room` bytes of the GPU's memory are to stay free.
    pub fn fit(&self, estimate: &MemoryEstimate, context: usize, host_free: Option<u64>, room: u64) -> Fit {
        let free = self.working_set.saturating_sub(room);
        let host_free = host_free.map(|free| free.saturating_sub(if self.unified_memory { room } else { 0 }));
        if self.unified_memory {
            let leanest = Placement::whole(estimate.weights, false, estimate.chunk);
            let needed = self.shared_memory(leanest, estimate, context).total_bytes();
            let free = free.min(host_free.unwrap_or(free));
            return match needed {
                _ if needed <= with_room_to_spare(free) => Fit::Roomy,
                _ if needed <= free => Fit::Tight,
                // The CPU stands in, unless the GPU was named.
                _ if self.named => Fit::TooBig,
                _ => estimate.fit(context, host_free).divided(0),
            };
        }
        let bytes = |placement: &Placement| placement.memory(&*self.backend, estimate, context).total_bytes();
        let placements = Placement::all(&*self.backend, estimate.weights);
        let Some((index, placement)) = placements.iter().enumerate().find(|(_, it)| bytes(it) <= free) else {
            return if self.named { Fit::TooBig } else { estimate.fit(context, host_free).divided(placements.len()) };
        };
        let on_host = MemoryEstimate { gpu_share: Some(placement.boundary), ..*estimate }.fit(context, host_free);
        match placement.split(estimate.weights) {
            Some(_) => on_host.divided(index),
            // A longer context is not worth moving the embedding tables off the GPU, or shortening the steps of
            // prefill.
            None if placement.is_fastest() && bytes(placement) <= with_room_to_spare(free) => on_host,
            None => on_host.max(Fit::Tight),
        }
    }

    /// The fastest placement that this GPU's own memory holds. A GPU with unified memory has no such choice.
    pub fn fastest_placement(&self, estimate: &MemoryEstimate, context: usize) -> Option<Placement> {
        if self.unified_memory {
            return None;
        }
        let fits = |it: &Placement| it.memory(&*self.backend, estimate, context).total_bytes() <= self.working_set;
        Placement::all(&*self.backend, estimate.weights).into_iter().find(fits)
    }

    /// The model's memory on a GPU with unified memory. The streamable bytes are kept: with too little free memory the
    /// model would run on the CPU, which can leave experts on disk.
    fn shared_memory(&self, placement: Placement, estimate: &MemoryEstimate, context: usize) -> Memory {
        // CUDA copies the weights as it would to memory of its own, and the host's share comes out of the same memory.
        if self.device == Device::Cuda {
            let mut memory = placement.memory(&*self.backend, estimate, context);
            memory::add(&mut memory, MemoryEstimate { gpu_share: Some(placement.boundary), ..*estimate }.at(context));
            return memory;
        }
        let mut memory = estimate.at(context);
        let with_spilled = |layers, context| {
            let spilled = state::spilled_bytes(layers, context, estimate.chunk);
            self.backend.state_bytes(layers, context, estimate.chunk).saturating_add(spilled)
        };
        memory.cache_bytes = with_spilled(&estimate.weights.layers, context);
        memory.cache_bytes += self.backend.state_bytes(estimate.weights.draft_layers(), context, context);
        if let Some(draft) = estimate.draft {
            memory.cache_bytes += with_spilled(&draft.plan.weights.layers, draft.context_beside(context));
        }
        memory.working_bytes *= WORKING_MEMORY_FACTOR;
        memory
    }

    /// Places the model on this GPU if it has room. `estimate` is for the CPU alone, and `free` is the host's free
    /// memory.
    pub fn if_it_fits(
        self,
        estimate: &MemoryEstimate,
        context: usize,
        free: Option<u64>,
        findings: &Findings,
    ) -> Option<GpuPlan> {
        if self.unified_memory {
            self.in_the_hosts_memory(estimate, context, free.unwrap_or(u64::MAX), findings)
        } else {
            self.in_its_own_memory(estimate, context, free, findings)
        }
    }

    fn in_the_hosts_memory(
        self,
        estimate: &MemoryEstimate,
        context: usize,
        free: u64,
        findings: &Findings,
    ) -> Option<GpuPlan> {
        let working_set = self.working_set;
        // A split would free no memory. CUDA takes longer steps and the embedding tables if there is room to spare.
        let is_roomy = |it: &Placement| {
            it.split(estimate.weights).is_none()
                && self.shared_memory(*it, estimate, context).total_bytes() <= with_room_to_spare(working_set.min(free))
        };
        let faster = match self.device {
            Device::Cuda => Placement::all(&*self.backend, estimate.weights).into_iter().find(is_roomy),
            _ => None,
        };
        let placement = faster.unwrap_or(Placement::whole(estimate.weights, false, estimate.chunk));
        let memory = self.shared_memory(placement, estimate, context);
        if memory.total_bytes() <= working_set.min(free) {
            let (division, experts_on_disk) = (None, false);
            return Some(GpuPlan { gpu: self, placement, memory, division, experts_on_disk });
        }
        let limit = match free < working_set || self.device == Device::Cuda {
            true => format!("{} is free", format_bytes(free.min(working_set))),
            false => format!("its recommended working set is {}", format_bytes(working_set)),
        };
        let reason = format!("{}, and {limit}.", self.need(memory, context));
        findings.add(self.give_up(Code::MemoryShort, reason, &take_less(self.device)));
        None
    }

    /// Takes the fastest placement that fits. The host needs memory only for the weights that stay with it.
    fn in_its_own_memory(
        self,
        estimate: &MemoryEstimate,
        context: usize,
        host_free: Option<u64>,
        findings: &Findings,
    ) -> Option<GpuPlan> {
        let (free, placements) = (self.working_set, Placement::all(&*self.backend, estimate.weights));
        let on_gpu = |placement: &Placement, context| placement.memory(&*self.backend, estimate, context);
        let leanest_whole = placements.iter().rfind(|it| it.split(estimate.weights).is_none()).expect("there is one");
        let whole = on_gpu(leanest_whole, context);
        let shortage = format!("{}, and the GPU has {} free.", self.need(whole, context), format_bytes(free));
        let Some(placement) = self.fastest_placement(estimate, context) else {
            let least = format_bytes(on_gpu(&placements[placements.len() - 1], context).total_bytes());
            let reason = format!("{shortage} Its first layer alone needs {least}.");
            findings.add(self.give_up(Code::MemoryShort, reason, &take_less(self.device)));
            return None;
        };

        let host_share = MemoryEstimate { gpu_share: Some(placement.boundary), ..*estimate };
        let host_shortage = host_free.and_then(|free| host_share.shortage(context, free));
        let experts_on_disk = host_shortage.is_some();
        let division = divide(placement, estimate.weights, on_gpu(&placement, context), host_share.at(context));
        if let Some(on_cpu) = division.on_cpu() {
            let prompts = self.how_prompts_are_read(placement, estimate.weights);
            let message = format!("{shortage} So the CPU runs {on_cpu}, and the GPU the rest.{prompts}");
            let mut shorter = (SHORTEST_ADVISED.ilog2()..=context.ilog2()).rev().map(|power| 1 << power);
            let hint = match shorter.find(|&context| on_gpu(leanest_whole, context).total_bytes() <= free) {
                Some(fits) => format!("All of it would fit with {}.", HintPhrase::ContextOf(fits)),
                None => format!(
                    "It is much faster if all of it fits: free {} on the GPU, or choose a smaller quantization.",
                    format_bytes(whole.total_bytes() - free)
                ),
            };
            findings.add(Diagnostic::new(Code::DeviceFallback, self.device.to_string(), message, hint));
        }
        if let Some(shortage) = host_shortage {
            findings.add(shortage);
        }

        let (mut memory, gpu) = (division.host_memory, division.gpu_memory);
        memory.weights_bytes += gpu.weights_bytes;
        memory.cache_bytes = memory.cache_bytes.saturating_add(gpu.cache_bytes);
        memory.working_bytes += gpu.working_bytes;
        Some(GpuPlan { gpu: self, placement, memory, division: Some(division), experts_on_disk })
    }

    /// A sentence on whether the host's layers and experts are streamed. It is empty if the host has none.
    fn how_prompts_are_read(&self, placement: Placement, weights: &Weights) -> String {
        let slab = match placement.slab_bytes(weights) {
            0 => return String::new(),
            bytes => format_bytes(bytes),
        };
        if placement.boundary.streams {
            format!(
                " A prompt of {MIN_STREAMED_ROWS} tokens or more is faster, because the CPU's layers and experts are \
                 then streamed through a slab of {slab} on the GPU."
            )
        } else if self.backend.may_stream() {
            format!(
                " Prompts are read at the CPU's speed too, because the GPU has no room for a slab of {slab} to stream \
                 the CPU's weights through."
            )
        } else {
            " Prompts are read at the CPU's speed too, because the slab for streaming its weights is turned off.".into()
        }
    }

    fn need(&self, memory: Memory, context: usize) -> String {
        let (needed, cache) = (format_bytes(memory.total_bytes()), format_bytes(memory.cache_bytes));
        format!("On {} the model needs {needed}, with {cache} for {context} tokens", name(self.device))
    }

    fn give_up(&self, refusal: Code, reason: String, hint: &str) -> Diagnostic {
        messages::give_up(self.device, self.named, refusal, reason, hint)
    }
}

impl GpuPlan {
    /// Compiles the kernels, checks them against the reference, and takes the model's memory.
    pub fn if_it_works(
        self,
        weights: &Weights,
        context: usize,
        cancelled: &dyn Fn() -> bool,
        findings: &Findings,
    ) -> Option<Self> {
        let OpenGpu { backend: gpu, device, .. } = &self.gpu;
        let (api, workload) = (name(*device), self.placement.workload(weights));
        let machine = device_errors::machine(&gpu.info().name);
        let no_room = |error: Error| {
            let reason =
                format!("{api} could not hold the weights and a cache of {context} tokens: {error} ({machine}).");
            self.gpu.give_up(Code::MemoryShort, reason, &take_less(*device))
        };
        let unfit = |error: Error| {
            if error.lacks_compiler() {
                let (refusal, reason, hint) = messages::cannot_open(*device, &error);
                return self.gpu.give_up(refusal, reason, &hint);
            }
            let reason = format!("{api} failed its check: {error} ({machine}).");
            self.gpu.give_up(Code::DeviceUnavailable, reason, &messages::after_failed_check(*device))
        };
        let prepared = workload.clone().with_updates(&weights.embedding, |workload| gpu.prepare(workload, cancelled));
        let prepared = prepared.map_err(|error| if error.is_out_of_memory() { no_room(error) } else { unfit(error) });
        let Placement { boundary, chunk, .. } = self.placement;
        let caches: Vec<_> = state::gpu_caches(&weights.layers[..boundary.layers], context, chunk).collect();
        let reserved = prepared.and_then(|it| gpu.reserve(&caches).map(|()| it).map_err(no_room));
        for fallback in reserved.map_err(|diagnostic| findings.add(diagnostic)).ok()? {
            // A fault must not be lost among kernels that only declined.
            let cause = if fallback.declined { "declined" } else { "" };
            findings.add_for(cause, kernel_fallback(*device, fallback, &gpu.info().name));
        }
        Some(self)
    }

    /// Changes a report for the CPU into the report for this GPU.
    pub fn describe(&self, report: &mut LoadReport) {
        (report.device, report.instruction_set) = (self.gpu.device, self.gpu.backend.info().name.clone());
        (report.memory, report.division, report.experts_on_disk) = (self.memory, self.division, self.experts_on_disk);
    }
}

fn divide(placement: Placement, weights: &Weights, on_gpu: Memory, on_host: Memory) -> Division {
    let (mut division, boundary) = (Division::default(), placement.boundary);
    (division.gpu_memory, division.host_memory) = (on_gpu, on_host);
    let without_experts = &weights.layers[boundary.expert_layers..boundary.layers];
    division.cpu_expert_layers = without_experts.iter().filter(|layer| layer.experts.is_some()).count();
    (division.cpu_layers, division.cpu_output) = (weights.layers.len() - boundary.layers, !boundary.output);
    division.slab_bytes = if boundary.streams { placement.slab_bytes(weights) } else { 0 };
    division
}
