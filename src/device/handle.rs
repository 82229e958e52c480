//! The handle to a device.

use std::fmt;
use std::sync::Arc;

use super::backend::{Backend, DeviceInfo, DeviceKind, RawStream};
use super::cuda::{self, Cuda};
use super::host::Host;
use crate::environment;
use crate::error::Result;
use crate::fork::ProcessLocal;
use crate::kernels::Kernel;
use crate::select::{Grid, Link, Pdl};

/// A GPU context with our kernels loaded, or the host device. Clones are the same device.
///
/// No method changes which CUDA context is current.
#[derive(Clone)]
pub struct Device(ProcessLocal<Arc<dyn Backend>>);

impl Device {
    pub(super) fn new(backend: Arc<dyn Backend>) -> Self {
        Self(ProcessLocal::new(backend))
    }

    pub(super) fn backend(&self) -> Result<&dyn Backend> {
        self.0.get().map(|backend| &**backend)
    }

    /// `None` for the host device.
    fn gpu(&self) -> Result<Option<&Cuda>> {
        self.backend().map(|backend| (backend as &dyn std::any::Any).downcast_ref())
    }

    pub(super) fn has_context(&self, context: cudarc::driver::sys::CUcontext) -> bool {
        self.gpu().is_ok_and(|gpu| gpu.is_some_and(|gpu| gpu.has_context(context)))
    }

    /// The primary context of a GPU, which the CUDA runtime, TensorRT and PyTorch use too.
    pub fn cuda(index: usize) -> Result<Self> {
        Ok(Self::new(Arc::new(Cuda::primary(index)?)))
    }

    /// This thread's current CUDA context, which must outlive the device; or GPU 0 if there is none.
    pub fn current_cuda() -> Result<Self> {
        Ok(Self::new(Arc::new(Cuda::current()?)))
    }

    pub(crate) fn current_cuda_index() -> Result<usize> {
        Cuda::current_index()
    }

    /// How many GPUs this process sees, or why it sees none.
    pub fn cuda_count() -> Result<usize> {
        cuda::gpu_count()
    }

    /// A host device. Each rank needs its own, as each has one default stream.
    ///
    /// `TRTAR_HOST_CHAOS`, if set, is a seed for [`host_with_chaos`](Self::host_with_chaos).
    pub fn host() -> Result<Self> {
        Self::host_with_chaos(environment::number("TRTAR_HOST_CHAOS")?.unwrap_or(0))
    }

    /// A host device that delays blocks, and tears and reorders their stores, as the seed has it.
    /// Seed 0 does none of that.
    pub fn host_with_chaos(seed: u64) -> Result<Self> {
        Ok(Self::new(Arc::new(Host::new(seed)?)))
    }

    /// GPU or host.
    pub fn kind(&self) -> DeviceKind {
        self.info().kind
    }

    /// The card's name, or "host".
    pub fn name(&self) -> &str {
        &self.info().name
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    /// The grid for a kernel that waits for no peer and takes its items in a grid-stride loop.
    pub(crate) fn plain_grid(&self, items: usize) -> Grid {
        let DeviceInfo { kind, max_threads, resident_threads, .. } = *self.info();
        let threads = max_threads.min(128);
        let most = if kind == DeviceKind::Host { 1 } else { resident_threads / threads };
        let blocks = items.div_ceil(threads as usize).clamp(1, most as usize) as u32;
        Grid { blocks, threads, pdl: Pdl::Never }
    }

    pub(crate) fn used_and_free(&self) -> Result<(usize, usize)> {
        self.backend()?.used_and_free()
    }

    pub(crate) fn link_to(&self, peer: &DeviceInfo) -> Result<Link> {
        self.backend()?.link_to(peer)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn wait(&self, stream: RawStream) -> Result<()> {
        self.backend()?.wait(stream)
    }

    pub(crate) fn wait_for_all(&self) -> Result<()> {
        self.backend()?.wait_for_all()
    }

    pub(crate) fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        self.backend()?.is_capturing(stream)
    }

    /// [`wait_for_all`](Self::wait_for_all) does not wait for a graph in a green context. If the
    /// stream is being captured into one, the graph gets the value that `owner` gives, and holds it
    /// until the graph is destroyed.
    pub(crate) fn share_with_graph(
        &self,
        stream: RawStream,
        owner: impl FnOnce() -> Box<dyn Send>,
    ) -> Result<()> {
        self.gpu()?.map_or(Ok(()), |gpu| gpu.share_with_graph(stream, owner))
    }

    /// Makes a GPU's context current while `body` runs, for libraries that use the CUDA runtime.
    pub(crate) fn while_current<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _current = self.gpu()?.map(Cuda::enter).transpose()?;
        body()
    }

    /// # Safety
    /// The memory that `args` names outlives the run.
    pub(crate) unsafe fn launch<Args: Copy>(
        &self,
        kernel: Kernel<Args>,
        grid: Grid,
        args: &Args,
        on: RawStream,
    ) -> Result<()> {
        let args =
            std::ptr::slice_from_raw_parts(std::ptr::from_ref(args).cast(), size_of::<Args>());
        // SAFETY: the caller's promise, and `args` points at a live value of that size.
        unsafe { self.backend()?.launch(kernel.untyped(), grid, args, on) }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.info().uuid)
    }
}
