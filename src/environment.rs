//! Settings that come from environment variables. A blank variable counts as unset.

use std::env::VarError;
use std::path::PathBuf;

use crate::error::{Result, bail, error};

/// Trimmed, since a `.env` file saved on Windows leaves a carriage return in each value.
pub(crate) fn text(name: &str) -> Result<Option<String>> {
    match std::env::var(name) {
        Ok(text) => Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(text)) => bail!(InvalidArgument, "{name}={text:?} is not UTF-8"),
    }
}

pub(crate) fn path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Our folder under the one that an XDG variable names, or else under its default in the home folder.
pub(crate) fn xdg_folder(name: &str, default: &str) -> Option<PathBuf> {
    Some(path(name).or_else(|| Some(std::env::home_dir()?.join(default)))?.join("trt-allreduce"))
}

pub(crate) fn number<T: std::str::FromStr>(name: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        text.parse().map_err(|_| error!(InvalidArgument, "{name}={text:?} is not a number"))
    };
    text(name)?.map(parse).transpose()
}

pub(crate) fn flag(name: &str) -> Result<Option<bool>> {
    let parse = |text: String| match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        digits => digits.parse().map(|number: u8| number != 0).map_err(|_| {
            error!(
                InvalidArgument,
                "{name}={text:?}: use 1, true, yes or on, or 0, false, no or off"
            )
        }),
    };
    text(name)?.map(parse).transpose()
}

/// Setting a variable races with any other thread that reads one, so with a second thread this
/// only warns.
pub(crate) fn set_unless_threaded(name: &str, value: &str) {
    if std::fs::read_dir("/proc/self/task").map_or(1, Iterator::count) == 1 {
        // SAFETY: this is the only thread.
        unsafe { std::env::set_var(name, value) };
    } else if std::env::var_os(name).is_none() {
        eprintln!("warning: a preloaded library has started a thread: set {name}={value} yourself");
    }
}

/// A list such as `0, 2` of ranks or GPUs. `None` if it is malformed or repeats one.
pub(crate) fn distinct_numbers(list: &str) -> Option<Vec<usize>> {
    let all: Vec<usize> =
        list.split(',').map(|it| it.trim().parse().ok()).collect::<Option<_>>()?;
    all.iter().enumerate().all(|(at, it)| !all[..at].contains(it)).then_some(all)
}
