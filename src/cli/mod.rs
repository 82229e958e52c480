//! The `trt-allreduce` command.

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

use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::sync::Mutex;

use clap::Parser;

use crate::error::{Error, ErrorKind, catch_panic, lock};

/// Tensor-parallel all-reduce for TensorRT.
#[derive(Parser)]
#[command(name = "trt-allreduce", version)]
enum Command {
    /// Build, run, verify and time an engine of chained AllReduce layers
    Chain(chain::Args),
    /// Time a collective over a range of sizes, as nccl-tests does
    #[command(subcommand)]
    Bench(bench::Collective),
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

/// The program that runs this same command, and its arguments.
static INVOCATION: Mutex<Vec<OsString>> = Mutex::new(Vec::new());

/// This program again, and the arguments that it was given.
fn again() -> (std::process::Command, Vec<OsString>) {
    let mut words = lock(&INVOCATION).clone().into_iter();
    (std::process::Command::new(words.next().unwrap_or_default()), words.collect())
}

/// Runs the command with this process's arguments.
pub fn main() -> ExitCode {
    let mut words: Vec<_> = std::env::args_os().collect();
    if let (Some(first), Ok(program)) = (words.first_mut(), std::env::current_exe()) {
        *first = program.into();
    }
    ExitCode::from(run(words) as u8)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_main(count: c_int, words: *const *const c_char) -> c_int {
    // SAFETY: the header asks for that many strings.
    let word =
        |index| OsStr::from_bytes(unsafe { CStr::from_ptr(*words.add(index)) }.to_bytes()).into();
    let words = (0..if words.is_null() { 0 } else { count.max(0) as usize }).map(word).collect();
    catch_panic(|| Ok(run(words))).unwrap_or_else(|error| Outcome::report(&error)) as c_int
}

/// An error is the outcome of a run that has already printed its help or its complaint.
fn parse(words: &[OsString]) -> Result<Command, Outcome> {
    let parse_once = |words: &[OsString]| {
        Command::try_parse_from(words).map_err(|answer| {
            let _ = answer.print();
            if answer.use_stderr() { Outcome::BadUsage } else { Outcome::Right }
        })
    };
    let command = parse_once(words)?;
    let args = match &command {
        Command::Bench(collective) => collective.parts().1,
        Command::Plan(plan::Command::Run { args, .. }) => args,
        _ => return Ok(command),
    };
    let translated = args.nccl_tests.translate(words).map_err(|error| Outcome::report(&error))?;
    let translated: Vec<_> = translated.into_iter().map(OsString::from).collect();
    // The first three words are the program, the command and its subcommand.
    parse_once(&[&words[..3], &translated, &words[3..]].concat())
}

fn run(words: Vec<OsString>) -> Outcome {
    let command = match parse(&words) {
        Ok(command) => command,
        Err(outcome) => return outcome,
    };
    *lock(&INVOCATION) = words;
    crate::plugin::forward_tracing();
    let outcome = match command {
        Command::Chain(args) => chain::run(&args),
        Command::Bench(collective) => bench::run_collective(&collective),
        Command::Plan(command) => plan::run(&command),
        Command::Tune(args) => tune::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Soak(args) => soak::run(&args),
    };
    outcome.unwrap_or_else(|error| Outcome::report(&error))
}
