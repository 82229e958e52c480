//! What the command prints, and its exit code. Printing survives a closed pipe, and writes whole lines
//! because ranks share the terminal.

use std::fmt::Display;
use std::io::Write;

use crate::error::{Error, ErrorKind};

/// How a run ended. The values are the exit codes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Outcome {
    Right = 0,
    Failed = 1,
    BadUsage = 2,
}

impl Outcome {
    pub fn report(error: &Error) -> Self {
        complain(format_args!("error: {error}"));
        if error.kind() == ErrorKind::InvalidArgument { Self::BadUsage } else { Self::Failed }
    }
}

pub(super) fn say(line: impl Display) {
    let _ = std::io::stdout().write_all(format!("{line}\n").as_bytes());
}

pub(super) fn complain(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
