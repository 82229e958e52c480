//! The table of `bench --compare`: a line for each algorithm, with and without a graph.

use serde_json::json;

use super::table::{Cell, Measured};
use crate::cli::rank::Rank;
use crate::workload::Operation;

pub(super) fn begin(rank: &Rank) {
    rank.row(format_args!(
        "# {:>10} {:>9} {:>12} {:>6} {:>12} {:>9} {:>9} {:>7}",
        "algorithm", "type", "bytes", "mode", "seconds", "GB/s", "GFLOP/s", "wrong"
    ));
}

/// The rates are of one rank's bytes, and of the additions that the result needs.
pub(super) fn add(rank: &Rank, operation: Operation, cell: Cell, mode: &str, measured: &Measured) {
    let (Cell { contender, dtype, count }, ranks) = (cell, rank.comm.world_size());
    let (elements, seconds) = (operation.elements(count, ranks), measured.timing.mean / 1e6);
    let (bytes, additions) =
        (elements * dtype.size(), usize::from(operation.flow().sums()) * (ranks - 1) * elements);
    let [gbs, gflops] = [bytes, additions].map(|amount| amount as f64 / seconds / 1e9);
    let wrong = measured.wrong.map_or("N/A".into(), |wrong| wrong.to_string());
    let codec = measured.codec.as_ref().map(|it| format!("  {it}")).unwrap_or_default();
    rank.row(format_args!(
        "  {contender:>10} {dtype:>9} {bytes:>12} {mode:>6} {seconds:>12.6} {gbs:>9.1} {gflops:>9.1} {wrong:>7}{codec}"
    ));
    rank.record(json!({
        "operation": operation.to_string(), "dtype": dtype.to_string(), "strategy": contender.to_string(),
        "count": count, "bytes": bytes, "mode": mode, "time_us": measured.timing.mean, "seconds": seconds,
        "algbw_gbs": gbs, "gflops": gflops, "wrong": measured.wrong, "codec": measured.codec,
    }));
}
