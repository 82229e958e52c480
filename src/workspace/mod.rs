//! The memory through which a group talks: allocated, exchanged, mapped, tested and torn down.

mod deferred_free;
mod peers;
mod registered;
mod self_test;

use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::peers::{PeerInfo, Sharing, check_agreement, sharing};
use self::registered::{AddressesByRank, Regions};
use crate::abi::{TRTAR_CALL_WEIGHT, TRTAR_FAILED_BIT, trtar_group, trtar_report};
use crate::bootstrap::Mesh;
use crate::device::{Device, Memory, Stream};
use crate::error::{Error, Result, error, lock};
use crate::layout::Layout;
use crate::select::{LaunchLimits, Link};

pub(crate) struct Workspace {
    layout: Layout,
    rank: usize,
    peers: Vec<PeerInfo>,
    /// Every rank's memory as this rank addresses it, by rank. Empty until mapped.
    mapped: Vec<Arc<Memory>>,
    own: Arc<Memory>,
    regions: Regions,
    report: Memory,
    /// For our own work, such as an abort, which must not queue behind the caller's kernels.
    stream: Stream,
    /// Taken on drop.
    mesh: Mutex<Option<Mesh>>,
}

impl Workspace {
    /// Collective. If a step fails on one rank, it fails on all, and as `Unavailable` on all or none.
    /// `terms` are settings by name that must be the same on all.
    pub fn create(
        device: &Device,
        mut mesh: Mesh,
        bytes: usize,
        terms: Vec<(String, String)>,
    ) -> Result<Self> {
        deferred_free::sweep();
        let prepared = Self::allocate(device, bytes, mesh.member().world_size);
        let peer = prepared
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|_| PeerInfo::new(device, bytes, terms));
        let peers = mesh.all_gather("allocating workspaces", peer)?;
        let (layout, own, report, stream) = prepared?;
        peers::check_agreement(&peers)?;

        let mut workspace = Self {
            layout,
            rank: mesh.member().rank,
            peers,
            mapped: Vec::new(),
            own: Arc::new(own),
            regions: Regions::default(),
            report,
            stream,
            mesh: Mutex::new(Some(mesh)),
        };
        let own = Ok(workspace.own.clone());
        workspace.mapped =
            workspace.with_mesh(|mesh| peers::map_all(own, &workspace.peers, mesh))?;
        workspace.with_mesh(|mesh| {
            self_test::run(&workspace.group(), &workspace.own, mesh, &workspace.stream)
        })?;
        Ok(workspace)
    }

    /// The memory is cleared, and that is waited for, before any peer learns of it.
    fn allocate(
        device: &Device,
        bytes: usize,
        world_size: usize,
    ) -> Result<(Layout, Memory, Memory, Stream)> {
        let layout = Layout::new(bytes, world_size)?;
        let stream = Stream::new(device)?;
        let own = Memory::allocate(device, layout.bytes())?;
        own.fill(layout.control(), 0, &stream)?;
        own.fill(layout.lamport(), 0xff, &stream)?;
        stream.synchronize()?;
        Ok((layout, own, Memory::pinned(device, size_of::<trtar_report>())?, stream))
    }

    fn with_mesh<T>(&self, body: impl FnOnce(&mut Mesh) -> Result<T>) -> Result<T> {
        body(lock(&self.mesh).as_mut().ok_or_else(|| error!(Internal, "the group has been left"))?)
    }

    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.with_mesh(|mesh| mesh.all_gather(step, own))
    }

    /// Collective.
    pub fn allocate_registered(&self, bytes: usize) -> Result<Arc<Memory>> {
        self.with_mesh(|mesh| self.regions.allocate(self.device(), bytes, &self.peers, mesh))
    }

    /// Whether a collective step over the sockets has broken off. The ranks may then be at
    /// different steps, so no other can follow.
    pub fn is_out_of_step(&self) -> bool {
        lock(&self.mesh).as_ref().is_none_or(Mesh::is_out_of_step)
    }

    /// Sends the error over the sockets, which ends the wait of any peer that is allocating
    /// registered memory, now or later. If another thread of this rank is allocating, it holds the
    /// sockets and sends the error itself.
    pub fn report_to_hosts(&self, failure: &Error) {
        if let Ok(mut mesh) = self.mesh.try_lock() {
            mesh.iter_mut().for_each(|mesh| mesh.report(failure));
        }
    }

    pub fn addresses(
        &self,
        input: usize,
        output: usize,
        bytes: [usize; 2],
    ) -> Option<AddressesByRank> {
        self.regions.addresses(input, output, bytes)
    }

    /// How many calls have started, and how many of them ran directly.
    pub fn call_counts(&self, stream: &Stream) -> Result<(u64, u64)> {
        let read = |offset| {
            let mut word = [0u64];
            // SAFETY: any bytes make a `u64`.
            unsafe { self.own.read(offset, &mut word, stream) }.map(|()| word[0])
        };
        let started = read(Layout::STARTED)? & !(1 << TRTAR_FAILED_BIT);
        Ok((started / u64::from(TRTAR_CALL_WEIGHT), read(Layout::DIRECT_CALLS)?))
    }

    pub fn device(&self) -> &Device {
        self.own.device()
    }

    pub fn side_stream(&self) -> &Stream {
        &self.stream
    }

    pub fn report(&self) -> *mut trtar_report {
        self.report.at(0)
    }

    /// The kernels' view of the group, less the timeout.
    pub fn group(&self) -> trtar_group {
        let world_size = self.mapped.len();
        let mut group = trtar_group {
            rank: self.rank as u32,
            world_size: world_size as u32,
            lamport_bank_packets: self.layout.lamport_bank_packets(),
            stage_place_packets: self.layout.stage_place_packets(),
            own: self.own.at(self.layout.control().start),
            report: self.report(),
            ..Default::default()
        };
        for (rank, memory) in self.mapped.iter().enumerate() {
            let distance = (rank + world_size - self.rank) % world_size;
            group.controls[rank] = memory.at(self.layout.control().start);
            group.lamport[distance] = memory.at(self.layout.lamport().start);
            group.stage[distance] = memory.at(self.layout.stage().start);
        }
        group
    }

    pub fn limits(&self, link: Link, max_blocks: Option<usize>) -> LaunchLimits {
        peers::limits(&self.peers, &self.layout, link, max_blocks)
    }

    /// Collective: the worst link between any two ranks.
    pub fn link(&self) -> Result<Link> {
        let links = self.peers.iter().map(|peer| self.device().link_to(peer.device()));
        let own = links.collect::<Result<Vec<_>>>();
        Ok(self
            .all_gather("comparing links", own)?
            .into_iter()
            .flatten()
            .max()
            .unwrap_or(Link::Shared))
    }

    pub fn peers(&self) -> &[PeerInfo] {
        &self.peers
    }

    /// The ranks in other processes.
    fn remote_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.peers.len()).filter(|&rank| !self.peers[rank].is_in_this_process())
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // Calls in flight still write to the peers. Their deadlines bound this wait.
        let _ = self.device().wait_for_all();
        self.mapped.clear();
        let mut own = self.regions.unmap();
        own.push(self.own.clone());
        if let Some(mesh) = lock(&self.mesh).take() {
            deferred_free::free_once_unmapped(own, mesh, self.remote_ranks().collect());
        }
    }
}
