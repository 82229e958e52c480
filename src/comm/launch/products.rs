//! Launches the products, in as many kernels as their tokens and their width need.

use std::ffi::c_void;

use super::kernels::Kernels;
use crate::abi::{
    TRTAR_PRODUCT_TILE_ROWS, trtar_matmul_args, trtar_norm_matmul_args, trtar_product,
};
use crate::device::RawStream;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernels::{MATMUL_ALL_REDUCE, NORM_MATMUL, ONESHOT};
use crate::operation::Description;
use crate::select::{self, ProductLaunch};

impl Kernels {
    /// # Safety
    /// As for [`enqueue_matmul_all_reduce`](crate::Communicator::enqueue_matmul_all_reduce), and the
    /// call is valid.
    pub unsafe fn launch_matmul(
        &self,
        call: &Description,
        whole: trtar_matmul_args,
        stream: RawStream,
    ) -> Result<()> {
        let kernel = MATMUL_ALL_REDUCE.kernel(call.dtype, None)?;
        self.launches(&whole.product, true).try_for_each(|(launch, product)| {
            let row = |tensor| first_row(tensor, &launch, product.width);
            let tensors = (product.input, row(whole.call.output).cast_mut());
            let bytes = 2 * u64::from(product.tokens) * u64::from(product.width);
            let algorithm = self.thresholds.algorithm(call.strategy, self.limits.world_size, bytes);
            let args = trtar_matmul_args {
                product,
                bias: whole.bias,
                residual: row(whole.residual),
                block_offsets: launch.block_offsets,
                two_shot: (algorithm != &ONESHOT).into(),
                call: self.call_args(call, &launch.schedule, tensors, bytes, stream),
            };
            // SAFETY: the caller's promise, and the workspace waits for the device when dropped.
            unsafe { self.launch(kernel, &launch.schedule, &args, stream) }
        })
    }

    /// # Safety
    /// As for [`enqueue_norm_matmul`](crate::Communicator::enqueue_norm_matmul), and the call is valid.
    pub unsafe fn launch_norm_matmul(
        &self,
        dtype: DType,
        whole: trtar_norm_matmul_args,
        stream: RawStream,
    ) -> Result<()> {
        let kernel = NORM_MATMUL.kernel(Some(dtype), None)?;
        self.launches(&whole.product, false).try_for_each(|(mut launch, product)| {
            let output = first_row(whole.output, &launch, product.width).cast_mut();
            let args = trtar_norm_matmul_args { product, output, ..whole };
            // It has no headers, and so no block that checks them.
            launch.schedule.grid.blocks -= 1;
            // SAFETY: the caller's promise.
            unsafe { self.launch(kernel, &launch.schedule, &args, stream) }
        })
    }

    /// Each launch, with its part of the product.
    fn launches(
        &self,
        &whole: &trtar_product,
        sums: bool,
    ) -> impl Iterator<Item = (ProductLaunch, trtar_product)> {
        // With a gate, half of a tile's rows are the gate's.
        let tiles =
            whole.width.div_ceil(TRTAR_PRODUCT_TILE_ROWS >> u32::from(!whole.gate.is_null()));
        select::product_launches(&self.limits, self.shares_gpu, (whole.tokens, tiles), sums).map(
            move |launch| {
                let part = trtar_product {
                    input: first_row(whole.input, &launch, whole.depth),
                    tokens: launch.tokens.len() as u32,
                    first_tile: launch.first_tile,
                    log_tiles: launch.log_tiles,
                    ..whole
                };
                (launch, part)
            },
        )
    }
}

/// Where the launch's tokens start in a tensor with rows of that length. Null stays null.
fn first_row(tensor: *const c_void, launch: &ProductLaunch, length: u32) -> *const c_void {
    let bytes = 2 * launch.tokens.start as usize * length as usize;
    tensor.wrapping_byte_add(if tensor.is_null() { 0 } else { bytes })
}
