//! What depends on the kind of GPU, and on other threads that use it.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use cudarc::driver::{result, sys};

use super::libraries::{is_child, run_again};
use super::unchecked;
use crate::backend::GpuBackend;
use crate::backend::cuda::queue::CAPTURE;

const MIB: u64 = 1 << 20;

#[test]
#[ignore = "needs the simulator"]
fn an_integrated_gpu_has_the_hosts_available_memory_and_a_gb10_spins() {
    let cuda = unchecked();
    if !cuda.info().name.contains("simulator") {
        return;
    }
    if !is_child() {
        for capability in ["90", "121"] {
            run_again(&[("SCONCE_SIMULATE", capability.as_ref()), ("SCONCE_SIMULATE_MEMORY_MIB", "16".as_ref())]);
        }
        return;
    }
    let is_gb10 = cuda.stream().device.capability == 121;
    let mut flags = 0;
    // SAFETY: the call writes one integer.
    unsafe { sys::cuCtxGetFlags(&mut flags) }.result().unwrap();
    assert_eq!(flags == sys::CUctx_flags::CU_CTX_SCHED_SPIN as u32, is_gb10);
    // The driver reports as little as it would if the page cache had the rest.
    assert!(result::mem_get_info().unwrap().0 as u64 <= 16 * MIB);
    assert_eq!([cuda.info().unified_memory, cuda.info().working_set > 64 * MIB], [is_gb10; 2]);
    #[cfg(not(target_os = "macos"))]
    assert_eq!(crate::cuda_memory(&Default::default()) == Some(crate::CudaMemory::Unified), is_gb10);
}

/// The picker opens a back end and drops it on a thread of its own, while the chat may be capturing a graph.
#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_back_end_frees_nothing_during_another_threads_capture() {
    let cuda = unchecked();
    let capture = CAPTURE.lock();
    let (dropped, news) = channel();
    std::thread::spawn(move || {
        drop(cuda);
        dropped.send(()).unwrap();
    });
    assert_eq!(news.recv_timeout(Duration::from_millis(200)), Err(RecvTimeoutError::Timeout));
    drop(capture);
    news.recv().unwrap();
}
