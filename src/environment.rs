//! Settings that come from environment variables.

use crate::error::{Result, error};

/// A number. An empty variable counts as unset.
pub(crate) fn variable<T: std::str::FromStr>(name: &str) -> Result<Option<T>> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty());
    let parse = |text: String| {
        text.trim().parse().map_err(|_| error!(InvalidArgument, "{name}={text:?} is not a number"))
    };
    text.map(parse).transpose()
}
