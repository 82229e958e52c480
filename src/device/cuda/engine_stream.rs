//! The stream on which a session runs one rank's engine, and the memory and graphs that it owns.
//!
//! It is made before TensorRT's streams and outlives each group, so it needs no [`Device`].
//!
//! [`Device`]: crate::device::Device

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUmemorytype::CU_MEMORYTYPE_DEVICE};

use super::driver::{Context, cu, cu_get};
use super::objects::{Graph, Owned};
use super::{contexts, peer_memory};
use crate::error::{Result, lock};

/// `planes` of `rows` of `bytes` each, whose starts are a pitch apart. A context is null for host
/// memory and for the stream's own GPU.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Transfer {
    to: u64,
    source: u64,
    bytes: u64,
    to_context: u64,
    source_context: u64,
    rows: Repeat,
    planes: Repeat,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Repeat {
    count: u64,
    to_pitch: u64,
    source_pitch: u64,
}

/// Frees something when it is dropped, on any thread.
pub(crate) type Owner = Box<dyn Send>;

pub(crate) struct EngineStream {
    stream: Owned<sys::CUstream_st>,
    pool: Owned<sys::CUmemPoolHandle_st>,
    state: Mutex<State>,
}

// SAFETY: driver handles may be used from any thread.
unsafe impl Sync for EngineStream {}

#[derive(Default)]
struct State {
    allocated_bytes: usize,
    /// `Some` during a capture, which would record a free. Holds the addresses to free after it.
    deferred: Option<Vec<u64>>,
}

struct Allocation {
    stream: Arc<EngineStream>,
    address: u64,
    bytes: usize,
}

impl EngineStream {
    pub fn new(gpu: usize) -> Result<Arc<Self>> {
        let context = contexts::retained(gpu)?;
        let _entered = context.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let raw = unsafe { cu_get!(cuStreamCreate(flags)) }?;
        let stream = Owned { context: context.clone(), raw, destroy: sys::cuStreamDestroy_v2 };
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: peer_memory::location(context.gpu),
            win32SecurityAttributes: null_mut(),
            maxSize: 0,
            reserved: [0; 56],
        };
        let raw = unsafe { cu_get!(cuMemPoolCreate(&properties)) }?;
        let pool = Owned { context: context.clone(), raw, destroy: sys::cuMemPoolDestroy };
        Ok(Arc::new(Self { stream, pool, state: Mutex::default() }))
    }

    pub fn raw(&self) -> *mut c_void {
        self.stream.raw.cast()
    }

    fn context(&self) -> &Arc<Context> {
        &self.stream.context
    }

    /// Runs `body` with the stream's context current, which saves its methods a push and a pop.
    pub fn while_current<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _entered = self.context().enter()?;
        body()
    }

    /// Host memory that every GPU copies from and to without staging.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<(*mut c_void, Owner)> {
        let _entered = self.context().enter()?;
        let raw = unsafe { cu_get!(cuMemHostAlloc(bytes, sys::CU_MEMHOSTALLOC_PORTABLE)) }?;
        let context = self.context().clone();
        Ok((raw, Box::new(Owned { context, raw, destroy: sys::cuMemFreeHost })))
    }

    /// Allocated, and later freed, in the stream's order.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<(*mut c_void, Owner)> {
        let _entered = self.context().enter()?;
        // TensorRT takes no null address, even for an empty tensor.
        let bytes = bytes.max(1);
        let address =
            unsafe { cu_get!(cuMemAllocFromPoolAsync(bytes, self.pool.raw, self.stream.raw)) }
                .map_err(|cause| cause.context(format!("allocating {bytes} bytes")))?;
        lock(&self.state).allocated_bytes += bytes;
        Ok((address as _, Box::new(Allocation { stream: self.clone(), address, bytes })))
    }

    /// By default a pool unmaps all its free memory at each wait for the stream, and a loop that
    /// replaces its tensors at each step would map them all again. So it keeps room for that.
    fn free(&self, address: u64, allocated_bytes: usize) {
        const LEAST_KEPT: usize = 64 << 20;
        let mut kept = (2 * allocated_bytes + LEAST_KEPT) as u64;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        self.context().clean_up(|| unsafe {
            cu!(cuMemFreeAsync(address, self.stream.raw))?;
            cu!(cuMemPoolSetAttribute(self.pool.raw, threshold, (&raw mut kept).cast()))
        });
    }

    pub fn begin_capture(&self) -> Result<()> {
        let _entered = self.context().enter()?;
        let mut state = lock(&self.state);
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        unsafe { cu!(cuStreamBeginCapture_v2(self.stream.raw, mode)) }?;
        state.deferred = Some(Vec::new());
        Ok(())
    }

    /// Gives a `CUgraphExec`. The capture has ended even if this fails.
    pub fn end_capture(&self) -> Result<(*mut c_void, Owner)> {
        let mut state = lock(&self.state);
        let graph = Graph::end_capture(self.context(), self.stream.raw);
        for address in state.deferred.take().unwrap_or_default() {
            self.free(address, state.allocated_bytes);
        }
        drop(state);
        let graph = graph?;
        self.synchronize()?;
        Ok((graph.raw().cast(), Box::new(graph)))
    }

    pub fn synchronize(&self) -> Result<()> {
        self.while_current(|| unsafe { cu!(cuStreamSynchronize(self.stream.raw)) })
    }

    /// # Safety
    /// The context is current, and the graph and all that it names outlive the run.
    pub unsafe fn launch(&self, graph: *mut c_void) -> Result<()> {
        unsafe { cu!(cuGraphLaunch(graph.cast(), self.stream.raw)) }
    }

    /// # Safety
    /// The context is current, and both ranges outlive the copy. One is on the stream's GPU, and
    /// both are if there are several rows or planes.
    pub unsafe fn copy(&self, transfer: &Transfer) -> Result<()> {
        let Transfer { to, source, mut bytes, mut rows, mut planes, .. } = *transfer;
        if bytes == 0 || rows.count == 0 || planes.count == 0 {
            return Ok(());
        }
        if rows.to_pitch == bytes && rows.source_pitch == bytes {
            bytes *= rows.count;
            rows = Repeat { count: 1, to_pitch: bytes, source_pitch: bytes };
        }
        if rows.count == 1 && planes.count == 1 {
            return unsafe { self.copy_once(&Transfer { bytes, ..*transfer }) };
        }
        // The driver's 3D copy needs planes that are a whole number of rows apart. So this loops
        // over 2D copies, along the shorter axis if the other's pitch is within the driver's limit.
        let fits = planes.to_pitch.max(planes.source_pitch) <= i32::MAX as u64;
        if planes.count > rows.count && fits {
            (rows, planes) = (planes, rows);
        }
        (0..planes.count).try_for_each(|plane| {
            let copy = sys::CUDA_MEMCPY2D {
                srcXInBytes: 0,
                srcY: 0,
                srcMemoryType: CU_MEMORYTYPE_DEVICE,
                srcHost: std::ptr::null(),
                srcDevice: source + plane * planes.source_pitch,
                srcArray: null_mut(),
                srcPitch: rows.source_pitch as usize,
                dstXInBytes: 0,
                dstY: 0,
                dstMemoryType: CU_MEMORYTYPE_DEVICE,
                dstHost: null_mut(),
                dstDevice: to + plane * planes.to_pitch,
                dstArray: null_mut(),
                dstPitch: rows.to_pitch as usize,
                WidthInBytes: bytes as usize,
                Height: rows.count as usize,
            };
            unsafe { cu!(cuMemcpy2DAsync_v2(&copy, self.stream.raw)) }
        })
    }

    unsafe fn copy_once(&self, transfer: &Transfer) -> Result<()> {
        let Transfer { to, source, bytes, to_context, source_context, .. } = *transfer;
        let (own, bytes, stream) = (self.context().raw, bytes as usize, self.stream.raw);
        let [of_target, of_source] =
            [to_context, source_context].map(|it| if it == 0 { own } else { it as _ });
        if of_target == of_source {
            return unsafe { cu!(cuMemcpyAsync(to, source, bytes, stream)) };
        }
        // Other GPUs have no access to a stream-ordered pool, which `allocate` takes from and the
        // caller's library may. Only a peer copy works without that access.
        unsafe { cu!(cuMemcpyPeerAsync(to, of_target, source, of_source, bytes, stream)) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut state = lock(&self.stream.state);
        state.allocated_bytes -= self.bytes;
        match &mut state.deferred {
            Some(deferred) => deferred.push(self.address),
            None => self.stream.free(self.address, state.allocated_bytes),
        }
    }
}
