//! The grid of a launch, and the rounds in which a tensor streams through the workspace.

use super::thresholds::Algorithm;
use crate::abi::{TRTAR_MAX_WORKERS, TRTAR_SPAN_GRANULE, TRTAR_TILE_GRANULE};
use crate::layout::PACKET_BYTES;

const SPAN_GRANULE: u64 = TRTAR_SPAN_GRANULE as u64;
const TILE_GRANULE: u64 = TRTAR_TILE_GRANULE as u64;

/// The packets of a tensor that a thread moves in a round of a long call. More would spread the cost
/// of the round's fence, but push the workspace out of L2.
pub(super) const PACKETS_A_ROUND: u64 = 8;
/// A round of less would not outlast its fence.
const LEAST_LAMPORT_SPAN: u64 = 32 << 10;

/// What the group runs on, by its weakest member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchLimits {
    pub world_size: u32,
    /// A rank's share of the threads that its device holds at once.
    pub resident_threads: u32,
    /// How many such shares the device has.
    pub shares: u32,
    pub max_threads: u32,
    pub min_threads: u32,
    pub lamport_bank_packets: u32,
    pub stage_place_packets: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    /// Whether the kernel may start while its predecessor in the stream still runs.
    pub dependent: bool,
}

impl Grid {
    pub const SMALLEST: Self = Self { blocks: 1, threads: 2, dependent: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    pub grid: Grid,
    pub span: u32,
    pub rounds: u32,
    /// Whether the next call's blocks may arrive before this one has heard from its peers.
    pub early_trigger: bool,
}

impl Schedule {
    pub(super) fn new(workers: u64, threads: u64, span: u64, rounds: u64) -> Self {
        let grid = Grid { blocks: workers as u32 + 1, threads: threads as u32, dependent: true };
        Self { grid, span: span as u32, rounds: rounds as u32, early_trigger: false }
    }

    pub fn is_one_pass(&self) -> bool {
        self.rounds == 1 && self.span == (self.grid.blocks - 1) * self.grid.threads
    }
}

/// Blocks wait for their peers' blocks, so all must be resident at once, whichever rank is first.
impl LaunchLimits {
    /// A long call takes the rank's whole share.
    pub(super) fn long(&self, threads: u32) -> (u64, u64) {
        self.within(self.resident_threads, threads)
    }

    /// A short call fits even when every other rank of the device has launched it, and a long one
    /// behind it.
    pub(super) fn short(&self, threads: u32) -> (u64, u64) {
        self.within(self.resident_threads / self.shares, threads)
    }

    /// The fewer slots a thread serves, the more of the time goes to launching blocks.
    pub(super) fn narrow_threads(packets: u64, slots: u64) -> u32 {
        (packets / (16 * slots)).min(256).next_power_of_two() as u32
    }

    /// A GPU's narrowest block has two warps, and so has the host's.
    pub(super) fn warp_threads(&self) -> u64 {
        (self.min_threads / 2).into()
    }

    /// The offsets that a bank has room for, if each has so many slots.
    pub(super) fn slot_packets(&self, slots: u64) -> u64 {
        u64::from(self.lamport_bank_packets) / slots / SPAN_GRANULE * SPAN_GRANULE
    }

    /// The most workers that fit beside a header block, and their threads: as near to `wanted` as may be.
    fn within(&self, budget: u32, wanted: u32) -> (u64, u64) {
        let widest = 1 << (budget / 2).max(1).ilog2();
        let threads = wanted.min(widest).clamp(self.min_threads, self.max_threads);
        (((budget / threads).max(2) - 1).min(TRTAR_MAX_WORKERS).into(), threads.into())
    }
}

/// The least that `parts` can each take of `whole`, and how few of them then cover it.
pub(super) fn deal(whole: u64, parts: u64) -> (u64, u64) {
    let each = whole.div_ceil(parts).max(1);
    (each, whole.div_ceil(each).max(1))
}

pub(crate) fn schedule(limits: &LaunchLimits, algorithm: Algorithm, bytes: u64) -> Schedule {
    let world_size = u64::from(limits.world_size);
    let shards = if algorithm == Algorithm::OneShot { 1 } else { world_size };
    let shard = bytes.div_ceil(PACKET_BYTES as u64).div_ceil(shards);
    let slots = if algorithm == Algorithm::OneShot { world_size } else { 2 * world_size };
    let slot_packets = limits.slot_packets(slots);
    match algorithm {
        Algorithm::Staged => staged(limits, shard),
        _ => short_lamport(limits, shard, slots, slot_packets)
            .unwrap_or_else(|| long_lamport(limits, shard, shards, slot_packets)),
    }
}

/// One round of at most two passes, in narrow blocks that spread over many multiprocessors.
fn short_lamport(
    limits: &LaunchLimits,
    shard: u64,
    slots: u64,
    slot_packets: u64,
) -> Option<Schedule> {
    let (workers, threads) = limits.short(LaunchLimits::narrow_threads(shard, slots));
    let (passes, workers) = deal(shard.div_ceil(threads), workers);
    let span = if passes == 1 { workers * threads } else { shard.next_multiple_of(SPAN_GRANULE) };
    (passes <= 2 && span <= slot_packets)
        .then_some(Schedule { early_trigger: true, ..Schedule::new(workers, threads, span, 1) })
}

/// In the widest blocks, since each block pays for a fence, here or in a direct call.
fn long_lamport(limits: &LaunchLimits, shard: u64, shards: u64, slot_packets: u64) -> Schedule {
    let (workers, threads) = limits.long(limits.max_threads);
    let (_, workers) = deal(shard.div_ceil(threads), workers);
    // The Lamport buffer is written twice, so half as much of it stays in L2.
    let streaming =
        (workers * threads * (PACKETS_A_ROUND / 2).div_ceil(shards)).max(LEAST_LAMPORT_SPAN);
    // Up to two rounds need no fence, so a call that is short enough uses the whole bank.
    let max_span = match streaming.next_multiple_of(SPAN_GRANULE) {
        span if shard > 2 * slot_packets => span.min(slot_packets),
        _ => slot_packets,
    };
    let rounds = shard.div_ceil(max_span).max(1);
    Schedule::new(workers, threads, shard.div_ceil(rounds).next_multiple_of(SPAN_GRANULE), rounds)
}

/// Each worker has a tile of the span to itself. Two share a multiprocessor, so that one moves data
/// while the other is at a barrier.
fn staged(limits: &LaunchLimits, shard: u64) -> Schedule {
    let (workers, threads) = limits.long(limits.max_threads / 2);
    let place = u64::from(limits.stage_place_packets) / TILE_GRANULE;
    let granules = shard.div_ceil(TILE_GRANULE).max(1);
    let workers = workers.min(granules).min(place);

    let streaming =
        PACKETS_A_ROUND.div_ceil(limits.world_size.into()) * threads.div_ceil(TILE_GRANULE);
    // A second round costs a barrier more, which a tile of twice the size does not.
    let max_tile = if granules <= 2 * streaming * workers { 2 * streaming } else { streaming };
    let rounds = granules.div_ceil(workers * max_tile.min(place / workers));
    let (tile, workers) = deal(granules.div_ceil(rounds), workers);
    Schedule::new(workers, threads, workers * tile * TILE_GRANULE, rounds)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::layout::Layout;

    pub fn all_limits() -> impl Iterator<Item = LaunchLimits> {
        let devices =
            [(12, 1, 2, 2), (2048, 8, 1024, 64), (16896, 8, 1024, 64), (67584, 2, 1024, 64)];
        let groups = (1..=8).flat_map(|ranks| [(ranks, 1 << 20), (ranks, 64 << 20)]);
        groups.flat_map(move |(world_size, workspace)| {
            let layout = Layout::new(workspace, world_size as usize).unwrap();
            devices.map(|(resident_threads, shares, max_threads, min_threads)| LaunchLimits {
                world_size,
                resident_threads,
                shares,
                max_threads,
                min_threads,
                lamport_bank_packets: layout.lamport_bank_packets(),
                stage_place_packets: layout.stage_place_packets(),
            })
        })
    }

    pub fn check_residency(
        limits: &LaunchLimits,
        Schedule { grid, early_trigger, .. }: &Schedule,
        case: &str,
    ) {
        assert!((1..=TRTAR_MAX_WORKERS).contains(&(grid.blocks - 1)), "{case}");
        let calls = if *early_trigger { limits.shares } else { 1 };
        assert!(calls * grid.blocks * grid.threads <= limits.resident_threads, "{case}");
    }

    #[test]
    fn every_schedule_covers_its_tensor_within_the_workspace_and_the_share() {
        let sizes = (0..40).flat_map(|power| [(1u64 << power) - 1, 1 << power, 3 << power]);
        let sizes: Vec<_> = sizes.collect();
        for limits in all_limits() {
            for algorithm in Algorithm::ALL {
                sizes.iter().for_each(|&bytes| check(&limits, algorithm, bytes));
            }
        }
    }

    fn check(limits: &LaunchLimits, algorithm: Algorithm, bytes: u64) {
        let schedule @ Schedule { grid, span, rounds, .. } = schedule(limits, algorithm, bytes);
        let case = format!("{algorithm:?} of {bytes} on {limits:?}: {grid:?} {span} x {rounds}");
        let (world_size, workers) = (limits.world_size, grid.blocks - 1);
        let shards = if algorithm == Algorithm::OneShot { 1 } else { world_size };
        assert!(u64::from(span * shards) * u64::from(rounds) * 16 >= bytes, "{case}");
        check_residency(limits, &schedule, &case);
        let (needed, available) = match algorithm {
            Algorithm::Staged => (span, limits.stage_place_packets),
            Algorithm::OneShot => {
                (span.next_multiple_of(32) * world_size, limits.lamport_bank_packets)
            }
            _ => (span.next_multiple_of(32) * 2 * world_size, limits.lamport_bank_packets),
        };
        assert!(needed <= available, "{case}");
        assert!(
            algorithm != Algorithm::Staged || span % (workers * TRTAR_TILE_GRANULE) == 0,
            "{case}"
        );
    }
}
