//! The output of `bench`: nccl-tests' table for each strategy, or JSON.

use indicatif::ProgressBar;
use serde_json::json;

use super::args::{Args, Contender};
use crate::DType;
use crate::cli::rank::Rank;
use crate::cli::timing::Timing;

const HEADING: &str = "\
#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)";

#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub contender: Contender,
    pub dtype: DType,
    pub count: usize,
}

pub(super) struct Measured {
    pub timing: Timing,
    /// `None` if unchecked.
    pub wrong: Option<u64>,
    pub direct: bool,
}

pub(super) struct Table<'a> {
    contender: Contender,
    args: &'a Args,
    progress: &'a ProgressBar,
    wrong: u64,
    bus_bandwidths: Vec<f64>,
}

impl<'a> Table<'a> {
    pub fn begin(
        rank: &Rank,
        contender: Contender,
        args: &'a Args,
        progress: &'a ProgressBar,
    ) -> Self {
        progress.suspend(|| {
            rank.note(format_args!(
                "strategy: {contender} warmup iters: {} iters: {} validation: {} graph: {} registered: {}",
                args.warmup_iters, args.iters, args.check, args.cudagraph, u8::from(args.registered)
            ));
            rank.row(HEADING);
        });
        Self { contender, args, progress, wrong: 0, bus_bandwidths: Vec::new() }
    }

    pub fn contender(&self) -> Contender {
        self.contender
    }

    /// Out of place, and then in place.
    pub fn add(
        &mut self,
        rank: &Rank,
        Cell { contender, dtype, count }: Cell,
        both: &[Measured; 2],
    ) {
        let (bytes, ranks) = (count * dtype.size(), rank.comm.world_size() as f64);
        let type_name = match dtype {
            DType::Float16 => "half",
            DType::BFloat16 => "bfloat16",
            DType::Float32 => "float",
        };
        let mut line = format!("{bytes:>12}  {count:>12}  {type_name:>8}  {:>6}  {:>6}", "sum", -1);
        for (Measured { timing, wrong, direct }, in_place) in both.iter().zip([false, true]) {
            let algbw = bytes as f64 / timing.mean / 1e3;
            let busbw = algbw * 2.0 * (ranks - 1.0) / ranks;
            self.bus_bandwidths.push(busbw);
            self.wrong += wrong.unwrap_or(0);
            let decimals = [10_000.0, 100.0].iter().filter(|&&bound| timing.mean < bound).count();
            let counted = wrong.map_or("N/A".into(), |wrong| wrong.to_string());
            line += &format!(
                "  {:>7.decimals$}  {algbw:>6.2}  {busbw:>6.2}  {counted:>5}",
                timing.mean
            );
            self.progress.suspend(|| {
                rank.record(json!({
                    "dtype": dtype.to_string(), "strategy": contender.to_string(), "count": count,
                    "bytes": bytes, "time_us": timing.mean, "median_us": timing.percentile(50),
                    "p99_us": timing.percentile(99), "algbw_gbs": algbw, "busbw_gbs": busbw,
                    "wrong": wrong, "in_place": in_place, "direct": direct,
                    "mode": if self.args.cudagraph > 0 { "graph" } else { "eager" },
                }));
            });
        }
        self.progress.suspend(|| rank.row(line));
    }

    /// Whether nothing was wrong.
    pub fn end(self, rank: &Rank) -> bool {
        let verdict = if self.wrong == 0 { "OK" } else { "FAILED" };
        let average = self.bus_bandwidths.iter().sum::<f64>() / self.bus_bandwidths.len() as f64;
        self.progress.suspend(|| {
            rank.note(format_args!("Out of bounds values : {} {verdict}", self.wrong));
            rank.note(format_args!("Avg bus bandwidth    : {average:.6}"));
        });
        self.wrong == 0
    }
}
