//! Which algorithm a strategy means at a given size.

use serde::{Deserialize, Serialize};

use crate::strategy::Strategy;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A kernel family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    OneShot,
    TwoShot,
    /// Two-shot with barriers in place of Lamport buffer.
    Staged,
    Ring,
}

impl Algorithm {
    pub const ALL: [Self; 4] = [Self::OneShot, Self::TwoShot, Self::Staged, Self::Ring];
}

/// What joins two ranks, from the fastest to the slowest. A group's is that of its worst pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Link {
    /// One GPU, or the host device.
    Shared,
    Nvlink,
    Pcie,
}

/// Sizes in bytes at which the choice changes. `None` is never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Thresholds {
    /// `auto` leaves one-shot above this.
    pub one_shot_up_to: u64,
    /// Two-shot is staged above this.
    pub staged_above: Option<u64>,
    /// `auto` works on registered tensors directly above this.
    pub direct_above: Option<u64>,
    /// `auto` takes the ring above this, if it may be inexact.
    pub ring_above: Option<u64>,
}

impl Thresholds {
    pub fn default_for(link: Link, world_size: u32) -> Self {
        let by_ranks = |two, four, eight| match world_size {
            ..=2 => two,
            3..=4 => four,
            _ => eight,
        };
        match link {
            // Measured on an H100 and an H200, where memory traffic is all that there is.
            Link::Shared => Self {
                one_shot_up_to: by_ranks(2 * MIB, 128 * KIB, 48 * KIB),
                staged_above: Some(by_ranks(4 * MIB, 2 * MIB, 768 * KIB)),
                direct_above: Some(by_ranks(1536 * KIB, 768 * KIB, 768 * KIB)),
                ring_above: None,
            },
            Link::Nvlink => Self {
                // SGLang's published crossovers on H100.
                one_shot_up_to: by_ranks(2 * MIB, 128 * KIB, 64 * KIB),
                // All three forms of two-shot send the same bytes, and Lamport buffer waits for the fewest
                // trips. It needs no fence until a call outgrows two banks, of 4 MiB of tensor each.
                staged_above: Some(8 * MIB),
                direct_above: Some(8 * MIB),
                ring_above: None,
            },
            Link::Pcie => Self {
                // One-shot saves a trip of about 2 us, in which 25 GB/s moves 50 KB. It sends
                // (N - 1)(N - 2) / N tensors more than two-shot, which at 2 ranks is none.
                one_shot_up_to: by_ranks(2 * MIB, 32 * KIB, 8 * KIB),
                // Both of those read from peers, and PCIe reads are far slower than its writes.
                staged_above: None,
                direct_above: None,
                // Writing to all peers at once collapses across a root complex, as FlashInfer
                // reports. By 1 MiB the ring's extra trips, 24 us at most, are under a third of the
                // time on the wire.
                ring_above: (world_size > 2).then_some(MIB),
            },
        }
    }

    pub fn algorithm(&self, strategy: Strategy, world_size: u32, bytes: u64) -> Algorithm {
        match strategy {
            _ if world_size == 1 => Algorithm::OneShot,
            Strategy::OneShot => Algorithm::OneShot,
            Strategy::Ring => Algorithm::Ring,
            Strategy::Auto if bytes <= self.one_shot_up_to => Algorithm::OneShot,
            Strategy::Auto if is_above(bytes, self.ring_above) => Algorithm::Ring,
            _ if is_above(bytes, self.staged_above) => Algorithm::Staged,
            _ => Algorithm::TwoShot,
        }
    }

    /// A fused block has the Lamport buffer of whole rows, which on many ranks makes one-shot dear sooner.
    pub fn norm_algorithm(&self, strategy: Strategy, world_size: u32, bytes: u64) -> Algorithm {
        let one_shot_up_to = self.one_shot_up_to / if world_size > 4 { 2 } else { 1 };
        Self { one_shot_up_to, ..*self }.algorithm(strategy, world_size, bytes)
    }

    /// An exchange is either half of a two-shot of its larger tensor.
    pub fn stages_exchange(&self, strategy: Strategy, bytes: u64) -> bool {
        strategy == Strategy::Auto && is_above(bytes, self.staged_above)
    }

    /// Whether a rank offers its tensors to its peers, if they are registered.
    pub fn goes_direct(&self, strategy: Strategy, world_size: u32, bytes: u64) -> bool {
        let wanted = match strategy {
            _ if self.algorithm(strategy, world_size, bytes) == Algorithm::Ring => false,
            Strategy::TwoShot => bytes > 0,
            Strategy::Auto => is_above(bytes, self.direct_above),
            Strategy::OneShot | Strategy::Ring | Strategy::Nccl => false,
        };
        wanted && world_size > 1
    }
}

fn is_above(bytes: u64, threshold: Option<u64>) -> bool {
    threshold.is_some_and(|threshold| bytes > threshold)
}
