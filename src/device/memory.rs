//! Owned, untyped device memory.

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::backend::{DeviceInfo, Origin, Place};
use super::handle::Device;
use super::stream::Stream;
use crate::error::{Result, bail};
use crate::log::log;

/// Dropping it waits for the device, so queued work never outlives it.
pub(crate) struct Memory {
    device: Device,
    address: usize,
    bytes: usize,
    owner: Owner,
}

enum Owner {
    Itself(Origin),
    Other { _kept_alive: Arc<Memory> },
}

impl Memory {
    pub fn allocate(device: &Device, bytes: usize) -> Result<Self> {
        let address = device.backend()?.allocate(bytes.max(1))?;
        Ok(Self { device: device.clone(), address, bytes, owner: Owner::Itself(Origin::Device) })
    }

    /// Zeroed host memory that kernels reach at the same address.
    pub fn pinned(device: &Device, bytes: usize) -> Result<Self> {
        let address = device.backend()?.allocate_pinned(bytes)?;
        // SAFETY: fresh host memory of that size.
        unsafe { std::ptr::write_bytes(address as *mut u8, 0, bytes) };
        Ok(Self { device: device.clone(), address, bytes, owner: Owner::Itself(Origin::Pinned) })
    }

    /// Memory for other ranks to map, and the descriptor by which other processes do so.
    pub fn shared(device: &Device, place: Place, bytes: usize) -> Result<(Self, OwnedFd)> {
        let (address, descriptor) = device.backend()?.allocate_shared(place, bytes.max(1))?;
        let owner = Owner::Itself(Origin::Shared(place));
        Ok((Self { device: device.clone(), address, bytes, owner }, descriptor))
    }

    pub fn import(
        device: &Device,
        place: Place,
        owner: &DeviceInfo,
        descriptor: BorrowedFd,
        bytes: usize,
    ) -> Result<Self> {
        let address = device.backend()?.import(place, owner, descriptor, bytes.max(1))?;
        let owner = Owner::Itself(Origin::Shared(place));
        Ok(Self { device: device.clone(), address, bytes, owner })
    }

    /// Lets the kernels of another device of this process address this shared memory. They all reach
    /// the host's already.
    pub fn open_to(&self, other: &Device) -> Result<()> {
        match self.owner {
            Owner::Itself(Origin::Shared(Place::Host)) => Ok(()),
            _ => other.backend()?.reach(self.device.info(), self.address, self.bytes.max(1)),
        }
    }

    /// The same memory under a handle of its own, so that its holders can be counted.
    pub fn view(of: &Arc<Self>) -> Self {
        let owner = Owner::Other { _kept_alive: of.clone() };
        Self { device: of.device.clone(), address: of.address, bytes: of.bytes, owner }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn at<T>(&self, offset: usize) -> *mut T {
        (self.address + offset) as *mut T
    }

    pub fn fill(&self, range: Range<usize>, byte: u8, stream: &Stream) -> Result<()> {
        let to = self.locate(range.start, range.len(), stream)?;
        // SAFETY: the range lies in this memory, whose drop waits for the stream's device.
        unsafe { self.device.backend()?.fill(to, byte, range.len(), stream.raw()) }
    }

    pub fn copy_from(&self, source: &Self, bytes: usize, stream: &Stream) -> Result<()> {
        let (to, from) = (self.locate(0, bytes, stream)?, source.locate(0, bytes, stream)?);
        if to == from {
            return Ok(());
        }
        // SAFETY: as for `fill`. Distinct memories do not overlap.
        unsafe { self.device.backend()?.copy(to, from, bytes, stream.raw()) }
    }

    /// # Safety
    /// Any bytes make a valid `T`.
    pub unsafe fn read<T>(&self, offset: usize, to: &mut [T], stream: &Stream) -> Result<()> {
        let from = self.locate(offset, size_of_val(to), stream)?;
        // SAFETY: both ranges are live until the copy, which is waited for, has ended.
        unsafe { self.copy_and_wait(to.as_mut_ptr() as usize, from, size_of_val(to), stream) }
    }

    pub fn write<T: Copy>(&self, offset: usize, from: &[T], stream: &Stream) -> Result<()> {
        let to = self.locate(offset, size_of_val(from), stream)?;
        // SAFETY: as for `read`.
        unsafe { self.copy_and_wait(to, from.as_ptr() as usize, size_of_val(from), stream) }
    }

    unsafe fn copy_and_wait(
        &self,
        to: usize,
        from: usize,
        bytes: usize,
        on: &Stream,
    ) -> Result<()> {
        // Waiting first refuses a capturing stream, and keeps the driver from blocking inside the
        // copy, where it could hold up the launches of another rank of this process.
        on.synchronize()?;
        // SAFETY: the caller's promise.
        unsafe { self.device.backend()?.copy(to, from, bytes, on.raw()) }?;
        on.synchronize()
    }

    pub fn locate(&self, offset: usize, bytes: usize, stream: &Stream) -> Result<usize> {
        if !self.device.is(stream.device()) {
            bail!(InvalidArgument, "the buffer and the stream are of different devices");
        }
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            bail!(InvalidArgument, "{bytes} bytes at {offset} overrun a buffer of {}", self.bytes);
        }
        Ok(self.address + offset)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (&Owner::Itself(origin), Ok(backend)) = (&self.owner, self.device.backend()) else {
            return;
        };
        if let Err(error) = backend.wait_for_all() {
            log!(DEBUG, "freeing memory of a device that has failed: {error}");
        }
        // SAFETY: it is ours, and the device is idle or dead.
        unsafe { backend.release(self.address, self.bytes.max(1), origin) };
    }
}
