//! Keeps grids below a rank's share of the GPU, so that kernels on other streams have room: to the
//! threads that fill the link, and to the user's cap.

use super::schedule::{LaunchLimits, split_evenly};
use super::thresholds::Link;
use crate::abi::{TRTAR_MAX_RANKS, TRTAR_MAX_WORKERS};
use crate::layout::PACKET_BYTES;

/// What a thread of a long call has in flight. It moves at least this many packets between two
/// fences: four in a Lamport round, and eight in a staged one or in a batch of direct loads, of
/// which half or more cross the link.
const PACKETS_IN_FLIGHT: u32 = 4;

/// The workers of a staged call on one link to host memory. Each waits for several round trips in a
/// step, so it takes many to keep the link busy. More only lengthen its queues.
const HOST_LINK_WORKERS: u64 = 64;

/// A round of a staged call through host memory.
pub(super) struct HostRound {
    pub workers: u64,
    pub threads: u32,
    /// In packets.
    pub span: u64,
}

/// The default bounds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Budget {
    /// The user's cap on every grid, which counts the block that checks headers. At least 2.
    pub max_blocks: Option<usize>,
    /// The threads that keep the link full, if each rank has a GPU of its own or the transport is
    /// shm. Staged calls through shm follow `host_round` instead.
    pub link_threads: Option<u32>,
    /// Under the transport shm, the most ranks that share a GPU, and so its link to the host.
    pub ranks_on_host_link: Option<u32>,
}

impl Budget {
    /// By Little's law, a link is full once its bandwidth times its latency is in flight.
    /// `compute_major` is the GPUs' major compute capability.
    ///
    /// For an H100 that gives 20 blocks of 1024 threads, or 39 of 512. vLLM found 36 of 512 best,
    /// and SGLang uses 64 blocks, or 96 on Blackwell. NCCL's model has 5 to 8 multiprocessors fill
    /// the link (`sym_kernels.cc`), with kernels that copy nothing through a workspace.
    pub fn threads_to_fill(link: Link, compute_major: u32) -> Option<u32> {
        // The latency is that of a store, a fence and a flag, which is one step of the ring in
        // NCCL's Simple protocol (`graph/tuning.cc`). A GB/s is a byte a nanosecond.
        let (gigabytes_a_second, nanoseconds): (u32, u32) = match link {
            Link::Shared => return None,
            // 18 links of 20.6 GB/s on Hopper, and of 40.1 on Blackwell (NCCL's `graph/topo.h`).
            // Ampere has fewer.
            Link::Nvlink if compute_major < 10 => (371, 3400),
            Link::Nvlink => (722, 3400),
            // An H200 wrote this much to host memory over PCIe 5.0 x16. It took 4096 threads, and
            // the figure here comes to 4721.
            Link::Pcie | Link::Host => (53, 5700),
        };
        Some((gigabytes_a_second * nanoseconds).div_ceil(PACKETS_IN_FLIGHT * PACKET_BYTES as u32))
    }

    /// Whether a tensor of so many packets keeps the link full for longer than its latency. Such a
    /// call is bound by bandwidth, and gains nothing from the many narrow blocks of a short one.
    pub(super) fn fills_link(&self, packets: u64) -> bool {
        self.link_threads.is_some_and(|threads| packets > (threads * PACKETS_IN_FLIGHT).into())
    }

    /// The most workers of any call.
    pub(super) fn max_workers(&self) -> u64 {
        let capped = self.max_blocks.map_or(u64::MAX, |blocks| blocks as u64 - 1);
        capped.min(TRTAR_MAX_WORKERS.into())
    }

    /// The most workers of this width that the link has use for.
    pub(super) fn link_workers(&self, threads: u64) -> u64 {
        self.link_threads.map_or(u64::MAX, |all| u64::from(all).div_ceil(threads))
    }
}

impl LaunchLimits {
    /// The pipeline's first step only writes, and its last only reads. So a round is as short as
    /// keeps the link busy: a packet of each shard for each thread. On an H100 that was within 4% of
    /// the best of a sweep, from 2 MiB on 2, 4 and 8 ranks.
    pub(super) fn host_round(&self) -> Option<HostRound> {
        let workers = HOST_LINK_WORKERS / u64::from(self.budget.ranks_on_host_link?);
        let threads = if self.world_size == 2 { 512 } else { 256 };
        Some(HostRound { workers, threads, span: workers * u64::from(threads) })
    }

    /// The workers and the width that a Lamport round needs. A thread takes one offset of the span
    /// in each pass, so these are the fewest workers that add no pass. With no budget no other
    /// kernel wants the room, and the grid stays as it was tuned for a shared GPU.
    pub(super) fn trim_lamport(&self, workers: u64, threads: u64, span: u64) -> (u64, u64) {
        if self.budget == Budget::default() {
            return (workers, threads);
        }
        let threads = threads.min(span.next_power_of_two()).max(self.min_threads.into());
        (split_evenly(span.div_ceil(threads), workers).1, threads)
    }

    /// The workers that a staged shard needs. A thread loads a batch of offsets at once
    /// (`each_batch`), so a tile with less than a batch for each thread leaves whole warps idle.
    /// Each block also adds a fence to every barrier.
    pub(super) fn trim_staged(&self, workers: u64, threads: u64, together: u64, shard: u64) -> u64 {
        let full_tile = threads * u64::from(TRTAR_MAX_RANKS / self.world_size).max(together);
        (shard.min(self.stage_place_packets.into()) / full_tile).clamp(1, workers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::{EXCHANGE_LAMPORT, EXCHANGE_STAGED, Family, STAGED, TWOSHOT};
    use crate::layout::Layout;
    use crate::select::schedule::tests::ALGORITHMS;
    use crate::select::{Rows, Schedule, schedule, tiling};

    const MIB: u64 = 1 << 20;

    fn link(link: Link, compute_major: u32) -> Budget {
        Budget { link_threads: Budget::threads_to_fill(link, compute_major), ..Budget::default() }
    }

    /// Ranks with half of a GPU of 132 multiprocessors each.
    fn limits(world_size: u32, workspace: u64, budget: Budget) -> LaunchLimits {
        let layout = Layout::new(workspace as usize, world_size as usize).unwrap();
        LaunchLimits {
            world_size,
            resident_threads: 66 * 1024,
            shares: 2,
            max_threads: 1024,
            min_threads: 64,
            lamport_bank_packets: layout.lamport_bank_packets(),
            stage_place_packets: layout.stage_place_packets(),
            budget,
        }
    }

    /// These are the figures in docs/tuning.md.
    #[test]
    fn the_link_bounds_the_grid_of_every_long_call() {
        for (budget, wanted) in [
            (link(Link::Nvlink, 9), [21, 40]),
            (link(Link::Nvlink, 10), [39, 76]),
            (link(Link::Pcie, 9), [6, 11]),
        ] {
            let limits = limits(2, 64 * MIB, budget);
            let lamport = schedule(&limits, &TWOSHOT, 1024 * MIB).grid.blocks;
            let staged = schedule(&limits, &STAGED, 1024 * MIB).grid.blocks;
            assert_eq!([lamport, staged], wanted);
            let norm = |chunks| tiling(&limits, &STAGED, Rows { count: 1 << 16, chunks });
            assert_eq!([32, 16].map(|chunks| norm(chunks).schedule.grid.blocks), wanted);
        }
    }

    #[test]
    fn the_ranks_of_a_gpu_divide_the_workers_of_its_link_to_the_host() {
        let grid = |sharers, max_blocks| {
            let budget =
                Budget { ranks_on_host_link: Some(sharers), max_blocks, ..link(Link::Host, 9) };
            let Schedule { grid, span, .. } =
                schedule(&limits(4, 64 * MIB, budget), &STAGED, 32 * MIB);
            (grid.blocks, grid.threads, span)
        };
        assert_eq!([grid(1, None), grid(4, None)], [(65, 256, 16384), (17, 256, 4096)]);
        assert_eq!(grid(1, Some(9)), (9, 256, 16384));
    }

    #[test]
    fn a_call_through_shm_leaves_half_of_a_small_gpus_multiprocessors_empty() {
        let budget = Budget { ranks_on_host_link: Some(1), ..link(Link::Host, 8) };
        let of_58 = LaunchLimits { resident_threads: 29 * 1024, ..limits(4, 64 * MIB, budget) };
        let norm = tiling(&of_58, &STAGED, Rows { count: 4096, chunks: 16 }).schedule;
        for it in [norm, schedule(&of_58, &STAGED, 32 * MIB)] {
            assert!((20..=29).contains(&it.grid.blocks), "{it:?}");
        }
    }

    #[test]
    fn two_shot_of_8_mib_on_8_ranks_gives_every_thread_two_packets_a_round() {
        let limits = limits(8, 64 * MIB, link(Link::Nvlink, 9));
        let Schedule { grid, span, rounds, .. } = schedule(&limits, &TWOSHOT, 8 * MIB);
        assert_eq!((grid.blocks, grid.threads, span, rounds), (17, 1024, 2 * 16 * 1024, 2));
    }

    #[test]
    fn a_call_that_fills_the_link_is_not_short() {
        let limits = limits(8, 64 * MIB, link(Link::Nvlink, 9));
        assert!(schedule(&limits, &TWOSHOT, MIB).early_trigger);
        let Schedule { grid, early_trigger, .. } = schedule(&limits, &TWOSHOT, 4 * MIB);
        assert_eq!((early_trigger, grid.blocks), (false, 17));
    }

    #[test]
    fn no_long_call_leaves_many_threads_idle() {
        let cap = |blocks| Budget { max_blocks: Some(blocks), ..Budget::default() };
        let links = [link(Link::Nvlink, 9), link(Link::Nvlink, 10), link(Link::Pcie, 9)];
        let sizes = (10..32).flat_map(|power| (8..16).map(move |eighths| eighths << (power - 3)));
        let sizes: Vec<u64> = sizes.flat_map(|bytes| [bytes, bytes + 16]).collect();
        for budget in links.into_iter().chain([2, 7, 1000].map(cap)) {
            for (ranks, workspace) in (2..=8).flat_map(|n| [1, 8, 64].map(|it| (n, it * MIB))) {
                let limits = limits(ranks, workspace, budget);
                for &bytes in &sizes {
                    // A tile is whole granules, and a round whole blocks, so little work or little
                    // room divides less evenly.
                    let least = if bytes >= MIB && workspace == 64 * MIB { 0.66 } else { 0.5 };
                    let sums = ALGORITHMS.map(|it| busy_share(&limits, it, bytes));
                    let exchanges = [&EXCHANGE_LAMPORT, &EXCHANGE_STAGED]
                        .map(|it| busy_share(&limits, it, bytes));
                    let shares = [&sums[..], &exchanges].concat();
                    assert!(shares.iter().all(|&it| it >= least), "{shares:?} {bytes} {limits:?}");
                }
            }
        }
    }

    /// The share of a long call's worker threads that have a packet to move in a round. It is 1 if
    /// the grid can be no smaller, or the call is short.
    fn busy_share<Args>(limits: &LaunchLimits, algorithm: &Family<Args>, bytes: u64) -> f64 {
        let Schedule { grid, span, early_trigger, .. } = schedule(limits, algorithm, bytes);
        let batch = if algorithm.is_staged() { TRTAR_MAX_RANKS / limits.world_size } else { 1 };
        match grid.blocks - 1 {
            workers if workers == 1 || early_trigger => 1.0,
            workers => f64::from(span / batch) / f64::from(workers * grid.threads),
        }
    }

    #[test]
    fn every_worker_of_a_norm_has_rows() {
        let limits = limits(8, 64 * MIB, link(Link::Nvlink, 9));
        for (count, chunks) in (3..3000).flat_map(|count| [4, 16, 32].map(|it| (count, it))) {
            for algorithm in ALGORITHMS {
                let tiling = tiling(&limits, algorithm, Rows { count, chunks });
                let before_last = (tiling.schedule.grid.blocks - 2) * tiling.tile_rows;
                assert!(u64::from(before_last) < count, "{count} x {chunks}: {tiling:?}");
            }
        }
    }
}
