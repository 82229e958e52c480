//! The grid and the rounds of an execution plan.
//!
//! A plan treats all columns of its chunks alike. So copies of its blocks run side by side, each on
//! a slice of the columns, and rounds of slices stream through the workspace.

use super::budget::Budget;
use super::schedule::{LaunchLimits, Schedule};
use crate::abi::TRTAR_SPAN_GRANULE;
use crate::error::{Result, bail, error};
use crate::layout::stage_places;

/// What one copy of a plan needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Replica {
    pub blocks: u64,
    pub staged_chunks: u64,
    pub slots: u64,
}

/// Gives the schedule, and the columns in one replica's slice. The span is all their slices
/// together.
pub(crate) fn replicate(
    limits: &LaunchLimits,
    replica: Replica,
    columns: u32,
) -> Result<(Schedule, u32)> {
    if replica.blocks > limits.budget.max_workers() {
        bail!(
            InvalidArgument,
            "the plan has {} blocks, and one more checks the headers: raise max_blocks \
             (TRTAR_MAX_BLOCKS) to {}",
            replica.blocks,
            replica.blocks + 1
        );
    }
    // A plan's blocks may copy locally or wait for each other, so their threads do not tell how
    // many bytes are in flight on the link.
    let limits = LaunchLimits { budget: Budget { link_threads: None, ..limits.budget }, ..*limits };
    let staging =
        u64::from(limits.stage_place_packets) * stage_places(limits.world_size as usize) as u64;
    let room =
        [(staging, replica.staged_chunks), (limits.lamport_bank_packets.into(), replica.slots)];
    let most_span = room
        .iter()
        .filter_map(|(packets, chunks)| packets.checked_div(*chunks))
        .min()
        .unwrap_or(1 << 30);
    if most_span == 0 {
        bail!(
            InvalidArgument,
            "the plan has more chunks than the workspace holds: raise workspace_bytes"
        );
    }
    let columns = u64::from(columns.max(1));
    // Every block of a plan that stages pays for fences, so such a plan prefers few, wide blocks.
    // The narrowest has 128 threads, for the reason given at `LEAST_TILE_THREADS`.
    let widths =
        [1024, 512, 256, 128].into_iter().skip(if replica.staged_chunks > 0 { 0 } else { 2 });
    let fitting = widths.map(|threads| limits.long(threads)).find(|it| it.0 >= replica.blocks);
    // The host device's blocks are fibers or CPU threads, of which any number can run at once.
    let on_host =
        (limits.warp_threads() == 1).then_some((replica.blocks, limits.max_threads.into()));
    let (workers, threads) = fitting.or(on_host).ok_or_else(|| {
        error!(
            InvalidArgument,
            "the plan's {} blocks do not fit a rank's share of the GPU", replica.blocks
        )
    })?;

    let replicas = columns.min(most_span).div_ceil(threads).min(workers / replica.blocks);
    let granule = Some(TRTAR_SPAN_GRANULE.into())
        .filter(|&it| most_span / replicas >= it && threads >= it)
        .unwrap_or(1);
    let rounds = columns.div_ceil(replicas * (most_span / replicas / granule * granule));
    let slice = columns.div_ceil(rounds * replicas).next_multiple_of(granule);
    let workers = replicas * replica.blocks;
    let (short_workers, short_threads) = limits.short(threads as u32);
    let early_trigger = rounds == 1 && workers <= short_workers && threads == short_threads;
    Ok((
        Schedule { early_trigger, ..Schedule::new(workers, threads, replicas * slice, rounds) },
        slice as u32,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::select::schedule::tests::{all_limits_and_budgets, check_residency};

    #[test]
    fn replicas_cover_every_column_within_the_workspace_and_the_share() {
        let shapes = [(1, 0, 0), (2, 0, 4), (4, 32, 0), (8, 6, 112), (3, 4000, 8000)];
        for limits in all_limits_and_budgets() {
            for (blocks, staged_chunks, slots) in shapes {
                for columns in (0..30).flat_map(|power| [(1u32 << power) - 1, 1 << power]) {
                    let replica = Replica { blocks, staged_chunks, slots };
                    let replicated = replicate(&limits, replica, columns);
                    if limits.budget.max_blocks.is_some_and(|cap| cap as u64 <= blocks) {
                        assert!(replicated.unwrap_err().to_string().contains("max_blocks"));
                        continue;
                    }
                    let (schedule, slice) = replicated.unwrap();
                    let case = format!("{columns} of {replica:?} on {limits:?}: {schedule:?}");
                    let (span, workers) =
                        (u64::from(schedule.span), u64::from(schedule.grid.blocks) - 1);
                    assert!(
                        workers % blocks == 0 && span == workers / blocks * u64::from(slice),
                        "{case}"
                    );
                    assert!(span * u64::from(schedule.rounds) >= columns.into(), "{case}");
                    assert!(span * slots <= limits.lamport_bank_packets.into(), "{case}");
                    let staging = (2 * limits.world_size + 1) * limits.stage_place_packets;
                    assert!(span * staged_chunks <= staging.into(), "{case}");
                    if limits.max_threads > 2 {
                        check_residency(&limits, &schedule, &case);
                    }
                }
            }
        }
    }
}
