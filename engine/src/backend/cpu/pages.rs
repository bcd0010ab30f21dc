//! Gives pages of anonymous memory back to the system.

use std::ops::Range;

use memmap2::MmapMut;

/// This is a multiple of every system's page size.
const PAGES: usize = 64 << 10;

/// Frees the pages that lie wholly within `bytes` of `memory`, which must be anonymous. They then read as zeros.
pub fn release(memory: &mut MmapMut, bytes: Range<usize>) {
    let pages = whole_pages(&mut memory[bytes]);
    if pages.is_empty() {
        return;
    }
    // SAFETY: these are whole pages of a private anonymous mapping, and they are borrowed exclusively.
    unsafe { if cfg!(target_os = "linux") { discard(pages) } else { replace(pages) } }
}

fn whole_pages(bytes: &mut [u8]) -> &mut [u8] {
    let address = bytes.as_ptr().addr();
    let skipped = (address.next_multiple_of(PAGES) - address).min(bytes.len());
    let length = (bytes.len() - skipped) / PAGES * PAGES;
    &mut bytes[skipped..skipped + length]
}

/// Only Linux frees pages on this advice. macOS marks them as inactive, and keeps their contents.
///
/// # Safety
///
/// `pages` must be whole pages of a private anonymous mapping.
unsafe fn discard(pages: &mut [u8]) {
    // SAFETY: the pages turn to zeros, which is a write of valid values. If the system declines, they stay as they are.
    unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_DONTNEED) };
}

/// Maps fresh pages over the old ones, which frees those on any Unix.
///
/// # Safety
///
/// `pages` must be whole pages of a private anonymous mapping.
unsafe fn replace(pages: &mut [u8]) {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED);
    // SAFETY: the new pages have the address, the access and the kind of the old ones, so to their owner this is a write
    // of zeros, and it unmaps them with the rest.
    let address = unsafe { libc::mmap(pages.as_mut_ptr().cast(), pages.len(), access, kind, -1, 0) };
    // POSIX lets a failure leave the range unmapped, so the memory must not be used after one.
    assert!(address != libc::MAP_FAILED, "the system refused to replace pages: {}", std::io::Error::last_os_error());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_resident_page(pages: &mut [u8]) -> bool {
        let mut flags = vec![0u8; pages.len() / 4096];
        // SAFETY: the range is mapped, and there is a flag for each page, since none is smaller than 4 KiB.
        assert_eq!(unsafe { libc::mincore(pages.as_mut_ptr().cast(), pages.len(), flags.as_mut_ptr().cast()) }, 0);
        flags.iter().any(|flag| flag & 1 == 1)
    }

    #[test]
    fn released_pages_leave_the_memory_and_their_neighbours_stay() {
        let bytes = 100..5 * PAGES + 100;
        for by_replacing in [false, true] {
            let mut memory = MmapMut::map_anon(6 * PAGES).unwrap();
            memory.fill(7);
            assert!(has_resident_page(whole_pages(&mut memory[bytes.clone()])));
            if by_replacing {
                // SAFETY: they are whole pages of an anonymous mapping.
                unsafe { replace(whole_pages(&mut memory[bytes.clone()])) };
            } else {
                release(&mut memory, bytes.clone());
            }
            assert!(!has_resident_page(whole_pages(&mut memory[bytes.clone()])));
            assert!(memory[..bytes.start].iter().chain(&memory[bytes.end..]).all(|&byte| byte == 7));
            assert!(memory.iter().filter(|&&byte| byte == 0).count() >= 4 * PAGES);
            memory.fill(9);
        }
    }
}
