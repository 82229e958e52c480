//! The TensorRT plugins. All their logic is here; `cpp/tensorrt` only lends them vtables.

mod all_reduce;
mod class;
mod fields;
mod group;
mod library;
mod logger;

pub(crate) use class::{Interface, Plugin, Tensor, trt_type};
pub(crate) use fields::{Field, Fields};
pub use library::register_plugins;
pub(crate) use library::{Creator, all_reduce_creator};
pub(crate) use logger::forward_tracing;
