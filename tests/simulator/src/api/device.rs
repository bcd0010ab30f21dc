//! The device, its context and its memory.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::streams::forbid_in_capture;
use super::{
    Code, HAS_CONTEXT, Handle, INITIALIZED, Out, Outcome, Status, code, complain, in_context, initialized, require,
};
use crate::machine::global;
use crate::settings::{DEFAULT_SHARED, SETTINGS};

const CONTEXT: Handle = 0x100;
static CONTEXT_FLAGS: AtomicU32 = AtomicU32::new(0);

fn on_device(device: i32, call: impl FnOnce() -> Outcome) -> Code {
    initialized(|| if device == 0 { call() } else { Err(Status::InvalidDevice) })
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Code {
    INITIALIZED.store(!SETTINGS.no_device, Relaxed);
    code(if SETTINGS.no_device { Err(Status::NoDevice) } else { require(flags == 0, "cuInit takes no flags") })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<u32>) -> Code {
    code(version.give(SETTINGS.driver_version))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Code {
    initialized(|| count.give(1))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Code {
    on_device(ordinal, || device.give(0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) -> Code {
    on_device(device, || {
        require(capacity > 0, "there is no room for the device's name")?;
        let mut text = format!("PTX simulator (sm_{})", SETTINGS.capability).into_bytes();
        text.truncate(capacity as usize - 1);
        text.push(0);
        // SAFETY: the caller has room for `capacity` bytes.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) -> Code {
    on_device(device, || {
        value.give(match attribute {
            1 => 1024,                                // MAX_THREADS_PER_BLOCK
            8 => DEFAULT_SHARED,                      // MAX_SHARED_MEMORY_PER_BLOCK
            10 => 32,                                 // WARP_SIZE
            16 => SETTINGS.multiprocessors,           // MULTIPROCESSOR_COUNT
            18 => SETTINGS.is_integrated().into(),    // INTEGRATED
            36 => 1_000_000,                          // MEMORY_CLOCK_RATE, in kHz
            37 => 256,                                // GLOBAL_MEMORY_BUS_WIDTH
            38 => 4 << 20,                            // L2_CACHE_SIZE
            75 => SETTINGS.capability / 10,           // COMPUTE_CAPABILITY_MAJOR
            76 => SETTINGS.capability % 10,           // COMPUTE_CAPABILITY_MINOR
            81 => SETTINGS.shared_per_multiprocessor, // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
            97 => SETTINGS.shared_per_block(),        // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            111 => SETTINGS.reserved_shared(),        // RESERVED_SHARED_MEMORY_PER_BLOCK
            _ => return Err(complain(Status::InvalidValue, format_args!("unknown device attribute {attribute}"))),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) -> Code {
    on_device(device, || bytes.give(SETTINGS.memory))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Code {
    on_device(device, || context.give(CONTEXT))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) -> Code {
    on_device(device, || {
        require(matches!(flags, 0 | 1 | 2 | 4), "the flags are not one way of waiting")?;
        CONTEXT_FLAGS.store(flags, Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetFlags(flags: Out<u32>) -> Code {
    in_context(|| flags.give(CONTEXT_FLAGS.load(Relaxed)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    initialized(|| {
        HAS_CONTEXT.set(context == CONTEXT);
        if matches!(context, 0 | CONTEXT) { Ok(()) } else { Err(Status::InvalidContext) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Code {
    in_context(|| free.give(global::available()).and(total.give(SETTINGS.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, size: u64) -> Code {
    in_context(|| {
        forbid_in_capture("cuMemAlloc")?;
        require(size > 0, "cuMemAlloc of no bytes")?;
        address.give(global::allocate(size).ok_or(Status::OutOfMemory)?.address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    in_context(|| {
        forbid_in_capture("cuMemFree")?;
        global::free(address).map_err(|cause| complain(Status::InvalidValue, format_args!("cuMemFree: {cause}")))
    })
}
