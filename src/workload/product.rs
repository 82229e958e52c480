//! One product on the command's tensors, for `bench`.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;

use super::work::{Work, allocate, read};
use crate::device::Memory;
use crate::error::Result;
use crate::{
    Activation, Communicator, DeviceKind, Element, MatMulAllReduce, MatMulOperands, Norm,
    NormMatMul, NormMatMulOperands, Strategy, Stream,
};

/// A model reads each weight once a token, so it never finds one in L2. The calls therefore take turns
/// among copies of this size in all, which is several times any GPU's L2.
const COLD_BYTES: usize = 512 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProductKind {
    Summed(Strategy),
    /// RMSNorm with a weight of ones, and with `gated` SiLU of a gate.
    Normed {
        gated: bool,
    },
}

pub(crate) struct Product<'a> {
    comm: &'a Communicator,
    stream: &'a Stream,
    kind: ProductKind,
    depth: usize,
    width: usize,
    input: Arc<Memory>,
    ones: Arc<Memory>,
    /// Copies of the weight, each with its gate behind it.
    weights: Arc<Memory>,
    copies: usize,
    output: Arc<Memory>,
    scratch: Arc<Memory>,
}

impl<'a> Product<'a> {
    /// `input` has the most tokens of any call, and `weight` the gate's rows after its own.
    pub fn new<T: Element>(
        (comm, stream): (&'a Communicator, &'a Stream),
        kind: ProductKind,
        [depth, width]: [usize; 2],
        input: &[T],
        weight: &[T],
    ) -> Result<Self> {
        let holding = |values: &[T], copies: usize| {
            let memory = allocate(comm, copies * size_of_val(values), false)?;
            (0..copies)
                .try_for_each(|it| memory.write(it * size_of_val(values), values, stream))
                .map(|()| memory)
        };
        let is_gpu = comm.device().kind() == DeviceKind::Cuda;
        let copies = if is_gpu { COLD_BYTES.div_ceil(size_of_val(weight)).min(4096) } else { 1 };
        let most = NormMatMul::new(Norm::Rms, input.len() / depth, depth, width, T::DTYPE);
        Ok(Self {
            input: holding(input, 1)?,
            ones: holding(&vec![T::from_f32(1.0); depth], 1)?,
            weights: holding(weight, copies)?,
            output: allocate(comm, most.tokens * width * size_of::<T>(), false)?,
            scratch: allocate(comm, most.scratch_bytes(), false)?,
            comm,
            stream,
            kind,
            depth,
            width,
            copies,
        })
    }

    /// Also fills the output with NaN. Fails if a tensor does not fit in its memory.
    pub fn call<T: Element>(&self, tokens: usize) -> Result<Work<'_>> {
        let Self { comm, stream, kind, depth, width, .. } = *self;
        let matrix = depth * width * size_of::<T>();
        let each = matrix * (1 + usize::from(kind == ProductKind::Normed { gated: true }));
        self.weights.locate(0, self.copies * each, stream)?;
        self.input.locate(0, tokens * depth * size_of::<T>(), stream)?;
        self.output.fill(0..tokens * width * size_of::<T>(), 0xff, stream)?;
        let (input, output) =
            (self.input.at::<c_void>(0).cast_const(), self.output.at::<c_void>(0));
        let (scratch, turn) = (Some(self.scratch.at::<c_void>(0)), Cell::new(0));
        // SAFETY: each tensor lies within memory that the work borrows, and the scratch memory is
        // enough for as many tokens as the input holds.
        unsafe {
            Work::new(comm, stream, move || {
                let copy = turn.replace((turn.get() + 1) % self.copies);
                let (weight, on) =
                    (self.weights.at::<c_void>(copy * each).cast_const(), stream.raw());
                match kind {
                    ProductKind::Summed(strategy) => {
                        let call =
                            MatMulAllReduce::new(tokens, depth, width, T::DTYPE).strategy(strategy);
                        let tensors = MatMulOperands {
                            input,
                            weight,
                            bias: None,
                            residual: None,
                            output,
                            scratch,
                        };
                        comm.enqueue_matmul_all_reduce(call, tensors, on)
                    }
                    ProductKind::Normed { gated } => {
                        let activation =
                            if gated { Activation::Silu } else { Activation::Identity };
                        let call = NormMatMul::new(Norm::Rms, tokens, depth, width, T::DTYPE);
                        let tensors = NormMatMulOperands {
                            input,
                            norm_weight: self.ones.at::<c_void>(0).cast_const(),
                            shift: None,
                            weight,
                            bias: None,
                            gate: gated.then(|| weight.wrapping_byte_add(matrix)),
                            gate_bias: None,
                            output,
                            scratch,
                        };
                        comm.enqueue_norm_matmul(call.activation(activation), tensors, on)
                    }
                }
            })
        }
    }

    pub fn output<T: Element>(&self, tokens: usize) -> Result<Vec<T>> {
        read(&self.output, 0, tokens * self.width, self.stream)
    }
}
