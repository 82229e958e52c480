//! The collectives that move shards between ranks.

use std::fmt;

/// Which shards a rank sends, and what it does with those that it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pattern {
    /// One shard in, and every rank's out, in rank order.
    AllGather,
    /// A shard for each rank in, and the sum of those for this rank out.
    ReduceScatter,
    /// A shard for each rank in, and one from each rank out.
    AllToAll,
}

impl Pattern {
    /// Every pattern.
    pub const ALL: &[Self] = &[Self::AllGather, Self::ReduceScatter, Self::AllToAll];

    /// How many shards the input has, and how many the output.
    pub fn shards(self, world_size: usize) -> (usize, usize) {
        Flow::of(Some(self)).shards(world_size)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Flow::of(Some(*self)).name)
    }
}

/// How a collective moves data. Its tensors' sizes, its rule for running in place, its kernel's mode
/// and its form in NCCL all follow from this.
#[derive(Clone, Copy)]
pub(crate) struct Flow {
    pub name: &'static str,
    /// Whether the input has a shard for each rank. If not, every rank gets the whole input.
    pub splits: bool,
    /// Whether the output has a shard from each rank. If not, what the ranks send is summed.
    pub joins: bool,
}

impl Flow {
    /// With no pattern, the all-reduce.
    pub fn of(pattern: Option<Pattern>) -> Self {
        let (name, splits, joins) = match pattern {
            None => ("all-reduce", false, false),
            Some(Pattern::AllGather) => ("all-gather", false, true),
            Some(Pattern::ReduceScatter) => ("reduce-scatter", true, false),
            Some(Pattern::AllToAll) => ("all-to-all", true, true),
        };
        Self { name, splits, joins }
    }

    pub fn sums(self) -> bool {
        !self.joins
    }

    /// How many shards the input has, and how many the output.
    pub fn shards(self, world_size: usize) -> (usize, usize) {
        let shards = |has_many| if has_many { world_size } else { 1 };
        (shards(self.splits), shards(self.joins))
    }
}
