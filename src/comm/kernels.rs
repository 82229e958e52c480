//! Calls that run on our own kernels: chooses how, and launches them.

use std::ffi::c_void;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicBool, Ordering};

use super::options::Options;
use super::signature::Signature;
use super::status::{NO_CALL, Report};
use super::tuning;
use crate::abi::{
    trtar_call_args, trtar_exchange_args, trtar_group, trtar_norm_args, trtar_plan_args,
};
use crate::device::{Kernel, RawStream};
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::PACKET_BYTES;
use crate::log::log;
use crate::nccl::Shards;
use crate::pattern::Pattern;
use crate::select::{
    self, Algorithm, Grid, LaunchLimits, Link, Replica, Rows, Schedule, Thresholds, Tiling,
};
use crate::strategy::Strategy;
use crate::workspace::{Sharing, Workspace, sharing};

type Tensors = (*const c_void, *mut c_void);

pub(super) struct Kernels {
    group: trtar_group,
    limits: LaunchLimits,
    shares_gpu: bool,
    last_was_short: AtomicBool,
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
        let (limits, shares_gpu) =
            (workspace.limits(), sharing(workspace.peers()) != Sharing::Dedicated);
        let last_was_short = true.into();
        Ok(Self { group, limits, shares_gpu, last_was_short, link, thresholds, report, workspace })
    }

    pub fn takes_ring(&self, strategy: Strategy, bytes: u64) -> bool {
        self.thresholds.norm_algorithm(strategy, self.group.world_size, bytes) == Algorithm::Ring
    }

    /// # Safety
    /// As for [`Communicator::enqueue`](super::Communicator::enqueue), and the call is valid.
    pub unsafe fn launch_sum(
        &self,
        thresholds: Option<&Thresholds>,
        signature: Signature,
        dtype: DType,
        (input, output): Tensors,
        stream: RawStream,
    ) -> Result<()> {
        let (thresholds, world_size) =
            (thresholds.unwrap_or(&self.thresholds), self.group.world_size);
        let bytes = (signature.rows * signature.length * dtype.size()) as u64;
        let algorithm = thresholds.algorithm(signature.strategy, world_size, bytes);
        let schedule = select::schedule(&self.limits, algorithm, bytes);
        let mut args = self.call_args(signature, &schedule, (input, output), bytes, stream);
        if thresholds.goes_direct(signature.strategy, world_size, bytes)
            && let Some(addresses) =
                self.workspace.addresses(input as usize, output as usize, [bytes as usize; 2])
        {
            (args.addresses, args.one_pass) = (addresses, 0);
        }
        let ranks = self.ranks_if_whole(&args, bytes as usize);
        let kernel = Kernel::AllReduce { algorithm, dtype, ranks };
        // SAFETY: the caller's promise, and the workspace waits for the device when dropped.
        unsafe { self.launch(kernel, &schedule, &args, stream) }
    }

    /// # Safety
    /// As for [`enqueue_rms_norm`](super::Communicator::enqueue_rms_norm), and the call is valid.
    pub unsafe fn launch_norm(
        &self,
        signature: Signature,
        dtype: DType,
        args: trtar_norm_args,
        stream: RawStream,
    ) -> Result<()> {
        let trtar_call_args { input, output, bytes, .. } = args.call;
        let algorithm =
            self.thresholds.norm_algorithm(signature.strategy, self.group.world_size, bytes);
        let rows = Rows { count: args.rows, chunks: args.row_chunks.into() };
        let Tiling { form, schedule, tile_rows } = select::tiling(&self.limits, algorithm, rows);
        let call = self.call_args(signature, &schedule, (input, output), bytes, stream);
        let others = [args.residual, args.weight, args.bias, args.new_residual];
        let offsets = others.iter().fold(args.row_bytes as usize, |all, &it| all | it as usize);
        let ranks = self.ranks_if_whole(&call, offsets).filter(is_common);
        let args = trtar_norm_args { call, tile_rows, ..args };
        let kernel = Kernel::Norm { form, dtype, ranks };
        // SAFETY: as in `launch_sum`.
        unsafe { self.launch(kernel, &schedule, &args, stream) }
    }

    /// # Safety
    /// As for [`enqueue_exchange`](super::Communicator::enqueue_exchange), and the call is valid.
    pub unsafe fn launch_exchange(
        &self,
        signature: Signature,
        shards: Shards,
        tensors: Tensors,
        stream: RawStream,
    ) -> Result<()> {
        let (Shards { pattern, rows, dtype, .. }, piece_bytes) = (shards, shards.piece_bytes());
        let pieces = rows * self.group.world_size as usize;
        let padded = (pieces * piece_bytes.next_multiple_of(PACKET_BYTES)) as u64;
        let staged = self.thresholds.stages_exchange(signature.strategy, padded);
        let algorithm = if staged { Algorithm::Staged } else { Algorithm::TwoShot };
        let schedule = select::schedule(&self.limits, algorithm, padded);
        let args = trtar_exchange_args {
            call: self.call_args(signature, &schedule, tensors, padded, stream),
            rows: rows as u64,
            piece_bytes: piece_bytes as u64,
            gathers: (pattern == Pattern::AllGather).into(),
        };
        let ranks = self.ranks_if_whole(&args.call, piece_bytes).filter(is_common);
        let sums = dtype.filter(|_| pattern == Pattern::ReduceScatter);
        let kernel = Kernel::Exchange { staged, sums, ranks };
        // SAFETY: as in `launch_sum`.
        unsafe { self.launch(kernel, &schedule, &args, stream) }
    }

    /// Sets the slice too, and clears `fast-path` if the call is too long. A plan that touches peers'
    /// tensors must have room to stage them, since only the kernel learns whether all are registered.
    pub fn schedule_plan(&self, args: &mut trtar_plan_args) -> Result<Schedule> {
        let tensors = args.touches_peer_tensors * (args.input_chunks + args.output_chunks);
        let replica = Replica {
            blocks: args.blocks.into(),
            staged_chunks: (args.scratch_chunks + tensors).into(),
            slots: args.slots.into(),
        };
        let schedule;
        (schedule, args.slice) = select::replicate(&self.limits, replica, args.columns)?;
        args.fast_path &= u32::from(schedule.rounds == 1 && args.slice <= schedule.grid.threads);
        Ok(schedule)
    }

    /// # Safety
    /// As for [`enqueue_plan`](super::Communicator::enqueue_plan), and the call is valid.
    pub unsafe fn launch_plan(
        &self,
        signature: Signature,
        dtype: DType,
        mut args: trtar_plan_args,
        schedule: &Schedule,
        bytes: [usize; 2],
        stream: RawStream,
    ) -> Result<()> {
        let trtar_call_args { input, output, .. } = args.call;
        args.call = self.call_args(signature, schedule, (input, output), bytes[0] as u64, stream);
        if args.touches_peer_tensors != 0 {
            args.call.addresses = self
                .workspace
                .addresses(input as usize, output as usize, bytes)
                .unwrap_or_default();
        }
        let is_fast = args.fast_path != 0 && self.ranks_if_whole(&args.call, 0).is_some();
        let kernel = if is_fast { Kernel::FastPlan(dtype) } else { Kernel::Plan(dtype) };
        // SAFETY: as in `launch_sum`.
        unsafe { self.launch(kernel, schedule, &args, stream) }
    }

    /// A long call that was launched early would wait on the GPU beside the short one before it, and
    /// may not find room for all its blocks there. The GPU then starts no later kernel, not even the
    /// short call of a late rank that shares it.
    unsafe fn launch<Args: Copy>(
        &self,
        kernel: Kernel,
        schedule: &Schedule,
        args: &Args,
        stream: RawStream,
    ) -> Result<()> {
        let is_short = schedule.early_trigger;
        let must_wait =
            self.shares_gpu && self.last_was_short.swap(is_short, Ordering::Relaxed) && !is_short;
        let grid = Grid { dependent: !must_wait, ..schedule.grid };
        // SAFETY: the caller's promise.
        unsafe { self.workspace.device().launch(kernel, grid, args, stream) }
    }

    fn call_args(
        &self,
        signature: Signature,
        schedule: &Schedule,
        (input, output): Tensors,
        bytes: u64,
        stream: RawStream,
    ) -> trtar_call_args {
        trtar_call_args {
            input,
            output,
            bytes,
            span: schedule.span,
            rounds: schedule.rounds,
            early_trigger: schedule.early_trigger.into(),
            one_pass: schedule.is_one_pass().into(),
            mark: BuildHasherDefault::<DefaultHasher>::new().hash_one((input, output, stream)),
            signature: signature.pack(),
            group: self.group,
            addresses: Default::default(),
        }
    }

    /// The faster builds need the tensors, and all `offsets` or-ed together, to be whole packets.
    /// They count those in 32 bits, with room for a last round's padding.
    fn ranks_if_whole(&self, args: &trtar_call_args, offsets: usize) -> Option<u32> {
        let whole =
            (args.input as usize | args.output as usize | offsets).is_multiple_of(PACKET_BYTES);
        Some(self.group.world_size).filter(|&ranks| whole && args.bytes < 32 << 30 && ranks > 1)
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
            log!(DEBUG, "the peers will learn of the abort only at their deadline: {error}");
        }
    }
}

fn is_common(ranks: &u32) -> bool {
    Kernel::COMMON_RANKS.contains(ranks)
}
