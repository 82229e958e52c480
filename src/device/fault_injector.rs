//! A device for tests, which shows each call to a hook before it passes it on.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use super::Device;
use super::backend::{Backend, DeviceInfo, Origin, Place, RawStream, Replay, Stopwatch};
use crate::abi::trtar_kernel;
use crate::error::Result;
use crate::select::{Grid, Link};

pub(crate) enum Step<'a> {
    Named(&'static str),
    /// The hook may change the argument.
    Launch(&'static trtar_kernel, &'a mut [u128]),
}

type Hook = dyn Fn(Step) -> Result<()> + Send + Sync;

pub(crate) struct FaultInjector {
    inner: Device,
    hook: Box<Hook>,
    held: AtomicIsize,
}

impl FaultInjector {
    pub fn new(
        inner: Device,
        hook: impl Fn(Step) -> Result<()> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { inner, hook: Box::new(hook), held: 0.into() })
    }

    pub fn device(self: &Arc<Self>) -> Device {
        Device::new(self.clone())
    }

    /// Allocations, mappings and streams.
    pub fn held(&self) -> isize {
        self.held.load(Ordering::Relaxed)
    }

    fn step(&self, name: &'static str) -> Result<&dyn Backend> {
        (self.hook)(Step::Named(name)).and_then(|()| self.inner.backend())
    }

    fn hold<T>(&self, made: Result<T>) -> Result<T> {
        made.inspect(|_| _ = self.held.fetch_add(1, Ordering::Relaxed))
    }
}

/// The reason for every `unsafe` block here is the caller's promise, passed on.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Backend for FaultInjector {
    fn info(&self) -> &DeviceInfo {
        self.inner.info()
    }

    fn link_to(&self, peer: &DeviceInfo) -> Result<Link> {
        self.step("link_to")?.link_to(peer)
    }

    fn used_and_free(&self) -> Result<(usize, usize)> {
        self.inner.used_and_free()
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        self.hold(self.step("allocate")?.allocate(bytes))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        self.hold(self.step("allocate_pinned")?.allocate_pinned(bytes))
    }

    fn allocate_shared(&self, place: Place, bytes: usize) -> Result<(usize, OwnedFd)> {
        self.hold(self.step("allocate_shared")?.allocate_shared(place, bytes))
    }

    fn import(
        &self,
        place: Place,
        owner: &DeviceInfo,
        descriptor: BorrowedFd,
        bytes: usize,
    ) -> Result<usize> {
        self.hold(self.step("import")?.import(place, owner, descriptor, bytes))
    }

    fn reach(&self, owner: &DeviceInfo, address: usize, bytes: usize) -> Result<()> {
        self.step("reach")?.reach(owner, address, bytes)
    }

    unsafe fn release(&self, address: usize, bytes: usize, origin: Origin) {
        self.held.fetch_sub(1, Ordering::Relaxed);
        unsafe { self.inner.backend().unwrap().release(address, bytes, origin) }
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.hold(self.step("create_stream")?.create_stream())
    }

    fn destroy_stream(&self, stream: RawStream) {
        self.held.fetch_sub(1, Ordering::Relaxed);
        self.inner.backend().unwrap().destroy_stream(stream);
    }

    /// The hook comes last, since a real wait that fails leaves nothing running either.
    fn wait(&self, stream: RawStream) -> Result<()> {
        self.inner.wait(stream).and(self.step("wait").map(drop))
    }

    fn wait_for_all(&self) -> Result<()> {
        self.inner.wait_for_all()
    }

    unsafe fn launch(
        &self,
        kernel: &'static trtar_kernel,
        grid: Grid,
        args: *const [u8],
        on: RawStream,
    ) -> Result<()> {
        let mut copy = vec![0u128; args.len().div_ceil(16)];
        unsafe { args.cast::<u8>().copy_to(copy.as_mut_ptr().cast(), args.len()) };
        (self.hook)(Step::Launch(kernel, &mut copy))?;
        let args = std::ptr::slice_from_raw_parts(copy.as_ptr().cast(), args.len());
        unsafe { self.inner.backend().unwrap().launch(kernel, grid, args, on) }
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, on: RawStream) -> Result<()> {
        unsafe { self.step("copy")?.copy(to, from, bytes, on) }
    }

    unsafe fn fill(&self, to: usize, byte: u8, bytes: usize, on: RawStream) -> Result<()> {
        unsafe { self.step("fill")?.fill(to, byte, bytes, on) }
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        self.inner.backend().unwrap().begin_capture(stream)
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        self.inner.is_capturing(stream)
    }

    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn Replay>> {
        self.inner.backend().unwrap().end_capture(stream)
    }

    fn stopwatch(&self) -> Result<Box<dyn Stopwatch>> {
        self.inner.backend().unwrap().stopwatch()
    }
}

impl Device {
    /// Writes device memory that no `Memory` at hand names.
    ///
    /// # Safety
    /// The range is this device's memory.
    pub(crate) unsafe fn poke<T>(&self, to: *mut T, values: &[T]) -> Result<()> {
        // SAFETY: the caller's promise, and `values` outlives the wait.
        unsafe { self.copy_and_wait(to as usize, values.as_ptr() as usize, size_of_val(values)) }
    }

    /// # Safety
    /// As for [`poke`](Self::poke).
    pub(crate) unsafe fn peek(&self, from: *const u8, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        // SAFETY: the caller's promise, and `bytes` outlives the wait.
        unsafe { self.copy_and_wait(bytes.as_mut_ptr() as usize, from as usize, count) }?;
        Ok(bytes)
    }

    unsafe fn copy_and_wait(&self, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.backend()?.copy(to, from, bytes, RawStream::DEFAULT) }?;
        self.wait(RawStream::DEFAULT)
    }
}
