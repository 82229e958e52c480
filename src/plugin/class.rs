//! Turns a [`Plugin`] into the table of C functions that the shim calls, and gives every plugin
//! the same life cycle.

use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;

use super::fields::Fields;
use super::group::{self, Found};
use crate::abi::{
    self, trtar_bytes, trtar_field, trtar_io, trtar_plugin, trtar_plugin_class, trtar_tensor,
};
use crate::comm::Communicator;
use crate::device::{RawStream, poison_in_current_context};
use crate::dtype::DType;
use crate::error::{Result, bail, catch_panic, error};

const NAMESPACE: &CStr = c"trt_allreduce";

/// Which of TensorRT's plugin interfaces a creator speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interface {
    V2DynamicExt = 2,
    V3 = 3,
}

impl Interface {
    /// The one for the TensorRT whose headers this build used.
    pub fn native() -> Self {
        // SAFETY: returns a constant.
        if unsafe { abi::trtar_trt_header_major() } >= 10 { Self::V3 } else { Self::V2DynamicExt }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Tensor {
    pub dtype: DType,
    pub count: usize,
}

/// A layer's settings, and what it does with a communicator. Its text is its timing-cache id.
pub(crate) trait Plugin: Clone + Display + Sized {
    const NAME: &'static CStr;
    const FIELDS: &'static [trtar_field];

    fn from_fields(fields: &Fields) -> Result<Self>;
    fn to_bytes(&self) -> Vec<u8>;
    fn from_bytes(bytes: &[u8]) -> Result<Self>;
    fn group(&self) -> &str;

    /// # Safety
    /// `io` holds two such tensors and a stream, all of the communicator's device.
    unsafe fn enqueue(&self, comm: &Communicator, tensor: Tensor, io: &trtar_io) -> Result<()>;
}

pub(crate) fn trt_type(dtype: DType) -> i32 {
    (match dtype {
        DType::Float16 => abi::TRTAR_TRT_FLOAT16,
        DType::BFloat16 => abi::TRTAR_TRT_BFLOAT16,
        DType::Float32 => abi::TRTAR_TRT_FLOAT32,
    }) as i32
}

fn dtype_of(tensor: &trtar_tensor) -> Option<DType> {
    DType::ALL.iter().copied().find(|&dtype| tensor.linear && trt_type(dtype) == tensor.type_)
}

fn measure(tensor: &trtar_tensor) -> Result<Tensor> {
    let dtype = dtype_of(tensor).ok_or_else(|| {
        error!(InvalidArgument, "the input must be linear float16, bfloat16 or float32")
    })?;
    let shape = usize::try_from(tensor.axes).ok().and_then(|axes| tensor.shape.get(..axes));
    let count = shape.and_then(|shape| {
        shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent.try_into().ok()?))
    });
    let count =
        count.ok_or_else(|| error!(InvalidArgument, "the input's shape is not set: {shape:?}"))?;
    Ok(Tensor { dtype, count })
}

#[derive(Clone)]
struct Instance<P> {
    plugin: P,
    state: Vec<u8>,
    description: CString,
    building: bool,
    communicator: Option<Found>,
}

impl<P: Plugin> Instance<P> {
    fn create(building: bool, make: impl FnOnce() -> Result<P>) -> *mut trtar_plugin {
        let create = || {
            let plugin = make()?;
            tracing::debug!("created {} ({plugin})", P::NAME.to_string_lossy());
            let description = CString::new(plugin.to_string()).unwrap_or_default();
            Ok(Self { state: plugin.to_bytes(), description, plugin, building, communicator: None })
        };
        logged::<P, _>(create).map_or(std::ptr::null_mut(), Self::into_raw)
    }

    fn into_raw(self) -> *mut trtar_plugin {
        Box::into_raw(Box::new(self)).cast()
    }

    unsafe fn enqueue(&self, tensor: Tensor, io: &trtar_io) -> Result<()> {
        let (bytes, stream) = (tensor.count * tensor.dtype.size(), RawStream::from_ptr(io.stream));
        // SAFETY: the caller's promise.
        let poison = || unsafe { poison_in_current_context(io.output, bytes, stream) };
        let enqueued = match self.communicator.as_deref() {
            // The builder times layers with no peers alive, and ignores their output. NaN makes sure
            // that nobody else can take it for a sum.
            _ if self.building => return poison(),
            Some(Ok(comm)) => {
                // SAFETY: the caller's promise.
                let enqueued = unsafe { self.plugin.enqueue(comm, tensor, io) };
                // An engine cannot resume at this layer, so its ranks are out of step for good.
                enqueued.inspect_err(|_| comm.abort())
            }
            Some(Err(error)) => Err(error.clone()),
            None => {
                Err(error!(InvalidArgument, "the plugin is not attached to an execution context"))
            }
        };
        // For a caller that overlooks the failure. On the host device there is no context to do it.
        enqueued.inspect_err(|_| drop(poison()))
    }
}

/// Stops errors and panics at the boundary, and logs them.
fn logged<P: Plugin, T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    catch_panic(body)
        .inspect_err(|error| tracing::error!("{}: {error}", P::NAME.to_string_lossy()))
        .ok()
}

pub(crate) fn class_of<P: Plugin>() -> trtar_plugin_class {
    trtar_plugin_class {
        name: P::NAME.as_ptr(),
        version: c"1".as_ptr(),
        space: NAMESPACE.as_ptr(),
        fields: P::FIELDS.as_ptr(),
        field_count: P::FIELDS.len() as i32,
        create: Some(table::create::<P>),
        deserialize: Some(table::deserialize::<P>),
        clone: Some(table::clone::<P>),
        destroy: Some(table::destroy::<P>),
        state: Some(table::state::<P>),
        description: Some(table::description::<P>),
        supports: Some(table::supports),
        accepts: Some(table::accepts::<P>),
        attach: Some(table::attach::<P>),
        detach: Some(table::detach::<P>),
        enqueue: Some(table::enqueue::<P>),
    }
}

/// The shim passes each function a plugin that this same table made, and TensorRT's other
/// arguments as it got them. That is the reason for every `unsafe` block here.
#[allow(clippy::undocumented_unsafe_blocks)]
mod table {
    use super::*;

    unsafe fn instance<'a, P>(raw: *const trtar_plugin) -> &'a Instance<P> {
        unsafe { &*raw.cast() }
    }

    pub unsafe extern "C" fn create<P: Plugin>(
        fields: *const trtar_field,
        count: i32,
        building: bool,
    ) -> *mut trtar_plugin {
        Instance::create(building, || {
            P::from_fields(&unsafe { Fields::read(fields, count, P::FIELDS) }?)
        })
    }

    pub unsafe extern "C" fn deserialize<P: Plugin>(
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

    pub unsafe extern "C" fn clone<P: Plugin>(raw: *const trtar_plugin) -> *mut trtar_plugin {
        unsafe { instance::<P>(raw) }.clone().into_raw()
    }

    pub unsafe extern "C" fn destroy<P: Plugin>(raw: *mut trtar_plugin) {
        let instance = unsafe { Box::from_raw(raw.cast::<Instance<P>>()) };
        logged::<P, _>(|| {
            drop(instance);
            Ok(())
        });
    }

    pub unsafe extern "C" fn state<P: Plugin>(raw: *const trtar_plugin) -> trtar_bytes {
        let state = &unsafe { instance::<P>(raw) }.state;
        trtar_bytes { data: state.as_ptr(), size: state.len() }
    }

    pub unsafe extern "C" fn description<P: Plugin>(raw: *const trtar_plugin) -> *const c_char {
        unsafe { instance::<P>(raw) }.description.as_ptr()
    }

    pub unsafe extern "C" fn supports(
        input: *const trtar_tensor,
        output: *const trtar_tensor,
    ) -> bool {
        let (input, output) = unsafe { (dtype_of(&*input), dtype_of(&*output)) };
        input.is_some() && input == output
    }

    pub unsafe extern "C" fn accepts<P: Plugin>(inputs: i32, outputs: i32) -> bool {
        let check = || match (inputs, outputs) {
            (1, 1) => Ok(()),
            _ => {
                bail!(InvalidArgument, "takes one input and one output, not {inputs} and {outputs}")
            }
        };
        logged::<P, _>(check).is_some()
    }

    pub unsafe extern "C" fn attach<P: Plugin>(raw: *mut trtar_plugin) {
        let instance = unsafe { &mut *raw.cast::<Instance<P>>() };
        logged::<P, _>(|| {
            instance.communicator =
                (!instance.building).then(|| group::find(instance.plugin.group()));
            Ok(())
        });
    }

    pub unsafe extern "C" fn detach<P: Plugin>(raw: *mut trtar_plugin) {
        let instance = unsafe { &mut *raw.cast::<Instance<P>>() };
        logged::<P, _>(|| {
            instance.communicator = None;
            Ok(())
        });
    }

    pub unsafe extern "C" fn enqueue<P: Plugin>(
        raw: *const trtar_plugin,
        input: *const trtar_tensor,
        io: *const trtar_io,
    ) -> bool {
        logged::<P, _>(|| unsafe { instance::<P>(raw).enqueue(measure(&*input)?, &*io) }).is_some()
    }
}
