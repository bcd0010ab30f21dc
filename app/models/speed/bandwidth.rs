//! Measures how fast the CPU's threads read memory, which bounds the speed of decoding.

use std::hint::black_box;
use std::thread;
use std::time::Instant;

use crate::memory;

/// The bytes that all threads read in a pass. They must be several times the last-level cache.
const LEAST_BYTES: usize = 192 << 20;
const BYTES_FOR_EACH_THREAD: usize = 16 << 20;
/// The fastest pass counts, since other programs only ever slow one down.
const PASSES: usize = 5;

/// Returns the bytes that `threads` read in a second, unless there is no memory to spare for finding out.
pub fn measure(threads: usize) -> Option<f64> {
    let total = LEAST_BYTES.max(threads * BYTES_FOR_EACH_THREAD);
    if memory::available().is_some_and(|free| free < 2 * total as u64) {
        return None;
    }
    let mut buffers = vec![Vec::new(); threads];
    in_parallel(&mut buffers, |buffer| fill(buffer, total / threads))?;
    let bytes: usize = buffers.iter().map(Vec::len).sum();
    let mut fastest = f64::INFINITY;
    for _ in 0..PASSES {
        let start = Instant::now();
        in_parallel(&mut buffers, |buffer| read(buffer))?;
        fastest = fastest.min(start.elapsed().as_secs_f64());
    }
    Some(bytes as f64 / fastest)
}

/// Writes every page, because pages that were never written all share one page of zeros.
fn fill(buffer: &mut Vec<u8>, bytes: usize) -> bool {
    let block = [1; 1 << 16];
    if buffer.try_reserve_exact(bytes).is_err() {
        return false;
    }
    for _ in 0..bytes / block.len() {
        buffer.extend_from_slice(&block);
    }
    true
}

/// Reads a buffer by comparing its halves. That is the C library's `memcmp`, which is vectorized in every build.
fn read(buffer: &[u8]) -> bool {
    let (front, back) = black_box(buffer).split_at(buffer.len() / 2);
    front == back
}

/// Runs `work` on each buffer in a thread of its own. Returns `None` if a thread cannot start or its work fails.
fn in_parallel(buffers: &mut [Vec<u8>], work: impl Fn(&mut Vec<u8>) -> bool + Sync) -> Option<()> {
    thread::scope(|scope| {
        let start = |buffer| thread::Builder::new().spawn_scoped(scope, || work(buffer)).ok();
        let threads: Vec<_> = buffers.iter_mut().map(start).collect::<Option<_>>()?;
        threads.into_iter().all(|thread| thread.join().unwrap_or(false)).then_some(())
    })
}
