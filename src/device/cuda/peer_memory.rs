//! GPU memory that peers map, through the virtual-memory API.
//!
//! Its handle is a file descriptor, so ranks need no common PID namespace. A mapping keeps the memory
//! alive after its owner has freed it or died. Access is granted to one range, whereas
//! `cuCtxEnablePeerAccess` would make every `cudaFree` wait for the peers' kernels.
//!
//! Every function here needs the GPU's context to be current. Any failure but a lack of memory
//! means that this system cannot share GPU memory.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUdevice, CUresult};

use super::driver::{check, cu, cu_get};
use crate::error::{Error, Result};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A reference to physical memory. A mapping holds one of its own.
struct Handle(sys::CUmemGenericAllocationHandle);

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = unsafe { cu!(cuMemRelease(self.0)) };
    }
}

pub(super) fn location(gpu: CUdevice) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: gpu }
}

fn properties(gpu: CUdevice) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: DESCRIPTOR,
        location: location(gpu),
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: unsafe { std::mem::zeroed() },
    }
}

/// The driver deals in whole pages, which are 2 MiB on every supported GPU.
fn in_pages(gpu: CUdevice, bytes: usize) -> Result<usize> {
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let page: usize = unsafe { cu_get!(cuMemGetAllocationGranularity(&properties(gpu), minimum)) }
        .map_err(Error::unavailable)?;
    Ok(bytes.div_ceil(page).saturating_mul(page))
}

pub(super) fn allocate(gpu: CUdevice, bytes: usize) -> Result<(usize, OwnedFd)> {
    let (mut handle, mut descriptor): (_, c_int) = (0, -1);
    let status =
        unsafe { sys::cuMemCreate(&mut handle, in_pages(gpu, bytes)?, &properties(gpu), 0) };
    check(status, "cuMemCreate").map_err(|cause| match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => cause.context(format!("allocating {bytes} bytes")),
        _ => cause.unavailable(),
    })?;
    let (handle, to) = (Handle(handle), (&raw mut descriptor).cast());
    unsafe { cu!(cuMemExportToShareableHandle(to, handle.0, DESCRIPTOR, 0)) }
        .map_err(Error::unavailable)?;
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
    Ok((map(gpu, &handle, bytes)?, descriptor))
}

pub(super) fn import(gpu: CUdevice, descriptor: BorrowedFd, bytes: usize) -> Result<usize> {
    let descriptor = descriptor.as_raw_fd() as usize as *mut c_void;
    let handle = unsafe { cu_get!(cuMemImportFromShareableHandle(descriptor, DESCRIPTOR)) };
    map(gpu, &Handle(handle.map_err(Error::unavailable)?), bytes)
}

fn map(gpu: CUdevice, handle: &Handle, bytes: usize) -> Result<usize> {
    let bytes = in_pages(gpu, bytes)?;
    let address =
        unsafe { cu_get!(cuMemAddressReserve(bytes, 0, 0, 0)) }.map_err(Error::unavailable)?;
    unsafe { cu!(cuMemMap(address, bytes, 0, handle.0, 0)) }
        .map_err(Error::unavailable)
        .and_then(|()| grant_access(gpu, address as usize, bytes))
        .inspect_err(|_| drop(unsafe { unmap(gpu, address as usize, bytes) }))?;
    Ok(address as usize)
}

/// Lets `gpu` read and write a mapping of this process.
pub(super) fn grant_access(gpu: CUdevice, address: usize, bytes: usize) -> Result<()> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location: location(gpu), flags };
    unsafe { cu!(cuMemSetAccess(address as u64, in_pages(gpu, bytes)?, &access, 1)) }
        .map_err(Error::unavailable)
}

/// # Safety
/// The range came from `allocate` or `import`, and nothing uses it any more.
pub(super) unsafe fn unmap(gpu: CUdevice, address: usize, bytes: usize) -> Result<()> {
    let (address, bytes) = (address as u64, in_pages(gpu, bytes)?);
    unsafe { cu!(cuMemUnmap(address, bytes)).and(cu!(cuMemAddressFree(address, bytes))) }
}
