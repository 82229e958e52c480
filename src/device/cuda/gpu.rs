//! What the driver says of the GPUs themselves.

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::*;

use super::driver::{self, cu, cu_get};
use crate::abi::{TRTAR_BLOCKS_PER_MULTIPROCESSOR, TRTAR_MAX_LANES};
use crate::device::backend::{DeviceInfo, DeviceKind};
use crate::error::{Error, Result, bail, error};

pub(in crate::device) fn gpu_count() -> Result<usize> {
    driver::load()?;
    // SAFETY: the driver is loaded.
    match unsafe { cu_get!(cuDeviceGetCount()) }? {
        0 => bail!(Unavailable, "no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES"),
        count => Ok(count as usize),
    }
}

pub(super) fn by_index(index: usize) -> Result<CUdevice> {
    let count = gpu_count()?;
    if index >= count {
        bail!(
            InvalidArgument,
            "there is no GPU {index}: this process sees {count}, counted from 0"
        );
    }
    // SAFETY: the driver is loaded.
    unsafe { cu_get!(cuDeviceGet(index as i32)) }
}

fn uuid(gpu: CUdevice) -> Result<String> {
    // SAFETY: a `CUdevice` comes from a loaded driver.
    let uuid = unsafe { cu_get!(cuDeviceGetUuid_v2(gpu)) }?;
    let hex = hex::encode(uuid.bytes.map(|byte| byte as u8));
    Ok(format!(
        "GPU-{}-{}-{}-{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..]
    ))
}

pub(super) fn describe(gpu: CUdevice) -> Result<DeviceInfo> {
    let mut name = [0u8; 256];
    // SAFETY: the length is the buffer's.
    unsafe { cu!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, gpu)) }?;
    let name = String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default());
    // SAFETY: a `CUdevice` comes from a loaded driver.
    let attribute = |which| unsafe { cu_get!(cuDeviceGetAttribute(which, gpu)) };
    if attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < 8 {
        bail!(Unavailable, "{name} is too old: the kernels need compute capability 8.0 or later");
    }
    let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
    Ok(DeviceInfo {
        kind: DeviceKind::Cuda,
        name: name.into_owned(),
        uuid: uuid(gpu)?,
        resident_blocks: multiprocessors * TRTAR_BLOCKS_PER_MULTIPROCESSOR,
        max_lanes: TRTAR_MAX_LANES,
        // Drivers before 12.3 do not know the attribute.
        concurrent_processes: attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED).is_ok_and(|on| on != 0),
    })
}

/// Passes a peer that this process cannot see: only opening its memory will tell.
pub(super) fn check_peer_access(gpu: CUdevice, own: &DeviceInfo, peer: &DeviceInfo) -> Result<()> {
    for other in (0..gpu_count()?).map(by_index) {
        let other = other?;
        // SAFETY: both come from a loaded driver.
        let reachable = || unsafe { cu_get!(cuDeviceCanAccessPeer(gpu, other)) };
        if other != gpu && uuid(other)? == peer.uuid && reachable()? == 0 {
            return Err(no_peer_access(own, peer));
        }
    }
    Ok(())
}

pub(super) fn no_peer_access(own: &DeviceInfo, peer: &DeviceInfo) -> Error {
    error!(
        Unavailable,
        "no peer access from {} to {}: choose GPUs that `nvidia-smi topo -p2p w` shows as OK",
        own.uuid,
        peer.uuid
    )
}
