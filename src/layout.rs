//! Where things lie in a rank's workspace. No other module knows an offset.
//!
//! ```text
//! | state | control | Lamport buffer: 4 banks | staging: 2 places for each rank, and 1 more |
//! ```
//!
//! A workspace in host memory leaves its first part unused, since the state stays on the GPU.

use std::mem::offset_of;
use std::ops::{Range, RangeInclusive};

use crate::abi::{
    TRTAR_CHUNK_PACKETS, TRTAR_LAMPORT_BANKS, TRTAR_MAX_ROW_CHUNKS, TRTAR_PACKET_BYTES,
    TRTAR_STAGE_BANKS, trtar_control, trtar_state,
};
use crate::error::{Result, bail};

pub(crate) const PACKET_BYTES: usize = TRTAR_PACKET_BYTES as usize;
const PAGE_BYTES: usize = 4096;
const CONTROL_START: usize = size_of::<trtar_state>();
const HEAD_BYTES: usize = (CONTROL_START + size_of::<trtar_control>()).next_multiple_of(PAGE_BYTES);

/// The upper limit keeps every packet's index within the 32 bits that the kernels use for it.
const WORKSPACE_BYTES: RangeInclusive<usize> = 1 << 20..=16 << 30;

const LONGEST_ROW_BYTES: usize =
    (TRTAR_MAX_ROW_CHUNKS * TRTAR_CHUNK_PACKETS) as usize * PACKET_BYTES;

pub(crate) fn stage_places(world_size: usize) -> usize {
    TRTAR_STAGE_BANKS as usize * world_size + 1
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    lamport_bank_bytes: usize,
    stage_place_bytes: usize,
    stage_places: usize,
}

impl Layout {
    pub const STATE: Range<usize> = 0..CONTROL_START;
    pub const STARTED: usize = offset_of!(trtar_state, started);
    pub const DIRECT_CALLS: usize = offset_of!(trtar_state, direct_calls);
    pub const LOSSLESS_CALLS: usize = offset_of!(trtar_state, lossless_calls);
    pub const INT8_CALLS: usize = offset_of!(trtar_state, int8_calls);
    pub const PROBES_READ: usize = offset_of!(trtar_state, probes_read);

    pub const CONTROL: Range<usize> = CONTROL_START..HEAD_BYTES;
    pub const PROBES: usize = CONTROL_START + offset_of!(trtar_control, probes);
    pub const OWNER: usize = CONTROL_START + offset_of!(trtar_control, owner);

    /// The largest layout that fits in `bytes`. The Lamport buffer gets half, and staging the rest.
    /// But a place always holds a rank's share of a fused call's longest row, for which the smallest
    /// workspace grows by up to a tenth.
    pub fn new(bytes: usize, world_size: usize) -> Result<Self> {
        if !WORKSPACE_BYTES.contains(&bytes) {
            bail!(
                InvalidArgument,
                "a workspace of {bytes} bytes is out of range: use 1 MiB to 16 GiB"
            );
        }
        let part = |bytes: usize, parts: usize| bytes / parts / PAGE_BYTES * PAGE_BYTES;
        let stage_places = stage_places(world_size);
        let least_place = LONGEST_ROW_BYTES.div_ceil(world_size).next_multiple_of(PAGE_BYTES);
        Ok(Self {
            lamport_bank_bytes: part(bytes / 2, TRTAR_LAMPORT_BANKS as usize),
            stage_place_bytes: part(bytes / 2 - HEAD_BYTES, stage_places).max(least_place),
            stage_places,
        })
    }

    pub fn bytes(&self) -> usize {
        self.stage().end
    }

    pub fn lamport(&self) -> Range<usize> {
        HEAD_BYTES..HEAD_BYTES + TRTAR_LAMPORT_BANKS as usize * self.lamport_bank_bytes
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
