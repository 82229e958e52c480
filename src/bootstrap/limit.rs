//! What bounds a wait on the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::error::{Result, bail};

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub timeout: Duration,
    pub abort: Option<Arc<AtomicBool>>,
}

impl Limit {
    /// Whether a wait that began at `start` has run out. An error if it has been aborted.
    pub fn expired(&self, start: Instant) -> Result<bool> {
        if self.abort.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            bail!(Aborted, "aborted while waiting for the other ranks");
        }
        Ok(start.elapsed() >= self.timeout)
    }

    /// Sleeps between two polls. False once the wait has run out.
    pub fn pause(&self, start: Instant) -> Result<bool> {
        std::thread::sleep(Duration::from_millis(1));
        Ok(!self.expired(start)?)
    }
}
