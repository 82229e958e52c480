//! A row-parallel product, whose kernel also sums it over the ranks.

use std::ffi::c_void;

use super::check_lengths;
use super::product::{CUBLAS_BYTES, Product, matmul_args, split_scratch};
use crate::abi::TRTAR_PRODUCT_TOKENS;
use crate::comm::Communicator;
use crate::cublas::Gemm;
use crate::device::{DeviceBuffer, DeviceBufferMut, DeviceStream, RawStream};
use crate::dtype::{DType, check_holds};
use crate::error::{Result, bail};
use crate::operation::{Description, Operation, Origin};
use crate::strategy::Strategy;

/// The description of a product and its sum. The ranks compare all of it but the depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MatMulAllReduce {
    /// The rows of the input and the output.
    pub tokens: usize,
    /// The elements in a row of this rank's input and weight. Ranks may differ in it.
    pub depth: usize,
    /// The rows of the weight, and the elements in a row of the output.
    pub width: usize,
    /// The type of every tensor: float16 or bfloat16.
    pub dtype: DType,
    /// [`Strategy::Auto`] by default, or one-shot or two-shot. All give the same bits, short of
    /// [`Compression::Int8`](crate::Compression::Int8).
    pub strategy: Strategy,
    /// As [`AllReduce::tag`](crate::AllReduce::tag).
    pub tag: u32,
}

/// The tensors of a product and its sum. The residual and the bias must be the same on every rank, and
/// the ranks compare a sample of each.
#[derive(Clone, Copy, Debug)]
pub struct MatMulOperands<In, Out> {
    /// `tokens` x `depth`.
    pub input: In,
    /// `width` x `depth`, as PyTorch's `Linear` stores it.
    pub weight: In,
    /// One row, which is added to each row of the sum.
    pub bias: Option<In>,
    /// `tokens` x `width`, which is added to the sum.
    pub residual: Option<In>,
    /// `tokens` x `width`.
    pub output: Out,
    /// At least [`MatMulAllReduce::scratch_bytes`], which the call overwrites.
    pub scratch: Option<Out>,
}

type Pointers = MatMulOperands<*const c_void, *mut c_void>;

impl MatMulAllReduce {
    /// A call with [`Strategy::Auto`] and the tag 0.
    pub fn new(tokens: usize, depth: usize, width: usize, dtype: DType) -> Self {
        Self { tokens, depth, width, dtype, strategy: Strategy::Auto, tag: 0 }
    }

    /// With another strategy.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// With a tag.
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    /// The memory that the call needs for its own use while it runs. It is zero for a few tokens.
    pub fn scratch_bytes(self) -> usize {
        if self.tokens > TRTAR_PRODUCT_TOKENS as usize { CUBLAS_BYTES } else { 0 }
    }

    fn product(self) -> Product {
        Product { tokens: self.tokens, depth: self.depth, width: self.width, dtype: self.dtype }
    }

    pub(crate) fn check_settings(self) -> Result<()> {
        if let strategy @ (Strategy::Ring | Strategy::Nccl) = self.strategy {
            bail!(InvalidArgument, "a product cannot use {strategy}: use auto, oneshot or twoshot");
        }
        self.product().check()
    }

    fn check_tensors(self, tensors: &Pointers) -> Result<()> {
        let product @ Product { tokens, depth, width, .. } = self.product();
        let output = product.extent("output", tensors.output, tokens * width)?;
        let scratch = product.scratch(tensors.scratch, self.scratch_bytes(), &output)?;
        let inputs = [
            ("input", Some(tensors.input), tokens * depth),
            ("weight", Some(tensors.weight), width * depth),
            ("bias", tensors.bias, width),
            ("residual", tensors.residual, tokens * width),
        ];
        for (name, start, count) in inputs {
            let Some(start) = start else { continue };
            let remedy = "only the residual may be overwritten";
            let input = product.extent(name, start, count)?;
            input.check_apart(&scratch, remedy)?;
            match name {
                "residual" => input.check_same_or_apart(&output)?,
                _ => input.check_apart(&output, remedy)?,
            }
        }
        Ok(())
    }
}

impl Communicator {
    /// Enqueues the sum of every rank's input times the transpose of its weight, plus the bias and the
    /// residual. The buffers' type and lengths must be the call's.
    pub fn run_matmul_all_reduce<In, Out>(
        &self,
        call: MatMulAllReduce,
        tensors: MatMulOperands<&In, &mut Out>,
        stream: &In::Stream,
    ) -> Result<()>
    where
        In: DeviceBuffer,
        Out: DeviceBufferMut<Element = In::Element, Stream = In::Stream>,
    {
        let (pointers, on, _uses) = self.checked(|| {
            let product @ Product { tokens, depth, width, .. } = call.product();
            let on = stream.raw_on(self.device())?;
            call.check_settings()?;
            check_holds::<In::Element>("its buffers", Some(call.dtype))?;
            let (input, _input) = tensors.input.read_on(stream)?;
            let (weight, _weight) = tensors.weight.read_on(stream)?;
            let (bias, _bias) = tensors.bias.map(|it| it.read_on(stream)).transpose()?.unzip();
            let (residual, _residual) =
                tensors.residual.map(|it| it.read_on(stream)).transpose()?.unzip();
            let (output, _output) = tensors.output.write_on(stream)?;
            let (scratch, _scratch) =
                tensors.scratch.map(|it| it.write_on(stream)).transpose()?.unzip();
            product.check_scratch(scratch.map_or(0, |it| 2 * it.len()), call.scratch_bytes())?;
            check_lengths(
                format_args!("{product}"),
                &[
                    ("input", Some(input.len()), tokens * depth),
                    ("weight", Some(weight.len()), width * depth),
                    ("bias", bias.map(<*const [_]>::len), width),
                    ("residual", residual.map(<*const [_]>::len), tokens * width),
                    ("output", Some(output.len()), tokens * width),
                ],
            )?;
            let pointers = Pointers {
                input: input.cast(),
                weight: weight.cast(),
                bias: bias.map(<*const _>::cast),
                residual: residual.map(<*const _>::cast),
                output: output.cast(),
                scratch: scratch.map(<*mut _>::cast),
            };
            Ok((pointers, on, (_input, _weight, _bias, _residual, _output, _scratch)))
        })?;
        // SAFETY: the traits vouch for the memory and the stream, and the sizes are the call's.
        unsafe { self.enqueue_matmul_all_reduce(call, pointers, on) }
    }

    /// As [`run_matmul_all_reduce`](Self::run_matmul_all_reduce), on addresses. `output` may be
    /// `residual`.
    ///
    /// # Safety
    /// Each tensor has its shape and the call's type on this device, the scratch memory has its size,
    /// and all stay alive until the call has run. `stream` is a live stream of this device.
    pub unsafe fn enqueue_matmul_all_reduce(
        &self,
        call: MatMulAllReduce,
        tensors: MatMulOperands<*const c_void, *mut c_void>,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_matmul_all_reduce_of(Origin::default(), call, tensors, stream) }
    }

    /// # Safety
    /// As for [`enqueue_matmul_all_reduce`](Self::enqueue_matmul_all_reduce).
    pub(crate) unsafe fn enqueue_matmul_all_reduce_of(
        &self,
        origin: Origin,
        call: MatMulAllReduce,
        tensors: Pointers,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        self.checked(|| call.check_settings().and_then(|()| call.check_tensors(&tensors)))?;
        let MatMulAllReduce { tokens, depth, width, dtype, strategy, tag } = call;
        let MatMulOperands { input, weight, bias, residual, output, scratch } = tensors;
        let operation =
            Operation::MatMul { biased: bias.is_some(), has_residual: residual.is_some() };
        let sum = Description {
            origin,
            ..Description::new(operation, (tokens, width), Some(dtype), strategy, tag)
        };
        let kernels = self.0.kernels.as_deref().filter(|it| it.sums_in_product(&sum));
        // A sum that is a kernel of its own adds nothing, so rank 0 adds both to its term.
        let adds = kernels.is_some() || self.rank() == 0;
        let [bias, residual] = [bias, residual].map(|it| it.filter(|_| adds).unwrap_or_default());
        let gemm = Gemm {
            dtype,
            tokens,
            depth,
            width,
            input,
            weight,
            second_weight: None,
            bias,
            residual,
            output,
        };
        // SAFETY: the caller's promise.
        self.submit(stream, || unsafe {
            if let Some(kernels) = kernels {
                return kernels.launch_matmul_all_reduce(&sum, matmul_args(gemm), stream);
            }
            let workspace =
                scratch.filter(|_| call.scratch_bytes() > 0).map(|it| split_scratch(it)[0]);
            self.multiply(gemm, workspace, stream)?;
            match self.world_size() {
                1 => Ok(()),
                _ => self.0.launch(&sum, None, (output, output), stream),
            }
        })
    }
}
