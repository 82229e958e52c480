//! NCCL as the baseline, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use libloading::Library;

use crate::cli::rank::Rank;
use crate::error::{Result, bail, error};
use crate::{DType, RawStream};

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

type AllReduce = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    usize,
    c_int,
    c_int,
    *mut c_void,
    *mut c_void,
) -> c_int;

/// The signatures below are those of `nccl.h`, which is the reason for every `unsafe` block here.
pub(super) struct Nccl {
    all_reduce: AllReduce,
    /// Null once aborted.
    comm: AtomicPtr<c_void>,
    library: &'static Library,
}

#[allow(clippy::undocumented_unsafe_blocks)]
impl Nccl {
    /// NCCL starts threads, so it is never unloaded.
    pub fn load() -> Result<&'static Library> {
        let library = unsafe { Library::new("libnccl.so.2") }.map_err(|_| {
            error!(
                Unavailable,
                "cannot load libnccl.so.2: put it on LD_LIBRARY_PATH, or drop nccl from --strategy"
            )
        })?;
        Ok(Box::leak(Box::new(library)))
    }

    /// Collective.
    pub fn join(library: &'static Library, rank: &mut Rank) -> Result<Self> {
        let nccl = Self {
            all_reduce: symbol(library, "ncclAllReduce")?,
            comm: AtomicPtr::default(),
            library,
        };
        let get_version: unsafe extern "C" fn(&mut c_int) -> c_int =
            symbol(library, "ncclGetVersion")?;
        let get_id: unsafe extern "C" fn(&mut Id) -> c_int = symbol(library, "ncclGetUniqueId")?;
        let init: unsafe extern "C" fn(*mut *mut c_void, c_int, Id, c_int) -> c_int =
            symbol(library, "ncclCommInitRank")?;

        let (mut version, mut id) = (0, Id([0; _]));
        nccl.check(unsafe { get_version(&mut version) })?;
        rank.note(format_args!(
            "NCCL {}.{}.{}",
            version / 10_000,
            version / 100 % 100,
            version % 100
        ));
        if rank.comm.rank() == 0 {
            nccl.check(unsafe { get_id(&mut id) })?;
        }
        let ids = rank.gather(id.0.to_vec())?;
        id.0.copy_from_slice(&ids[0]);
        let (world_size, own) = (rank.comm.world_size() as c_int, rank.comm.rank() as c_int);
        nccl.check(unsafe { init(nccl.comm.as_ptr(), world_size, id, own) }).map_err(|error| {
            error.context(
                "on a shared GPU, NCCL needs version 2.32 and NCCL_MULTI_RANK_GPU_ENABLE=1",
            )
        })?;
        Ok(nccl)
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
        let comm = self.comm.load(Ordering::Relaxed);
        if comm.is_null() {
            bail!(Timeout, "NCCL ran past the deadline, and was aborted");
        }
        self.check(unsafe {
            (self.all_reduce)(input, output, count, dtype, SUM, comm, on.as_ptr())
        })
    }

    /// NCCL's kernels have no deadline, so this aborts them if `body` takes too long.
    pub fn within<T>(&self, limit: Duration, body: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                if ended.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout) {
                    self.abort();
                }
            });
            body()
        })
    }

    fn abort(&self) {
        let comm = self.comm.swap(std::ptr::null_mut(), Ordering::Relaxed);
        let abort =
            symbol::<unsafe extern "C" fn(*mut c_void) -> c_int>(self.library, "ncclCommAbort");
        if let (false, Ok(abort)) = (comm.is_null(), abort) {
            unsafe { abort(comm) };
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let describe: unsafe extern "C" fn(c_int) -> *const c_char =
            symbol(self.library, "ncclGetErrorString")?;
        bail!(
            System,
            "NCCL failed: {}",
            unsafe { CStr::from_ptr(describe(status)) }.to_string_lossy()
        )
    }
}

/// Aborting frees the communicator too, and unlike destroying it never waits for a peer.
impl Drop for Nccl {
    fn drop(&mut self) {
        self.abort();
    }
}

fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: every caller gives the signature of `nccl.h`, and the library is never unloaded.
    let found = unsafe { library.get::<F>(name) };
    found.map(|symbol| *symbol).map_err(|_| error!(Unavailable, "libnccl.so.2 lacks {name}"))
}
