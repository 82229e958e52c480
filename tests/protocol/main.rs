//! Checks for the protocol bugs that a run on one GPU would hide. Each check comes with mutants:
//! copies of the code with one bug put in, which it must catch.
//!
//! The compilers, ThreadSanitizer and Spin keep every core busy for minutes, so no test with a
//! tight deadline belongs in this program.

#[path = "../common/mod.rs"]
mod common;

mod digest;
mod interleavings;
mod ptx;
