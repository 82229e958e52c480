//! Shared host memory, pinned so that kernels can load and store it.
//!
//! Every function here needs the GPU's context to be current.

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};

use cudarc::driver::sys::{self, CUdevice};
use rustix::mm::{Advice, madvise};

use super::driver::{cu, cu_get};
use crate::device::memfd;
use crate::error::{Error, Result, error};

/// Its owner polls and reads it, so it comes from the NUMA node that is nearest to that GPU.
pub(super) fn allocate(gpu: CUdevice, bytes: usize) -> Result<(usize, OwnedFd)> {
    let (on_host, descriptor) = memfd::create(bytes).map_err(Error::unavailable)?;
    // Drivers before 12.2 do not know the attribute, and a host with no NUMA gives -1.
    let nearest = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID;
    if let Ok(node @ 0..) = unsafe { cu_get!(cuDeviceGetAttribute(nearest, gpu)) } {
        memfd::prefer_node(on_host, bytes, node as usize);
    }
    Ok((pin(on_host, bytes)?, descriptor))
}

pub(super) fn import(descriptor: BorrowedFd, bytes: usize) -> Result<usize> {
    pin(memfd::map(descriptor, bytes).map_err(Error::unavailable)?, bytes)
}

/// Gives the address for the kernels of all this process's GPUs. On failure it unmaps the memory.
fn pin(on_host: usize, bytes: usize) -> Result<usize> {
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
    let memory = on_host as *mut c_void;
    // A forked child cannot use CUDA, and would only keep the memory alive.
    let _ = unsafe { madvise(memory, bytes, Advice::LinuxDontFork) };
    let on_gpu = unsafe {
        cu!(cuMemHostRegister_v2(memory, bytes, flags)).and_then(|()| {
            cu_get!(cuMemHostGetDevicePointer_v2(memory, 0))
                .inspect_err(|_| drop(cu!(cuMemHostUnregister(memory))))
        })
    };
    on_gpu.map(|address| address as usize).map_err(|cause| {
        unsafe { memfd::unmap(on_host, bytes) };
        error!(
            Unavailable,
            "cannot pin {bytes} bytes of host memory: {cause}. Raise the job's limits on memory \
             and on locked memory, or lower TRTAR_WORKSPACE_MIB"
        )
    })
}

/// # Safety
/// The range came from `allocate` or `import`, and nothing uses it any more.
pub(super) unsafe fn unmap(on_gpu: usize, bytes: usize) -> Result<()> {
    let which = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER;
    let mut on_host: *mut c_void = std::ptr::null_mut();
    unsafe {
        cu!(cuPointerGetAttribute((&raw mut on_host).cast(), which, on_gpu as u64))?;
        cu!(cuMemHostUnregister(on_host))?;
        memfd::unmap(on_host as usize, bytes);
    }
    Ok(())
}
