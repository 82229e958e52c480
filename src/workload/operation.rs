//! What `bench` can time, and what a size means for each, as in nccl-tests.

use std::fmt;

use crate::pattern::Flow;
use crate::{DType, Pattern, Plan};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    AllReduce,
    RmsNorm { hidden: usize },
    Exchange(Pattern),
}

impl Operation {
    pub fn of(plan: &Plan) -> Self {
        plan.pattern().map_or(Self::AllReduce, Self::Exchange)
    }

    pub fn flow(self) -> Flow {
        Flow::of(if let Self::Exchange(pattern) = self { Some(pattern) } else { None })
    }

    /// The count of a call whose larger tensor has about that size: whole shards, or whole rows.
    pub fn count(self, bytes: usize, dtype: DType, world_size: usize) -> usize {
        let elements = bytes / dtype.size();
        match self {
            Self::AllReduce => elements,
            Self::RmsNorm { hidden } => (elements / hidden).max(elements.min(1)) * hidden,
            Self::Exchange(_) => elements / world_size,
        }
    }

    /// The elements of the larger tensor.
    pub fn elements(self, count: usize, world_size: usize) -> usize {
        let (shards_in, shards_out) = self.flow().shards(world_size);
        count * shards_in.max(shards_out)
    }

    /// The elements of the residual and of the weight, which only the norm has.
    pub fn norm_elements(self, count: usize) -> (usize, usize) {
        if let Self::RmsNorm { hidden } = self { (count, hidden) } else { (0, 0) }
    }

    /// How many tensors of the larger one's size a rank needs.
    pub fn tensors(self) -> usize {
        if matches!(self, Self::RmsNorm { .. }) { 4 } else { 2 }
    }

    /// The bytes that a rank sends, as a multiple of the size: nccl-tests' ratio of busbw to algbw.
    pub fn bus_factor(self, world_size: usize) -> f64 {
        let passes = if matches!(self, Self::Exchange(_)) { 1.0 } else { 2.0 };
        passes * (world_size - 1) as f64 / world_size as f64
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RmsNorm { .. } => f.write_str("all-reduce-rmsnorm"),
            _ => f.pad(self.flow().name),
        }
    }
}
