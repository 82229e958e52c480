//! The plugins `AllGather`, `ReduceScatter` and `AllToAll`, which split or join along one axis.

use std::ffi::CStr;

use super::call_fields::CallFields;
use super::class::Plugin;
use super::fields::{Field, Fields};
use super::tensor::Operands;
use crate::abi::{trtar_field, trtar_scaling, trtar_tensor};
use crate::comm::{Communicator, Exchange};
use crate::error::{Result, bail, error};
use crate::pattern::Pattern;

const MAX_AXES: i8 = 8;

pub(super) type AllGatherLayer = ExchangeLayer<{ Pattern::AllGather as usize }>;
pub(super) type ReduceScatterLayer = ExchangeLayer<{ Pattern::ReduceScatter as usize }>;
pub(super) type AllToAllLayer = ExchangeLayer<{ Pattern::AllToAll as usize }>;

#[derive(Clone)]
pub(super) struct ExchangeLayer<const PATTERN: usize> {
    call: CallFields,
    /// From the end, if negative.
    axis: i8,
}

impl<const PATTERN: usize> ExchangeLayer<PATTERN> {
    const PATTERN: Pattern = Pattern::ALL[PATTERN];

    fn new(call: CallFields, axis: i8) -> Result<Self> {
        let call = call.for_pattern(Some(Self::PATTERN))?;
        Exchange::check_strategy(Self::PATTERN, call.strategy)?;
        if call.world_size.is_none() && Self::PATTERN != Pattern::AllToAll {
            bail!(
                InvalidArgument,
                "set the field \"world_size\": the output's shape depends on it"
            );
        }
        Ok(Self { call, axis })
    }

    fn axis_among(&self, axes: i32) -> Option<i32> {
        let axis = i32::from(self.axis) + if self.axis < 0 { axes } else { 0 };
        (0..axes).contains(&axis).then_some(axis)
    }

    /// Checks that the input splits among the ranks, and gives the axis, counted from the front.
    fn check_split(&self, input: &trtar_tensor, world_size: usize) -> Result<usize> {
        let axis = self.axis_among(input.extents().len() as i32);
        let axis =
            axis.ok_or_else(|| error!(InvalidArgument, "{input} has no axis {}", self.axis))?;
        let (extent, parts) = (input.extents()[axis as usize], Self::PATTERN.shards(world_size).0);
        if extent > 0 && extent % parts as i64 != 0 {
            bail!(InvalidArgument, "axis {axis} of {input} does not divide among {parts} ranks");
        }
        if self.call.plan.is_some()
            && input.extents()[..axis as usize].iter().any(|&it| it > 1 || it == 0)
        {
            bail!(InvalidArgument, "a plan splits and joins only on the first axis of {input}");
        }
        Ok(axis as usize)
    }
}

impl<const PATTERN: usize> Plugin for ExchangeLayer<PATTERN> {
    const NAME: &CStr = match Self::PATTERN {
        Pattern::AllGather => c"AllGather",
        Pattern::ReduceScatter => c"ReduceScatter",
        Pattern::AllToAll => c"AllToAll",
    };
    const FIELDS: &[trtar_field] = &CallFields::fields_and(Field::integer(c"axis", None));
    const SUMS: bool = matches!(Self::PATTERN, Pattern::ReduceScatter);

    fn from_fields(fields: &Fields) -> Result<Self> {
        let axis = fields.integer("axis", -MAX_AXES..=MAX_AXES - 1)?.unwrap_or(0);
        Self::new(CallFields::from_fields(fields)?, axis)
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.call.to_bytes(&self.axis.to_le_bytes())
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        CallFields::from_bytes(bytes, |call, axis| Self::new(call, i8::from_le_bytes(axis)).ok())
    }

    fn call(&self) -> &CallFields {
        &self.call
    }

    fn description(&self) -> String {
        format!("{} axis={}", self.call, self.axis)
    }

    fn scaling(&self, axes: i32) -> Option<trtar_scaling> {
        let (over, times) = Self::PATTERN.shards(self.call.world_size?.into());
        let axis = self.axis_among(axes).filter(|_| over != times)?;
        Some(trtar_scaling { axis, times: times as i32, over: over as i32, rows_of: 0 })
    }

    fn check_shapes(&self, inputs: &[trtar_tensor]) -> Result<()> {
        self.check_split(&inputs[0], self.call.world_size.unwrap_or(1).into()).map(drop)
    }

    unsafe fn enqueue(&self, comm: &Communicator, on: &Operands) -> Result<()> {
        let (input, world_size) = (&on.tensors[0], comm.world_size());
        let (outer, inner) = input.extents().split_at(self.check_split(input, world_size)?);
        let count = input.count_in(inner)? / Self::PATTERN.shards(world_size).0;
        // SAFETY: the caller's promise.
        if let Some(enqueued) = unsafe { self.call.run_plan(comm, count, on) } {
            return enqueued;
        }
        let call = match (input.trt_type().dtype(), input.trt_type().size()) {
            (None, Some(size)) => Exchange::new(Self::PATTERN, count.saturating_mul(size), None),
            _ => Exchange::new(Self::PATTERN, count, input.dtype()?),
        };
        let call =
            call.rows(input.count_in(outer)?).strategy(self.call.strategy).tag(self.call.tag);
        // SAFETY: the caller's promise.
        unsafe { self.call.enqueue(comm, call.into(), on) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::call_fields::tests::fuzz;

    const FORMAT_1: &[u8] = b"TRAR\x01\x01\x03\x02\x07\0\0\0tp\xff";

    #[test]
    fn format_1_is_read_and_fuzzed_forms_are_refused_or_written_back_alike() {
        let layer = AllGatherLayer::from_bytes(FORMAT_1).unwrap();
        assert_eq!((layer.axis, layer.call.world_size, layer.call.tag), (-1, Some(3), 7));
        fuzz(20_000, FORMAT_1, |bytes| Ok(AllGatherLayer::from_bytes(bytes)?.to_bytes()));
    }
}
