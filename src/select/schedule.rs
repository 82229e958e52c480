//! The grid of a launch, and the rounds in which a tensor streams through the workspace.

use super::thresholds::Algorithm;
use crate::abi::{TRTAR_MAX_WORKERS, TRTAR_SPAN_GRANULE, TRTAR_TILE_GRANULE};
use crate::layout::PACKET_BYTES;

const SPAN_GRANULE: u64 = TRTAR_SPAN_GRANULE as u64;
const TILE_GRANULE: u64 = TRTAR_TILE_GRANULE as u64;

/// Up to this many bytes over all ranks, starting early is worth more than twice the blocks.
const DEPENDENT_UP_TO: u64 = 16 << 20;
/// The packets of a tensor that a lane moves in a round of a long call. More would spread the cost
/// of the round's fence, but push the workspace out of L2.
const PACKETS_A_ROUND: u64 = 8;

/// What the group runs on, by its weakest member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fabric {
    pub world_size: u32,
    /// A rank's share of the blocks of `max_lanes` that its device holds at once.
    pub resident_blocks: u32,
    pub max_lanes: u32,
    /// Narrower blocks spread a short call over more multiprocessors.
    pub min_lanes: u32,
    pub mail_bank_packets: u32,
    pub stage_place_packets: u32,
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
    pub grid: Grid,
    pub span: u32,
    pub rounds: u32,
}

impl Schedule {
    fn new(workers: u64, lanes: u64, dependent: bool, span: u64, rounds: u64) -> Self {
        let grid = Grid { blocks: workers as u32 + 1, lanes: lanes as u32, dependent };
        Self { grid, span: span as u32, rounds: rounds as u32 }
    }

    pub fn is_one_pass(&self) -> bool {
        self.rounds == 1 && self.span == (self.grid.blocks - 1) * self.grid.lanes
    }
}

pub(crate) fn schedule(fabric: &Fabric, algorithm: Algorithm, bytes: u64) -> Schedule {
    let world_size = u64::from(fabric.world_size);
    let shards = if algorithm == Algorithm::OneShot { 1 } else { world_size };
    let shard = bytes.div_ceil(PACKET_BYTES as u64).div_ceil(shards);
    let budget = Budget { fabric, dependent: bytes * world_size <= DEPENDENT_UP_TO };
    match algorithm {
        Algorithm::Staged => staged(&budget, shard),
        Algorithm::OneShot => mailed(&budget, shard, shards, world_size),
        Algorithm::TwoShot | Algorithm::Ring => mailed(&budget, shard, shards, 2 * world_size),
    }
}

/// Blocks wait for their peers' blocks, so all must be resident at once. A dependent launch leaves
/// half of the rank's share to the next call's, which arrive while it still runs.
struct Budget<'a> {
    fabric: &'a Fabric,
    dependent: bool,
}

impl Budget<'_> {
    fn workers(&self, lanes: u64) -> u64 {
        let share = u64::from(self.fabric.resident_blocks * self.fabric.max_lanes);
        let blocks = share / lanes / if self.dependent { 2 } else { 1 };
        (blocks.max(2) - 1).min(TRTAR_MAX_WORKERS.into())
    }
}

fn mailed(budget: &Budget, shard: u64, shards: u64, boxes: u64) -> Schedule {
    let Budget { fabric, dependent } = *budget;
    let box_packets = u64::from(fabric.mail_bank_packets) / boxes / SPAN_GRANULE * SPAN_GRANULE;
    let (narrow, wide) = (u64::from(fabric.min_lanes), u64::from(fabric.max_lanes));

    // Lanes that poll many peers crowd out the very stores that they wait for. Past a point, half as
    // many lanes making two passes are faster.
    let one_pass_workers = match budget.workers(narrow) {
        workers if boxes > 8 => (workers / 4).max(1),
        workers if boxes > 2 => workers,
        workers => (workers / 2).max(1),
    };
    let workers = shard.div_ceil(narrow).max(1);
    if workers <= one_pass_workers && workers * narrow <= box_packets {
        return Schedule::new(workers, narrow, dependent, workers * narrow, 1);
    }
    let (workers, lanes) = match shard <= 2 * narrow * one_pass_workers {
        true if boxes > 2 => (one_pass_workers, narrow),
        true => ((one_pass_workers * narrow / wide).max(1), wide),
        false => (budget.workers(wide).min(shard.div_ceil(wide)), wide),
    };

    // Up to two rounds need no fence, so a call that is short enough uses the whole bank.
    let streaming = (workers * lanes * (PACKETS_A_ROUND / shards).max(2)).max(box_packets / 8);
    let max_span = match streaming.next_multiple_of(SPAN_GRANULE) {
        span if shard > 2 * box_packets => span.min(box_packets),
        _ => box_packets,
    };
    let rounds = shard.div_ceil(max_span).max(1);
    Schedule::new(
        workers,
        lanes,
        dependent,
        shard.div_ceil(rounds).next_multiple_of(SPAN_GRANULE),
        rounds,
    )
}

/// Each worker has a tile of the span to itself.
fn staged(budget: &Budget, shard: u64) -> Schedule {
    let Budget { fabric, dependent } = *budget;
    let (lanes, place) = (u64::from(fabric.max_lanes), u64::from(fabric.stage_place_packets));
    let granules = shard.div_ceil(TILE_GRANULE).max(1);
    let workers = budget.workers(lanes).min(granules).min(place / TILE_GRANULE);

    let fitting = place / TILE_GRANULE / workers;
    let streaming = PACKETS_A_ROUND.div_ceil(fabric.world_size.into());
    // A second round costs a barrier more, which a tile of twice the size does not.
    let max_tile = if granules <= 2 * streaming * workers { 2 * streaming } else { streaming };
    let rounds = granules.div_ceil(workers * max_tile.min(fitting));
    let tile = granules.div_ceil(workers * rounds);
    let workers = granules.div_ceil(tile * rounds);
    Schedule::new(workers, lanes, dependent, workers * tile * TILE_GRANULE, rounds)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::Layout;

    #[test]
    fn every_schedule_covers_its_tensor_within_the_workspace_and_the_share() {
        let sizes = (0..40).flat_map(|power| [(1u64 << power) - 1, 1 << power, 3 << power]);
        let sizes: Vec<_> = sizes.collect();
        for (world_size, workspace) in (1..=8).flat_map(|n| [(n, 1 << 20), (n, 64 << 20)]) {
            let layout = Layout::new(workspace, world_size as usize).unwrap();
            for (resident_blocks, max_lanes, min_lanes) in
                [(6, 2, 2), (14, 128, 64), (528, 128, 64)]
            {
                let (mail_bank_packets, stage_place_packets) =
                    (layout.mail_bank_packets(), layout.stage_place_packets());
                let fabric = Fabric {
                    world_size,
                    resident_blocks,
                    max_lanes,
                    min_lanes,
                    mail_bank_packets,
                    stage_place_packets,
                };
                for algorithm in Algorithm::ALL {
                    sizes.iter().for_each(|&bytes| check(&fabric, algorithm, bytes));
                }
            }
        }
    }

    fn check(fabric: &Fabric, algorithm: Algorithm, bytes: u64) {
        let Schedule { grid, span, rounds } = schedule(fabric, algorithm, bytes);
        let case = format!("{algorithm:?} of {bytes} on {fabric:?}: {grid:?} {span} x {rounds}");
        let (world_size, workers) = (fabric.world_size, grid.blocks - 1);
        let shards = if algorithm == Algorithm::OneShot { 1 } else { world_size };
        assert!(u64::from(span * shards) * u64::from(rounds) * 16 >= bytes, "{case}");
        assert!((1..=TRTAR_MAX_WORKERS).contains(&workers), "{case}");
        let grids = if grid.dependent { 2 } else { 1 };
        assert!(
            grids * grid.blocks * grid.lanes <= fabric.resident_blocks * fabric.max_lanes,
            "{case}"
        );
        let (needed, available) = match algorithm {
            Algorithm::Staged => (span, fabric.stage_place_packets),
            Algorithm::OneShot => {
                (span.next_multiple_of(32) * world_size, fabric.mail_bank_packets)
            }
            _ => (span.next_multiple_of(32) * 2 * world_size, fabric.mail_bank_packets),
        };
        assert!(needed <= available, "{case}");
        assert!(
            algorithm != Algorithm::Staged || span % (workers * TRTAR_TILE_GRANULE) == 0,
            "{case}"
        );
    }
}
