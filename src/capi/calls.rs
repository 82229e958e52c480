//! The collectives.

use std::ffi::{c_int, c_void};

use super::status::{required, status};
use crate::comm::NormPointers;
use crate::error::{Result, bail, error};
use crate::{
    AllReduce, AllReduceNorm, AllReduceRmsNorm, Communicator, DType, Exchange, Norm, NormOperands,
    NormTensors, Pattern, RawStream, Strategy,
};

const BYTES: c_int = 15;

#[repr(C)]
struct CNorm {
    struct_size: usize,
    kind: c_int,
    dtype: c_int,
    weight_dtype: c_int,
    eps: f32,
    weight_offset: f32,
    fp8_output: c_int,
    out_scale: f32,
    rows: usize,
    hidden: usize,
    input: *const c_void,
    residual: *const c_void,
    bias: *const c_void,
    weight: *const c_void,
    shift: *const c_void,
    normed: *mut c_void,
    new_residual: *mut c_void,
}

pub(super) fn dtype_of(code: c_int) -> Result<DType> {
    DType::from_code(code as u64).ok_or_else(|| match code {
        BYTES => error!(InvalidArgument, "cannot sum TRTAR_BYTES: name the type"),
        _ => error!(InvalidArgument, "unknown dtype {code}: use a trtar_dtype"),
    })
}

pub(super) fn strategy_of(code: c_int) -> Result<Strategy> {
    Strategy::from_code(code as u64)
        .ok_or_else(|| error!(InvalidArgument, "unknown strategy {code}: use a trtar_strategy"))
}

pub(super) fn norm_of(code: c_int) -> Result<Norm> {
    let norm = Norm::ALL.get(code as usize).copied();
    norm.ok_or_else(|| error!(InvalidArgument, "unknown norm {code}: use a trtar_norm_kind"))
}

pub(super) fn optional(tensor: *const c_void) -> Option<*const c_void> {
    Some(tensor).filter(|it| !it.is_null())
}

/// `T` is the Rust form of the struct `name`, which the caller has passed as `argument`.
pub(super) fn check_size<T>(argument: &str, name: &str, struct_size: usize) -> Result<()> {
    if struct_size != size_of::<T>() {
        bail!(
            InvalidArgument,
            "`{argument}.struct_size` is {struct_size}: set it to sizeof({name}), which is {} in this library",
            size_of::<T>()
        );
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_all_reduce(
    comm: Option<&Communicator>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: c_int,
    strategy: c_int,
    tag: u32,
    stream: *mut c_void,
) -> c_int {
    status(|| {
        let comm = required(comm, "comm")?;
        let (dtype, strategy) = comm.checked(|| Ok((dtype_of(dtype)?, strategy_of(strategy)?)))?;
        let call = AllReduce::new(count, dtype).strategy(strategy).tag(tag);
        unsafe { comm.enqueue(call, input, output, RawStream::from_ptr(stream)) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_all_reduce_rms_norm(
    comm: Option<&Communicator>,
    input: *const c_void,
    residual: *const c_void,
    weight: *const c_void,
    bias: *const c_void,
    normed: *mut c_void,
    new_residual: *mut c_void,
    rows: usize,
    hidden: usize,
    eps: f32,
    dtype: c_int,
    strategy: c_int,
    tag: u32,
    stream: *mut c_void,
) -> c_int {
    status(|| {
        let comm = required(comm, "comm")?;
        let (dtype, strategy) = comm.checked(|| Ok((dtype_of(dtype)?, strategy_of(strategy)?)))?;
        let call = AllReduceRmsNorm::new(rows, hidden, dtype).eps(eps).strategy(strategy).tag(tag);
        let bias = optional(bias);
        let tensors = NormTensors { input, residual, weight, bias, normed, new_residual };
        unsafe { comm.enqueue_rms_norm(call, tensors, RawStream::from_ptr(stream)) }
    })
}

fn read_norm(given: &CNorm) -> Result<(AllReduceNorm, NormPointers)> {
    let &CNorm {
        struct_size, kind, out_scale, input, residual, weight, normed, new_residual, ..
    } = given;
    check_size::<CNorm>("norm", "trtar_norm", struct_size)?;
    if given.fp8_output == 0 && out_scale != 0.0 {
        bail!(InvalidArgument, "out_scale is {out_scale}, but `fp8_output` is not set");
    }
    let call = AllReduceNorm::new(norm_of(kind)?, given.rows, given.hidden, dtype_of(given.dtype)?)
        .weight_dtype(dtype_of(given.weight_dtype)?)
        .eps(given.eps)
        .weight_offset(given.weight_offset)
        .out_scale((given.fp8_output != 0).then_some(out_scale));
    let [bias, shift] = [given.bias, given.shift].map(optional);
    let tensors = NormOperands { input, residual, bias, weight, shift, normed, new_residual };
    Ok((call, tensors))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_all_reduce_norm(
    comm: Option<&Communicator>,
    norm: Option<&CNorm>,
    strategy: c_int,
    tag: u32,
    stream: *mut c_void,
) -> c_int {
    status(|| {
        let comm = required(comm, "comm")?;
        let ((call, tensors), strategy) =
            comm.checked(|| Ok((read_norm(required(norm, "norm")?)?, strategy_of(strategy)?)))?;
        let call = call.strategy(strategy).tag(tag);
        unsafe { comm.enqueue_norm(call, tensors, RawStream::from_ptr(stream)) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_exchange(
    comm: Option<&Communicator>,
    pattern: c_int,
    input: *const c_void,
    output: *mut c_void,
    rows: usize,
    count: usize,
    dtype: c_int,
    strategy: c_int,
    tag: u32,
    stream: *mut c_void,
) -> c_int {
    status(|| {
        let comm = required(comm, "comm")?;
        let call = comm.checked(|| {
            let pattern = *Pattern::ALL.get(pattern as usize).ok_or_else(|| {
                error!(InvalidArgument, "unknown pattern {pattern}: use a trtar_pattern")
            })?;
            let dtype = (dtype != BYTES).then(|| dtype_of(dtype)).transpose()?;
            Ok(Exchange::new(pattern, count, dtype).strategy(strategy_of(strategy)?))
        })?;
        let (call, stream) = (call.rows(rows).tag(tag), RawStream::from_ptr(stream));
        unsafe { comm.enqueue_exchange(call, input, output, stream) }
    })
}

macro_rules! exchange {
    ($name:ident, $pattern:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            comm: Option<&Communicator>,
            input: *const c_void,
            output: *mut c_void,
            count: usize,
            dtype: c_int,
            strategy: c_int,
            tag: u32,
            stream: *mut c_void,
        ) -> c_int {
            let pattern = Pattern::$pattern as c_int;
            unsafe {
                trtar_exchange(comm, pattern, input, output, 1, count, dtype, strategy, tag, stream)
            }
        }
    };
}

exchange!(trtar_all_gather, AllGather);
exchange!(trtar_reduce_scatter, ReduceScatter);
exchange!(trtar_all_to_all, AllToAll);
