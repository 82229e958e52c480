//! GPUs and their contexts, for a caller that has no binding of the driver.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::driver::{self, Context, cu, cu_get};
use super::{Owner, gpu};
use crate::error::{Result, error};
use crate::fork::ProcessMutex;

/// -1 if there is no driver. A driver that is there and does not work is an error.
pub(crate) fn count_gpus() -> Result<c_int> {
    const DRIVER: &str = "libcuda.so.1";
    // SAFETY: this opens the driver library, which is made to be opened.
    let _opened = match unsafe { libloading::Library::new(DRIVER) } {
        Ok(opened) => opened,
        Err(error) => {
            // `dlopen` gives only a text, which starts with the name of the file that is at fault.
            let cause = std::error::Error::source(&error).unwrap_or(&error).to_string();
            let is_absent = cause.starts_with(DRIVER) && cause.contains("No such file");
            return if is_absent { Ok(-1) } else { Err(error!(Unavailable, "{cause}")) };
        }
    };
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => Ok(0),
        status => driver::check(status, "cuInit").and_then(|()| Ok(gpu::gpu_count()? as c_int)),
    }
}

pub(crate) fn gpu_of(address: *const c_void) -> Result<c_int> {
    driver::load()?;
    let (mut gpu, which) = (0, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    unsafe { cu!(cuPointerGetAttribute((&raw mut gpu).cast(), which, address as u64)) }?;
    Ok(gpu)
}

/// A GPU's primary context. Like TensorRT, which uses it too, this never releases it.
pub(super) fn retained(index: usize) -> Result<Arc<Context>> {
    static RETAINED: ProcessMutex<Vec<Arc<Context>>> = ProcessMutex::new();
    let (gpu, mut retained) = (gpu::by_index(index)?, RETAINED.lock());
    if let Some(known) = retained.iter().find(|it| it.gpu == gpu) {
        return Ok(known.clone());
    }
    Context::primary(gpu).inspect(|context| retained.push(context.clone()))
}

/// Valid only while another owner, such as a communicator, retains it.
pub(crate) fn primary_context(index: usize) -> Result<*mut c_void> {
    Ok(Context::primary(gpu::by_index(index)?)?.raw.cast())
}

/// The thread's context and its GPU. It does not start CUDA, which reads its variables then.
pub(crate) fn current_context() -> Option<(*mut c_void, c_int)> {
    if !unsafe { sys::is_culib_present() } {
        return None;
    }
    let context = unsafe { cu_get!(cuCtxGetCurrent()) }.ok().filter(|it| !it.is_null())?;
    Some((context.cast(), unsafe { cu_get!(cuCtxGetDevice()) }.ok()?))
}

/// # Safety
/// The context lives until the matching [`pop_context`].
pub(crate) unsafe fn push_context(context: *mut c_void) -> Result<()> {
    driver::load()?;
    unsafe { cu!(cuCtxPushCurrent_v2(context.cast())) }
}

pub(crate) fn pop_context() -> Result<()> {
    driver::load()?;
    unsafe { cu_get!(cuCtxPopCurrent_v2()) }.map(drop)
}

/// # Safety
/// The context lives.
unsafe fn within<T>(context: *mut c_void, body: impl FnOnce() -> Result<T>) -> Result<T> {
    unsafe { push_context(context) }?;
    let outcome = body();
    pop_context().and(outcome)
}

/// Waits for a stream of the context, or with `None` for all.
///
/// # Safety
/// Both live.
pub(crate) unsafe fn synchronize(context: *mut c_void, stream: Option<*mut c_void>) -> Result<()> {
    unsafe {
        within(context, || match stream {
            Some(stream) => cu!(cuStreamSynchronize(stream.cast())),
            None => cu!(cuCtxSynchronize()),
        })
    }
}

/// Memory from the GPU's current pool, which is allocated and freed in the order of a caller's stream.
///
/// # Safety
/// The context and the stream outlive the owner.
pub(crate) unsafe fn allocate(
    context: *mut c_void,
    stream: *mut c_void,
    bytes: usize,
) -> Result<(*mut c_void, Owner)> {
    struct Allocation {
        context: usize,
        stream: usize,
        address: u64,
    }
    impl Drop for Allocation {
        fn drop(&mut self) {
            let Self { context, stream, address } = *self;
            // It fails only in a context that is already lost.
            let _ = unsafe { within(context as _, || cu!(cuMemFreeAsync(address, stream as _))) };
        }
    }
    let address = unsafe { within(context, || cu_get!(cuMemAllocAsync(bytes, stream.cast()))) }?;
    Ok((address as _, Box::new(Allocation { context: context as _, stream: stream as _, address })))
}
