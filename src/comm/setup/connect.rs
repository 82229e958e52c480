//! Finds a transport that works for a group, and sets it up.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::self_test;
use super::tuning::Tuning;
use crate::bootstrap::{Limit, Member, Mesh, host_name};
use crate::comm::launch::kernels::Kernels;
use crate::comm::launch::nccl_fallback::{NcclFallback, WARM_UP_COUNTS};
use crate::comm::options::Options;
use crate::compression::Compression;
use crate::device::{Device, Memory, Place};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::log::log;
use crate::select::Link;
use crate::transport::Transport;
use crate::workspace::{PeerInfo, Workspace, meet, slowest_link};

/// Ranks must agree on this. The digest tells apart builds that share a version number.
pub(crate) const VERSION: &str =
    concat!(env!("CARGO_PKG_VERSION"), " (protocol ", env!("TRTAR_PROTOCOL_DIGEST"), ")");

/// What a transport gives a communicator.
pub(in crate::comm) enum Connection {
    /// For p2p and shm. The sockets stay open for later steps on the CPU. The memory is the
    /// self-test's.
    Kernels(Arc<Kernels>, Box<Mesh>, Memory),
    Nccl(NcclFallback),
}

pub(in crate::comm) struct Connector<'a> {
    pub device: &'a Device,
    pub options: &'a Options,
    pub limit: &'a Limit,
    pub aborted: &'a Arc<AtomicBool>,
}

impl Connector<'_> {
    /// Collective, and the same on every rank.
    pub fn connect(&self, mut member: Member) -> Result<(Vec<PeerInfo>, Connection)> {
        if member.id.address().is_some() {
            let mut mesh = Mesh::join(member, self.limit.clone())?;
            let hosts = mesh.all_gather("comparing hosts", Ok(host_name()))?;
            if let Some(other) = hosts.iter().position(|host| *host != hosts[0]) {
                let peers = self.meet(&mut mesh)?;
                let why =
                    format!("rank 0 is on {}, and rank {other} on {}", hosts[0], hosts[other]);
                return Ok((peers, self.through_nccl(&why, mesh)?));
            }
            // Memory handles never cross the network.
            member = Member::new(member.id.within_a_node(), member.rank, member.world_size)?;
        }
        let mut mesh = Mesh::join(member, self.limit.clone())?;
        let peers = self.meet(&mut mesh)?;
        self.within_a_node(&peers, mesh).map(|connection| (peers, connection))
    }

    fn meet(&self, mesh: &mut Mesh) -> Result<Vec<PeerInfo>> {
        let Options { allow_inexact, compression, max_blocks, transport, workspace_bytes, .. } =
            self.options;
        let terms = [
            ("library version", VERSION.into()),
            ("option allow_inexact", allow_inexact.to_string()),
            ("option compression", compression.to_string()),
            ("option max_blocks", max_blocks.map_or("none".into(), |blocks| blocks.to_string())),
            ("option transport", transport.to_string()),
            ("kind of device", self.device.kind().to_string()),
            ("workspace size", format!("{workspace_bytes} bytes")),
        ];
        meet(self.device, &terms, mesh)
    }

    fn within_a_node(&self, peers: &[PeerInfo], mut mesh: Mesh) -> Result<Connection> {
        use Transport::{Auto, Nccl, P2p, Shm};
        let link = slowest_link(self.device, peers, &mut mesh)?;
        let tuning =
            Tuning::agree(self.device, link, self.options.tuning_table.as_deref(), &mut mesh)?;
        let candidates: &[_] = match self.options.transport {
            Nccl => return self.through_nccl("the option transport is nccl", mesh),
            Auto if tuning.prefers_shm() => &[Shm, P2p],
            Auto => &[P2p, Shm],
            P2p => &[P2p],
            Shm => &[Shm],
        };
        let mut refusals: Vec<String> = Vec::new();
        for &transport in candidates {
            let (place, link) =
                if transport == Shm { (Place::Host, Link::Host) } else { (Place::Device, link) };
            let memory = (place, self.options.workspace_bytes);
            let kernels = Workspace::create(self.device, memory, peers, &mut mesh).and_then(|it| {
                let mut kernels = Kernels::new(it, link, tuning.thresholds(link), self.options);
                let tensor = self_test::run(&mut kernels, self.options.timeout, &mut mesh)?;
                Ok((kernels, tensor))
            });
            match kernels {
                Err(why) if why.kind() == ErrorKind::Unavailable && !mesh.is_out_of_step() => {
                    refusals.push(format!("{transport} does not work: {why}"))
                }
                kernels => {
                    let (kernels, tensor) = kernels?;
                    refusals.iter().for_each(|why| self.announce(transport, why, &mesh));
                    return Ok(Connection::Kernels(Arc::new(kernels), mesh.into(), tensor));
                }
            }
        }
        match (self.options.transport, refusals.join(". And ")) {
            (Auto, why) => self.through_nccl(&why, mesh),
            (_, why) => Err(Error::new(ErrorKind::Unavailable, why)),
        }
    }

    fn through_nccl(&self, why: &str, mesh: Mesh) -> Result<Connection> {
        if let chosen @ (Transport::P2p | Transport::Shm) = self.options.transport {
            bail!(Unavailable, "{why}, but the transport {chosen} serves one host");
        }
        if !self.options.allow_inexact {
            bail!(
                Unavailable,
                "{why}. NCCL can serve such a group, though not exactly: set the option allow_inexact (TRTAR_ALLOW_INEXACT=1)"
            );
        }
        let rank = mesh.member().rank;
        if let (0, named @ (Compression::Lossless | Compression::Int8)) =
            (rank, self.options.compression)
        {
            log!(
                WARN,
                "the compression {named} has no effect on group {:?}, which NCCL serves",
                self.options.name
            );
        }
        let fallback = NcclFallback::start(
            self.device,
            mesh,
            self.limit,
            self.aborted.clone(),
            WARM_UP_COUNTS,
        )
        .map_err(|error| error.context(format!("{why}, so the group needs NCCL")))?;
        if rank == 0 && self.options.transport == Transport::Auto {
            log!(WARN, "group {:?} hands every call to NCCL: {why}", self.options.name);
        }
        Ok(Connection::Nccl(fallback))
    }

    fn announce(&self, transport: Transport, why: &str, mesh: &Mesh) {
        if mesh.member().rank == 0 {
            log!(WARN, "group {:?} uses the transport {transport}, as {why}", self.options.name);
        }
    }
}
