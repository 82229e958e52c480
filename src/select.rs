//! The choice of algorithm and grid. Pure, and fed only what all ranks share, so they choose alike.

use crate::layout::PACKET_BYTES;
use crate::strategy::Strategy;

/// A kernel family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    OneShot,
    TwoShot,
    Ring,
}

impl Algorithm {
    pub const ALL: [Self; 3] = [Self::OneShot, Self::TwoShot, Self::Ring];

    /// Into how many shards a round's part of the tensor is cut.
    fn shards(self, world_size: u32) -> u32 {
        if self == Self::OneShot { 1 } else { world_size }
    }

    /// How many boxes of a mail bank a round addresses.
    fn boxes(self, world_size: u32) -> u32 {
        if self == Self::OneShot { world_size } else { 2 * world_size }
    }
}

/// What the group runs on, by its weakest member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fabric {
    pub world_size: u32,
    /// A rank's share of the blocks that its device holds at once.
    pub resident_blocks: u32,
    pub max_lanes: u32,
    pub bank_packets: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub lanes: u32,
    /// Whether the kernel may start while its predecessor in the stream still runs.
    pub dependent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    pub algorithm: Algorithm,
    pub grid: Grid,
    pub span: u32,
    pub rounds: u32,
}

/// A warp's worth of packets, so that every access is whole 128-byte lines.
const SPAN_GRANULE: u64 = 32;

fn knob(name: &str, default: u32) -> u32 {
    std::env::var(name).ok().and_then(|v| v.parse().ok()).unwrap_or(default)
}

pub(crate) fn schedule(fabric: &Fabric, strategy: Strategy, bytes: u64) -> Schedule {
    let algorithm = match strategy {
        Strategy::Auto if bytes <= one_shot_limit(fabric.world_size) => Algorithm::OneShot,
        Strategy::OneShot => Algorithm::OneShot,
        Strategy::Auto | Strategy::TwoShot => Algorithm::TwoShot,
        Strategy::Ring => Algorithm::Ring,
    };
    let shards = u64::from(algorithm.shards(fabric.world_size));
    let shard_packets = bytes.div_ceil(PACKET_BYTES as u64).div_ceil(shards);

    static K: std::sync::LazyLock<[u32; 3]> = std::sync::LazyLock::new(|| {
        [knob("K_LANES", 128), knob("K_DEPTH", 8), knob("K_FULL", 1 << 20)]
    });
    let dependent = bytes < u64::from(K[2]) * 1024;
    // Half of the share is left to the next call's blocks, which arrive while these still run.
    let max_workers = (fabric.resident_blocks / if dependent { 2 } else { 1 }).max(2) - 1;
    let mut lanes = K[0].min(fabric.max_lanes);
    while lanes < fabric.max_lanes && shard_packets > u64::from(lanes * max_workers) {
        lanes *= 2;
    }
    let workers = shard_packets.div_ceil(lanes.into()).clamp(1, max_workers.into()) as u32;

    let box_packets = fabric.bank_packets / algorithm.boxes(fabric.world_size);
    let wanted = (max_workers * lanes * (K[1] / shards as u32).max(1)).max(1024);
    let max_span = u64::from(box_packets.min(wanted)) / SPAN_GRANULE * SPAN_GRANULE;
    let rounds = shard_packets.div_ceil(max_span);
    let span = shard_packets.div_ceil(rounds.max(1)).next_multiple_of(SPAN_GRANULE);
    let grid = Grid { blocks: workers + 1, lanes, dependent };
    Schedule { algorithm, grid, span: span as u32, rounds: rounds as u32 }
}

/// Up to this size, one trip fewer is worth more than the extra bytes.
fn one_shot_limit(world_size: u32) -> u64 {
    match world_size {
        // Both send the same bytes.
        ..=2 => u64::MAX,
        // SGLang's crossovers on H100 NVLink.
        3..=4 => 128 << 10,
        _ => 64 << 10,
    }
}
