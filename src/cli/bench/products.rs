//! `bench matmul-all-reduce` and `bench norm-matmul`. A product has a shape where a collective has a
//! size, so these have flags and a table of their own.

use clap::value_parser;
use serde_json::json;

use super::args::DTypes;
use super::data::term;
use crate::cli::job::{Job, JobArgs};
use crate::cli::output::Outcome;
use crate::cli::rank::Rank;
use crate::cli::timing::{self, BACK_TO_BACK, Repeats};
use crate::dtype::with_element;
use crate::error::Result;
use crate::select::{GROUP_ELEMENTS, INT8_ERROR};
use crate::workload::{Product, ProductKind};
use crate::{Compression, DType, Element, MatMulAllReduce, Norm, NormMatMul, Strategy};

/// The most elements of an output that are worked out again, in float64.
const CHECKED: usize = 1009;
/// `term` draws a rank's weight under its number plus this.
const WEIGHTS: usize = 1 << 43;

#[derive(clap::Args)]
pub(in crate::cli) struct SummedArgs {
    /// auto, oneshot or twoshot
    #[arg(long, default_value = "auto")]
    pub strategy: Strategy,
    #[command(flatten)]
    pub args: ProductArgs,
}

#[derive(clap::Args)]
pub(in crate::cli) struct NormedArgs {
    /// Multiply by SiLU of a second product, as an MLP does
    #[arg(long)]
    pub gated: bool,
    #[command(flatten)]
    pub args: ProductArgs,
}

#[derive(clap::Args)]
pub(in crate::cli) struct ProductArgs {
    /// The elements in a row of a rank's input and weight
    #[arg(long, default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    depth: u32,
    /// The rows of a rank's weight
    #[arg(long, default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    width: u32,
    /// A list of the rows of the input
    #[arg(long, value_delimiter = ',', default_value = "1,8,16,32", value_parser = value_parser!(u32).range(1..))]
    tokens: Vec<u32>,
    /// float16 or bfloat16, or a list of them
    #[arg(short = 'd', long, alias = "dtype", default_value = "float16")]
    datatype: DTypes,
    /// Timed calls
    #[arg(short = 'n', long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    iters: u32,
    /// Untimed calls before them
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", default_value_t = 5)]
    warmup_iters: u32,
    /// Capture the calls as a graph, and replay it this many times
    #[arg(short = 'G', long, value_name = "REPLAYS", default_value_t = 0)]
    cudagraph: u32,
    #[command(flatten)]
    pub job: JobArgs,
}

pub(super) fn run(kind: ProductKind, args: &ProductArgs) -> Result<Outcome> {
    let (most, [depth, width]) = (args.most_tokens(), args.shape());
    args.datatype.0.iter().try_for_each(|&dtype| match kind {
        ProductKind::Summed(it) => {
            MatMulAllReduce::new(most, depth, width, dtype).strategy(it).check_settings()
        }
        ProductKind::Normed { .. } => {
            NormMatMul::new(Norm::Rms, most, depth, width, dtype).check_settings()
        }
    })?;
    Job::new(&args.job)?.run(|rank: &Rank| {
        rank.note(BACK_TO_BACK);
        rank.row("#  tokens     depth     width      type   time (us)  weights (GB/s)  #wrong");
        let mut all_right = true;
        for &dtype in &args.datatype.0 {
            all_right &= with_element!(dtype, sweep(rank, kind, args))?;
        }
        Ok(all_right)
    })
}

impl ProductArgs {
    fn most_tokens(&self) -> usize {
        self.tokens.iter().copied().max().unwrap_or(1) as usize
    }

    fn shape(&self) -> [usize; 2] {
        [self.depth as usize, self.width as usize]
    }
}

/// Its size keeps a product's elements near one.
fn weight_of<T: Element>(rank: usize, depth: usize, index: usize) -> T {
    T::from_f32(term::<T>(WEIGHTS + rank, index).to_f32() / (depth as f32).sqrt())
}

/// Whether nothing was wrong.
fn sweep<T: Element>(rank: &Rank, kind: ProductKind, args: &ProductArgs) -> Result<bool> {
    let (own, shape @ [depth, width]) = (rank.comm.rank(), args.shape());
    let rows = if kind == (ProductKind::Normed { gated: true }) { 2 * width } else { width };
    let input: Vec<T> = (0..args.most_tokens() * depth).map(|it| term(own, it)).collect();
    let weight: Vec<T> = (0..rows * depth).map(|it| weight_of(own, depth, it)).collect();
    rank.barrier()?;
    let product =
        rank.all_succeed(Product::new((&rank.comm, &rank.stream), kind, shape, &input, &weight))?;
    let repeats = Repeats {
        warmups: args.warmup_iters,
        calls: args.iters,
        replays: args.cudagraph,
        blocking: false,
    };
    let mut all_right = true;
    for tokens in args.tokens.iter().map(|&it| it as usize) {
        let before = rank.comm.call_counts(&rank.stream)?;
        let timing = timing::time(rank, repeats, &product.call::<T>(tokens)?)?;
        let codec = rank.comm.call_counts(&rank.stream)?.codec_since(&before);
        let output = product.output::<T>(tokens)?;
        let is_wrong = |&index: &usize| !is_right(rank, kind, shape, codec, index, output[index]);
        let wrong = (0..output.len()).step_by(output.len().div_ceil(CHECKED) | 1).filter(is_wrong);
        let wrong: usize = rank.gather(wrong.count())?.iter().sum();
        let (time, dtype) = (timing.mean, T::DTYPE.to_string());
        let codec = codec.map(|it| it.to_string());
        let remark = codec.as_ref().map(|it| format!("  {it}")).unwrap_or_default();
        let rate = size_of_val(&weight[..]) as f64 / time / 1e3;
        rank.row(format_args!(
            "{tokens:>9} {depth:>9} {width:>9} {dtype:>9} {time:>11.2} {rate:>15.1} {wrong:>7}{remark}"
        ));
        let operation =
            if let ProductKind::Summed(_) = kind { "matmul-all-reduce" } else { "norm-matmul" };
        rank.record(json!({
            "operation": operation, "dtype": dtype, "tokens": tokens, "depth": depth, "width": width,
            "time_us": time, "median_us": timing.percentile(50), "p99_us": timing.percentile(99),
            "weights_gbs": rate, "wrong": wrong, "codec": codec,
            "mode": if args.cudagraph > 0 { "graph" } else { "eager" },
        }));
        all_right &= wrong == 0;
    }
    Ok(all_right)
}

/// Allows for four roundings of the terms' magnitudes, and for int8 if it ran. A missing term is many times that.
fn is_right<T: Element>(
    rank: &Rank,
    kind: ProductKind,
    [depth, width]: [usize; 2],
    codec: Option<Compression>,
    index: usize,
    found: T,
) -> bool {
    let input = |rank, at| f64::from(term::<T>(rank, index / width * depth + at).to_f32());
    let product = |rank, row: usize| -> f64 {
        (0..depth)
            .map(|at| {
                input(rank, at) * f64::from(weight_of::<T>(rank, depth, row * depth + at).to_f32())
            })
            .sum()
    };
    let (own, column) = (rank.comm.rank(), index % width);
    let (wanted, magnitude) = match kind {
        ProductKind::Summed(_) => (0..rank.comm.world_size())
            .map(|it| product(it, column))
            .fold((0.0, 0.0), |(sum, magnitude), term| (sum + term, magnitude + term.abs())),
        ProductKind::Normed { gated } => {
            let squares: f64 = (0..depth).map(|at| input(own, at).powi(2)).sum();
            let scale =
                (squares / depth as f64 + f64::from(Norm::Rms.default_eps())).sqrt().recip();
            let [value, gate] = [column, width + column].map(|row| product(own, row) * scale);
            let factor = if gated { gate / (1.0 + (-gate).exp()) } else { 1.0 };
            (value * factor, (1.0 + value.abs()) * (1.0 + factor.abs()))
        }
    };
    let rounding = if T::DTYPE == DType::Float16 { 0.5f64.powi(11) } else { 0.5f64.powi(8) };
    let mut allowed = 4.0 * rounding * magnitude + 1e-5;
    if codec == Some(Compression::Int8) {
        let first = column / GROUP_ELEMENTS * GROUP_ELEMENTS;
        let largest = |rank| {
            (first..first + GROUP_ELEMENTS).map(|row| product(rank, row).abs()).fold(0.0, f64::max)
        };
        allowed += (0..rank.comm.world_size()).map(largest).sum::<f64>() * f64::from(INT8_ERROR);
    }
    (f64::from(found.to_f32()) - wanted).abs() <= allowed
}
