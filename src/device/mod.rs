//! Devices, and the memory and streams that they own.

mod backend;
mod cuda;
mod handle;
mod host;
mod kernel;
mod memory;
mod stream;

pub(crate) use backend::DeviceInfo;
pub use backend::{DeviceKind, RawStream};
pub(crate) use cuda::poison_in_current_context;
pub use handle::Device;
pub(crate) use kernel::Kernel;
pub use memory::Buffer;
pub(crate) use memory::Memory;
pub(crate) use stream::Timer;
pub use stream::{Graph, Stream};
