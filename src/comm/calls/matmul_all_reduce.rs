//! A row-parallel product, whose kernel also sums it over the ranks.

use std::ffi::c_void;

use super::check_lengths;
use super::product::Product;
use crate::abi::{trtar_call_args, trtar_matmul_args};
use crate::comm::Communicator;
use crate::device::{DeviceBuffer, DeviceBufferMut, DeviceStream, RawStream};
use crate::dtype::{DType, check_holds};
use crate::error::{Result, bail};
use crate::operation::{Description, Operation};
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
    /// [`Strategy::Auto`] by default, or one-shot or two-shot. All give the same bits.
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

    fn product(self) -> Product {
        Product { tokens: self.tokens, depth: self.depth, width: self.width, dtype: self.dtype }
    }

    fn check_settings(self) -> Result<()> {
        if let strategy @ (Strategy::Ring | Strategy::Nccl) = self.strategy {
            bail!(InvalidArgument, "a product cannot use {strategy}: use auto, oneshot or twoshot");
        }
        self.product().check()
    }

    fn check_tensors(self, tensors: &Pointers) -> Result<()> {
        let product @ Product { tokens, depth, width, .. } = self.product();
        let output = product.extent("output", tensors.output, tokens * width)?;
        if let Some(residual) = tensors.residual {
            product.extent("residual", residual, tokens * width)?.check_same_or_apart(&output)?;
        }
        let inputs = [
            ("input", Some(tensors.input), tokens * depth),
            ("weight", Some(tensors.weight), width * depth),
            ("bias", tensors.bias, width),
        ];
        for (name, start, count) in inputs {
            let Some(start) = start else { continue };
            let remedy = "only the residual may be overwritten";
            product.extent(name, start, count)?.check_apart(&output, remedy)?;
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
            };
            Ok((pointers, on, (_input, _weight, _bias, _residual, _output)))
        })?;
        // SAFETY: the traits vouch for the memory and the stream, and the sizes are the call's.
        unsafe { self.enqueue_matmul_all_reduce(call, pointers, on) }
    }

    /// As [`run_matmul_all_reduce`](Self::run_matmul_all_reduce), on addresses. `output` may be
    /// `residual`.
    ///
    /// # Safety
    /// Each tensor has its shape and the call's type on this device, and stays alive until the call
    /// has run. `stream` is a live stream of this device.
    pub unsafe fn enqueue_matmul_all_reduce(
        &self,
        call: MatMulAllReduce,
        tensors: MatMulOperands<*const c_void, *mut c_void>,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        let kernels = self.kernels_for_product()?;
        self.checked(|| call.check_settings().and_then(|()| call.check_tensors(&tensors)))?;
        let MatMulOperands { input, weight, bias, residual, output } = tensors;
        let operation =
            Operation::MatMul { biased: bias.is_some(), has_residual: residual.is_some() };
        let shape = (call.tokens, call.width);
        let description =
            Description::new(operation, shape, Some(call.dtype), call.strategy, call.tag);
        let args = trtar_matmul_args {
            product: call.product().args([input, weight, std::ptr::null()]),
            bias: bias.unwrap_or_default(),
            residual: residual.unwrap_or_default(),
            call: trtar_call_args { output, ..Default::default() },
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        self.submit(stream, || unsafe { kernels.launch_matmul(&description, args, stream) })
    }
}
