//! The TensorRT plugins. All their logic is here. `cpp/tensorrt` only wraps it in TensorRT's C++
//! classes.

mod all_reduce;
mod call_fields;
mod class;
mod exchange;
mod fields;
mod group;
mod instance;
mod library;
mod logger;
mod matmul_layer;
mod norm_layer;
mod norm_matmul_layer;
mod product;
mod table;
mod tensor;
mod version;

pub(crate) use all_reduce::AllReduceLayer;
pub(crate) use call_fields::CallFields;
pub(crate) use class::{Interface, Plugin};
pub(crate) use fields::{Field, Fields, MAX_FIELD_LENGTH};
pub(crate) use library::Creator;
pub use library::register_plugins;
pub(crate) use logger::forward_tracing;
pub(crate) use tensor::{Operands, TrtType};
pub(crate) use version::{TrtVersion, header_major, how_to_get_tensorrt, open_each_tensorrt};
