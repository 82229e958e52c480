//! Where things lie in a rank's workspace. No other module knows an offset.
//!
//! ```text
//! | control | Lamport buffer: 4 banks | staging: 2 places for each rank |
//! ```

use std::mem::offset_of;
use std::ops::{Range, RangeInclusive};

use crate::abi::{TRTAR_LAMPORT_BANKS, TRTAR_PACKET_BYTES, TRTAR_STAGE_BANKS, trtar_control};
use crate::error::{Result, bail};

pub(crate) const PACKET_BYTES: usize = TRTAR_PACKET_BYTES as usize;
const PAGE_BYTES: usize = 4096;
const CONTROL_BYTES: usize = size_of::<trtar_control>().next_multiple_of(PAGE_BYTES);

/// The upper limit keeps every packet's index within the 32 bits that the kernels use for it.
const WORKSPACE_BYTES: RangeInclusive<usize> = 1 << 20..=16 << 30;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    lamport_bank_bytes: usize,
    stage_place_bytes: usize,
    stage_places: usize,
}

impl Layout {
    pub const STARTED: usize = offset_of!(trtar_control, started);
    pub const DIRECT_CALLS: usize = offset_of!(trtar_control, direct_calls);
    pub const PROBES: usize = offset_of!(trtar_control, probes);

    /// The largest layout that fits in `bytes`. The Lamport buffer gets half, and staging the rest.
    pub fn new(bytes: usize, world_size: usize) -> Result<Self> {
        if !WORKSPACE_BYTES.contains(&bytes) {
            bail!(
                InvalidArgument,
                "a workspace of {bytes} bytes is out of range: use 1 MiB to 16 GiB"
            );
        }
        let part = |bytes: usize, parts: usize| bytes / parts / PAGE_BYTES * PAGE_BYTES;
        let stage_places = TRTAR_STAGE_BANKS as usize * world_size;
        Ok(Self {
            lamport_bank_bytes: part(bytes / 2, TRTAR_LAMPORT_BANKS as usize),
            stage_place_bytes: part(bytes / 2 - CONTROL_BYTES, stage_places),
            stage_places,
        })
    }

    pub fn bytes(&self) -> usize {
        self.stage().end
    }

    pub fn control(&self) -> Range<usize> {
        0..CONTROL_BYTES
    }

    pub fn lamport(&self) -> Range<usize> {
        CONTROL_BYTES..CONTROL_BYTES + TRTAR_LAMPORT_BANKS as usize * self.lamport_bank_bytes
    }

    pub fn stage(&self) -> Range<usize> {
        self.lamport().end..self.lamport().end + self.stage_places * self.stage_place_bytes
    }

    pub fn lamport_bank_packets(&self) -> u32 {
        (self.lamport_bank_bytes / PACKET_BYTES) as u32
    }

    pub fn stage_place_packets(&self) -> u32 {
        (self.stage_place_bytes / PACKET_BYTES) as u32
    }
}
