//! Whether long calls send fewer bytes, as a user names it.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, error};

/// Whether long calls send fewer bytes, which pays on a slow link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// `Lossless` where it is faster: above 512 KiB through host memory, or as the tuning table says.
    #[default]
    Auto,
    /// Every call sends its tensors as they are.
    Off,
    /// Calls of bfloat16 above 512 KiB send about 12 bits an element, and give the same bits.
    Lossless,
    /// Sums of float16 and bfloat16 above 512 KiB send 8.5 bits an element. That is not exact, and so
    /// needs [`allow_inexact`](crate::Options::allow_inexact). Other calls are as under `Auto`.
    Int8,
}

impl Compression {
    const ALL: [Self; 4] = [Self::Auto, Self::Off, Self::Lossless, Self::Int8];
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Off => "off",
            Self::Lossless => "lossless",
            Self::Int8 => "int8",
        })
    }
}

/// Takes any letter case.
impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let is_named = |it: &Self| it.to_string().eq_ignore_ascii_case(name.trim());
        Self::ALL.into_iter().find(is_named).ok_or_else(|| {
            error!(InvalidArgument, "unknown compression {name:?}: use auto, off, lossless or int8")
        })
    }
}
