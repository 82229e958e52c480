//! The ways to make a communicator. Each is collective: it returns once all ranks have joined.

mod connect;
mod nccl_for_auto;
mod self_test;
mod split;
mod tuning;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use self::connect::VERSION;
use self::connect::{Connection, Connector};
pub(crate) use self::tuning::read_table;
use crate::bootstrap::{Launcher, Limit, Member, UniqueId};
use crate::comm::options::Options;
use crate::comm::{Communicator, Inner};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, catch_panic, error, lock};
use crate::fork::ProcessLocal;
use crate::log::log;
use crate::workspace::sharing;

impl Communicator {
    /// Joins the group of those who hold `id`, from any thread or process of this node, or of any
    /// node if the id [has an address](UniqueId::at).
    pub fn new(
        device: &Device,
        world_size: usize,
        id: UniqueId,
        rank: usize,
        options: &Options,
    ) -> Result<Self> {
        Self::join(device, Member::new(id, rank, world_size)?, options)
    }

    /// Joins the ranks that mpirun, srun or torchrun started with this process.
    pub fn from_env(device: &Device, options: &Options) -> Result<Self> {
        Self::join(device, Launcher::member_of(&options.name)?, options)
    }

    /// Joins the ranks of an MPI communicator. Across nodes it needs `TRTAR_ADDRESS`.
    #[cfg(feature = "mpi")]
    pub fn from_mpi(
        device: &Device,
        mpi: &impl mpi::traits::Communicator,
        options: &Options,
    ) -> Result<Self> {
        Self::join(device, crate::bootstrap::member_of(mpi, &options.limit()?)?, options)
    }

    /// Joins through the caller's own all-gather. `all_gather` is called once, and must fill its
    /// second argument with every rank's first, in rank order.
    pub fn from_all_gather(
        device: &Device,
        world_size: usize,
        rank: usize,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
        options: &Options,
    ) -> Result<Self> {
        Self::join(device, Member::through(rank, world_size, all_gather)?, options)
    }

    /// A whole group in this process, with rank `r` on `devices[r]`.
    pub fn new_all(devices: &[Device], options: &Options) -> Result<Vec<Self>> {
        Member::check_world_size(devices.len())?;
        let (id, siblings) = (UniqueId::new()?, Siblings::default());
        std::thread::scope(|scope| {
            let start = |(rank, device)| {
                let (member, siblings) = (Member::new(id, rank, devices.len())?, &siblings);
                let join = move || catch_panic(|| siblings.join(device, member, options));
                let thread = std::thread::Builder::new().spawn_scoped(scope, join);
                thread.map_err(|cause| {
                    siblings.fail(error!(System, "cannot start a thread: {cause}"))
                })
            };
            let threads: Vec<_> = devices.iter().enumerate().map(start).collect();
            let outcomes = threads.into_iter().map(|thread| {
                thread?.join().map_err(|_| error!(Internal, "a set-up thread panicked"))?
            });
            outcomes.collect()
        })
    }

    pub(crate) fn join(device: &Device, member: Member, options: &Options) -> Result<Self> {
        Siblings::default().join(device, member, options)
    }

    fn set_up(
        device: &Device,
        member: Member,
        options: &Options,
        mut limit: Limit,
    ) -> Result<Self> {
        let aborted = Arc::default();
        limit.aborts.push(Arc::clone(&aborted));
        let connector = Connector { device, options, limit: &limit, aborted: &aborted };
        let (peers, connection) = connector.connect(member)?;
        let (kernels, mesh, _self_test_tensor, fallback) = match connection {
            Connection::Kernels(kernels, mesh, tensor) => {
                (Some(kernels), Some(Mutex::new(*mesh)), Some(tensor), OnceLock::new())
            }
            Connection::Nccl(fallback) => (None, None, None, Ok(fallback).into()),
        };
        let communicator = Self(Arc::new(ProcessLocal::new(Inner {
            options: options.clone(),
            member: Member { launch: None, ..member },
            device: device.clone(),
            sharing: sharing(&peers),
            has_siblings_in_process: peers.iter().filter(|peer| peer.is_in_this_process()).count()
                > 1,
            aborted,
            host_failure: OnceLock::new(),
            failure_was_seen: false.into(),
            fallback,
            auto_has_nccl: false.into(),
            kernels,
            mesh,
            _self_test_tensor,
            uploads: Default::default(),
            cublas: OnceLock::new(),
            splits: 0.into(),
        })));
        communicator.0.start_nccl_if_tuned(&limit)?;
        // The flags that abort set-up may be set later, as by a timer.
        communicator.0.mesh.iter().for_each(|mesh| lock(mesh).set_limit(communicator.0.limit()));
        log!(INFO, "ready: {communicator:?}, through {}", communicator.transport());
        Ok(communicator)
    }
}

/// Ranks that one process starts together. A rank that has run out of sockets or threads cannot
/// send its error to the others, so it ends their set-up through this shared state.
#[derive(Default)]
pub(crate) struct Siblings {
    stop: Arc<AtomicBool>,
    cause: OnceLock<Error>,
}

impl Siblings {
    pub fn join(&self, device: &Device, member: Member, options: &Options) -> Result<Communicator> {
        options.check()?;
        let own = options.limit()?;
        let limit =
            Limit { aborts: [&own.aborts[..], std::slice::from_ref(&self.stop)].concat(), ..own };
        let joined = Communicator::set_up(device, member, options, limit);
        let explain = |error: Error| match error.kind() {
            ErrorKind::System => self.fail(error),
            // There is no group yet that a peer could abort: that peer has just failed to join.
            ErrorKind::Aborted if own.check_aborts().is_ok() => {
                error!(PeerFailed, "a peer failed: {}", self.cause.get().unwrap_or(&error))
            }
            _ => error,
        };
        joined
            .map_err(|error| explain(error).context(format!("setting up group {:?}", options.name)))
    }

    fn fail(&self, error: Error) -> Error {
        self.cause.get_or_init(|| error.clone());
        self.stop.store(true, Ordering::Release);
        error
    }
}
