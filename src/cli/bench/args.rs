//! The arguments of `bench`, named and defaulted as in nccl-tests.

use std::fmt;
use std::str::FromStr;

use clap::value_parser;

use crate::cli::job::JobArgs;
use crate::cli::size::Size;
use crate::error::{Error, Result, bail};
use crate::{DType, Strategy};

const MAX_SIZES: usize = 100_000;

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Collective {
    /// The sum of every rank's tensor
    AllReduce(Args),
}

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The first size in bytes; K, M and G are powers of 1024
    #[arg(short = 'b', long, value_name = "BYTES", default_value = "32M")]
    minbytes: Size,
    /// The last size
    #[arg(short = 'e', long, value_name = "BYTES", default_value = "32M")]
    maxbytes: Size,
    /// Add this between sizes
    #[arg(short = 'i', long, value_name = "BYTES", default_value = "1M")]
    stepbytes: Size,
    /// Multiply by this between sizes instead, if over 1
    #[arg(short = 'f', long, value_name = "FACTOR", default_value_t = 1)]
    stepfactor: usize,
    /// Timed calls
    #[arg(short = 'n', long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub(super) iters: u32,
    /// Untimed calls before them
    #[arg(short = 'w', long = "warmup_iters", alias = "warmup-iters", default_value_t = 5)]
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
    /// A list of auto, oneshot, twoshot, ring and nccl
    #[arg(long, value_delimiter = ',', default_value = "auto")]
    pub(super) strategy: Vec<Contender>,
    /// Put the tensors in registered memory
    #[arg(long)]
    pub(super) registered: bool,
    #[command(flatten)]
    pub(super) job: JobArgs,
}

impl Args {
    pub(super) fn sizes(&self) -> Result<Vec<usize>> {
        let (first, last) = (self.minbytes.0, self.maxbytes.0);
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contender {
    Ours(Strategy),
    Nccl,
}

impl FromStr for Contender {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        name.parse().map(
            |strategy| if strategy == Strategy::Nccl { Self::Nccl } else { Self::Ours(strategy) },
        )
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ours(strategy) => strategy.fmt(f),
            Self::Nccl => f.pad("nccl"),
        }
    }
}
