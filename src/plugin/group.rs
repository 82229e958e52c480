//! Finds a layer's communicator: the one that was bound, or else one from the launcher's variables.

use std::sync::{Arc, Mutex, Weak};

use crate::bootstrap::Launcher;
use crate::comm::{Communicator, Options, bound_to};
use crate::device::Device;
use crate::error::{Result, bail, lock};

/// A failure is kept too. It is reported by `enqueue`, since a builder may attach plugins that it
/// never runs, and so that a thousand layers do not each wait out the timeout.
pub(super) type Found = Arc<Result<Communicator>>;

/// Lives while some layer uses it. The next context after that starts afresh.
static LAUNCHED: Mutex<Vec<(String, Weak<Result<Communicator>>)>> = Mutex::new(Vec::new());

pub(super) fn find(group: &str) -> Found {
    if let Some(bound) = bound_to(group).transpose() {
        return Arc::new(bound);
    }
    let mut launched = lock(&LAUNCHED);
    launched.retain(|(_, found)| found.strong_count() > 0);
    let known =
        launched.iter().find(|(name, _)| name == group).and_then(|(_, found)| found.upgrade());
    known.unwrap_or_else(|| {
        let found = Arc::new(from_launcher(group));
        launched.push((group.into(), Arc::downgrade(&found)));
        found
    })
}

fn from_launcher(group: &str) -> Result<Communicator> {
    if Launcher::detect()?.is_none() {
        bail!(
            InvalidArgument,
            "no communicator for group {group:?}: bind one before creating the execution context, \
             or start the ranks with mpirun, srun or torchrun"
        );
    }
    let device = match std::env::var("TRTAR_DEVICE").unwrap_or_default().as_str() {
        "" | "cuda" => Device::current_cuda()?,
        "host" => Device::host()?,
        other => bail!(InvalidArgument, "TRTAR_DEVICE={other:?} is neither cuda nor host"),
    };
    Communicator::from_env(&device, &Options { name: group.into(), ..Options::from_env()? })
}
