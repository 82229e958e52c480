//! `trt-allreduce doctor`: checks what an all-reduce needs of this node, and says how to mend it.

mod finding;
mod gpus;
mod tensorrt;
mod trial;

use self::finding::{Finding, Verdict};
use super::job::JobArgs;
use super::output::{self, Outcome};
use crate::comm::VERSION;
use crate::error::Result;

pub(super) fn run(args: &JobArgs) -> Result<Outcome> {
    args.check()?;
    let library = || vec![Finding::new("library", Verdict::Ok, VERSION)];
    let checks: [&dyn Fn() -> Vec<Finding>; 4] =
        [&library, &|| gpus::check(args.needs_gpu()), &tensorrt::check, &trial::check];
    let mut outcome = Outcome::Right;
    for finding in checks.iter().flat_map(|check| check()) {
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
