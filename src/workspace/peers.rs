//! What ranks tell each other at set-up, and what follows from it.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::bootstrap::{Mesh, random};
use crate::device::{Device, DeviceInfo, DeviceKind};
use crate::error::{Result, bail};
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

/// Collective: every rank's description. `terms` are settings by name that must be the same on all.
pub(crate) fn meet(
    device: &Device,
    terms: &[(&str, String)],
    mesh: &mut Mesh,
) -> Result<Vec<PeerInfo>> {
    let terms = terms.iter().map(|(what, value)| (what.to_string(), value.clone())).collect();
    let own =
        this_process().map(|process| PeerInfo { terms, device: device.info().clone(), process });
    let peers = mesh.all_gather("comparing settings", own)?;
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
    Ok(peers)
}

/// Collective: the slowest link between any two of the ranks' GPUs.
pub(crate) fn slowest_link(device: &Device, peers: &[PeerInfo], mesh: &mut Mesh) -> Result<Link> {
    let own: Result<Vec<_>> = peers.iter().map(|peer| device.link_to(&peer.device)).collect();
    let links = mesh.all_gather("comparing links", own)?;
    Ok(links.into_iter().flatten().max().unwrap_or(Link::Shared))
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
    let sharers =
        |peer: &PeerInfo| peers.iter().filter(|other| peer.shares_gpu_with(other)).count() as u32;
    let shares = |peer: &PeerInfo| match sharers(peer) {
        0 => 1,
        // Half of a GPU saturates any link, and leaves room for what else runs there.
        sharers => sharers.max(2),
    };
    let share = |peer: &PeerInfo| peer.device.resident_threads / shares(peer);
    // The oldest GPU has the slowest link. Ranks that map each other on one GPU are bound by its
    // memory instead.
    let compute_major =
        peers.iter().map(|peer| peer.device.compute_major).min().unwrap_or_default();
    let link_threads = Budget::threads_to_fill(link, compute_major)
        .filter(|_| link == Link::Host || sharing(peers) == Sharing::Dedicated);
    let ranks_on_host_link =
        (link == Link::Host).then(|| peers.iter().map(sharers).fold(1, u32::max));
    LaunchLimits {
        world_size: peers.len() as u32,
        resident_threads: peers.iter().map(share).min().unwrap_or_default(),
        shares: peers.iter().map(shares).max().unwrap_or(1),
        max_threads: peers.iter().map(|peer| peer.device.max_threads).min().unwrap_or_default(),
        min_threads: peers.iter().map(|peer| peer.device.min_threads).min().unwrap_or_default(),
        lamport_bank_packets: layout.lamport_bank_packets(),
        stage_place_packets: layout.stage_place_packets(),
        budget: Budget { max_blocks, link_threads, ranks_on_host_link },
    }
}
