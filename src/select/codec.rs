//! Which calls are compressed, and by which codec. cpp/codecs has the formats.

use super::thresholds::{Algorithm, Link, Thresholds, is_above};
use crate::abi::{TRTAR_CODEC_PACKETS, trtar_exchange_args, trtar_fused_args};
use crate::compression::Compression;
use crate::dtype::DType;
use crate::kernels::{self, Family};
use crate::layout::PACKET_BYTES;
use crate::operation::{Description, Operation};
use crate::strategy::Strategy;

/// A codec that is asked for by name takes the calls above this size, whatever the link. Through
/// host memory all such calls are bound by bandwidth, and a decoder's step of 32 sequences with a
/// hidden size of 8192 stays exact.
const LONG_BYTES: u64 = 512 << 10;

/// The consecutive elements that a codec compresses together.
pub(crate) const GROUP_ELEMENTS: usize = TRTAR_CODEC_PACKETS as usize * PACKET_BYTES / 2;

/// The error of an element under int8, as a share of the sum over the ranks of the largest magnitude
/// in its group. The terms and the sum are each off by half a step of 1/127. The sum is also rounded
/// to its type before and after that, by at most 1/256 each time.
pub(crate) const INT8_ERROR: f32 = 1.0 / 63.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Codec {
    Lossless,
    Int8,
}

/// The form of two-shot that a compressed sum takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CodedForm {
    Staged,
    Pairwise,
}

impl CodedForm {
    /// For the first half of a fused call under the lossless codec.
    pub fn new_residual_algorithm(self) -> &'static Family<trtar_fused_args> {
        match self {
            Self::Staged => &kernels::FUSED_STAGED_LOSSLESS,
            Self::Pairwise => &kernels::FUSED_PAIRWISE_LOSSLESS,
        }
    }
}

impl Codec {
    pub fn algorithm(self, form: CodedForm) -> Algorithm {
        match (form, self) {
            (CodedForm::Staged, Self::Lossless) => &kernels::STAGED_LOSSLESS,
            (CodedForm::Staged, Self::Int8) => &kernels::STAGED_INT8,
            (CodedForm::Pairwise, Self::Lossless) => &kernels::PAIRWISE_LOSSLESS,
            (CodedForm::Pairwise, Self::Int8) => &kernels::PAIRWISE_INT8,
        }
    }

    pub fn exchange_algorithm(self) -> &'static Family<trtar_exchange_args> {
        match self {
            Self::Lossless => &kernels::EXCHANGE_STAGED_LOSSLESS,
            Self::Int8 => &kernels::EXCHANGE_STAGED_INT8,
        }
    }
}

impl Thresholds {
    /// The table's thresholds as the option leaves them.
    pub fn under(self, compression: Compression) -> Self {
        let (lossless_above, int8_above) = match compression {
            Compression::Auto => (self.lossless_above, None),
            Compression::Off => (None, None),
            Compression::Lossless => (Some(LONG_BYTES), None),
            Compression::Int8 => (self.lossless_above, self.int8_above.or(Some(LONG_BYTES))),
        };
        Self { lossless_above, int8_above, ..self }
    }

    /// The staged form reads from its peers, which PCIe does slowly even between two ranks.
    pub fn coded_form(&self, link: Link, bytes: u64) -> CodedForm {
        match link == Link::Pcie || is_above(bytes, self.pairwise_above) {
            true => CodedForm::Pairwise,
            false => CodedForm::Staged,
        }
    }

    /// This comes before every other threshold.
    pub fn codec(&self, call: &Description, world_size: u32) -> Option<Codec> {
        let (rows, row_bytes) = call.rows_and_bytes();
        let (shards_in, shards_out) = call.flow().shards(world_size as usize);
        let bytes = (rows * row_bytes * shards_in.max(shards_out)) as u64;
        match call.dtype? {
            _ if world_size == 1 => None,
            DType::Float16 | DType::BFloat16
                if is_above(bytes, self.int8_above) && may_quantise(call) =>
            {
                Some(Codec::Int8)
            }
            DType::BFloat16 if is_above(bytes, self.lossless_above) && may_pack(call) => {
                Some(Codec::Lossless)
            }
            _ => None,
        }
    }
}

/// A strategy that promises an exact sum keeps it. So does a call whose groups would straddle its
/// rows, since one row would then change another's bits.
fn may_quantise(call: &Description) -> bool {
    let has_whole_groups = call.length.is_multiple_of(GROUP_ELEMENTS);
    let suits = match call.operation {
        Operation::AllReduce => true,
        // The sum waits in the normed output for a second kernel, and FP8 has no room for it.
        Operation::Fused(epilogue) => has_whole_groups && epilogue.numbers.out_scale == 0,
        // Rank 0's term holds the bias and the residual, whose huge channels would set the scale.
        Operation::MatMul { biased, has_residual } => has_whole_groups && !biased && !has_residual,
        Operation::Exchange(_) => has_whole_groups && call.flow().sums(),
        Operation::Plan(_) => false,
    };
    suits && call.strategy == Strategy::Auto
}

fn may_pack(call: &Description) -> bool {
    let suits = match call.operation {
        // Its kernel finds a packet's bias by counting packets.
        Operation::Fused(_) => call.rows_and_bytes().1.is_multiple_of(PACKET_BYTES),
        Operation::Plan(_) => false,
        _ => true,
    };
    suits && matches!(call.strategy, Strategy::Auto | Strategy::TwoShot)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_only_pcie_compresses_pairwise() {
        for world_size in 2..=8 {
            let form = |link| Thresholds::default_for(link, world_size).coded_form(link, 1 << 20);
            assert_eq!(form(Link::Pcie), CodedForm::Pairwise);
            assert_eq!([Link::Shared, Link::Nvlink, Link::Host].map(form), [CodedForm::Staged; 3]);
        }
    }
}
