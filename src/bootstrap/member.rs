//! A rank's identity: its group's id, its number and the world size.

use serde::{Deserialize, Serialize};

use super::id::UniqueId;
use super::socket::{host_name, machine_name, socket_folder};
use crate::abi::TRTAR_MAX_RANKS;
use crate::error::{Result, bail};

/// The limit for a group that spans hosts. It is low because set-up connects every rank to every
/// other.
pub(crate) const MAX_WORLD_SIZE: usize = 64;

/// Names rank 0's `host:port` where the library makes the id, and the user cannot call
/// `UniqueId::at`.
pub(super) const ADDRESS: &str = "TRTAR_ADDRESS";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub id: UniqueId,
    pub rank: usize,
    pub world_size: usize,
    /// Set if an earlier launch of the job may have had the same id, and left a rank waiting to
    /// join.
    pub launch: Option<Launch>,
}

/// What tells one launch of a job from the next. Times are in hundredths of a second since boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub pid: u32,
    pub joining_since: Option<u64>,
    /// `None` unless one launcher process starts all of the ranks.
    pub launcher_started: Option<u64>,
}

impl Member {
    pub fn new(id: UniqueId, rank: usize, world_size: usize) -> Result<Self> {
        if id.address().is_none() || world_size == 0 {
            Self::check_world_size(world_size)?;
        } else if world_size > MAX_WORLD_SIZE {
            bail!(
                InvalidArgument,
                "a group of {world_size} ranks is not possible: the limit across hosts is {MAX_WORLD_SIZE}"
            );
        }
        if rank >= world_size {
            let last = world_size - 1;
            bail!(
                InvalidArgument,
                "rank {rank} is outside a group of {world_size}: use 0 to {last}"
            );
        }
        Ok(Self { id, rank, world_size, launch: None })
    }

    /// For a group within one node.
    pub fn check_world_size(world_size: usize) -> Result<()> {
        if !(1..=TRTAR_MAX_RANKS as usize).contains(&world_size) {
            bail!(
                InvalidArgument,
                "a group of {world_size} ranks is not possible: a group has 1 to {TRTAR_MAX_RANKS} \
                 ranks on one node, so split a larger job into several groups"
            );
        }
        Ok(())
    }

    /// Agrees on an id through the caller's all-gather. Each rank contributes a fresh id and its
    /// host's name, and all take rank 0's id.
    pub fn through(
        rank: usize,
        world_size: usize,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        const HOST_BYTES: usize = 64;
        // A bad address is not refused here. Only some ranks may have it, and the others would wait
        // for them in the all-gather for ever.
        let (id, address) = (UniqueId::new()?, std::env::var(ADDRESS).unwrap_or_default());
        if rank >= world_size || world_size > MAX_WORLD_SIZE {
            return Self::new(id, rank, world_size);
        }
        let mut own = id.at(&address).unwrap_or(id).to_bytes().to_vec();
        // Without an address, containers that share a folder for their sockets count as one node.
        if !address.is_empty() {
            own.extend(host_name().bytes());
        } else if socket_folder().is_none() {
            own.extend(machine_name().bytes());
        }
        own.resize(UniqueId::BYTES + HOST_BYTES, 0);

        let mut all = vec![0; world_size * own.len()];
        all_gather(&own, &mut all)?;
        let id = UniqueId::from_bytes(&all[..UniqueId::BYTES])?;
        let elsewhere = |theirs: &[u8]| theirs[UniqueId::BYTES..] != own[UniqueId::BYTES..];
        let Some(other) = all.chunks(own.len()).position(elsewhere) else {
            return Self::new(id.within_a_node(), rank, world_size);
        };
        if id.address().is_none() {
            bail!(
                Unavailable,
                "ranks {rank} and {other} are on different nodes: make a group for each node, or set {ADDRESS} to a host:port of rank 0 and use NCCL"
            );
        }
        Self::new(id, rank, world_size)
    }

    /// The same rank in another group of the same processes, whose id derives from `name`.
    pub fn in_group(&self, name: &str) -> Self {
        Self { id: self.id.derive(name), launch: None, ..*self }
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.world_size).filter(move |&peer| peer != rank)
    }
}
