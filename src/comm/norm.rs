//! The all-reduce that is fused with a bias, the residual and RMSNorm.

use std::ffi::c_void;
use std::fmt;

use super::Communicator;
use super::extent::{Extent, count_of};
use super::signature::{Operation, Signature};
use crate::abi::{TRTAR_CHUNK_PACKETS, trtar_call_args, trtar_norm_args};
use crate::device::{Buffer, Device, Kernel, RawStream, Stream};
use crate::dtype::{DType, Element};
use crate::error::{Result, bail};
use crate::layout::PACKET_BYTES;
use crate::select::Grid;
use crate::strategy::Strategy;

/// The description of a fused call. The ranks compare all of it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AllReduceRmsNorm {
    /// Tokens, each of which is normed by itself.
    pub rows: usize,
    /// Elements a row, from 1 to [`MAX_HIDDEN`](Self::MAX_HIDDEN).
    pub hidden: usize,
    /// The type of every tensor.
    pub dtype: DType,
    /// Added to the mean square.
    pub eps: f32,
    /// [`Strategy::Auto`] by default. The ring and NCCL are followed by a second kernel.
    pub strategy: Strategy,
    /// As [`AllReduce::tag`](crate::AllReduce::tag).
    pub tag: u32,
}

/// The tensors of a fused call. All inputs but the first must be the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct NormTensors<In, Out> {
    /// This rank's term of the sum.
    pub input: In,
    /// Added to the sum.
    pub residual: In,
    /// One row, which multiplies each normed row.
    pub weight: In,
    /// One row, which is added to each row of the sum.
    pub bias: Option<In>,
    /// The norm of the new residual.
    pub normed: Out,
    /// The sum in rank order, the bias and the residual, added in float32 and rounded once.
    pub new_residual: Out,
}

type Pointers = NormTensors<*const c_void, *mut c_void>;

impl AllReduceRmsNorm {
    /// The longest row.
    pub const MAX_HIDDEN: usize = 32_768;
    /// What [`new`](Self::new) sets.
    pub const DEFAULT_EPS: f32 = 1e-6;

    /// A call on `rows` rows of `hidden` elements.
    pub fn new(rows: usize, hidden: usize, dtype: DType) -> Self {
        Self { rows, hidden, dtype, eps: Self::DEFAULT_EPS, strategy: Strategy::Auto, tag: 0 }
    }

    /// With another epsilon.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// With another strategy.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// With a tag.
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    pub(crate) fn check_hidden(hidden: usize) -> Result<()> {
        if !(1..=Self::MAX_HIDDEN).contains(&hidden) {
            bail!(InvalidArgument, "the hidden size is {hidden}: use 1 to {}", Self::MAX_HIDDEN);
        }
        Ok(())
    }

    pub(crate) fn check_eps(eps: f32) -> Result<()> {
        if !(0.0..=f32::MAX).contains(&eps) {
            bail!(InvalidArgument, "eps is {eps}: use a finite number that is not negative");
        }
        Ok(())
    }

    fn validate(&self, tensors: &Pointers) -> Result<()> {
        Self::check_hidden(self.hidden)?;
        Self::check_eps(self.eps)?;
        let count = count_of(&[self.rows, self.hidden])?;
        if self.rows >> 31 != 0 {
            bail!(InvalidArgument, "{} rows are too many: the limit is 2^31", self.rows);
        }
        let whole = |name, start| Extent::new(name, start, count, Some(self.dtype));
        let row = |name, start| Extent::new(name, start, self.hidden.min(count), Some(self.dtype));
        let (input, residual) =
            (whole("input", tensors.input)?, whole("residual", tensors.residual)?);
        let normed = whole("normed output", tensors.normed)?;
        let new_residual = whole("new residual", tensors.new_residual)?;
        let weight = row("weight", tensors.weight)?;
        let bias = tensors.bias.map_or(Ok(weight), |bias| row("bias", bias))?;

        input.check_same_or_apart(&normed)?;
        residual.check_same_or_apart(&new_residual)?;
        let remedy = "only the input may be normed in place, and only the residual renewed";
        [residual, weight, bias, new_residual]
            .iter()
            .try_for_each(|it| it.check_apart(&normed, remedy))?;
        [input, weight, bias].iter().try_for_each(|it| it.check_apart(&new_residual, remedy))
    }

    fn signature(&self, biased: bool) -> Signature {
        let Self { rows, hidden, dtype, eps, strategy, tag } = *self;
        let operation = Operation::RmsNorm { biased, eps: eps.abs().to_bits() };
        Signature { operation, rows, length: hidden, dtype: Some(dtype), strategy, tag }
    }

    /// With only the tensors and their shape filled in.
    fn args(&self, tensors: &Pointers) -> trtar_norm_args {
        let row_bytes = self.hidden * self.dtype.size();
        trtar_norm_args {
            call: trtar_call_args {
                input: tensors.input,
                output: tensors.normed,
                bytes: (self.rows * row_bytes) as u64,
                ..Default::default()
            },
            residual: tensors.residual,
            weight: tensors.weight,
            bias: tensors.bias.unwrap_or_default(),
            new_residual: tensors.new_residual,
            rows: self.rows as u64,
            row_bytes: row_bytes as u32,
            row_chunks: row_bytes.div_ceil(PACKET_BYTES * TRTAR_CHUNK_PACKETS as usize) as u32,
            tile_rows: 0,
            inverse_hidden: 1.0 / self.hidden as f32,
            eps: self.eps,
        }
    }
}

impl fmt::Display for AllReduceRmsNorm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.signature(false).fmt(f)
    }
}

impl Communicator {
    /// Enqueues the sum of every rank's input, the bias and the residual, and the RMSNorm of that.
    /// The weight's length is the hidden size.
    pub fn all_reduce_rms_norm<T: Element>(
        &self,
        tensors: NormTensors<&Buffer<T>, &mut Buffer<T>>,
        eps: f32,
        strategy: Strategy,
        stream: &Stream,
    ) -> Result<()> {
        let NormTensors { input, residual, weight, bias, normed, new_residual } = tensors;
        let (count, hidden) = (input.len(), weight.len());
        AllReduceRmsNorm::check_hidden(hidden)?;
        let others = [residual.len(), normed.len(), new_residual.len()];
        if count % hidden != 0 || others != [count; 3] {
            bail!(
                InvalidArgument,
                "the input has {count} elements, and the residual and the outputs {others:?}: \
                 all must be the same multiple of the weight's {hidden}"
            );
        }
        if let Some(bias) = bias.filter(|bias| bias.len() != hidden) {
            bail!(InvalidArgument, "the weight has {hidden} elements, and the bias {}", bias.len());
        }
        let inputs = [input, residual, weight].into_iter().chain(bias);
        let _in_use = self.access(inputs, [&*normed, &*new_residual], stream)?;
        let call =
            AllReduceRmsNorm::new(count / hidden, hidden, T::DTYPE).eps(eps).strategy(strategy);
        let pointers = Pointers {
            input: input.as_ptr(),
            residual: residual.as_ptr(),
            weight: weight.as_ptr(),
            bias: bias.map(|bias| bias.as_ptr().cast_const()),
            normed: normed.as_ptr(),
            new_residual: new_residual.as_ptr(),
        };
        // SAFETY: the buffers have those sizes, and wait for this device when dropped.
        unsafe { self.enqueue_rms_norm(call, pointers, stream.raw()) }
    }

    /// As [`enqueue`](Self::enqueue), for a fused call. `normed` may be `input`, and `new_residual`
    /// may be `residual`.
    ///
    /// # Safety
    /// The weight and the bias hold one row on this device and the others `call.rows`, and all stay
    /// alive until the call has run. `stream` is a live stream of this device.
    pub unsafe fn enqueue_rms_norm(
        &self,
        call: AllReduceRmsNorm,
        tensors: NormTensors<*const c_void, *mut c_void>,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        call.validate(&tensors)?;
        let (signature, args) = (call.signature(tensors.bias.is_some()), call.args(&tensors));
        let fusing = self.0.kernels_for(call.strategy);
        // SAFETY: the caller's promise.
        self.submit(stream, || unsafe {
            match fusing.filter(|kernels| !kernels.takes_ring(call.strategy, args.call.bytes)) {
                Some(kernels) => kernels.launch_norm(signature, call.dtype, args, stream),
                None => {
                    let summed = (tensors.input, tensors.normed);
                    self.0.sum(None, signature, call.dtype, summed, stream)?;
                    norm_in_place(self.device(), call.dtype, args, stream)
                }
            }
        })
    }
}

/// # Safety
/// As for [`Communicator::enqueue_rms_norm`], and the output holds the sum.
unsafe fn norm_in_place(
    device: &Device,
    dtype: DType,
    mut args: trtar_norm_args,
    stream: RawStream,
) -> Result<()> {
    let most = device.plain_grid(usize::MAX);
    let rows = (args.rows as u32).max(1);
    (args.call.input, args.tile_rows) = (args.call.output, rows.div_ceil(most.blocks));
    let grid = Grid { blocks: rows.div_ceil(args.tile_rows), ..most };
    // SAFETY: the caller's promise.
    unsafe { device.launch(Kernel::LocalNorm(dtype), grid, &args, stream) }
}
