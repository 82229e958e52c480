//! `trt-allreduce doctor`: checks what an all-reduce needs of this node, and says how to mend it.

mod gpus;
mod tensorrt;
mod trial;

use std::fmt::Display;

use serde::Serialize;

use super::job::JobArgs;
use super::{Outcome, output};
use crate::comm::VERSION;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Something is absent that not every use needs.
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    verdict: Verdict,
    /// Unless all is well, it ends with the remedy.
    detail: String,
}

impl Finding {
    fn new(check: impl Display, verdict: Verdict, detail: impl Display) -> Self {
        Self { check: check.to_string(), verdict, detail: detail.to_string() }
    }
}

pub(super) fn run(args: &JobArgs) -> Result<Outcome> {
    args.check()?;
    let library = || vec![Finding::new("library", Verdict::Ok, &*VERSION)];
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
