//! The grid and the rounds of a fused norm, whose blocks take whole rows.

use super::schedule::{LaunchLimits, PACKETS_A_ROUND, Schedule, deal};
use super::thresholds::Algorithm;
use crate::abi::{TRTAR_CHUNK_PACKETS, TRTAR_MAX_SPREAD_CHUNKS};

const LANES: u64 = TRTAR_CHUNK_PACKETS as u64;
/// More blocks than this allows would outgrow a multiprocessor's shared memory.
const LEAST_TILE_THREADS: u64 = 128;

/// A kernel family of the fused norm. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NormForm {
    /// One-shot, with each row spread over many blocks.
    Spread,
    OneShot,
    TwoShot,
    Staged,
}

impl NormForm {
    pub const ALL: [Self; 4] = [Self::Spread, Self::OneShot, Self::TwoShot, Self::Staged];
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub count: u64,
    /// Of each.
    pub chunks: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub form: NormForm,
    pub schedule: Schedule,
    pub tile_rows: u32,
}

/// A row that is too long for a small workspace's Lamport buffer takes the next form that holds it. Staging
/// holds any.
pub(crate) fn tiling(limits: &LaunchLimits, algorithm: Algorithm, rows: Rows) -> Tiling {
    // Calls on no rows agree whatever their row length, and so must take the same form.
    let rows = if rows.count == 0 { Rows { count: 1, chunks: 1 } } else { rows };
    let holding = |form| (most_rows(limits, form, rows, 1) > 0).then(|| tiles(limits, form, rows));
    let one_shot = || spread(limits, rows).or_else(|| holding(NormForm::OneShot));
    let by_lamport = match algorithm {
        Algorithm::OneShot => one_shot().or_else(|| holding(NormForm::TwoShot)),
        Algorithm::TwoShot | Algorithm::Ring => holding(NormForm::TwoShot),
        Algorithm::Staged => None,
    };
    by_lamport.unwrap_or_else(|| tiles(limits, NormForm::Staged, rows))
}

/// A warp for each chunk, in the narrow blocks of a short all-reduce.
fn spread(limits: &LaunchLimits, rows: Rows) -> Option<Tiling> {
    let (chunks, slots) = (rows.count * rows.chunks, u64::from(limits.world_size));
    // Measured: trading the squares pays only where a few blocks would each have much Lamport buffer.
    if rows.count > 2 || rows.chunks * slots <= 64 {
        return None;
    }
    let (most, threads) = limits.short(LaunchLimits::narrow_threads(chunks * LANES, slots));
    let warps = threads / limits.warp_threads();
    let workers = chunks.div_ceil(warps);
    let span = workers * warps * LANES;
    let fits = chunks <= TRTAR_MAX_SPREAD_CHUNKS.into() && span <= limits.slot_packets(slots);
    (fits && workers <= most).then(|| {
        let schedule = Schedule { early_trigger: true, ..Schedule::new(workers, threads, span, 1) };
        Tiling { form: NormForm::Spread, schedule, tile_rows: 0 }
    })
}

/// How many ranks a tile's chunks are dealt to, and the chunks that a round has room for.
fn room(limits: &LaunchLimits, form: NormForm) -> (u64, u64) {
    let world_size = u64::from(limits.world_size);
    match form {
        NormForm::Spread | NormForm::OneShot => (1, limits.slot_packets(world_size) / LANES),
        NormForm::TwoShot => (world_size, limits.slot_packets(2 * world_size) / LANES),
        NormForm::Staged => (world_size, u64::from(limits.stage_place_packets) / LANES),
    }
}

/// In the tile of each of so many workers.
fn most_rows(limits: &LaunchLimits, form: NormForm, rows: Rows, workers: u64) -> u64 {
    let (owners, chunks) = room(limits, form);
    chunks / workers * owners / rows.chunks
}

/// Blocks as wide as a row, so that it stays in registers.
fn tiles(limits: &LaunchLimits, form: NormForm, rows: Rows) -> Tiling {
    let (owners, room) = room(limits, form);
    let wanted =
        (rows.chunks * limits.warp_threads()).max(LEAST_TILE_THREADS).next_power_of_two() as u32;
    let short = limits.short(wanted);
    let early_trigger =
        form != NormForm::Staged && rows.count <= short.0 && short.1 == limits.long(wanted).1;
    let (workers, threads) = if early_trigger { short } else { limits.long(wanted) };
    let workers = workers.min(rows.count).min(room / rows.chunks.div_ceil(owners));

    // As in the plain all-reduce: what stays in L2, unless a little more saves a fence or a barrier.
    let most = most_rows(limits, form, rows, workers);
    let packets = if form == NormForm::Staged { PACKETS_A_ROUND } else { PACKETS_A_ROUND / 2 };
    let streaming = (packets * threads / limits.warp_threads() / rows.chunks).max(1);
    let max_tile = match form {
        NormForm::Staged if rows.count <= 2 * streaming * workers => 2 * streaming,
        NormForm::OneShot | NormForm::TwoShot if rows.count <= 2 * most * workers => most,
        _ => streaming,
    };
    let rounds = rows.count.div_ceil(workers * max_tile.min(most));
    let (tile, workers) = deal(rows.count.div_ceil(rounds), workers);
    let span = workers * (tile * rows.chunks).div_ceil(owners) * LANES;
    let schedule = Schedule { early_trigger, ..Schedule::new(workers, threads, span, rounds) };
    Tiling { form, schedule, tile_rows: tile as u32 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::select::schedule::tests::{all_limits, check_residency};

    #[test]
    fn every_tiling_covers_its_rows_within_the_workspace_and_the_share() {
        let counts = (0..24).flat_map(|power| [(1u64 << power) - 1, 1 << power, 3 << power]);
        let shapes =
            counts.flat_map(|count| [1, 3, 16, 33, 255, 256].map(|chunks| Rows { count, chunks }));
        let shapes: Vec<_> = shapes.collect();
        for limits in all_limits() {
            for algorithm in Algorithm::ALL {
                shapes.iter().for_each(|&rows| check(&limits, algorithm, rows));
            }
        }
    }

    fn check(limits: &LaunchLimits, algorithm: Algorithm, rows: Rows) {
        let tiling @ Tiling { form, schedule, tile_rows } = tiling(limits, algorithm, rows);
        let case = format!("{rows:?} on {limits:?}: {tiling:?}");
        check_residency(limits, &schedule, &case);
        let (world_size, span) = (limits.world_size, schedule.span);
        let (workers, chunks) = (schedule.grid.blocks - 1, rows.chunks as u32);
        if rows.count == 0 && rows.chunks > 1 {
            let shortest = super::tiling(limits, algorithm, Rows { chunks: 1, ..rows });
            return assert_eq!((form, schedule), (shortest.form, shortest.schedule), "{case}");
        }
        let (covered, used) = match form {
            NormForm::Spread => (span / 32 / chunks, rows.count as u32 * chunks),
            NormForm::OneShot => (workers * tile_rows, workers * tile_rows * chunks),
            _ => (workers * tile_rows, workers * (tile_rows * chunks).div_ceil(world_size)),
        };
        assert!(u64::from(covered * schedule.rounds) >= rows.count && used * 32 <= span, "{case}");
        let (needed, available) = match form {
            NormForm::Staged => (span, limits.stage_place_packets),
            NormForm::TwoShot => (span * 2 * world_size, limits.lamport_bank_packets),
            _ => (span * world_size, limits.lamport_bank_packets),
        };
        assert!(needed <= available, "{case}");
    }
}
