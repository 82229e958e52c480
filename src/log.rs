//! Log events go to the application's `tracing` subscriber, and while it has none, to a fallback.
//!
//! A process has one global subscriber, so a library that set its own would shut the application's out.

use std::fmt::Arguments;
use std::sync::OnceLock;

use tracing::Level;
use tracing::subscriber::NoSubscriber;

pub(crate) type Fallback = fn(Level, Arguments);

static FALLBACK: OnceLock<Fallback> = OnceLock::new();

pub(crate) fn set_fallback(fallback: Fallback) {
    FALLBACK.get_or_init(|| fallback);
}

/// `None` if the event is for `tracing`.
pub(crate) fn fallback() -> Option<Fallback> {
    let unsubscribed = tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>());
    FALLBACK.get().copied().filter(|_| unsubscribed)
}

/// `log!(WARN, "format", ...)`.
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        match $crate::log::fallback() {
            Some(fallback) => fallback(tracing::Level::$level, format_args!($($message)+)),
            None => tracing::event!(tracing::Level::$level, $($message)+),
        }
    };
}

pub(crate) use log;
