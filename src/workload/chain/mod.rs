//! The network of `trt-allreduce chain`, and the two drivers that run it: a TensorRT engine, or our
//! own calls of the plugins' vtables.

mod engine;
mod engine_cache;
mod network;
mod step;
mod vtables;

pub(crate) use engine::{Engine, SerializedEngine, open_tensorrt};
pub(crate) use engine_cache::EngineCache;
pub(crate) use network::{Blueprint, Creators, Method, Network};
pub(crate) use step::without_steps;
pub(crate) use vtables::{Fault, FaultKind, Vtables};
