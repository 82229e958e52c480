//! The functions of `nccl.h` that we call.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::error::{Result, bail, error};

pub(super) type Comm = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Id(pub [u8; 128]);

/// `ncclConfig_t` as NCCL 2.14 had it. Later versions take defaults for the fields that it lacks.
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    /// Fills the struct out to its size. It is `cgaClusterSize` in later versions, which ignore it.
    unset: c_int,
}

impl Config {
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21400,
        blocking: 0,
        unset: c_int::MIN,
    };
    /// NCCL's default. A call that is stuck on the host then cannot be aborted.
    pub const BLOCKING: Self = Self { blocking: 1, ..Self::NON_BLOCKING };
}

/// `ncclInProgress`: a non-blocking communicator has taken the call, and works on it in the background.
pub(super) const IN_PROGRESS: c_int = 7;

type Reduction = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    usize,
    c_int,
    c_int,
    Comm,
    *mut c_void,
) -> c_int;
type Transfer<Data> = unsafe extern "C" fn(Data, usize, c_int, c_int, Comm, *mut c_void) -> c_int;

pub(crate) struct Library {
    pub(super) get_unique_id: unsafe extern "C" fn(&mut Id) -> c_int,
    pub(super) init_rank: unsafe extern "C" fn(&mut Comm, c_int, Id, c_int, &Config) -> c_int,
    pub(super) all_reduce: Reduction,
    pub(super) reduce_scatter: Reduction,
    pub(super) all_gather:
        unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, Comm, *mut c_void) -> c_int,
    pub(super) send: Transfer<*const c_void>,
    pub(super) receive: Transfer<*mut c_void>,
    pub(super) group_start: unsafe extern "C" fn() -> c_int,
    pub(super) group_end: unsafe extern "C" fn() -> c_int,
    pub(super) get_async_error: unsafe extern "C" fn(Comm, &mut c_int) -> c_int,
    pub(super) destroy: unsafe extern "C" fn(Comm) -> c_int,
    pub(super) abort: unsafe extern "C" fn(Comm) -> c_int,
    get_version: unsafe extern "C" fn(&mut c_int) -> c_int,
    get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// The one in the process, such as PyTorch's, or else the one on the library path.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        LOADED.get().map_or_else(|| Self::load().map(|library| LOADED.get_or_init(|| library)), Ok)
    }

    fn load() -> Result<Self> {
        // SAFETY: NCCL is made to be opened.
        let library = unsafe { libloading::Library::new("libnccl.so.2") };
        let library = library.map_err(|_| {
            error!(Unavailable, "cannot load libnccl.so.2: put it on LD_LIBRARY_PATH")
        })?;
        // NCCL starts threads, so it is never unloaded.
        let library = &*Box::leak(Box::new(library));
        Ok(Self {
            get_unique_id: symbol(library, "ncclGetUniqueId")?,
            init_rank: symbol(library, "ncclCommInitRankConfig")?,
            all_reduce: symbol(library, "ncclAllReduce")?,
            reduce_scatter: symbol(library, "ncclReduceScatter")?,
            all_gather: symbol(library, "ncclAllGather")?,
            send: symbol(library, "ncclSend")?,
            receive: symbol(library, "ncclRecv")?,
            group_start: symbol(library, "ncclGroupStart")?,
            group_end: symbol(library, "ncclGroupEnd")?,
            get_async_error: symbol(library, "ncclCommGetAsyncError")?,
            destroy: symbol(library, "ncclCommDestroy")?,
            abort: symbol(library, "ncclCommAbort")?,
            get_version: symbol(library, "ncclGetVersion")?,
            get_error_string: symbol(library, "ncclGetErrorString")?,
        })
    }

    pub fn version(&self) -> String {
        let mut version = 0;
        // SAFETY: the signature is that of `nccl.h`.
        unsafe { (self.get_version)(&mut version) };
        format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
    }

    /// For one rank to make, and hand to the rest. NCCL listens for them from then on.
    pub fn new_id(&self) -> Result<Vec<u8>> {
        let mut id = Id([0; _]);
        // SAFETY: the signature is that of `nccl.h`.
        self.check(unsafe { (self.get_unique_id)(&mut id) }).map(|()| id.0.into())
    }

    pub(super) fn check(&self, status: c_int) -> Result<()> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: it returns a constant string for any status.
        let text = unsafe { CStr::from_ptr((self.get_error_string)(status)) };
        bail!(System, "NCCL failed: {}", text.to_string_lossy())
    }
}

fn symbol<F: Copy>(library: &libloading::Library, name: &str) -> Result<F> {
    // SAFETY: each field has the signature of `nccl.h`.
    let found = unsafe { library.get::<F>(name) };
    found.map(|symbol| *symbol).map_err(|_| error!(Unavailable, "libnccl.so.2 lacks {name}"))
}
