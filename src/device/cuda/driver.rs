//! Loading the CUDA driver, checking its calls, and borrowing a context.

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUresult};

use crate::error::{Result, bail, error};
use crate::fork::ProcessLocal;
use crate::log::log;

/// Calls the driver, and names the call if it fails. The caller vouches for the arguments.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::driver::check(
            cudarc::driver::sys::$function($($argument),*),
            stringify!($function),
        )
    };
}

/// As `cu!`, for a call that returns its result through its first argument.
macro_rules! cu_get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::zeroed();
        $crate::device::cuda::driver::cu!($function(&mut result, $($argument),*)).map(|()| result)
    }};
}

pub(super) use {cu, cu_get};

pub(super) fn check(status: CUresult, call: &str) -> Result<()> {
    status.result().map_err(|failure| {
        let text = failure.error_string().map_or("unknown error".into(), |s| s.to_string_lossy());
        error!(System, "{call} failed: {text} (CUDA error {})", status as u32)
    })
}

/// cudarc panics on a missing library or symbol, so nothing calls it before this has succeeded.
pub(super) fn load() -> Result<()> {
    static LOADED: OnceLock<ProcessLocal<Result<()>>> = OnceLock::new();
    let loaded = LOADED.get_or_init(|| ProcessLocal::new(load_once()));
    Result::clone(loaded)?;
    loaded.get().map(drop).map_err(|_| {
        error!(
            Unavailable,
            "CUDA does not work in the child of a fork once the parent has used it: start the \
             process by spawning it"
        )
    })
}

fn load_once() -> Result<()> {
    const WITHOUT_GPU: &str = "or use the host device (--device host)";
    // SAFETY: this opens the driver library, which is made to be opened.
    if !unsafe { sys::is_culib_present() } {
        bail!(Unavailable, "no NVIDIA driver (libcuda.so.1) was found: install one, {WITHOUT_GPU}");
    }
    let (major, minor) = supported_cuda()?;
    let needed = env!("TRTAR_CUDA_MAJOR");
    if needed.parse().is_ok_and(|needed: i32| major < needed) {
        bail!(
            Unavailable,
            "the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and this build needs {needed}.0. \
             Upgrade the driver, or rebuild with CUDA_HOME naming a toolkit that it supports (12 or later)"
        );
    }
    // SAFETY: takes no pointer.
    unsafe { cu!(cuInit(0)) }.map_err(|cause| {
        error!(
            Unavailable,
            "no usable GPU: {cause}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, {WITHOUT_GPU}"
        )
    })
}

/// The latest CUDA that a usable driver supports, as major and minor.
pub(crate) fn version() -> Result<(i32, i32)> {
    load()?;
    supported_cuda()
}

fn supported_cuda() -> Result<(i32, i32)> {
    // SAFETY: every driver has this call, and it needs no cuInit.
    let version = unsafe { cu_get!(cuDriverGetVersion()) }?;
    Ok((version / 1000, version % 1000 / 10))
}

pub(super) fn current_context() -> Result<CUcontext> {
    load()?;
    // SAFETY: the driver is loaded.
    unsafe { cu_get!(cuCtxGetCurrent()) }
}

pub(super) struct Context {
    pub raw: CUcontext,
    pub gpu: CUdevice,
    retained: bool,
}

// SAFETY: a context may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn primary(gpu: CUdevice) -> Result<Arc<Self>> {
        // SAFETY: released on drop.
        let raw = unsafe { cu_get!(cuDevicePrimaryCtxRetain(gpu)) }?;
        Ok(Arc::new(Self { raw, gpu, retained: true }))
    }

    /// The thread's current context, which stays its creator's to destroy.
    pub fn current() -> Result<Option<Arc<Self>>> {
        let raw = current_context()?;
        if raw.is_null() {
            return Ok(None);
        }
        // SAFETY: a context is current.
        let gpu = unsafe { cu_get!(cuCtxGetDevice()) }?;
        Ok(Some(Arc::new(Self { raw, gpu, retained: false })))
    }

    /// The driver never reuses this id, whereas a new context may get a destroyed one's address.
    pub fn id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the context lives.
        unsafe { cu!(cuCtxGetId(self.raw, &mut id)) }.map(|()| id)
    }

    /// Makes it current until the guard drops.
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the driver is loaded, and the context lives.
        let pushed = unsafe {
            let elsewhere = cu_get!(cuCtxGetCurrent())? != self.raw;
            if elsewhere {
                cu!(cuCtxPushCurrent_v2(self.raw))?;
            }
            elsewhere
        };
        Ok(Entered { pushed })
    }

    /// Runs a destructor's driver call. It fails only in a context that is already lost.
    pub fn clean_up(&self, call: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.enter().and_then(|_entered| call()) {
            log!(DEBUG, "while cleaning up: {error}");
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.retained {
            // SAFETY: pairs with the retain in `primary`.
            let _ = unsafe { cu!(cuDevicePrimaryCtxRelease_v2(self.gpu)) };
        }
    }
}

pub(in crate::device) struct Entered {
    pushed: bool,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: pairs with the push in `enter`.
            let _ = unsafe { cu_get!(cuCtxPopCurrent_v2()) };
        }
    }
}
