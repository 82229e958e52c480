//! What the ranks of a call compare, and its form in a header.

use std::fmt;

use crate::abi::{TRTAR_HEADER_PAYLOAD_BITS, trtar_signature};
use crate::dtype::DType;
use crate::pattern::Pattern;
use crate::strategy::Strategy;

/// No GPU holds 2^38 elements, and below that the count of rounds fits in 32 bits.
pub(super) const COUNT_BITS: u32 = 38;
/// The two counts of a shape take one bit more than their product.
const SHAPE_BITS: u32 = COUNT_BITS + 1;
/// Where each word's share of `eps` starts. The first holds its upper 15 bits, and the second 16.
const EPS_AT: [u32; 2] = [SHAPE_BITS + 6, 44];
const NO_DTYPE: u64 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    AllReduce,
    /// `eps` is the bits of a float32 with no sign.
    RmsNorm {
        biased: bool,
        eps: u32,
    },
    Exchange(Pattern),
    Plan,
}

impl Operation {
    const BY_CODE: [Self; 7] = [
        Self::AllReduce,
        Self::RmsNorm { biased: false, eps: 0 },
        Self::RmsNorm { biased: true, eps: 0 },
        Self::Exchange(Pattern::AllGather),
        Self::Exchange(Pattern::ReduceScatter),
        Self::Exchange(Pattern::AllToAll),
        Self::Plan,
    ];

    fn eps(self) -> u32 {
        if let Self::RmsNorm { eps, .. } = self { eps } else { 0 }
    }

    fn with_eps(self, eps: u32) -> Self {
        if let Self::RmsNorm { biased, .. } = self { Self::RmsNorm { biased, eps } } else { self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature {
    pub operation: Operation,
    pub rows: usize,
    pub length: usize,
    /// `None` for bytes.
    pub dtype: Option<DType>,
    pub strategy: Strategy,
    pub tag: u32,
}

impl Signature {
    /// The first word holds the shape, below the width of its lower field. The second holds the tag
    /// in bits 0 to 31, and then four bits each of the type, the strategy and the operation. What is
    /// left of both holds `eps`.
    pub fn pack(&self) -> trtar_signature {
        const {
            assert!(
                TRTAR_HEADER_PAYLOAD_BITS >= EPS_AT[0] + 15
                    && TRTAR_HEADER_PAYLOAD_BITS >= EPS_AT[1] + 16
            )
        };
        let (last_row, length) = match (self.rows as u64, self.length as u64) {
            (0, _) | (_, 0) => (0, 0),
            (rows, length) => (rows - 1, length),
        };
        let width = u64::from(u64::BITS - last_row.leading_zeros());
        let (eps, plain) = (u64::from(self.operation.eps()), self.operation.with_eps(0));
        let operation = Operation::BY_CODE.iter().take_while(|&&it| it != plain).count();
        let dtype = self.dtype.map_or(NO_DTYPE, |dtype| dtype as u64);
        let kind = dtype | (self.strategy as u64) << 4 | (operation as u64) << 8;
        let shape = width << SHAPE_BITS | length << width | last_row;
        let rest = kind << 32 | u64::from(self.tag);
        let words = [eps >> 16 << EPS_AT[0] | shape, (eps & 0xffff) << EPS_AT[1] | rest];
        trtar_signature { words }
    }

    pub fn unpack(&trtar_signature { words: [shape, rest] }: &trtar_signature) -> Option<Self> {
        let (width, counts) = (shape >> SHAPE_BITS & 0x3f, shape % (1 << SHAPE_BITS));
        let eps = (shape >> EPS_AT[0] << 16 | rest >> EPS_AT[1]) as u32;
        Some(Self {
            operation: Operation::BY_CODE.get((rest >> 40 & 0xf) as usize)?.with_eps(eps),
            rows: (counts % (1 << width)) as usize + 1,
            length: (counts >> width) as usize,
            dtype: DType::from_code(rest >> 32 & 0xf),
            strategy: Strategy::from_code(rest >> 36 & 0xf)?,
            tag: rest as u32,
        })
    }

    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        if self.operation.with_eps(0) != other.operation.with_eps(0) {
            return vec!["operation"];
        }
        let size = if self.rows == 1 && other.rows == 1 { "count" } else { "shape" };
        let same = [
            (size, (self.rows, self.length) == (other.rows, other.length)),
            ("type", self.dtype == other.dtype),
            ("eps", self.operation.eps() == other.operation.eps()),
            ("strategy", self.strategy == other.strategy),
            (
                if self.operation == Operation::Plan { "plan or the tag" } else { "tag" },
                self.tag == other.tag,
            ),
        ];
        same.into_iter().filter(|(_, same)| !same).map(|(name, _)| name).collect()
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, rows, length, dtype, strategy, tag } = self;
        let dtype = dtype.map_or("bytes".into(), |dtype| dtype.to_string());
        match operation {
            Operation::Plan => return write!(f, "a plan on {length} {dtype}, marked {tag:08x}"),
            Operation::AllReduce => write!(f, "all-reduce of"),
            Operation::RmsNorm { biased: false, .. } => write!(f, "all-reduce and RMSNorm of"),
            Operation::RmsNorm { biased: true, .. } => write!(f, "all-reduce, bias and RMSNorm of"),
            Operation::Exchange(pattern) => write!(f, "{pattern} with shards of"),
        }?;
        if *rows != 1 {
            write!(f, " {rows} x")?;
        }
        write!(f, " {length} {dtype}, {strategy}, tag {tag}")?;
        match operation {
            Operation::RmsNorm { eps, .. } => write!(f, ", eps {:e}", f32::from_bits(*eps)),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_within_the_limit_survives_a_header() {
        let near = |bits: u32| [(1usize << bits) - 1, 1 << bits, (1 << bits) + 1];
        let counts: Vec<_> = (0..=COUNT_BITS).flat_map(near).filter(|&count| count > 0).collect();
        let shapes =
            counts.iter().flat_map(|&rows| counts.iter().map(move |&length| (rows, length)));
        let fitting =
            shapes.filter(|&(rows, length)| rows.saturating_mul(length) >> COUNT_BITS == 0);
        for ((rows, length), operation) in fitting.zip(Operation::BY_CODE.into_iter().cycle()) {
            let dtype = DType::from_code(rows as u64 % 4);
            let operation = operation.with_eps(f32::MAX.to_bits() >> (length % 31));
            let sent =
                Signature { operation, rows, length, dtype, strategy: Strategy::Nccl, tag: !0 };
            let packed = sent.pack();
            assert!(
                packed.words.iter().all(|word| word >> TRTAR_HEADER_PAYLOAD_BITS == 0),
                "{sent}"
            );
            assert_eq!(Signature::unpack(&packed), Some(sent));
        }
    }
}
