//! Helpers that every test program, and the crate's unit tests, compile in.
#![allow(dead_code)]

pub mod call_sequence;
pub mod foreign_memory;
pub mod fuzz;
pub mod group;
pub mod native;
pub mod norm_reference;
pub mod plans;
pub mod process;
pub mod rank_process;
pub mod test_case;
pub mod user_kernel;

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use trt_allreduce::DeviceKind;

/// What a machine may lack. A test that needs it is skipped, unless `TRTAR_REQUIRE` names it in
/// lower case, which turns the skip into a failure.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Gpu,
    TensorRt,
    Tools,
    Namespaces,
    Plans,
}

/// Reports that this test, or a part of it, did not run. It writes to stderr directly, because the
/// harness hides what a passing test prints with `eprintln!`.
pub fn skip(need: Need, why: impl std::fmt::Display) {
    let test = std::thread::current().name().unwrap_or("?").to_owned();
    let required = std::env::var("TRTAR_REQUIRE").unwrap_or_default();
    assert!(!required.contains(&format!("{need:?}").to_lowercase()), "{test} cannot run: {why}");
    let line = format!("SKIPPED {test}: {why}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    if let Some(log) = std::env::var_os("TRTAR_SKIP_LOG") {
        let mut log = std::fs::File::options().append(true).create(true).open(log).unwrap();
        log.write_all(line.as_bytes()).unwrap();
    }
}

/// Keeps this program's other tests off the GPU while the guard lives. With no GPU, it reports a
/// skip and returns `None`.
pub fn gpu() -> Option<MutexGuard<'static, ()>> {
    static GPU: Mutex<()> = Mutex::new(());
    match trt_allreduce::Device::cuda_count() {
        Ok(_) => Some(GPU.lock().unwrap_or_else(PoisonError::into_inner)),
        Err(_) => {
            skip(Need::Gpu, "needs a GPU");
            None
        }
    }
}

/// Runs `test` on one kind of device. In a child started by `RankProcess`, it carries out the
/// parent's orders instead.
pub fn run_on(kind: DeviceKind, test: fn(DeviceKind)) {
    if rank_process::is_this_process() {
        rank_process::serve(kind);
    } else if kind == DeviceKind::Host {
        test(kind);
    } else if let Some(_alone) = gpu() {
        test(kind);
    }
}

/// Defines the tests `host::$test` and `gpu::$test` for each function that takes a `DeviceKind`.
/// Attributes apply only to the host's test. Functions listed after `; gpu:` get only a GPU test.
/// The GPU bundle selects tests by these two module names.
#[allow(unused_macros)]
macro_rules! on_both_devices {
    ($($(#[$on_host:meta])* $test:ident),* $(,)? $(; gpu: $($gpu:ident),* $(,)?)?) => {
        mod host {
            $(#[test] $(#[$on_host])* fn $test() { crate::common::run_on(trt_allreduce::DeviceKind::Host, super::$test) })*
        }
        mod gpu {
            use trt_allreduce::DeviceKind::Cuda;
            $(#[test] fn $test() { crate::common::run_on(Cuda, super::$test) })*
            $($(#[test] fn $gpu() { crate::common::run_on(Cuda, super::$gpu) })*)?
        }
    };
}

/// Defines `shm::host::$test` and `shm::gpu::$test`, in which groups have the transport shm.
#[allow(unused_macros)]
macro_rules! through_shm_too {
    ($($test:ident),* $(,)?) => {
        mod shm {
            use trt_allreduce::{DeviceKind, Transport};
            fn run(kind: DeviceKind, test: fn(DeviceKind)) {
                crate::common::group::TRANSPORT.set(Transport::Shm);
                crate::common::run_on(kind, test);
            }
            mod host {
                $(#[test] fn $test() { super::run(super::DeviceKind::Host, super::super::$test) })*
            }
            mod gpu {
                $(#[test] fn $test() { super::run(super::DeviceKind::Cuda, super::super::$test) })*
            }
        }
    };
}
