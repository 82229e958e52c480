//! The trait that each plugin implements.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use super::call_fields::CallFields;
use super::fields::Fields;
use super::tensor::{Operands, TrtType};
use super::version::header_major;
use crate::abi::{trtar_field, trtar_scaling, trtar_tensor};
use crate::comm::Communicator;
use crate::error::Result;

/// Which of TensorRT's plugin interfaces a creator implements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interface {
    V2DynamicExt = 2,
    V3 = 3,
}

impl Interface {
    /// The one for the TensorRT whose headers this build used.
    pub fn native() -> Self {
        if header_major() >= 10 { Self::V3 } else { Self::V2DynamicExt }
    }
}

/// A layer's settings, and what it does with a communicator.
pub(crate) trait Plugin: Clone {
    const NAME: &'static CStr;
    const FIELDS: &'static [trtar_field] = &CallFields::FIELDS;
    /// How many inputs it may have. Every output has the first input's shape, with one axis scaled if
    /// [`Self::scaling`] says so.
    const INPUTS: RangeInclusive<usize> = 1..=1;
    const OUTPUTS: usize = 1;
    /// A plugin that does not sum only copies, and so takes any type of whole bytes.
    const SUMS: bool = true;
    /// What an error adds to "takes one type", if [`Self::takes_after`] allows more.
    const OTHER_TYPES: &'static str = "";
    /// A product takes only the 16-bit types, and may need cuBLASLt.
    const MULTIPLIES: bool = false;

    fn from_fields(fields: &Fields) -> Result<Self>;
    fn from_bytes(bytes: &[u8]) -> Result<Self>;
    fn call(&self) -> &CallFields;

    fn to_bytes(&self) -> Vec<u8> {
        self.call().to_bytes(&[])
    }

    /// Shown in logs and by the engine inspector. It is also the layer's id in TensorRT's timing cache.
    fn description(&self) -> String {
        self.call().to_string()
    }

    /// The number of inputs. TensorRT does not pass it to `enqueue`, so a plugin with an optional
    /// input must store it.
    fn inputs(&self) -> usize {
        *Self::INPUTS.start()
    }

    fn set_inputs(&mut self, _count: usize) {}

    /// Whether an input may have that type, after inputs of the `earlier` ones.
    fn takes_after(&self, earlier: &[TrtType], next: TrtType) -> bool {
        next == earlier[0]
    }

    fn output_type(&self, _output: usize, first_input: TrtType) -> TrtType {
        first_input
    }

    /// How an axis of the output differs from the input's, given the number of axes.
    fn scaling(&self, _axes: i32) -> Option<trtar_scaling> {
        None
    }

    /// The inputs have their largest shapes, and have not been checked.
    fn scratch_bytes(&self, _inputs: &[trtar_tensor]) -> usize {
        0
    }

    fn check_shapes(&self, _inputs: &[trtar_tensor]) -> Result<()> {
        Ok(())
    }

    /// # Safety
    /// The operands are as described, and of the communicator's device.
    unsafe fn enqueue(&self, comm: &Communicator, on: &Operands) -> Result<()>;
}
