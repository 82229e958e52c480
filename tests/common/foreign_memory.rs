//! Memory that the library did not allocate, and that no peer can map. It is never freed.

use std::ffi::c_void;

use cudarc::driver::{result, sys};
use trt_allreduce::DeviceKind;

use super::group::{Rank, gpu_of};
use super::user_kernel::on_gpu;

pub struct ForeignMemory {
    pub address: *mut c_void,
}

impl ForeignMemory {
    /// One allocation of each kind. On a GPU, the kinds are `cuMemAllocAsync`, `cuMemMap` and
    /// `cuMemAlloc`, and `bytes` must be a multiple of the mapping granularity.
    pub fn of_each_kind(rank: &Rank, bytes: usize) -> Vec<Self> {
        let at = |address| Self { address: address as *mut c_void };
        if rank.comm.device().kind() == DeviceKind::Host {
            return (0..2).map(|_| at(vec![0u64; bytes / 8].leak().as_mut_ptr() as u64)).collect();
        }
        // SAFETY: a context is current, and the stream lives.
        on_gpu(gpu_of(rank.comm.rank()), |gpu| unsafe {
            let pooled = result::malloc_async(rank.stream.raw().as_ptr().cast(), bytes).unwrap();
            [pooled, mapped(gpu, bytes), result::malloc_sync(bytes).unwrap()].map(at).into()
        })
    }
}

fn mapped(gpu: sys::CUdevice, bytes: usize) -> u64 {
    let location =
        sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: gpu };
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let (mut handle, mut address) = (0, 0);
    // SAFETY: the pointers are locals.
    unsafe {
        let mut kind: sys::CUmemAllocationProp = std::mem::zeroed();
        (kind.type_, kind.location) =
            (sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED, location);
        sys::cuMemCreate(&mut handle, bytes, &kind, 0).result().unwrap();
        sys::cuMemAddressReserve(&mut address, bytes, 0, 0, 0).result().unwrap();
        sys::cuMemMap(address, bytes, 0, handle, 0).result().unwrap();
        sys::cuMemSetAccess(address, bytes, &sys::CUmemAccessDesc { location, flags }, 1)
            .result()
            .unwrap();
    }
    address
}
