//! Keeps a workspace until every other process has unmapped it.
//!
//! Ranks may drop their communicators in any order and at any time, so a drop cannot wait for the
//! rest. It waits a moment, and otherwise leaves the memory here for a later sweep. A thread would
//! not do: freeing GPU memory at a random moment could break a stream capture.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::bootstrap::Mesh;
use crate::device::{Memory, drop_what_graphs_released};
use crate::fork::ProcessMutex;

const GRACE: Duration = Duration::from_secs(1);

struct DeferredFree {
    _memory: Vec<Arc<Memory>>,
    mesh: Mesh,
    still_mapping: Vec<usize>,
}

static DEFERRED: ProcessMutex<Vec<DeferredFree>> = ProcessMutex::new();

impl DeferredFree {
    fn is_mapped(&mut self) -> bool {
        self.still_mapping.retain(|&rank| !self.mesh.has_left(rank));
        !self.still_mapping.is_empty()
    }
}

/// Ranks of this process need no watching: they hold the memory by reference count.
pub(super) fn free_once_unmapped(
    memory: Vec<Arc<Memory>>,
    mut mesh: Mesh,
    remote_ranks: Vec<usize>,
) {
    mesh.leave();
    // After a timeout the silent rank is unlikely to unmap now, so waiting would only delay the
    // error.
    let grace = if mesh.is_out_of_step() { Duration::ZERO } else { GRACE };
    let mut deferred = DeferredFree { _memory: memory, mesh, still_mapping: remote_ranks };
    let start = Instant::now();
    while deferred.is_mapped() && start.elapsed() < grace {}
    DEFERRED.lock().push(deferred);
    sweep();
}

pub(super) fn sweep() {
    drop_what_graphs_released();
    let unmapped: Vec<_> =
        DEFERRED.lock().extract_if(.., |deferred| !deferred.is_mapped()).collect();
    // Freeing waits for the device, so it comes after the lock.
    drop(unmapped);
}
