//! Calls that run an execution plan.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Mutex;

use super::Communicator;
use super::extent::{Extent, count_of};
use super::kernels::Kernels;
use super::signature::{Operation, Signature};
use crate::abi::{trtar_plan_args, trtar_plan_block, trtar_plan_operand, trtar_plan_step};
use crate::device::{Buffer, Memory, RawStream, Stream};
use crate::dtype::{DType, Element};
use crate::error::{Result, bail, error, lock};
use crate::layout::PACKET_BYTES;
use crate::plan::Plan;
use crate::strategy::Strategy;

/// What the ranks of a call of a plan must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunPlan<'a> {
    /// The algorithm.
    pub plan: &'a Plan,
    /// Elements in a shard, which for an all-reduce is the whole tensor.
    pub count: usize,
    /// Their type.
    pub dtype: DType,
    /// As [`AllReduce::tag`](crate::AllReduce::tag).
    pub tag: u32,
}

impl<'a> RunPlan<'a> {
    /// A call on shards of `count` elements.
    pub fn new(plan: &'a Plan, count: usize, dtype: DType) -> Self {
        Self { plan, count, dtype, tag: 0 }
    }

    /// With a tag.
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    fn validate(&self, rank: usize, input: *const c_void, output: *mut c_void) -> Result<()> {
        let (Self { plan, count, dtype, .. }, (shards_in, shards_out)) =
            (*self, self.plan.shards());
        let extent = |name, start, shards| {
            Extent::new(name, start, count_of(&[shards, count])?, Some(dtype))
        };
        let (input, output) =
            (extent("input", input, shards_in)?, extent("output", output, shards_out)?);
        plan.check_count(count, dtype)?;
        if !plan.allows_in_place() {
            return input.check_apart(&output, "this plan does not run in place");
        }
        let remedy = "in place, the one shard is this rank's part of the other tensor";
        input.check_in_place_or_apart(&output, plan.pattern(), rank, remedy)
    }

    /// A header has no room for both the digest and the tag, so it holds them mixed.
    fn signature(&self) -> Signature {
        let [a, b, c, d, ..] = *self.plan.digest();
        let (dtype, tag) = (Some(self.dtype), self.tag ^ u32::from_le_bytes([a, b, c, d]));
        Signature {
            operation: Operation::Plan,
            rows: 1,
            length: self.count,
            dtype,
            strategy: Strategy::Auto,
            tag,
        }
    }
}

/// This rank's code of each plan that it has run. Graphs point into it, so it stays for good.
#[derive(Default)]
pub(super) struct Uploads(Mutex<HashMap<[u8; 32], Memory>>);

impl Uploads {
    fn get(&self, plan: &Plan, rank: usize, stream: &Stream) -> Result<*const trtar_plan_block> {
        let mut uploads = lock(&self.0);
        if let Some(memory) = uploads.get(plan.digest()) {
            return Ok(memory.at(0));
        }
        let codes = plan.code_of(rank);
        let steps: Vec<_> = codes.iter().flat_map(|code| code.steps.clone()).collect();
        let operands: Vec<_> = codes.iter().flat_map(|code| code.operands.clone()).collect();
        let steps_at = (codes.len() * size_of::<trtar_plan_block>())
            .next_multiple_of(align_of::<trtar_plan_step>());
        let operands_at = steps_at + size_of_val(&steps[..]);
        let memory = Memory::allocate(stream.device(), operands_at + size_of_val(&operands[..]))?;
        let mut next =
            (memory.at::<trtar_plan_step>(steps_at), memory.at::<trtar_plan_operand>(operands_at));
        let blocks = codes.iter().map(|code| {
            let (steps, operands) = next;
            next =
                (steps.wrapping_add(code.steps.len()), operands.wrapping_add(code.operands.len()));
            trtar_plan_block {
                steps,
                operands,
                step_count: code.steps.len() as u32,
                operand_count: code.operands.len() as u32,
            }
        });
        memory.write(0, &blocks.collect::<Vec<_>>(), stream)?;
        memory.write(steps_at, &steps, stream)?;
        memory.write(operands_at, &operands, stream)?;
        Ok(uploads.entry(*plan.digest()).or_insert(memory).at(0))
    }
}

impl Communicator {
    /// Puts this rank's part of a plan on the device, unless it is there already. The first call of
    /// a plan does so too, but then allocates and cannot be captured. It waits for no peer.
    pub fn prepare_plan(&self, plan: &Plan) -> Result<()> {
        self.upload(plan).map(drop)
    }

    fn upload(&self, plan: &Plan) -> Result<(&Kernels, *const trtar_plan_block)> {
        if plan.world_size() != self.world_size() {
            bail!(
                InvalidArgument,
                "plan {:?} is for {} ranks, but the group has {}",
                plan.name(),
                plan.world_size(),
                self.world_size()
            );
        }
        let kernels = self.0.get()?.kernels.as_deref().ok_or_else(|| {
            error!(Unavailable, "a plan needs peer access, and this group hands its calls to NCCL")
        })?;
        Ok((kernels, self.0.uploads.get(plan, self.rank(), kernels.workspace.side_stream())?))
    }

    /// Enqueues a plan from `input` to `output`, or with no output in place.
    pub fn run_plan<T: Element>(
        &self,
        plan: &Plan,
        input: &mut Buffer<T>,
        output: Option<&mut Buffer<T>>,
        stream: &Stream,
    ) -> Result<()> {
        let (input, output) = (&*input, output.map_or(&*input, |output| &*output));
        let (shards_in, shards_out) = plan.shards();
        let count = input.len() / shards_in;
        if (input.len(), output.len()) != (shards_in * count, shards_out * count) {
            bail!(
                InvalidArgument,
                "plan {:?} takes {shards_in} equal shards to {shards_out}, but the input has {} elements, and the output {}",
                plan.name(),
                input.len(),
                output.len()
            );
        }
        let _in_use = self.access([input], [output], stream)?;
        // SAFETY: the buffers have those sizes, and wait for this device when dropped.
        unsafe {
            self.enqueue_plan(
                RunPlan::new(plan, count, T::DTYPE),
                input.as_ptr(),
                output.as_ptr(),
                stream.raw(),
            )
        }
    }

    /// As [`enqueue`](Self::enqueue), for a plan that has been [prepared](Self::prepare_plan).
    ///
    /// # Safety
    /// `input` and `output` hold the plan's [shards](Plan::shards) on this device, and stay alive
    /// until the call has run. `stream` is a live stream of this device.
    pub unsafe fn enqueue_plan(
        &self,
        call: RunPlan,
        input: *const c_void,
        output: *mut c_void,
        stream: RawStream,
    ) -> Result<()> {
        self.status()?;
        let (kernels, code) = self.upload(call.plan)?;
        call.validate(self.rank(), input, output)?;
        let (needs, (input_chunks, output_chunks)) = (call.plan.needs(), call.plan.chunks());
        let columns = call.count * call.dtype.size() / call.plan.granule_bytes();
        let mut args = trtar_plan_args {
            code,
            columns: columns
                .try_into()
                .map_err(|_| error!(InvalidArgument, "a chunk of a plan must be under 64 GiB"))?,
            blocks: needs.blocks,
            input_chunks,
            output_chunks,
            scratch_chunks: needs.scratch_chunks,
            slots: needs.slots,
            signals: needs.signals,
            whole: needs.whole,
            touches_peer_tensors: needs.touches_peer_tensors.into(),
            fast_path: needs.has_fast_path.into(),
            ..Default::default()
        };
        (args.call.input, args.call.output) = (input, output);
        let schedule = kernels.schedule_plan(&mut args)?;
        let bytes =
            [input_chunks, output_chunks].map(|chunks| chunks as usize * columns * PACKET_BYTES);
        // SAFETY: the caller's promise, and the code stays as long as the communicator.
        self.submit(stream, || unsafe {
            kernels.launch_plan(call.signature(), call.dtype, args, &schedule, bytes, stream)
        })
    }
}
