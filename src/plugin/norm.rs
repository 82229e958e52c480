//! The `AllReduceRmsNorm` plugin.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use super::call_fields::CallFields;
use super::class::Plugin;
use super::fields::{Field, Fields};
use super::tensor::Operands;
use crate::abi::{trtar_field, trtar_tensor};
use crate::comm::{AllReduceRmsNorm, Communicator, NormTensors};
use crate::error::{Result, bail};

/// Its inputs are this rank's part of the sum, the residual, the weight and an optional bias.
#[derive(Clone)]
pub(super) struct NormLayer {
    call: CallFields,
    eps: f32,
    /// Unknown in a plugin made from fields, until TensorRT has described its inputs.
    biased: Option<bool>,
}

/// Whether two shapes can be equal. A dynamic extent is negative while the engine is built, and
/// matches any.
fn agree(ours: &[i64], theirs: &[i64]) -> bool {
    ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(&a, &b)| a == b || a < 0 || b < 0)
}

impl Plugin for NormLayer {
    const NAME: &CStr = c"AllReduceRmsNorm";
    const FIELDS: &[trtar_field] = &CallFields::fields_and(Field::real(c"eps"));
    const INPUTS: RangeInclusive<usize> = 3..=4;
    const OUTPUTS: usize = 2;

    fn from_fields(fields: &Fields) -> Result<Self> {
        let eps = fields.real("eps")?.unwrap_or(AllReduceRmsNorm::DEFAULT_EPS);
        AllReduceRmsNorm::check_eps(eps)?;
        let call = CallFields::from_fields(fields)?;
        if call.plan.is_some() {
            bail!(InvalidArgument, "a plan cannot norm: use the plugin AllReduce");
        }
        Ok(Self { call, eps, biased: None })
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.call.to_bytes(&[&self.eps.to_le_bytes()[..], &[(self.inputs() == 4).into()]].concat())
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        CallFields::from_bytes(bytes, |call, [eps @ .., biased]: [u8; 5]| {
            let eps = f32::from_le_bytes(eps);
            let sound =
                biased <= 1 && call.plan.is_none() && AllReduceRmsNorm::check_eps(eps).is_ok();
            sound.then_some(Self { call, eps, biased: Some(biased == 1) })
        })
    }

    fn call(&self) -> &CallFields {
        &self.call
    }

    fn description(&self) -> String {
        format!("{} eps={:e}", self.call, self.eps)
    }

    fn inputs(&self) -> usize {
        3 + usize::from(self.biased == Some(true))
    }

    fn set_inputs(&mut self, count: usize) {
        self.biased = Some(count == 4);
    }

    /// A weight and a bias may have axes of 1 in front, as for broadcasting.
    fn check_shapes(&self, inputs: &[trtar_tensor]) -> Result<()> {
        let (input, residual) = (&inputs[0], &inputs[1]);
        let Some(&hidden) = input.extents().last() else {
            bail!(InvalidArgument, "the input, {input}, has no axis to norm");
        };
        if let Ok(hidden) = hidden.try_into() {
            AllReduceRmsNorm::check_hidden(hidden).map_err(|cause| cause.context(input))?;
        }
        if !agree(input.extents(), residual.extents()) {
            bail!(InvalidArgument, "the input is {input}, but the residual {residual}");
        }
        for (name, row) in ["weight", "bias"].into_iter().zip(&inputs[2..]) {
            let fits = |(&last, others): (&i64, &[i64])| {
                agree(&[last], &[hidden]) && others.iter().all(|&extent| agree(&[extent], &[1]))
            };
            if !row.extents().split_last().is_some_and(fits) {
                bail!(
                    InvalidArgument,
                    "the {name} is {row}, but must be one row of the input, {input}"
                );
            }
        }
        Ok(())
    }

    unsafe fn enqueue(&self, comm: &Communicator, on: &Operands) -> Result<()> {
        if self.biased.is_none() {
            bail!(
                InvalidArgument,
                "it has not been told whether it has a bias: call configurePlugin or onShapeChange \
                 before enqueue"
            );
        }
        let input = &on.tensors[0];
        let (others, last) = input.extents().split_at(input.extents().len() - 1);
        let call =
            AllReduceRmsNorm::new(input.count_in(others)?, input.count_in(last)?, input.dtype()?);
        let call = call.eps(self.eps).strategy(self.call.strategy).tag(self.call.tag);
        let tensors = NormTensors {
            input: on.inputs[0],
            residual: on.inputs[1],
            weight: on.inputs[2],
            bias: on.inputs.get(3).copied(),
            normed: on.outputs[0],
            new_residual: on.outputs[1],
        };
        // SAFETY: the caller's promise.
        unsafe { comm.enqueue_rms_norm(call, tensors, on.stream) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::call_fields::tests::fuzz;

    const FORMAT_1: &[u8] = b"TRAR\x01\x02\x00\x02\x07\0\0\0tp\0\0\0\x3e\x01";

    #[test]
    fn format_1_is_read_and_fuzzed_forms_are_refused_or_written_back_alike() {
        let layer = NormLayer::from_bytes(FORMAT_1).unwrap();
        assert_eq!((layer.eps, layer.inputs(), layer.call.tag), (0.125, 4, 7));
        fuzz(20_000, FORMAT_1, |bytes| Ok(NormLayer::from_bytes(bytes)?.to_bytes()));
    }
}
