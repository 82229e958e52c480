//! The plugin `MatMulAllReduce`.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use super::call_fields::CallFields;
use super::class::Plugin;
use super::fields::{Field, Fields};
use super::product::{Inputs, check_row, check_weight, extents_of, scaling_by_weight};
use super::tensor::{Operands, agree};
use crate::abi::{trtar_field, trtar_scaling, trtar_tensor};
use crate::comm::{Communicator, MatMulAllReduce, MatMulOperands};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::operation::Origin;

const WEIGHT: usize = 1;

#[derive(Clone)]
pub(super) struct MatMulLayer {
    call: CallFields,
    has_bias: bool,
    has_residual: bool,
}

impl MatMulLayer {
    fn operands(&self) -> Inputs<4> {
        Inputs([
            ("x", true),
            ("weight", true),
            ("bias", self.has_bias),
            ("residual", self.has_residual),
        ])
    }

    fn call_on(&self, [tokens, depth, width]: [usize; 3], dtype: DType) -> MatMulAllReduce {
        MatMulAllReduce::new(tokens, depth, width, dtype)
            .strategy(self.call.strategy)
            .tag(self.call.tag)
    }

    fn checked(self) -> Result<Self> {
        self.call_on([1; 3], DType::Float16).check_settings().map(|()| self)
    }
}

impl Plugin for MatMulLayer {
    const NAME: &CStr = c"MatMulAllReduce";
    const FIELDS: &[trtar_field] = &{
        let [strategy, group, world_size, tag, _plan, rank, split] = CallFields::FIELDS;
        let (bias, residual) =
            (Field::integer(c"has_bias", None), Field::integer(c"has_residual", None));
        [strategy, group, world_size, tag, rank, split, bias, residual]
    };
    const INPUTS: RangeInclusive<usize> = 2..=4;
    const MULTIPLIES: bool = true;

    fn from_fields(fields: &Fields) -> Result<Self> {
        let (has_bias, has_residual) = (fields.flag("has_bias")?, fields.flag("has_residual")?);
        Self { call: CallFields::from_fields(fields)?, has_bias, has_residual }.checked()
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.call.to_bytes(&[u8::from(self.has_bias) | u8::from(self.has_residual) << 1])
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        CallFields::from_bytes(bytes, |call, [flags]| {
            let is_intact = flags < 4 && call.plan.is_none();
            let layer = Self { call, has_bias: flags & 1 != 0, has_residual: flags & 2 != 0 };
            layer.checked().ok().filter(|_| is_intact)
        })
    }

    fn call(&self) -> &CallFields {
        &self.call
    }

    fn description(&self) -> String {
        format!("{} inputs={}", self.call, Vec::from_iter(self.operands().names()).join(","))
    }

    fn inputs(&self) -> usize {
        self.operands().names().count()
    }

    fn scaling(&self, axes: i32) -> Option<trtar_scaling> {
        scaling_by_weight(WEIGHT, axes)
    }

    fn scratch_bytes(&self, inputs: &[trtar_tensor]) -> usize {
        self.call_on(extents_of(&inputs[0], &inputs[WEIGHT]), DType::Float16).scratch_bytes()
    }

    fn check_shapes(&self, inputs: &[trtar_tensor]) -> Result<()> {
        self.operands().check_count(inputs.len())?;
        let [_, _, bias, residual] = self.operands().of(inputs);
        let [_, width] = check_weight(&inputs[0], &inputs[WEIGHT])?;
        let output = output_of(&inputs[0], width);
        if let Some(residual) = residual.filter(|it| !agree(it.extents(), output.extents())) {
            bail!(InvalidArgument, "the output is {output}, but the residual {residual}");
        }
        check_row("bias", bias, width)
    }

    unsafe fn enqueue(&self, comm: &Communicator, on: &Operands) -> Result<()> {
        let (input, weight) = (&on.tensors[0], &on.tensors[WEIGHT]);
        let call = self.call_on(extents_of(input, weight), input.dtype()?);
        let [_, _, bias, residual] = self.operands().addresses(on);
        let (output, scratch) = (on.outputs[0], on.scratch);
        let tensors = MatMulOperands {
            input: on.inputs[0],
            weight: on.inputs[WEIGHT],
            bias,
            residual,
            output,
            scratch,
        };
        // The ranks' inputs may differ in their depth, so they compare the shape of the output.
        let origin =
            Origin::of_layer(&self.call.split, output_of(input, weight.shape[0]).extents());
        // SAFETY: the caller's promise.
        unsafe { comm.enqueue_matmul_all_reduce_of(origin, call, tensors, on.stream) }
    }
}

fn output_of(&input: &trtar_tensor, width: i64) -> trtar_tensor {
    let mut output = input;
    output.shape[input.extents().len() - 1] = width;
    output
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::call_fields::tests::fuzz;

    #[test]
    fn its_bytes_are_read_and_fuzzed_forms_are_refused_or_written_back_alike() {
        let stored = b"TRAR\x06\x02\x02\x02\x07\0\0\0tp\x01\0\x02";
        let layer = MatMulLayer::from_bytes(stored).unwrap();
        assert_eq!((layer.has_bias, layer.has_residual, layer.call.tag), (false, true, 7));
        fuzz(20_000, stored, |bytes| Ok(MatMulLayer::from_bytes(bytes)?.to_bytes()));
    }
}
