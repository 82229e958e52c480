//! Where things lie in a rank's workspace. No other module knows an offset.
//!
//! ```text
//! | control | mail: 4 banks |
//! ```

use std::mem::offset_of;
use std::ops::Range;

use crate::abi::{TRTAR_MAIL_BANKS, TRTAR_PACKET_BYTES, trtar_control};
use crate::error::{Result, bail};

pub(crate) const PACKET_BYTES: usize = TRTAR_PACKET_BYTES as usize;
const PAGE_BYTES: usize = 4096;
const CONTROL_BYTES: usize = size_of::<trtar_control>().next_multiple_of(PAGE_BYTES);
const BANKS: usize = TRTAR_MAIL_BANKS as usize;

/// The upper limit keeps every packet's index within the kernels' 32 bits.
const WORKSPACE_BYTES: std::ops::RangeInclusive<usize> = 256 << 10..=16 << 30;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    bank_bytes: usize,
}

impl Layout {
    /// The largest layout that fits in `bytes`.
    pub fn new(bytes: usize) -> Result<Self> {
        if !WORKSPACE_BYTES.contains(&bytes) {
            bail!(
                InvalidArgument,
                "a workspace of {bytes} bytes is out of range: use 256 KiB to 16 GiB"
            );
        }
        Ok(Self { bank_bytes: (bytes - CONTROL_BYTES) / BANKS / PAGE_BYTES * PAGE_BYTES })
    }

    pub fn bytes(&self) -> usize {
        self.mail().end
    }

    pub fn control(&self) -> Range<usize> {
        0..CONTROL_BYTES
    }

    pub fn probes(&self) -> usize {
        self.control().start + offset_of!(trtar_control, probes)
    }

    pub fn mail(&self) -> Range<usize> {
        CONTROL_BYTES..CONTROL_BYTES + BANKS * self.bank_bytes
    }

    pub fn bank_packets(&self) -> u32 {
        (self.bank_bytes / PACKET_BYTES) as u32
    }
}
