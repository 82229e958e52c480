//! Finds a layer's communicator: the one that was bound, or else one from the launcher's variables.

use std::sync::{Arc, Weak};

use super::call_fields::CallFields;
use crate::bootstrap::Launcher;
use crate::comm::{Communicator, Options, bound_to};
use crate::device::Device;
use crate::environment;
use crate::error::{Result, bail};
use crate::fork::ProcessMutex;
use crate::log::log;

/// The outcome of looking for a communicator. A failure is stored, so that a thousand layers do not
/// each wait out the timeout. Only `enqueue` reports it, since a builder may attach plugins that it
/// never runs.
pub(super) type Found = Arc<Result<Communicator>>;

struct Launched {
    group: String,
    /// Lives while some layer uses it. An execution context made after that joins the group anew.
    found: Weak<Result<Communicator>>,
    warned: bool,
}

static LAUNCHED: ProcessMutex<Vec<Launched>> = ProcessMutex::new();

pub(super) fn find(layer: &CallFields) -> Found {
    let group = &layer.group;
    if let Some(bound) = bound_to(group).transpose() {
        return Arc::new(bound);
    }
    let mut launched = LAUNCHED.lock();
    let known = launched.extract_if(.., |it| it.group == *group).next();
    let (found, mut warned) = known
        .and_then(|it| Some((it.found.upgrade()?, it.warned)))
        .unwrap_or_else(|| (Arc::new(from_launcher(group)), false));
    let is_alone = found.as_ref().as_ref().is_ok_and(|comm| comm.world_size() == 1);
    if is_alone && layer.world_size.is_none() && !std::mem::replace(&mut warned, true) {
        log!(
            WARN,
            "the launcher's variables make group {group:?} a group of one, so its layers return \
             their own input. Start all ranks together, and set the layers' field world_size to \
             make this an error, or to 1 if it is meant"
        );
    }
    launched.push(Launched { group: group.clone(), found: Arc::downgrade(&found), warned });
    found
}

fn from_launcher(group: &str) -> Result<Communicator> {
    if Launcher::detect()?.is_none() {
        bail!(
            InvalidArgument,
            "no communicator for group {group:?}: bind one before creating the execution context, \
             or start the ranks with mpirun, srun or torchrun. A copy of this library that is \
             embedded in the engine (setPluginsToSerialize) does not see the bindings of another"
        );
    }
    let named = environment::text("TRTAR_DEVICE")?.unwrap_or_default();
    let device = match named.to_ascii_lowercase().as_str() {
        "" | "cuda" => Device::current_cuda()?,
        "host" => Device::host()?,
        _ => bail!(InvalidArgument, "TRTAR_DEVICE={named:?} is neither cuda nor host"),
    };
    Communicator::from_env(&device, &Options { name: group.into(), ..Options::from_env()? })
}
