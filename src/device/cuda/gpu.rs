//! What the driver says of the GPUs themselves.

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
use cudarc::driver::sys::CUdevice_attribute::*;

use super::driver::{self, cu, cu_get};
use super::nvml;
use crate::abi::TRTAR_MAX_THREADS;
use crate::device::backend::{DeviceInfo, DeviceKind};
use crate::error::{ErrorKind, Result, bail};
use crate::select::Link;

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
    let compute_major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32;
    if compute_major < 8 {
        bail!(Unavailable, "{name} is too old: the kernels need compute capability 8.0 or later");
    }
    let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
    Ok(DeviceInfo {
        kind: DeviceKind::Cuda,
        name: name.into_owned(),
        uuid: uuid(gpu)?,
        compute_major,
        resident_threads: multiprocessors * TRTAR_MAX_THREADS,
        max_threads: TRTAR_MAX_THREADS,
        // Every supported GPU holds at least sixteen blocks on a multiprocessor, so with blocks
        // this wide the threads run out first, and counting threads is enough.
        min_threads: TRTAR_MAX_THREADS / 16,
        // Drivers before 12.3 do not know the attribute.
        concurrent_processes: attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED).is_ok_and(|on| on != 0),
    })
}

/// Describes a GPU without creating a context on it.
pub(crate) fn describe_gpu(index: usize) -> Result<DeviceInfo> {
    describe(by_index(index)?)
}

/// [`Link::Host`] if one has no peer access to the other.
pub(crate) fn link_between(from: usize, to: usize) -> Result<Link> {
    let (gpu, peer) = (by_index(from)?, describe_gpu(to)?);
    match check_peer_access(gpu, &describe(gpu)?, &peer) {
        Err(why) if why.kind() == ErrorKind::Unavailable => Ok(Link::Host),
        checked => checked.and_then(|()| link(gpu, &peer)),
    }
}

/// `None` if this process cannot see it.
fn find(peer: &DeviceInfo) -> Result<Option<CUdevice>> {
    for index in 0..gpu_count()? {
        let gpu = by_index(index)?;
        if uuid(gpu)? == peer.uuid {
            return Ok(Some(gpu));
        }
    }
    Ok(None)
}

/// A peer whose GPU is hidden from this process passes, since only opening its memory will tell.
pub(super) fn check_peer_access(gpu: CUdevice, own: &DeviceInfo, peer: &DeviceInfo) -> Result<()> {
    match find(peer)? {
        // SAFETY: both come from a loaded driver.
        Some(other)
            if other != gpu && unsafe { cu_get!(cuDeviceCanAccessPeer(gpu, other)) }? == 0 =>
        {
            bail!(Unavailable, "there is no peer access from {} to {}", own.uuid, peer.uuid)
        }
        _ => Ok(()),
    }
}

/// The driver does not name the link, but it reports native atomics between GPUs only over NVLink.
/// An unknown link counts as PCIe, whose defaults are merely slower on NVLink. NVLink's defaults
/// can collapse PCIe's bandwidth.
pub(super) fn link(gpu: CUdevice, peer: &DeviceInfo) -> Result<Link> {
    let atomics = CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
    let is_nvlink = match find(peer)? {
        Some(other) if other == gpu => return Ok(Link::Shared),
        // SAFETY: both come from a loaded driver.
        Some(other) => unsafe { cu_get!(cuDeviceGetP2PAttribute(atomics, gpu, other)) == Ok(1) },
        None => nvml::has_nvlink([&uuid(gpu)?, &peer.uuid]) == Some(true),
    };
    Ok(if is_nvlink { Link::Nvlink } else { Link::Pcie })
}
