//! Divides a product into launches, each of which takes some of its tokens and some of its tiles.
//! cpp/products/pipeline.h explains tiles, slices, steps and stages.

use std::ops::Range;

use super::schedule::{LaunchLimits, Schedule};
use crate::abi::{
    TRTAR_PRODUCT_SHARED_BYTES, TRTAR_PRODUCT_THREADS, TRTAR_PRODUCT_TILE_ROWS, TRTAR_SPAN_GRANULE,
    trtar_stages,
};
use crate::kernels::MATMUL_ALL_REDUCE;
use crate::layout::PACKET_BYTES;

/// The bytes of a row that a warp takes in a step, and those of one token's results in a tile.
const SLICE_BYTES: u32 = 64;
const GPU_WARPS: u32 = TRTAR_PRODUCT_THREADS / 32;
/// With 64 KiB of the weight in flight on each multiprocessor, an H200's memory is saturated.
const MOST_STAGES: u32 = 4;

/// What a rank's products may take of its device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProductLimits {
    threads: u32,
    warps: u32,
    /// The most workers that wait for peers. Each has a multiprocessor to itself.
    workers: u32,
    /// How many blocks that wait for nobody have a multiprocessor each, and the most in a launch.
    local_workers: u32,
    local_blocks: u32,
}

/// A product's size, with its width in tiles.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProductSize {
    pub tokens: u32,
    /// That a launch can take.
    pub most_tokens: u32,
    pub tiles: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct ProductLaunch {
    pub tokens: Range<u32>,
    pub first_tile: u32,
    /// Each worker takes 2^log_tiles tiles.
    pub log_tiles: u32,
    /// The offsets of the Lamport buffer that each worker has.
    pub block_offsets: u32,
    pub schedule: Schedule,
}

impl ProductLimits {
    /// For a device that holds so many threads of the other kernels, in blocks of at most
    /// `max_threads`, and that no other rank shares.
    pub fn dedicated(resident_threads: u32, max_threads: u32) -> Self {
        let threads = TRTAR_PRODUCT_THREADS.min(max_threads);
        let multiprocessors = (resident_threads / max_threads).max(1);
        Self {
            threads,
            // A warp of the host device is one thread.
            warps: threads.min(GPU_WARPS),
            // One is left for the header block, as some GPUs' multiprocessors hold a single block.
            workers: multiprocessors.max(2) - 1,
            local_workers: multiprocessors,
            local_blocks: 8 * multiprocessors,
        }
    }

    /// A rank with a GPU of its own computes on all of it. Blocks that wait take at most half of its
    /// room, as those of any call do. Where ranks share a GPU, the 2N - 1 launches that may be
    /// resident while one is late must all fit (see `fits_behind`).
    pub fn of_group(limits: &LaunchLimits, compute_majors: &[u32], shares_gpu: bool) -> Self {
        let LaunchLimits { shares, resident_threads, max_threads, .. } = *limits;
        let mut own = Self::dedicated(shares * resident_threads, max_threads);
        // Hopper and the Blackwells for data centres have 228 KiB of shared memory, and no other GPU
        // more than 164.
        let on_each = 1 + u32::from(compute_majors.iter().all(|major| (9..=11).contains(major)));
        let fitting = |launches: u32| (on_each * own.local_workers / launches).max(2) - 1;
        if shares_gpu {
            own.workers = fitting(2 * shares - 1).min((resident_threads / max_threads).max(2));
            (own.local_workers, own.local_blocks) = (own.workers, own.workers);
        } else {
            own.workers = fitting(shares).min(own.workers);
        }
        let cap = limits.budget.max_workers() as u32;
        let [workers, local_workers, local_blocks] =
            [own.workers, own.local_workers, own.local_blocks].map(|it| it.min(cap));
        Self { workers, local_workers, local_blocks, ..own }
    }

    /// There is at least one launch. With `sums_in`, they are collectives of that group.
    ///
    /// The tiles of a worker decide how its warps divide the depth, and so the order of each sum. They
    /// do not depend on the tokens, which keeps a token's bits apart from its batch.
    pub fn launches(
        self,
        ProductSize { tokens, most_tokens, tiles }: ProductSize,
        sums_in: Option<&LaunchLimits>,
    ) -> impl Iterator<Item = ProductLaunch> + use<> {
        let (workers, most_blocks) = match sums_in {
            Some(_) => (self.workers, self.workers),
            None => (self.local_workers, self.local_blocks),
        };
        // With a tile for each warp, a step has only half a cache line of each row, which measured a
        // tenth slower. More blocks are better, where a launch may have them.
        let most_tiles = self.warps >> u32::from(tiles <= most_blocks * self.warps / 2);
        let log_tiles = tiles.div_ceil(workers).next_power_of_two().min(most_tiles).ilog2();
        let room = sums_in.map_or(u32::MAX, |it| it.footprint(&MATMUL_ALL_REDUCE).max_span as u32);
        let (token_packets, is_local) =
            ((SLICE_BYTES / PACKET_BYTES as u32) << log_tiles, sums_in.is_none());

        pieces(tokens, most_tokens.min(room / token_packets)).flat_map(move |tokens| {
            let block_offsets =
                (tokens.len().max(1) as u32 * token_packets).next_multiple_of(TRTAR_SPAN_GRANULE);
            pieces(tiles, most_blocks.min(room / block_offsets) << log_tiles).map(move |tiles| {
                let workers = u64::from((tiles.len().max(1) as u32).div_ceil(1 << log_tiles));
                let span = workers * u64::from(block_offsets);
                let mut schedule = Schedule::new(workers, self.threads.into(), span, 1);
                schedule.grid.blocks -= u32::from(is_local);
                ProductLaunch {
                    tokens: tokens.clone(),
                    first_tile: tiles.start,
                    log_tiles,
                    block_offsets,
                    schedule: Schedule { early_trigger: true, is_product: true, ..schedule },
                }
            })
        })
    }

    /// The bytes of a row in a step.
    pub fn pitch(self, launch: &ProductLaunch) -> u32 {
        (self.warps * SLICE_BYTES) >> launch.log_tiles
    }

    /// As many stages as fit, with room for `tokens` and for that many rows of a norm's parameters.
    pub fn stages(self, launch: &ProductLaunch, tokens: u32, parameter_rows: u32) -> trtar_stages {
        let groups = tokens.div_ceil(8).next_power_of_two();
        let rows = (TRTAR_PRODUCT_TILE_ROWS << launch.log_tiles) + 8 * groups + parameter_rows;
        let (bytes, room) =
            (rows * self.pitch(launch), TRTAR_PRODUCT_SHARED_BYTES / GPU_WARPS * self.warps);
        trtar_stages { count: MOST_STAGES.min(room / bytes), bytes, groups }
    }
}

/// One empty piece if the whole is empty.
fn pieces(whole: u32, most: u32) -> impl Iterator<Item = Range<u32>> {
    (0..whole.max(1)).step_by(most as usize).map(move |first| first..whole.min(first + most))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::select::schedule::tests::all_limits_and_budgets;

    fn sizes() -> impl Iterator<Item = ProductSize> {
        let with_tiles = |tokens| {
            [0, 1, 18, 128, 1000].map(|tiles| ProductSize { tokens, most_tokens: 64, tiles })
        };
        [0, 1, 9, 33, 64, 70].into_iter().flat_map(with_tiles)
    }

    #[test]
    fn a_rank_computes_on_all_of_its_own_gpu_and_waits_in_half_of_its_room() {
        let mut large = all_limits_and_budgets().filter(|it| it.lamport_bank_packets > 1 << 17);
        let limits = large.find(|it| it.world_size == 2 && it.resident_threads == 67584).unwrap();
        let blocks = |major, group| {
            let size = ProductSize { tokens: 1, most_tokens: 64, tiles: 128 };
            let own = ProductLimits::of_group(&limits, &[major], false);
            own.launches(size, group).map(|it| it.schedule.grid.blocks).collect::<Vec<_>>()
        };
        assert_eq!([blocks(9, None), blocks(8, None)], [[128], [128]]);
        assert_eq!([blocks(9, Some(&limits)), blocks(8, Some(&limits))], [[129], [65]]);
    }

    #[test]
    fn the_launches_cover_a_product_once_within_the_workspace_and_the_gpu() {
        for (limits, major) in all_limits_and_budgets().flat_map(|it| [(it, 8), (it, 9)]) {
            let own = ProductLimits::of_group(&limits, &[major], limits.shares > 1);
            let on_the_gpu =
                (major - 7) * limits.shares * limits.resident_threads / limits.max_threads;
            for (size, group) in sizes().flat_map(|it| [(it, Some(&limits)), (it, None)]) {
                let mut covered = vec![0; (size.tokens * size.tiles) as usize];
                let alone = own.launches(ProductSize { tokens: 1, ..size }, group).next().unwrap();
                for launch in own.launches(size, group) {
                    let (case, Schedule { grid, span, .. }) = ((limits, &launch), launch.schedule);
                    let workers = grid.blocks - u32::from(group.is_some());
                    assert_eq!(launch.log_tiles, alone.log_tiles, "{case:?}");
                    let slots = 2 * limits.world_size * span;
                    assert!(group.is_none() || slots <= limits.lamport_bank_packets, "{case:?}");
                    assert!(grid.blocks as usize <= limits.budget.max_blocks.unwrap_or(1025));
                    let fits = (2 * limits.shares - 1) * grid.blocks <= on_the_gpu;
                    let never_waits = group.is_none() && limits.shares == 1;
                    assert!(fits || never_waits || workers == 1, "{case:?}");
                    assert!(
                        own.stages(&launch, 64, 0).count.min(own.stages(&launch, 32, 4).count) >= 2
                    );
                    let end = launch.first_tile + (workers << launch.log_tiles);
                    for token in launch.tokens.clone() {
                        (launch.first_tile..end.min(size.tiles))
                            .for_each(|tile| covered[(token * size.tiles + tile) as usize] += 1);
                    }
                }
                assert!(covered.iter().all(|&count| count == 1), "{size:?} on {limits:?}");
            }
        }
    }
}
