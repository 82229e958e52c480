//! The chain as a real TensorRT engine.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use super::network::{Blueprint, Creators, Network, io};
use crate::abi::{self, trtar_bytes, trtar_engine};
use crate::device::Memory;
use crate::error::{Error, Result, bail, error};
use crate::plugin::{TrtType, TrtVersion, header_major, how_to_get_tensorrt};
use crate::workload::work::{Work, allocate};
use crate::{Communicator, DEFAULT_GROUP, DType, Stream};

/// Loads the full TensorRT, since the lean runtime has no builder.
pub(crate) fn open_tensorrt() -> Result<TrtVersion> {
    // SAFETY: it takes no argument.
    let version = unsafe { abi::trtar_engine_open_library() };
    if version == 0 {
        let (major, remedy) = (header_major(), how_to_get_tensorrt());
        bail!(
            Unavailable,
            "cannot load libnvinfer.so.{major}: {remedy}, or rebuild with TENSORRT_INCLUDE_DIR \
             naming the headers of the TensorRT that you have"
        );
    }
    Ok(TrtVersion(version))
}

fn refused(what: &str) -> Error {
    error!(System, "TensorRT could not {what}: its log above says why")
}

fn check(succeeded: bool, what: &str) -> Result<()> {
    if succeeded { Ok(()) } else { Err(refused(what)) }
}

pub(super) fn build(blueprint: &Blueprint, creators: &Creators) -> Result<Vec<u8>> {
    unsafe extern "C" fn keep(to: *mut c_void, bytes: trtar_bytes) {
        // SAFETY: `to` is the vector below, and the shim lends `size` bytes.
        unsafe {
            (*to.cast::<Vec<u8>>()).extend(std::slice::from_raw_parts(bytes.data, bytes.size))
        };
    }
    let mut engine = Vec::<u8>::new();
    let to = (&raw mut engine).cast();
    let (dtype, max_count) = (TrtType::of(blueprint.dtype).0, blueprint.max_count as i64);
    // SAFETY: the specs and the vector outlive the call.
    let built = blueprint.with_specs(creators, |specs| unsafe {
        abi::trtar_engine_build(specs.as_ptr(), specs.len(), dtype, max_count, Some(keep), to)
    });
    check(built, "build the engine").map(|()| engine)
}

/// What `build` made, now or in an earlier run. TensorRT trusts these bytes, so only the engine
/// cache can make one.
pub(crate) struct SerializedEngine {
    pub(super) bytes: Vec<u8>,
    pub(super) dtype: DType,
}

/// A runtime, an engine and an execution context.
pub(crate) struct Engine<'c> {
    raw: NonNull<trtar_engine>,
    dtype: DType,
    comm: &'c Communicator,
    context_memory: Option<Arc<Memory>>,
}

impl<'c> Engine<'c> {
    pub fn load(from: &SerializedEngine, comm: &'c Communicator, registered: bool) -> Result<Self> {
        comm.bind(DEFAULT_GROUP);
        let bytes = trtar_bytes { data: from.bytes.as_ptr(), size: from.bytes.len() };
        // SAFETY: the bytes outlive the call.
        let raw = NonNull::new(unsafe { abi::trtar_engine_load(bytes) });
        let raw = raw.ok_or_else(|| refused("load the engine"))?;
        let mut engine = Self { raw, dtype: from.dtype, comm, context_memory: None };
        // SAFETY: the engine lives.
        let bytes = unsafe { abi::trtar_engine_memory_bytes(raw.as_ptr()) };
        let memory = engine.context_memory.insert(allocate(comm, bytes, registered)?).at(0);
        // SAFETY: the memory is of the size asked for, and is dropped after the engine.
        let created = unsafe { abi::trtar_engine_create_context(raw.as_ptr(), memory) };
        check(created, "create an execution context").map(|()| engine)
    }
}

impl Network for Engine<'_> {
    fn work<'a>(&'a mut self, tensors: [&'a Memory; 2], stream: &'a Stream) -> Result<Work<'a>> {
        let (raw, io) = (self.raw.as_ptr(), io(tensors, stream)?);
        let count = (tensors[0].bytes() / self.dtype.size()) as i64;
        // SAFETY: both tensors hold `count` elements, and the work borrows them and the engine.
        unsafe {
            check(abi::trtar_engine_resize(raw, count), "set the input's shape")?;
            let run = move || check(abi::trtar_engine_enqueue(raw, &io), "run the engine");
            Work::new(self.comm, stream, run)
        }
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { abi::trtar_engine_destroy(self.raw.as_ptr()) };
    }
}
