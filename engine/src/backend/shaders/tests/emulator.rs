//! A driver that runs the shaders' own text on the CPU, compiled as C++.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use super::{all_dequantizers, candle_stand_in};
use crate::backend::metal::CandleKernel;
use crate::backend::shaders::arguments::declarations;
use crate::backend::shaders::source::WORDS;
use crate::backend::shaders::{Binding, COMMON, Dequantizer, Driver, Kernel, Launch, Shader, WEIGHTS};
use crate::backend::{DeviceInfo, Error, Result};
use crate::weights::Bytes;

/// A pointer and a length, laid out as `Binding` in `threads.cpp`.
#[repr(C)]
struct Extent(*mut u8, usize);

type Emulate = unsafe extern "C" fn(
    *const c_char,
    *const c_char,
    *const c_char,
    *const Extent,
    usize,
    *const usize,
    usize,
) -> *const c_char;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<Emulate>;
}

fn shaders_header() -> String {
    let files: BTreeSet<_> = Shader::ALL.iter().map(|shader| shader.file()).collect();
    let files: String = files.into_iter().map(|(name, text)| format!("#line 1 \"{name}\"\n{text}")).collect();
    let list = |names: BTreeSet<&str>| names.into_iter().map(|name| format!(" EACH({name})")).collect::<String>();
    let kernels = list(Shader::ALL.iter().map(|shader| shader.name()).collect());
    let dequantizers = list(all_dequantizers().map(Dequantizer::name).collect());
    let dots = list(all_dequantizers().filter_map(|it| it.by_words()?.word_dot()).collect());
    let lists = format!(
        "#define KERNELS(EACH){kernels}\n#define DEQUANTIZERS(EACH){dequantizers}\n#define WORD_DOTS(EACH){dots}\n"
    );
    [&declarations(), COMMON, WEIGHTS[0], WORDS, WEIGHTS[1], &files, &lists].concat()
}

static EMULATE: LazyLock<Emulate> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let texts = [include_str!("metal.h"), include_str!("threads.cpp"), &shaders_header()];
    for (name, text) in ["metal.h", "threads.cpp", "shaders.h"].into_iter().zip(texts) {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    // Metal is C++14 without doubles.
    let compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()))
        .args(["-std=c++14", "-pedantic-errors", "-Werror=double-promotion", "-Wno-attributes", "-O2", "-shared"])
        .args(["-fPIC", "-fno-semantic-interposition", "threads.cpp", "-o", "shaders.so"])
        .current_dir(&folder)
        .output()
        .expect("the shaders' tests need a C++ compiler");
    assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));

    const BIND_NOW: c_int = 2;
    let path = CString::new(folder.path().join("shaders.so").into_os_string().into_encoded_bytes()).unwrap();
    // SAFETY: the library was just built from `threads.cpp`, where `emulate` has this type. It is never unloaded.
    unsafe {
        let library = dlopen(path.as_ptr(), BIND_NOW);
        assert!(!library.is_null(), "the compiled shaders do not load");
        dlsym(library, c"emulate".as_ptr()).unwrap()
    }
});

pub enum Buffer {
    /// Allocated memory, held as words so that it is aligned.
    Own(Mutex<Vec<u32>>),
    Wrapped(Bytes),
}

/// The bits that fill new buffers: NaN as an f32, and also as two f16.
const POISON: u32 = u32::MAX;

impl Buffer {
    pub fn with_bytes<T>(&self, work: impl FnOnce(&[u8]) -> T) -> T {
        match self {
            Self::Own(words) => work(bytemuck::cast_slice(&words.lock().unwrap())),
            Self::Wrapped(pages) => work(pages),
        }
    }

    pub fn change(&self, work: impl FnOnce(&mut [u8])) {
        let Self::Own(words) = self else { panic!("a mapped file is written") };
        work(bytemuck::cast_slice_mut(&mut words.lock().unwrap()));
    }
}

/// The emulator runs each launch at once.
pub struct Emulator(DeviceInfo);

impl Emulator {
    pub fn open() -> Result<Self> {
        Ok(Self(DeviceInfo {
            name: "the emulator".into(),
            working_set: u64::MAX,
            unified_memory: true,
            largest_buffer: 1 << 30,
            page: 16384,
            batch_work: usize::MAX / 2,
        }))
    }
}

fn extent(binding: &Binding<Buffer>) -> Extent {
    match binding {
        Binding::Words(words) => Extent(words.as_ptr().cast_mut().cast(), 4 * words.len()),
        Binding::Buffer(Buffer::Own(words), range) => {
            let mut words = words.lock().unwrap();
            assert!(range.end <= 4 * words.len());
            Extent(words.as_mut_ptr().cast::<u8>().wrapping_add(range.start), range.len())
        }
        Binding::Buffer(Buffer::Wrapped(pages), range) => Extent(pages[range.clone()].as_ptr().cast_mut(), range.len()),
    }
}

impl Driver for Emulator {
    type Buffer = Buffer;
    type Library = CandleKernel;

    const HAS_FAST_SHADERS: bool = true;

    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Buffer::Own(vec![POISON; bytes.div_ceil(4)].into()))
    }

    fn wrap(&self, pages: &Bytes) -> Result<Buffer> {
        Ok(Buffer::Wrapped(pages.clone()))
    }

    fn discard(&self, buffer: &Buffer) {
        buffer.change(|bytes| bytes.fill(POISON as u8));
    }

    fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        buffer.change(|all| all[offset..][..bytes.len()].copy_from_slice(bytes));
        Ok(())
    }

    fn read(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        buffer.with_bytes(|all| bytes.copy_from_slice(&all[offset..][..bytes.len()]));
        Ok(())
    }

    fn launch(&self, launch: &Launch<Buffer, CandleKernel>) -> Result<()> {
        let Kernel::Shader(shader, dequantizer) = launch.kernel else { return candle_stand_in::run(launch) };
        let names =
            [Some(shader.name()), dequantizer.map(Dequantizer::name), dequantizer.and_then(Dequantizer::word_dot)];
        let names = names.map(|name| CString::new(name.unwrap_or_default()).unwrap());
        let [name, dequantizer, dot] = names.each_ref().map(|name| name.as_ptr());
        let extents: Vec<_> = launch.bindings.iter().map(extent).collect();
        let (groups, threads) = (launch.groups.as_ptr(), launch.threads.iter().product());
        // SAFETY: the extents are alive, and the stand-in for Metal's pointers stays inside them. A fault is a literal.
        let found = unsafe {
            let found = EMULATE(name, dequantizer, dot, extents.as_ptr(), extents.len(), groups, threads);
            (!found.is_null()).then(|| CStr::from_ptr(found).to_string_lossy())
        };
        found.map_or(Ok(()), |found| Err(Error::failed(format!("{:?}: {found}", launch.kernel))))
    }

    fn commit(&self) {}

    fn catch_up(&self, _batches: usize) {}

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}
