//! Divides a product into launches, each of which takes some of its tokens and some of its tiles.

use std::ops::Range;

use super::schedule::{LaunchLimits, Schedule};
use crate::abi::{
    TRTAR_PRODUCT_THREADS, TRTAR_PRODUCT_TILE_ROWS, TRTAR_PRODUCT_TOKENS, TRTAR_SPAN_GRANULE,
};
use crate::kernels::MATMUL_ALL_REDUCE;
use crate::layout::PACKET_BYTES;

/// The packets of one token's results in a tile.
const TILE_PACKETS: u32 = TRTAR_PRODUCT_TILE_ROWS * 2 / PACKET_BYTES as u32;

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

/// The most workers of a product whose blocks have so many threads.
///
/// Each such thread takes the registers of two others. A rank with a GPU of its own gets a block on
/// each multiprocessor. On a shared one, the 2N - 1 launches that may be resident while a rank is late
/// must all fit (see `fits_behind`).
fn most_workers(limits: &LaunchLimits, shares_gpu: bool, threads: u32) -> u32 {
    let in_share = limits.resident_threads / (2 * threads).min(limits.max_threads);
    let blocks =
        if shares_gpu { in_share * limits.shares / (2 * limits.shares - 1) } else { in_share };
    (blocks.max(2) - 1).min(limits.budget.max_workers() as u32)
}

/// There is at least one launch. With `sums`, each fits in the Lamport buffer.
///
/// The tiles of a worker decide how its warps divide the depth, and so the order of each sum. They do
/// not depend on the tokens, which keeps a token's bits apart from its batch.
pub(crate) fn product_launches(
    limits: &LaunchLimits,
    shares_gpu: bool,
    (tokens, tiles): (u32, u32),
    sums: bool,
) -> impl Iterator<Item = ProductLaunch> {
    let threads = TRTAR_PRODUCT_THREADS.min(limits.max_threads);
    let (warps, workers) =
        (threads / limits.warp_threads() as u32, most_workers(limits, shares_gpu, threads));
    let log_tiles = tiles.div_ceil(workers).next_power_of_two().min(warps).ilog2();
    let room = if sums { limits.footprint(&MATMUL_ALL_REDUCE).max_span as u32 } else { u32::MAX };
    let token_packets = TILE_PACKETS << log_tiles;

    pieces(tokens, TRTAR_PRODUCT_TOKENS.min(room / token_packets)).flat_map(move |tokens| {
        let block_offsets =
            (tokens.len().max(1) as u32 * token_packets).next_multiple_of(TRTAR_SPAN_GRANULE);
        pieces(tiles, workers.min(room / block_offsets) << log_tiles).map(move |tiles| {
            let workers = u64::from((tiles.len().max(1) as u32).div_ceil(1 << log_tiles));
            let span = workers * u64::from(block_offsets);
            let schedule = Schedule::new(workers, threads.into(), span, 1);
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

/// One empty piece if the whole is empty.
fn pieces(whole: u32, most: u32) -> impl Iterator<Item = Range<u32>> {
    (0..whole.max(1)).step_by(most as usize).map(move |first| first..whole.min(first + most))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::select::schedule::tests::all_limits_and_budgets;

    #[test]
    fn the_launches_cover_a_product_once_within_the_workspace_and_the_gpu() {
        let shapes =
            [0, 1, 9, 32, 33, 70].map(|tokens| [0, 1, 18, 128, 1000].map(|it| (tokens, it)));
        for limits in all_limits_and_budgets() {
            let shares_gpu = limits.shares > 1;
            for &shape @ (tokens, tiles) in shapes.as_flattened() {
                let mut covered = vec![0; (tokens * tiles) as usize];
                let launches: Vec<_> = product_launches(&limits, shares_gpu, shape, true).collect();
                let alone = product_launches(&limits, shares_gpu, (1, tiles), true).next().unwrap();
                assert!(!launches.is_empty());
                for launch in launches {
                    let (case, Schedule { grid, span, .. }) = ((limits, &launch), launch.schedule);
                    assert_eq!(launch.log_tiles, alone.log_tiles, "{case:?}");
                    assert!(
                        2 * limits.world_size * span <= limits.lamport_bank_packets,
                        "{case:?}"
                    );
                    assert!(grid.blocks as usize <= limits.budget.max_blocks.unwrap_or(1000));
                    let resident = (2 * limits.shares - 1) * grid.blocks * 2 * grid.threads;
                    let fits = resident <= limits.shares * limits.resident_threads;
                    assert!(fits || !shares_gpu || grid.blocks == 2, "{case:?}");
                    let end = launch.first_tile + ((grid.blocks - 1) << launch.log_tiles);
                    for token in launch.tokens.clone() {
                        (launch.first_tile..end.min(tiles))
                            .for_each(|tile| covered[(token * tiles + tile) as usize] += 1);
                    }
                }
                assert!(covered.iter().all(|&count| count == 1), "{shape:?} on {limits:?}");
            }
        }
    }
}
