//! NVRTC, NVIDIA's run-time compiler. cudarc's binding is not used, because it keeps the first library of that name
//! even if that is a stub or does not fit the driver, and a copy that fits could then never be used.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;

use super::device::{CudaDevice, OLDEST_DRIVER, stub, version_name};
use super::libraries;
use crate::backend::shaders::first_error;
use crate::backend::{Error, Result};

// The types of nvrtc.h's functions. Each returns a status, which is zero for success.
type Program = *mut c_void;
type Texts = *const *const c_char;
type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
type GetIntegers = unsafe extern "C" fn(*mut c_int) -> c_int;
type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

/// The names under which the system may know NVRTC.
const NAMES: &[&str] = match cfg!(windows) {
    true => &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"],
    false => &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"],
};

pub struct Nvrtc {
    library: Library,
    /// The version, in the form of [`CudaDevice::driver`].
    pub version: usize,
    /// The latest capability that this version compiles for, up to the GPU's.
    pub target: usize,
}

fn require_success(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::failed(format!("NVRTC failed with status {status}"))) }
}

impl Nvrtc {
    /// Finds the first copy that fits the GPU and its driver. `downloads` may hold copies, each in a folder of its own.
    pub fn find(device: &CudaDevice, downloads: Option<&Path>) -> Result<&'static Self> {
        static FOUND: OnceLock<Nvrtc> = OnceLock::new();
        // A failure is not kept: the user may yet download NVRTC.
        if let Some(nvrtc) = FOUND.get() {
            return Ok(nvrtc);
        }
        let by_name =
            NAMES.iter().filter_map(|name| Some((PathBuf::from(name), Ok(libraries::open(Path::new(name)).ok()?))));
        let mut flaws = Vec::new();
        for (file, library) in by_name.chain(libraries::nvrtc_copies(device, downloads)) {
            match library.and_then(|library| Self::if_it_fits(library, device)) {
                Ok(nvrtc) => return Ok(FOUND.get_or_init(|| nvrtc)),
                Err(flaw) => flaws.push(format!("{}: {flaw}", file.display())),
            }
        }
        Err(Error::NoCompiler(match flaws.is_empty() {
            true => "NVRTC, NVIDIA's library that compiles the kernels, was not found".into(),
            false => format!("no copy of NVRTC works ({})", flaws.join("; ")),
        }))
    }

    pub fn if_it_fits(library: Library, device: &CudaDevice) -> Result<Self> {
        let mut nvrtc = Self { library, version: 0, target: 0 };
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the type is the function's, and the call writes two integers.
        if unsafe { nvrtc.function::<Version>("nvrtcVersion")?(&mut major, &mut minor) } != 0 {
            return Err(stub("NVRTC"));
        }
        nvrtc.version = (1000 * major + 10 * minor) as usize;
        let fits_the_driver = (OLDEST_DRIVER / 1000..=device.driver / 1000).contains(&(major as usize));
        let targets = if fits_the_driver { nvrtc.targets()? } else { Vec::new() };
        let Some(target) = targets.into_iter().filter(|&target| target <= device.capability).max() else {
            let (version, driver) = (version_name(nvrtc.version), version_name(device.driver));
            return Err(Error::failed(format!(
                "NVRTC {version} does not fit the {} and a driver for CUDA {driver}",
                device.name
            )));
        };
        Ok(Self { target, ..nvrtc })
    }

    /// # Safety
    ///
    /// `F` must be the function's type, and the function must not be called once `self` is dropped.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let function = unsafe { self.library.get::<F>(name.as_bytes()) };
        function.map(|it| *it).map_err(|_| Error::failed(format!("the NVRTC that was found lacks {name}")))
    }

    fn targets(&self) -> Result<Vec<usize>> {
        // SAFETY: the types are the functions'. The second writes as many integers as the first has counted.
        unsafe {
            let mut count = 0;
            require_success(self.function::<GetIntegers>("nvrtcGetNumSupportedArchs")?(&mut count))?;
            let mut targets = vec![0; count as usize];
            require_success(self.function::<GetIntegers>("nvrtcGetSupportedArchs")?(targets.as_mut_ptr()))?;
            Ok(targets.into_iter().map(|target| target as usize).collect())
        }
    }

    /// Returns the machine code and the PTX of `text`.
    pub fn compile(&self, text: &str, options: &[String]) -> Result<[Vec<u8>; 2]> {
        let terminated = |text: &str| CString::new(text).expect("a kernel's text and its options have no NUL");
        let text = terminated(text);
        let options: Vec<_> = options.iter().map(|option| terminated(option)).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the types are the functions'. The texts outlive the program, which lives until the last call, and each
        // output gets the room that NVRTC asked for.
        unsafe {
            let create = self.function::<Create>("nvrtcCreateProgram")?;
            let compile = self.function::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.function::<Destroy>("nvrtcDestroyProgram")?;
            let mut program = null_mut();
            require_success(create(&mut program, text.as_ptr(), null(), 0, null(), null()))?;
            let output = |kind: &str| -> Result<Vec<u8>> {
                let mut size = 0;
                require_success(self.function::<GetSize>(&format!("nvrtcGet{kind}Size"))?(program, &mut size))?;
                let mut bytes = vec![0; size];
                require_success(self.function::<GetBytes>(&format!("nvrtcGet{kind}"))?(program, bytes.as_mut_ptr()))?;
                Ok(bytes)
            };
            let images = match require_success(compile(program, options.len() as c_int, options.as_ptr())) {
                Ok(()) => output("CUBIN").and_then(|machine_code| Ok([machine_code, output("PTX")?])),
                Err(error) => {
                    let log = output("ProgramLog").unwrap_or_default();
                    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                    Err(Error::failed(format!("{error}: {}", first_error(&log))))
                }
            };
            destroy(&mut program);
            images
        }
    }
}
