//! Graphs that run in a green context.
//!
//! `cuCtxSynchronize` on the primary context waits for kernels on a green context's streams, but not
//! for graphs there (seen with driver 580). The green context is the caller's and may be gone, so it
//! cannot be waited for either. Such a graph therefore holds the memory that its calls use.

use std::ffi::c_void;

use cudarc::driver::sys;

use super::capture::Capture;
use super::driver::{cu, cu_get};
use super::{Cuda, native};
use crate::device::backend::RawStream;
use crate::error::Result;
use crate::fork::ProcessMutex;

/// What graphs have let go of. The driver's callback may make no CUDA call, and so free nothing.
static RELEASED: ProcessMutex<Vec<Box<dyn Send>>> = ProcessMutex::new();

pub(crate) fn drop_what_graphs_released() {
    let released = std::mem::take(&mut *RELEASED.lock());
    drop(released);
}

impl Cuda {
    pub fn share_with_graph(
        &self,
        stream: RawStream,
        owner: impl FnOnce() -> Box<dyn Send>,
    ) -> Result<()> {
        unsafe extern "C" fn release(owner: *mut c_void) {
            RELEASED.lock().push(*unsafe { Box::from_raw(owner.cast()) });
        }
        let (_entered, stream) = (self.enter()?, native(stream));
        let mut context = std::ptr::null_mut();
        unsafe {
            cu!(cuStreamGetCtx(stream, &mut context))?;
            if context == self.context.raw {
                return Ok(());
            }
            let Some(Capture { graph, .. }) = Capture::of(stream)? else { return Ok(()) };
            let owner = Box::into_raw(Box::new(owner())).cast();
            let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
            let object = cu_get!(cuUserObjectCreate(owner, Some(release), 1, flags))?;
            let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
            cu!(cuGraphRetainUserObject(graph, object, 1, moved))
        }
    }
}
