//! Runs a list of copies and graph launches on all the ranks of a session.
//!
//! `cudaGraphLaunch` can block until the graph's first kernels have run, and those wait for the
//! peers'. So each rank has a thread of its own.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::comm::Communicator;
use crate::device::{EngineStream, Owner, Transfer};
use crate::error::{Error, ErrorKind, Result, bail, catch_panic, error, lock};

/// Waking a parked thread takes tens of microseconds. A decoder's next step comes within this time,
/// so a rank's thread spins for that long before it parks.
const IDLE_SPIN: Duration = Duration::from_millis(2);
/// Beside a call that is longer than this, the time to wake the caller does not matter.
const CALLER_SPIN: Duration = Duration::from_millis(10);
/// Python runs signal handlers only between calls into C, so no wait is longer than this.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

/// `trtar_operation` of the C header.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Operation {
    rank: u64,
    graph: u64,
    waits: u64,
    transfer: Transfer,
}

struct Rank {
    stream: Arc<EngineStream>,
    comm: Mutex<Option<Communicator>>,
    operations: Mutex<Vec<Operation>>,
}

#[derive(Default)]
struct Shared {
    ranks: Vec<Rank>,
    /// Counts the calls. A change starts the ranks' threads.
    calls: AtomicU64,
    /// How many ranks have yet to reach their launch, and to end the call.
    uploading: AtomicUsize,
    running: AtomicUsize,
    errors: Mutex<Vec<Error>>,
    caller: Mutex<Option<Thread>>,
    is_closed: AtomicBool,
}

pub(crate) struct Runner {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// Freed after the threads have ended, which may be copying from it.
    pinned: Vec<Owner>,
}

impl Runner {
    /// Streams that are made together get hardware queues of their own, should ranks share a GPU.
    pub fn new(gpus: &[usize]) -> Result<Self> {
        let rank = |&gpu| {
            let (comm, operations) = Default::default();
            Ok(Rank { stream: EngineStream::new(gpu)?, comm, operations })
        };
        let ranks = gpus.iter().map(rank).collect::<Result<_>>()?;
        let shared = Arc::new(Shared { ranks, ..Shared::default() });
        let mut runner = Self { shared, threads: Vec::new(), pinned: Vec::new() };
        for rank in 0..gpus.len() {
            let (shared, name) = (runner.shared.clone(), format!("trtar rank {rank}"));
            let spawned = thread::Builder::new().name(name).spawn(move || shared.serve(rank));
            runner.threads.push(spawned.map_err(|it| error!(System, "starting a thread: {it}"))?);
        }
        Ok(runner)
    }

    fn rank(&self, rank: usize) -> Result<&Rank> {
        self.shared
            .ranks
            .get(rank)
            .ok_or_else(|| error!(InvalidArgument, "there is no rank {rank}"))
    }

    pub fn stream(&self, rank: usize) -> Result<&Arc<EngineStream>> {
        Ok(&self.rank(rank)?.stream)
    }

    pub fn allocate_pinned(&mut self, bytes: usize) -> Result<*mut std::ffi::c_void> {
        let (address, owner) = self.stream(0)?.allocate_pinned(bytes)?;
        self.pinned.push(owner);
        Ok(address)
    }

    /// The communicator that a rank checks after its work, and aborts if that fails.
    pub fn attach(&self, rank: usize, comm: Option<Communicator>) -> Result<()> {
        self.rank(rank).map(|rank| *lock(&rank.comm) = comm)
    }

    /// Starts the operations, and then is as [`wait`](Self::wait).
    ///
    /// # Safety
    /// All that they name lives until `wait` has given true or an error. One thread calls at a time.
    pub unsafe fn run(&self, operations: &[Operation]) -> Result<bool> {
        let shared = &*self.shared;
        if shared.running.load(Ordering::Acquire) != 0 {
            bail!(InvalidArgument, "the last call is still running");
        }
        operations.iter().try_for_each(|it| self.rank(it.rank as usize).map(drop))?;
        for (number, rank) in (0..).zip(&shared.ranks) {
            let mut own = lock(&rank.operations);
            own.clear();
            own.extend(operations.iter().filter(|it| it.rank == number));
        }
        lock(&shared.errors).clear();
        shared.uploading.store(shared.ranks.len(), Ordering::Relaxed);
        shared.running.store(shared.ranks.len(), Ordering::Relaxed);
        shared.calls.fetch_add(1, Ordering::Release);
        self.wake();
        spin(CALLER_SPIN, || shared.is_idle());
        self.wait()
    }

    /// Whether every rank has ended its operations. It gives up after [`LONGEST_WAIT`].
    pub fn wait(&self) -> Result<bool> {
        let shared = &*self.shared;
        if !shared.is_idle() {
            *lock(&shared.caller) = Some(thread::current());
            if !shared.is_idle() {
                thread::park_timeout(LONGEST_WAIT);
            }
            if !shared.is_idle() {
                return Ok(false);
            }
        }
        // The other ranks' errors only say that one has gone.
        let is_echo = |it: &Error| matches!(it.kind(), ErrorKind::Aborted | ErrorKind::PeerFailed);
        lock(&shared.errors).drain(..).min_by_key(is_echo).map_or(Ok(true), Err)
    }

    fn wake(&self) {
        self.threads.iter().for_each(|it| it.thread().unpark());
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::Release);
        self.wake();
        self.threads.drain(..).for_each(|it| drop(it.join()));
    }
}

impl Shared {
    fn is_idle(&self) -> bool {
        self.running.load(Ordering::Acquire) == 0
    }

    fn serve(&self, rank: usize) {
        for served in 0.. {
            let is_closed = || self.is_closed.load(Ordering::Acquire);
            let has_call = || self.calls.load(Ordering::Acquire) != served;
            spin(IDLE_SPIN, || has_call() || is_closed());
            while !is_closed() && !has_call() {
                thread::park();
            }
            if !has_call() {
                return;
            }
            if let Err(error) = self.run(&self.ranks[rank]) {
                lock(&self.errors).push(error);
            }
            if self.running.fetch_sub(1, Ordering::AcqRel) == 1 {
                lock(&self.caller).take().inspect(Thread::unpark);
            }
        }
    }

    fn run(&self, rank: &Rank) -> Result<()> {
        let (operations, comm) = (lock(&rank.operations), lock(&rank.comm));
        let launch = operations.iter().position(|it| it.graph != 0).unwrap_or(operations.len());
        let (uploads, rest) = operations.split_at(launch);
        let uploaded = rank.enqueue(uploads);
        // A copy from pageable memory or from another GPU may wait for a whole GPU. So no kernel that
        // waits for a peer is launched until every rank has made its copies.
        self.uploading.fetch_sub(1, Ordering::AcqRel);
        spin(Duration::MAX, || rest.is_empty() || self.uploading.load(Ordering::Acquire) == 0);
        let enqueued = uploaded.and_then(|()| rank.enqueue(rest));
        if let (Err(_), Some(comm)) = (&enqueued, &*comm) {
            // The peers would wait for this rank until their deadline.
            comm.abort();
        }
        // Even after a failure, as the caller may free the memory of the copies once this returns.
        let ended = enqueued.and(rank.stream.synchronize());
        // A replay runs no host code, so only the communicator can report a failure.
        ended.and_then(|()| comm.as_ref().map_or(Ok(()), Communicator::status))
    }
}

impl Rank {
    fn enqueue(&self, operations: &[Operation]) -> Result<()> {
        let one = |operation: &Operation| {
            if operation.waits != 0 {
                self.stream.synchronize()?;
            }
            match operation.graph {
                // SAFETY: the promise of `Runner::run`'s caller, and the context is current.
                0 => unsafe { self.stream.copy(&operation.transfer) },
                // SAFETY: as above.
                graph => unsafe { self.stream.launch(graph as _) },
            }
        };
        catch_panic(|| self.stream.while_current(|| operations.iter().try_for_each(one)))
    }
}

/// Returns once `is_over` holds or the time has passed. It yields, as there may be too few cores.
fn spin(longest: Duration, is_over: impl Fn() -> bool) {
    let start = Instant::now();
    while start.elapsed() < longest {
        for _ in 0..256 {
            if is_over() {
                return;
            }
            std::hint::spin_loop();
        }
        thread::yield_now();
    }
}
