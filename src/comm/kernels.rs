//! Calls that run on our own kernels: chooses how, and launches them.

use std::ffi::c_void;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::call::AllReduce;
use super::options::Options;
use super::status::{NO_CALL, Report};
use super::tuning;
use crate::abi::{trtar_call_args, trtar_group};
use crate::device::{Kernel, RawStream};
use crate::error::Result;
use crate::layout::PACKET_BYTES;
use crate::select::{self, Fabric, Grid, Link, Thresholds};
use crate::workspace::Workspace;

pub(super) struct Kernels {
    group: trtar_group,
    fabric: Fabric,
    pub link: Link,
    pub thresholds: Thresholds,
    pub report: Report,
    pub workspace: Workspace,
}

// SAFETY: the raw pointers name the workspace's memory, and the host touches only its atomics.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// Collective.
    pub fn new(workspace: Workspace, options: &Options) -> Result<Self> {
        let timeout_ns = options.timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        let (group, link) = (trtar_group { timeout_ns, ..workspace.group() }, workspace.link()?);
        let table = options.tuning_table.as_deref().filter(|_| group.rank == 0);
        let mut thresholds = tuning::agree(&workspace, link, table)?;
        thresholds.ring_above = thresholds.ring_above.filter(|_| options.allow_inexact);
        // SAFETY: the view and the workspace live and die together.
        let report = unsafe { Report::new(workspace.report()) };
        Ok(Self { group, fabric: workspace.fabric(), link, thresholds, report, workspace })
    }

    /// # Safety
    /// As for [`Communicator::enqueue`](super::Communicator::enqueue), and the call is valid.
    pub unsafe fn launch(
        &self,
        thresholds: &Thresholds,
        call: AllReduce,
        (input, output): (*const c_void, *mut c_void),
        stream: RawStream,
    ) -> Result<()> {
        let Self { group, fabric, workspace, .. } = self;
        let bytes = (call.count * call.dtype.size()) as u64;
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
        unsafe { workspace.device().launch(kernel, schedule.grid, &args, stream) }
    }

    /// The flag ends the waits of calls that are running, and the kernel tells the peers.
    pub fn abort(&self) {
        if self.report.request_abort() {
            return;
        }
        let args = trtar_call_args { signature: NO_CALL, group: self.group, ..Default::default() };
        let stream = self.workspace.side_stream();
        // SAFETY: it touches only the workspace, which waits for the device when dropped.
        let spread = unsafe {
            stream.device().launch(Kernel::SpreadAbort, Grid::SMALLEST, &args, stream.raw())
        };
        if let Err(error) = spread {
            tracing::debug!("the peers will learn of the abort only at their deadline: {error}");
        }
    }
}
