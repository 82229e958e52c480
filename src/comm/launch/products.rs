//! Launches the products' kernels, as many times as their tokens and their width need.

use std::ffi::c_void;

use super::kernels::Kernels;
use crate::abi::{
    TRTAR_NORMED_TOKENS, TRTAR_PRODUCT_TILE_ROWS, TRTAR_PRODUCT_TOKENS, trtar_activation_args,
    trtar_fused_args, trtar_matmul_args, trtar_norm_matmul_args, trtar_product,
};
use crate::device::{Device, RawStream};
use crate::dtype::DType;
use crate::error::Result;
use crate::kernels::{
    ACTIVATE_ROWS, Family, MATMUL, MATMUL_ALL_REDUCE, NORM_MATMUL, NORM_ROWS, ONESHOT, TWOSHOT,
};
use crate::operation::Description;
use crate::select::{
    Grid, LaunchLimits, Pdl, ProductLaunch, ProductLimits, ProductSize, Schedule, Thresholds,
};
use crate::strategy::Strategy;

/// The rows of parameters that `WeightedInput` and `NormedInput` keep in a stage.
const WEIGHTED_ROWS: u32 = 1;
const NORMED_ROWS: u32 = 4;

impl Kernels {
    /// Whether the product's own kernel should sum a call. It has only the Lamport forms, which on a
    /// slow link lose more beyond their sizes than it gains. The call's strategy plays no part, so
    /// that every strategy gives the same bits.
    pub fn sums_in_product(&self, call: &Description) -> bool {
        let (ranks, bytes) = (self.limits.world_size, 2 * (call.rows * call.length) as u64);
        let exact = Thresholds { ring_above: None, ..self.thresholds };
        let is_lamport =
            [&ONESHOT, &TWOSHOT].contains(&exact.algorithm(Strategy::Auto, ranks, bytes));
        ranks > 1 && is_lamport && call.rows <= TRTAR_PRODUCT_TOKENS as usize
    }

    /// # Safety
    /// As for [`enqueue_matmul_all_reduce`](crate::Communicator::enqueue_matmul_all_reduce), and the
    /// call is valid.
    pub unsafe fn launch_matmul_all_reduce(
        &self,
        call: &Description,
        whole: trtar_matmul_args,
        stream: RawStream,
    ) -> Result<()> {
        let ranks = self.limits.world_size;
        let kernel =
            MATMUL_ALL_REDUCE.kernel(call.dtype, (whole.has_whole_output != 0).then_some(ranks))?;
        matmul_launches(self.product_limits, Some(&self.limits), whole).try_for_each(
            |(schedule, mut args)| {
                let bytes = 2 * u64::from(args.product.tokens) * u64::from(args.product.width);
                args.two_shot =
                    (self.thresholds.algorithm(call.strategy, ranks, bytes) != &ONESHOT).into();
                let tensors = (args.product.input, args.call.output);
                args.call = self.call_args(call, &schedule, tensors, bytes, stream);
                // SAFETY: the caller's promise, and the workspace waits for the device when dropped.
                unsafe { self.launch(kernel, &schedule, &args, stream) }
            },
        )
    }
}

/// Launches the kernels that talk to no peer, which a group that NCCL serves has too.
///
/// For each method, the tensors that its argument names are of this device and of that size, and
/// outlive the kernel.
#[derive(Clone, Copy)]
pub(in crate::comm) struct LocalKernels<'a> {
    pub device: &'a Device,
    pub group: Option<&'a Kernels>,
    pub dtype: DType,
    pub stream: RawStream,
}

impl LocalKernels<'_> {
    /// # Safety
    /// See [`LocalKernels`].
    pub unsafe fn matmul(self, whole: trtar_matmul_args) -> Result<()> {
        matmul_launches(self.limits(), None, whole)
            // SAFETY: the caller's promise.
            .try_for_each(|(schedule, args)| unsafe { self.launch(&MATMUL, schedule, &args) })
    }

    /// # Safety
    /// See [`LocalKernels`].
    pub unsafe fn norm_matmul(self, whole: trtar_norm_matmul_args) -> Result<()> {
        let (limits, most) = (self.limits(), TRTAR_NORMED_TOKENS);
        limits.launches(size_of(&whole.product, most), None).try_for_each(|launch| {
            let mut product = part_of(&whole.product, limits, &launch);
            let stages = |rows| limits.stages(&launch, staged_tokens(&product, most), rows);
            let normed_stages;
            (product.stages, normed_stages) = (stages(WEIGHTED_ROWS), stages(NORMED_ROWS));
            let output = first_row(whole.output, &launch, product.width).cast_mut();
            let args = trtar_norm_matmul_args { product, normed_stages, output, ..whole };
            // SAFETY: the caller's promise.
            unsafe { self.launch(&NORM_MATMUL, launch.schedule, &args) }
        })
    }

    /// # Safety
    /// See [`LocalKernels`].
    pub unsafe fn norm(self, args: trtar_fused_args) -> Result<()> {
        let mut schedule = self.block_a_row(args.rows, args.epilogue.hidden);
        let tile_rows = args.rows.div_ceil(schedule.grid.blocks);
        schedule.grid.blocks = args.rows.div_ceil(tile_rows);
        // SAFETY: the caller's promise.
        unsafe { self.launch(&NORM_ROWS, schedule, &trtar_fused_args { tile_rows, ..args }) }
    }

    /// # Safety
    /// See [`LocalKernels`].
    pub unsafe fn activate(self, args: trtar_activation_args) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(&ACTIVATE_ROWS, self.block_a_row(args.tokens, args.width), &args) }
    }

    /// How many multiprocessors this rank has, if it shares its GPU. Green contexts, which keep such
    /// ranks apart, have a multiple of eight.
    pub fn share_of_multiprocessors(self) -> Option<u32> {
        let limits = self.shared_limits()?;
        Some((limits.resident_threads / limits.max_threads / 8).max(1) * 8)
    }

    fn shared_limits(self) -> Option<LaunchLimits> {
        self.group.filter(|it| it.shares_gpu).map(|it| it.limits)
    }

    fn limits(self) -> ProductLimits {
        let info = self.device.info();
        let dedicated = || ProductLimits::dedicated(info.resident_threads, info.max_threads);
        self.group.map_or_else(dedicated, |group| group.product_limits)
    }

    /// A thread for each packet of a row, in as many blocks as are resident at once. `max_blocks`
    /// does not apply: a block may be one warp and takes its rows in turn, so a few would spend
    /// their time waiting for loads.
    fn block_a_row(self, rows: u32, length: u32) -> Schedule {
        let info = self.device.info();
        // On a shared GPU, a peer's waiting call may hold half of every multiprocessor's registers.
        let widest =
            if self.shared_limits().is_some() { info.max_threads / 2 } else { info.max_threads };
        let threads = length.div_ceil(8).next_multiple_of(32).min(widest).max(info.min_threads);
        let resident = self.shared_limits().map_or(info.resident_threads, |it| it.resident_threads);
        let fitting = self.share_of_multiprocessors().map_or(u32::MAX, |it| it * info.max_threads);
        let blocks = (resident.min(fitting) / threads).clamp(1, rows);
        Schedule::local(Grid { blocks, threads, pdl: Pdl::Never })
    }

    unsafe fn launch<Args: Copy>(
        self,
        family: &Family<Args>,
        schedule: Schedule,
        args: &Args,
    ) -> Result<()> {
        let kernel = family.kernel(Some(self.dtype), None)?;
        // SAFETY: the caller's promise.
        unsafe {
            match self.group {
                Some(group) => group.launch(kernel, &schedule, args, self.stream),
                None => self.device.launch(
                    kernel,
                    Grid { pdl: Pdl::Never, ..schedule.grid },
                    args,
                    self.stream,
                ),
            }
        }
    }
}

fn matmul_launches(
    limits: ProductLimits,
    sums_in: Option<&LaunchLimits>,
    whole: trtar_matmul_args,
) -> impl Iterator<Item = (Schedule, trtar_matmul_args)> + use<> {
    limits.launches(size_of(&whole.product, TRTAR_PRODUCT_TOKENS), sums_in).map(move |launch| {
        let (mut args, width) = (whole, whole.product.width);
        args.product = part_of(&whole.product, limits, &launch);
        args.product.stages =
            limits.stages(&launch, staged_tokens(&args.product, TRTAR_PRODUCT_TOKENS), 0);
        args.residual = first_row(whole.residual, &launch, width);
        args.call.output = first_row(whole.call.output, &launch, width).cast_mut();
        args.block_offsets = launch.block_offsets;
        (launch.schedule, args)
    })
}

fn size_of(product: &trtar_product, most_tokens: u32) -> ProductSize {
    // With a gate, half of a tile's rows are the gate's.
    let columns = TRTAR_PRODUCT_TILE_ROWS >> u32::from(!product.gate.is_null());
    ProductSize { tokens: product.tokens, most_tokens, tiles: product.width.div_ceil(columns) }
}

fn part_of(whole: &trtar_product, limits: ProductLimits, launch: &ProductLaunch) -> trtar_product {
    let row_bytes = 2 * whole.depth;
    trtar_product {
        input: first_row(whole.input, launch, whole.depth),
        tokens: launch.tokens.len() as u32,
        first_tile: launch.first_tile,
        log_tiles: launch.log_tiles,
        row_bytes,
        pitch: limits.pitch(launch),
        // A block copies its rows of the weight in four passes.
        pass_step: (TRTAR_PRODUCT_TILE_ROWS << launch.log_tiles) / 4 * row_bytes,
        ..*whole
    }
}

/// Only the loop for the most tokens has code for rows that are not whole.
fn staged_tokens(product: &trtar_product, most: u32) -> u32 {
    if product.is_whole != 0 { product.tokens } else { most }
}

/// Where the launch's tokens start in a tensor with rows of that length. Null stays null.
fn first_row(tensor: *const c_void, launch: &ProductLaunch, length: u32) -> *const c_void {
    let bytes = 2 * launch.tokens.start as usize * length as usize;
    tensor.wrapping_byte_add(if tensor.is_null() { 0 } else { bytes })
}
