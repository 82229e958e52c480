//! `trt-allreduce plan`: checks an MSCCL++ execution plan, or verifies and times it.

use std::path::PathBuf;

use serde_json::json;

use super::bench;
use super::output::{self, Outcome};
use super::size::Size;
use crate::Plan;
use crate::error::Result;
use crate::workload::Operation;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Look for accesses out of range, unmatched signals and deadlocks, with nothing run
    Check {
        /// The plan's JSON
        file: PathBuf,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Verify the plan, and time 10 replays of a graph of 100 calls
    #[command(mut_args = with_run_defaults)]
    Run {
        /// The plan's JSON
        #[arg(conflicts_with = "plan")]
        file: PathBuf,
        #[command(flatten)]
        args: Box<bench::Args>,
    },
}

fn with_run_defaults(argument: clap::Arg) -> clap::Arg {
    match argument.get_id().as_str() {
        "iters" => argument.default_value("100"),
        "cudagraph" => argument.default_value("10"),
        "datatype" => argument.default_value("half"),
        "plan" => argument.hide(true),
        _ => argument,
    }
}

pub(super) fn run(command: &Command) -> Result<Outcome> {
    match command {
        Command::Run { file, args } => {
            let plan = Plan::load(file)?;
            bench::run(Operation::of(&plan), args, Some(plan), Size(1 << 20))
        }
        Command::Check { file, json } => Ok(match Plan::load(file) {
            Ok(plan) => describe(&plan, *json),
            Err(fault) => {
                if *json {
                    output::say(json!({ "ok": false, "error": fault.to_string() }));
                }
                output::complain(format_args!("error: {fault}"));
                Outcome::Failed
            }
        }),
    }
}

fn describe(plan: &Plan, json: bool) -> Outcome {
    let (name, operation) = (plan.name(), Operation::of(plan).to_string());
    let (ranks, blocks, granule) = (plan.world_size(), plan.needs().blocks, plan.granule_bytes());
    let (&least, &most) = (plan.message_bytes().start(), plan.message_bytes().end());
    if json {
        output::say(json!({
            "ok": true, "name": name, "operation": operation, "ranks": ranks, "blocks": blocks,
            "granule_bytes": granule, "in_place": plan.allows_in_place(),
            "min_message_bytes": least, "max_message_bytes": most,
        }));
    } else {
        let part = if plan.pattern().is_some() { "shards" } else { "tensors" };
        let range = match (least, most) {
            (0, u64::MAX) => String::new(),
            (_, u64::MAX) => format!(", in messages from {least} bytes"),
            _ => format!(", in messages of {least} to {most} bytes"),
        };
        output::say(format_args!(
            "ok: {name:?} runs {operation} on {ranks} ranks of {blocks} blocks, for {part} of any multiple of {granule} bytes{range}"
        ));
    }
    Outcome::Right
}
