//! The grid of a launch, and the rounds in which a tensor streams through the workspace.

use super::budget::{Budget, HostRound};
use super::codec::CodedForm;
use crate::abi::{TRTAR_CODEC_PACKETS, TRTAR_CODEC_PLANES, TRTAR_SPAN_GRANULE, TRTAR_TILE_GRANULE};
use crate::kernels::Family;
use crate::layout::PACKET_BYTES;

const SPAN_GRANULE: u64 = TRTAR_SPAN_GRANULE as u64;
const TILE_GRANULE: u64 = TRTAR_TILE_GRANULE as u64;

/// How many packets of the tensor a thread moves in each round of a long call. More would spread
/// the cost of the round's fence further, but would push the workspace out of L2.
pub(super) const PACKETS_A_ROUND: u64 = 8;
/// In packets. A shorter round would take less time than the fence that follows it.
const LEAST_LAMPORT_SPAN: u64 = 32 << 10;

/// The limits that every rank's launches keep to. Each is the least that any rank has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchLimits {
    pub world_size: u32,
    /// A rank's share of the threads that its device holds at once.
    pub resident_threads: u32,
    /// Into how many such shares the device is divided, for ranks that share it.
    pub shares: u32,
    pub max_threads: u32,
    pub min_threads: u32,
    pub lamport_bank_packets: u32,
    pub stage_place_packets: u32,
    pub budget: Budget,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub pdl: Pdl,
}

/// When to use programmatic dependent launch, under which a kernel may start while its predecessor
/// in the stream still runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pdl {
    Never,
    /// Not behind a kernel that is known to do without it. Such a kernel triggers only by ending,
    /// so nothing overlaps, and the PDL wait takes 0.1 to 0.5 µs longer than a plain launch.
    IfUseful,
    Always,
}

impl Grid {
    pub const SMALLEST: Self = Self { blocks: 1, threads: 2, pdl: Pdl::Never };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    pub grid: Grid,
    /// The packets of a shard that one round covers.
    pub span: u32,
    pub rounds: u32,
    /// Whether the kernel triggers its dependent launch (PDL) at its start, so that the next
    /// kernel's blocks may become resident while this one still waits for its peers.
    pub early_trigger: bool,
    /// A product's block takes more registers and shared memory than another of its threads.
    pub is_product: bool,
}

impl Schedule {
    /// The grid has one block more than the workers, which checks the headers.
    pub(super) fn new(workers: u64, threads: u64, span: u64, rounds: u64) -> Self {
        let grid = Grid { blocks: workers as u32 + 1, threads: threads as u32, pdl: Pdl::Always };
        Self {
            grid,
            span: span as u32,
            rounds: rounds as u32,
            early_trigger: false,
            is_product: false,
        }
    }

    /// For a kernel that waits for no peer.
    pub fn local(grid: Grid) -> Self {
        Self { grid, ..Self::new(0, 0, 0, 1) }
    }

    /// The path without loops does not stream its tensors past L2, so it is for short calls only.
    pub fn is_one_pass(&self) -> bool {
        self.early_trigger
            && self.rounds == 1
            && self.span == (self.grid.blocks - 1) * self.grid.threads
    }
}

#[derive(Clone, Copy)]
pub(super) struct Footprint {
    /// The parts into which the tensor is cut. A round covers one span of each.
    pub shards: u64,
    /// The Lamport slots at each offset of the span.
    pub slots: u64,
    /// The longest span, in packets, that the workspace has room for.
    pub max_span: u64,
}

/// A block waits for the peers' blocks, so all blocks of a call must be resident at once, whichever
/// rank launches first. `long` and `short` give the most workers that allows, and their threads.
impl LaunchLimits {
    /// A long call takes the rank's whole share, or as much of it as fills the link.
    pub(super) fn long(&self, threads: u32) -> (u64, u64) {
        let (workers, threads) = self.within(self.resident_threads, threads);
        (workers.min(self.budget.link_workers(threads)), threads)
    }

    /// So many workers, if the rank's share has a multiprocessor for each. Narrow blocks spread out,
    /// and would otherwise leave none empty for a kernel that needs a whole one.
    pub(super) fn at_most(&self, workers: u64, threads: u32) -> (u64, u64) {
        let (most, threads) = self.within(self.resident_threads, threads);
        let multiprocessors = (self.resident_threads / self.max_threads).max(2);
        (workers.min(most).min(u64::from(multiprocessors) - 1), threads)
    }

    /// A short call triggers the next launch early. So it must still fit when every other rank on
    /// the device has launched it, and has launched a long call behind it.
    pub(super) fn short(&self, threads: u32) -> (u64, u64) {
        self.within(self.resident_threads / self.shares, threads)
    }

    /// The block width for a short call. Each block costs a launch and two atomics, which speaks for
    /// wide ones. But a multiprocessor's stores and polls queue behind each other, so the more slots
    /// a thread has, the narrower the block. The constants are measured on an H200.
    pub(super) fn narrow_threads(packets: u64, slots: u64) -> u32 {
        ((packets / 16).max(512) / slots).min(256).next_power_of_two() as u32
    }

    /// The threads of a warp. The narrowest block has two warps, on a GPU and on the host device.
    pub(super) fn warp_threads(&self) -> u64 {
        (self.min_threads / 2).into()
    }

    /// What an algorithm's constants in C++ mean for this group.
    pub(super) fn footprint<Args>(&self, algorithm: &Family<Args>) -> Footprint {
        let (declared, world_size) = (algorithm.unit.descriptor, u64::from(self.world_size));
        let slots = u64::from(declared.slots_per_rank) * world_size;
        let max_span = match u64::from(self.lamport_bank_packets).checked_div(slots) {
            Some(packets) => packets / SPAN_GRANULE * SPAN_GRANULE,
            None => self.stage_place_packets.into(),
        };
        Footprint { shards: if declared.sharded { world_size } else { 1 }, slots, max_span }
    }

    /// The most workers that fit in `room` threads beside the block that checks headers, and
    /// their width, which is as near to `wanted` as the device allows.
    fn within(&self, room: u32, wanted: u32) -> (u64, u64) {
        let widest = 1 << (room / 2).max(1).ilog2();
        let threads = wanted.min(widest).clamp(self.min_threads, self.max_threads);
        (u64::from((room / threads).max(2) - 1).min(self.budget.max_workers()), threads.into())
    }
}

/// Splits `whole` over at most `parts`. Gives the size of a part, and how many parts that needs.
pub(super) fn split_evenly(whole: u64, parts: u64) -> (u64, u64) {
    let each = whole.div_ceil(parts).max(1);
    (each, whole.div_ceil(each).max(1))
}

pub(crate) fn schedule<Args>(
    limits: &LaunchLimits,
    algorithm: &Family<Args>,
    bytes: u64,
) -> Schedule {
    let footprint = limits.footprint(algorithm);
    let shard = bytes.div_ceil(PACKET_BYTES as u64).div_ceil(footprint.shards);
    if algorithm.is_staged() {
        return staged(limits, shard, 1);
    }
    short_lamport(limits, shard, footprint)
        .unwrap_or_else(|| long_lamport(limits, shard, footprint))
}

/// For an algorithm with a codec. Its thread has one group of two or three packets in flight,
/// which is about half of what a plain one has, so twice the threads fill a link between GPUs.
pub(crate) fn coded_schedule(limits: &LaunchLimits, form: CodedForm, bytes: u64) -> Schedule {
    let link_threads = limits.budget.link_threads.map(|threads| 2 * threads);
    // The pairwise form has a span of sums in each place, behind that of the terms.
    let room = limits.stage_place_packets / if form == CodedForm::Pairwise { 2 } else { 1 };
    let limits = LaunchLimits {
        stage_place_packets: room / TRTAR_CODEC_PLANES * TRTAR_CODEC_PACKETS,
        budget: Budget { link_threads, ..limits.budget },
        ..*limits
    };
    let shard = bytes.div_ceil(PACKET_BYTES as u64).div_ceil(limits.world_size.into());
    staged(&limits, shard, TRTAR_CODEC_PACKETS.into())
}

/// A short call is one round in which a thread takes at most two packets. It is bound by latency,
/// so it uses narrow blocks, which spread over many multiprocessors.
fn short_lamport(limits: &LaunchLimits, shard: u64, footprint: Footprint) -> Option<Schedule> {
    let Footprint { shards, slots, max_span } = footprint;
    if limits.budget.fills_link(shard * shards) {
        return None;
    }
    let (workers, threads) = limits.short(LaunchLimits::narrow_threads(shard, slots));
    let (passes, workers) = split_evenly(shard.div_ceil(threads), workers);
    let span = if passes == 1 { workers * threads } else { shard.next_multiple_of(SPAN_GRANULE) };
    (passes <= 2 && span <= max_span)
        .then_some(Schedule { early_trigger: true, ..Schedule::new(workers, threads, span, 1) })
}

/// A long call uses the widest blocks, because every block pays for a fence between rounds, as it
/// does at the end of a direct call.
fn long_lamport(limits: &LaunchLimits, shard: u64, footprint: Footprint) -> Schedule {
    let Footprint { shards, max_span: whole_bank, .. } = footprint;
    let (workers, threads) = limits.long(limits.max_threads);
    let (_, workers) = split_evenly(shard.div_ceil(threads), workers);
    // A Lamport slot is written twice, once with data and once with the sentinel, so a round moves
    // half as many packets for the same use of L2.
    let streaming =
        (workers * threads * (PACKETS_A_ROUND / 2).div_ceil(shards)).max(LEAST_LAMPORT_SPAN);
    // Up to two rounds need no fence, so a call that is short enough uses the whole bank.
    let max_span = match streaming.next_multiple_of(SPAN_GRANULE) {
        span if shard > 2 * whole_bank => span.min(whole_bank),
        _ => whole_bank,
    };
    let rounds = shard.div_ceil(max_span).max(1);
    let span = shard.div_ceil(rounds).next_multiple_of(SPAN_GRANULE);
    let (workers, threads) = limits.trim_lamport(workers, threads, span);
    Schedule::new(workers, threads, span, rounds)
}

/// Each worker has a tile of the span to itself. A thread takes `together` consecutive packets.
fn staged(limits: &LaunchLimits, shard: u64, together: u64) -> Schedule {
    let (workers, threads, max_tile) = match limits.host_round() {
        Some(HostRound { workers: wanted, threads: width, span }) => {
            let (workers, threads) = limits.at_most(wanted, width);
            // A codec sends half to three quarters of the bytes, so its round may be longer.
            (workers, threads, (span * together.min(2) / TILE_GRANULE).div_ceil(workers))
        }
        None => round_between_gpus(limits, shard, together),
    };
    let place = u64::from(limits.stage_place_packets) / TILE_GRANULE;
    let granules = shard.div_ceil(TILE_GRANULE).max(1);
    let workers = workers.min(granules).min(place);
    let rounds = granules.div_ceil(workers * max_tile.min(place / workers));
    let (tile, workers) = split_evenly(granules.div_ceil(rounds), workers);
    Schedule::new(workers, threads, workers * tile * TILE_GRANULE, rounds)
}

/// The workers, their threads, and the most granules in a tile. Blocks are half as wide as they may
/// be, so that two share a multiprocessor, and one moves data while the other waits at a barrier.
fn round_between_gpus(limits: &LaunchLimits, shard: u64, together: u64) -> (u64, u64, u64) {
    let (workers, threads) = limits.long(limits.max_threads / 2);
    let workers = limits.trim_staged(workers, threads, together, shard);
    let streaming = PACKETS_A_ROUND.div_ceil(limits.world_size.into()).max(together)
        * threads.div_ceil(TILE_GRANULE);
    // A second round costs one more barrier. If a tile of twice the size avoids that round, take it.
    let fits_twice = shard <= 2 * streaming * workers * TILE_GRANULE;
    (workers, threads, if fits_twice { 2 * streaming } else { streaming })
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::abi::TRTAR_MAX_WORKERS;
    use crate::kernels::{ONESHOT, PAIRWISE, RING, STAGED, TWOSHOT};
    use crate::layout::Layout;
    use crate::select::thresholds::Algorithm;

    pub static ALGORITHMS: [Algorithm; 5] = [&ONESHOT, &TWOSHOT, &STAGED, &PAIRWISE, &RING];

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
                budget: Budget::default(),
            })
        })
    }

    /// `all_limits` with no budget, with the smallest cap, with a link, with both, and through shm.
    pub fn all_limits_and_budgets() -> impl Iterator<Item = LaunchLimits> {
        let budgets = [
            (None, None, None),
            (Some(2), None, None),
            (None, Some(19709), None),
            (Some(9), Some(4721), None),
            (None, Some(4721), Some(1)),
        ]
        .map(|(max_blocks, link_threads, ranks_on_host_link)| Budget {
            max_blocks,
            link_threads,
            ranks_on_host_link,
        });
        all_limits().flat_map(move |limits| budgets.map(|budget| LaunchLimits { budget, ..limits }))
    }

    pub fn check_residency(
        limits: &LaunchLimits,
        Schedule { grid, early_trigger, .. }: &Schedule,
        case: &str,
    ) {
        assert!((1..=TRTAR_MAX_WORKERS).contains(&(grid.blocks - 1)), "{case}");
        assert!(limits.budget.max_blocks.is_none_or(|cap| grid.blocks as usize <= cap), "{case}");
        let calls = if *early_trigger { limits.shares } else { 1 };
        assert!(calls * grid.blocks * grid.threads <= limits.resident_threads, "{case}");
    }

    #[test]
    fn every_schedule_covers_its_tensor_within_the_workspace_and_the_share() {
        let sizes = (0..40).flat_map(|power| [(1u64 << power) - 1, 1 << power, 3 << power]);
        let sizes: Vec<_> = sizes.collect();
        for limits in all_limits_and_budgets() {
            for algorithm in ALGORITHMS {
                sizes.iter().for_each(|&bytes| check(&limits, algorithm, bytes));
            }
        }
    }

    #[test]
    fn a_coded_schedule_leaves_room_for_groups_that_escape() {
        let forms = [(CodedForm::Staged, 1), (CodedForm::Pairwise, 2)];
        let cases = |limits| (0..40).flat_map(move |power| forms.map(|it| (limits, power, it)));
        for (limits, power, (form, spans)) in all_limits_and_budgets().flat_map(cases) {
            let schedule @ Schedule { grid, span, rounds, .. } =
                coded_schedule(&limits, form, 3 << power);
            let case = format!("{schedule:?} on {limits:?}");
            check_residency(&limits, &schedule, &case);
            assert!(
                u64::from(span * limits.world_size) * u64::from(rounds) * 16 >= 3 << power,
                "{case}"
            );
            assert!(spans * span / 4 * 5 <= limits.stage_place_packets, "{case}");
            assert!(span % ((grid.blocks - 1) * TRTAR_TILE_GRANULE) == 0, "{case}");
        }
    }

    fn check(limits: &LaunchLimits, algorithm: Algorithm, bytes: u64) {
        let schedule @ Schedule { grid, span, rounds, .. } = schedule(limits, algorithm, bytes);
        let case = format!("{algorithm:?} of {bytes} on {limits:?}: {grid:?} {span} x {rounds}");
        let (world_size, workers) = (limits.world_size, grid.blocks - 1);
        let shards = if algorithm == &ONESHOT { 1 } else { world_size };
        assert!(u64::from(span * shards) * u64::from(rounds) * 16 >= bytes, "{case}");
        check_residency(limits, &schedule, &case);
        if algorithm == &STAGED {
            assert!(span <= limits.stage_place_packets, "{case}");
            assert!(span % (workers * TRTAR_TILE_GRANULE) == 0, "{case}");
        } else {
            let slots = if algorithm == &ONESHOT { world_size } else { 2 * world_size };
            assert!(span.next_multiple_of(32) * slots <= limits.lamport_bank_packets, "{case}");
        }
    }
}
