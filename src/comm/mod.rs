//! The communicator: checks a call, chooses how to run it, and launches it.

mod binding;
mod call;
mod create;
mod options;
mod registered;
mod status;
mod tuning;

use std::ffi::c_void;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use self::binding::bound_to;
pub use self::call::AllReduce;
pub(crate) use self::create::VERSION;
pub(crate) use self::options::timeout_from_seconds;
pub use self::options::{DEFAULT_GROUP, Options};
pub use self::registered::CallCounts;
use self::status::{NO_CALL, Report};
pub(crate) use self::tuning::read_table;
use crate::abi::{trtar_call_args, trtar_group};
use crate::device::{Buffer, Device, Kernel, RawStream, Stream};
use crate::dtype::Element;
use crate::error::{Error, Result, bail};
use crate::layout::PACKET_BYTES;
use crate::select::{self, Fabric, Grid, Link, Thresholds};
use crate::strategy::Strategy;
use crate::workspace::{Sharing, Workspace};

/// One rank of a group. Clones are the same rank, and the last one to drop waits for the device.
///
/// Calls only enqueue work. Every rank must make the same calls in the same order, one after
/// another on its device. If they do not, the group fails for good: see [`status`](Self::status).
#[derive(Clone)]
pub struct Communicator(Arc<Inner>);

struct Inner {
    options: Options,
    group: trtar_group,
    fabric: Fabric,
    link: Link,
    thresholds: Thresholds,
    report: Report,
    /// Ends the waits on the host.
    aborted: Arc<AtomicBool>,
    failure_was_seen: AtomicBool,
    workspace: Workspace,
}

// SAFETY: the raw pointers name the workspace's memory, and the host touches only its atomics.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

impl Communicator {
    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.group.rank as usize
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.0.group.world_size as usize
    }

    /// Where its calls run.
    pub fn device(&self) -> &Device {
        self.0.workspace.device()
    }

    /// Enqueues the sum of every rank's `input` into `output`.
    pub fn all_reduce<T: Element>(
        &self,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
        strategy: Strategy,
        stream: &Stream,
    ) -> Result<()> {
        self.reduce_buffers(input, output, strategy, stream)
    }

    /// Enqueues the sum of every rank's `buffer` into itself.
    pub fn all_reduce_in_place<T: Element>(
        &self,
        buffer: &mut Buffer<T>,
        strategy: Strategy,
        stream: &Stream,
    ) -> Result<()> {
        self.reduce_buffers(buffer, buffer, strategy, stream)
    }

    fn reduce_buffers<T: Element>(
        &self,
        input: &Buffer<T>,
        output: &Buffer<T>,
        strategy: Strategy,
        stream: &Stream,
    ) -> Result<()> {
        if input.len() != output.len() {
            bail!(
                InvalidArgument,
                "the input has {} elements, and the output {}",
                input.len(),
                output.len()
            );
        }
        let devices = [input.memory().device(), output.memory().device(), stream.device()];
        if !devices.iter().all(|device| device.is(self.device())) {
            bail!(
                InvalidArgument,
                "make the stream and the buffers on the communicator's own Device"
            );
        }
        let call = AllReduce::new(input.len(), T::DTYPE).strategy(strategy);
        // SAFETY: both buffers hold that many elements, and wait for this device when dropped.
        unsafe { self.enqueue(call, input.as_ptr(), output.as_ptr(), stream.raw()) }
    }

    /// Enqueues an all-reduce of memory that someone else owns. It neither allocates nor waits on a
    /// GPU, so it can be captured in a graph.
    ///
    /// A call refused for its arguments is a call not made, and can be made again.
    ///
    /// # Safety
    /// `input` and `output` each hold `call.count` elements on this device, and stay alive until the
    /// call has run. `stream` is a live stream of this device.
    pub unsafe fn enqueue(
        &self,
        call: AllReduce,
        input: *const c_void,
        output: *mut c_void,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_under(&self.0.thresholds, call, input, output, stream) }
    }

    /// As `enqueue`, under thresholds that must be the same on every rank.
    pub(crate) unsafe fn enqueue_under(
        &self,
        thresholds: &Thresholds,
        call: AllReduce,
        input: *const c_void,
        output: *mut c_void,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        let Inner { group, fabric, workspace, .. } = &*self.0;
        let bytes = call.validate(input, output)?;
        let algorithm = thresholds.algorithm(call.strategy, group.world_size, bytes);
        let schedule = select::schedule(fabric, algorithm, bytes);
        let offers = thresholds
            .goes_direct(call.strategy, group.world_size, bytes)
            .then(|| workspace.offers(input as usize, output as usize, bytes as usize))
            .flatten();
        let args = trtar_call_args {
            input,
            output,
            bytes,
            span: schedule.span,
            rounds: schedule.rounds,
            admit_at_once: schedule.admit_at_once.into(),
            one_pass: (schedule.is_one_pass() && offers.is_none()).into(),
            mark: BuildHasherDefault::<DefaultHasher>::new().hash_one((input, output, stream)),
            signature: call.signature(),
            group: *group,
            offers: offers.unwrap_or_default(),
        };
        // The faster builds count packets in 32 bits, with room for a last round's padding.
        let whole = (input as usize | output as usize | bytes as usize)
            .is_multiple_of(PACKET_BYTES)
            && bytes < 32 << 30;
        let ranks = Some(group.world_size).filter(|&ranks| whole && ranks > 1);
        let kernel = Kernel::AllReduce { algorithm, dtype: call.dtype, ranks };
        // SAFETY: the caller's promise, and the workspace waits for the device when dropped.
        let launched = unsafe { self.device().launch(kernel, schedule.grid, &args, stream) };
        // The peers have made this call, and must not take this rank's next one for it.
        launched.inspect_err(|_| self.abort())
    }

    /// Waits for a stream, which the timeout bounds, and then gives the [`status`](Self::status).
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        self.status()
    }

    /// Why the group has failed, if it has. It makes no CUDA call and does not wait, so it covers
    /// the calls that have ended.
    ///
    /// The output of the failed call and of all later ones is invalid. To go on, drop the
    /// communicator on every rank and make a new one.
    pub fn status(&self) -> Result<()> {
        self.0.failure().map_or(Ok(()), |failure| {
            self.0.failure_was_seen.store(true, Ordering::Relaxed);
            Err(failure)
        })
    }

    /// Fails the group from any thread: waits for a peer end, and new calls are refused. The peers'
    /// calls fail too, without waiting for their deadline.
    pub fn abort(&self) {
        let Inner { group, report, aborted, failure_was_seen, workspace, .. } = &*self.0;
        report.request_abort();
        failure_was_seen.store(true, Ordering::Relaxed);
        if aborted.swap(true, Ordering::Relaxed) {
            return;
        }
        let args = trtar_call_args { signature: NO_CALL, group: *group, ..Default::default() };
        let stream = workspace.side_stream().raw();
        // SAFETY: it touches only the workspace, which waits for the device when dropped.
        let spread =
            unsafe { self.device().launch(Kernel::SpreadAbort, Grid::SMALLEST, &args, stream) };
        if let Err(error) = spread {
            tracing::debug!("the peers will learn of the abort only at their deadline: {error}");
        }
    }

    pub(crate) fn link(&self) -> Link {
        self.0.link
    }

    pub(crate) fn sharing(&self) -> Sharing {
        self.0.workspace.sharing()
    }
}

impl Inner {
    fn failure(&self) -> Option<Error> {
        let failure = self.report.failure(self.group.rank as usize, self.options.timeout)?;
        Some(failure.context(format!("group {:?}", self.options.name)))
    }
}

/// Replays of a graph pass through no host code, so this may be the only word of their failure.
impl Drop for Inner {
    fn drop(&mut self) {
        let _ = self.workspace.device().wait_for_all();
        if let Some(failure) =
            self.failure().filter(|_| !self.failure_was_seen.load(Ordering::Relaxed))
        {
            tracing::error!("{failure}");
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, world_size, name) = (self.rank(), self.world_size(), &self.0.options.name);
        write!(f, "rank {rank} of {world_size} in group {name:?}, on {:?}", self.device())
    }
}
