//! What Rust shares with the C++ in `cpp/`. `make bindings` regenerates it from `cpp/abi`.

#[allow(dead_code, non_camel_case_types, clippy::undocumented_unsafe_blocks)]
mod generated;

pub(crate) use generated::*;
