//! The chain with no TensorRT: the plugins' real vtables, called as TensorRT would call them.
//! `--inject` works here, around the layers, so that the plugins need no test hooks.

use std::ptr::NonNull;

use super::network::{Blueprint, Creators, Network, io};
use crate::abi::{self, trtar_layer};
use crate::device::Memory;
use crate::error::{Error, Result, error};
use crate::plugin::TrtType;
use crate::workload::work::{Work, allocate};
use crate::{Communicator, DEFAULT_GROUP, DType, Stream};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FaultKind {
    /// The layer passes its input on, on every rank.
    Skip,
    /// The last rank's term is left out of the sum.
    Drop,
    /// The last rank's term is what its buffer held before.
    Stale,
}

#[derive(Clone, Copy)]
pub(crate) struct Fault {
    pub kind: FaultKind,
    /// Counts the all-reduces from 1.
    pub layer: u32,
}

struct Layer(NonNull<trtar_layer>);

impl Drop for Layer {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { abi::trtar_layer_destroy(self.0.as_ptr()) };
    }
}

fn refused(what: &str) -> Error {
    error!(System, "a plugin refused to {what}")
}

pub(crate) struct Vtables<'c> {
    /// All-reduces at the even indices, and steps between them.
    layers: Vec<Layer>,
    dtype: DType,
    comm: &'c Communicator,
    registered: bool,
    fault: Option<Fault>,
}

impl<'c> Vtables<'c> {
    pub fn new(
        blueprint: &Blueprint,
        creators: &Creators,
        comm: &'c Communicator,
        registered: bool,
        fault: Option<Fault>,
    ) -> Result<Self> {
        comm.bind(DEFAULT_GROUP);
        let (dtype, max_count) = (TrtType::of(blueprint.dtype).0, blueprint.max_count as i64);
        let layers = blueprint.with_specs(creators, |specs| {
            // SAFETY: the spec outlives the call, and its creator implements that interface.
            let create = |spec| unsafe {
                abi::trtar_layer_create(spec, creators.interface as i32, dtype, max_count)
            };
            specs.iter().map(|spec| NonNull::new(create(spec)).map(Layer)).collect::<Option<_>>()
        });
        let layers = layers.ok_or_else(|| refused("load"))?;
        let is_last = comm.rank() + 1 == comm.world_size();
        let fault = fault.filter(|fault| is_last || fault.kind == FaultKind::Skip);
        Ok(Self { layers, dtype: blueprint.dtype, comm, registered, fault })
    }
}

impl Network for Vtables<'_> {
    fn work<'a>(&'a mut self, tensors: [&'a Memory; 2], stream: &'a Stream) -> Result<Work<'a>> {
        let Self { ref layers, dtype, comm, registered, fault } = *self;
        let [input, output] = tensors;
        let (bytes, count) = (input.bytes(), (input.bytes() / dtype.size()) as i64);
        let zeroed = || {
            let tensor = allocate(comm, bytes, registered)?;
            tensor.fill(0..bytes, 0, stream).map(|()| tensor)
        };
        // Steps write the first, and all-reduces the second.
        let (inner_terms, inner_sums) = (zeroed()?, zeroed()?);
        // SAFETY: the layers live.
        if !layers.iter().all(|it| unsafe { abi::trtar_layer_resize(it.0.as_ptr(), count) }) {
            return Err(refused("change shape"));
        }
        let run = move |layer: &Layer, tensors: [&Memory; 2]| {
            let io = io(tensors, stream)?;
            // SAFETY: a layer reads the input or an inner tensor, which have the size that it was just
            // given, and `io` has checked that what it writes is as large.
            let ran = unsafe { abi::trtar_layer_enqueue(layer.0.as_ptr(), &io) };
            if ran { Ok(()) } else { Err(refused("run")) }
        };
        let run_all = move || {
            for index in (0..layers.len()).step_by(2) {
                let fault = fault.filter(|it| it.layer as usize == index / 2 + 1).map(|it| it.kind);
                let stale = fault == Some(FaultKind::Stale);
                let terms = if index == 0 && !stale { input } else { &inner_terms };
                let sums = if index + 1 == layers.len() { output } else { &inner_sums };
                if index > 0 && !stale {
                    run(&layers[index - 1], [&inner_sums, terms])?;
                }
                if fault == Some(FaultKind::Drop) {
                    terms.fill(0..bytes, 0, stream)?;
                }
                if fault == Some(FaultKind::Skip) {
                    sums.copy_from(terms, bytes, stream)?;
                } else {
                    run(&layers[index], [terms, sums])?;
                }
            }
            Ok(())
        };
        // SAFETY: the closure owns the inner tensors, and borrows the outer ones and the layers.
        unsafe { Work::new(comm, stream, run_all) }
    }
}
