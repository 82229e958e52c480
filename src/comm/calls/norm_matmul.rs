//! A norm, and the column-parallel product behind it: one kernel for a few tokens, and else three.

use std::ffi::c_void;

use super::check_lengths;
use super::norm_call::{AllReduceNorm, NormPointers, epilogue_kind};
use super::product::{CUBLAS_BYTES, Product, split_scratch};
use crate::abi::{self, TRTAR_NORMED_TOKENS, trtar_activation_args, trtar_norm_matmul_args};
use crate::activation::Activation;
use crate::comm::Communicator;
use crate::cublas::{ALIGNMENT, Gemm};
use crate::device::{DeviceBuffer, DeviceBufferMut, DeviceStream, RawStream};
use crate::dtype::{DType, check_holds};
use crate::error::{Result, bail};
use crate::norm::Norm;
use crate::operation::Extent;

/// What a call of many tokens holds between its kernels at most, unless its rows are very long. It
/// takes them in parts that fit, and 256 MiB are thousands of tokens even of a wide layer.
const MOST_BETWEEN: usize = 256 << 20;
/// Below this, cuBLASLt takes a weight and its gate as a batch, in one launch.
const FARTHEST_GATE_BYTES: usize = 1 << 32;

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
    /// At least [`NormMatMul::scratch_bytes`], which the call overwrites.
    pub scratch: Option<Out>,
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

    /// The memory that the call needs for its own use while it runs. It is zero for a few tokens, and
    /// never falls as an extent grows.
    pub fn scratch_bytes(self) -> usize {
        if self.is_one_kernel() {
            0
        } else {
            (CUBLAS_BYTES + ALIGNMENT).saturating_add(self.bytes_between())
        }
    }

    fn is_one_kernel(self) -> bool {
        self.tokens <= TRTAR_NORMED_TOKENS as usize
    }

    /// For the normed input and two products of some tokens.
    fn bytes_between(self) -> usize {
        let of_token = self.width.saturating_mul(2).saturating_add(self.depth).saturating_mul(2);
        of_token.saturating_mul(self.tokens).min(MOST_BETWEEN.max(of_token))
    }

    fn norm_of(self, tokens: usize) -> AllReduceNorm {
        let norm = AllReduceNorm::new(self.norm, tokens, self.depth, self.dtype).eps(self.eps);
        norm.weight_offset(self.weight_offset).weight_dtype(self.norm_dtype)
    }

    fn activation_code(self) -> u32 {
        match self.activation {
            Activation::Identity => abi::TRTAR_ACTIVATION_IDENTITY,
            Activation::Silu => abi::TRTAR_ACTIVATION_SILU,
            Activation::Gelu => abi::TRTAR_ACTIVATION_GELU,
            Activation::GeluTanh => abi::TRTAR_ACTIVATION_GELU_TANH,
        }
    }

    fn product(self) -> Product {
        Product { tokens: self.tokens, depth: self.depth, width: self.width, dtype: self.dtype }
    }

    pub(crate) fn check_settings(self) -> Result<()> {
        self.product().check()?;
        self.norm_of(self.tokens).check_settings()
    }

    fn check_tensors(self, tensors: &Pointers) -> Result<()> {
        self.norm.check_shift(tensors.shift.is_some())?;
        if tensors.gate_bias.is_some() && tensors.gate.is_none() {
            bail!(InvalidArgument, "there is a gate's bias, but no gate");
        }
        let product @ Product { tokens, depth, width, dtype } = self.product();
        let output = product.extent("output", tensors.output, tokens * width)?;
        let scratch = product.scratch(tensors.scratch, self.scratch_bytes(), &output)?;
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
            let input = Extent::new(name, start, count, Some(dtype))?;
            input.check_apart(&output, "the output needs memory of its own")?;
            input.check_apart(&scratch, "the call overwrites its scratch memory")?;
        }
        Ok(())
    }

    fn args(self, tensors: &Pointers) -> trtar_norm_matmul_args {
        let [gate, shift] = [tensors.gate, tensors.shift].map(Option::unwrap_or_default);
        trtar_norm_matmul_args {
            product: self
                .product()
                .args([tensors.input, tensors.weight, gate], &[tensors.norm_weight, shift]),
            kind: epilogue_kind(self.norm),
            wide_parameters: (self.norm_dtype != self.dtype).into(),
            activation: self.activation_code(),
            inverse_depth: 1.0 / self.depth as f32,
            eps: self.eps,
            weight_offset: self.weight_offset,
            norm_weight: tensors.norm_weight,
            shift,
            bias: tensors.bias.unwrap_or_default(),
            gate_bias: tensors.gate_bias.unwrap_or_default(),
            output: tensors.output,
            normed_stages: Default::default(),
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
            let (scratch, _scratch) =
                tensors.scratch.map(|it| it.write_on(stream)).transpose()?.unzip();
            product.check_scratch(scratch.map_or(0, |it| 2 * it.len()), call.scratch_bytes())?;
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
                scratch: scratch.map(<*mut _>::cast),
            };
            let uses = (
                _input,
                _norm_weight,
                _shift,
                _weight,
                _bias,
                _gate,
                _gate_bias,
                _output,
                _scratch,
            );
            Ok((pointers, on, uses))
        })?;
        // SAFETY: the traits vouch for the memory and the stream, and the sizes are the call's.
        unsafe { self.enqueue_norm_matmul(call, pointers, on) }
    }

    /// As [`run_norm_matmul`](Self::run_norm_matmul), on addresses.
    ///
    /// # Safety
    /// Each tensor has its shape and its type on this device, the scratch memory has its size, and all
    /// stay alive until the call has run.
    /// `stream` is a live stream of this device.
    pub unsafe fn enqueue_norm_matmul(
        &self,
        call: NormMatMul,
        tensors: NormMatMulOperands<*const c_void, *const c_void, *mut c_void>,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        self.checked(|| call.check_settings().and_then(|()| call.check_tensors(&tensors)))?;
        // SAFETY: the caller's promise.
        self.submit(stream, || unsafe {
            if call.is_one_kernel() || call.width == 0 {
                return self.local_kernels(call.dtype, stream).norm_matmul(call.args(&tensors));
            }
            let NormMatMul { tokens, depth, width, .. } = call;
            let products = if tensors.gate.is_some() { 2 * width } else { 0 };
            let most = call.bytes_between() / (2 * (depth + products));
            let each = tokens.div_ceil(tokens.div_ceil(most));
            (0..tokens).step_by(each).try_for_each(|first| {
                let input = tensors.input.wrapping_byte_add(2 * first * depth);
                let output = tensors.output.wrapping_byte_add(2 * first * width);
                let part = NormMatMul { tokens: each.min(tokens - first), ..call };
                self.norm_multiply_and_activate(part, Pointers { input, output, ..tensors }, stream)
            })
        })
    }

    /// # Safety
    /// As for [`enqueue_norm_matmul`](Self::enqueue_norm_matmul), and the scratch memory has room for
    /// all the call's tokens.
    unsafe fn norm_multiply_and_activate(
        &self,
        call: NormMatMul,
        tensors: Pointers,
        stream: RawStream,
    ) -> Result<()> {
        let NormMatMul { tokens, depth, width, dtype, .. } = call;
        let NormMatMulOperands { input, weight, output, shift, .. } = tensors;
        let ([workspace, normed], own) =
            (split_scratch(tensors.scratch.unwrap_or_default()), self.local_kernels(dtype, stream));
        let (residual, new_residual) = (input, input.cast_mut());
        let norm = NormPointers {
            input,
            residual,
            bias: None,
            weight: tensors.norm_weight,
            shift,
            normed,
            new_residual,
        };
        let [bias, gate_bias] = [tensors.bias, tensors.gate_bias].map(Option::unwrap_or_default);
        let none = std::ptr::null();
        let gemm = Gemm {
            dtype,
            tokens,
            depth,
            width,
            input: normed,
            weight,
            second_weight: None,
            bias,
            residual: none,
            output,
        };
        let mut activation = trtar_activation_args {
            product: output,
            output,
            tokens: tokens as u32,
            width: width as u32,
            activation: call.activation_code(),
            ..Default::default()
        };
        // SAFETY: the caller's promise. The norm only reads what stands for its new residual.
        unsafe {
            own.norm(call.norm_of(tokens).args(&norm))?;
            let Some(gate) = tensors.gate else {
                self.multiply(gemm, Some(workspace), stream)?;
                let is_activated = call.activation != Activation::Identity;
                return if is_activated { own.activate(activation) } else { Ok(()) };
            };
            // The two products lie in the order of their weights' addresses.
            let first = normed.wrapping_byte_add((2 * tokens * depth).next_multiple_of(ALIGNMENT));
            let outputs = [first, first.wrapping_byte_add(2 * tokens * width)];
            let (weights, apart) =
                ([weight.min(gate), weight.max(gate)], weight.addr().abs_diff(gate.addr()));
            let second_weight = (apart < FARTHEST_GATE_BYTES).then_some(apart / 2);
            for (weight, output) in
                weights.into_iter().zip(outputs).take(2 - second_weight.iter().len())
            {
                self.multiply(
                    Gemm { weight, second_weight, bias: none, output, ..gemm },
                    Some(workspace),
                    stream,
                )?;
            }
            let gate_at = usize::from(gate > weight);
            (activation.product, activation.gate) = (outputs[1 - gate_at], outputs[gate_at]);
            own.activate(trtar_activation_args { bias, gate_bias, ..activation })
        }
    }
}
