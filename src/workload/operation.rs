//! What `bench` can time, and what a size means for each, as in nccl-tests.

use std::fmt;

use crate::pattern::Flow;
use crate::{AllReduceNorm, DType, Norm, Pattern, Plan};

/// A fused call, whatever its rows and its type.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Fusion {
    pub norm: Norm,
    pub hidden: usize,
    pub weight_offset: f32,
    pub float32_weight: bool,
    pub out_scale: Option<f32>,
}

impl Fusion {
    pub fn call(self, count: usize, dtype: DType) -> AllReduceNorm {
        AllReduceNorm::new(self.norm, count / self.hidden, self.hidden, dtype)
            .weight_dtype(if self.float32_weight { DType::Float32 } else { dtype })
            .weight_offset(self.weight_offset)
            .out_scale(self.out_scale)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operation {
    AllReduce,
    Fused(Fusion),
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
            Self::Fused(Fusion { hidden, .. }) => (elements / hidden).max(elements.min(1)) * hidden,
            Self::Exchange(_) => elements / world_size,
        }
    }

    /// The elements of the larger tensor.
    pub fn elements(self, count: usize, world_size: usize) -> usize {
        let (shards_in, shards_out) = self.flow().shards(world_size);
        count * shards_in.max(shards_out)
    }

    /// The elements of the residual and of the weight, which only a fused call has.
    pub fn norm_elements(self, count: usize) -> (usize, usize) {
        if let Self::Fused(fusion) = self { (count, fusion.hidden) } else { (0, 0) }
    }

    /// How many tensors of the larger one's size a rank needs.
    pub fn tensors(self) -> usize {
        if matches!(self, Self::Fused(_)) { 4 } else { 2 }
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
            Self::Fused(it) => write!(f, "all-reduce-{}", it.norm.to_string().to_lowercase()),
            _ => f.pad(self.flow().name),
        }
    }
}
