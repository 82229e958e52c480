//! Deadlines and abort flags for waits on the host.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crate::error::{Result, bail};

/// Measures elapsed time, less any time for which the process was suspended, so that a job which is
/// stopped and resumed does not time out. A wait reads it many times a second, so a long gap
/// between two readings means a suspension, and counts only as `LONGEST_GAP`.
pub(crate) struct RunningClock {
    last_read: Instant,
    elapsed: Duration,
}

impl RunningClock {
    /// Longer than any one step of a wait blocks.
    const LONGEST_GAP: Duration = Duration::from_millis(300);

    pub fn start() -> Self {
        Self { last_read: Instant::now(), elapsed: Duration::ZERO }
    }

    pub fn elapsed(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.last_read, Instant::now());
        self.elapsed += (self.last_read - before).min(Self::LONGEST_GAP);
        self.elapsed
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub timeout: Duration,
    /// Setting any of these ends the wait.
    pub aborts: Vec<Arc<AtomicBool>>,
}

impl Limit {
    pub fn check_aborts(&self) -> Result<()> {
        if self.aborts.iter().any(|flag| flag.load(Ordering::Relaxed)) {
            bail!(Aborted, "aborted while waiting for the other ranks");
        }
        Ok(())
    }

    /// Sleeps between two polls. False once the wait has run out, and an error if it is aborted.
    pub fn pause(&self, waited: &mut RunningClock) -> Result<bool> {
        std::thread::sleep(Duration::from_millis(1));
        self.check_aborts().map(|()| waited.elapsed() < self.timeout)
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
