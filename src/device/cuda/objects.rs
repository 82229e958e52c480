//! Driver objects that free themselves: the kernels' module, graphs and events.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};

use super::driver::{Context, check, cu, cu_get};
use crate::device::backend::{RawStream, Replay, Stopwatch};
use crate::device::kernel::Kernel;
use crate::error::{Result, bail};
use crate::fork::ProcessMutex;

#[repr(align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

static FATBIN: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

struct Owned<T> {
    context: Arc<Context>,
    raw: *mut T,
    destroy: unsafe fn(*mut T) -> CUresult,
}

// SAFETY: driver handles may be used from any thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and `destroy` is its destructor.
        self.context.clean_up(|| check(unsafe { (self.destroy)(self.raw) }, "a destructor"));
    }
}

pub(super) struct Module {
    functions: HashMap<Kernel, sys::CUfunction>,
    /// False if the driver chose code built for a GPU older than Hopper, which never waits.
    pub supports_dependent_launch: bool,
    _module: Owned<sys::CUmod_st>,
}

// SAFETY: driver handles may be used from any thread, and these never change.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// One for each context. Copies of the code would compete for the instruction caches.
    pub fn of(context: &Arc<Context>) -> Result<Arc<Self>> {
        if FATBIN.0.is_empty() {
            bail!(Unavailable, "this build has no GPU code: build without TRTAR_CUDA_ARCHS=none");
        }
        static LOADED: ProcessMutex<Vec<(u64, Weak<Module>)>> = ProcessMutex::new();
        let (id, mut loaded) = (context.id()?, LOADED.lock());
        loaded.retain(|(_, module)| module.strong_count() > 0);
        let known = loaded.iter().filter(|(of, _)| *of == id).find_map(|(_, it)| it.upgrade());
        known.map_or_else(
            || {
                let module = Arc::new(Self::load(context, &FATBIN.0)?);
                loaded.push((id, Arc::downgrade(&module)));
                Ok(module)
            },
            Ok,
        )
    }

    /// Loads every kernel now, as a lazy load would wait behind a spinning one.
    fn load(context: &Arc<Context>, image: &[u8]) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: the image is a whole fatbin or text, and the names end in a zero.
        unsafe {
            let raw = cu_get!(cuModuleLoadData(image.as_ptr().cast::<c_void>()))?;
            let module = Owned { context: context.clone(), raw, destroy: sys::cuModuleUnload };
            let find = |kernel: Kernel| cu_get!(cuModuleGetFunction(raw, kernel.symbol().as_ptr()));
            let functions = Kernel::all().into_iter().map(|kernel| Ok((kernel, find(kernel)?)));
            let functions: HashMap<_, _> = functions.collect::<Result<_>>()?;
            for (_, &function) in functions.iter().filter(|(kernel, _)| kernel.waits_for_peers()) {
                prefer_shared_memory(function)?;
            }
            let ptx_version = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION;
            let built_for = cu_get!(cuFuncGetAttribute(ptx_version, functions[&Kernel::Probe]))?;
            Ok(Self { functions, supports_dependent_launch: built_for >= 90, _module: module })
        }
    }

    pub fn function(&self, kernel: Kernel) -> sys::CUfunction {
        self.functions[&kernel]
    }
}

/// A multiprocessor splits its cache into L1 and shared memory only when idle, and takes no kernel
/// that needs a larger carve-out than it has. Waiting blocks can be on all of them, so with the
/// driver's small choice they would shut out the very kernel that a late rank must run first.
///
/// # Safety
/// The function's module is loaded in the current context.
unsafe fn prefer_shared_memory(function: sys::CUfunction) -> Result<()> {
    let carveout = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    let largest = sys::CUshared_carveout::CU_SHAREDMEM_CARVEOUT_MAX_SHARED as i32;
    // SAFETY: the caller's promise.
    unsafe { cu!(cuFuncSetAttribute(function, carveout, largest)) }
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

    fn record(&self, which: usize, stream: RawStream) -> Result<()> {
        let _entered = self.0[which].context.enter()?;
        // SAFETY: the event lives.
        unsafe { cu!(cuEventRecord(self.0[which].raw, stream.as_ptr().cast())) }
    }
}

impl Stopwatch for Events {
    fn start(&self, stream: RawStream) -> Result<()> {
        self.record(0, stream)
    }

    fn stop(&self, stream: RawStream) -> Result<()> {
        self.record(1, stream)
    }

    fn elapsed(&self) -> Result<Duration> {
        let _entered = self.0[0].context.enter()?;
        // SAFETY: both events live.
        let milliseconds = unsafe { cu_get!(cuEventElapsedTime(self.0[0].raw, self.0[1].raw)) }?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds).max(0.0) / 1e3))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::cuda::gpu;

    /// Code for sm_80 has no wait for its predecessor, even when a newer GPU compiles it.
    #[test]
    fn dependent_launch_follows_the_ptx_and_not_the_gpu() {
        let Some(_alone) = crate::common::gpu() else { return };
        let context = Context::primary(gpu::by_index(0).unwrap()).unwrap();
        let supports = |target: &str| {
            let entry = |kernel: Kernel| {
                format!(".entry {} {{ ret; }}\n", kernel.symbol().to_string_lossy())
            };
            let entries: String = Kernel::all().into_iter().map(entry).collect();
            let ptx = format!(".version 7.8\n.target {target}\n.address_size 64\n{entries}\0");
            Module::load(&context, ptx.as_bytes()).map(|module| module.supports_dependent_launch)
        };
        assert_eq!(supports("sm_80"), Ok(false));
        match supports("sm_90") {
            Ok(supported) => assert!(supported),
            Err(_) => crate::common::skip(
                crate::common::Need::Gpu,
                "its second half needs Hopper or later",
            ),
        }
    }
}
