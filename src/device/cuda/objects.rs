//! Driver objects that free themselves.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};

use super::driver::{Context, check, cu, cu_get};
use crate::device::backend::{RawStream, Replay, Stopwatch};
use crate::error::Result;

pub(super) struct Owned<T> {
    pub context: Arc<Context>,
    pub raw: *mut T,
    pub destroy: unsafe fn(*mut T) -> CUresult,
}

// SAFETY: driver handles may be used from any thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and `destroy` is its destructor.
        self.context.clean_up(|| check(unsafe { (self.destroy)(self.raw) }, "a destructor"));
    }
}

pub(super) struct Graph(Owned<sys::CUgraphExec_st>);

impl Graph {
    pub fn end_capture(context: &Arc<Context>, stream: sys::CUstream) -> Result<Self> {
        let _entered = context.enter()?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: each handle is fresh from the driver, and owned at once.
        unsafe {
            cu!(cuStreamEndCapture(stream, &mut raw))?;
            let graph = Owned { context: context.clone(), raw, destroy: sys::cuGraphDestroy };
            let raw = cu_get!(cuGraphInstantiateWithFlags(graph.raw, 0))?;
            let runnable =
                Owned { context: context.clone(), raw, destroy: sys::cuGraphExecDestroy };
            // Left to the first launch, the upload could wait behind another rank's kernel.
            cu!(cuGraphUpload(raw, stream))?;
            Ok(Self(runnable))
        }
    }

    pub fn raw(&self) -> sys::CUgraphExec {
        self.0.raw
    }
}

impl Replay for Graph {
    fn launch(&self, stream: RawStream) -> Result<()> {
        let _entered = self.0.context.enter()?;
        // SAFETY: the graph lives, and `Graph::launch` vouches for what it names.
        unsafe { cu!(cuGraphLaunch(self.0.raw, stream.as_ptr().cast())) }
    }
}

pub(super) struct Events([Owned<sys::CUevent_st>; 2]);

impl Events {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let event = || -> Result<_> {
            // SAFETY: a context is current.
            let raw = unsafe { cu_get!(cuEventCreate(0)) }?;
            Ok(Owned { context: context.clone(), raw, destroy: sys::cuEventDestroy_v2 })
        };
        Ok(Self([event()?, event()?]))
    }
}

impl Stopwatch for Events {
    fn mark(&self, which: usize, stream: RawStream) -> Result<()> {
        let _entered = self.0[which].context.enter()?;
        // SAFETY: the event lives.
        unsafe { cu!(cuEventRecord(self.0[which].raw, stream.as_ptr().cast())) }
    }

    fn elapsed(&self) -> Result<Duration> {
        let _entered = self.0[0].context.enter()?;
        // SAFETY: both events live.
        let milliseconds = unsafe { cu_get!(cuEventElapsedTime(self.0[0].raw, self.0[1].raw)) }?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds).max(0.0) / 1e3))
    }
}
