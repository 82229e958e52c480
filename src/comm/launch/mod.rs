//! Starts a call that has passed its checks, on our kernels or in NCCL, and learns how it ended.

pub(super) mod kernels;
pub(super) mod nccl_fallback;
pub(super) mod products;
mod refusals;
mod report;
mod watchdog;
