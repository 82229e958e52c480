//! The `trt-allreduce` command.

mod bench;
mod chain;
mod doctor;
mod job;
mod output;
mod rank;
mod size;
mod soak;
mod spawn;
mod timing;
mod tune;

use std::process::ExitCode;

use clap::Parser;

use crate::error::{Error, ErrorKind};

/// Tensor-parallel all-reduce for TensorRT.
#[derive(Parser)]
#[command(name = "trt-allreduce", version)]
enum Command {
    /// Build, run, verify and time an engine of chained AllReduce layers
    Chain(chain::Args),
    /// Time a collective over a range of sizes, as nccl-tests does
    #[command(subcommand)]
    Bench(bench::Collective),
    /// Measure this node, and save the thresholds that `auto` then uses
    Tune(tune::Args),
    /// Check the driver, the GPUs, their links and TensorRT, and try a short all-reduce
    Doctor(job::JobArgs),
    /// Run random calls for as long as you like, and verify every one on the device
    Soak(soak::Args),
}

/// How a run ended. The values are the exit codes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Right = 0,
    Failed = 1,
    BadUsage = 2,
}

impl Outcome {
    fn report(error: &Error) -> Self {
        output::complain(format_args!("error: {error}"));
        if error.kind() == ErrorKind::InvalidArgument { Self::BadUsage } else { Self::Failed }
    }
}

/// Runs the command with this process's arguments.
pub fn main() -> ExitCode {
    let command = Command::parse();
    crate::plugin::forward_tracing();
    let outcome = match command {
        Command::Chain(args) => chain::run(&args),
        Command::Bench(bench::Collective::AllReduce(args)) => bench::run(&args),
        Command::Tune(args) => tune::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Soak(args) => soak::run(&args),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| Outcome::report(&error)) as u8)
}
