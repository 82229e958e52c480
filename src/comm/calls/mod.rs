//! The calls that a program makes, and their checks. This file has the path that every call with one
//! input and one output takes.

mod all_reduce;
mod exchange;
mod fused;
mod matmul_all_reduce;
mod norm_call;
mod norm_matmul;
mod plans;
mod product;
mod rms_norm;

use std::fmt;

pub use self::all_reduce::AllReduce;
pub use self::exchange::Exchange;
pub use self::matmul_all_reduce::{MatMulAllReduce, MatMulOperands};
pub(crate) use self::norm_call::NormPointers;
pub use self::norm_call::{AllReduceNorm, NormOperands};
pub use self::norm_matmul::{NormMatMul, NormMatMulOperands};
pub use self::plans::RunPlan;
pub(super) use self::plans::Uploads;
pub use self::rms_norm::{AllReduceRmsNorm, NormTensors};
use super::Communicator;
use crate::device::{DeviceBuffer, DeviceBufferMut, DeviceStream, RawStream};
use crate::dtype::{Scalar, check_holds};
use crate::error::{Result, bail};
use crate::operation::{Description, Operation, Tensors};
use crate::plan::Plan;
use crate::select::Thresholds;

/// What [`Communicator::run`] takes: an [`AllReduce`](crate::comm::AllReduce), an [`Exchange`] or a
/// [`RunPlan`](crate::comm::RunPlan).
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub(crate) description: Description,
    pub(in crate::comm) plan: Option<&'a Plan>,
}

impl Communicator {
    /// Counts a call that the caller leaves out after a check of its own, as if this library had
    /// refused it. Unless every rank has left it out, the next call is then a mismatch that quotes
    /// `why`, and not the sum of two different requests. The strategy `nccl`, and a group that NCCL
    /// serves, compare nothing.
    pub fn refuse(&self, why: &str) {
        if let Ok(Some(kernels)) = self.0.get().map(|inner| &inner.kernels) {
            kernels.refusals.add(why);
        }
    }

    /// Runs a step of a call that may refuse it, and counts a refusal if that fails. Such steps must
    /// not nest, or a call that the ranks refuse at different depths would count differently.
    pub(crate) fn checked<T>(&self, checks: impl FnOnce() -> Result<T>) -> Result<T> {
        checks().inspect_err(|error| self.refuse(&error.to_string()))
    }

    /// Enqueues a call on any buffers, such as cudarc's. Their type and lengths must be the call's.
    pub fn run<'a, In: DeviceBuffer>(
        &self,
        call: impl Into<Call<'a>>,
        input: &In,
        output: &mut impl DeviceBufferMut<Element = In::Element, Stream = In::Stream>,
        stream: &In::Stream,
    ) -> Result<()> {
        let (on, (input, _reading), (output, _writing)) = self.checked(|| {
            Ok((stream.raw_on(self.device())?, input.read_on(stream)?, output.write_on(stream)?))
        })?;
        // SAFETY: the traits vouch for the memory and the stream.
        unsafe { self.run_on_slices(call.into(), input, output, on) }
    }

    /// As [`run`](Self::run), with one buffer as both the input and the output.
    pub fn run_in_place<'a, B: DeviceBufferMut>(
        &self,
        call: impl Into<Call<'a>>,
        buffer: &mut B,
        stream: &B::Stream,
    ) -> Result<()> {
        let (on, (buffer, _writing)) =
            self.checked(|| Ok((stream.raw_on(self.device())?, buffer.write_on(stream)?)))?;
        // SAFETY: as in `run`.
        unsafe { self.run_on_slices(call.into(), buffer, buffer, on) }
    }

    /// # Safety
    /// The slices are memory of this device that outlives the call, and the stream is this device's.
    unsafe fn run_on_slices<T: Scalar>(
        &self,
        call: Call,
        input: *const [T],
        output: *mut [T],
        stream: RawStream,
    ) -> Result<()> {
        self.checked(|| self.check_slices(call, input, output))?;
        // SAFETY: the caller's promise, and the slices have the call's sizes.
        unsafe { self.enqueue_call(call, None, (input.cast(), output.cast()), stream) }
    }

    fn check_slices<T: Scalar>(
        &self,
        call: Call,
        input: *const [T],
        output: *mut [T],
    ) -> Result<()> {
        let description = call.description;
        // A call with no type takes buffers of any, and counts their bytes.
        if description.dtype.is_some() {
            check_holds::<T>("its buffers", description.dtype)?;
        }
        let unit = if description.dtype.is_none() { size_of::<T>() } else { 1 };
        let world_size = call.plan.map_or(self.world_size(), Plan::world_size);
        if (input.len() * unit, output.len() * unit) != description.counts(world_size)? {
            let (shards_in, shards_out) = description.flow().shards(world_size);
            bail!(
                InvalidArgument,
                "the input has {} elements, and the output {}, but this call takes {shards_in} equal \
                 shards to {shards_out}: {description}",
                input.len(),
                output.len()
            );
        }
        Ok(())
    }

    /// `thresholds` replace the group's for an all-reduce, and must be the same on every rank.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub(crate) unsafe fn enqueue_call(
        &self,
        Call { description: call, plan }: Call,
        thresholds: Option<&Thresholds>,
        tensors: Tensors,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        // SAFETY: the caller's promise.
        self.checked(|| unsafe {
            match plan {
                Some(plan) => self.enqueue_planned(plan, &call, tensors, stream),
                None => {
                    self.check_unplanned(&call, tensors)?;
                    self.submit(stream, || self.0.launch(&call, thresholds, tensors, stream))
                }
            }
        })
    }

    fn check_unplanned(&self, call: &Description, tensors: Tensors) -> Result<()> {
        if let Operation::Exchange(pattern) = call.operation {
            Exchange::check_strategy(pattern, call.strategy)?;
        }
        let (flow, by_nccl) = (call.flow(), self.0.kernels_for(call.strategy).is_none());
        let never_in_place =
            (by_nccl && flow.splits && flow.joins).then_some("NCCL has no all-to-all in place");
        call.check(tensors, (self.rank(), self.world_size()), never_in_place)
    }
}

/// Each is a tensor's name, its length if it is given, and the length that the call's `shape` needs.
fn check_lengths(shape: fmt::Arguments, lengths: &[(&str, Option<usize>, usize)]) -> Result<()> {
    for &(name, length, wanted) in lengths {
        if let Some(length) = length.filter(|&it| it != wanted) {
            bail!(
                InvalidArgument,
                "the call has {shape}, but the {name} has {length} elements, not {wanted}"
            );
        }
    }
    Ok(())
}
