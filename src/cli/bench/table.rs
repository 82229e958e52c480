//! The output of `bench`: nccl-tests' table for each strategy, or JSON.

use serde_json::json;

use super::args::{Args, Unit};
use crate::DType;
use crate::cli::rank::Rank;
use crate::cli::timing::{BACK_TO_BACK, Timing};
use crate::workload::{Implementation, Operation};

const HEADING: &str = "\
#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)";

/// What one measurement is of.
#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub contender: Implementation<'a>,
    pub dtype: DType,
    pub count: usize,
}

pub(super) struct Measured {
    pub timing: Timing,
    /// `None` if unchecked.
    pub wrong: Option<u64>,
    pub direct: bool,
    pub codec: Option<String>,
}

pub(super) struct Table<'a> {
    operation: Operation,
    pub contender: Implementation<'a>,
    args: &'a Args,
    rank: &'a Rank,
    wrong: u64,
    bus_bandwidths: Vec<f64>,
    codec: Option<String>,
}

impl<'a> Table<'a> {
    pub fn begin(
        rank: &'a Rank,
        operation: Operation,
        contender: Implementation<'a>,
        args: &'a Args,
    ) -> Self {
        if !args.raw {
            rank.note(format_args!(
                "strategy: {contender} warmup iters: {} iters: {} validation: {} graph: {} registered: {}",
                args.warmup_iters, args.iters, args.check, args.cudagraph, u8::from(args.registered)
            ));
            if !args.blocking {
                rank.note(BACK_TO_BACK);
            }
            rank.row(match args.bw_unit {
                Unit::Bytes => HEADING.into(),
                Unit::Bits => HEADING.replace("GB/s", "Gb/s"),
            });
        }
        Self { operation, contender, args, rank, wrong: 0, bus_bandwidths: Vec::new(), codec: None }
    }

    /// Prints a row. `both` is the call out of place, and then in place if it can run so.
    pub fn add(&mut self, Cell { contender, dtype, count }: Cell, both: &[Option<Measured>; 2]) {
        let (rank, operation, ranks) = (self.rank, self.operation, self.rank.comm.world_size());
        let bytes = operation.elements(count, ranks) * dtype.size();
        let type_name = match dtype {
            DType::Float16 => "half",
            DType::BFloat16 => "bfloat16",
            DType::Float32 => "float",
        };
        let codec = both[0].as_ref().and_then(|it| it.codec.clone());
        if codec != self.codec && !self.args.raw {
            rank.note(format_args!(
                "compression from here on: {}",
                codec.as_deref().unwrap_or("none")
            ));
        }
        self.codec = codec;
        let reduction = if operation.flow().sums() { "sum" } else { "none" };
        let mut line =
            format!("{bytes:>12}  {count:>12}  {type_name:>8}  {reduction:>6}  {:>6}", -1);
        for (measured, in_place) in both.iter().zip([false, true]) {
            let Some(Measured { timing, wrong, direct, codec }) = measured else {
                line += "      N/A     N/A     N/A    N/A";
                continue;
            };
            let algbw = bytes as f64 / timing.mean / 1e3;
            let busbw = algbw * operation.bus_factor(ranks);
            let [alg, bus] = [algbw, busbw].map(|it| it * f64::from(self.args.bw_unit as u8));
            self.bus_bandwidths.push(bus);
            self.wrong += wrong.unwrap_or(0);
            let (time, counted) =
                (timing.mean, wrong.map_or("N/A".into(), |wrong| wrong.to_string()));
            let decimals = [10_000.0, 100.0].iter().filter(|&&bound| time < bound).count();
            line += &match self.args.raw {
                true => format!(" {time} {alg} {bus} {counted}"),
                false => format!("  {time:>7.decimals$}  {alg:>6.2}  {bus:>6.2}  {counted:>5}"),
            };
            rank.record(json!({
                "operation": operation.to_string(), "blocking": self.args.blocking,
                "dtype": dtype.to_string(), "strategy": contender.to_string(), "count": count,
                "bytes": bytes, "time_us": timing.mean, "median_us": timing.percentile(50),
                "p99_us": timing.percentile(99), "algbw_gbs": algbw, "busbw_gbs": busbw,
                "wrong": wrong, "in_place": in_place, "direct": direct, "codec": codec,
                "mode": if self.args.cudagraph > 0 { "graph" } else { "eager" },
            }));
        }
        if self.args.raw {
            line = line.split_whitespace().collect::<Vec<_>>().join(" ");
        }
        rank.row(line);
    }

    /// Whether nothing was wrong.
    pub fn end(self) -> bool {
        let verdict = if self.wrong == 0 { "OK" } else { "FAILED" };
        let average = self.bus_bandwidths.iter().sum::<f64>() / self.bus_bandwidths.len() as f64;
        if !self.args.raw {
            self.rank.note(format_args!("Out of bounds values : {} {verdict}", self.wrong));
            self.rank.note(format_args!("Avg bus bandwidth    : {average:.6}"));
        }
        self.wrong == 0
    }
}
