//! How a group's calls will run: on our kernels wherever they can, and else through NCCL.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::nccl_fallback::{NcclFallback, WARM_UP_COUNTS};
use super::options::Options;
use crate::bootstrap::{Limit, Member, Mesh, host_name};
use crate::device::Device;
use crate::error::{ErrorKind, Result, bail};
use crate::log::log;
use crate::workspace::{PeerInfo, Workspace, check_agreement};

/// Ranks must agree on this. The digest tells apart builds that share a version number.
pub(crate) const VERSION: &str =
    concat!(env!("CARGO_PKG_VERSION"), " (protocol ", env!("TRTAR_PROTOCOL_DIGEST"), ")");

pub(super) enum Transport {
    Kernels(Box<Workspace>),
    Nccl(Vec<PeerInfo>, NcclFallback),
}

impl Transport {
    /// Collective, and the same on every rank.
    pub fn find(
        device: &Device,
        mut member: Member,
        options: &Options,
        limit: &Limit,
        aborted: &Arc<AtomicBool>,
    ) -> Result<Self> {
        if member.id.address().is_some() {
            let mut mesh = Mesh::join(member, limit.clone())?;
            let hosts = mesh.all_gather("comparing hosts", Ok(host_name()))?;
            if let Some(other) = hosts.iter().position(|host| *host != hosts[0]) {
                let why =
                    format!("rank 0 is on {}, and rank {other} on {}", hosts[0], hosts[other]);
                return Self::through_nccl(&why, device, mesh, options, limit, aborted);
            }
            // Memory handles never cross the network.
            member = Member::new(member.id.within_a_node(), member.rank, member.world_size)?;
        }
        let mesh = Mesh::join(member, limit.clone())?;
        match Workspace::create(device, mesh, options.workspace_bytes, terms(options)) {
            Err(why) if why.kind() == ErrorKind::Unavailable => {
                let mesh = Mesh::join(member.in_group("through NCCL"), limit.clone())?;
                Self::through_nccl(&why.to_string(), device, mesh, options, limit, aborted)
            }
            workspace => workspace.map(Box::new).map(Self::Kernels),
        }
    }

    fn through_nccl(
        why: &str,
        device: &Device,
        mut mesh: Mesh,
        options: &Options,
        limit: &Limit,
        aborted: &Arc<AtomicBool>,
    ) -> Result<Self> {
        let peers = mesh.all_gather(
            "comparing settings",
            PeerInfo::new(device, options.workspace_bytes, terms(options)),
        )?;
        check_agreement(&peers)?;
        if !options.allow_inexact {
            bail!(
                Unavailable,
                "{why}. NCCL can serve such a group, though not exactly: set the option allow_inexact (TRTAR_ALLOW_INEXACT=1)"
            );
        }
        let rank = mesh.member().rank;
        let fallback = NcclFallback::start(device, mesh, limit, aborted.clone(), WARM_UP_COUNTS)
            .map_err(|error| error.context(format!("{why}, so the group needs NCCL")))?;
        if rank == 0 {
            log!(WARN, "group {:?} hands every call to NCCL: {why}", options.name);
        }
        Ok(Self::Nccl(peers, fallback))
    }
}

fn terms(options: &Options) -> Vec<(String, String)> {
    let max_blocks = options.max_blocks.map_or("none".into(), |blocks| blocks.to_string());
    vec![
        ("library version".into(), VERSION.into()),
        ("option allow_inexact".into(), options.allow_inexact.to_string()),
        ("option max_blocks".into(), max_blocks),
    ]
}
