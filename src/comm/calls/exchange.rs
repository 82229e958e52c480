//! All-gather, reduce-scatter and all-to-all.

use std::ffi::c_void;
use std::fmt;

use crate::comm::{Call, Communicator};
use crate::device::{Buffer, RawStream, Stream};
use crate::dtype::{DType, Element};
use crate::error::{Result, bail};
use crate::operation::{Description, Operation};
use crate::pattern::Pattern;
use crate::strategy::Strategy;

/// What the ranks of an all-gather, a reduce-scatter or an all-to-all must agree on.
///
/// A tensor of one shard has the shape `[rows, count]`, and one with a shard for each rank
/// `[rows, ranks, count]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exchange {
    /// Which of the three it is.
    pub pattern: Pattern,
    /// Elements in a row of one shard.
    pub count: usize,
    /// 1 by default, which splits and joins on the first axis.
    pub rows: usize,
    /// `None` counts bytes, of any type. Reduce-scatter needs a type.
    pub dtype: Option<DType>,
    /// `Auto` by default. `OneShot` never waits at a barrier, and `Nccl` hands the call over.
    pub strategy: Strategy,
    /// As [`AllReduce::tag`](crate::AllReduce::tag).
    pub tag: u32,
}

impl Exchange {
    /// A call on shards of `count` elements.
    pub fn new(pattern: Pattern, count: usize, dtype: impl Into<Option<DType>>) -> Self {
        Self { pattern, count, rows: 1, dtype: dtype.into(), strategy: Strategy::Auto, tag: 0 }
    }

    /// With that many rows, each of which is split or joined by itself.
    pub fn rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// With another strategy.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// With a tag.
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    pub(crate) fn check_strategy(pattern: Pattern, strategy: Strategy) -> Result<()> {
        if matches!(strategy, Strategy::TwoShot | Strategy::Ring) {
            bail!(
                InvalidArgument,
                "{pattern} has no strategy {strategy}: use auto, oneshot or nccl"
            );
        }
        Ok(())
    }
}

impl From<Exchange> for Call<'_> {
    fn from(Exchange { pattern, count: length, rows, dtype, strategy, tag }: Exchange) -> Self {
        let operation = Operation::Exchange(pattern);
        let description = Description::new(operation, (rows, length), dtype, strategy, tag);
        Self { description, plan: None }
    }
}

impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Call::from(*self).description.fmt(f)
    }
}

impl Communicator {
    /// Enqueues the copy of every rank's `input` into `output`, in rank order.
    pub fn all_gather<T: Element>(
        &self,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
        strategy: Strategy,
        stream: &Stream,
    ) -> Result<()> {
        self.exchange_buffers(Pattern::AllGather, input, output, strategy, stream)
    }

    /// Enqueues the sum of this rank's part of every rank's `input` into `output`. Short of
    /// [`Compression::Int8`](crate::Compression::Int8), it has the bits that an exact all-reduce gives.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
        strategy: Strategy,
        stream: &Stream,
    ) -> Result<()> {
        self.exchange_buffers(Pattern::ReduceScatter, input, output, strategy, stream)
    }

    /// Enqueues the copy of this rank's part of every rank's `input` into `output`, in rank order.
    pub fn all_to_all<T: Element>(
        &self,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
        strategy: Strategy,
        stream: &Stream,
    ) -> Result<()> {
        self.exchange_buffers(Pattern::AllToAll, input, output, strategy, stream)
    }

    fn exchange_buffers<T: Element>(
        &self,
        pattern: Pattern,
        input: &Buffer<T>,
        output: &mut Buffer<T>,
        strategy: Strategy,
        stream: &Stream,
    ) -> Result<()> {
        let count = input.len() / pattern.shards(self.world_size()).0;
        self.run(Exchange::new(pattern, count, T::DTYPE).strategy(strategy), input, output, stream)
    }

    /// As [`enqueue`](Self::enqueue), for an exchange.
    ///
    /// An all-to-all's output may be its input. With one row, the lone shard of the other two may
    /// be this rank's part of the larger tensor.
    ///
    /// # Safety
    /// `input` and `output` hold the shards that `call` describes on this device, and stay alive
    /// until the call has run. `stream` is a live stream of this device.
    pub unsafe fn enqueue_exchange(
        &self,
        call: Exchange,
        input: *const c_void,
        output: *mut c_void,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_call(call.into(), None, (input, output), stream) }
    }
}
