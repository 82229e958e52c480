//! Keeps built engines on disk, for every rank, size and later run.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::bootstrap::{Limit, RunningClock};
use crate::error::{Result, bail, error};

const LONGEST_BUILD: Duration = Duration::from_secs(1800);

pub(super) fn default_folder() -> Result<PathBuf> {
    let named =
        std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let caches = named.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let caches = caches
        .ok_or_else(|| error!(InvalidArgument, "there is no home folder: pass --plan-cache"))?;
    Ok(caches.join("trt-allreduce"))
}

/// One process builds, and the others wait for its lock and read the same plan.
pub(super) fn get_or_build(
    folder: &Path,
    key: &str,
    stop: &Arc<AtomicBool>,
    build: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = folder.join(format!("chain-{}.plan", &blake3::hash(key.as_bytes()).to_hex()[..16]));
    let unusable =
        |cause| error!(System, "cannot use {}: {cause}. Pass another --plan-cache", path.display());
    fs::create_dir_all(folder).map_err(unusable)?;
    let lock = File::create(path.with_extension("lock")).map_err(unusable)?;
    let limit = Limit { timeout: LONGEST_BUILD, aborts: vec![stop.clone()] };
    let mut waited = RunningClock::start();
    loop {
        match lock.try_lock() {
            Ok(()) => break,
            Err(TryLockError::Error(cause)) => return Err(unusable(cause)),
            Err(TryLockError::WouldBlock) if limit.pause(&mut waited)? => {}
            Err(TryLockError::WouldBlock) => {
                bail!(Timeout, "another process is stuck building {}", path.display())
            }
        }
    }
    if let Ok(plan) = fs::read(&path) {
        return Ok(plan);
    }
    let plan = build()?;
    let partial = path.with_extension("partial");
    fs::write(&partial, &plan).and_then(|()| fs::rename(&partial, &path)).map_err(unusable)?;
    Ok(plan)
}
