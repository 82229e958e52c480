//! The path that a fused call takes: its checks, and then one kernel or two.

use std::ffi::c_void;

use super::check_lengths;
use super::norm_call::{AllReduceNorm, NormOperands, NormPointers};
use crate::abi::trtar_fused_args;
use crate::comm::Communicator;
use crate::device::{DeviceBuffer, DeviceBufferMut, DeviceStream, RawStream};
use crate::dtype::check_holds;
use crate::error::{Result, bail};
use crate::kernels::FUSED_LOCAL;
use crate::operation::{Description, Origin};
use crate::select::{Codec, Grid};

impl Communicator {
    /// Enqueues the sum of every rank's input, the bias and the residual, and the norm of that. The
    /// buffers' types and lengths must be the call's. An FP8 output is a buffer of `u8`.
    pub fn run_norm<In, Weight, Normed, Out>(
        &self,
        call: AllReduceNorm,
        tensors: NormOperands<&In, &Weight, &mut Normed, &mut Out>,
        stream: &In::Stream,
    ) -> Result<()>
    where
        In: DeviceBuffer,
        Weight: DeviceBuffer<Stream = In::Stream>,
        Normed: DeviceBufferMut<Stream = In::Stream>,
        Out: DeviceBufferMut<Element = In::Element, Stream = In::Stream>,
    {
        let (pointers, on, _uses) = self.checked(|| {
            let (AllReduceNorm { rows, hidden, .. }, on) = (call, stream.raw_on(self.device())?);
            call.check_settings()?;
            check_holds::<In::Element>("the input", Some(call.dtype))?;
            check_holds::<Weight::Element>("the weight", Some(call.weight_dtype))?;
            check_holds::<Normed::Element>("the normed output", call.normed_dtype())?;
            let (input, _input) = tensors.input.read_on(stream)?;
            let (residual, _residual) = tensors.residual.read_on(stream)?;
            let (bias, _bias) = tensors.bias.map(|it| it.read_on(stream)).transpose()?.unzip();
            let (weight, _weight) = tensors.weight.read_on(stream)?;
            let (shift, _shift) = tensors.shift.map(|it| it.read_on(stream)).transpose()?.unzip();
            let (normed, _normed) = tensors.normed.write_on(stream)?;
            let (new_residual, _new_residual) = tensors.new_residual.write_on(stream)?;

            check_lengths(
                format_args!("{rows} rows of {hidden} elements"),
                &[
                    ("input", Some(input.len()), rows * hidden),
                    ("residual", Some(residual.len()), rows * hidden),
                    ("bias", bias.map(<*const [_]>::len), hidden),
                    ("weight", Some(weight.len()), hidden),
                    ("shift", shift.map(<*const [_]>::len), hidden),
                    ("normed output", Some(normed.len()), rows * hidden),
                    ("new residual", Some(new_residual.len()), rows * hidden),
                ],
            )?;
            let pointers = NormPointers {
                input: input.cast(),
                residual: residual.cast(),
                bias: bias.map(<*const _>::cast),
                weight: weight.cast(),
                shift: shift.map(<*const _>::cast),
                normed: normed.cast(),
                new_residual: new_residual.cast(),
            };
            Ok((pointers, on, (_input, _residual, _bias, _weight, _shift, _normed, _new_residual)))
        })?;
        // SAFETY: the traits vouch for the memory and the stream, and the sizes are the call's.
        unsafe { self.enqueue_norm(call, pointers, on) }
    }

    /// As [`enqueue`](Self::enqueue), for a fused call. `normed` may be `input` unless it is FP8, and
    /// `new_residual` may be `residual`.
    ///
    /// # Safety
    /// The weight, the shift and the bias hold one row on this device and the others `call.rows`,
    /// each in the type that the call gives it. All stay alive until the call has run. `stream` is a
    /// live stream of this device.
    pub unsafe fn enqueue_norm(
        &self,
        call: AllReduceNorm,
        tensors: NormOperands<*const c_void, *const c_void, *mut c_void, *mut c_void>,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_norm_of(Origin::default(), call, tensors, stream) }
    }

    /// # Safety
    /// As for [`enqueue_norm`](Self::enqueue_norm).
    pub(crate) unsafe fn enqueue_norm_of(
        &self,
        origin: Origin,
        call: AllReduceNorm,
        tensors: NormPointers,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        self.checked(|| call.check_settings().and_then(|()| call.check_tensors(&tensors)))?;
        let description = Description { origin, ..call.description(tensors.bias.is_some()) };
        let args = call.args(&tensors);
        if let Some(kernels) = self.0.kernels_for(call.strategy) {
            let algorithm = kernels.fused_algorithm(&description, call.out_scale.is_some());
            match (kernels.codec(&description), algorithm) {
                (None, Some(algorithm)) => {
                    // SAFETY: the caller's promise.
                    return self.submit(stream, || unsafe {
                        kernels.launch_fused(&description, algorithm, args, stream)
                    });
                }
                (Some(Codec::Lossless), _) => {
                    let mut norm = args;
                    norm.call.input = args.new_residual;
                    // SAFETY: the caller's promise.
                    return self.submit(stream, || unsafe {
                        kernels.launch_new_residual(&description, args, stream)?;
                        self.local_kernels(call.dtype, stream).norm(norm)
                    });
                }
                // Two-shot would send the new residual back, and int8 must not quantise that. So the
                // residual is added by a second kernel, as behind the ring.
                (Some(Codec::Int8), _) | (None, None) => {}
            }
        }
        // The sum must wait somewhere for the second kernel, and an FP8 output is too small for it.
        let sum = if call.out_scale.is_none() { tensors.normed } else { tensors.new_residual };
        if call.rows > 0 && sum.cast_const() == tensors.residual {
            let why = "with an FP8 output, the ring and NCCL leave their sum in the new residual: \
                       give it memory apart from the residual";
            self.refuse(why);
            bail!(InvalidArgument, "{why}");
        }
        // SAFETY: the caller's promise, and `sum` is one of the outputs.
        self.submit(stream, || unsafe { self.sum_and_finish(&description, args, sum, stream) })
    }

    /// # Safety
    /// As for [`enqueue_norm`](Self::enqueue_norm). `sum` has the input's size, and may be overwritten.
    unsafe fn sum_and_finish(
        &self,
        call: &Description,
        mut args: trtar_fused_args,
        sum: *mut c_void,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(call, None, (args.call.input, sum), stream) }?;
        let (most, rows) = (self.device().plain_grid(usize::MAX), args.rows.max(1));
        (args.call.input, args.tile_rows) = (sum, rows.div_ceil(most.blocks));
        let grid = Grid { blocks: rows.div_ceil(args.tile_rows), ..most };
        // SAFETY: the caller's promise.
        unsafe { self.device().launch(FUSED_LOCAL.kernel(call.dtype, None)?, grid, &args, stream) }
    }
}
