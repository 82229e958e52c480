//! The ways to make a communicator. Each is collective: it returns once all ranks have joined.

use std::sync::{Arc, LazyLock};

use super::options::Options;
use super::status::Report;
use super::{Communicator, Inner, tuning};
use crate::abi::trtar_group;
use crate::bootstrap::{Launcher, Member, Mesh, UniqueId};
use crate::device::Device;
use crate::error::{Result, catch_panic, error};
use crate::workspace::Workspace;

/// Two builds between releases may share a number and yet not a protocol.
pub(crate) static VERSION: LazyLock<String> = LazyLock::new(|| {
    let protocol = concat!(
        env!("TRTAR_KERNELS_DIGEST"),
        include_str!("../layout.rs"),
        include_str!("../select/schedule.rs"),
        include_str!("../select/thresholds.rs")
    );
    format!(
        "{} (protocol {:.8})",
        env!("CARGO_PKG_VERSION"),
        blake3::hash(protocol.as_bytes()).to_hex()
    )
});

impl Communicator {
    /// Joins the group of those who hold `id`, from any thread or process of this node.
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
        Self::join(device, Launcher::require()?.member.in_group(&options.name), options)
    }

    /// Joins the ranks of an MPI communicator, which must lie within one node.
    #[cfg(feature = "mpi")]
    pub fn from_mpi(
        device: &Device,
        mpi: &impl mpi::traits::Communicator,
        options: &Options,
    ) -> Result<Self> {
        Self::join(device, crate::bootstrap::member_of(mpi, &options.limit()?)?, options)
    }

    /// Joins through the caller's own transport. `all_gather` is called once, and must fill its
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
        let id = UniqueId::new()?;
        std::thread::scope(|scope| {
            let start = |(rank, device)| {
                let join =
                    move || catch_panic(|| Self::new(device, devices.len(), id, rank, options));
                std::thread::Builder::new().spawn_scoped(scope, join)
            };
            let threads: Vec<_> = devices.iter().enumerate().map(start).collect();
            let outcomes = threads.into_iter().map(|thread| {
                let thread =
                    thread.map_err(|cause| error!(System, "cannot start a thread: {cause}"))?;
                thread.join().map_err(|_| error!(Internal, "a set-up thread panicked"))?
            });
            outcomes.collect()
        })
    }

    pub(crate) fn join(device: &Device, member: Member, options: &Options) -> Result<Self> {
        let joined = Self::set_up(device, member, options);
        joined.map_err(|error| error.context(format!("setting up group {:?}", options.name)))
    }

    fn set_up(device: &Device, member: Member, options: &Options) -> Result<Self> {
        let (mut limit, aborted) = (options.limit()?, Arc::default());
        limit.aborts.push(Arc::clone(&aborted));
        let mesh = Mesh::join(member, limit)?;
        let terms = vec![
            ("library version".into(), VERSION.clone()),
            ("option allow_inexact".into(), options.allow_inexact.to_string()),
        ];
        let workspace = Workspace::create(device, mesh, options.workspace_bytes, terms)?;
        let link = workspace.link()?;
        let table = options.tuning_table.as_deref().filter(|_| member.rank == 0);
        let mut thresholds = tuning::agree(&workspace, link, table)?;
        thresholds.ring_above = thresholds.ring_above.filter(|_| options.allow_inexact);

        let timeout_ns = options.timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        let communicator = Self(Arc::new(Inner {
            options: options.clone(),
            group: trtar_group { timeout_ns, ..workspace.group() },
            fabric: workspace.fabric(),
            link,
            thresholds,
            // SAFETY: the view and the workspace live and die together.
            report: unsafe { Report::new(workspace.report()) },
            aborted,
            failure_was_seen: false.into(),
            workspace,
        }));
        tracing::info!("ready: {communicator:?}");
        Ok(communicator)
    }
}
