//! The grid and the rounds of a fused call, whose blocks take whole rows.

use super::schedule::{Footprint, LaunchLimits, PACKETS_A_ROUND, Schedule, split_evenly};
use super::thresholds::Algorithm;
use crate::abi::{TRTAR_CHUNK_PACKETS, TRTAR_MAX_SPREAD_CHUNKS, trtar_fused_args};
use crate::kernels::{FUSED_ONESHOT, FUSED_SHORT, FUSED_STAGED, FUSED_TWOSHOT, Family, ONESHOT};

const LANES: u64 = TRTAR_CHUNK_PACKETS as u64;
/// Narrower blocks would put so many on a multiprocessor that their shared memory would not fit.
const LEAST_TILE_THREADS: u64 = 128;

/// A kernel family of the fused calls. All give the same bits.
type Form = &'static Family<trtar_fused_args>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub count: u64,
    /// The chunks in each row. A chunk is the 32 packets that a warp takes at once.
    pub chunks: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    pub form: Form,
    pub schedule: Schedule,
    pub tile_rows: u32,
}

/// The fused form that matches an all-reduce algorithm. If a small workspace cannot hold one
/// row in that form, one-shot gives way to two-shot, and two-shot to staging, which holds any row.
pub(crate) fn tiling(limits: &LaunchLimits, algorithm: Algorithm, rows: Rows) -> Tiling {
    // The header of an empty call does not hold its row length. Ranks that differ in it pass the
    // check, so they must still choose the same form.
    let rows = if rows.count == 0 { Rows { count: 1, chunks: 1 } } else { rows };
    let holding = |form| (most_rows(limits, form, rows, 1) > 0).then(|| tiles(limits, form, rows));
    let one_shot = || short(limits, rows).or_else(|| holding(&FUSED_ONESHOT));
    let mut by_lamport = (algorithm == &ONESHOT).then(one_shot).flatten();
    if !algorithm.is_staged() {
        by_lamport = by_lamport.or_else(|| holding(&FUSED_TWOSHOT));
    }
    by_lamport.unwrap_or_else(|| tiles(limits, &FUSED_STAGED, rows))
}

/// One-shot with a warp for each chunk, if the call is short enough for that.
fn short(limits: &LaunchLimits, rows: Rows) -> Option<Tiling> {
    let Footprint { slots, max_span, .. } = limits.footprint(&FUSED_SHORT);
    let chunks = rows.count * rows.chunks;
    let in_blocks_of = |wanted, is_spread: bool| {
        let (most, threads) = limits.short(wanted);
        let warps = threads / limits.warp_threads();
        let (workers, fits) = match is_spread {
            true => (chunks.div_ceil(warps), chunks <= TRTAR_MAX_SPREAD_CHUNKS.into()),
            false => (rows.count, rows.chunks <= warps),
        };
        let span = workers * warps * LANES;
        let schedule = Schedule { early_trigger: true, ..Schedule::new(workers, threads, span, 1) };
        let tiling = Tiling { form: &FUSED_SHORT, schedule, tile_rows: (!is_spread).into() };
        (fits && span <= max_span && workers <= most).then_some(tiling)
    };
    // The blocks of a spread row must exchange their partials through L2. As measured, that pays only
    // for a few rows, each of which would leave a single block with many slots to poll.
    let pays = rows.count <= 8 && rows.chunks * slots > 64;
    let spread = || in_blocks_of(LaunchLimits::narrow_threads(chunks * LANES, slots), true);
    pays.then(spread).flatten().or_else(|| in_blocks_of(row_threads(limits, rows), false))
}

/// A block is as wide as a row, so that the row stays in registers between the sum and the norm.
fn row_threads(limits: &LaunchLimits, rows: Rows) -> u32 {
    (rows.chunks * limits.warp_threads()).max(LEAST_TILE_THREADS).next_power_of_two() as u32
}

/// The most rows that a tile has room for, if there are so many workers.
fn most_rows(limits: &LaunchLimits, form: Form, rows: Rows, workers: u64) -> u64 {
    let Footprint { shards, max_span, .. } = limits.footprint(form);
    max_span / LANES / workers * shards / rows.chunks
}

/// Each worker takes a tile of whole rows.
fn tiles(limits: &LaunchLimits, form: Form, rows: Rows) -> Tiling {
    let Footprint { shards: owners, max_span, .. } = limits.footprint(form);
    let wanted = row_threads(limits, rows);
    let short = limits.short(wanted);
    let early_trigger =
        !form.is_staged() && rows.count <= short.0 && short.1 == limits.long(wanted).1;
    let through_host = limits.host_round().filter(|_| form.is_staged());
    let (workers, threads) = match &through_host {
        Some(round) => limits.at_most(round.workers, wanted),
        None if early_trigger => short,
        None => limits.long(wanted),
    };
    let workers = workers.min(rows.count).min(max_span / LANES / rows.chunks.div_ceil(owners));

    // As in the plain all-reduce, a round moves what stays in L2. But a larger tile is better if it
    // lets a staged call end in one round, or a Lamport call in two, which need no fence.
    let most = most_rows(limits, form, rows, workers);
    let packets = if form.is_staged() { PACKETS_A_ROUND } else { PACKETS_A_ROUND / 2 };
    let streaming = (packets * threads / limits.warp_threads() / rows.chunks).max(1);
    let max_tile = match (through_host, form.is_staged()) {
        (Some(round), _) => (round.span * owners / LANES).div_ceil(rows.chunks * workers),
        (None, true) if rows.count <= 2 * streaming * workers => 2 * streaming,
        (None, false) if rows.count <= 2 * most * workers => most,
        _ => streaming,
    };
    let rounds = rows.count.div_ceil(workers * max_tile.min(most));
    let (tile, workers) = split_evenly(rows.count.div_ceil(rounds), workers);
    let span = workers * (tile * rows.chunks).div_ceil(owners) * LANES;
    let schedule = Schedule { early_trigger, ..Schedule::new(workers, threads, span, rounds) };
    Tiling { form, schedule, tile_rows: tile as u32 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::select::schedule::tests::{ALGORITHMS, all_limits_and_budgets, check_residency};

    #[test]
    fn every_tiling_covers_its_rows_within_the_workspace_and_the_share() {
        let counts = (0..24).flat_map(|power| [(1u64 << power) - 1, 1 << power, 3 << power]);
        let shapes =
            counts.flat_map(|count| [1, 3, 16, 33, 255, 256].map(|chunks| Rows { count, chunks }));
        let shapes: Vec<_> = shapes.collect();
        for limits in all_limits_and_budgets() {
            for algorithm in ALGORITHMS {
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
            _ if form == &FUSED_SHORT && tile_rows == 0 => {
                (span / 32 / chunks, rows.count as u32 * chunks)
            }
            _ if form == &FUSED_SHORT => (workers, workers * chunks),
            _ if form == &FUSED_ONESHOT => (workers * tile_rows, workers * tile_rows * chunks),
            _ => (workers * tile_rows, workers * (tile_rows * chunks).div_ceil(world_size)),
        };
        assert!(u64::from(covered * schedule.rounds) >= rows.count && used * 32 <= span, "{case}");
        let (needed, available) = match form {
            _ if form == &FUSED_STAGED => (span, limits.stage_place_packets),
            _ if form == &FUSED_TWOSHOT => (span * 2 * world_size, limits.lamport_bank_packets),
            _ => (span * world_size, limits.lamport_bank_packets),
        };
        assert!(needed <= available, "{case}");
    }
}
