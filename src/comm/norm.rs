//! The all-reduce that is fused with a bias, the residual and RMSNorm.

use std::ffi::c_void;
use std::fmt;

use super::Communicator;
use super::call::check_type;
use crate::abi::{TRTAR_CHUNK_PACKETS, trtar_call_args, trtar_norm_args};
use crate::device::{
    Buffer, Device, DeviceBuffer, DeviceBufferMut, DeviceStream, RawStream, Stream,
};
use crate::dtype::{DType, Element};
use crate::error::{Result, bail};
use crate::kernels::NORM_LOCAL;
use crate::layout::PACKET_BYTES;
use crate::operation::{Description, Extent, Operation, count_of};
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
        let input = whole("input", tensors.input)?;
        let residual = whole("residual", tensors.residual)?;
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

    fn description(&self, biased: bool) -> Description {
        let Self { rows, hidden, dtype, eps, strategy, tag } = *self;
        let operation = Operation::RmsNorm { biased, eps: eps.abs().to_bits() };
        Description { operation, rows, length: hidden, dtype: Some(dtype), strategy, tag }
    }

    /// The kernel's argument, with only the tensors and their shape filled in.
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
        self.description(false).fmt(f)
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
        let hidden = tensors.weight.len();
        let call = AllReduceRmsNorm::new(tensors.input.len() / hidden.max(1), hidden, T::DTYPE);
        self.run_rms_norm(call.eps(eps).strategy(strategy), tensors, stream)
    }

    /// As [`run`](Self::run), for a fused call.
    pub fn run_rms_norm<In: DeviceBuffer>(
        &self,
        call: AllReduceRmsNorm,
        tensors: NormTensors<
            &In,
            &mut impl DeviceBufferMut<Element = In::Element, Stream = In::Stream>,
        >,
        stream: &In::Stream,
    ) -> Result<()> {
        let (AllReduceRmsNorm { rows, hidden, .. }, on) = (call, stream.raw_on(self.device())?);
        AllReduceRmsNorm::check_hidden(hidden)?;
        check_type::<In::Element>(Some(call.dtype))?;
        let (input, _input) = tensors.input.read_on(stream)?;
        let (residual, _residual) = tensors.residual.read_on(stream)?;
        let (weight, _weight) = tensors.weight.read_on(stream)?;
        let (bias, _bias) = tensors.bias.map(|it| it.read_on(stream)).transpose()?.unzip();
        let (normed, _normed) = tensors.normed.write_on(stream)?;
        let (new_residual, _new_residual) = tensors.new_residual.write_on(stream)?;

        let (count, row) =
            (count_of(&[rows, hidden])?, [weight.len(), bias.unwrap_or(weight).len()]);
        let whole = [input.len(), residual.len(), normed.len(), new_residual.len()];
        if whole != [count; 4] || row != [hidden; 2] {
            bail!(
                InvalidArgument,
                "the call has {rows} rows of {hidden} elements, but the input, the residual and \
                 the outputs have {whole:?}, and the weight and any bias {row:?}"
            );
        }
        let pointers = Pointers {
            input: input.cast(),
            residual: residual.cast(),
            weight: weight.cast(),
            bias: bias.map(<*const _>::cast),
            normed: normed.cast(),
            new_residual: new_residual.cast(),
        };
        // SAFETY: the traits vouch for the memory and the stream, and the sizes are the call's.
        unsafe { self.enqueue_rms_norm(call, pointers, on) }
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
        let (description, args) = (call.description(tensors.bias.is_some()), call.args(&tensors));
        let fusing = self.0.kernels_for(call.strategy);
        // SAFETY: the caller's promise.
        self.submit(stream, || unsafe {
            match fusing.filter(|kernels| !kernels.norm_takes_ring(call.strategy, args.call.bytes))
            {
                Some(kernels) => kernels.launch_norm(&description, args, stream),
                None => {
                    let summed = (tensors.input, tensors.normed);
                    self.0.launch(&description, None, summed, stream)?;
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
    unsafe { device.launch(NORM_LOCAL.kernel(Some(dtype), None)?, grid, &args, stream) }
}
