//! Every collective gives the right result, on the host device and on a GPU.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod all_reduce;
mod buffer_reuse;
mod contention;
mod execution_plans;
mod norm_and_exchanges;
mod random_sequences;
mod registered_memory;
mod streams;
