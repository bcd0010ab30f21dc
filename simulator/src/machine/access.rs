//! Loads, stores, atomics and asynchronous copies, with all their checks.

use super::global::{self, LOCAL_WINDOW, PARAMETER_WINDOW, SHARED_WINDOW, WINDOW_BITS, outside};
use super::races::Touch;
use super::registers::{LANES, Lanes, Mask, Operand, Registers, Value, each, first, has, lanes, mask_where};
use super::warp::Warp;
use super::{Block, Fault, Seen, fault, in_order};
use crate::api::Status;
use crate::instructions::{Access, Space, Type, Update, matrix};
use crate::ptx::SHARED_VARIABLE_BITS;

/// Where each lane's bytes are on the host. Idle lanes point at those of an active one.
struct Places {
    pointers: Lanes<*mut u8>,
    shared: Mask,
}

/// A `cp.async` that has not been waited for.
pub struct PendingCopy {
    lanes: Mask,
    offsets: Lanes<u32>,
    size: usize,
    /// How many groups each lane had committed before.
    groups: Lanes<u32>,
}

impl Block<'_> {
    fn addresses(registers: &Registers, base: Operand, access: Access) -> Lanes<u64> {
        let window = match access.space {
            Space::Shared => SHARED_WINDOW,
            Space::Local => LOCAL_WINDOW,
            _ => {
                let bases = registers.get::<u64>(base);
                return each(|lane| bases[lane].wrapping_add_signed(access.offset));
            }
        };
        let bases = registers.get::<u32>(base);
        each(|lane| window << WINDOW_BITS | u64::from(bases[lane].wrapping_add(access.offset as u32)))
    }

    /// Checks an access of `size` bytes, aligned as `access` needs, one variable or allocation at a time.
    fn locate(
        &mut self,
        warp: &Warp,
        addresses: &Lanes<u64>,
        mask: Mask,
        access: Access,
        size: u64,
        write: bool,
    ) -> Result<Places, Fault> {
        let alignment = u64::from(access.size());
        let misaligned = mask & mask_where(|lane| addresses[lane] & (alignment - 1) != 0);
        if misaligned != 0 {
            let cause = format!("misaligned: {alignment} bytes at {:#x}", addresses[first(misaligned)]);
            return Err(Fault { status: Status::MisalignedAddress, ..fault(misaligned, cause) });
        }
        let mut places = Places { pointers: [std::ptr::null_mut(); LANES], shared: 0 };
        let mut left = mask;
        while left != 0 {
            let address = addresses[first(left)];
            let window = address >> WINDOW_BITS;
            let mut stride = 0;
            let (start, limit, bytes, what) = match window {
                SHARED_WINDOW if matches!(access.space, Space::Shared | Space::Generic) => {
                    let index = (address as u32 >> SHARED_VARIABLE_BITS) as usize;
                    let Some(variable) = self.kernel.shared.get(index.wrapping_sub(1)) else {
                        return Err(fault(
                            left,
                            format!("out of bounds: {:#x} is in no shared variable", address as u32),
                        ));
                    };
                    let limit = variable.size.unwrap_or(self.launch.dynamic_shared);
                    let bytes = self.scratch.shared.as_mut_ptr().wrapping_add(variable.offset as usize);
                    (window << WINDOW_BITS | u64::from(variable.address), limit.into(), bytes, "a shared variable")
                }
                LOCAL_WINDOW if access.space != Space::Global => {
                    stride = self.kernel.local_size as usize;
                    let bytes = self.scratch.local.as_mut_ptr().wrapping_add(warp.index * LANES * stride);
                    (window << WINDOW_BITS, stride as u64, bytes, "local memory")
                }
                PARAMETER_WINDOW if access.space != Space::Global && !write => {
                    let bytes = &self.launch.parameters;
                    (window << WINDOW_BITS, bytes.len() as u64, bytes.as_ptr().cast_mut(), "the parameters")
                }
                _ => {
                    let seen = self.allocation(address).map_err(|cause| fault(left, cause))?;
                    seen.written |= write;
                    let (unsettled, found) = (seen.unsettled, &seen.allocation);
                    let region = (found.address, found.size, found.bytes, "an allocation");
                    if self.launch.overlaps {
                        let here = left & mask_where(|lane| addresses[lane] >> WINDOW_BITS == window);
                        check_overlap(here, warp.waited, access, write, unsettled)?;
                    }
                    region
                }
            };
            let offsets = each(|lane| addresses[lane].wrapping_sub(start));
            let ends = (limit + 1).saturating_sub(size);
            let inside = left & mask_where(|lane| offsets[lane] < ends);
            if !has(inside, first(left)) {
                return Err(fault(left, outside(size, offsets[first(left)] as i64, what, limit)));
            }
            let pointer = |lane: usize| bytes.wrapping_add(lane * stride).wrapping_add(offsets[lane] as usize);
            if left == mask {
                let idle = pointer(first(left));
                places.pointers = each(|lane| if has(inside, lane) { pointer(lane) } else { idle });
            } else {
                lanes(inside).for_each(|lane| places.pointers[lane] = pointer(lane));
            }
            places.shared |= if window == SHARED_WINDOW { inside } else { 0 };
            left &= !inside;
        }
        if let Some(profile) = &mut self.profile {
            profile.access(addresses, mask, size, write);
        }
        Ok(places)
    }

    fn allocation(&mut self, address: u64) -> Result<&mut Seen, String> {
        let window = address >> WINDOW_BITS;
        let index = self.seen.iter().position(|seen| seen.window == window).unwrap_or(self.seen.len());
        if index == self.seen.len() {
            let unsettled = self.unsettled.contains(&window);
            self.seen.push(Seen { window, allocation: global::find(address)?, unsettled, written: false });
        }
        Ok(&mut self.seen[index])
    }

    fn shared_offset(&self, pointer: *mut u8) -> usize {
        pointer.addr() - self.scratch.shared.as_ptr().addr()
    }

    #[inline(always)]
    fn touch(&mut self, touch: Touch, warp: &Warp, lane: usize, pointer: *mut u8, size: usize) -> Result<(), Fault> {
        let offset = self.shared_offset(pointer);
        self.scratch.races.touch(touch, warp.index, lane, offset, size).map_err(|cause| fault(1 << lane, cause))
    }

    fn locate_reads(
        &mut self,
        warp: &Warp,
        addresses: &Lanes<u64>,
        mask: Mask,
        access: Access,
    ) -> Result<Places, Fault> {
        let places = self.locate(warp, addresses, mask, access, access.size().into(), false)?;
        for lane in lanes(places.shared) {
            self.touch(Touch::Read, warp, lane, places.pointers[lane], access.size() as usize)?;
        }
        Ok(places)
    }

    pub fn load(
        &mut self,
        warp: &Warp,
        registers: &mut Registers,
        operands: &[Operand],
        mask: Mask,
        access: Access,
    ) -> Result<(), Fault> {
        let addresses = Self::addresses(registers, operands[access.count as usize], access);
        let places = self.locate_reads(warp, &addresses, mask, access)?;
        for (index, &output) in operands[..access.count as usize].iter().enumerate() {
            // SAFETY: `locate` checked the whole vector's bytes in every lane.
            unsafe { gather(registers, output, mask, access.element, index, |lane| places.pointers[lane]) };
        }
        Ok(())
    }

    /// A load from a fixed place in the kernel's parameters.
    pub fn load_parameter(&self, registers: &mut Registers, outputs: &[Operand], mask: Mask, access: Access) {
        let bytes = &self.launch.parameters[access.offset as usize..][..access.size() as usize];
        for (index, &output) in outputs.iter().enumerate().take(access.count as usize) {
            // SAFETY: the slice holds the whole vector.
            unsafe { gather(registers, output, mask, access.element, index, |_| bytes.as_ptr()) };
        }
    }

    pub fn store(
        &mut self,
        warp: &Warp,
        registers: &Registers,
        operands: &[Operand],
        mask: Mask,
        access: Access,
    ) -> Result<(), Fault> {
        let (size, width) = (access.size() as usize, access.element.bytes() as usize);
        let addresses = Self::addresses(registers, operands[0], access);
        let places = self.locate(warp, &addresses, mask, access, size as u64, true)?;
        let mut changed = 0;
        for (index, &input) in operands[1..].iter().enumerate() {
            // SAFETY: `locate` checked the whole vector's bytes in every lane.
            changed |= unsafe {
                match width {
                    1 => scatter::<u8>(registers.get(input), &places, mask, index),
                    2 => scatter::<u16>(registers.get(input), &places, mask, index),
                    4 => scatter::<u32>(registers.get(input), &places, mask, index),
                    _ => scatter::<u64>(registers.get(input), &places, mask, index),
                }
            };
        }
        for lane in lanes(places.shared) {
            let touch = if has(changed, lane) { Touch::Write } else { Touch::Rewrite };
            self.touch(touch, warp, lane, places.pointers[lane], size)?;
        }
        Ok(())
    }

    pub fn atomic(
        &mut self,
        warp: &Warp,
        registers: &mut Registers,
        operands: &[Operand],
        mask: Mask,
        access: Access,
        update: &Update,
    ) -> Result<(), Fault> {
        let size = access.size() as usize;
        let places =
            self.locate(warp, &Self::addresses(registers, operands[1], access), mask, access, size as u64, true)?;
        let (b, c) = (registers.get::<u64>(operands[2]), registers.get::<u64>(operands[operands.len() - 1]));
        let mut old = [0; LANES];
        for lane in in_order(LANES, self.backwards).filter(|&lane| has(mask, lane)) {
            if has(places.shared, lane) {
                self.touch(Touch::Atomic, warp, lane, places.pointers[lane], size)?;
            }
            // SAFETY: `locate` checked these bytes.
            let bytes = unsafe { std::slice::from_raw_parts_mut(places.pointers[lane], size) };
            old[lane] = bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
            bytes.copy_from_slice(&update(old[lane], b[lane], c[lane]).to_le_bytes()[..size]);
        }
        registers.set(operands[0], mask, old);
        Ok(())
    }

    /// `ldmatrix`: each eight lanes give the addresses of one matrix's rows.
    pub fn load_matrices(
        &mut self,
        warp: &Warp,
        registers: &mut Registers,
        operands: &[Operand],
        access: Access,
        transpose: bool,
    ) -> Result<(), Fault> {
        let (&base, outputs) = operands.split_last().expect("ldmatrix has an address");
        let givers = !0 >> (LANES - 8 * outputs.len());
        let places = self.locate_reads(warp, &Self::addresses(registers, base, access), givers, access)?;
        if places.shared != givers {
            return Err(fault(givers & !places.shared, "ldmatrix reads only shared memory"));
        }
        for (&output, rows) in outputs.iter().zip(places.pointers.chunks(8)) {
            // SAFETY: `locate` checked the sixteen bytes of each row.
            let fragment = each(|lane| unsafe { rows[lane / 4].cast::<u32>().add(lane % 4).read_unaligned() });
            registers.set(output, !0, if transpose { matrix::transposed(fragment) } else { fragment });
        }
        Ok(())
    }

    /// `cp.async`. The bytes move at once, but any use of them before the wait is a fault.
    pub fn copy(
        &mut self,
        warp: &mut Warp,
        registers: &Registers,
        operands: &[Operand],
        mask: Mask,
        to: Access,
        from: Access,
    ) -> Result<(), Fault> {
        let size = to.size() as usize;
        let (addresses, lengths) = (Self::addresses(registers, operands[1], from), registers.get::<u32>(operands[2]));
        let mut data = [[0; 16]; LANES];
        let mut left = mask & mask_where(|lane| lengths[lane] != 0);
        while left != 0 {
            let length = lengths[first(left)];
            if length as usize > size {
                return Err(fault(left, format!("cp.async of {size} bytes has a source of {length}")));
            }
            let alike = left & mask_where(|lane| lengths[lane] == length);
            let sources = self.locate(warp, &addresses, alike, from, length.into(), false)?;
            for lane in lanes(alike) {
                // SAFETY: `locate` checked that many bytes, which are at most sixteen.
                unsafe { sources.pointers[lane].copy_to_nonoverlapping(data[lane].as_mut_ptr(), length as usize) };
            }
            left &= !alike;
        }
        let places = self.locate(warp, &Self::addresses(registers, operands[0], to), mask, to, size as u64, true)?;
        let offsets = each(|lane| self.shared_offset(places.pointers[lane]) as u32);
        for lane in lanes(mask) {
            let bytes = &mut self.scratch.shared[offsets[lane] as usize..][..size];
            let touch = if *bytes == data[lane][..size] { Touch::Rewrite } else { Touch::Write };
            bytes.copy_from_slice(&data[lane][..size]);
            self.touch(touch, warp, lane, places.pointers[lane], size)?;
            self.scratch.races.start_copy(offsets[lane] as usize, size);
        }
        warp.copies.push(PendingCopy { lanes: mask, offsets, size, groups: warp.committed });
        Ok(())
    }

    /// Completes the lanes' copies but for their `newest` committed groups, or else all, even uncommitted ones.
    pub fn await_copies(&mut self, warp: &mut Warp, mask: Mask, newest: Option<u32>) {
        warp.copies.retain_mut(|copy| {
            let due = mask_where(|lane| newest.is_none_or(|newest| copy.groups[lane] + newest < warp.committed[lane]));
            for lane in lanes(copy.lanes & mask & due) {
                self.scratch.races.finish_copy(warp.index, lane, copy.offsets[lane] as usize, copy.size);
            }
            copy.lanes &= !(mask & due);
            copy.lanes != 0
        });
    }
}

/// The rules for a kernel that may start while earlier ones still run.
fn check_overlap(mask: Mask, waited: Mask, access: Access, write: bool, unsettled: bool) -> Result<(), Fault> {
    let early = mask & !waited;
    if write && early != 0 {
        Err(fault(early, "a store to global memory before griddepcontrol.wait"))
    } else if unsettled && early != 0 {
        Err(fault(
            early,
            "a load before griddepcontrol.wait, from an allocation that an earlier kernel may still write",
        ))
    } else if unsettled && access.read_only {
        Err(fault(
            mask,
            "ld.global.nc, which may move above griddepcontrol.wait, from an allocation that an earlier kernel may still write",
        ))
    } else {
        Ok(())
    }
}

/// Reads element `index` of the vector that each lane points at, which must be readable.
#[inline(always)]
unsafe fn gather(
    registers: &mut Registers,
    output: Operand,
    mask: Mask,
    element: Type,
    index: usize,
    pointer: impl Fn(usize) -> *const u8,
) {
    macro_rules! read {
        ($type:ty) => {
            // SAFETY: the caller vouches for the pointers.
            registers.set(
                output,
                mask,
                each(|lane| unsafe { pointer(lane).cast::<$type>().add(index).read_unaligned() }),
            )
        };
    }
    match (element, element.bytes()) {
        (Type::Signed(8), _) => read!(i8),
        (Type::Signed(16), _) => read!(i16),
        (Type::Signed(32), _) => read!(i32),
        (_, 1) => read!(u8),
        (_, 2) => read!(u16),
        (_, 4) => read!(u32),
        _ => read!(u64),
    }
}

/// Writes element `index` of each lane's vector, which must be writable. Returns the lanes that changed memory.
unsafe fn scatter<T: Value + PartialEq>(values: Lanes<T>, places: &Places, mask: Mask, index: usize) -> Mask {
    lanes(mask).fold(0, |changed, lane| {
        let pointer = places.pointers[lane].cast::<T>().wrapping_add(index);
        // SAFETY: the caller vouches for the pointers.
        let old = unsafe { pointer.read_unaligned() };
        // SAFETY: as above.
        unsafe { pointer.write_unaligned(values[lane]) };
        changed | u32::from(old != values[lane]) << lane
    })
}
