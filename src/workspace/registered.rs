//! Memory beyond the workspace that every peer has mapped, so that calls need not stage it.

use std::sync::{Arc, PoisonError, RwLock, Weak};

use super::mapping::allocate_and_map;
use super::peers::PeerInfo;
use crate::abi::{TRTAR_HEADER_PAYLOAD_BITS, TRTAR_MAX_RANKS, trtar_addresses};
use crate::bootstrap::Mesh;
use crate::device::{Device, Memory, Place};
use crate::error::{Result, bail};

/// Each allocation sends the list of live regions to the peers, and this keeps that list within one
/// message.
const MAX_REGIONS: usize = 1024;

const STEP: &str = "allocating registered memory";

pub(crate) type AddressesByRank = [trtar_addresses; TRTAR_MAX_RANKS as usize];

/// One allocation on every rank.
struct Region {
    own: Arc<Memory>,
    /// The handle that the user's buffer holds. Once it is gone, this rank has dropped the region.
    lease: Weak<Memory>,
    /// Where each rank has mapped `own`.
    address_on: Vec<usize>,
    _peers: Vec<Arc<Memory>>,
}

#[derive(Default)]
pub(super) struct Regions(RwLock<Vec<Region>>);

impl Regions {
    /// Collective. It first frees the regions that every rank has dropped.
    pub fn allocate(
        &self,
        device: &Device,
        bytes: usize,
        peers: &[PeerInfo],
        mesh: &mut Mesh,
    ) -> Result<Arc<Memory>> {
        let rank = mesh.member().rank;
        let dropped: Vec<_> =
            self.read().iter().map(|region| region.lease.strong_count() == 0).collect();
        let dropped = mesh.all_gather(STEP, Ok(dropped))?;
        let mut is_dead =
            (0..).map(|index| dropped.iter().all(|of_rank| of_rank.get(index) == Some(&true)));
        let dead: Vec<_> = self.write().extract_if(.., |_| is_dead.next() == Some(true)).collect();
        if !dead.is_empty() {
            // Calls in flight may still use the parts of this process's other ranks.
            let _ = device.wait_for_all();
        }
        drop(dead);
        if self.read().len() == MAX_REGIONS {
            bail!(
                InvalidArgument,
                "a group holds at most {MAX_REGIONS} registered allocations: make fewer, larger ones"
            );
        }

        let mapped = allocate_and_map(device, (Place::Device, bytes), |_| Ok(()), peers, mesh)?;
        let addresses: Vec<_> = mapped.iter().map(|memory| memory.address()).collect();
        let address_on = mesh.all_gather(STEP, Ok(addresses))?.iter().map(|on| on[rank]).collect();
        let own = mapped[rank].clone();
        let lease = Arc::new(Memory::view(&own));
        self.write().push(Region {
            own,
            lease: Arc::downgrade(&lease),
            address_on,
            _peers: mapped,
        });
        Ok(lease)
    }

    /// For each rank, the addresses at which it has mapped these tensors, if both are registered.
    pub fn addresses(
        &self,
        input: usize,
        output: usize,
        bytes: [usize; 2],
    ) -> Option<AddressesByRank> {
        let regions = self.read();
        let find = |address: usize, bytes: usize| {
            regions.iter().find_map(|region| {
                let offset = address.checked_sub(region.own.address())?;
                (offset + bytes <= region.own.bytes()).then_some((&region.address_on, offset))
            })
        };
        let ((input_on, input), (output_on, output)) =
            (find(input, bytes[0])?, find(output, bytes[1])?);
        let halved = |address: usize| {
            Some(address as u64 / 2).filter(|half| half >> TRTAR_HEADER_PAYLOAD_BITS == 0)
        };
        let mut addresses = AddressesByRank::default();
        for (for_rank, (input_base, output_base)) in
            addresses.iter_mut().zip(input_on.iter().zip(output_on))
        {
            *for_rank = trtar_addresses {
                input: halved(input_base + input)?,
                output: halved(output_base + output)?,
            };
        }
        Some(addresses)
    }

    fn read(&self) -> std::sync::RwLockReadGuard<'_, Vec<Region>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> std::sync::RwLockWriteGuard<'_, Vec<Region>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
