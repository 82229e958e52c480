//! The products.

use std::ffi::{c_int, c_void};

use super::calls::{check_size, dtype_of, norm_of, optional, strategy_of};
use super::status::{required, status};
use crate::error::{Result, bail, error};
use crate::{
    Activation, Communicator, DType, MatMulAllReduce, MatMulOperands, Norm, NormMatMul,
    NormMatMulOperands, RawStream,
};

#[repr(C)]
struct RowParallel {
    struct_size: usize,
    dtype: c_int,
    tokens: usize,
    depth: usize,
    width: usize,
    input: *const c_void,
    weight: *const c_void,
    bias: *const c_void,
    residual: *const c_void,
    output: *mut c_void,
    scratch: *mut c_void,
    scratch_bytes: usize,
}

#[repr(C)]
struct ColumnParallel {
    struct_size: usize,
    dtype: c_int,
    norm: c_int,
    norm_dtype: c_int,
    activation: c_int,
    eps: f32,
    weight_offset: f32,
    tokens: usize,
    depth: usize,
    width: usize,
    input: *const c_void,
    norm_weight: *const c_void,
    shift: *const c_void,
    weight: *const c_void,
    bias: *const c_void,
    gate: *const c_void,
    gate_bias: *const c_void,
    output: *mut c_void,
    scratch: *mut c_void,
    scratch_bytes: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_matmul_all_reduce(
    comm: Option<&Communicator>,
    product: Option<&RowParallel>,
    strategy: c_int,
    tag: u32,
    stream: *mut c_void,
) -> c_int {
    status(|| {
        let comm = required(comm, "comm")?;
        let (call, tensors) = comm.checked(|| {
            let given = required(product, "product")?;
            check_size::<RowParallel>("product", "trtar_row_parallel", given.struct_size)?;
            let &RowParallel { tokens, depth, width, input, weight, output, .. } = given;
            let call = MatMulAllReduce::new(tokens, depth, width, dtype_of(given.dtype)?);
            let [bias, residual] = [given.bias, given.residual].map(optional);
            let scratch = scratch_of(given.scratch, given.scratch_bytes, call.scratch_bytes())?;
            let tensors = MatMulOperands { input, weight, bias, residual, output, scratch };
            Ok((call.strategy(strategy_of(strategy)?).tag(tag), tensors))
        })?;
        unsafe { comm.enqueue_matmul_all_reduce(call, tensors, RawStream::from_ptr(stream)) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_norm_matmul(
    comm: Option<&Communicator>,
    product: Option<&ColumnParallel>,
    stream: *mut c_void,
) -> c_int {
    status(|| {
        let comm = required(comm, "comm")?;
        let (call, tensors) = comm.checked(|| {
            let given = required(product, "product")?;
            check_size::<ColumnParallel>("product", "trtar_column_parallel", given.struct_size)?;
            let &ColumnParallel { tokens, depth, width, activation, .. } = given;
            let activation = *Activation::ALL.get(activation as usize).ok_or_else(|| {
                error!(InvalidArgument, "unknown activation {activation}: use a trtar_activation")
            })?;
            let call =
                NormMatMul::new(norm_of(given.norm)?, tokens, depth, width, dtype_of(given.dtype)?)
                    .norm_dtype(dtype_of(given.norm_dtype)?)
                    .eps(given.eps)
                    .weight_offset(given.weight_offset)
                    .activation(activation);
            let &ColumnParallel { input, norm_weight, weight, output, .. } = given;
            let [shift, bias, gate, gate_bias] =
                [given.shift, given.bias, given.gate, given.gate_bias].map(optional);
            let tensors = NormMatMulOperands {
                input,
                norm_weight,
                shift,
                weight,
                bias,
                gate,
                gate_bias,
                output,
                scratch: scratch_of(given.scratch, given.scratch_bytes, call.scratch_bytes())?,
            };
            Ok((call, tensors))
        })?;
        unsafe { comm.enqueue_norm_matmul(call, tensors, RawStream::from_ptr(stream)) }
    })
}

/// That of the product with a norm, which needs the more.
#[unsafe(no_mangle)]
extern "C" fn trtar_product_scratch_bytes(tokens: usize, depth: usize, width: usize) -> usize {
    NormMatMul::new(Norm::Rms, tokens, depth, width, DType::Float16).scratch_bytes()
}

fn scratch_of(start: *mut c_void, bytes: usize, wanted: usize) -> Result<Option<*mut c_void>> {
    if bytes < wanted {
        bail!(
            InvalidArgument,
            "`product.scratch_bytes` is {bytes}, but the call needs {wanted}: ask trtar_product_scratch_bytes"
        );
    }
    Ok(Some(start).filter(|it| !it.is_null()))
}
