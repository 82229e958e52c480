//! The seam between the library and a device. Addresses are plain numbers on both sides of it.

use std::any::Any;
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::abi::trtar_kernel;
use crate::error::Result;
use crate::select::{Grid, Link};

/// Where kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVIDIA GPU.
    Cuda,
    /// CPU threads over shared memory, running the GPU's kernel source.
    Host,
}

impl std::fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == Self::Cuda { "cuda" } else { "host" })
    }
}

/// A stream that someone else owns: a `CUstream` or `cudaStream_t`, or the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RawStream(pub(super) usize);

impl RawStream {
    /// The device's default stream.
    pub const DEFAULT: Self = Self(0);

    /// Wraps a `CUstream` or `cudaStream_t`.
    pub fn from_ptr(stream: *mut c_void) -> Self {
        Self(stream as usize)
    }

    /// The `CUstream` or `cudaStream_t`.
    pub fn as_ptr(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

/// What ranks tell each other of their devices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DeviceInfo {
    pub kind: DeviceKind,
    pub name: String,
    /// Every process may call its own GPU 0, so only this tells GPUs apart.
    pub uuid: String,
    /// The major compute capability, or 0 on the host device.
    pub compute_major: u32,
    /// How many threads of our kernels the device holds at once.
    pub resident_threads: u32,
    pub max_threads: u32,
    pub min_threads: u32,
    /// Whether kernels of different processes run side by side, rather than in time slices.
    pub concurrent_processes: bool,
}

/// Where memory that ranks share lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Device,
    /// Host memory that kernels reach at the same address.
    Pinned,
    /// A mapping of memory that ranks share, whether this one's or another's.
    Shared(Place),
}

/// Captured work.
pub(super) trait Replay: Send {
    fn launch(&self, stream: RawStream) -> Result<()>;
}

/// Times the work between its start and its stop, on the device's clock.
pub(super) trait Stopwatch: Send {
    /// 0 marks the start, and 1 the stop.
    fn mark(&self, which: usize, stream: RawStream) -> Result<()>;
    /// Valid once the stream has been waited for.
    fn elapsed(&self) -> Result<Duration>;
}

pub(super) trait Backend: Any + Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn link_to(&self, peer: &DeviceInfo) -> Result<Link>;

    /// The bytes in use, which on a GPU counts every process, and the bytes that are free.
    fn used_and_free(&self) -> Result<(usize, usize)>;
    fn allocate(&self, bytes: usize) -> Result<usize>;
    fn allocate_pinned(&self, bytes: usize) -> Result<usize>;
    /// Gives the address, and a descriptor that other processes can import.
    fn allocate_shared(&self, place: Place, bytes: usize) -> Result<(usize, OwnedFd)>;
    fn import(
        &self,
        place: Place,
        owner: &DeviceInfo,
        descriptor: BorrowedFd,
        bytes: usize,
    ) -> Result<usize>;
    /// Lets this device's kernels address shared memory that lies on another device of this process.
    fn reach(&self, owner: &DeviceInfo, address: usize, bytes: usize) -> Result<()>;
    /// # Safety
    /// `address` came from this device as `origin` says, and nothing uses it any more.
    unsafe fn release(&self, address: usize, bytes: usize, origin: Origin);

    fn create_stream(&self) -> Result<RawStream>;
    fn destroy_stream(&self, stream: RawStream);
    fn wait(&self, stream: RawStream) -> Result<()>;
    fn wait_for_all(&self) -> Result<()>;

    /// # Safety
    /// `args` is the kernel's argument, and the memory that it names outlives the run.
    unsafe fn launch(
        &self,
        kernel: &'static trtar_kernel,
        grid: Grid,
        args: *const [u8],
        on: RawStream,
    ) -> Result<()>;
    /// # Safety
    /// Both ranges, on the host or the device, outlive the copy and do not overlap.
    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, on: RawStream) -> Result<()>;
    /// # Safety
    /// The range is device memory that outlives the fill.
    unsafe fn fill(&self, to: usize, byte: u8, bytes: usize, on: RawStream) -> Result<()>;

    fn begin_capture(&self, stream: RawStream) -> Result<()>;
    fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn Replay>>;
    fn stopwatch(&self) -> Result<Box<dyn Stopwatch>>;
}
