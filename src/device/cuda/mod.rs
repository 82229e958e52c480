//! The CUDA backend, on cudarc's raw bindings.
//!
//! Each method makes the context current for its own span. Its driver calls are sound for the
//! same reason throughout: the context lives, and the pointers are locals or the caller's promise.
#![allow(clippy::undocumented_unsafe_blocks)]

mod capture;
pub(crate) mod contexts;
mod driver;
mod engine_stream;
mod gpu;
mod green;
mod host_memory;
mod modules;
mod nvml;
mod objects;
mod peer_memory;

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys;

use self::capture::Capture;
pub(crate) use self::driver::version as driver_version;
use self::driver::{Context, Entered, cu, cu_get};
pub(crate) use self::engine_stream::{EngineStream, Owner, Transfer};
pub(super) use self::gpu::gpu_count;
pub(crate) use self::gpu::{describe_gpu, link_between};
pub(crate) use self::green::drop_what_graphs_released;
use self::modules::Modules;
use self::objects::{Events, Graph};
use super::backend::{Backend, DeviceInfo, Origin, Place, RawStream, Replay, Stopwatch};
use crate::abi::trtar_kernel;
use crate::error::Result;
use crate::select::{Grid, Link, Pdl};

pub(super) struct Cuda {
    context: Arc<Context>,
    modules: Arc<Modules>,
    info: DeviceInfo,
}

impl Cuda {
    pub fn primary(index: usize) -> Result<Self> {
        Self::new(Context::primary(gpu::by_index(index)?)?)
    }

    pub fn current() -> Result<Self> {
        Context::current()?.map_or_else(|| Self::primary(0), Self::new)
    }

    /// The index of the GPU that [`current`](Self::current) would open.
    pub fn current_index() -> Result<usize> {
        Ok(Context::current()?.map_or(0, |context| context.gpu as usize))
    }

    fn new(context: Arc<Context>) -> Result<Self> {
        let info = gpu::describe(context.gpu)?;
        Ok(Self { modules: Modules::of(&context)?, context, info })
    }

    pub fn has_context(&self, context: sys::CUcontext) -> bool {
        self.context.raw == context
    }

    pub fn enter(&self) -> Result<Entered> {
        self.context.enter()
    }

    /// Only a capture shows what a launch follows, so an eager launch always uses PDL. A foreign
    /// kernel that was launched without PDL is taken not to trigger early, as cuBLAS's do not.
    /// A wrong guess costs time only, and so does a failed query.
    ///
    /// # Safety
    /// The context is current, and the stream is valid.
    unsafe fn uses_pdl(&self, pdl: Pdl, stream: sys::CUstream) -> bool {
        let follows_plain_kernel = || -> Result<bool> {
            let Some(capture) = unsafe { Capture::of(stream) }? else { return Ok(false) };
            Ok(capture.last_kernel_without_pdl()?.is_some_and(|it| !self.modules.contains(it)))
        };
        self.modules.supports_dependent_launch
            && match pdl {
                Pdl::Never => false,
                Pdl::IfUseful => !follows_plain_kernel().unwrap_or(false),
                Pdl::Always => true,
            }
    }
}

fn native(stream: RawStream) -> sys::CUstream {
    stream.as_ptr().cast()
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn link_to(&self, peer: &DeviceInfo) -> Result<Link> {
        gpu::link(self.context.gpu, peer)
    }

    fn used_and_free(&self) -> Result<(usize, usize)> {
        let _entered = self.enter()?;
        let (mut free, mut total) = (0, 0);
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| (total - free, free))
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let _entered = self.enter()?;
        let address = unsafe { cu_get!(cuMemAlloc_v2(bytes)) };
        Ok(address.map_err(|e| e.context(format!("allocating {bytes} bytes")))? as usize)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        let _entered = self.enter()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        Ok(unsafe { cu_get!(cuMemHostAlloc(bytes, flags)) }? as usize)
    }

    fn allocate_shared(&self, place: Place, bytes: usize) -> Result<(usize, OwnedFd)> {
        let _entered = self.enter()?;
        match place {
            Place::Device => peer_memory::allocate(self.context.gpu, bytes),
            Place::Host => host_memory::allocate(self.context.gpu, bytes),
        }
    }

    fn import(
        &self,
        place: Place,
        owner: &DeviceInfo,
        descriptor: BorrowedFd,
        bytes: usize,
    ) -> Result<usize> {
        let _entered = self.enter()?;
        if place == Place::Host {
            return host_memory::import(descriptor, bytes);
        }
        gpu::check_peer_access(self.context.gpu, &self.info, owner)?;
        peer_memory::import(self.context.gpu, descriptor, bytes)
    }

    fn reach(&self, owner: &DeviceInfo, address: usize, bytes: usize) -> Result<()> {
        if owner.uuid == self.info.uuid {
            return Ok(());
        }
        gpu::check_peer_access(self.context.gpu, &self.info, owner)?;
        let _entered = self.enter()?;
        peer_memory::grant_access(self.context.gpu, address, bytes)
    }

    unsafe fn release(&self, address: usize, bytes: usize, origin: Origin) {
        self.context.clean_up(|| unsafe {
            match origin {
                Origin::Device => cu!(cuMemFree_v2(address as u64)),
                Origin::Pinned => cu!(cuMemFreeHost(address as *mut c_void)),
                Origin::Shared(Place::Device) => {
                    peer_memory::unmap(self.context.gpu, address, bytes)
                }
                Origin::Shared(Place::Host) => host_memory::unmap(address, bytes),
            }
        });
    }

    fn create_stream(&self) -> Result<RawStream> {
        let _entered = self.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        Ok(RawStream::from_ptr(unsafe { cu_get!(cuStreamCreate(flags)) }?.cast()))
    }

    fn destroy_stream(&self, stream: RawStream) {
        self.context.clean_up(|| unsafe { cu!(cuStreamDestroy_v2(native(stream))) });
    }

    fn wait(&self, stream: RawStream) -> Result<()> {
        let _entered = self.enter()?;
        unsafe { cu!(cuStreamSynchronize(native(stream))) }
    }

    fn wait_for_all(&self) -> Result<()> {
        let _entered = self.enter()?;
        unsafe { cu!(cuCtxSynchronize()) }
    }

    unsafe fn launch(
        &self,
        kernel: &'static trtar_kernel,
        grid: Grid,
        args: *const [u8],
        on: RawStream,
    ) -> Result<()> {
        let _entered = self.enter()?;
        let mut dependent: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        dependent.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        dependent.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared_bytes,
            hStream: native(on),
            attrs: &mut dependent,
            numAttrs: unsafe { self.uses_pdl(grid.pdl, native(on)) }.into(),
        };
        let mut parameters = [args.cast::<c_void>().cast_mut()];
        let function = self.modules.function(kernel);
        unsafe {
            cu!(cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), std::ptr::null_mut()))
        }
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, on: RawStream) -> Result<()> {
        let _entered = self.enter()?;
        unsafe { cu!(cuMemcpyAsync(to as u64, from as u64, bytes, native(on))) }
    }

    unsafe fn fill(&self, to: usize, byte: u8, bytes: usize, on: RawStream) -> Result<()> {
        let _entered = self.enter()?;
        unsafe { cu!(cuMemsetD8Async(to as u64, byte, bytes, native(on))) }
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        let _entered = self.enter()?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        unsafe { cu!(cuStreamBeginCapture_v2(native(stream), mode)) }
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let _entered = self.enter()?;
        Ok(unsafe { Capture::of(native(stream)) }?.is_some())
    }

    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn Replay>> {
        Ok(Box::new(Graph::end_capture(&self.context, native(stream))?))
    }

    fn stopwatch(&self) -> Result<Box<dyn Stopwatch>> {
        Ok(Box::new(Events::new(&self.context)?))
    }
}

/// Fills GPU memory with NaN, for a caller that has no [`Device`](super::Device).
///
/// # Safety
/// The range is memory of the current context, and outlives the fill.
pub(crate) unsafe fn poison_in_current_context(
    to: *mut c_void,
    bytes: usize,
    on: RawStream,
) -> Result<()> {
    driver::load()?;
    unsafe { cu!(cuMemsetD8Async(to as u64, 0xff, bytes, native(on))) }
}
