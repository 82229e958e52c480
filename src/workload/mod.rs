//! What the command runs on a device, behind a safe interface.
//!
//! The command needs more than the library's safe calls give: parts of tensors, graph replays, its
//! own kernels and TensorRT engines. Each workload here checks its tensors' ranges once, and then
//! yields a [`Work`] that borrows them. So a timed loop pays for no checks, and `cli` has no `unsafe`.

pub(crate) mod chain;
mod collective;
mod operation;
mod product;
pub(crate) mod soak;
mod work;

pub(crate) use collective::{Collective, Implementation};
pub(crate) use operation::{Fusion, Operation};
pub(crate) use product::{Product, ProductKind};
pub(crate) use work::{Work, allocate, read};
