//! One line of the doctor's report.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    Ok,
    /// Something is absent that not every use needs.
    Warning,
    Failed,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub check: String,
    pub verdict: Verdict,
    /// Unless all is well, it ends with the remedy.
    pub detail: String,
}

impl Finding {
    pub fn new(check: impl Display, verdict: Verdict, detail: impl Display) -> Self {
        Self { check: check.to_string(), verdict, detail: detail.to_string() }
    }
}
