//! `trt-allreduce doctor`: checks what an all-reduce needs of this node, and says how to mend it.

mod finding;
mod gpus;
mod tensorrt;
mod trial;

use std::sync::mpsc;
use std::time::Duration;

use self::finding::{Finding, Verdict};
use super::job::{JobArgs, parse_seconds};
use super::output::{self, Outcome};
use crate::comm::VERSION;
use crate::environment;
use crate::error::Result;

/// The deadline of a wait for a peer, unless the user has set one.
const TIMEOUT: Duration = Duration::from_secs(20);
/// A check may take this many timeouts, which covers two soaks that each fail in set-up.
const TIMEOUTS_FOR_A_CHECK: u32 = 6;

type Check = Box<dyn FnOnce() -> Vec<Finding> + Send>;

/// A driver call on a broken GPU may never return, so each check has a thread that can be left
/// behind.
fn within(deadline: Duration, name: &str, check: Check) -> Vec<Finding> {
    let (sender, findings) = mpsc::channel();
    std::thread::spawn(move || sender.send(check()));
    findings.recv_timeout(deadline).unwrap_or_else(|_| {
        let remedy = "see whether `nvidia-smi` answers, or raise --timeout";
        vec![Finding::new(
            name,
            Verdict::Failed,
            format!("no answer within {deadline:?}: {remedy}"),
        )]
    })
}

pub(super) fn run(args: &JobArgs) -> Result<Outcome> {
    args.check()?;
    let set = environment::text("TRTAR_TIMEOUT")?.map(|text| parse_seconds(&text));
    let set = set.transpose().map_err(|error| error.context("TRTAR_TIMEOUT"))?;
    let (timeout, needs_gpu) = (args.timeout.or(set).unwrap_or(TIMEOUT), args.needs_gpu());
    let checks: [(_, Check); 4] = [
        ("library", Box::new(|| vec![Finding::new("library", Verdict::Ok, VERSION)])),
        ("driver", Box::new(move || gpus::check(needs_gpu))),
        ("TensorRT", Box::new(tensorrt::check)),
        ("all-reduce", Box::new(move || trial::check(timeout))),
    ];
    let deadline = timeout.saturating_mul(TIMEOUTS_FOR_A_CHECK);
    let mut outcome = Outcome::Right;
    for finding in checks.into_iter().flat_map(|(name, check)| within(deadline, name, check)) {
        let word = match finding.verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Failed => {
                outcome = Outcome::Failed;
                "FAILED"
            }
        };
        if args.json {
            output::say(serde_json::json!(finding));
        } else {
            output::say(format_args!("{word:8}{:12}{}", finding.check, finding.detail));
        }
    }
    Ok(outcome)
}
