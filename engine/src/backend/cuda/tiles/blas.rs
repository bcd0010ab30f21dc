//! Long dense steps: the matrix is dequantized to bf16, and cuBLAS multiplies it. Turing has no bf16, and cuBLAS could
//! not undo the scaling that f16 needs, so there our own kernel takes every step.

use std::ffi::{c_int, c_void};

use cudarc::cublas::result::{self, CublasError};
use cudarc::cublas::sys::{self, cublasOperation_t as Operation, cudaDataType_t as Type};

use super::kernels::{CUBLAS, DEQUANTIZE, DequantizeArgs, Matrices, Reader, TILE_ROWS, UNIT};
use super::{HalfInputs, PROBED_TOKENS};
use crate::backend::cuda::device::{CudaDevice, Handle};
use crate::backend::cuda::libraries::find_cublas;
use crate::backend::cuda::product::Destination;
use crate::backend::cuda::queue::CAPTURE;
use crate::backend::cuda::{Cuda, Grid, Group, Memory, Slots};
use crate::backend::shaders::arguments::{LANES, WIDE};
use crate::backend::{Error, Result};

/// The size of cuBLAS's workspace. NVIDIA recommends this for Hopper, which needs the most.
const WORKSPACE_BYTES: usize = 32 << 20;

pub struct Blas {
    handle: Handle<sys::cublasHandle_t>,
    device: &'static CudaDevice,
    workspace: Memory,
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _alone = CAPTURE.lock();
        // SAFETY: the handle is destroyed only here, and cuBLAS first waits for the whole GPU.
        let _ = self.device.bind().map(|()| unsafe { result::destroy_handle(self.handle.0) });
    }
}

/// Names the cuBLAS that long prompts would use, as in `cuBLAS 12.4.5`.
#[cfg_attr(target_os = "macos", expect(dead_code))]
pub fn describe_cublas() -> String {
    if !CudaDevice::first().is_ok_and(find_cublas) {
        return "no cuBLAS".into();
    }
    // The function is called directly, because cudarc would panic without it, and a stub's status fits no enum.
    type Property = unsafe extern "C" fn(c_int, &mut c_int) -> c_int;
    let property = |which| {
        let mut value = 0;
        // SAFETY: `Property` is the function's type in cublas_api.h.
        let status = unsafe { sys::culib().get::<Property>(b"cublasGetProperty").map(|ask| ask(which, &mut value)) };
        matches!(status, Ok(0)).then_some(value)
    };
    match [0, 1, 2].map(property) {
        [Some(major), Some(minor), Some(patch)] => format!("cuBLAS {major}.{minor}.{patch}"),
        _ => "cuBLAS of an unknown version".into(),
    }
}

fn refused(CublasError(status): CublasError) -> Error {
    match status {
        sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Error::OutOfMemory("cuBLAS ran out of memory".into()),
        _ => Error::failed(format!("cuBLAS failed with {status:?}")),
    }
}

fn pointer(memory: &Memory, byte: usize) -> *mut c_void {
    std::ptr::without_provenance_mut(memory.buffer.address as usize + byte)
}

/// From this many tokens on, cuBLAS makes up for the time that dequantizing takes. It gains most on the GPUs of data
/// centres, whose tensor cores are too fast for a kernel that also decodes.
fn long_step(device: &CudaDevice) -> usize {
    if matches!(device.capability, 80 | 90 | 100 | 103) { 256 } else { 1024 }
}

fn is_bf16(group: &Group) -> bool {
    Reader::of(group, &group.stacks[0]) == Reader::BF16
}

impl Cuda {
    pub(super) fn suits_blas(&self, slots: &Slots, group: &Group) -> bool {
        let device = self.stream().device;
        let least = match self.is_checking() {
            true => PROBED_TOKENS[PROBED_TOKENS.len() - 1],
            false if is_bf16(group) => long_step(device) / 2,
            false => long_step(device),
        };
        let is_dense = group.count == 1 && slots.chosen.is_none() && !group.first.transposed;
        is_dense && device.capability >= 80 && slots.tokens >= least
    }

    pub(super) fn may_take_blas(&self, groups: &[&Group]) -> bool {
        let may_read = |it: &&Group| is_bf16(it) || self.may_run(&Reader::of(it, &it.stacks[0]).program(&DEQUANTIZE));
        // cuBLAS is asked for last: leaving out either kernel would mend a probe, and the check blames the later one.
        if !(groups.iter().all(may_read) && self.may_run(&CUBLAS.program())) {
            return false;
        }
        if self.stream().plans_only() {
            return true;
        }
        if let Err(cause) = self.tiles.blas.get_or_init(|| self.start_blas().map_err(|error| error.to_string())) {
            self.decline(&CUBLAS, || format!("{cause}, so long prompts take a slower kernel"));
            return false;
        }
        true
    }

    fn start_blas(&self) -> Result<Blas> {
        if !find_cublas(self.stream().device) {
            return Err(Error::failed("cuBLAS, a library of the CUDA toolkit, was not found"));
        }
        // SAFETY: the function is only looked up. It is the newest of ours, and cudarc would panic without it.
        if unsafe { sys::culib().get::<*const c_void>(b"cublasSetWorkspace_v2") }.is_err() {
            return Err(Error::failed("the cuBLAS that was found is older than version 11"));
        }
        let (stream, workspace) = (self.stream().flushed()?, self.portable.allocate(WORKSPACE_BYTES)?);
        let handle = Handle(result::create_handle().map_err(refused)?);
        let blas = Blas { handle, device: self.stream().device, workspace };
        let exact_sums = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the stream and the workspace outlive the handle. The stream comes first: it resets the workspace.
        unsafe {
            result::set_stream(handle.0, stream.cast()).map_err(refused)?;
            let room = pointer(&blas.workspace, 0);
            sys::cublasSetWorkspace_v2(handle.0, room, WORKSPACE_BYTES).result().map_err(refused)?;
            sys::cublasSetMathMode(handle.0, exact_sums).result().map_err(refused)?;
        }
        Ok(blas)
    }

    pub(super) fn multiply_by_blas(&self, x: &HalfInputs, group: &Group, to: Destination) -> Result<()> {
        let (stack, outputs) = (&group.stacks[0], group.first.outputs());
        let stored = stack.layouts[0];
        if is_bf16(group) {
            self.gemm(x, pointer(&stack.planes[0], stored.code_start()), 0, outputs, to)?;
        } else {
            // The copies have about one size, so that the last is not too small to fill the GPU.
            let most = (self.tiles.copy_bytes / (2 * x.stride) / TILE_ROWS).max(1) * TILE_ROWS;
            let at_once = outputs.div_ceil(outputs.div_ceil(most)).next_multiple_of(TILE_ROWS).min(outputs);
            let (copy, warps_per_row) =
                (self.portable.scratch(2 * at_once * x.stride)?, x.stride.div_ceil(LANES * UNIT));
            for first_row in (0..outputs).step_by(at_once) {
                let (w, rows) = (Matrices::new(group, stack), at_once.min(outputs - first_row));
                let out = (&copy).into();
                let arguments = DequantizeArgs { w, stored, first_row, rows, warps_per_row, stride: x.stride, out };
                let grid = Grid::wide([(rows * warps_per_row).div_ceil(WIDE / LANES), 1, 1]);
                self.launch(Reader::of(group, stack).program(&DEQUANTIZE), grid, &arguments)?;
                self.gemm(x, pointer(&copy, 0), first_row, rows, to)?;
            }
        }
        if !stored.has_bias {
            return Ok(());
        }
        self.portable.add_repeated(to.rows.memory(), &group.added, to.added.unwrap_or(1.0))
    }

    /// Computes `count` outputs of each token, from `first` on. The rows of `weights` are as long as those of `x`.
    fn gemm(&self, x: &HalfInputs, weights: *const c_void, first: usize, count: usize, to: Destination) -> Result<()> {
        #[cfg(test)]
        if !self.note_launch(&CUBLAS.program()) {
            return Ok(());
        }
        if self.stream().plans_only() || self.stream().dry_run.borrow().is_some() {
            return Ok(());
        }
        let Some(Ok(blas)) = self.tiles.blas.get() else { unreachable!("the path was allowed") };
        let size =
            |size: usize| i32::try_from(size).map_err(|_| Error::failed("a size for cuBLAS takes more than 31 bits"));
        let (stride, (alpha, beta)) = (size(x.stride)?, to.added.map_or((1.0f32, 0.0f32), |scale| (scale, 1.0)));
        self.portable.before_launch(0)?;
        self.stream().flushed()?;
        // To cuBLAS, whose matrices lie column by column, this is `to = weightsᵀ · x`.
        // SAFETY: each buffer has the rows that are named here, and none is freed before the stream is idle.
        unsafe {
            result::gemm_ex(
                blas.handle.0,
                Operation::CUBLAS_OP_T,
                Operation::CUBLAS_OP_N,
                size(count)?,
                size(x.rows)?,
                stride,
                (&raw const alpha).cast(),
                weights,
                Type::CUDA_R_16BF,
                stride,
                pointer(&x.values, 0),
                Type::CUDA_R_16BF,
                stride,
                (&raw const beta).cast(),
                pointer(to.rows.memory(), 4 * first),
                Type::CUDA_R_32F,
                size(to.rows.width)?,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .map_err(refused)
    }
}
