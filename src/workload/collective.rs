//! One call of a collective on parts of the command's tensors, for `bench` and `tune`.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::operation::Operation;
use super::work::Work;
use crate::device::Memory;
use crate::error::Result;
use crate::nccl::Session;
use crate::select::Thresholds;
use crate::{AllReduce, Call, Communicator, DType, Exchange, NormOperands, Plan};
use crate::{RunPlan, Strategy, Stream};

#[derive(Clone, Copy)]
pub(crate) enum Implementation<'a> {
    /// Thresholds replace an all-reduce's tuned ones, and so force one of a strategy's algorithms.
    Strategy(Strategy, Option<&'a Thresholds>),
    Plan(&'a Plan),
    /// NCCL alone, without the checks and the watchdog that the `nccl` strategy adds.
    Nccl(&'a Session),
}

impl fmt::Display for Implementation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Strategy(strategy, _) => strategy.fmt(f),
            Self::Plan(_) => f.pad("plan"),
            Self::Nccl(_) => Strategy::Nccl.fmt(f),
        }
    }
}

/// An operation, and the memory in which its tensors lie.
pub(crate) struct Collective<'a> {
    pub comm: &'a Communicator,
    pub stream: &'a Stream,
    pub operation: Operation,
    pub dtype: DType,
    pub input: Arc<Memory>,
    pub output: Arc<Memory>,
    /// These four are empty but for a fused call. The last two have room for float32.
    pub residual: Arc<Memory>,
    pub new_residual: Arc<Memory>,
    pub weight: Arc<Memory>,
    pub shift: Arc<Memory>,
}

impl Collective<'_> {
    pub fn shards(&self) -> (usize, usize) {
        self.operation.flow().shards(self.comm.world_size())
    }

    /// The elements at which the input and the output start. In place, both lie in the output's
    /// memory, and the smaller is this rank's shard of the larger.
    pub fn starts(&self, count: usize, in_place: bool) -> (usize, usize) {
        let (shards_in, shards_out) = self.shards();
        let start = |is_smaller| if in_place && is_smaller { self.comm.rank() * count } else { 0 };
        (start(shards_in < shards_out), start(shards_out < shards_in))
    }

    /// One call on shards of `count` elements. Fails if a tensor does not fit in its memory.
    pub fn call<'a>(
        &'a self,
        by: Implementation<'a>,
        count: usize,
        in_place: bool,
    ) -> Result<Work<'a>> {
        let Self { comm, stream, operation, dtype, .. } = *self;
        let (strategy, forced, (shards_in, shards_out)) = match by {
            Implementation::Strategy(strategy, forced) => (strategy, forced, self.shards()),
            Implementation::Plan(plan) => (Strategy::Auto, None, plan.shards()),
            Implementation::Nccl(nccl) => {
                (Strategy::Nccl, None, operation.flow().shards(nccl.world_size))
            }
        };
        let locate = |memory: &Memory, first: usize, elements: usize| {
            let [offset, bytes] = [first, elements].map(|it| it.saturating_mul(dtype.size()));
            memory.locate(offset, bytes, stream).map(|address| address as *mut c_void)
        };
        let ((from, to), on) = (self.starts(count, in_place), stream.raw());
        let source = if in_place { &self.output } else { &self.input };
        let input = locate(source, from, count.saturating_mul(shards_in))?.cast_const();
        let output = locate(&self.output, to, count.saturating_mul(shards_out))?;
        let (residuals, hidden) = operation.norm_elements(count);
        let residual = if in_place { &self.new_residual } else { &self.residual };
        let row = |memory| locate(memory, 0, hidden * size_of::<f32>() / dtype.size());
        let has_shift = matches!(operation, Operation::Fused(it) if it.norm.has_shift());
        let norm = NormOperands {
            input,
            residual: locate(residual, 0, residuals)?.cast_const(),
            bias: None,
            weight: row(&self.weight)?.cast_const(),
            shift: has_shift.then_some(row(&self.shift)?.cast_const()),
            normed: output,
            new_residual: locate(&self.new_residual, 0, residuals)?,
        };
        let call: Call = match (by, operation) {
            (Implementation::Plan(plan), _) => RunPlan::new(plan, count, dtype).into(),
            (_, Operation::Exchange(pattern)) => {
                Exchange::new(pattern, count, dtype).strategy(strategy).into()
            }
            _ => AllReduce::new(count, dtype).strategy(strategy).into(),
        };
        // SAFETY: `locate` has found each tensor within memory of the stream's device, which the
        // work borrows, as it does the communicator, the plan and the session.
        unsafe {
            Work::new(comm, stream, move || match (operation, by) {
                (Operation::Fused(fusion), _) => {
                    comm.enqueue_norm(fusion.call(count, dtype).strategy(strategy), norm, on)
                }
                (_, Implementation::Nccl(nccl)) => nccl.run(&call.description, (input, output), on),
                _ => comm.enqueue_call(call, forced, (input, output), on),
            })
        }
    }
}
