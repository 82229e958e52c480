//! The plugin between two all-reduces, which keeps the values small. Only `chain` registers it.

use std::cell::Cell;
use std::ffi::CStr;
use std::fmt;
use std::sync::LazyLock;

use crate::Communicator;
use crate::abi::{trtar_field, trtar_step_args};
use crate::device::Kernel;
use crate::error::{Result, error};
use crate::layout::PACKET_BYTES;
use crate::plugin::{CallFields, Field, Fields, Operands, Plugin};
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

#[derive(Clone)]
pub(super) struct Step {
    /// The number of the all-reduce that it follows, from 1. With 0 it launches an empty kernel,
    /// and takes an all-reduce's place for `--baseline`.
    layer: u32,
}

impl Plugin for Step {
    const NAME: &CStr = c"ChainStep";
    const FIELDS: &[trtar_field] = &[Field::integer(c"layer", None)];

    fn from_fields(fields: &Fields) -> Result<Self> {
        Ok(Self { layer: fields.integer("layer", 0..=u32::MAX)?.unwrap_or(1) })
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.layer.to_le_bytes().into()
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes =
            bytes.try_into().map_err(|_| error!(InvalidArgument, "the engine is damaged"))?;
        Ok(Self { layer: u32::from_le_bytes(bytes) })
    }

    fn call(&self) -> &CallFields {
        static DEFAULTS: LazyLock<CallFields> = LazyLock::new(CallFields::default);
        &DEFAULTS
    }

    unsafe fn enqueue(&self, comm: &Communicator, on: &Operands) -> Result<()> {
        if self.layer > 0 && SKIP_STEPS.get() {
            return Ok(());
        }
        let (device, count, dtype) =
            (comm.device(), on.tensors[0].count()?, on.tensors[0].dtype()?);
        let grid = device.plain_grid((count * dtype.size()).div_ceil(PACKET_BYTES));
        let args = trtar_step_args {
            input: on.inputs[0],
            output: on.outputs[0],
            count: count as u64,
            layer: self.layer,
            rank: comm.rank() as u32,
        };
        let (kernel, grid) = match self.layer {
            0 => (Kernel::Empty, Grid { blocks: 1, ..grid }),
            _ => (Kernel::ChainStep(dtype), grid),
        };
        // SAFETY: the caller's promise.
        unsafe { device.launch(kernel, grid, &args, on.stream) }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("step")
    }
}
