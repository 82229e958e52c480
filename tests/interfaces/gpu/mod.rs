//! Tests that have no counterpart on the host device. docs/testing.md says how to run them.

mod commands;
mod engines;
mod primary_context;

use std::process::Command;
use std::sync::MutexGuard;

use crate::common::process::{Ended, command, installed, run};
use crate::common::{Need, gpu};

/// A private MPS daemon. Without MPS, processes that share a GPU take turns in time slices, and
/// every call would wait for a slice.
struct Mps {
    folder: tempfile::TempDir,
    _alone: MutexGuard<'static, ()>,
}

impl Mps {
    fn start() -> Option<Self> {
        let alone = gpu()?;
        installed("nvidia-cuda-mps-control", Need::Gpu).then(|| {
            let mps = Self { folder: tempfile::tempdir().unwrap(), _alone: alone };
            mps.run(&mut command("nvidia-cuda-mps-control", "-d")).exits(0);
            mps
        })
    }

    /// Runs a command under this daemon. Killing an MPS client in mid-kernel can wedge the others,
    /// so a short deadline makes a stalled job end by itself.
    fn run(&self, command: &mut Command) -> Ended {
        let folder = self.folder.path();
        command.env("CUDA_MPS_PIPE_DIRECTORY", folder).env("CUDA_MPS_LOG_DIRECTORY", folder);
        // The tests ask for 32 hardware queues a process, and MPS has too few to give each client
        // that many.
        command.env_remove("CUDA_DEVICE_MAX_CONNECTIONS");
        let ended = run(command.env("TRTAR_TIMEOUT", "10"));
        print!("{}", ended.stdout);
        assert!(!ended.stderr.contains("p2p does not work"), "{}", ended.stderr);
        ended
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        self.run(Command::new("sh").args(["-c", "echo quit | nvidia-cuda-mps-control"]));
    }
}
