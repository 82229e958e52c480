//! Whether a call may be launched while the one before it still waits for a rank on the same GPU.
//!
//! A block needs its room on one multiprocessor, and a GPU starts no later kernel while one is only
//! partly resident. So if narrow blocks wait on every multiprocessor, and a wide one finds no room
//! between them, a late rank's call never starts and the ranks wait for each other.

use super::schedule::{LaunchLimits, Schedule};

/// A product's block takes the room of no other call's, so it may overlap only with another product.
const PRODUCT_THREADS: u32 = u32::MAX;

/// The threads in a block of a short call, which triggers the next launch before its peers have
/// started. A long call triggers only once their blocks are running, so nothing can keep those out.
pub(crate) fn threads_if_short(schedule: &Schedule) -> Option<u32> {
    let threads = if schedule.is_product { PRODUCT_THREADS } else { schedule.grid.threads };
    schedule.early_trigger.then_some(threads)
}

/// Whether `next` may use PDL behind a short call whose blocks have `width` threads.
///
/// A long call may not: its blocks may be wide, and take the rank's whole share. Two short calls may, if
/// their blocks have one width and so leave no gaps, or need at most a quarter of a multiprocessor.
/// On N ranks a short call takes at most 1/N^2 of the GPU, and at most 2N - 1 of them must be resident
/// while a rank is late. That is 3/4 of the GPU at most, so some multiprocessor has a quarter free.
pub(crate) fn fits_behind(limits: &LaunchLimits, width: u32, next: &Schedule) -> bool {
    threads_if_short(next)
        .is_some_and(|next| next == width || next.max(width) <= limits.max_threads / 4)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::ONESHOT;
    use crate::select::schedule::tests::all_limits;
    use crate::select::{Rows, schedule, tiling};

    const MULTIPROCESSORS: usize = 132;

    fn sharing_an_h200(ranks: u32) -> LaunchLimits {
        let with_large_workspace = all_limits().filter(|it| it.world_size == ranks).last().unwrap();
        let resident_threads = MULTIPROCESSORS as u32 * 1024 / ranks;
        LaunchLimits { resident_threads, shares: ranks, ..with_large_workspace }
    }

    fn fused(limits: &LaunchLimits, count: u64, chunks: u64) -> Schedule {
        tiling(limits, &ONESHOT, Rows { count, chunks }).schedule
    }

    /// The early ranks launch both calls, and then the late one its first. Each block goes to the
    /// emptiest multiprocessor.
    fn late_rank_starts(ranks: u32, first: &Schedule, second: &Schedule) -> bool {
        let mut free = [1024; MULTIPROCESSORS];
        let early = (1..ranks).flat_map(|_| [first.grid, second.grid]);
        early.chain([first.grid]).all(|grid| {
            (0..grid.blocks).all(|_| {
                let emptiest = free.iter_mut().max().unwrap();
                u32::checked_sub(*emptiest, grid.threads).map(|left| *emptiest = left).is_some()
            })
        })
    }

    #[test]
    fn a_long_row_and_many_short_ones_do_not_overlap() {
        let limits = sharing_an_h200(2);
        let (narrow, wide) = (fused(&limits, 166, 1), fused(&limits, 1, 19));
        for (first, second) in [(narrow, wide), (wide, narrow)] {
            assert!(!late_rank_starts(2, &first, &second));
            assert!(!fits_behind(&limits, threads_if_short(&first).unwrap(), &second));
            assert!(fits_behind(&limits, threads_if_short(&first).unwrap(), &first));
        }
    }

    #[test]
    fn calls_that_may_overlap_leave_a_late_rank_room() {
        for ranks in 2..=8 {
            let limits = sharing_an_h200(ranks);
            let plain = (10..24).map(|power| schedule(&limits, &ONESHOT, 1 << power));
            let rows = [1, 15, 32, 65, 131, 263].into_iter();
            let fused = rows.flat_map(|count| [1, 8, 16, 32].map(|it| fused(&limits, count, it)));
            let calls: Vec<_> = plain.chain(fused).collect();
            for (first, second) in calls.iter().flat_map(|a| calls.iter().map(move |b| (a, b))) {
                let overlaps = threads_if_short(first)
                    .is_some_and(|width| fits_behind(&limits, width, second));
                assert!(
                    !overlaps || late_rank_starts(ranks, first, second),
                    "{ranks} ranks: {first:?}, {second:?}"
                );
            }
        }
    }
}
