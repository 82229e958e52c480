//! The arguments of `bench`, named and defaulted as in nccl-tests, and some of DeepSpeed's.

use std::path::PathBuf;
use std::str::FromStr;

use clap::value_parser;

use super::nccl_tests;
use super::products::{NormedArgs, SummedArgs};
use crate::cli::job::JobArgs;
use crate::cli::size::Size;
use crate::error::{Error, Result, bail, error};
use crate::workload::{Fusion, Operation};
use crate::{AllReduceNorm, DType, Norm, Pattern, Strategy};

const MAX_SIZES: usize = 100_000;

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Timed {
    #[command(flatten)]
    Collective(Box<Collective>),
    /// A row-parallel product and its sum
    MatmulAllReduce(SummedArgs),
    /// RMSNorm and a column-parallel product
    NormMatmul(NormedArgs),
}

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Collective {
    /// The sum of every rank's tensor
    AllReduce(Args),
    /// The sum, the residual and RMSNorm in one kernel
    AllReduceRmsnorm(FusedArgs),
    /// The sum, the residual and LayerNorm in one kernel
    AllReduceLayernorm(FusedArgs),
    /// Every rank's shard, joined; a size is of the output
    AllGather(Args),
    /// This rank's shard of the sum; a size is of the input
    ReduceScatter(Args),
    /// A shard from each rank to each; a size is of the input
    AllToAll(Args),
}

impl Collective {
    pub(in crate::cli) fn parts(&self) -> (Operation, &Args) {
        match self {
            Self::AllReduce(args) => (Operation::AllReduce, args),
            Self::AllReduceRmsnorm(fused) => fused.parts(Norm::Rms),
            Self::AllReduceLayernorm(fused) => fused.parts(Norm::Layer),
            Self::AllGather(args) => (Operation::Exchange(Pattern::AllGather), args),
            Self::ReduceScatter(args) => (Operation::Exchange(Pattern::ReduceScatter), args),
            Self::AllToAll(args) => (Operation::Exchange(Pattern::AllToAll), args),
        }
    }
}

#[derive(clap::Args)]
pub(in crate::cli) struct FusedArgs {
    /// Elements a row; sizes are rounded to whole rows
    #[arg(long, default_value_t = 4096, value_parser = value_parser!(u16).range(1..=AllReduceNorm::MAX_HIDDEN as i64))]
    hidden: u16,
    /// Add this to the weight; Gemma's is 1
    #[arg(long, value_name = "OFFSET", default_value_t = 0.0, allow_negative_numbers = true)]
    weight_offset: f32,
    /// Keep the weight in float32, whatever the type of the other tensors
    #[arg(long)]
    float32_weight: bool,
    /// Write the normed output in FP8, divided by this; such a call has no in-place form
    #[arg(long, value_name = "SCALE", allow_negative_numbers = true)]
    out_scale: Option<f32>,
    #[command(flatten)]
    args: Args,
}

impl FusedArgs {
    fn parts(&self, norm: Norm) -> (Operation, &Args) {
        let Self { hidden, weight_offset, float32_weight, out_scale, ref args } = *self;
        let hidden = hidden.into();
        (Operation::Fused(Fusion { norm, hidden, weight_offset, float32_weight, out_scale }), args)
    }
}

const RANGE: [&str; 4] = ["minbytes", "maxbytes", "stepbytes", "stepfactor"];

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The first size in bytes; K, M and G are powers of 1024 [default: 32M, or 1M in `plan run`]
    #[arg(short = 'b', long, value_name = "BYTES")]
    pub(super) minbytes: Option<Size>,
    /// The last size [default: 32M, or 1M in `plan run`]
    #[arg(short = 'e', long, value_name = "BYTES")]
    maxbytes: Option<Size>,
    /// Add this between sizes
    #[arg(short = 'i', long, value_name = "BYTES", default_value = "1M")]
    stepbytes: Size,
    /// Multiply by this between sizes instead, if over 1
    #[arg(short = 'f', long, value_name = "FACTOR", default_value_t = 1)]
    stepfactor: usize,
    /// Or take 2, 4, 8... elements for each rank
    #[arg(long, conflicts_with_all = RANGE)]
    pub(super) scan: bool,
    /// The scan ends below 2 to this power
    #[arg(long, value_name = "POWER", default_value_t = 24, requires = "scan", value_parser = value_parser!(u32).range(2..=35))]
    maxsize: u32,
    /// Or take the largest size whose tensors fit in this fraction of the free memory
    #[arg(long, value_name = "FRACTION", conflicts_with_all = RANGE, conflicts_with = "scan", value_parser = parse_fraction)]
    pub(super) mem_factor: Option<f64>,
    /// Timed calls
    #[arg(short = 'n', long, visible_alias = "trials", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub(super) iters: u32,
    /// Untimed calls before them
    #[arg(
        short = 'w',
        long = "warmup_iters",
        alias = "warmup-iters",
        visible_alias = "warmups",
        default_value_t = 5
    )]
    pub(super) warmup_iters: u32,
    /// float16, bfloat16 or float32, a list of them, or all
    #[arg(short = 'd', long, alias = "dtype", default_value = "float")]
    pub(super) datatype: DTypes,
    /// Verified calls for each size; 0 verifies none
    #[arg(short = 'c', long, default_value_t = 1)]
    pub(super) check: u32,
    /// Capture the calls as a graph, and replay it this many times
    #[arg(short = 'G', long, value_name = "REPLAYS", default_value_t = 0)]
    pub(super) cudagraph: u32,
    /// 1 or 2 waits for each call before the next
    #[arg(short = 'z', long, value_name = "0|1|2", default_value = "0", num_args = 0..=1, default_missing_value = "1",
          action = clap::ArgAction::Set, value_parser = parse_blocking)]
    pub(super) blocking: bool,
    /// Do not wait between calls, which is the default
    #[arg(long, conflicts_with = "blocking")]
    async_op: bool,
    /// Of the table's bandwidths: gigabytes or gigabits a second
    #[arg(long, value_enum, default_value = "GBps")]
    pub(super) bw_unit: Unit,
    /// Print only the table's rows, unpadded and unrounded
    #[arg(long, conflicts_with = "json")]
    pub(super) raw: bool,
    /// Print each rank's input and output, up to 64 elements
    #[arg(long)]
    pub(super) debug: bool,
    /// A list of auto, oneshot, twoshot, ring and nccl [default: auto, or with a plan none]
    #[arg(long, value_delimiter = ',')]
    pub(super) strategy: Vec<Strategy>,
    /// An MSCCL++ execution plan, to run after those
    #[arg(long, value_name = "FILE")]
    pub(super) plan: Option<PathBuf>,
    /// Print a line for each of them, without and with a graph, in seconds, GB/s and GFLOP/s
    #[arg(long, conflicts_with_all = ["raw", "blocking", "bw_unit"])]
    pub(super) compare: bool,
    /// Put the tensors in registered memory
    #[arg(long)]
    pub(super) registered: bool,
    /// Take the inputs from a file of float32 numbers, of which each rank has an equal part
    #[arg(long, value_name = "FILE")]
    pub(super) data: Option<PathBuf>,
    #[command(flatten)]
    pub(in crate::cli) nccl_tests: nccl_tests::Flags,
    #[command(flatten)]
    pub(in crate::cli) job: JobArgs,
}

/// Its value is how many of it make a byte.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Unit {
    #[value(name = "GBps")]
    Bytes = 1,
    #[value(name = "Gbps")]
    Bits = 8,
}

/// nccl-tests' 1 and 2 differ by a barrier between the ranks' hosts, which `bench` never has.
fn parse_blocking(text: &str) -> Result<bool> {
    match text.parse::<u8>() {
        Ok(mode @ 0..=2) => Ok(mode > 0),
        _ => bail!(InvalidArgument, "use 1 or 2 to wait for each call, or 0 not to"),
    }
}

fn parse_fraction(text: &str) -> Result<f64> {
    let fraction = text.parse().ok().filter(|&fraction| fraction > 0.0 && fraction <= 1.0);
    fraction.ok_or_else(|| error!(InvalidArgument, "expected a number above 0, and at most 1"))
}

impl Args {
    pub(super) fn scanned_sizes(&self, dtype: DType, world_size: usize) -> Option<Vec<usize>> {
        self.scan
            .then(|| (1..self.maxsize).map(|power| (world_size * dtype.size()) << power).collect())
    }

    pub(super) fn range_of_sizes(&self, default: Size) -> Result<Vec<usize>> {
        let [first, last] = [self.minbytes, self.maxbytes].map(|size| size.unwrap_or(default).0);
        if first > last {
            bail!(
                InvalidArgument,
                "-b is {first} and -e is {last}: the first size is above the last"
            );
        }
        let next = |&size: &usize| match self.stepfactor {
            0 | 1 => size.checked_add(self.stepbytes.0),
            factor => size.checked_mul(factor).map(|size| size.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MAX_SIZES + 1).collect();
        if sizes.len() > MAX_SIZES {
            bail!(InvalidArgument, "that is over {MAX_SIZES} sizes: raise -i, or use -f 2");
        }
        Ok(sizes)
    }
}

#[derive(Clone)]
pub(super) struct DTypes(pub Vec<DType>);

impl FromStr for DTypes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self(DType::ALL.into()));
        }
        text.split(',').map(str::parse).collect::<Result<_>>().map(Self)
    }
}
