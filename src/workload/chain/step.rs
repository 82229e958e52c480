//! The plugin between two all-reduces, which keeps the values small. Only `chain` registers it.

use std::cell::Cell;
use std::ffi::CStr;

use crate::Communicator;
use crate::abi::trtar_step_args;
use crate::error::Result;
use crate::kernels::{CHAIN_STEP, EMPTY};
use crate::layout::PACKET_BYTES;
use crate::plugin::{CallFields, Fields, Operands, Plugin};
use crate::select::Grid;

thread_local! {
    static SKIP_STEPS: Cell<bool> = const { Cell::new(false) };
}

/// Steps that this thread enqueues within `body` launch nothing, so only all-reduces are timed.
pub(crate) fn without_steps<T>(body: impl FnOnce() -> T) -> T {
    SKIP_STEPS.set(true);
    let result = body();
    SKIP_STEPS.set(false);
    result
}

/// Its tag is the number of the all-reduce that it follows, from 1. With 0 it launches an empty
/// kernel, and takes an all-reduce's place for `--baseline`.
#[derive(Clone)]
pub(super) struct Step(CallFields);

impl Plugin for Step {
    const NAME: &CStr = c"ChainStep";

    fn from_fields(fields: &Fields) -> Result<Self> {
        CallFields::from_fields(fields).map(Self)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        CallFields::from_bytes(bytes, |call, []| Some(Self(call)))
    }

    fn call(&self) -> &CallFields {
        &self.0
    }

    fn description(&self) -> String {
        "step".into()
    }

    unsafe fn enqueue(&self, comm: &Communicator, on: &Operands) -> Result<()> {
        let layer = self.0.tag;
        if layer > 0 && SKIP_STEPS.get() {
            return Ok(());
        }
        let (device, count, dtype) =
            (comm.device(), on.tensors[0].count()?, on.tensors[0].dtype()?);
        let grid = device.plain_grid((count * dtype.size()).div_ceil(PACKET_BYTES));
        let args = trtar_step_args {
            input: on.inputs[0],
            output: on.outputs[0],
            count: count as u64,
            layer,
            rank: comm.rank() as u32,
        };
        let (kernel, grid) = match layer {
            0 => (EMPTY.only(), Grid { blocks: 1, ..grid }),
            _ => (CHAIN_STEP.kernel(Some(dtype), None)?, grid),
        };
        // SAFETY: the caller's promise.
        unsafe { device.launch(kernel, grid, &args, on.stream) }
    }
}
