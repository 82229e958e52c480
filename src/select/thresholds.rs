//! Which algorithm a strategy means at a given size.

use serde::{Deserialize, Serialize};

use crate::abi::{trtar_call_args, trtar_exchange_args};
use crate::kernels::{self, Family};
use crate::strategy::Strategy;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// An all-reduce algorithm: a row of the kernel table.
pub(crate) type Algorithm = &'static Family<trtar_call_args>;

/// What connects two ranks, from the fastest to the slowest. A group is tuned for its slowest pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Link {
    /// One GPU, or the host device.
    Shared,
    Nvlink,
    Pcie,
    /// Host memory, which the transport shm reaches over each GPU's own link.
    Host,
}

/// Sizes in bytes at which the choice changes. `None` is never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Thresholds {
    /// `auto` uses one-shot up to this size, and two-shot above it.
    pub one_shot_up_to: u64,
    /// Two-shot is staged above this.
    pub staged_above: Option<u64>,
    /// Two-shot writes to one peer at a time above this, and is then not staged. Older tables of
    /// format 1 have no such key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pairwise_above: Option<u64>,
    /// `auto` works on registered tensors directly above this.
    pub direct_above: Option<u64>,
    /// `auto` takes the ring above this, if it may be inexact.
    pub ring_above: Option<u64>,
    /// `auto` hands an all-reduce to NCCL above this, if it may be inexact. Only `tune` sets it. The
    /// first tables of format 1 had no such key, so it is written only where it is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nccl_above: Option<u64>,
    /// Calls of bfloat16 take the lossless codec above this. In a table, `None` is the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lossless_above: Option<u64>,
    /// Sums take the codec int8 above this. In a table, it counts only if that is asked for by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub int8_above: Option<u64>,
}

impl Thresholds {
    /// Plain two-shot at every size.
    pub const NEVER: Self = Self {
        one_shot_up_to: 0,
        staged_above: None,
        pairwise_above: None,
        direct_above: None,
        ring_above: None,
        nccl_above: None,
        lossless_above: None,
        int8_above: None,
    };

    pub fn default_for(link: Link, world_size: u32) -> Self {
        let by_ranks = |two, four, eight| match world_size {
            ..=2 => two,
            3..=4 => four,
            _ => eight,
        };
        match link {
            // Measured on an H100 and an H200. Ranks that share a GPU have no link, so only memory
            // traffic counts.
            Link::Shared => Self {
                one_shot_up_to: by_ranks(2 * MIB, 128 * KIB, 48 * KIB),
                staged_above: Some(by_ranks(4 * MIB, 1536 * KIB, 768 * KIB)),
                direct_above: Some(by_ranks(1536 * KIB, 768 * KIB, 768 * KIB)),
                ..Self::NEVER
            },
            Link::Nvlink => Self {
                // SGLang's published crossovers on H100.
                one_shot_up_to: by_ranks(2 * MIB, 128 * KIB, 64 * KIB),
                // Lamport, staged and direct two-shot send the same bytes, and Lamport waits for
                // the fewest trips. It needs no fence until a call outgrows two banks, which by
                // default hold 4 MiB of tensor each.
                staged_above: Some(8 * MIB),
                direct_above: Some(8 * MIB),
                ..Self::NEVER
            },
            Link::Pcie => Self {
                // One-shot saves a trip of about 2 us, in which 25 GB/s moves 50 KB. It sends
                // (N - 1)(N - 2) / N tensors more than two-shot, which at 2 ranks is none.
                one_shot_up_to: by_ranks(2 * MIB, 32 * KIB, 8 * KIB),
                // Staged and direct two-shot read from peers, and PCIe reads are far slower than
                // its writes.
                staged_above: None,
                direct_above: None,
                // Writing to all peers at once is reported to collapse across a root complex, to
                // 2.7 GB/s. At 128 KiB that would cost 80 us, and pairwise's extra trips 24 at most.
                pairwise_above: (world_size > 2).then_some(128 * KIB),
                // The ring writes only to a neighbour, and so crosses a root complex least often. It
                // takes over once the time on the wire is three times that of its trips.
                ring_above: (world_size > 2).then_some(MIB),
                ..Self::NEVER
            },
            // A Lamport slot crosses the link to be written, polled and cleared, whereas staging
            // writes each byte once. Only short calls gain more by saving its two barriers.
            // Measured on an H100, whose link all ranks shared.
            Link::Host => Self {
                one_shot_up_to: by_ranks(48 * KIB, 6 * KIB, 2 * KIB),
                staged_above: Some(by_ranks(768 * KIB, 96 * KIB, 48 * KIB)),
                lossless_above: (world_size > 1).then_some(512 * KIB),
                ..Self::NEVER
            },
        }
    }

    pub fn algorithm(&self, strategy: Strategy, world_size: u32, bytes: u64) -> Algorithm {
        match strategy {
            _ if world_size == 1 => &kernels::ONESHOT,
            Strategy::OneShot => &kernels::ONESHOT,
            Strategy::Ring => &kernels::RING,
            Strategy::Auto if bytes <= self.one_shot_up_to => &kernels::ONESHOT,
            Strategy::Auto if is_above(bytes, self.ring_above) => &kernels::RING,
            _ if is_above(bytes, self.pairwise_above) => &kernels::PAIRWISE,
            _ if is_above(bytes, self.staged_above) => &kernels::STAGED,
            _ => &kernels::TWOSHOT,
        }
    }

    /// A fused call has no pairwise form.
    pub fn fused_algorithm(&self, strategy: Strategy, world_size: u32, bytes: u64) -> Algorithm {
        Self { pairwise_above: None, ..*self }.algorithm(strategy, world_size, bytes)
    }

    /// An exchange moves the bytes of one half of a two-shot all-reduce of its larger tensor, but
    /// staged it has as many barriers. So it leaves the Lamport buffer at a larger size.
    pub fn exchange_algorithm(
        &self,
        strategy: Strategy,
        bytes: u64,
    ) -> &'static Family<trtar_exchange_args> {
        match strategy {
            Strategy::Auto if is_above(bytes - bytes / 3, self.staged_above) => {
                &kernels::EXCHANGE_STAGED
            }
            _ => &kernels::EXCHANGE_LAMPORT,
        }
    }

    /// As for staging, an exchange gains from the barrier of a direct call only at a larger size.
    pub fn exchange_goes_direct(&self, strategy: Strategy, bytes: u64) -> bool {
        strategy == Strategy::Auto && is_above(bytes - bytes / 3, self.direct_above)
    }

    /// This comes before every threshold but those of the codecs.
    pub fn goes_to_nccl(&self, strategy: Strategy, bytes: u64) -> bool {
        strategy == Strategy::Auto && is_above(bytes, self.nccl_above)
    }

    /// Whether to try direct two-shot, by sending the tensors' registered addresses to the peers.
    pub fn goes_direct(&self, strategy: Strategy, world_size: u32, bytes: u64) -> bool {
        let wanted = match strategy {
            _ if self.algorithm(strategy, world_size, bytes) == &kernels::RING => false,
            Strategy::TwoShot => bytes > 0,
            Strategy::Auto => is_above(bytes, self.direct_above),
            Strategy::OneShot | Strategy::Ring | Strategy::Nccl => false,
        };
        wanted && world_size > 1
    }
}

pub(super) fn is_above(bytes: u64, threshold: Option<u64>) -> bool {
    threshold.is_some_and(|threshold| bytes > threshold)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_pcie_no_long_call_writes_to_all_peers_at_once() {
        for (world_size, power) in (3..=8).flat_map(|ranks| (18..34).map(move |it| (ranks, it))) {
            let exact =
                Thresholds { ring_above: None, ..Thresholds::default_for(Link::Pcie, world_size) };
            assert_eq!(exact.algorithm(Strategy::Auto, world_size, 1 << power), &kernels::PAIRWISE);
        }
    }
}
