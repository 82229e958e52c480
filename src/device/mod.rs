//! Devices, and the memory and streams that they own.

mod backend;
mod buffer;
mod cuda;
#[cfg(test)]
mod fault_injector;
mod handle;
mod host;
mod memfd;
mod memory;
mod stream;
mod traits;

pub(crate) use backend::{DeviceInfo, Place};
pub use backend::{DeviceKind, RawStream};
pub use buffer::Buffer;
pub(crate) use cuda::{
    EngineStream, Owner, Transfer, contexts, describe_gpu, driver_version,
    drop_what_graphs_released, link_between, poison_in_current_context,
};
#[cfg(test)]
pub(crate) use fault_injector::{FaultInjector, Step};
pub use handle::Device;
pub(crate) use memory::Memory;
pub(crate) use stream::Timer;
pub use stream::{Graph, Stream};
pub use traits::{DeviceBuffer, DeviceBufferMut, DeviceStream};
