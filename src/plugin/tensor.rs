//! The tensors that TensorRT describes to a plugin.

use std::ffi::c_void;
use std::fmt;

use crate::abi::{self, trtar_tensor};
use crate::device::RawStream;
use crate::dtype::DType;
use crate::error::{Result, error};

/// Names and sizes in bits, indexed by `nvinfer1::DataType`.
const TYPES: [(&str, usize); 12] = [
    ("float32", 32),
    ("float16", 16),
    ("int8", 8),
    ("int32", 32),
    ("bool", 8),
    ("uint8", 8),
    ("fp8", 8),
    ("bfloat16", 16),
    ("int64", 64),
    ("int4", 4),
    ("fp4", 4),
    ("e8m0", 8),
];

/// An `nvinfer1::DataType`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct TrtType(pub i32);

impl TrtType {
    pub const FP8: Self = Self(abi::TRTAR_TRT_FP8 as i32);

    pub fn of(dtype: DType) -> Self {
        Self(match dtype {
            DType::Float16 => abi::TRTAR_TRT_FLOAT16,
            DType::BFloat16 => abi::TRTAR_TRT_BFLOAT16,
            DType::Float32 => abi::TRTAR_TRT_FLOAT32,
        } as i32)
    }

    /// `None` for a type that cannot be summed.
    pub fn dtype(self) -> Option<DType> {
        DType::ALL.iter().copied().find(|&dtype| Self::of(dtype) == self)
    }

    /// In bytes. `None` for a type that is unknown, or smaller than a byte.
    pub fn size(self) -> Option<usize> {
        TYPES.get(self.0 as usize).map(|(_, bits)| bits / 8).filter(|&size| size > 0)
    }
}

impl fmt::Display for TrtType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match TYPES.get(self.0 as usize) {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "type {}", self.0),
        }
    }
}

/// Whether two shapes can be equal. A dynamic extent is negative while the engine is built, and
/// matches any.
pub(super) fn agree(ours: &[i64], theirs: &[i64]) -> bool {
    ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(&a, &b)| a == b || a < 0 || b < 0)
}

impl trtar_tensor {
    pub(crate) fn trt_type(&self) -> TrtType {
        TrtType(self.type_)
    }

    pub(crate) fn dtype(&self) -> Result<DType> {
        let dtype = self.trt_type().dtype();
        dtype.ok_or_else(|| {
            error!(InvalidArgument, "cannot sum {self}: use float16, bfloat16 or float32")
        })
    }

    /// While an engine is built, an extent that may vary is negative.
    pub(crate) fn extents(&self) -> &[i64] {
        self.shape.get(..self.axes as usize).unwrap_or_default()
    }

    /// It may have axes of 1 in front, as for broadcasting.
    pub(crate) fn is_row_of(&self, length: i64) -> bool {
        self.extents().split_last().is_some_and(|(&last, others)| {
            agree(&[last], &[length]) && others.iter().all(|&extent| agree(&[extent], &[1]))
        })
    }

    /// The product of some of its extents.
    pub(crate) fn count_in(&self, extents: &[i64]) -> Result<usize> {
        let count = extents
            .iter()
            .try_fold(1usize, |count, &extent| count.checked_mul(extent.try_into().ok()?));
        let count = count.filter(|_| self.extents().len() as i32 == self.axes);
        count.ok_or_else(|| error!(InvalidArgument, "the input's shape is not set: {self}"))
    }

    pub(crate) fn count(&self) -> Result<usize> {
        self.count_in(self.extents())
    }
}

impl fmt::Display for trtar_tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.trt_type(), self.extents())
    }
}

/// What a layer runs on, once its inputs have passed their checks.
pub(crate) struct Operands<'a> {
    pub tensors: &'a [trtar_tensor],
    pub inputs: &'a [*const c_void],
    pub outputs: &'a [*mut c_void],
    pub stream: RawStream,
    /// As much as the plugin asked for.
    pub scratch: Option<*mut c_void>,
}
