//! The one description of a call. The checks on its tensors, the signature that the ranks compare,
//! its name in errors and its form in NCCL all follow from it.

mod epilogue;
mod extent;
mod origin;
mod signature;

use std::ffi::c_void;
use std::fmt;

pub(crate) use self::epilogue::{Epilogue, Numbers};
pub(crate) use self::extent::{Extent, count_of};
pub(crate) use self::origin::Origin;
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::pattern::{Flow, Pattern};
use crate::strategy::Strategy;

/// A call's input and output.
pub(crate) type Tensors = (*const c_void, *mut c_void);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    AllReduce,
    Fused(Epilogue),
    /// A product and its sum, whose rows and length are those of its output.
    MatMul {
        biased: bool,
        has_residual: bool,
    },
    Exchange(Pattern),
    /// An execution plan, which does what the pattern names, or else an all-reduce.
    Plan(Option<Pattern>),
}

/// All that the ranks of a call must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Description {
    pub operation: Operation,
    pub rows: usize,
    /// The elements in a row of one shard.
    pub length: usize,
    /// `None` for bytes.
    pub dtype: Option<DType>,
    pub strategy: Strategy,
    pub tag: u32,
    pub origin: Origin,
    /// How many calls the rank has refused before this one. The launch fills it in.
    pub refusals: u32,
}

impl Description {
    pub fn new(
        operation: Operation,
        (rows, length): (usize, usize),
        dtype: Option<DType>,
        strategy: Strategy,
        tag: u32,
    ) -> Self {
        Self {
            operation,
            rows,
            length,
            dtype,
            strategy,
            tag,
            origin: Origin::default(),
            refusals: 0,
        }
    }

    pub fn flow(&self) -> Flow {
        Flow::of(match self.operation {
            Operation::AllReduce | Operation::Fused(_) | Operation::MatMul { .. } => None,
            Operation::Exchange(pattern) => Some(pattern),
            Operation::Plan(pattern) => pattern,
        })
    }

    /// The rows, and the bytes in a row of one shard. Every empty shape gives the same, as it does
    /// the same signature.
    pub fn rows_and_bytes(&self) -> (usize, usize) {
        match (self.rows, self.length) {
            (0, _) | (_, 0) => (1, 0),
            (rows, length) => (rows, length * self.dtype.map_or(1, DType::size)),
        }
    }

    /// The elements of the input, and those of the output.
    pub fn counts(&self, world_size: usize) -> Result<(usize, usize)> {
        let (shards_in, shards_out) = self.flow().shards(world_size);
        let count = |shards| count_of(&[self.rows, shards, self.length]);
        Ok((count(shards_in)?, count(shards_out)?))
    }

    /// Checks the tensors' addresses. `never_in_place` is why they must lie apart, if they must.
    pub fn check(
        &self,
        (input, output): Tensors,
        (rank, world_size): (usize, usize),
        never_in_place: Option<&str>,
    ) -> Result<()> {
        let flow @ Flow { name, splits, joins } = self.flow();
        if flow.sums() && self.dtype.is_none() {
            bail!(InvalidArgument, "{name} cannot sum bytes: use float16, bfloat16 or float32");
        }
        let (count_in, count_out) = self.counts(world_size)?;
        let input = Extent::new("input", input, count_in, self.dtype)?;
        let output = Extent::new("output", output, count_out, self.dtype)?;
        let (shard, whole) = if splits { (output, input) } else { (input, output) };
        match never_in_place {
            Some(why) => input.check_apart(&output, why),
            None if splits == joins => input.check_same_or_apart(&output),
            None if self.rows == 1 && shard.is_part(rank, &whole) => Ok(()),
            None => input.check_apart(
                &output,
                "in place, the one shard is this rank's part of the other tensor, in one row",
            ),
        }
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, rows, length, dtype, strategy, tag, .. } = self;
        let dtype = dtype.map_or("bytes".into(), |dtype| dtype.to_string());
        match operation {
            Operation::Plan(_) => return write!(f, "a plan on {length} {dtype}, marked {tag:08x}"),
            Operation::AllReduce => write!(f, "all-reduce of"),
            Operation::Fused(Epilogue { norm, biased, .. }) => {
                write!(f, "all-reduce{} and {norm} of", if *biased { ", bias" } else { "" })
            }
            Operation::MatMul { biased, has_residual } => {
                let bias = if *biased { ", bias" } else { "" };
                let residual = if *has_residual { ", residual" } else { "" };
                write!(f, "product{bias}{residual} and all-reduce of")
            }
            Operation::Exchange(pattern) => write!(f, "{pattern} with shards of"),
        }?;
        if *rows != 1 {
            write!(f, " {rows} x")?;
        }
        write!(f, " {length} {dtype}, {strategy}, tag {tag}")?;
        match operation {
            Operation::Fused(epilogue) => epilogue.fmt_settings(f),
            _ => Ok(()),
        }
    }
}
