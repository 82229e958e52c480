//! One rank of an NCCL communicator. It has no deadline of its own: another thread aborts it.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;

use super::library::{Comm, Id, Library};
use crate::device::RawStream;
use crate::dtype::DType;
use crate::error::{Result, bail, error, lock};

pub(crate) struct Session {
    library: &'static Library,
    /// Null once it has ended.
    comm: AtomicPtr<c_void>,
    in_use: Mutex<()>,
}

/// Every `unsafe` block calls a function of `nccl.h` on a communicator that has not ended.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Session {
    /// Collective, on the current GPU. It waits for the other ranks for as long as NCCL likes.
    pub fn join(
        library: &'static Library,
        id: &[u8],
        rank: usize,
        world_size: usize,
    ) -> Result<Self> {
        let id = Id(id.try_into().map_err(|_| error!(Mismatch, "rank 0 sent no id for NCCL"))?);
        let mut comm = std::ptr::null_mut();
        let status =
            unsafe { (library.init_rank)(&mut comm, world_size as c_int, id, rank as c_int) };
        library.check(status).map_err(|error| {
            error!(System, "{error}. NCCL_DEBUG=WARN says why. On a shared GPU it needs version 2.32 and NCCL_MULTI_RANK_GPU_ENABLE=1")
        })?;
        Ok(Self { library, comm: comm.into(), in_use: Mutex::default() })
    }

    /// # Safety
    /// As for [`Communicator::enqueue`](crate::Communicator::enqueue).
    pub unsafe fn enqueue(
        &self,
        count: usize,
        dtype: DType,
        (input, output): (*const c_void, *mut c_void),
        on: RawStream,
    ) -> Result<()> {
        const SUM: c_int = 0;
        let dtype = match dtype {
            DType::Float16 => 6,
            DType::Float32 => 7,
            DType::BFloat16 => 9,
        };
        let _in_use = lock(&self.in_use);
        let comm = self.comm.load(Ordering::Relaxed);
        if comm.is_null() {
            bail!(Timeout, "NCCL ran past the deadline, and was aborted");
        }
        self.library.check(unsafe {
            (self.library.all_reduce)(input, output, count, dtype, SUM, comm, on.as_ptr())
        })
    }

    /// A failure of its network threads, such as a connection that closed. Not beside `abort`.
    pub fn status(&self) -> Result<()> {
        let (comm, mut status) = (self.comm.load(Ordering::Relaxed), 0);
        if !comm.is_null() {
            unsafe { (self.library.get_async_error)(comm, &mut status) };
        }
        self.library.check(status)
    }

    /// Ends its kernels. It returns only once the graphs that hold them are gone.
    pub fn abort(&self) {
        self.end(self.library.abort);
    }

    /// Lets what it still has to send go out, which may take a peer's help.
    pub fn close(&self) {
        self.end(self.library.destroy);
    }

    fn end(&self, function: unsafe extern "C" fn(Comm) -> c_int) {
        let comm = self.comm.swap(std::ptr::null_mut(), Ordering::Relaxed);
        // A call on its way out gets a moment. One that waits for a peer ends only by the abort.
        for _ in (0..100).take_while(|_| self.in_use.try_lock().is_err()) {
            std::thread::sleep(Duration::from_millis(1));
        }
        if !comm.is_null() {
            unsafe { function(comm) };
        }
    }
}

/// Aborting frees it too, and never waits for a peer.
impl Drop for Session {
    fn drop(&mut self) {
        self.abort();
    }
}
