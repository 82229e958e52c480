//! Calls that are handed to NCCL, and the thread that holds them to the deadline.
//!
//! A small kernel before and after each call leaves a mark in host memory, also when a graph replays
//! it. Marks that stand still within a call mean that it is stuck.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use super::call::AllReduce;
use crate::abi::{trtar_progress, trtar_progress_args, trtar_signature};
use crate::bootstrap::{Limit, Mesh};
use crate::device::{Device, DeviceKind, Kernel, Memory, RawStream, Stream};
use crate::dtype::DType;
use crate::error::{Error, Result, bail, error};
use crate::nccl::{Library, Session};
use crate::select::Grid;

const STEP: &str = "starting NCCL";
const POLL: Duration = Duration::from_millis(5);
/// How long a drop waits for NCCL to end, which it may not while a graph or a peer holds it.
const GRACE: Duration = Duration::from_secs(2);
/// NCCL connects an algorithm at its first use, and these sizes reach its tree and its ring.
const WARM_UP_COUNTS: [usize; 2] = [1, 4 << 20];

pub(super) struct Handoff {
    shared: Arc<Shared>,
    /// Dropping the first tells the watchdog to close, and it drops its end of the second when done.
    watchdog: std::sync::Mutex<Option<(mpsc::Sender<()>, mpsc::Receiver<()>)>>,
}

struct Shared {
    rank: usize,
    limit: Limit,
    session: Session,
    count: Memory,
    progress: Memory,
    failure: OnceLock<Error>,
}

impl Handoff {
    /// Collective. If it fails on one rank, it fails on all.
    pub fn start(device: &Device, mesh: &mut Mesh, limit: Limit) -> Result<Self> {
        let (rank, world_size) = (mesh.member().rank, mesh.member().world_size);
        let library = match device.kind() {
            DeviceKind::Cuda => Library::get(),
            DeviceKind::Host => Err(error!(Unavailable, "NCCL runs only on a GPU")),
        };
        let id = library
            .clone()
            .and_then(|library| if rank == 0 { library.new_id() } else { Ok(Vec::new()) });
        let (id, library) = (mesh.all_gather(STEP, id)?.swap_remove(0), library?);

        // Nothing can abort NCCL's own set-up, so a thread that is stuck in it is left behind.
        let (device, own_limit) = (device.clone(), limit.clone());
        let (sender, receiver) = mpsc::channel();
        spawn(move || {
            let join = || {
                Self::new(&device, Session::join(library, &id, rank, world_size)?, rank, own_limit)
            };
            let _ = sender.send(device.while_current(join));
        })?;
        let start = Instant::now();
        let started =
            loop {
                match (receiver.recv_timeout(POLL), limit.expired(start)) {
                    (Ok(started), _) => break started,
                    (_, Ok(false)) => {}
                    (_, expired) => break expired.and(Err(error!(
                        Timeout,
                        "NCCL did not start within {:?}: NCCL_DEBUG=INFO says what it waits for",
                        limit.timeout
                    ))),
                }
            };
        mesh.all_gather(STEP, started.as_ref().map(drop).map_err(Clone::clone))?;
        started
    }

    fn new(device: &Device, session: Session, rank: usize, limit: Limit) -> Result<Self> {
        let stream = Stream::new(device)?;
        let (count, scratch) = (
            Memory::allocate(device, size_of::<u64>())?,
            Memory::allocate(device, 4 * WARM_UP_COUNTS[1])?,
        );
        let progress = Memory::pinned(device, size_of::<trtar_progress>())?;
        let shared =
            Arc::new(Shared { rank, limit, session, count, progress, failure: OnceLock::new() });
        let ((closing, closed), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let watched = shared.clone();
        spawn(move || {
            watched.watch(&closed);
            drop((watched, running));
        })?;
        let handoff = Self { shared, watchdog: Some((closing, ended)).into() };

        let reset = || handoff.shared.count.fill(0..size_of::<u64>(), 0, &stream);
        reset()?;
        for count in WARM_UP_COUNTS {
            // SAFETY: the scratch holds that many, and waits for the device when dropped.
            unsafe {
                handoff.enqueue(
                    AllReduce::new(count, DType::Float32),
                    scratch.at(0),
                    scratch.at(0),
                    stream.raw(),
                )
            }?;
        }
        reset().and_then(|()| stream.synchronize())?;
        handoff.shared.words()[0].store(0, Ordering::Relaxed);
        handoff.failure().map_or(Ok(handoff), Err)
    }

    /// # Safety
    /// As for [`Communicator::enqueue`](super::Communicator::enqueue).
    pub unsafe fn enqueue(
        &self,
        call: AllReduce,
        input: *const c_void,
        output: *mut c_void,
        stream: RawStream,
    ) -> Result<()> {
        let Shared { session, count, progress, .. } = &*self.shared;
        let args = trtar_progress_args {
            count: count.at(0),
            progress: progress.at(0),
            signature: call.signature(),
        };
        // SAFETY: both memories wait for the device when dropped.
        let mark = || unsafe {
            count.device().launch(Kernel::MarkProgress, Grid::SMALLEST, &args, stream)
        };
        let enqueued = count.device().while_current(|| {
            mark()?;
            // SAFETY: the caller's promise.
            unsafe { session.enqueue(call.count, call.dtype, (input, output), stream) }?;
            mark()
        });
        enqueued.map_err(|error| self.shared.failure.get_or_init(|| error).clone())
    }

    pub fn failure(&self) -> Option<Error> {
        self.shared.failure.get().cloned()
    }

    /// How many have started.
    pub fn calls(&self) -> u64 {
        self.shared.words()[0].load(Ordering::Relaxed).div_ceil(2)
    }
}

impl Shared {
    /// The marks, and then the latest call's signature.
    fn words(&self) -> &[AtomicU64; 3] {
        const { assert!(size_of::<trtar_progress>() == size_of::<[AtomicU64; 3]>()) };
        // SAFETY: the memory lives, and kernels write each of its words atomically.
        unsafe { &*self.progress.at(0) }
    }

    /// The failure is on record before the abort lets a stream go on with a wrong sum.
    fn watch(&self, closing: &mpsc::Receiver<()>) {
        let (mut seen, mut since) = (0, Instant::now());
        while self.failure.get().is_none() {
            if closing.recv_timeout(POLL) != Err(mpsc::RecvTimeoutError::Timeout) {
                return self.session.close();
            }
            let marks = self.words()[0].load(Ordering::Relaxed);
            if marks != seen || marks.is_multiple_of(2) {
                (seen, since) = (marks, Instant::now());
            }
            if let Err(cause) = self.check(marks, since) {
                let _ = self.failure.set(cause);
            }
        }
        self.session.abort();
    }

    fn check(&self, marks: u64, since: Instant) -> Result<()> {
        let Self { rank, limit, session, .. } = self;
        let expired =
            limit.expired(since).map_err(|_| error!(Aborted, "rank {rank} aborted the group"))?;
        // Between calls, a connection that closes is only a peer that has finished.
        if marks.is_multiple_of(2) {
            return Ok(());
        }
        let cause = match session.status() {
            Err(cause) => error!(PeerFailed, "{cause}"),
            Ok(()) if expired => error!(
                Timeout,
                "NCCL did not finish it within {:?}: a rank has died, is stuck, or made another call",
                limit.timeout
            ),
            Ok(()) => return Ok(()),
        };
        let words = [1, 2].map(|word| self.words()[word].load(Ordering::Relaxed));
        let Some(call) = AllReduce::from_signature(&trtar_signature { words }) else {
            bail!(Internal, "{cause}")
        };
        Err(cause.context(format!("NCCL call {} ({call}) failed on rank {rank}", marks / 2)))
    }
}

impl Drop for Handoff {
    fn drop(&mut self) {
        // The watchdog bounds this wait.
        let _ = self.shared.count.device().wait_for_all();
        if let Some((closing, ended)) = crate::error::lock(&self.watchdog).take() {
            drop(closing);
            let _ = ended.recv_timeout(GRACE);
        }
    }
}

fn spawn(body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("trtar-nccl".into()).spawn(body);
    thread.map(drop).map_err(|cause| error!(System, "cannot start a thread: {cause}"))
}
