//! The communicator: checks a call, and gives it to our kernels or to NCCL.

// Each of these three imports only from those above it.
mod launch;

mod calls;

mod setup;

mod binding;
mod options;
mod registered;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use self::binding::bound_to;
pub(crate) use self::calls::NormPointers;
use self::calls::Uploads;
pub use self::calls::{
    AllReduce, AllReduceNorm, AllReduceRmsNorm, Call, Exchange, MatMulAllReduce, MatMulOperands,
    NormMatMul, NormMatMulOperands, NormOperands, NormTensors, RunPlan,
};
use self::launch::kernels::Kernels;
use self::launch::nccl_fallback::{NcclFallback, WARM_UP_COUNTS};
pub(crate) use self::options::timeout_from_seconds;
pub use self::options::{DEFAULT_GROUP, Options};
pub use self::registered::CallCounts;
pub(crate) use self::setup::{Siblings, VERSION, read_table};
use crate::bootstrap::{Limit, Member, Mesh};
use crate::cublas::Cublas;
use crate::device::{Device, Memory, Place, RawStream, Stream};
use crate::error::{Error, ErrorKind, Result, error, lock};
use crate::fork::ProcessLocal;
use crate::log::log;
use crate::operation::{Description, Operation, Tensors};
use crate::select::{Link, Thresholds};
use crate::strategy::Strategy;
use crate::transport::Transport;
use crate::workspace::Sharing;

/// One rank of a group. Clones are the same rank, and the last one to drop waits for the device.
///
/// Calls only enqueue work. Every rank must make the same calls in the same order, one after
/// another on its device. If they do not, the group fails for good: see [`status`](Self::status).
///
/// In the child of a fork, every call fails, and an abort or a drop does nothing.
#[derive(Clone)]
pub struct Communicator(Arc<ProcessLocal<Inner>>);

struct Inner {
    options: Options,
    member: Member,
    device: Device,
    sharing: Sharing,
    has_siblings_in_process: bool,
    /// Set by an abort. Every wait on the CPU checks it.
    aborted: Arc<AtomicBool>,
    /// Why a collective step on the CPU, such as allocating registered memory, has failed.
    host_failure: OnceLock<Error>,
    failure_was_seen: AtomicBool,
    /// Started at set-up if there are no `kernels` or the tuning table has sizes for it, and else by
    /// the first call that asks for NCCL.
    fallback: OnceLock<Result<NcclFallback>>,
    /// Whether all ranks have started NCCL for `auto`, which needs `allow_inexact`.
    auto_has_nccl: AtomicBool,
    kernels: Option<Arc<Kernels>>,
    /// The sockets to the peers, in a group that has `kernels`.
    mesh: Option<Mutex<Mesh>>,
    /// Kept, since freeing it would wait for every kernel on the GPU, and one of another group may
    /// be waiting for a call that this thread has yet to make.
    _self_test_tensor: Option<Memory>,
    uploads: Uploads,
    /// Loaded by the first product that needs it.
    cublas: OnceLock<Result<Cublas>>,
    /// How many times it has been split, which gives each new group an id of its own.
    splits: AtomicU64,
}

impl Communicator {
    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.member.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.0.member.world_size
    }

    /// Where its calls run.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// How its data moves. It is never [`Transport::Auto`].
    pub fn transport(&self) -> Transport {
        match self.0.kernels.as_ref().map(|kernels| kernels.workspace.place()) {
            Some(Place::Device) => Transport::P2p,
            Some(Place::Host) => Transport::Shm,
            None => Transport::Nccl,
        }
    }

    /// Whether its transport is NCCL, as for a group that spans hosts. Only a group with
    /// [`Options::allow_inexact`] has that one.
    pub fn uses_nccl(&self) -> bool {
        self.0.kernels.is_none()
    }

    /// Launches a call that has passed its checks. If that fails, so does the group: the peers have
    /// made this call, and must not take this rank's next one for it.
    fn submit(&self, stream: RawStream, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let owner = || Box::new(self.clone()) as _;
        let launched = self.device().share_with_graph(stream, owner).and_then(|()| launch());
        launched
            .map_err(|error| self.0.failure().unwrap_or(error))
            .inspect_err(|error| self.0.abort_after(error))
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
        self.0.get()?.failure().map_or(Ok(()), |failure| {
            self.0.failure_was_seen.store(true, Ordering::Relaxed);
            Err(failure)
        })
    }

    /// Fails the group from any thread: waits for a peer end, and new calls are refused. The peers'
    /// calls fail too, without waiting for their deadline.
    pub fn abort(&self) {
        if let Ok(inner) = self.0.get() {
            inner.abort();
        }
    }

    pub(crate) fn link(&self) -> Option<Link> {
        self.0.kernels.as_ref().map(|kernels| kernels.link)
    }

    pub(crate) fn thresholds(&self) -> Thresholds {
        self.0.kernels.as_ref().map_or(Thresholds::NEVER, |kernels| kernels.thresholds)
    }

    pub(crate) fn sharing(&self) -> Sharing {
        self.0.sharing
    }
}

impl Inner {
    /// `None` if such a call goes to NCCL.
    fn kernels_for(&self, strategy: Strategy) -> Option<&Kernels> {
        self.kernels.as_deref().filter(|_| strategy != Strategy::Nccl)
    }

    /// Runs a call that is neither a plan nor fused, on our kernels or through NCCL.
    ///
    /// # Safety
    /// As for [`Communicator::enqueue`], and the call has been checked.
    unsafe fn launch(
        &self,
        call: &Description,
        thresholds: Option<&Thresholds>,
        tensors: Tensors,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.kernels_for(call.strategy), call.operation) {
                (None, _) => self.fallback()?.enqueue(call, tensors, stream),
                (Some(kernels), Operation::Exchange(_)) => {
                    kernels.launch_exchange(call, tensors, stream)
                }
                (Some(kernels), _) => {
                    match self.nccl_for_auto(call, thresholds.unwrap_or(&kernels.thresholds)) {
                        // NCCL compares nothing, and a rank with a shorter tensor is not in NCCL at
                        // all. Only the headers can tell that the ranks disagree.
                        Some(nccl) => kernels
                            .launch_header_check(call, stream)
                            .and_then(|()| nccl.enqueue_after_header_check(call, tensors, stream)),
                        None => kernels.launch_sum(call, thresholds, tensors, stream),
                    }
                }
            }
        }
    }

    fn fallback(&self) -> Result<&NcclFallback> {
        let start = || {
            // NCCL's own meeting would not hear of a peer's abort.
            self.with_peers("starting NCCL", |_| Ok(())).transpose()?;
            let started = self.start_nccl("the nccl strategy", &self.limit(), WARM_UP_COUNTS);
            started.inspect(|nccl| nccl.fail_together_with(&self.kernels))
        };
        self.fallback.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// Collective: starts NCCL beside our kernels, on sockets of its own that `purpose` names.
    fn start_nccl(&self, purpose: &str, limit: &Limit, warm_up: &[usize]) -> Result<NcclFallback> {
        let member = Member { id: self.member.id.within_a_node(), ..self.member };
        let mesh = Mesh::join(member.in_group(purpose), limit.clone())?;
        NcclFallback::start(&self.device, mesh, limit, self.aborted.clone(), warm_up)
    }

    /// For a wait on the CPU after set-up.
    fn limit(&self) -> Limit {
        let of_nccl = self.fallback.get().into_iter().flatten().map(NcclFallback::has_failed);
        Limit {
            timeout: self.options.timeout,
            aborts: of_nccl.chain([self.aborted.clone()]).collect(),
        }
    }

    fn abort(&self) {
        self.aborted.store(true, Ordering::Relaxed);
        self.failure_was_seen.store(true, Ordering::Relaxed);
        if let Some(kernels) = &self.kernels {
            kernels.abort();
            self.report_to_hosts(&self.own_abort());
        }
    }

    /// A rank that has aborted tells every peer itself. A second abort could overtake that one, and
    /// errors would then name this rank.
    fn abort_after(&self, error: &Error) {
        match error.kind() {
            ErrorKind::Aborted => self.failure_was_seen.store(true, Ordering::Relaxed),
            _ => self.abort(),
        }
    }

    /// Runs a collective step on the CPU over the group's sockets, on which a peer's abort or death
    /// arrives at once. `None` in a group that NCCL serves, whose watchdog holds the sockets.
    fn with_peers<T>(
        &self,
        name: &str,
        step: impl FnOnce(&mut Mesh) -> Result<T>,
    ) -> Option<Result<T>> {
        let (mesh, refusals) = (self.mesh.as_ref()?, self.kernels.as_ref()?.refusals.count());
        let run = |mesh: &mut Mesh| {
            mesh.agree_on_step(name, refusals)?;
            step(mesh)
        };
        let outcome = self.cause_of_failure().map_or_else(|| run(&mut lock(mesh)), Err);
        let is_out_of_step = lock(mesh).is_out_of_step();
        if let Some(failure) = self.cause_of_failure() {
            self.report_to_hosts(&failure);
        } else if let Err(error) = &outcome
            && is_out_of_step
        {
            // Running out of memory leaves the ranks in step, but a rank that is silent or gone
            // fails the group, as it would in a call.
            self.host_failure.get_or_init(|| error.clone());
            self.abort_after(error);
        }
        Some(outcome)
    }

    /// Sends the error over the sockets, which ends the wait of any peer in [`Self::with_peers`], now
    /// or later. If another thread of this rank is in there, it holds the sockets and sends the error
    /// itself.
    fn report_to_hosts(&self, failure: &Error) {
        if let Some(Ok(mut mesh)) = self.mesh.as_ref().map(Mutex::try_lock) {
            mesh.report(failure);
        }
    }

    fn own_abort(&self) -> Error {
        error!(Aborted, "rank {} aborted the group", self.member.rank)
    }

    fn failure(&self) -> Option<Error> {
        self.cause_of_failure().map(|cause| cause.context(format!("group {:?}", self.options.name)))
    }

    fn cause_of_failure(&self) -> Option<Error> {
        let of_nccl = self.fallback.get().and_then(|started| {
            started.as_ref().map_or_else(|error| Some(error.clone()), NcclFallback::failure)
        });
        let of_kernels = || self.kernels.as_ref()?.failure();
        let aborted = || self.aborted.load(Ordering::Relaxed).then(|| self.own_abort());
        self.host_failure.get().cloned().or(of_nccl).or_else(of_kernels).or_else(aborted)
    }
}

/// A replayed graph runs no host code that could return an error, so a failure that nobody has
/// asked about is logged here.
impl Drop for Inner {
    fn drop(&mut self) {
        let _ = self.device.wait_for_all();
        if let Some(failure) =
            self.failure().filter(|_| !self.failure_was_seen.load(Ordering::Relaxed))
        {
            log!(ERROR, "{failure}");
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, world_size, name) = (self.rank(), self.world_size(), &self.0.options.name);
        write!(f, "rank {rank} of {world_size} in group {name:?}, on {:?}", self.device())
    }
}
