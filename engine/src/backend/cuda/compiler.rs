//! Compiles a kernel's text to a function on the device, through NVRTC and a cache on disk.

use std::ffi::CString;
use std::path::Path;
use std::sync::{LazyLock, Mutex, Once};

use cudarc::driver::result::{function, module};
use cudarc::driver::sys::{CUfunction, CUfunction_attribute as Attribute, CUmodule};
use foldhash::fast::RandomState;
use hashbrown::HashMap;

use super::device::{CudaDevice, ErrorContext, Handle, version_name};
use super::kernel_cache::KernelCache;
use super::nvrtc::Nvrtc;
use super::program::{Entry, WANTS_CACHE};
use crate::backend::{CACHED_KERNELS, Error, Result};

pub type Function = Handle<CUfunction>;

/// The loaded functions, each with the dynamic shared memory that it may take so far. They stay loaded for the next
/// model.
type Loaded = HashMap<Entry, (Function, usize), RandomState>;
static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);

/// NVRTC's version and its target. Both are a part of a kernel's key.
type Toolchain = [usize; 2];

fn options([_, target]: Toolchain) -> [String; 3] {
    [format!("--gpu-architecture=sm_{target}"), "--std=c++17".into(), "-default-device".into()]
}

/// The toolchains whose kernels the cache holds for `device`, from the one that was last used.
fn recorded_toolchains(cache: &KernelCache, device: &CudaDevice) -> Vec<Toolchain> {
    let bytes = cache.read(("compiler", &device.name)).unwrap_or_default();
    bytes.chunks_exact(size_of::<Toolchain>()).map(bytemuck::pod_read_unaligned).collect()
}

pub struct Compiler {
    device: &'static CudaDevice,
    /// NVRTC, or the reason why only cached kernels can be loaded.
    nvrtc: Result<&'static Nvrtc>,
    /// NVRTC's own toolchain, or without NVRTC all that the cache has recorded. It is never empty.
    toolchains: Vec<Toolchain>,
    cache: Option<KernelCache>,
    recorded: Once,
}

impl Compiler {
    /// Fails if there is no NVRTC, unless the cache has kernels for this GPU.
    pub fn new(device: &'static CudaDevice, cache: Option<&Path>, nvrtc: Result<&'static Nvrtc>) -> Result<Self> {
        let cache = cache.map(KernelCache::new);
        let toolchains = match &nvrtc {
            Ok(nvrtc) => vec![[nvrtc.version, nvrtc.target]],
            Err(error) => {
                let recorded = cache.as_ref().map(|cache| recorded_toolchains(cache, device));
                recorded.filter(|it| !it.is_empty()).ok_or_else(|| error.clone())?
            }
        };
        Ok(Self { device, nvrtc, toolchains, cache, recorded: Once::new() })
    }

    /// Says where the kernels come from, for the GPU's name.
    pub fn name(&self) -> String {
        let [version, _] = self.toolchains[0];
        format!("NVRTC {}{}", version_name(version), if self.nvrtc.is_ok() { "" } else { CACHED_KERNELS })
    }

    /// Notes that the cache has a kernel of this NVRTC, so that it can be found once NVRTC is gone.
    fn record_toolchain(&self) {
        let (Some(cache), Ok(_)) = (&self.cache, &self.nvrtc) else { return };
        self.recorded.call_once(|| {
            let (own, mut all) = (self.toolchains[0], recorded_toolchains(cache, self.device));
            if all.first() != Some(&own) {
                all.retain(|it| *it != own);
                all.insert(0, own);
                // Without this file, the kernels are only found while NVRTC is there.
                let _ = cache.write(("compiler", &self.device.name), bytemuck::cast_slice(&all));
            }
        });
    }

    /// Returns the entry's function, and compiles it first if it is new.
    pub fn function(&self, entry: &Entry, shared_bytes: usize) -> Result<Function> {
        loop {
            if let Some((function, allowed)) = LOADED.lock().unwrap().get_mut(entry) {
                if shared_bytes > *allowed {
                    self.set(*function, Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)?;
                    *allowed = shared_bytes;
                }
                return Ok(*function);
            }
            self.load(entry)?;
        }
    }

    /// Compiles and loads the entries on all cores. An entry that fails is left for [`Self::function`] to report.
    pub fn load_all(&self, entries: Vec<Entry>, cancelled: &dyn Fn() -> bool) {
        let mut missing: Vec<Entry> = Vec::new();
        for entry in entries.into_iter().filter(|entry| !LOADED.lock().unwrap().contains_key(entry)) {
            if !entry.siblings().iter().any(|sibling| missing.contains(sibling)) {
                missing.push(entry);
            }
        }
        let helpers = std::thread::available_parallelism().map_or(1, usize::from).min(missing.len()).saturating_sub(1);
        let missing = Mutex::new(missing);
        let load_next = || {
            let next = missing.lock().unwrap().pop();
            next.map(|entry| self.load(&entry)).is_some()
        };
        std::thread::scope(|scope| {
            for _ in 0..helpers {
                // If a thread cannot be started, the calling thread does its share.
                let _ = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, || while load_next() {});
            }
            while !cancelled() && load_next() {}
            missing.lock().unwrap().clear();
        });
    }

    fn set(&self, function: Function, attribute: Attribute, value: usize) -> Result<()> {
        self.device.bind()?;
        // SAFETY: the function's module is never unloaded.
        unsafe { function::set_function_attribute(function.0, attribute, value as i32) }.context("setting up a kernel")
    }

    fn load(&self, entry: &Entry) -> Result<()> {
        self.device.bind()?;
        let module = self.module(entry)?;
        for sibling in entry.siblings() {
            let name = CString::new(sibling.name()).expect("a name has no NUL");
            // SAFETY: the module was just loaded.
            let function = Handle(unsafe { module::get_function(module, name) }.context("finding a kernel")?);
            // Kernels share a multiprocessor only if they divide its memory between cache and shared memory alike.
            if !matches!(&sibling, Entry::Fast(program) if program.settings.contains(&WANTS_CACHE)) {
                self.set(function, Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            }
            LOADED.lock().unwrap().entry(sibling).or_insert((function, 0));
        }
        Ok(())
    }

    fn module(&self, entry: &Entry) -> Result<CUmodule> {
        // SAFETY: an image is NVRTC's own output, and one from the cache has passed its checksum.
        let load = |image: &[u8]| unsafe { module::load_data(image.as_ptr().cast()) }.context("loading a kernel");
        let text = entry.text();
        let key_of = |toolchain: Toolchain| (&text, options(toolchain), toolchain[0], &self.device.name);
        let cached = |toolchain: &Toolchain| load(&self.cache.as_ref()?.read(key_of(*toolchain))?).ok();
        if let Some(module) = self.toolchains.iter().find_map(cached) {
            self.record_toolchain();
            return Ok(module);
        }
        let nvrtc = self.nvrtc.clone().map_err(|reason| {
            Error::NoCompiler(format!("the kernel {} is not in the cache, and {reason}", entry.name()))
        })?;
        let toolchain = self.toolchains[0];
        #[cfg(test)]
        if let Some(file) = self.cache.as_ref().map(|cache| cache.file(key_of(toolchain))) {
            // Tests keep the text, for use with nvcc, ptxas and cuobjdump.
            let _ =
                std::fs::create_dir_all(file.with_file_name("")).and(std::fs::write(file.with_extension("cu"), &text));
        }
        // Machine code runs on a driver that is a little older than NVRTC, and PTX on a GPU that is newer.
        let [machine_code, ptx] = nvrtc.compile(&text, &options(toolchain))?;
        let (module, image) =
            load(&machine_code).map(|it| (it, machine_code)).or_else(|_| load(&ptx).map(|it| (it, ptx)))?;
        if let Some(cache) = &self.cache {
            // A failure to write the cache only makes the next load take longer.
            let _ = cache.write(key_of(toolchain), &image);
            self.record_toolchain();
            // The cache is pruned only when it grows, and so never while a lost kernel could not be compiled again.
            static PRUNED: Once = Once::new();
            PRUNED.call_once(|| cache.prune());
        }
        Ok(module)
    }
}
