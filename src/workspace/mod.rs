//! The memory through which a group talks: allocated, exchanged, mapped and probed. The transports
//! p2p and shm differ only in where it lies.

mod mapping;
mod peers;
mod probe;
mod registered;

use std::sync::Arc;

pub(crate) use self::peers::{PeerInfo, Sharing, meet, sharing, slowest_link};
use self::registered::{AddressesByRank, Regions};
use crate::abi::{TRTAR_CALL_WEIGHT, TRTAR_FAILED_BIT, trtar_group, trtar_report};
use crate::bootstrap::Mesh;
use crate::device::{Device, Memory, Place, Stream, drop_what_graphs_released};
use crate::error::Result;
use crate::layout::Layout;
use crate::select::{LaunchLimits, Link};

pub(crate) struct Workspace {
    place: Place,
    layout: Layout,
    rank: usize,
    peers: Vec<PeerInfo>,
    /// Every rank's shared memory as this rank addresses it, by rank.
    mapped: Vec<Arc<Memory>>,
    /// Device memory that starts with this rank's state.
    state: Arc<Memory>,
    regions: Regions,
    report: Memory,
    /// For our own work, such as an abort, which must not queue behind the caller's kernels.
    stream: Stream,
}

impl Workspace {
    /// Collective. If a step fails on one rank, it fails on all. If one gets `Unavailable`, all do,
    /// so that they try the next transport together.
    pub fn create(
        device: &Device,
        (place, bytes): (Place, usize),
        peers: &[PeerInfo],
        mesh: &mut Mesh,
    ) -> Result<Self> {
        drop_what_graphs_released();
        let rank = mesh.member().rank;
        let allocate_private = || {
            let layout = Layout::new(bytes, peers.len())?;
            // In the GPU's memory the state shares the workspace's first page, and its TLB entry.
            let state = (place == Place::Host).then(|| Memory::allocate(device, Layout::STATE.end));
            let report = Memory::pinned(device, size_of::<trtar_report>())?;
            Ok((layout, state.transpose()?.map(Arc::new), report, Stream::new(device)?))
        };
        let (layout, state, report, stream) =
            mesh.all_succeed("allocating workspaces", allocate_private())?;
        let prepare = |own: &Memory| {
            state.as_deref().unwrap_or(own).fill(Layout::STATE, 0, &stream)?;
            own.fill(Layout::CONTROL, 0, &stream)?;
            own.fill(layout.lamport(), 0xff, &stream)?;
            own.write(Layout::OWNER, &[rank as u32 + 1], &stream)
        };
        let mapped =
            mapping::allocate_and_map(device, (place, layout.bytes()), prepare, peers, mesh)?;
        let state = state.unwrap_or_else(|| mapped[rank].clone());
        let (peers, regions) = (peers.into(), Regions::default());
        let workspace = Self { place, layout, rank, peers, mapped, state, regions, report, stream };
        probe::run(&workspace, mesh).map(|()| workspace)
    }

    /// Makes the next call the first. No rank's call may be running, and none may have failed.
    pub fn restart_counting(&self) -> Result<()> {
        self.state.fill(Layout::STATE, 0, &self.stream)?;
        self.own().fill(Layout::CONTROL, 0, &self.stream)?;
        self.stream.synchronize()
    }

    /// Collective. The workspace must be in device memory.
    pub fn allocate_registered(&self, bytes: usize, mesh: &mut Mesh) -> Result<Arc<Memory>> {
        self.regions.allocate(self.device(), bytes, &self.peers, mesh)
    }

    pub fn addresses(
        &self,
        input: usize,
        output: usize,
        bytes: [usize; 2],
    ) -> Option<AddressesByRank> {
        self.regions.addresses(input, output, bytes)
    }

    /// How many calls have started, and how many of them ran directly, lossless and in int8.
    pub fn call_counts(&self, stream: &Stream) -> Result<[u64; 4]> {
        let read = |offset| {
            let mut word = [0u64];
            // SAFETY: any bytes make a `u64`.
            unsafe { self.state.read(offset, &mut word, stream) }.map(|()| word[0])
        };
        let started = read(Layout::STARTED)? & !(1 << TRTAR_FAILED_BIT);
        Ok([
            started / u64::from(TRTAR_CALL_WEIGHT),
            read(Layout::DIRECT_CALLS)?,
            read(Layout::LOSSLESS_CALLS)?,
            read(Layout::INT8_CALLS)?,
        ])
    }

    fn own(&self) -> &Memory {
        &self.mapped[self.rank]
    }

    pub fn place(&self) -> Place {
        self.place
    }

    pub fn device(&self) -> &Device {
        self.state.device()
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
            state: self.state.at(Layout::STATE.start),
            rank: self.rank as u32,
            world_size: world_size as u32,
            lamport_bank_packets: self.layout.lamport_bank_packets(),
            stage_place_packets: self.layout.stage_place_packets(),
            in_host_memory: (self.place == Place::Host).into(),
            own: self.own().at(Layout::CONTROL.start),
            report: self.report(),
            ..Default::default()
        };
        for (rank, memory) in self.mapped.iter().enumerate() {
            let distance = (rank + world_size - self.rank) % world_size;
            group.controls[rank] = memory.at(Layout::CONTROL.start);
            group.lamport[distance] = memory.at(self.layout.lamport().start);
            group.stage[distance] = memory.at(self.layout.stage().start);
        }
        group
    }

    pub fn limits(&self, link: Link, max_blocks: Option<usize>) -> LaunchLimits {
        peers::limits(&self.peers, &self.layout, link, max_blocks)
    }

    pub fn peers(&self) -> &[PeerInfo] {
        &self.peers
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // Calls in flight still use the memory of this process's other ranks, whose drop would wait
        // only for their own devices. The calls' deadlines bound this wait.
        let _ = self.device().wait_for_all();
        drop_what_graphs_released();
    }
}
