//! Printing that survives a closed pipe, in whole lines since ranks share the terminal.

use std::fmt::Display;
use std::io::Write;

pub(super) fn say(line: impl Display) {
    let _ = std::io::stdout().write_all(format!("{line}\n").as_bytes());
}

pub(super) fn complain(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
