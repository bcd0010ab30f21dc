//! The part of cuBLAS that multiplies matrices, which are column-major.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use half::{bf16, f16};

use super::streams::{Work, forbid_in_capture, submit};
use super::{Code, Handle, Handles, Out, Outcome, Status, complain, in_context, require};
use crate::machine::global::{self, WINDOW_BITS};
use crate::settings::SETTINGS;

struct Blas {
    stream: AtomicUsize,
}

static HANDLES: Handles<Blas> = Handles::new();

const F32: u32 = 0;
const F16: u32 = 2;
const BF16: u32 = 14;
const COMPUTE_32F: u32 = 68;

/// Runs a call, and gives its `cublasStatus_t`.
fn blas(call: impl FnOnce() -> Outcome) -> Code {
    let statuses = [
        (Status::NotInitialized, 1),
        (Status::InvalidContext, 1),
        (Status::InvalidHandle, 1),
        (Status::InvalidValue, 7),
        (Status::NotSupported, 15),
    ];
    match in_context(call) {
        0 => 0,
        code => statuses.iter().find(|(status, _)| *status as Code == code).map_or(13, |(_, code)| *code),
    }
}

#[derive(Clone, Copy)]
struct Matrix {
    address: u64,
    format: u32,
    leading: usize,
    /// Whether the dimension that the product sums over (or for the output, its rows) is the contiguous one.
    along: bool,
}

#[derive(Clone)]
pub struct Product {
    matrices: [Matrix; 3],
    size: [usize; 3],
    alpha: f32,
    beta: f32,
}

impl Matrix {
    fn width(&self) -> usize {
        if self.format == F32 { 4 } else { 2 }
    }

    /// Calls `visit` with the bytes of each element of `count` vectors of `length`, in order.
    fn visit(&self, count: usize, length: usize, mut visit: impl FnMut(&mut [u8])) -> Result<(), String> {
        if count * length == 0 {
            return Ok(());
        }
        let (outer, inner) = if self.along { (self.leading, 1) } else { (1, self.leading) };
        let size = ((count - 1) * outer + (length - 1) * inner + 1) * self.width();
        let (_held, start) = global::range(self.address, size as u64)?;
        for index in (0..count).flat_map(|vector| (0..length).map(move |at| vector * outer + at * inner)) {
            // SAFETY: the element is in the range that was checked.
            visit(unsafe { std::slice::from_raw_parts_mut(start.add(index * self.width()), self.width()) });
        }
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> f32 {
        match self.format {
            F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            BF16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            _ => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }

    fn vectors(&self, count: usize, length: usize) -> Result<Vec<f32>, String> {
        let mut values = Vec::new();
        self.visit(count, length, |bytes| values.push(self.decode(bytes))).map(|()| values)
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let sums = a.iter().zip(b).fold([0.0; 16], |sums, (a, b)| std::array::from_fn(|at| sums[at] + a[at] * b[at]));
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

impl Product {
    pub fn run(&self, unsettled: &mut BTreeSet<u64>) -> Result<(), (Status, String)> {
        let ([a, b, c], [m, n, k]) = (self.matrices, self.size);
        let fault = |name| move |cause| (Status::IllegalAddress, format!("cublasGemmEx, matrix {name}: {cause}"));
        let (rows, columns) = (a.vectors(m, k).map_err(fault("A"))?, b.vectors(n, k).map_err(fault("B"))?);
        unsettled.insert(c.address >> WINDOW_BITS);
        let mut index = 0;
        let store = |bytes: &mut [u8]| {
            let old = if self.beta == 0.0 { 0.0 } else { self.beta * c.decode(bytes) };
            let value = self.alpha * dot(&rows[index % m * k..][..k], &columns[index / m * k..][..k]) + old;
            match c.format {
                F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                _ => bytes.copy_from_slice(&value.to_le_bytes()),
            }
            index += 1;
        };
        c.visit(n, m, store).map_err(fault("C"))
    }
}

/// Gives the major version, the minor version or the patch level. They are those of the driver.
#[unsafe(no_mangle)]
extern "C" fn cublasGetProperty(which: u32, value: Out<u32>) -> Code {
    let version = [SETTINGS.driver_version / 1000, SETTINGS.driver_version % 1000 / 10, 0];
    match version.get(which as usize).map(|&part| value.give(part)) {
        Some(Ok(())) => 0,
        _ => 7,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: Out<Handle>) -> Code {
    blas(|| forbid_in_capture("cublasCreate").and_then(|()| handle.give(HANDLES.add(Blas { stream: 0.into() }))))
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> Code {
    blas(|| forbid_in_capture("cublasDestroy").and_then(|()| HANDLES.remove(handle).map(drop)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> Code {
    blas(|| HANDLES.get(handle).map(|blas| blas.stream.store(stream, Relaxed)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetWorkspace_v2(handle: Handle, address: u64, size: u64) -> Code {
    blas(|| {
        HANDLES.get(handle)?;
        let valid = size == 0 || address.is_multiple_of(256) && global::range(address, size).is_ok();
        require(valid, "a workspace must be device memory, aligned to 256 bytes")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, mode: u32) -> Code {
    // 16 is the flag DISALLOW_REDUCED_PRECISION_REDUCTION.
    blas(|| HANDLES.get(handle).and_then(|_| require(mode & !16 <= 3, "unknown math mode")))
}

#[rustfmt::skip]
#[unsafe(no_mangle)]
extern "C" fn cublasGemmEx(
    handle: Handle, transpose_a: u32, transpose_b: u32, m: i32, n: i32, k: i32,
    alpha: &f32, a: u64, a_format: u32, lda: i32, b: u64, b_format: u32, ldb: i32,
    beta: &f32, c: u64, c_format: u32, ldc: i32, compute: u32, algorithm: i32,
) -> Code {
    blas(|| {
        let stream = HANDLES.get(handle)?.stream.load(Relaxed);
        require(transpose_a <= 2 && transpose_b <= 2 && m.min(n).min(k) >= 0, "cublasGemmEx: a bad operation or size")?;
        let matrix = |address: u64, format, leading: i32, along, count, length| {
            let matrix = Matrix { address, format, leading: leading as usize, along };
            require(leading >= 1.max(if along { length } else { count }), "cublasGemmEx: a leading dimension is short")?;
            require(address.is_multiple_of(matrix.width() as u64), "cublasGemmEx: a matrix is misaligned").map(|()| matrix)
        };
        let matrices = [
            matrix(a, a_format, lda, transpose_a != 0, m, k)?,
            matrix(b, b_format, ldb, transpose_b == 0, n, k)?,
            matrix(c, c_format, ldc, true, n, m)?,
        ];
        let inputs = a_format == b_format && (matches!(a_format, F32 | F16) || a_format == BF16 && SETTINGS.capability >= 80);
        if !(inputs && [F32, a_format].contains(&c_format) && compute == COMPUTE_32F && matches!(algorithm, -1 | 99)) {
            return Err(complain(Status::NotSupported, "cublasGemmEx: these types or this algorithm are not supported"));
        }
        let size = [m, n, k].map(|extent| extent as usize);
        submit(stream, Work::Product(Product { matrices, size, alpha: *alpha, beta: *beta }))
    })
}
