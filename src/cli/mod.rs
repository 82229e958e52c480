//! The `trt-allreduce` command. What it runs on a device is in `workload`.
#![forbid(unsafe_code)]

mod bench;
mod chain;
mod doctor;
mod job;
mod output;
mod plan;
mod rank;
mod size;
mod soak;
mod spawn;
mod timing;
mod tune;

use std::ffi::OsString;

use clap::Parser;

use self::output::Outcome;
use crate::error::lock;

/// Tensor-parallel all-reduce for TensorRT.
#[derive(Parser)]
#[command(name = "trt-allreduce", version)]
enum Command {
    /// Build, run, verify and time an engine of AllReduce layers, chained back to back
    Chain(chain::Args),
    /// Time back-to-back calls of a collective over a range of sizes, as nccl-tests does
    #[command(subcommand)]
    Bench(bench::Timed),
    /// Check or run an MSCCL++ execution plan
    #[command(subcommand)]
    Plan(plan::Command),
    /// Measure this node, and save the thresholds that `auto` then uses
    Tune(tune::Args),
    /// Check the driver, the GPUs, their links and TensorRT, and try a short all-reduce
    Doctor(job::JobArgs),
    /// Run random calls for as long as you like, and verify every one on the device
    Soak(soak::Args),
}

impl Command {
    fn bench_args(&self) -> Option<&bench::Args> {
        match self {
            Self::Bench(bench::Timed::Collective(collective)) => Some(collective.parts().1),
            Self::Plan(plan::Command::Run { args, .. }) => Some(args),
            _ => None,
        }
    }

    fn runs_ranks_as_threads(&self) -> bool {
        match self {
            Self::Chain(chain::Args { job, .. })
            | Self::Tune(tune::Args { job, .. })
            | Self::Soak(soak::Args { job, .. }) => job.in_process,
            Self::Bench(bench::Timed::MatmulAllReduce(it)) => it.args.job.in_process,
            Self::Bench(bench::Timed::NormMatmul(it)) => it.args.job.in_process,
            _ => self.bench_args().is_some_and(|args| args.job.in_process),
        }
    }
}

/// On `Err`, the help or the usage error has already been printed.
fn parse(words: &[OsString]) -> Result<Command, Outcome> {
    let parse_once = |words: &[OsString]| {
        Command::try_parse_from(words).map_err(|answer| {
            let _ = answer.print();
            if answer.use_stderr() { Outcome::BadUsage } else { Outcome::Right }
        })
    };
    let command = parse_once(words)?;
    let Some(args) = command.bench_args() else { return Ok(command) };
    let translated = args.nccl_tests.translate(words).map_err(|error| Outcome::report(&error))?;
    let translated: Vec<_> = translated.into_iter().map(OsString::from).collect();
    // The first three words are the program, the command and its subcommand.
    parse_once(&[&words[..3], &translated, &words[3..]].concat())
}

/// The command as a program.
pub fn main() -> std::process::ExitCode {
    let mut words: Vec<_> = std::env::args_os().collect();
    if let (Some(first), Ok(program)) = (words.first_mut(), std::env::current_exe()) {
        *first = program.into();
    }
    run(words, crate::environment::set_unless_threaded).into()
}

/// Runs the command and gives its exit code. The first word is the program, which is run again to
/// start ranks.
///
/// Only a program's entry point can know that changing the environment is safe, so it passes
/// `set_variable`. That is called before the command starts any thread.
pub(crate) fn run(words: Vec<OsString>, set_variable: impl FnOnce(&str, &str)) -> u8 {
    let command = match parse(&words) {
        Ok(command) => command,
        Err(outcome) => return outcome as u8,
    };
    if command.runs_ranks_as_threads() {
        // CUDA maps a process's streams to 8 hardware queues by default. A rank's kernel that is
        // queued behind another rank's would deadlock with it, so each needs a queue of its own.
        set_variable("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    }
    *lock(&spawn::INVOCATION) = words;
    crate::plugin::forward_tracing();
    let outcome = match command {
        Command::Chain(args) => chain::run(&args),
        Command::Bench(timed) => bench::run_timed(&timed),
        Command::Plan(command) => plan::run(&command),
        Command::Tune(args) => tune::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Soak(args) => soak::run(&args),
    };
    outcome.unwrap_or_else(|error| Outcome::report(&error)) as u8
}
