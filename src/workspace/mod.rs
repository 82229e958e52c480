//! The memory through which a group talks: allocated, exchanged, mapped, tested and torn down.

mod graveyard;
mod neighbours;
mod self_test;

use std::sync::Arc;

pub(crate) use self::neighbours::Sharing;
use self::neighbours::{Card, Locator};
use crate::abi::{trtar_group, trtar_report};
use crate::bootstrap::Mesh;
use crate::device::{Device, Memory, Stream};
use crate::error::Result;
use crate::layout::Layout;
use crate::select::Fabric;

pub(crate) struct Workspace {
    layout: Layout,
    rank: usize,
    cards: Vec<Card>,
    /// Every rank's memory as this rank addresses it, by rank. Empty until mapped.
    mapped: Vec<Arc<Memory>>,
    own: Arc<Memory>,
    report: Memory,
    /// Taken on drop.
    mesh: Option<Mesh>,
}

impl Workspace {
    /// Collective. If a step fails on one rank, it fails on all.
    pub fn create(device: &Device, mut mesh: Mesh, bytes: usize) -> Result<Self> {
        graveyard::sweep();
        let prepared = Self::allocate(device, bytes);
        let card = prepared.as_ref().map_err(Clone::clone).and_then(|_| Card::new(device, bytes));
        let cards = mesh.all_gather("allocating workspaces", card)?;
        let (layout, own, report, stream) = prepared?;
        neighbours::check_agreement(&cards)?;

        let (rank, own) = (mesh.member().rank, Arc::new(own));
        let mut workspace =
            Self { layout, rank, cards, mapped: Vec::new(), own, report, mesh: None };
        let connected = workspace.connect(&mut mesh, &stream);
        workspace.mesh = Some(mesh);
        connected.map(|()| workspace)
    }

    /// The memory is cleared, and that is waited for, before any peer learns of it.
    fn allocate(device: &Device, bytes: usize) -> Result<(Layout, Memory, Memory, Stream)> {
        let layout = Layout::new(bytes)?;
        let stream = Stream::new(device)?;
        let own = Memory::allocate(device, layout.bytes())?;
        own.fill(layout.control(), 0, &stream)?;
        own.fill(layout.mail(), 0xff, &stream)?;
        stream.synchronize()?;
        Ok((layout, own, Memory::pinned(device, size_of::<trtar_report>())?, stream))
    }

    fn connect(&mut self, mesh: &mut Mesh, stream: &Stream) -> Result<()> {
        let export = self.remote_ranks().next().is_some();
        let locators =
            mesh.all_gather("exchanging handles", Locator::publish(&self.own, export))?;
        let mapped = locators.iter().zip(&self.cards).enumerate().map(|(rank, (locator, card))| {
            let memory = locator.open(self.device(), card, self.layout.bytes());
            memory.map_err(|error| error.context(format!("mapping the memory of rank {rank}")))
        });
        let mapped = mapped.collect::<Result<_>>().map(|mapped| self.mapped = mapped);
        mesh.all_gather("mapping workspaces", mapped)?;
        self_test::run(&self.group(), &self.own, &self.layout, mesh, stream)
    }

    pub fn device(&self) -> &Device {
        self.own.device()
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
            bank_packets: self.layout.bank_packets(),
            report: self.report(),
            ..Default::default()
        };
        for (rank, memory) in self.mapped.iter().enumerate() {
            let distance = (rank + world_size - self.rank) % world_size;
            group.controls[rank] = memory.at(self.layout.control().start);
            group.mail[distance] = memory.at(self.layout.mail().start);
        }
        group
    }

    pub fn fabric(&self) -> Fabric {
        neighbours::fabric(&self.cards, &self.layout)
    }

    pub fn sharing(&self) -> Sharing {
        neighbours::sharing(&self.cards)
    }

    /// The ranks in other processes.
    pub fn remote_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.cards.len()).filter(|&rank| !self.cards[rank].is_in_this_process())
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // Calls in flight still write to the peers. Their deadlines bound this wait.
        let _ = self.device().wait_for_all();
        self.mapped.clear();
        if let Some(mesh) = self.mesh.take() {
            graveyard::bury(self.own.clone(), mesh, self.remote_ranks().collect());
        }
    }
}
