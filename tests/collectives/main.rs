//! Every collective gives the right result, on the host device and on a GPU.
//!
//! On the host device these tests load every core, and run side by side. A test that needs a short
//! deadline there belongs in `failures` instead.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod all_reduce;
mod any_buffer;
mod buffer_reuse;
mod compression;
mod contention;
mod epilogues;
mod execution_plans;
mod norm_and_exchanges;
mod pdl;
mod products;
mod random_sequences;
mod registered_memory;
mod residuals;
mod small_grids;
mod streams;
mod subgroups;
