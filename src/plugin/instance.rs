//! The life cycle and the checks that every plugin shares.

use std::ffi::CString;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use super::class::{Interface, Plugin};
use super::group::Found;
use super::logger::in_plugin_method;
use super::tensor::{Operands, TrtType};
use crate::abi::{TRTAR_MAX_INPUTS, TRTAR_MAX_OUTPUTS, trtar_plugin, trtar_scaling, trtar_tensor};
use crate::device::poison_in_current_context;
use crate::dtype::DType;
use crate::error::{Result, bail, catch_panic, error};
use crate::log::log;

const MAX_TENSORS: usize = (TRTAR_MAX_INPUTS + TRTAR_MAX_OUTPUTS) as usize;

/// Whether the last of these inputs' types suits those before it.
fn takes_last<P: Plugin>(plugin: &P, types: &[TrtType]) -> bool {
    match types {
        [first] if P::MULTIPLIES => first.dtype().is_some_and(|it| it != DType::Float32),
        [first] if P::SUMS => first.dtype().is_some(),
        [first] => first.size().is_some(),
        [earlier @ .., last] => plugin.takes_after(earlier, *last),
        [] => false,
    }
}

pub(super) fn check_counts<P: Plugin>(inputs: i32, outputs: i32) -> Result<()> {
    if !P::INPUTS.contains(&(inputs as usize)) || outputs != P::OUTPUTS as i32 {
        let wanted = match (P::INPUTS.into_inner(), P::OUTPUTS) {
            ((1, 1), 1) => "one input and one output".into(),
            ((least, most), 1) => format!("{least} to {most} inputs and one output"),
            ((least, most), outputs) => format!("{least} or {most} inputs and {outputs} outputs"),
        };
        bail!(InvalidArgument, "takes {wanted}, not {inputs} and {outputs}");
    }
    Ok(())
}

fn check_types<T: Display, P: Plugin>(
    plugin: &P,
    inputs: &[T],
    type_of: impl Fn(&T) -> TrtType,
) -> Result<()> {
    let types = types_of(inputs, type_of);
    if (1..=inputs.len()).all(|count| takes_last(plugin, &types[..count])) {
        return Ok(());
    }
    let given: Vec<_> = inputs.iter().map(T::to_string).collect();
    let wanted = match (P::MULTIPLIES, P::SUMS) {
        (true, _) => "float16 or bfloat16",
        (_, true) => "float16, bfloat16 or float32",
        _ => "whole bytes",
    };
    bail!(
        InvalidArgument,
        "takes one type, of {wanted}{}, but got {}",
        P::OTHER_TYPES,
        given.join(", ")
    )
}

/// An array, because `enqueue` should not allocate.
fn types_of<T>(tensors: &[T], type_of: impl Fn(&T) -> TrtType) -> [TrtType; MAX_TENSORS] {
    std::array::from_fn(|index| tensors.get(index).map_or(TrtType(-1), &type_of))
}

#[derive(Clone)]
pub(super) struct Instance<P> {
    pub plugin: P,
    pub state: Vec<u8>,
    pub description: CString,
    pub building: bool,
    pub communicator: Option<Found>,
    /// The inputs' types in the network. Empty until TensorRT has given them.
    declared: Vec<TrtType>,
}

impl<P: Plugin> Instance<P> {
    pub fn create(building: bool, make: impl FnOnce() -> Result<P>) -> *mut trtar_plugin {
        let create = || {
            let plugin = make()?;
            log!(DEBUG, "created {} ({})", P::NAME.to_string_lossy(), plugin.description());
            let description = CString::new(plugin.description()).unwrap_or_default();
            let (state, declared) = (plugin.to_bytes(), Vec::new());
            Ok(Self { state, description, plugin, building, communicator: None, declared })
        };
        logged::<P, _>(create).map_or(std::ptr::null_mut(), Self::into_raw)
    }

    pub fn into_raw(self) -> *mut trtar_plugin {
        Box::into_raw(Box::new(self)).cast()
    }

    pub fn declare_types(&mut self, types: Vec<TrtType>) -> Result<()> {
        // TensorRT 8.6 declares the inner tensors of a float16 model as float32.
        if !(P::MULTIPLIES && Interface::native() == Interface::V2DynamicExt) {
            check_types(&self.plugin, &types, |&it| it)?;
        }
        self.declared = types;
        Ok(())
    }

    /// Whether the last of the tensors suits those before it, of which the first `inputs` are inputs.
    pub fn supports(&self, tensors: &[trtar_tensor], inputs: usize) -> bool {
        let (position, types) = (tensors.len() - 1, types_of(tensors, trtar_tensor::trt_type));
        let (first, last) = (types[0], types[position]);
        // A weakly typed builder tries every combination that is allowed. It must not narrow a weight
        // that the network has kept wider than the input, nor widen one that it has not.
        let is_as_declared = |&it: &TrtType| {
            let may_differ =
                it != self.declared[0] && self.plugin.takes_after(&types[..position], it);
            last == if may_differ { it } else { first }
        };
        let suits = match position.checked_sub(inputs) {
            Some(output) => last == self.plugin.output_type(output, first),
            None => {
                takes_last(&self.plugin, &types[..=position])
                    && self.declared.get(position).is_none_or(is_as_declared)
            }
        };
        suits && tensors[0].linear && tensors[position].linear
    }

    pub fn check(&self, inputs: &[trtar_tensor]) -> Result<()> {
        check_types(&self.plugin, inputs, trtar_tensor::trt_type)?;
        self.plugin.check_shapes(inputs)
    }

    fn output_bytes(&self, index: usize, inputs: &[trtar_tensor]) -> Result<usize> {
        let input = &inputs[0];
        let type_ = self.plugin.output_type(index, input.trt_type()).0;
        let mut output = trtar_tensor { type_, ..*input };
        if let Some(trtar_scaling { axis, times, over, rows_of }) = self.plugin.scaling(input.axes)
        {
            let extent = &mut output.shape[axis as usize];
            let scaled = extent.saturating_mul(times.into()) / i64::from(over);
            *extent = if rows_of == 0 { scaled } else { inputs[rows_of as usize].shape[0] };
        }
        Ok(output.count()?.saturating_mul(output.trt_type().size().unwrap_or(0)))
    }

    pub unsafe fn enqueue(&self, on: &Operands) -> Result<()> {
        let poison = || {
            on.outputs.iter().enumerate().try_for_each(|(index, &to)| {
                let bytes = self.output_bytes(index, on.tensors)?;
                // SAFETY: the caller's promise.
                unsafe { poison_in_current_context(to, bytes, on.stream) }
            })
        };
        let enqueued = match self.communicator.as_ref().map(Found::get) {
            // The builder runs layers to time them, with no peers alive, and ignores their output.
            // Filling it with NaN keeps anyone else from taking it for a sum.
            _ if self.building => {
                warn_of_the_build_phase();
                return poison();
            }
            Some(Ok(comm)) => {
                let checked = self.plugin.call().check_group(comm).and(self.check(on.tensors));
                // SAFETY: the caller's promise.
                let enqueued = checked.and_then(|()| unsafe { self.plugin.enqueue(comm, on) });
                // The peers will make the call that this rank has missed, and an engine cannot
                // retry a layer. Aborting fails them now, and not at their deadline.
                enqueued.inspect_err(|_| comm.abort())
            }
            Some(Err(error)) => Err(error.clone()),
            None => {
                Err(error!(InvalidArgument, "the plugin is not attached to an execution context"))
            }
        };
        // NaN in the outputs shows the failure to a caller that ignores the status. Filling needs a
        // CUDA context, so on the host device it does nothing.
        enqueued.inspect_err(|_| drop(poison()))
    }
}

/// A plugin cannot tell the builder's timing runs from a run of an engine that was never serialised.
fn warn_of_the_build_phase() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if !WARNED.swap(true, Ordering::Relaxed) {
        log!(
            WARN,
            "a layer that is still in its build phase has run, and wrote NaN. That is harmless while \
             the builder times layers. To run an engine, build it with buildSerializedNetwork and \
             deserialise it: one straight from buildEngineWithConfig does not sum"
        );
    }
}

/// Logs an error or a panic, neither of which may pass into TensorRT.
pub(super) fn logged<P: Plugin, T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    let report = |error: &_| log!(ERROR, "{}: {error}", P::NAME.to_string_lossy());
    in_plugin_method(|| catch_panic(body).inspect_err(report).ok())
}
