//! The description of an all-reduce that is fused with a bias, the residual and a norm, and its checks.

use std::ffi::c_void;
use std::fmt;

use crate::abi::{self, trtar_call_args, trtar_divisor, trtar_epilogue_args, trtar_fused_args};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::layout::PACKET_BYTES;
use crate::norm::Norm;
use crate::operation::{Description, Epilogue, Extent, Numbers, Operation, count_of};
use crate::strategy::Strategy;

/// The description of a fused call. The ranks compare all of it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AllReduceNorm {
    /// What is done to each row.
    pub norm: Norm,
    /// Tokens, each of which is normed by itself.
    pub rows: usize,
    /// Elements a row, from 1 to [`MAX_HIDDEN`](Self::MAX_HIDDEN).
    pub hidden: usize,
    /// The type of the input, the residual, the bias and the outputs.
    pub dtype: DType,
    /// The type of the weight and the shift: `dtype`, or float32.
    pub weight_dtype: DType,
    /// Added under the square root.
    pub eps: f32,
    /// Added to the weight in float32. Gemma's is 1.
    pub weight_offset: f32,
    /// If set, the normed output is divided by it, saturated at 448 and stored as FP8 (E4M3).
    pub out_scale: Option<f32>,
    /// [`Strategy::Auto`] by default. The ring and NCCL are followed by a second kernel.
    pub strategy: Strategy,
    /// As [`AllReduce::tag`](crate::AllReduce::tag).
    pub tag: u32,
}

/// The tensors of a fused call. The residual and the bias must be the same on every rank, and the ranks
/// compare a sample of each.
#[derive(Clone, Copy, Debug)]
pub struct NormOperands<In, Weight, Normed, Out> {
    /// This rank's term of the sum.
    pub input: In,
    /// Added to the sum.
    pub residual: In,
    /// One row, which is added to each row of the sum.
    pub bias: Option<In>,
    /// One row, which multiplies each normed row.
    pub weight: Weight,
    /// One row, which is added after that. LayerNorm needs it, and RMSNorm takes none.
    pub shift: Option<Weight>,
    /// The norm of the new residual.
    pub normed: Normed,
    /// The sum in rank order, the bias and the residual, added in float32 and rounded once.
    pub new_residual: Out,
}

pub(crate) type NormPointers = NormOperands<*const c_void, *const c_void, *mut c_void, *mut c_void>;

impl AllReduceNorm {
    /// The longest row.
    pub const MAX_HIDDEN: usize = 32_768;

    /// A call on `rows` rows of `hidden` elements, with the norm's [default](Norm::default_eps) epsilon.
    pub fn new(norm: Norm, rows: usize, hidden: usize, dtype: DType) -> Self {
        Self {
            norm,
            rows,
            hidden,
            dtype,
            weight_dtype: dtype,
            eps: norm.default_eps(),
            weight_offset: 0.0,
            out_scale: None,
            strategy: Strategy::Auto,
            tag: 0,
        }
    }

    /// With another epsilon.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// With a weight and a shift of that type.
    pub fn weight_dtype(self, weight_dtype: DType) -> Self {
        Self { weight_dtype, ..self }
    }

    /// With an offset to the weight.
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset, ..self }
    }

    /// With the normed output in FP8, unless the scale is `None`.
    pub fn out_scale(self, out_scale: impl Into<Option<f32>>) -> Self {
        Self { out_scale: out_scale.into(), ..self }
    }

    /// With another strategy.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// With a tag.
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    /// `None` for FP8, whose elements are bytes.
    pub(crate) fn normed_dtype(&self) -> Option<DType> {
        self.out_scale.is_none().then_some(self.dtype)
    }

    pub(crate) fn check_hidden(hidden: usize) -> Result<()> {
        if !(1..=Self::MAX_HIDDEN).contains(&hidden) {
            bail!(InvalidArgument, "the hidden size is {hidden}: use 1 to {}", Self::MAX_HIDDEN);
        }
        Ok(())
    }

    pub(crate) fn check_settings(&self) -> Result<()> {
        let Self { rows, dtype, weight_dtype, eps, weight_offset, out_scale, .. } = *self;
        Self::check_hidden(self.hidden)?;
        if !(0.0..=f32::MAX).contains(&eps) {
            bail!(InvalidArgument, "eps is {eps}: use a finite number that is not negative");
        }
        if !weight_offset.is_finite() {
            bail!(InvalidArgument, "weight_offset is {weight_offset}: use a finite number");
        }
        if let Some(scale) = out_scale.filter(|&scale| !(scale > 0.0 && scale.is_finite())) {
            bail!(InvalidArgument, "out_scale is {scale}: use a finite number above zero");
        }
        if weight_dtype != dtype && weight_dtype != DType::Float32 {
            bail!(
                InvalidArgument,
                "the weight is {weight_dtype}, but the input {dtype}: use the input's type, or float32"
            );
        }
        count_of(&[rows, self.hidden])?;
        if rows >> 31 != 0 {
            bail!(InvalidArgument, "{rows} rows are too many: the limit is 2^31");
        }
        Ok(())
    }

    /// The settings have been checked.
    pub(in crate::comm) fn check_tensors(&self, tensors: &NormPointers) -> Result<()> {
        self.norm.check_shift(tensors.shift.is_some())?;
        let count = self.rows * self.hidden;
        let whole = |name, start| Extent::new(name, start, count, Some(self.dtype));
        let row =
            |name, start, dtype| Extent::new(name, start, self.hidden.min(count), Some(dtype));
        let input = whole("input", tensors.input)?;
        let residual = whole("residual", tensors.residual)?;
        let normed = Extent::new("normed output", tensors.normed, count, self.normed_dtype())?;
        let new_residual = whole("new residual", tensors.new_residual)?;
        let weight = row("weight", tensors.weight, self.weight_dtype)?;
        let shift = tensors.shift.map_or(Ok(weight), |it| row("shift", it, self.weight_dtype))?;
        let bias = tensors.bias.map_or(Ok(weight), |it| row("bias", it, self.dtype))?;

        match self.out_scale {
            // A row of FP8 is shorter, so in place it would overwrite an earlier row of the input.
            Some(_) => input.check_apart(&normed, "an FP8 output needs memory of its own")?,
            None => input.check_same_or_apart(&normed)?,
        }
        residual.check_same_or_apart(&new_residual)?;
        let remedy = "only the input may be normed in place, and only the residual renewed";
        [residual, weight, shift, bias, new_residual]
            .iter()
            .try_for_each(|it| it.check_apart(&normed, remedy))?;
        [input, weight, shift, bias].iter().try_for_each(|it| it.check_apart(&new_residual, remedy))
    }

    pub(in crate::comm) fn description(&self, biased: bool) -> Description {
        let Self { norm, rows, hidden, dtype, strategy, tag, .. } = *self;
        // Adding zero turns a negative zero into a positive one.
        let [eps, weight_offset, out_scale] =
            [self.eps, self.weight_offset, self.out_scale.unwrap_or(0.0)]
                .map(|it| (it + 0.0).to_bits());
        let numbers = Numbers { eps, weight_offset, out_scale };
        let epilogue = Epilogue { norm, biased, wide_weight: self.weight_dtype != dtype, numbers };
        Description::new(Operation::Fused(epilogue), (rows, hidden), Some(dtype), strategy, tag)
    }

    /// The kernel's argument, without the group and the schedule.
    pub(in crate::comm) fn args(&self, tensors: &NormPointers) -> trtar_fused_args {
        let row_bytes = self.hidden * self.dtype.size();
        let chunk_elements = abi::TRTAR_CHUNK_PACKETS as usize * PACKET_BYTES / self.dtype.size();
        trtar_fused_args {
            call: trtar_call_args {
                input: tensors.input,
                output: tensors.normed,
                bytes: (self.rows * row_bytes) as u64,
                ..Default::default()
            },
            new_residual: tensors.new_residual,
            rows: self.rows as u32,
            row_bytes: row_bytes as u32,
            row_chunks: self.hidden.div_ceil(chunk_elements) as u32,
            tile_rows: 0,
            epilogue: trtar_epilogue_args {
                kind: epilogue_kind(self.norm),
                wide_parameters: (self.weight_dtype != self.dtype).into(),
                hidden: self.hidden as u32,
                inverse_hidden: 1.0 / self.hidden as f32,
                eps: self.eps,
                weight_offset: if self.weight_offset == 0.0 { -0.0 } else { self.weight_offset },
                inverse_last_chunk: 1.0 / ((self.hidden - 1) % chunk_elements + 1) as f32,
                out_scale: self.out_scale.map(divisor).unwrap_or_default(),
                residual: tensors.residual,
                weight: tensors.weight,
                bias: tensors.bias.unwrap_or_default(),
                shift: tensors.shift.unwrap_or_default(),
            },
        }
    }
}

pub(super) fn epilogue_kind(norm: Norm) -> u32 {
    match norm {
        Norm::Rms => abi::TRTAR_EPILOGUE_RMS_NORM,
        Norm::Layer => abi::TRTAR_EPILOGUE_LAYER_NORM,
    }
}

fn divisor(scale: f32) -> trtar_divisor {
    let power_of_two = 2f32.powi(if scale < 1.0 { 64 } else { -64 });
    let value = scale * power_of_two;
    trtar_divisor { value, inverse: 1.0 / value, power_of_two }
}

impl fmt::Display for AllReduceNorm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.description(false).fmt(f)
    }
}
