//! A norm, and the column-parallel product behind it, in one kernel.

use std::ffi::c_void;

use super::check_lengths;
use super::norm_call::{AllReduceNorm, epilogue_kind};
use super::product::Product;
use crate::abi::{self, trtar_norm_matmul_args};
use crate::activation::Activation;
use crate::comm::Communicator;
use crate::device::{DeviceBuffer, DeviceBufferMut, DeviceStream, RawStream};
use crate::dtype::{DType, check_holds};
use crate::error::{Result, bail};
use crate::norm::Norm;
use crate::operation::Extent;

/// The description of a norm, a product and an activation. No peer takes part, or compares it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormMatMul {
    /// What is done to each row of the input.
    pub norm: Norm,
    /// The rows of the input and the output.
    pub tokens: usize,
    /// The elements in a row of the input and the weight, from 1 to [`AllReduceNorm::MAX_HIDDEN`].
    pub depth: usize,
    /// The rows of the weight, and the elements in a row of the output.
    pub width: usize,
    /// The type of all but the norm's parameters: float16 or bfloat16.
    pub dtype: DType,
    /// The type of the norm's weight and shift: `dtype`, or float32.
    pub norm_dtype: DType,
    /// Added under the square root.
    pub eps: f32,
    /// Added to the norm's weight in float32. Gemma's is 1.
    pub weight_offset: f32,
    /// Applied to the gate's product if there is a gate, and else to the weight's.
    pub activation: Activation,
}

/// The tensors of a norm and its product.
#[derive(Clone, Copy, Debug)]
pub struct NormMatMulOperands<In, Parameter, Out> {
    /// `tokens` x `depth`.
    pub input: In,
    /// `depth` elements, which multiply each normed row.
    pub norm_weight: Parameter,
    /// `depth` elements, which are added after that. LayerNorm needs them, and RMSNorm takes none.
    pub shift: Option<Parameter>,
    /// `width` x `depth`, as PyTorch's `Linear` stores it.
    pub weight: In,
    /// One row, which is added to each row of the weight's product.
    pub bias: Option<In>,
    /// A second weight. Its product is activated, and multiplies the first one's.
    pub gate: Option<In>,
    /// As `bias`, for the gate.
    pub gate_bias: Option<In>,
    /// `tokens` x `width`.
    pub output: Out,
}

type Pointers = NormMatMulOperands<*const c_void, *const c_void, *mut c_void>;

impl NormMatMul {
    /// A call with no activation, and the norm's [default](Norm::default_eps) epsilon.
    pub fn new(norm: Norm, tokens: usize, depth: usize, width: usize, dtype: DType) -> Self {
        let (eps, activation) = (norm.default_eps(), Activation::Identity);
        Self {
            norm,
            tokens,
            depth,
            width,
            dtype,
            norm_dtype: dtype,
            eps,
            weight_offset: 0.0,
            activation,
        }
    }

    /// With another epsilon.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// With a norm's weight and shift of that type.
    pub fn norm_dtype(self, norm_dtype: DType) -> Self {
        Self { norm_dtype, ..self }
    }

    /// With an offset to the norm's weight.
    pub fn weight_offset(self, weight_offset: f32) -> Self {
        Self { weight_offset, ..self }
    }

    /// With an activation.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    fn product(self) -> Product {
        Product { tokens: self.tokens, depth: self.depth, width: self.width, dtype: self.dtype }
    }

    fn check_settings(self) -> Result<()> {
        self.product().check()?;
        AllReduceNorm::new(self.norm, self.tokens, self.depth, self.dtype)
            .eps(self.eps)
            .weight_offset(self.weight_offset)
            .weight_dtype(self.norm_dtype)
            .check_settings()
    }

    fn check_tensors(self, tensors: &Pointers) -> Result<()> {
        self.norm.check_shift(tensors.shift.is_some())?;
        if tensors.gate_bias.is_some() && tensors.gate.is_none() {
            bail!(InvalidArgument, "there is a gate's bias, but no gate");
        }
        let product @ Product { tokens, depth, width, dtype } = self.product();
        let output = product.extent("output", tensors.output, tokens * width)?;
        let inputs = [
            ("input", Some(tensors.input), tokens * depth, dtype),
            ("norm's weight", Some(tensors.norm_weight), depth, self.norm_dtype),
            ("shift", tensors.shift, depth, self.norm_dtype),
            ("weight", Some(tensors.weight), width * depth, dtype),
            ("bias", tensors.bias, width, dtype),
            ("gate", tensors.gate, width * depth, dtype),
            ("gate's bias", tensors.gate_bias, width, dtype),
        ];
        for (name, start, count, dtype) in inputs {
            let Some(start) = start else { continue };
            let remedy = "the output needs memory of its own";
            Extent::new(name, start, count, Some(dtype))?.check_apart(&output, remedy)?;
        }
        Ok(())
    }

    fn args(self, tensors: &Pointers) -> trtar_norm_matmul_args {
        let gate = tensors.gate.unwrap_or_default();
        trtar_norm_matmul_args {
            product: self.product().args([tensors.input, tensors.weight, gate]),
            kind: epilogue_kind(self.norm),
            wide_parameters: (self.norm_dtype != self.dtype).into(),
            activation: match self.activation {
                Activation::Identity => abi::TRTAR_ACTIVATION_IDENTITY,
                Activation::Silu => abi::TRTAR_ACTIVATION_SILU,
                Activation::Gelu => abi::TRTAR_ACTIVATION_GELU,
                Activation::GeluTanh => abi::TRTAR_ACTIVATION_GELU_TANH,
            },
            inverse_depth: 1.0 / self.depth as f32,
            eps: self.eps,
            weight_offset: self.weight_offset,
            norm_weight: tensors.norm_weight,
            shift: tensors.shift.unwrap_or_default(),
            bias: tensors.bias.unwrap_or_default(),
            gate_bias: tensors.gate_bias.unwrap_or_default(),
            output: tensors.output,
        }
    }
}

impl Communicator {
    /// Enqueues the norm of the input, its product with the transpose of the weight, the bias and the
    /// activation. The buffers' types and lengths must be the call's.
    pub fn run_norm_matmul<In, Parameter, Out>(
        &self,
        call: NormMatMul,
        tensors: NormMatMulOperands<&In, &Parameter, &mut Out>,
        stream: &In::Stream,
    ) -> Result<()>
    where
        In: DeviceBuffer,
        Parameter: DeviceBuffer<Stream = In::Stream>,
        Out: DeviceBufferMut<Element = In::Element, Stream = In::Stream>,
    {
        let (pointers, on, _uses) = self.checked(|| {
            let product @ Product { tokens, depth, width, .. } = call.product();
            let on = stream.raw_on(self.device())?;
            call.check_settings()?;
            check_holds::<In::Element>("the input", Some(call.dtype))?;
            check_holds::<Parameter::Element>("the norm's weight", Some(call.norm_dtype))?;
            let (input, _input) = tensors.input.read_on(stream)?;
            let (norm_weight, _norm_weight) = tensors.norm_weight.read_on(stream)?;
            let (shift, _shift) = tensors.shift.map(|it| it.read_on(stream)).transpose()?.unzip();
            let (weight, _weight) = tensors.weight.read_on(stream)?;
            let (bias, _bias) = tensors.bias.map(|it| it.read_on(stream)).transpose()?.unzip();
            let (gate, _gate) = tensors.gate.map(|it| it.read_on(stream)).transpose()?.unzip();
            let (gate_bias, _gate_bias) =
                tensors.gate_bias.map(|it| it.read_on(stream)).transpose()?.unzip();
            let (output, _output) = tensors.output.write_on(stream)?;
            check_lengths(
                format_args!("{product}"),
                &[
                    ("input", Some(input.len()), tokens * depth),
                    ("norm's weight", Some(norm_weight.len()), depth),
                    ("shift", shift.map(<*const [_]>::len), depth),
                    ("weight", Some(weight.len()), width * depth),
                    ("bias", bias.map(<*const [_]>::len), width),
                    ("gate", gate.map(<*const [_]>::len), width * depth),
                    ("gate's bias", gate_bias.map(<*const [_]>::len), width),
                    ("output", Some(output.len()), tokens * width),
                ],
            )?;
            let pointers = Pointers {
                input: input.cast(),
                norm_weight: norm_weight.cast(),
                shift: shift.map(<*const _>::cast),
                weight: weight.cast(),
                bias: bias.map(<*const _>::cast),
                gate: gate.map(<*const _>::cast),
                gate_bias: gate_bias.map(<*const _>::cast),
                output: output.cast(),
            };
            let uses = (_input, _norm_weight, _shift, _weight, _bias, _gate, _gate_bias, _output);
            Ok((pointers, on, uses))
        })?;
        // SAFETY: the traits vouch for the memory and the stream, and the sizes are the call's.
        unsafe { self.enqueue_norm_matmul(call, pointers, on) }
    }

    /// As [`run_norm_matmul`](Self::run_norm_matmul), on addresses.
    ///
    /// # Safety
    /// Each tensor has its shape and its type on this device, and stays alive until the call has run.
    /// `stream` is a live stream of this device.
    pub unsafe fn enqueue_norm_matmul(
        &self,
        call: NormMatMul,
        tensors: NormMatMulOperands<*const c_void, *const c_void, *mut c_void>,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        let kernels = self.kernels_for_product()?;
        self.checked(|| call.check_settings().and_then(|()| call.check_tensors(&tensors)))?;
        let args = call.args(&tensors);
        // SAFETY: the caller's promise.
        self.submit(stream, || unsafe { kernels.launch_norm_matmul(call.dtype, args, stream) })
    }
}
