//! The plugins `AllReduceRmsNorm` and `AllReduceLayerNorm`.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use super::call_fields::CallFields;
use super::class::Plugin;
use super::fields::{Field, Fields};
use super::tensor::{Operands, TrtType, agree};
use crate::abi::{trtar_field, trtar_tensor};
use crate::comm::{AllReduceNorm, Communicator, NormOperands};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::norm::Norm;

/// The first format that holds a weight offset and a scale.
const SCALE_SINCE: u8 = 5;
const WEIGHT: usize = 2;

pub(super) type RmsNormLayer = NormLayer<{ Norm::Rms as usize }>;
pub(super) type LayerNormLayer = NormLayer<{ Norm::Layer as usize }>;

/// Its inputs are this rank's part of the sum, the residual, the weight, the shift if the norm has
/// one, and an optional bias.
#[derive(Clone)]
pub(super) struct NormLayer<const NORM: usize> {
    call: CallFields,
    eps: f32,
    weight_offset: f32,
    out_scale: Option<f32>,
    /// Unknown in a plugin made from fields, until TensorRT has described its inputs.
    biased: Option<bool>,
}

impl<const NORM: usize> NormLayer<NORM> {
    const NORM: Norm = Norm::ALL[NORM];
    const BIAS: usize = WEIGHT + 1 + Self::NORM.has_shift() as usize;

    fn call_on(&self, rows: usize, hidden: usize, dtype: DType) -> AllReduceNorm {
        let call = AllReduceNorm::new(Self::NORM, rows, hidden, dtype).eps(self.eps);
        let call = call.weight_offset(self.weight_offset).out_scale(self.out_scale);
        call.strategy(self.call.strategy).tag(self.call.tag)
    }

    fn checked(self) -> Result<Self> {
        self.call_on(1, 1, DType::Float32).check_settings()?;
        if self.call.plan.is_some() {
            bail!(InvalidArgument, "a plan cannot norm: use the plugin AllReduce");
        }
        Ok(self)
    }

    /// `own` holds eps and the bias's flag, and from [`SCALE_SINCE`] on the offset and the scale.
    fn from_own_bytes(call: CallFields, own: &[u8]) -> Option<Self> {
        let real = |at: usize| own.get(at..)?.first_chunk().copied().map(f32::from_le_bytes);
        let layer = Self {
            call,
            eps: real(0)?,
            biased: Some(*[false, true].get(usize::from(own[4]))?),
            weight_offset: real(5).unwrap_or(0.0),
            out_scale: real(9).filter(|scale| scale.to_bits() != 0),
        };
        layer.checked().ok()
    }
}

impl<const NORM: usize> Plugin for NormLayer<NORM> {
    const NAME: &CStr = match Self::NORM {
        Norm::Rms => c"AllReduceRmsNorm",
        Norm::Layer => c"AllReduceLayerNorm",
    };
    const FIELDS: &[trtar_field] = &{
        let [strategy, group, world_size, tag, plan, eps, rank, split] =
            CallFields::fields_and(Field::real(c"eps"));
        let (weight_offset, out_scale) = (Field::real(c"weight_offset"), Field::real(c"out_scale"));
        [strategy, group, world_size, tag, plan, eps, rank, weight_offset, out_scale, split]
    };
    const INPUTS: RangeInclusive<usize> = Self::BIAS..=Self::BIAS + 1;
    const OUTPUTS: usize = 2;
    const OTHER_TYPES: &str = match Self::NORM.has_shift() {
        true => " (the weight and the shift may both be float32)",
        false => " (the weight may be float32)",
    };

    fn from_fields(fields: &Fields) -> Result<Self> {
        let layer = Self {
            eps: fields.real("eps")?.unwrap_or(Self::NORM.default_eps()),
            weight_offset: fields.real("weight_offset")?.unwrap_or(0.0),
            out_scale: fields.real("out_scale")?,
            call: CallFields::from_fields(fields)?,
            biased: None,
        };
        layer.checked()
    }

    fn to_bytes(&self) -> Vec<u8> {
        let [eps, offset, scale] =
            [self.eps, self.weight_offset, self.out_scale.unwrap_or(0.0)].map(f32::to_le_bytes);
        let biased = [(self.biased == Some(true)).into()];
        self.call.to_bytes(&[&eps[..], &biased, &offset, &scale].concat())
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if CallFields::format_of(bytes) < Some(SCALE_SINCE) {
            return CallFields::from_bytes(bytes, |call, own: [_; 5]| {
                Self::from_own_bytes(call, &own)
            });
        }
        CallFields::from_bytes(bytes, |call, own: [_; 13]| Self::from_own_bytes(call, &own))
    }

    fn call(&self) -> &CallFields {
        &self.call
    }

    fn description(&self) -> String {
        let offset = Some(self.weight_offset).filter(|&it| it != 0.0);
        let reals =
            [("eps", Some(self.eps)), ("weight_offset", offset), ("out_scale", self.out_scale)];
        let set =
            reals.into_iter().filter_map(|(name, value)| Some(format!(" {name}={:e}", value?)));
        format!("{}{}", self.call, String::from_iter(set))
    }

    fn inputs(&self) -> usize {
        Self::BIAS + usize::from(self.biased == Some(true))
    }

    fn set_inputs(&mut self, count: usize) {
        self.biased = Some(count > Self::BIAS);
    }

    fn takes_after(&self, earlier: &[TrtType], next: TrtType) -> bool {
        match earlier.len() {
            WEIGHT => next == earlier[0] || next == TrtType::of(DType::Float32),
            shift if (WEIGHT..Self::BIAS).contains(&shift) => next == earlier[WEIGHT],
            _ => next == earlier[0],
        }
    }

    fn output_type(&self, output: usize, first_input: TrtType) -> TrtType {
        if output == 0 && self.out_scale.is_some() { TrtType::FP8 } else { first_input }
    }

    /// A weight, a shift and a bias may have axes of 1 in front, as for broadcasting.
    fn check_shapes(&self, inputs: &[trtar_tensor]) -> Result<()> {
        let (input, residual) = (&inputs[0], &inputs[1]);
        let Some(&hidden) = input.extents().last() else {
            bail!(InvalidArgument, "the input, {input}, has no axis to norm");
        };
        if let Ok(hidden) = hidden.try_into() {
            AllReduceNorm::check_hidden(hidden).map_err(|cause| cause.context(input))?;
        }
        if !agree(input.extents(), residual.extents()) {
            bail!(InvalidArgument, "the input is {input}, but the residual {residual}");
        }
        let names = ["weight", "shift"].into_iter().take(Self::BIAS - WEIGHT).chain(["bias"]);
        for (name, row) in names.zip(&inputs[WEIGHT..]) {
            if !row.is_row_of(hidden) {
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
        let call = self.call_on(input.count_in(others)?, input.count_in(last)?, input.dtype()?);
        let call = call.weight_dtype(on.tensors[WEIGHT].dtype()?);
        let tensors = NormOperands {
            input: on.inputs[0],
            residual: on.inputs[1],
            bias: on.inputs.get(Self::BIAS).copied(),
            weight: on.inputs[WEIGHT],
            shift: Self::NORM.has_shift().then(|| on.inputs[WEIGHT + 1]),
            normed: on.outputs[0],
            new_residual: on.outputs[1],
        };
        // SAFETY: the caller's promise.
        unsafe { comm.enqueue_norm_of(self.call.origin(on), call, tensors, on.stream) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::call_fields::tests::fuzz;

    const FORMAT_1: &[u8] = b"TRAR\x01\x02\x00\x02\x07\0\0\0tp\0\0\0\x3e\x01";

    #[test]
    fn format_1_is_read_and_fuzzed_forms_are_refused_or_written_back_alike() {
        let layer = RmsNormLayer::from_bytes(FORMAT_1).unwrap();
        assert_eq!((layer.eps, layer.inputs(), layer.call.tag), (0.125, 4, 7));
        fuzz(20_000, FORMAT_1, |bytes| Ok(RmsNormLayer::from_bytes(bytes)?.to_bytes()));
    }

    #[test]
    fn format_5_holds_an_offset_and_a_scale_with_or_without_a_rank() {
        for (byte, rank) in [(255, None), (1, Some(1))] {
            let own = b"\0\0\0\x3e\x01\0\0\x80\x3f\0\0\0\x3f";
            let stored = [&b"TRAR\x05\x02\x00\x02\x07\0\0\0tp"[..], &[byte], own].concat();
            let layer = LayerNormLayer::from_bytes(&stored).unwrap();
            assert_eq!((layer.eps, layer.weight_offset, layer.out_scale), (0.125, 1.0, Some(0.5)));
            assert_eq!((layer.inputs(), layer.call.rank), (5, rank));
            fuzz(20_000, &stored, |bytes| Ok(LayerNormLayer::from_bytes(bytes)?.to_bytes()));
        }
    }
}
