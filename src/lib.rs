//! Tensor-parallel all-reduce for TensorRT: fast, exact, and never hangs.
//!
//! A [`Communicator`] is one rank of a group of up to eight on a node. Call it directly, or
//! [`bind`](Communicator::bind) it so that an engine's plugin layers use it.
//!
//! ```
//! use trt_allreduce::{Buffer, Communicator, Device, Options, Strategy, Stream};
//!
//! // Two ranks in one process. With GPUs: Device::cuda(0) and Device::cuda(1).
//! let devices = [Device::host()?, Device::host()?];
//! let mut ranks = Vec::new();
//! for comm in Communicator::new_all(&devices, &Options::default())? {
//!     let stream = Stream::new(comm.device())?;
//!     let tensor = Buffer::from_slice(&[1.0, comm.rank() as f32], &stream)?;
//!     ranks.push((comm, stream, tensor));
//! }
//! for (comm, stream, tensor) in &mut ranks {
//!     comm.all_reduce_in_place(tensor, Strategy::Auto, stream)?;
//! }
//! for (comm, stream, tensor) in &ranks {
//!     comm.synchronize(stream)?;
//!     assert_eq!(tensor.to_vec(stream)?, [2.0, 1.0]);
//! }
//! # Ok::<(), trt_allreduce::Error>(())
//! ```

// The lower modules have helpers that only the command uses. Dead code is reported by the default
// build, which has the command.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports, unused_macros))]

// Each module imports only from those above it.
mod error;

mod activation;
mod compression;
mod dtype;
mod environment;
mod fork;
mod log;
mod norm;
mod pattern;
mod strategy;
mod transport;

mod abi;

mod kernels;
mod layout;

mod operation;

mod plan;
mod select;

mod device;

mod bootstrap;
mod cublas;
mod nccl;

mod workspace;

mod comm;

mod plugin;
mod runner;

#[cfg(feature = "cli")]
mod workload;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

mod capi;

// Tests that need the crate's insides, on the helpers of those that do not.
#[cfg(test)]
extern crate self as trt_allreduce;
#[cfg(test)]
#[macro_use]
#[path = "../tests/common/mod.rs"]
mod common;
#[cfg(test)]
#[path = "../tests/fault_injection/mod.rs"]
mod fault_injection;

pub use activation::Activation;
pub use bootstrap::UniqueId;
pub use comm::{
    AllReduce, AllReduceNorm, AllReduceRmsNorm, Call, CallCounts, Communicator, DEFAULT_GROUP,
    Exchange, MatMulAllReduce, MatMulOperands, NormMatMul, NormMatMulOperands, NormOperands,
    NormTensors, Options, RunPlan,
};
pub use compression::Compression;
pub use cudarc;
pub use device::{
    Buffer, Device, DeviceBuffer, DeviceBufferMut, DeviceKind, DeviceStream, Graph, RawStream,
    Stream,
};
pub use dtype::{DType, Element, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use norm::Norm;
pub use pattern::Pattern;
pub use plan::Plan;
pub use plugin::register_plugins;
pub use strategy::Strategy;
pub use transport::Transport;
