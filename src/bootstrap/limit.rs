//! What bounds a wait on the host.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crate::error::{Result, bail};

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub timeout: Duration,
    /// Setting any of these ends the wait.
    pub aborts: Vec<Arc<AtomicBool>>,
}

impl Limit {
    /// Whether a wait that began at `start` has run out. An error if it has been aborted.
    pub fn expired(&self, start: Instant) -> Result<bool> {
        if self.aborts.iter().any(|flag| flag.load(Ordering::Relaxed)) {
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

/// Runs `body`, while another thread calls `watch` many times a second.
pub(crate) fn watching<T>(watch: impl Fn() + Send, body: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(20))
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                watch();
            }
        });
        body()
    })
}
