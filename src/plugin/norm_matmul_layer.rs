//! The plugin `NormMatMul`.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use super::call_fields::CallFields;
use super::class::Plugin;
use super::fields::{Field, Fields};
use super::product::{Inputs, check_row, check_weight, extents_of, scaling_by_weight};
use super::tensor::{Operands, TrtType, agree};
use crate::abi::{trtar_field, trtar_scaling, trtar_tensor};
use crate::activation::Activation;
use crate::comm::{AllReduceNorm, Communicator, NormMatMul, NormMatMulOperands};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::norm::Norm;

const NORM_WEIGHT: usize = 1;
const WEIGHT: usize = 2;
const SHIFT: usize = 3;
/// The fields' names for [`Norm::ALL`] and [`Activation::ALL`].
const NORMS: [&str; Norm::ALL.len()] = ["rms", "layer"];
const ACTIVATIONS: [&str; Activation::ALL.len()] = ["none", "silu", "gelu", "gelu_tanh"];

#[derive(Clone)]
pub(super) struct NormMatMulLayer {
    call: CallFields,
    norm: Norm,
    activation: Activation,
    eps: f32,
    weight_offset: f32,
    /// Whether it has a bias, a gate and a bias for that.
    has: [bool; 3],
}

impl NormMatMulLayer {
    fn operands(&self) -> Inputs<7> {
        let [bias, gate, gate_bias] = self.has;
        Inputs([
            ("x", true),
            ("norm_weight", true),
            ("weight", true),
            ("shift", self.norm.has_shift()),
            ("bias", bias),
            ("gate", gate),
            ("gate_bias", gate_bias),
        ])
    }

    fn call_on(&self, [tokens, depth, width]: [usize; 3], dtype: DType) -> NormMatMul {
        let call = NormMatMul::new(self.norm, tokens, depth, width, dtype).eps(self.eps);
        call.weight_offset(self.weight_offset).activation(self.activation)
    }

    fn checked(self) -> Result<Self> {
        if let [_, false, true] = self.has {
            bail!(InvalidArgument, "has_gate_bias needs has_gate");
        }
        self.call_on([1; 3], DType::Float16).check_settings().map(|()| self)
    }
}

impl Plugin for NormMatMulLayer {
    const NAME: &CStr = c"NormMatMul";
    const FIELDS: &[trtar_field] = &{
        let [_strategy, group, world_size, _tag, _plan, rank, split] = CallFields::FIELDS;
        [
            group,
            world_size,
            rank,
            split,
            Field::text(c"norm", b""),
            Field::text(c"activation", b""),
            Field::real(c"eps"),
            Field::real(c"weight_offset"),
            Field::integer(c"has_bias", None),
            Field::integer(c"has_gate", None),
            Field::integer(c"has_gate_bias", None),
        ]
    };
    const INPUTS: RangeInclusive<usize> = 3..=7;
    const OTHER_TYPES: &str = " (the norm's weight and shift may both be float32)";
    const MULTIPLIES: bool = true;

    fn from_fields(fields: &Fields) -> Result<Self> {
        let norm = Norm::ALL[fields.choice("norm", &NORMS)?];
        let layer = Self {
            call: CallFields::from_fields(fields)?,
            norm,
            activation: Activation::ALL[fields.choice("activation", &ACTIVATIONS)?],
            eps: fields.real("eps")?.unwrap_or(norm.default_eps()),
            weight_offset: fields.real("weight_offset")?.unwrap_or(0.0),
            has: [
                fields.flag("has_bias")?,
                fields.flag("has_gate")?,
                fields.flag("has_gate_bias")?,
            ],
        };
        layer.checked()
    }

    fn to_bytes(&self) -> Vec<u8> {
        let flags = self.has.iter().rev().fold(0, |all, &it| all << 1 | u8::from(it));
        let [eps, offset] = [self.eps, self.weight_offset].map(f32::to_le_bytes);
        self.call.to_bytes(
            &[&[self.norm as u8, self.activation as u8, flags][..], &eps, &offset].concat(),
        )
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        CallFields::from_bytes(bytes, |call, [norm, activation, flags, reals @ ..]: [u8; 11]| {
            let is_intact = flags < 8 && call.plan.is_none();
            let layer = Self {
                call,
                norm: *Norm::ALL.get(usize::from(norm))?,
                activation: *Activation::ALL.get(usize::from(activation))?,
                eps: f32::from_le_bytes(*reals.first_chunk()?),
                weight_offset: f32::from_le_bytes(*reals.last_chunk()?),
                has: [1, 2, 4].map(|bit| flags & bit != 0),
            };
            layer.checked().ok().filter(|_| is_intact)
        })
    }

    fn call(&self) -> &CallFields {
        &self.call
    }

    fn description(&self) -> String {
        let (norm, activation) = (NORMS[self.norm as usize], ACTIVATIONS[self.activation as usize]);
        let inputs = Vec::from_iter(self.operands().names()).join(",");
        let Self { eps, weight_offset, call: CallFields { group, .. }, .. } = self;
        format!(
            "group={group} norm={norm} eps={eps:e} weight_offset={weight_offset} activation={activation} \
             inputs={inputs}"
        )
    }

    fn inputs(&self) -> usize {
        self.operands().names().count()
    }

    fn takes_after(&self, earlier: &[TrtType], next: TrtType) -> bool {
        match earlier.len() {
            NORM_WEIGHT => next == earlier[0] || next == TrtType::of(DType::Float32),
            SHIFT if self.norm.has_shift() => next == earlier[NORM_WEIGHT],
            _ => next == earlier[0],
        }
    }

    fn scaling(&self, axes: i32) -> Option<trtar_scaling> {
        scaling_by_weight(WEIGHT, axes)
    }

    fn scratch_bytes(&self, inputs: &[trtar_tensor]) -> usize {
        self.call_on(extents_of(&inputs[0], &inputs[WEIGHT]), DType::Float16).scratch_bytes()
    }

    fn check_shapes(&self, inputs: &[trtar_tensor]) -> Result<()> {
        self.operands().check_count(inputs.len())?;
        let [_, norm_weight, _, shift, bias, gate, gate_bias] = self.operands().of(inputs);
        let (input, weight) = (&inputs[0], &inputs[WEIGHT]);
        let [depth, width] = check_weight(input, weight)?;
        if let Ok(depth) = depth.try_into() {
            AllReduceNorm::check_hidden(depth).map_err(|cause| cause.context(input))?;
        }
        if let Some(gate) = gate.filter(|it| !agree(it.extents(), weight.extents())) {
            bail!(InvalidArgument, "the weight is {weight}, but the gate {gate}");
        }
        check_row("norm's weight", norm_weight, depth)?;
        check_row("shift", shift, depth)?;
        check_row("bias", bias, width)?;
        check_row("gate's bias", gate_bias, width)
    }

    unsafe fn enqueue(&self, comm: &Communicator, on: &Operands) -> Result<()> {
        let call =
            self.call_on(extents_of(&on.tensors[0], &on.tensors[WEIGHT]), on.tensors[0].dtype()?);
        let [_, _, _, shift, bias, gate, gate_bias] = self.operands().addresses(on);
        let tensors = NormMatMulOperands {
            input: on.inputs[0],
            norm_weight: on.inputs[NORM_WEIGHT],
            shift,
            weight: on.inputs[WEIGHT],
            bias,
            gate,
            gate_bias,
            output: on.outputs[0],
            scratch: on.scratch,
        };
        let call = call.norm_dtype(on.tensors[NORM_WEIGHT].dtype()?);
        // SAFETY: the caller's promise.
        unsafe { comm.enqueue_norm_matmul(call, tensors, on.stream) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::call_fields::tests::fuzz;

    #[test]
    fn its_bytes_are_read_and_fuzzed_forms_are_refused_or_written_back_alike() {
        let stored = b"TRAR\x06\0\x02\x02\0\0\0\0tp\x01\0\x01\x03\x06\0\0\0\x3e\0\0\x80\x3f";
        let layer = NormMatMulLayer::from_bytes(stored).unwrap();
        assert_eq!((layer.norm, layer.activation), (Norm::Layer, Activation::GeluTanh));
        assert_eq!((layer.has, layer.eps, layer.weight_offset), ([false, true, true], 0.125, 1.0));
        fuzz(20_000, stored, |bytes| Ok(NormMatMulLayer::from_bytes(bytes)?.to_bytes()));
    }
}
