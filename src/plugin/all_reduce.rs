//! The `AllReduce` plugin.

use std::ffi::CStr;
use std::fmt;

use super::call_fields::CallFields;
use super::class::Plugin;
use super::fields::Fields;
use super::tensor::Operands;
use crate::abi::trtar_field;
use crate::comm::{AllReduce, Communicator};
use crate::error::Result;

#[derive(Clone)]
pub(super) struct AllReduceLayer(CallFields);

impl Plugin for AllReduceLayer {
    const NAME: &CStr = c"AllReduce";
    const FIELDS: &[trtar_field] = &CallFields::FIELDS;

    fn from_fields(fields: &Fields) -> Result<Self> {
        CallFields::from_fields(fields)?.for_pattern(None).map(Self)
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes(&[])
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        CallFields::from_bytes(bytes, |call, []| call.for_pattern(None).ok().map(Self))
    }

    fn call(&self) -> &CallFields {
        &self.0
    }

    unsafe fn enqueue(&self, comm: &Communicator, on: &Operands) -> Result<()> {
        let count = on.tensors[0].count()?;
        // SAFETY: the caller's promise.
        if let Some(enqueued) = unsafe { self.0.run_plan(comm, count, on) } {
            return enqueued;
        }
        let call = AllReduce::new(count, on.tensors[0].dtype()?);
        let call = call.strategy(self.0.strategy).tag(self.0.tag);
        // SAFETY: the caller's promise.
        unsafe { comm.enqueue(call, on.inputs[0], on.outputs[0], on.stream) }
    }
}

impl fmt::Display for AllReduceLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
