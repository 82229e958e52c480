//! What ranks tell each other at set-up, and what follows from it.

use std::sync::{Arc, OnceLock, Weak};

use serde::{Deserialize, Serialize};

use crate::bootstrap::{Mesh, random};
use crate::device::{Device, DeviceInfo, DeviceKind, Memory};
use crate::error::{ErrorKind, Result, bail, error};
use crate::fork::ProcessMutex;
use crate::layout::Layout;
use crate::select::{Budget, LaunchLimits, Link};

/// Tells processes apart. A process id alone can repeat across namespaces, and a random number
/// alone is inherited by a fork.
type ProcessKey = (u32, [u8; 16]);

fn this_process() -> Result<ProcessKey> {
    static RANDOM: OnceLock<Result<[u8; 16]>> = OnceLock::new();
    Ok((std::process::id(), RANDOM.get_or_init(random).clone()?))
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    /// Settings by name, which must be the same on all ranks.
    terms: Vec<(String, String)>,
    device: DeviceInfo,
    process: ProcessKey,
}

impl PeerInfo {
    pub fn new(
        device: &Device,
        workspace_bytes: usize,
        mut terms: Vec<(String, String)>,
    ) -> Result<Self> {
        terms.push(("kind of device".into(), device.kind().to_string()));
        terms.push(("workspace size".into(), format!("{workspace_bytes} bytes")));
        Ok(Self { terms, device: device.info().clone(), process: this_process()? })
    }

    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    pub fn is_in_this_process(&self) -> bool {
        this_process() == Ok(self.process)
    }

    fn shares_gpu_with(&self, other: &Self) -> bool {
        self.device.kind == DeviceKind::Cuda && self.device.uuid == other.device.uuid
    }
}

pub(crate) fn check_agreement(peers: &[PeerInfo]) -> Result<()> {
    for (rank, peer) in peers.iter().enumerate() {
        for ((what, first), (_, theirs)) in peers[0].terms.iter().zip(&peer.terms) {
            if first != theirs {
                bail!(
                    Mismatch,
                    "ranks disagree on the {what}: rank 0 has {first}, and rank {rank} has {theirs}"
                );
            }
        }
    }
    Ok(())
}

/// How the ranks of a group get at their GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sharing {
    /// No two ranks share one.
    Dedicated,
    /// Some share one, side by side: under MPS, or as streams of one process.
    Concurrent,
    /// Some share one in time slices, so that every trip takes milliseconds.
    TimeSliced,
}

pub(crate) fn sharing(peers: &[PeerInfo]) -> Sharing {
    let pairs = peers.iter().enumerate().flat_map(|(i, a)| peers[..i].iter().map(move |b| (a, b)));
    let of_pair = |(a, b): (&PeerInfo, &PeerInfo)| match a.shares_gpu_with(b) {
        false => Sharing::Dedicated,
        true if a.process == b.process || a.device.concurrent_processes => Sharing::Concurrent,
        true => Sharing::TimeSliced,
    };
    pairs.map(of_pair).max().unwrap_or(Sharing::Dedicated)
}

pub(super) fn limits(
    peers: &[PeerInfo],
    layout: &Layout,
    link: Link,
    max_blocks: Option<usize>,
) -> LaunchLimits {
    let shares =
        |peer: &PeerInfo| match peers.iter().filter(|other| peer.shares_gpu_with(other)).count() {
            0 => 1,
            // Half of a GPU saturates any link, and leaves room for what else runs there.
            sharers => sharers.max(2) as u32,
        };
    let share = |peer: &PeerInfo| peer.device.resident_threads / shares(peer);
    // The oldest GPU has the slowest link. Ranks that share a GPU are bound by its memory instead.
    let compute_major =
        peers.iter().map(|peer| peer.device.compute_major).min().unwrap_or_default();
    let link_threads = Budget::threads_to_fill(link, compute_major)
        .filter(|_| sharing(peers) == Sharing::Dedicated);
    LaunchLimits {
        world_size: peers.len() as u32,
        resident_threads: peers.iter().map(share).min().unwrap_or_default(),
        shares: peers.iter().map(shares).max().unwrap_or(1),
        max_threads: peers.iter().map(|peer| peer.device.max_threads).min().unwrap_or_default(),
        min_threads: peers.iter().map(|peer| peer.device.min_threads).min().unwrap_or_default(),
        lamport_bank_packets: layout.lamport_bank_packets(),
        stage_place_packets: layout.stage_place_packets(),
        budget: Budget { max_blocks, link_threads },
    }
}

/// Collective: every rank's `own` as this rank addresses it, by rank.
pub(super) fn map_all(
    own: Result<Arc<Memory>>,
    peers: &[PeerInfo],
    mesh: &mut Mesh,
) -> Result<Vec<Arc<Memory>>> {
    let export = !peers.iter().all(PeerInfo::is_in_this_process);
    let locator = own.clone().and_then(|own| Locator::publish(&own, export));
    let locators = mesh.all_gather("exchanging handles", locator)?;
    let own = own?;
    let open = |(rank, (locator, peer)): (usize, (&Locator, _))| {
        let memory = locator.open(own.device(), peer);
        memory.map_err(|error| error.context(format!("mapping the memory of rank {rank}")))
    };
    let mapped: Result<Vec<_>> = locators.iter().zip(peers).enumerate().map(open).collect();
    // If one rank cannot reach a peer's memory, all must report that, so that they fall back to
    // NCCL together.
    let out_of_reach = match &mapped {
        Err(error) if error.kind() == ErrorKind::Unavailable => Ok(Some(error.clone())),
        other => other.as_ref().map(|_| None).map_err(Clone::clone),
    };
    mesh.all_gather("mapping memory", out_of_reach)?
        .into_iter()
        .flatten()
        .next()
        .map_or(mapped, Err)
}

/// Memory of this process. It cannot open its own IPC handles, so its ranks share pointers.
static PUBLISHED: ProcessMutex<Vec<Weak<Memory>>> = ProcessMutex::new();

/// How a peer finds a rank's memory.
#[derive(Serialize, Deserialize)]
struct Locator {
    bytes: usize,
    /// The address in its owner's process. It is only a key to look the memory up by.
    key: usize,
    handle: Vec<u8>,
}

impl Locator {
    fn publish(memory: &Arc<Memory>, export: bool) -> Result<Self> {
        let handle = if export { memory.export()? } else { Vec::new() };
        let mut published = PUBLISHED.lock();
        published.retain(|memory| memory.strong_count() > 0);
        published.push(Arc::downgrade(memory));
        Ok(Self { bytes: memory.bytes(), key: Arc::as_ptr(memory) as usize, handle })
    }

    fn open(&self, device: &Device, owner: &PeerInfo) -> Result<Arc<Memory>> {
        if !owner.is_in_this_process() {
            let imported = Memory::import(device, &owner.device, &self.handle, self.bytes);
            return imported.map(Arc::new).map_err(|cause| match owner.process.0 == std::process::id() {
                true => error!(
                    Unavailable,
                    "{cause}. It is another process with this one's id, which the driver takes for the \
                     same: put the ranks in one PID namespace (docker run --pid=host)"
                ),
                false => cause,
            });
        }
        let is_it = |memory: &&Weak<Memory>| memory.as_ptr() as usize == self.key;
        let memory = PUBLISHED.lock().iter().find(is_it).and_then(Weak::upgrade);
        let memory = memory.ok_or_else(|| error!(PeerFailed, "it has left the group"))?;
        device.reach(memory.device())?;
        Ok(memory)
    }
}
