//! A call's signature: its description in the four words that a header has room for.

use super::extent::COUNT_BITS;
use super::{Description, Epilogue, Numbers, Operation, Origin};
use crate::abi::{TRTAR_HEADER_PAYLOAD_BITS, trtar_signature};
use crate::dtype::DType;
use crate::pattern::Pattern;
use crate::strategy::Strategy;

/// The rows and the length, written one after the other, take at most one bit more than their
/// product.
const SHAPE_BITS: u32 = COUNT_BITS + 1;
/// Where each word's share of `eps` starts. The first holds its upper 15 bits, and the second 16.
const EPS_AT: [u32; 2] = [SHAPE_BITS + 6, 44];
const NO_DTYPE: u64 = 7;
const REFUSAL_BITS: u32 = TRTAR_HEADER_PAYLOAD_BITS - 32 - Origin::SHAPE_BITS;

impl Operation {
    /// Every kind of operation. Its place in this list is its code.
    fn kinds() -> impl Iterator<Item = Self> + Clone {
        let exchanges = Pattern::ALL.iter().copied().map(Self::Exchange);
        let fused = Epilogue::kinds().map(Self::Fused);
        let products =
            (0..4).map(|it| Self::MatMul { biased: it & 1 != 0, has_residual: it & 2 != 0 });
        let others = exchanges.chain(fused).chain(products);
        [Self::AllReduce, Self::Plan(None)].into_iter().chain(others)
    }

    /// Without an epilogue's numbers, which have bits of their own, or a plan's pattern, which its digest implies.
    fn kind(self) -> Self {
        if let Self::Plan(_) = self {
            Self::Plan(None)
        } else {
            self.with_numbers(Numbers::default())
        }
    }

    fn numbers(self) -> Numbers {
        if let Self::Fused(epilogue) = self { epilogue.numbers } else { Numbers::default() }
    }

    fn with_numbers(self, numbers: Numbers) -> Self {
        if let Self::Fused(it) = self { Self::Fused(Epilogue { numbers, ..it }) } else { self }
    }
}

impl Description {
    /// The first word holds the last row's index in its lowest bits, the length above that, and
    /// then six bits that say where the one ends and the other begins. The second holds the tag in
    /// bits 0 to 31, then three bits each of the type and the strategy, and six of the operation. The
    /// bits that are left in both hold `eps`. The third holds the weight offset, the low bits of the
    /// refusals and the origin's shape, and the fourth the scale and the origin's split.
    pub fn signature(&self) -> trtar_signature {
        const {
            assert!(
                TRTAR_HEADER_PAYLOAD_BITS >= EPS_AT[0] + 15
                    && TRTAR_HEADER_PAYLOAD_BITS >= EPS_AT[1] + 16
                    && TRTAR_HEADER_PAYLOAD_BITS >= Origin::SPLIT_BITS + 31
            )
        };
        let (last_row, length) = match (self.rows as u64, self.length as u64) {
            (0, _) | (_, 0) => (0, 0),
            (rows, length) => (rows - 1, length),
        };
        let width = u64::from(u64::BITS - last_row.leading_zeros());
        let Numbers { eps, weight_offset, out_scale } = self.operation.numbers();
        let (eps, plain) = (u64::from(eps), self.operation.kind());
        let operation = Operation::kinds().take_while(|&it| it != plain).count();
        let dtype = self.dtype.map_or(NO_DTYPE, |dtype| dtype as u64);
        let kind = dtype | (self.strategy as u64) << 3 | (operation as u64) << 6;
        let shape = width << SHAPE_BITS | length << width | last_row;
        let rest = kind << 32 | u64::from(self.tag);
        let counted = (self.origin.shape << REFUSAL_BITS) | (self.refusals % (1 << REFUSAL_BITS));
        let words = [
            eps >> 16 << EPS_AT[0] | shape,
            (eps & 0xffff) << EPS_AT[1] | rest,
            u64::from(counted) << 32 | u64::from(weight_offset),
            u64::from(self.origin.split) << 31 | u64::from(out_scale),
        ];
        trtar_signature { words }
    }

    pub fn from_signature(
        &trtar_signature { words: [shape, rest, third, fourth] }: &trtar_signature,
    ) -> Option<Self> {
        let (width, counts) = (shape >> SHAPE_BITS & 0x3f, shape % (1 << SHAPE_BITS));
        let eps = (shape >> EPS_AT[0] << 16 | rest >> EPS_AT[1]) as u32;
        let numbers =
            Numbers { eps, weight_offset: third as u32, out_scale: fourth as u32 % (1 << 31) };
        Some(Self {
            operation: Operation::kinds().nth((rest >> 38 & 0x3f) as usize)?.with_numbers(numbers),
            rows: (counts % (1 << width)) as usize + 1,
            length: (counts >> width) as usize,
            dtype: DType::from_code(rest >> 32 & 7),
            strategy: Strategy::from_code(rest >> 35 & 7)?,
            tag: rest as u32,
            origin: Origin {
                split: (fourth >> 31) as u32,
                shape: (third >> 32 >> REFUSAL_BITS) as u32,
            },
            refusals: (third >> 32) as u32 % (1 << REFUSAL_BITS),
        })
    }

    /// Whether this rank has refused more calls than the other, whose counts may have wrapped.
    pub fn has_refused_more_than(&self, other: &Self) -> bool {
        let ahead = self.refusals.wrapping_sub(other.refusals) % (1 << REFUSAL_BITS);
        (1..1 << (REFUSAL_BITS - 1)).contains(&ahead)
    }

    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        if self.operation.kind() != other.operation.kind() {
            return vec!["operation"];
        }
        let is_flat = self.rows == 1 && other.rows == 1 && self.origin == Origin::default();
        let size = if is_flat { "count" } else { "shape" };
        let is_plan = matches!(self.operation, Operation::Plan(_));
        let tag = if is_plan { "plan or the tag" } else { "tag" };
        let (ours, theirs) = (self.operation.numbers(), other.operation.numbers());
        let same = [
            (
                size,
                (self.rows, self.length, self.origin) == (other.rows, other.length, other.origin),
            ),
            ("type", self.dtype == other.dtype),
            ("eps", ours.eps == theirs.eps),
            ("weight_offset", ours.weight_offset == theirs.weight_offset),
            ("out_scale", ours.out_scale == theirs.out_scale),
            ("strategy", self.strategy == other.strategy),
            (tag, self.tag == other.tag),
        ];
        same.into_iter().filter(|(_, same)| !same).map(|(name, _)| name).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_operation_has_a_code_that_no_abort_has() {
        assert!(Operation::kinds().count() < 0x3f);
    }

    #[test]
    fn every_shape_within_the_limit_survives_a_header() {
        let near = |bits: u32| [(1usize << bits) - 1, 1 << bits, (1 << bits) + 1];
        let counts: Vec<_> = (0..=COUNT_BITS).flat_map(near).filter(|&count| count > 0).collect();
        let shapes =
            counts.iter().flat_map(|&rows| counts.iter().map(move |&length| (rows, length)));
        let fitting =
            shapes.filter(|&(rows, length)| rows.saturating_mul(length) >> COUNT_BITS == 0);
        for ((rows, length), operation) in fitting.zip(Operation::kinds().cycle()) {
            let dtype = DType::from_code(rows as u64 % 4);
            let eps = f32::MAX.to_bits() >> (length % 31);
            let numbers = Numbers { eps, weight_offset: !eps, out_scale: f32::MAX.to_bits() };
            let operation = operation.with_numbers(numbers);
            let sent = Description {
                origin: Origin::of_layer(&rows.to_string(), &[length as i64]),
                refusals: length as u32 % (1 << REFUSAL_BITS),
                ..Description::new(operation, (rows, length), dtype, Strategy::Nccl, !0)
            };
            let packed = sent.signature();
            assert!(
                packed.words.iter().all(|word| word >> TRTAR_HEADER_PAYLOAD_BITS == 0),
                "{sent}"
            );
            assert_eq!(Description::from_signature(&packed), Some(sent));
        }
    }
}
