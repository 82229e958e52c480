//! The collectives.

use std::ffi::{c_int, c_void};

use super::status::{required, status};
use crate::error::{Result, error};
use crate::{
    AllReduce, AllReduceRmsNorm, Communicator, DType, Exchange, NormTensors, Pattern, RawStream,
    Strategy,
};

const BYTES: c_int = 15;

pub(super) fn dtype_of(code: c_int) -> Result<DType> {
    DType::from_code(code as u64).ok_or_else(|| match code {
        BYTES => error!(InvalidArgument, "cannot sum TRTAR_BYTES: name the type"),
        _ => error!(InvalidArgument, "unknown dtype {code}: use a trtar_dtype"),
    })
}

fn strategy_of(code: c_int) -> Result<Strategy> {
    Strategy::from_code(code as u64)
        .ok_or_else(|| error!(InvalidArgument, "unknown strategy {code}: use a trtar_strategy"))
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
        let call =
            AllReduce::new(count, dtype_of(dtype)?).strategy(strategy_of(strategy)?).tag(tag);
        unsafe { required(comm, "comm")?.enqueue(call, input, output, RawStream::from_ptr(stream)) }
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
        let call = AllReduceRmsNorm::new(rows, hidden, dtype_of(dtype)?);
        let call = call.eps(eps).strategy(strategy_of(strategy)?).tag(tag);
        let bias = Some(bias).filter(|bias| !bias.is_null());
        let tensors = NormTensors { input, residual, weight, bias, normed, new_residual };
        unsafe {
            required(comm, "comm")?.enqueue_rms_norm(call, tensors, RawStream::from_ptr(stream))
        }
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
        let pattern = *Pattern::ALL.get(pattern as usize).ok_or_else(|| {
            error!(InvalidArgument, "unknown pattern {pattern}: use a trtar_pattern")
        })?;
        let dtype = (dtype != BYTES).then(|| dtype_of(dtype)).transpose()?;
        let call = Exchange::new(pattern, count, dtype).rows(rows);
        let call = call.strategy(strategy_of(strategy)?).tag(tag);
        let stream = RawStream::from_ptr(stream);
        unsafe { required(comm, "comm")?.enqueue_exchange(call, input, output, stream) }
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
