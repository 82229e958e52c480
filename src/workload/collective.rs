//! One call of a collective on parts of the command's tensors, for `bench` and `tune`.

use std::ffi::c_void;

use super::operation::Operation;
use super::work::Work;
use crate::device::Memory;
use crate::error::Result;
use crate::nccl::Session;
use crate::select::Thresholds;
use crate::{AllReduce, AllReduceRmsNorm, Communicator, DType, Exchange, NormTensors, Plan};
use crate::{RunPlan, Strategy, Stream};

#[derive(Clone, Copy)]
pub(crate) enum Implementation<'a> {
    /// Thresholds replace an all-reduce's tuned ones, and so force one of a strategy's algorithms.
    Strategy(Strategy, Option<&'a Thresholds>),
    Plan(&'a Plan),
    /// NCCL alone, without the checks and the watchdog that the `nccl` strategy adds.
    Nccl(&'a Session),
}

pub(crate) struct Collective<'a> {
    pub operation: Operation,
    pub dtype: DType,
    /// Elements in a shard, which for an all-reduce is the whole tensor.
    pub count: usize,
    /// Each is memory, and the index of the tensor's first element in it.
    pub input: (&'a Memory, usize),
    pub output: (&'a Memory, usize),
    /// The norm's residual, weight and new residual.
    pub of_norm: [&'a Memory; 3],
}

impl<'a> Collective<'a> {
    /// Fails if a tensor does not fit in its memory.
    pub fn work(
        self,
        by: Implementation<'a>,
        comm: &'a Communicator,
        stream: &'a Stream,
    ) -> Result<Work<'a>> {
        let (&Self { operation, dtype, count, .. }, on) = (&self, stream.raw());
        let (strategy, thresholds, (shards_in, shards_out)) = match by {
            Implementation::Strategy(strategy, forced) => {
                (strategy, forced, operation.shards(comm.world_size()))
            }
            Implementation::Plan(plan) => (Strategy::Auto, None, plan.shards()),
            Implementation::Nccl(nccl) => (Strategy::Nccl, None, operation.shards(nccl.world_size)),
        };
        let locate = |(memory, first): (&Memory, usize), elements: usize| {
            let [offset, bytes] = [first, elements].map(|it| it.saturating_mul(dtype.size()));
            memory.locate(offset, bytes, stream).map(|address| address as *mut c_void)
        };
        let input = locate(self.input, count.saturating_mul(shards_in))?.cast_const();
        let output = locate(self.output, count.saturating_mul(shards_out))?;
        // SAFETY: `locate` has found each tensor within memory of the stream's device, which the
        // work borrows, as it does the communicator, the plan and the session.
        unsafe {
            match (operation, by) {
                (_, Implementation::Plan(plan)) => Work::new(comm, stream, move || {
                    comm.enqueue_plan(RunPlan::new(plan, count, dtype), input, output, on)
                }),
                (Operation::AllReduce, Implementation::Nccl(nccl)) => {
                    Work::new(comm, stream, move || {
                        nccl.all_reduce(count, dtype, (input, output), on)
                    })
                }
                (Operation::AllReduce, _) => {
                    let call = AllReduce::new(count, dtype).strategy(strategy);
                    Work::new(comm, stream, move || {
                        comm.enqueue_under(thresholds, call, input, output, on)
                    })
                }
                (Operation::Exchange(pattern), _) => {
                    let call = Exchange::new(pattern, count, dtype).strategy(strategy);
                    Work::new(comm, stream, move || match by {
                        Implementation::Nccl(nccl) => {
                            nccl.exchange(call.shards(), (input, output), on)
                        }
                        _ => comm.enqueue_exchange(call, input, output, on),
                    })
                }
                (Operation::RmsNorm { hidden }, _) => {
                    let [residual, weight, new_residual] = self.of_norm;
                    let tensors = NormTensors {
                        input,
                        residual: locate((residual, 0), count)?.cast_const(),
                        weight: locate((weight, 0), hidden)?.cast_const(),
                        bias: None,
                        normed: output,
                        new_residual: locate((new_residual, 0), count)?,
                    };
                    let call =
                        AllReduceRmsNorm::new(count / hidden, hidden, dtype).strategy(strategy);
                    Work::new(comm, stream, move || comm.enqueue_rms_norm(call, tensors, on))
                }
            }
        }
    }
}
