//! NCCL, loaded at run time by the first group that needs it.

mod library;
mod session;

pub(crate) use library::{Config, Library};
pub(crate) use session::Session;
