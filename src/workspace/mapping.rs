//! Allocates memory on every rank, and maps each rank's into all the others.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::peers::PeerInfo;
use crate::bootstrap::Mesh;
use crate::device::{Device, Memory, Place};
use crate::error::{Result, error};
use crate::fork::ProcessMutex;

/// Collective: every rank's memory as this rank addresses it, by rank. `prepare` runs on this rank's
/// before any peer learns of it. Each mapping keeps its memory alive, so ranks may drop theirs in
/// any order, or die.
pub(super) fn allocate_and_map(
    device: &Device,
    (place, bytes): (Place, usize),
    prepare: impl FnOnce(&Memory) -> Result<()>,
    peers: &[PeerInfo],
    mesh: &mut Mesh,
) -> Result<Vec<Arc<Memory>>> {
    const STEP: &str = "exchanging handles";
    let allocated = Memory::shared(device, place, bytes)
        .and_then(|(own, descriptor)| prepare(&own).map(|()| (Arc::new(own), descriptor)));
    let (own, descriptor) = mesh.all_succeed("allocating shared memory", allocated)?;
    let locators = mesh.all_gather(STEP, Ok(Locator::publish(&own)))?;
    let descriptors = mesh.exchange_descriptors(STEP, descriptor.as_fd())?;
    let open = |(rank, descriptor): (usize, _)| {
        let memory = locators[rank].open(device, place, &peers[rank], descriptor);
        memory.map_err(|error| error.context(format!("mapping the memory of rank {rank}")))
    };
    mesh.all_succeed("mapping memory", descriptors.into_iter().enumerate().map(open).collect())
}

/// Memory of this process. Its ranks share one mapping, which takes fewer entries of a GPU's TLB
/// than one for each would.
static PUBLISHED: ProcessMutex<Vec<Weak<Memory>>> = ProcessMutex::new();

#[derive(Serialize, Deserialize)]
struct Locator {
    bytes: usize,
    /// The address in its owner's process. It is only a key to look the memory up by.
    key: usize,
}

impl Locator {
    fn publish(memory: &Arc<Memory>) -> Self {
        let mut published = PUBLISHED.lock();
        published.retain(|memory| memory.strong_count() > 0);
        published.push(Arc::downgrade(memory));
        Self { bytes: memory.bytes(), key: Arc::as_ptr(memory) as usize }
    }

    fn open(
        &self,
        device: &Device,
        place: Place,
        owner: &PeerInfo,
        descriptor: Option<OwnedFd>,
    ) -> Result<Arc<Memory>> {
        if !owner.is_in_this_process() {
            let descriptor = descriptor.ok_or_else(|| {
                error!(System, "its file descriptor did not arrive: raise `ulimit -n`")
            })?;
            return Memory::import(device, place, owner.device(), descriptor.as_fd(), self.bytes)
                .map(Arc::new);
        }
        let is_it = |memory: &&Weak<Memory>| memory.as_ptr() as usize == self.key;
        let memory = PUBLISHED.lock().iter().find(is_it).and_then(Weak::upgrade);
        let memory = memory.ok_or_else(|| error!(PeerFailed, "it has left the group"))?;
        memory.open_to(device).map(|()| memory)
    }
}
