//! The one error type.

use serde::{Deserialize, Serialize};

/// What went wrong, for a program to act on. The values are the C API's status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The caller asked for something that makes no sense.
    InvalidArgument = 1,
    /// The machine lacks something: a driver, a GPU, peer access.
    Unavailable = 2,
    /// A call into CUDA or the operating system failed.
    System = 3,
    /// A rank stayed silent past the deadline.
    Timeout = 4,
    /// The ranks disagree on a call or a setting.
    Mismatch = 5,
    /// A rank aborted the group.
    Aborted = 6,
    /// Another rank failed or left.
    PeerFailed = 7,
    /// A bug in this library.
    Internal = 8,
}

/// A kind, and a message that names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// This crate's result.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same message as an `Unavailable`, after which set-up tries the next transport.
    pub(crate) fn unavailable(self) -> Self {
        Self::new(ErrorKind::Unavailable, self.message)
    }

    pub(crate) fn context(self, prefix: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{prefix}: {}", self.message))
    }
}

/// `error!(Kind, "format", ...)` makes an [`Error`].
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// `bail!(Kind, "format", ...)` returns one.
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

pub(crate) use {bail, error};

/// Turns a panic into an error, for functions that C or C++ calls.
pub(crate) fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(error!(Internal, "a bug in trt-allreduce, please report it: {text}"))
    })
}

/// "rank 3", or "ranks 1, 3".
pub(crate) fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| rank.to_string()).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, ranks.join(", "))
}

/// Locks a mutex whose data stays valid even if a holder panicked.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
