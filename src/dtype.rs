//! The element types.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::error::{Error, bail};

/// An element type. The values are the C API's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE 754 binary16.
    Float16 = 0,
    /// The upper half of a binary32.
    BFloat16 = 1,
    /// IEEE 754 binary32.
    Float32 = 2,
}

impl DType {
    /// Every type.
    pub const ALL: &[Self] = &[Self::Float16, Self::BFloat16, Self::Float32];

    /// The size of an element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::Float16 | Self::BFloat16 => 2,
            Self::Float32 => 4,
        }
    }

    pub(crate) fn from_code(code: u64) -> Option<Self> {
        Self::ALL.iter().copied().find(|&dtype| dtype as u64 == code)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Float16 => "float16",
            Self::BFloat16 => "bfloat16",
            Self::Float32 => "float32",
        })
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Ok(match name.trim().to_ascii_lowercase().as_str() {
            "float16" | "half" | "fp16" => Self::Float16,
            "bfloat16" | "bf16" => Self::BFloat16,
            "float32" | "float" | "fp32" => Self::Float32,
            _ => bail!(InvalidArgument, "unknown type {name:?}: use float16, bfloat16 or float32"),
        })
    }
}

/// What a buffer can hold: an [`Element`], or `u8` for FP8 values and for bytes that are only copied.
pub trait Scalar: Copy + Default + PartialEq + Send + Sync + sealed::AnyBits + 'static {}

impl Scalar for u8 {}

/// A Rust type that can be reduced: [`f16`](struct@f16), [`bf16`] or `f32`.
pub trait Element: Scalar {
    /// The same type as a run-time value.
    const DTYPE: DType;
    /// Rounds to nearest, ties to even.
    fn from_f32(value: f32) -> Self;
    /// Widens exactly.
    fn to_f32(self) -> f32;
}

mod sealed {
    /// Has no padding, and every bit pattern is a value.
    pub trait AnyBits {
        /// `None` for bytes.
        const HELD: Option<super::DType>;
    }

    impl AnyBits for u8 {
        const HELD: Option<super::DType> = None;
    }
}

macro_rules! element {
    ($type:ty, $dtype:ident, $narrow:expr) => {
        impl sealed::AnyBits for $type {
            const HELD: Option<DType> = Some(DType::$dtype);
        }
        impl Scalar for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            fn from_f32(value: f32) -> Self {
                $narrow(value)
            }
            fn to_f32(self) -> f32 {
                self.into()
            }
        }
    };
}

element!(f16, Float16, f16::from_f32);
element!(bf16, BFloat16, bf16::from_f32);
element!(f32, Float32, std::convert::identity);

/// Checks what a buffer holds against a call's type, in which `None` is bytes.
pub(crate) fn check_holds<T: Scalar>(buffers: &str, wanted: Option<DType>) -> Result<(), Error> {
    if T::HELD != wanted {
        let [wanted, held] =
            [wanted, T::HELD].map(|it| it.map_or("bytes".into(), |it| it.to_string()));
        bail!(InvalidArgument, "the call needs {wanted} in {buffers}, but got {held}");
    }
    Ok(())
}

/// Calls `function::<T>(arguments)` with the [`Element`] that a [`DType`] names.
macro_rules! with_element {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            $crate::DType::Float16 => $function::<half::f16>($($argument),*),
            $crate::DType::BFloat16 => $function::<half::bf16>($($argument),*),
            $crate::DType::Float32 => $function::<f32>($($argument),*),
        }
    };
}

pub(crate) use with_element;
