//! Turns a [`Plugin`] into the table of C functions that the shim calls.
//!
//! The shim passes each function a plugin that this same table made, and TensorRT's other arguments
//! as it got them. That is the reason for every `unsafe` block here.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::{CStr, c_char};

use super::class::Plugin;
use super::fields::Fields;
use super::group::{self, Found};
use super::instance::{Instance, check_counts, logged};
use super::tensor::{Operands, TrtType};
use crate::abi::{
    trtar_bytes, trtar_field, trtar_operands, trtar_plugin, trtar_plugin_class, trtar_scaling,
    trtar_tensor,
};
use crate::device::RawStream;

const NAMESPACE: &CStr = c"trt_allreduce";

pub(super) fn class_of<P: Plugin>() -> trtar_plugin_class {
    trtar_plugin_class {
        name: P::NAME.as_ptr(),
        version: c"1".as_ptr(),
        space: NAMESPACE.as_ptr(),
        fields: P::FIELDS.as_ptr(),
        field_count: P::FIELDS.len() as i32,
        output_count: P::OUTPUTS as i32,
        create: Some(create::<P>),
        deserialize: Some(deserialize::<P>),
        clone: Some(clone::<P>),
        destroy: Some(destroy::<P>),
        state: Some(state::<P>),
        description: Some(description::<P>),
        accepts: Some(accepts::<P>),
        declare_types: Some(declare_types::<P>),
        output_type: Some(output_type::<P>),
        supports: Some(supports::<P>),
        configure: Some(configure::<P>),
        input_count: Some(input_count::<P>),
        scaling: Some(scaling::<P>),
        scratch_bytes: Some(scratch_bytes::<P>),
        attach: Some(attach::<P>),
        detach: Some(detach::<P>),
        enqueue: Some(enqueue::<P>),
    }
}

unsafe fn instance<'a, P>(raw: *const trtar_plugin) -> &'a Instance<P> {
    unsafe { &*raw.cast() }
}

unsafe extern "C" fn create<P: Plugin>(
    fields: *const trtar_field,
    count: i32,
    building: bool,
) -> *mut trtar_plugin {
    Instance::create(building, || {
        P::from_fields(&unsafe { Fields::read(fields, count, P::FIELDS) }?)
    })
}

unsafe extern "C" fn deserialize<P: Plugin>(
    state: trtar_bytes,
    building: bool,
) -> *mut trtar_plugin {
    let bytes = if state.data.is_null() {
        &[]
    } else {
        unsafe { std::slice::from_raw_parts(state.data, state.size) }
    };
    Instance::create(building, || P::from_bytes(bytes))
}

unsafe extern "C" fn clone<P: Plugin>(raw: *const trtar_plugin) -> *mut trtar_plugin {
    unsafe { instance::<P>(raw) }.clone().into_raw()
}

unsafe extern "C" fn destroy<P: Plugin>(raw: *mut trtar_plugin) {
    let instance = unsafe { Box::from_raw(raw.cast::<Instance<P>>()) };
    logged::<P, _>(|| {
        drop(instance);
        Ok(())
    });
}

unsafe extern "C" fn state<P: Plugin>(raw: *const trtar_plugin) -> trtar_bytes {
    let state = &unsafe { instance::<P>(raw) }.state;
    trtar_bytes { data: state.as_ptr(), size: state.len() }
}

unsafe extern "C" fn description<P: Plugin>(raw: *const trtar_plugin) -> *const c_char {
    unsafe { instance::<P>(raw) }.description.as_ptr()
}

unsafe extern "C" fn accepts<P: Plugin>(inputs: i32, outputs: i32) -> bool {
    logged::<P, _>(|| check_counts::<P>(inputs, outputs)).is_some()
}

unsafe extern "C" fn declare_types<P: Plugin>(
    raw: *mut trtar_plugin,
    types: *const i32,
    count: i32,
) -> bool {
    let instance = unsafe { &mut *raw.cast::<Instance<P>>() };
    let declare = || {
        check_counts::<P>(count, P::OUTPUTS as i32)?;
        let types = unsafe { std::slice::from_raw_parts(types, count as usize) };
        instance.declare_types(types.iter().copied().map(TrtType).collect())
    };
    logged::<P, _>(declare).is_some()
}

unsafe extern "C" fn output_type<P: Plugin>(
    raw: *const trtar_plugin,
    output: i32,
    first: i32,
) -> i32 {
    unsafe { instance::<P>(raw) }.plugin.output_type(output as usize, TrtType(first)).0
}

unsafe extern "C" fn supports<P: Plugin>(
    raw: *const trtar_plugin,
    tensors: *const trtar_tensor,
    position: i32,
    inputs: i32,
) -> bool {
    let tensors = unsafe { std::slice::from_raw_parts(tensors, position as usize + 1) };
    unsafe { instance::<P>(raw) }.supports(tensors, inputs as usize)
}

unsafe extern "C" fn configure<P: Plugin>(
    raw: *mut trtar_plugin,
    inputs: *const trtar_tensor,
    count: i32,
) -> bool {
    let instance = unsafe { &mut *raw.cast::<Instance<P>>() };
    let configure = || {
        check_counts::<P>(count, P::OUTPUTS as i32)?;
        let before = instance.plugin.inputs();
        instance.plugin.set_inputs(count as usize);
        if before != count as usize {
            instance.state = instance.plugin.to_bytes();
        }
        instance.check(unsafe { std::slice::from_raw_parts(inputs, count as usize) })
    };
    logged::<P, _>(configure).is_some()
}

unsafe extern "C" fn input_count<P: Plugin>(raw: *const trtar_plugin) -> i32 {
    unsafe { instance::<P>(raw) }.plugin.inputs() as i32
}

unsafe extern "C" fn scaling<P: Plugin>(raw: *const trtar_plugin, axes: i32) -> trtar_scaling {
    let scaling = unsafe { instance::<P>(raw) }.plugin.scaling(axes);
    scaling.unwrap_or(trtar_scaling { axis: -1, times: 1, over: 1, rows_of: 0 })
}

unsafe extern "C" fn scratch_bytes<P: Plugin>(
    raw: *const trtar_plugin,
    inputs: *const trtar_tensor,
    count: i32,
) -> usize {
    let inputs = unsafe { std::slice::from_raw_parts(inputs, count as usize) };
    logged::<P, _>(|| Ok(unsafe { instance::<P>(raw) }.plugin.scratch_bytes(inputs))).unwrap_or(0)
}

unsafe extern "C" fn attach<P: Plugin>(raw: *mut trtar_plugin) {
    let instance = unsafe { &mut *raw.cast::<Instance<P>>() };
    logged::<P, _>(|| {
        let call = instance.plugin.call();
        instance.communicator = (!instance.building).then(|| group::find(call));
        // Now, so that `enqueue` need not allocate. If this fails, so will that.
        let Some(Ok(comm)) = instance.communicator.as_ref().map(Found::get) else { return Ok(()) };
        if P::MULTIPLIES {
            comm.prepare_products();
        }
        call.plan.iter().try_for_each(|plan| comm.prepare_plan(plan))
    });
}

unsafe extern "C" fn detach<P: Plugin>(raw: *mut trtar_plugin) {
    let instance = unsafe { &mut *raw.cast::<Instance<P>>() };
    logged::<P, _>(|| {
        instance.communicator = None;
        Ok(())
    });
}

unsafe extern "C" fn enqueue<P: Plugin>(
    raw: *const trtar_plugin,
    given: *const trtar_operands,
) -> bool {
    let (instance, given) = unsafe { (instance::<P>(raw), &*given) };
    let operands = Operands {
        tensors: &given.tensors[..instance.plugin.inputs()],
        inputs: &given.inputs[..instance.plugin.inputs()],
        outputs: &given.outputs[..P::OUTPUTS],
        stream: RawStream::from_ptr(given.stream),
        scratch: Some(given.scratch).filter(|it| !it.is_null()),
    };
    logged::<P, _>(|| unsafe { instance.enqueue(&operands) }).is_some()
}
