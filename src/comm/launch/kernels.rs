//! Calls that run on our own kernels: chooses how, and launches them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::refusals::Refusals;
use super::report::{NO_CALL, Report};
use crate::abi::{
    trtar_call_args, trtar_epilogue_args, trtar_exchange_args, trtar_fused_args, trtar_group,
    trtar_plan_args,
};
use crate::comm::options::Options;
use crate::device::RawStream;
use crate::error::{Error, Result};
use crate::kernels::{self, Family, Kernel};
use crate::layout::PACKET_BYTES;
use crate::log::log;
use crate::operation::{Description, Operation, Tensors};
use crate::select::{
    self, Algorithm, Codec, CodedForm, Grid, LaunchLimits, Link, Pdl, ProductLimits, Replica, Rows,
    Schedule, Thresholds, Tiling,
};
use crate::workspace::{Sharing, Workspace, sharing};

/// The kernel before the first call is unknown, so it counts as a short call with blocks of one thread.
/// No real grid matches that, so a first call with wide blocks waits for it.
const UNKNOWN_THREADS: u32 = 1;

pub(in crate::comm) struct Kernels {
    group: trtar_group,
    pub(super) limits: LaunchLimits,
    pub(super) product_limits: ProductLimits,
    /// Whether another rank runs on the same device.
    pub(super) shares_gpu: bool,
    /// On a shared GPU, the threads in a block of the last call, or 0 if that call was long. Eager and
    /// captured calls are kept apart, since a captured call does not run where it is enqueued.
    last_eager_threads: AtomicU32,
    last_captured_threads: AtomicU32,
    pub link: Link,
    pub thresholds: Thresholds,
    pub refusals: Refusals,
    report: Report,
    pub workspace: Workspace,
}

// SAFETY: the raw pointers name the workspace's memory, and the host touches only its atomics.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// They have no deadline until [`Self::start_afresh`].
    pub fn new(
        workspace: Workspace,
        link: Link,
        thresholds: Thresholds,
        options: &Options,
    ) -> Self {
        let ring_above = thresholds.ring_above.filter(|_| options.allow_inexact);
        let thresholds = Thresholds { ring_above, ..thresholds.under(options.compression) };
        let limits = workspace.limits(link, options.max_blocks);
        let shares_gpu = sharing(workspace.peers()) != Sharing::Dedicated;
        let majors: Vec<_> = workspace.peers().iter().map(|it| it.device().compute_major).collect();
        Self {
            group: workspace.group(),
            limits,
            product_limits: ProductLimits::of_group(&limits, &majors, shares_gpu),
            shares_gpu,
            last_eager_threads: UNKNOWN_THREADS.into(),
            last_captured_threads: UNKNOWN_THREADS.into(),
            // SAFETY: the view and the workspace live and die together.
            report: unsafe { Report::new(workspace.report()) },
            refusals: Refusals::default(),
            link,
            thresholds,
            workspace,
        }
    }

    /// The next call follows an unknown kernel, and has this deadline.
    pub fn start_afresh(&mut self, timeout: Duration) {
        self.group.timeout_ns = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        self.last_eager_threads = UNKNOWN_THREADS.into();
    }

    pub fn failure(&self) -> Option<Error> {
        let timeout = Duration::from_nanos(self.group.timeout_ns);
        self.report.failure(self.group.rank as usize, timeout, &self.refusals)
    }

    pub fn codec(&self, call: &Description) -> Option<Codec> {
        self.thresholds.codec(call, self.group.world_size)
    }

    /// `None` for the ring, which has no fused form. With an FP8 output it cannot renew the residual in
    /// place, so `auto` does not take it then.
    pub fn fused_algorithm(&self, call: &Description, fp8_output: bool) -> Option<Algorithm> {
        let ring_above = self.thresholds.ring_above.filter(|_| !fp8_output);
        let (rows, row_bytes) = call.rows_and_bytes();
        let bytes = (rows * row_bytes) as u64;
        let thresholds = Thresholds { ring_above, ..self.thresholds };
        Some(thresholds.fused_algorithm(call.strategy, self.group.world_size, bytes))
            .filter(|&algorithm| algorithm != &kernels::RING)
    }

    /// # Safety
    /// As for [`Communicator::enqueue`](crate::comm::Communicator::enqueue), and the call is valid.
    pub unsafe fn launch_sum(
        &self,
        call: &Description,
        thresholds: Option<&Thresholds>,
        (input, output): Tensors,
        stream: RawStream,
    ) -> Result<()> {
        let (mut thresholds, world_size) =
            (*thresholds.unwrap_or(&self.thresholds), self.group.world_size);
        // A product's term may hold the residual, which the ring would round at every hop.
        if let Operation::MatMul { .. } = call.operation {
            thresholds.ring_above = None;
        }
        let (rows, row_bytes) = call.rows_and_bytes();
        let bytes = (rows * row_bytes) as u64;
        let codec = thresholds.codec(call, world_size);
        let form = thresholds.coded_form(self.link, bytes);
        let plain = || thresholds.algorithm(call.strategy, world_size, bytes);
        let algorithm = codec.map_or_else(plain, |it| it.algorithm(form));
        let schedule = self.schedule(algorithm, codec.and(Some(form)), bytes);
        let mut args = self.call_args(call, &schedule, (input, output), bytes, stream);
        if codec.is_none()
            && thresholds.goes_direct(call.strategy, world_size, bytes)
            && let Some(addresses) =
                self.workspace.addresses(input as usize, output as usize, [bytes as usize; 2])
        {
            // The path without loops has no code for direct calls.
            (args.addresses, args.one_pass) = (addresses, 0);
        }
        let kernel = algorithm.kernel(call.dtype, self.ranks_if_whole(&args, bytes as usize))?;
        // SAFETY: the caller's promise, and the workspace waits for the device when dropped.
        unsafe { self.launch(kernel, &schedule, &args, stream) }
    }

    /// # Safety
    /// As for [`enqueue_norm`](crate::comm::Communicator::enqueue_norm), and the call is valid.
    pub unsafe fn launch_fused(
        &self,
        call: &Description,
        algorithm: Algorithm,
        args: trtar_fused_args,
        stream: RawStream,
    ) -> Result<()> {
        let trtar_call_args { input, output, bytes, .. } = args.call;
        let rows = Rows { count: args.rows.into(), chunks: args.row_chunks.into() };
        let Tiling { form, schedule, tile_rows } = select::tiling(&self.limits, algorithm, rows);
        let mut common = self.call_args(call, &schedule, (input, output), bytes, stream);
        let trtar_epilogue_args { residual, weight, bias, shift, .. } = args.epilogue;
        let others = [residual, weight, bias, shift, args.new_residual];
        let offsets = others.iter().fold(args.row_bytes as usize, |all, &it| all | it as usize);
        let mut ranks = self.ranks_if_whole(&common, offsets);
        // The peers read the input and write the new residual.
        let (from, to) = (input as usize, args.new_residual as usize);
        if ranks.is_some()
            && algorithm != &kernels::ONESHOT
            && self.thresholds.goes_direct(call.strategy, self.group.world_size, bytes)
            && let Some(addresses) = self.workspace.addresses(from, to, [bytes as usize; 2])
        {
            // Only the general kernel has code for direct calls.
            (common.addresses, ranks) = (addresses, None);
        }
        let kernel = form.kernel(call.dtype, ranks)?;
        let args = trtar_fused_args { call: common, tile_rows, ..args };
        // SAFETY: as in `launch_sum`.
        unsafe { self.launch(kernel, &schedule, &args, stream) }
    }

    /// The first half of a fused call under the lossless codec, which leaves out the norm.
    ///
    /// # Safety
    /// As for [`launch_fused`](Self::launch_fused).
    pub unsafe fn launch_new_residual(
        &self,
        call: &Description,
        args: trtar_fused_args,
        stream: RawStream,
    ) -> Result<()> {
        let (tensors, bytes) = ((args.call.input, args.new_residual), args.call.bytes);
        let form = self.thresholds.coded_form(self.link, bytes);
        let schedule = select::coded_schedule(&self.limits, form, bytes);
        let common = self.call_args(call, &schedule, tensors, bytes, stream);
        let kernel = form.new_residual_algorithm().kernel(call.dtype, None)?;
        // SAFETY: as in `launch_sum`.
        unsafe {
            self.launch(kernel, &schedule, &trtar_fused_args { call: common, ..args }, stream)
        }
    }

    /// # Safety
    /// As for [`enqueue_exchange`](crate::comm::Communicator::enqueue_exchange), and the call is valid.
    pub unsafe fn launch_exchange(
        &self,
        call: &Description,
        tensors: Tensors,
        stream: RawStream,
    ) -> Result<()> {
        let (flow, (rows, piece_bytes)) = (call.flow(), call.rows_and_bytes());
        let pieces = rows * self.group.world_size as usize;
        let padded = (pieces * piece_bytes.next_multiple_of(PACKET_BYTES)) as u64;
        let codec = self.codec(call);
        let plain = || self.thresholds.exchange_algorithm(call.strategy, padded);
        let algorithm = codec.map_or_else(plain, Codec::exchange_algorithm);
        let schedule = self.schedule(algorithm, codec.and(Some(CodedForm::Staged)), padded);
        let mut args = trtar_exchange_args {
            call: self.call_args(call, &schedule, tensors, padded, stream),
            rows: rows as u64,
            piece_bytes: piece_bytes as u64,
            gathers: (!flow.splits).into(),
        };
        let mut ranks = self.ranks_if_whole(&args.call, piece_bytes);
        let (shards_in, shards_out) = flow.shards(self.group.world_size as usize);
        let bytes = [shards_in, shards_out].map(|shards| rows * shards * piece_bytes);
        if ranks.is_some()
            && codec.is_none()
            && self.thresholds.exchange_goes_direct(call.strategy, padded)
            && let Some(addresses) =
                self.workspace.addresses(tensors.0 as usize, tensors.1 as usize, bytes)
        {
            // Only the general kernel has code for direct calls.
            (args.call.addresses, ranks) = (addresses, None);
        }
        let kernel = algorithm.kernel(call.dtype.filter(|_| flow.sums()), ranks)?;
        // SAFETY: as in `launch_sum`.
        unsafe { self.launch(kernel, &schedule, &args, stream) }
    }

    /// Has the ranks compare a call whose data goes another way, by an empty one-shot that bears the
    /// call's signature.
    ///
    /// # Safety
    /// `stream` is a live stream of this device.
    pub unsafe fn launch_header_check(&self, call: &Description, stream: RawStream) -> Result<()> {
        let schedule = select::schedule(&self.limits, &kernels::ONESHOT, 0);
        let args = self.call_args(call, &schedule, Default::default(), 0, stream);
        let kernel = kernels::ONESHOT.kernel(call.dtype, self.ranks_if_whole(&args, 0))?;
        // SAFETY: the caller's promise, and an empty call touches only the workspace.
        unsafe { self.launch(kernel, &schedule, &args, stream) }
    }

    /// Also sets `args.slice`, and clears `args.fast_path` if the call is too long for it. A plan
    /// that touches its peers' tensors gets room to stage them, because only the kernel learns
    /// whether every rank's are registered.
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
    /// As for [`enqueue_plan`](crate::comm::Communicator::enqueue_plan), and the call is valid.
    pub unsafe fn launch_plan(
        &self,
        call: &Description,
        mut args: trtar_plan_args,
        schedule: &Schedule,
        bytes: [usize; 2],
        stream: RawStream,
    ) -> Result<()> {
        let trtar_call_args { input, output, .. } = args.call;
        args.call = self.call_args(call, schedule, (input, output), bytes[0] as u64, stream);
        if args.touches_peer_tensors != 0 {
            args.call.addresses = self
                .workspace
                .addresses(input as usize, output as usize, bytes)
                .unwrap_or_default();
        }
        let is_fast = args.fast_path != 0 && self.ranks_if_whole(&args.call, 0).is_some();
        let executor = if is_fast { &kernels::PLAN_FAST } else { &kernels::PLAN };
        let kernel = executor.kernel(call.dtype, None)?;
        // SAFETY: as in `launch_sum`.
        unsafe { self.launch(kernel, schedule, &args, stream) }
    }

    pub(super) unsafe fn launch<Args: Copy>(
        &self,
        kernel: Kernel<Args>,
        schedule: &Schedule,
        args: &Args,
        stream: RawStream,
    ) -> Result<()> {
        let grid = Grid { pdl: self.pdl_for(schedule, stream)?, ..schedule.grid };
        // SAFETY: the caller's promise.
        unsafe { self.workspace.device().launch(kernel, grid, args, stream) }
    }

    fn schedule<Args>(
        &self,
        algorithm: &Family<Args>,
        coded: Option<CodedForm>,
        bytes: u64,
    ) -> Schedule {
        match coded {
            Some(form) => select::coded_schedule(&self.limits, form, bytes),
            None => select::schedule(&self.limits, algorithm, bytes),
        }
    }

    fn pdl_for(&self, schedule: &Schedule, stream: RawStream) -> Result<Pdl> {
        if self.shares_gpu {
            let captured = self.workspace.device().is_capturing(stream)?;
            let last =
                if captured { &self.last_captured_threads } else { &self.last_eager_threads };
            let threads = select::threads_if_short(schedule).unwrap_or(0);
            let last = last.swap(threads, Ordering::Relaxed);
            if last != 0 && !select::fits_behind(&self.limits, last, schedule) {
                return Ok(Pdl::Never);
            }
        }
        Ok(if schedule.early_trigger { Pdl::IfUseful } else { Pdl::Always })
    }

    pub(super) fn call_args(
        &self,
        call: &Description,
        schedule: &Schedule,
        (input, output): Tensors,
        bytes: u64,
        stream: RawStream,
    ) -> trtar_call_args {
        let launch = BuildHasherDefault::<DefaultHasher>::new().hash_one((input, output, stream));
        trtar_call_args {
            input,
            output,
            bytes,
            span: schedule.span,
            rounds: schedule.rounds,
            early_trigger: schedule.early_trigger.into(),
            one_pass: schedule.is_one_pass().into(),
            mark: launch << 16 | 1,
            signature: Description { refusals: self.refusals.count(), ..*call }.signature(),
            group: self.group,
            addresses: Default::default(),
        }
    }

    /// The world size, if a kernel that is specialised for it can take the call. Such a kernel
    /// needs the tensors, and `offsets` (a bitwise or of other addresses and sizes), to be
    /// multiples of a packet. It indexes packets in 32 bits, and the limit leaves room for the last
    /// round's padding.
    fn ranks_if_whole(&self, args: &trtar_call_args, offsets: usize) -> Option<u32> {
        let whole =
            (args.input as usize | args.output as usize | offsets).is_multiple_of(PACKET_BYTES);
        Some(self.group.world_size).filter(|&ranks| whole && args.bytes < 32 << 30 && ranks > 1)
    }

    /// The flag in the report ends the waits of this rank's running kernels. A kernel on the side
    /// stream then writes the abort into the peers' workspaces.
    pub fn abort(&self) {
        if self.report.request_abort() {
            return;
        }
        let args = trtar_call_args { signature: NO_CALL, group: self.group, ..Default::default() };
        let (kernel, stream) = (kernels::SPREAD_ABORT.only(), self.workspace.side_stream());
        // SAFETY: it touches only the workspace, which waits for the device when dropped.
        let spread = unsafe { stream.device().launch(kernel, Grid::SMALLEST, &args, stream.raw()) };
        if let Err(error) = spread {
            log!(DEBUG, "the peers will learn of the abort only at their deadline: {error}");
        }
    }
}
