//! One call: its description, its checks, and the signature that the ranks compare.

use std::ffi::c_void;
use std::fmt;

use crate::abi::{TRTAR_HEADER_PAYLOAD_BITS, trtar_signature};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::strategy::Strategy;

/// What the ranks of an all-reduce must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllReduce {
    /// Elements on each rank.
    pub count: usize,
    /// Their type.
    pub dtype: DType,
    /// [`Strategy::Auto`] by default.
    pub strategy: Strategy,
    /// Tells apart calls that are otherwise alike, so that running them in another order on one
    /// rank is an error and not a wrong sum. 0 by default.
    pub tag: u32,
}

impl AllReduce {
    /// A sum of `count` elements.
    pub fn new(count: usize, dtype: DType) -> Self {
        Self { count, dtype, strategy: Strategy::Auto, tag: 0 }
    }

    /// With another strategy.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// With a tag.
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    /// Checks the call against its buffers.
    pub(super) fn validate(&self, input: *const c_void, output: *mut c_void) -> Result<()> {
        // No GPU holds this much, and below it the count of rounds fits in 32 bits.
        if self.count >> 38 != 0 {
            bail!(InvalidArgument, "{} elements are too many: the limit is 2^38", self.count);
        }
        let (size, bytes) = (self.dtype.size(), self.count * self.dtype.size());
        for (name, address) in [("input", input as usize), ("output", output as usize)] {
            if bytes > 0 && address == 0 {
                bail!(InvalidArgument, "the {name} is null, but the count is {}", self.count);
            }
            if bytes > 0 && address % size != 0 {
                bail!(
                    InvalidArgument,
                    "the {name} at {address:#x} is not aligned for {}",
                    self.dtype
                );
            }
        }
        if (1..bytes).contains(&(input as usize).abs_diff(output as usize)) {
            bail!(
                InvalidArgument,
                "the input and the output overlap: pass the same buffer, or two apart"
            );
        }
        Ok(())
    }

    /// The second word holds the tag in bits 0 to 31, and then four bits each of the type, the
    /// strategy and the operation. All-reduce is operation 0.
    pub(super) fn signature(&self) -> trtar_signature {
        const { assert!(TRTAR_HEADER_PAYLOAD_BITS >= 44) };
        let rest = u64::from(self.tag) | (self.dtype as u64) << 32 | (self.strategy as u64) << 36;
        trtar_signature { words: [self.count as u64, rest] }
    }

    pub(super) fn from_signature(signature: &trtar_signature) -> Option<Self> {
        let [count, rest] = signature.words;
        let dtype = DType::from_code(rest >> 32 & 0xf)?;
        let strategy = Strategy::from_code(rest >> 36)?;
        Some(Self { count: count as usize, dtype, strategy, tag: rest as u32 })
    }

    pub(super) fn differences(&self, other: &Self) -> Vec<&'static str> {
        let same = [
            ("count", self.count == other.count),
            ("type", self.dtype == other.dtype),
            ("strategy", self.strategy == other.strategy),
            ("tag", self.tag == other.tag),
        ];
        same.into_iter().filter(|(_, same)| !same).map(|(name, _)| name).collect()
    }
}

impl fmt::Display for AllReduce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, dtype, strategy, tag } = self;
        write!(f, "all-reduce of {count} {dtype}, {strategy}, tag {tag}")
    }
}
