//! One rank of an NCCL communicator. It has no deadline of its own: another thread aborts it.
//!
//! NCCL forbids an abort while any thread is inside a call, so every call holds a lock that the
//! abort takes too. The fallback's communicator is a non-blocking one, whose calls return at once.

use std::ffi::c_int;
use std::sync::Mutex;

use super::library::{Comm, Config, IN_PROGRESS, Id, Library};
use crate::device::RawStream;
use crate::dtype::DType;
use crate::error::{Result, bail, error, lock};
use crate::operation::{Description, Tensors};
use crate::pattern::Flow;

const SUM: c_int = 0;

fn code_of(dtype: Option<DType>) -> c_int {
    match dtype {
        None => 1,
        Some(DType::Float16) => 6,
        Some(DType::Float32) => 7,
        Some(DType::BFloat16) => 9,
    }
}

pub(crate) struct Session {
    library: &'static Library,
    pub world_size: usize,
    /// `None` once it has ended.
    comm: Mutex<Option<Comm>>,
}

// SAFETY: NCCL allows a communicator on any thread, one at a time, which the mutex sees to.
unsafe impl Send for Session {}
// SAFETY: as above.
unsafe impl Sync for Session {}

/// Every `unsafe` block calls a function of `nccl.h` on a communicator that has not ended.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Session {
    /// Collective, on the current GPU. A non-blocking one has joined only once it
    /// [is ready](Self::is_ready).
    pub fn join(
        library: &'static Library,
        id: &[u8],
        rank: usize,
        world_size: usize,
        config: Config,
    ) -> Result<Self> {
        let id = Id(id.try_into().map_err(|_| error!(Mismatch, "rank 0 sent no id for NCCL"))?);
        let mut comm = std::ptr::null_mut();
        let (size, rank) = (world_size as c_int, rank as c_int);
        library.check(unsafe { (library.init_rank)(&mut comm, size, id, rank, &config) })?;
        Ok(Self { library, world_size, comm: Some(comm).into() })
    }

    /// Enqueues the call's collective, and so for a fused norm only the sum.
    ///
    /// # Safety
    /// As for [`Communicator::enqueue`](crate::Communicator::enqueue), and the call has been checked.
    pub unsafe fn run(
        &self,
        call: &Description,
        (input, output): Tensors,
        on: RawStream,
    ) -> Result<()> {
        let (nccl, dtype, on) = (self.library, code_of(call.dtype), on.as_ptr());
        let (flow @ Flow { splits, joins, .. }, (rows, bytes)) =
            (call.flow(), call.rows_and_bytes());
        let count = bytes / call.dtype.map_or(1, DType::size);
        if !splits && !joins {
            return self.enqueue(|comm| {
                nccl.check(unsafe {
                    (nccl.all_reduce)(input, output, rows * count, dtype, SUM, comm, on)
                })
            });
        }
        // NCCL splits and joins only on the first axis, so each row is a call, and all form one group.
        let (shards_in, shards_out) = flow.shards(self.world_size);
        let enqueue_row = |comm, row: usize| unsafe {
            let from = |rank| input.wrapping_byte_add((row * shards_in + rank) * bytes);
            let to = |rank| output.wrapping_byte_add((row * shards_out + rank) * bytes);
            match (splits, joins) {
                (false, _) => nccl.check((nccl.all_gather)(from(0), to(0), count, dtype, comm, on)),
                (_, false) => {
                    nccl.check((nccl.reduce_scatter)(from(0), to(0), count, dtype, SUM, comm, on))
                }
                _ => (0..self.world_size).try_for_each(|peer| {
                    nccl.check((nccl.send)(from(peer), count, dtype, peer as c_int, comm, on))?;
                    nccl.check((nccl.receive)(to(peer), count, dtype, peer as c_int, comm, on))
                }),
            }
        };
        self.enqueue(|comm| {
            nccl.check(unsafe { (nccl.group_start)() })?;
            let enqueued = (0..rows).try_for_each(|row| enqueue_row(comm, row));
            enqueued.and(nccl.check(unsafe { (nccl.group_end)() }))
        })
    }

    /// Returns once NCCL's background thread has put the kernels on the stream, so that what the
    /// caller enqueues next runs after them.
    fn enqueue(&self, call: impl FnOnce(Comm) -> Result<()>) -> Result<()> {
        self.while_alive(call)?;
        while !self.is_ready()? {
            std::thread::yield_now();
        }
        Ok(())
    }

    fn while_alive<T>(&self, body: impl FnOnce(Comm) -> Result<T>) -> Result<T> {
        match *lock(&self.comm) {
            Some(comm) => body(comm),
            None => bail!(Timeout, "NCCL ran past the deadline, and was aborted"),
        }
    }

    /// Whether its last call has been carried out. An error if that failed, or if NCCL's network
    /// threads have, as when a connection closes.
    pub fn is_ready(&self) -> Result<bool> {
        self.while_alive(|comm| {
            let mut status = 0;
            self.library.check(unsafe { (self.library.get_async_error)(comm, &mut status) })?;
            self.library.check(status).map(|()| status != IN_PROGRESS)
        })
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
        let comm = lock(&self.comm).take();
        if let Some(comm) = comm {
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
