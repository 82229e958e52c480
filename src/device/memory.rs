//! Owned device memory: untyped for the library, typed for its users.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::backend::{DeviceInfo, Origin};
use super::handle::Device;
use super::stream::Stream;
use crate::dtype::Element;
use crate::error::{Result, bail, error};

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
        let address = device.0.allocate(bytes.max(1))?;
        Ok(Self { device: device.clone(), address, bytes, owner: Owner::Itself(Origin::Device) })
    }

    /// Zeroed host memory that kernels reach at the same address.
    pub fn pinned(device: &Device, bytes: usize) -> Result<Self> {
        let address = device.0.allocate_pinned(bytes)?;
        // SAFETY: fresh host memory of that size.
        unsafe { std::ptr::write_bytes(address as *mut u8, 0, bytes) };
        Ok(Self { device: device.clone(), address, bytes, owner: Owner::Itself(Origin::Pinned) })
    }

    pub fn import(
        device: &Device,
        owner: &DeviceInfo,
        handle: &[u8],
        bytes: usize,
    ) -> Result<Self> {
        let address = device.0.import(owner, handle)?;
        Ok(Self { device: device.clone(), address, bytes, owner: Owner::Itself(Origin::Imported) })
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

    pub fn export(&self) -> Result<Vec<u8>> {
        self.device.0.export(self.address)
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
        unsafe { self.device.0.fill(to, byte, range.len(), stream.raw()) }
    }

    pub fn copy_from(&self, source: &Self, bytes: usize, stream: &Stream) -> Result<()> {
        let (to, from) = (self.locate(0, bytes, stream)?, source.locate(0, bytes, stream)?);
        if to == from {
            return Ok(());
        }
        // SAFETY: as for `fill`. Distinct memories do not overlap.
        unsafe { self.device.0.copy(to, from, bytes, stream.raw()) }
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
        unsafe { self.device.0.copy(to, from, bytes, on.raw()) }?;
        on.synchronize()
    }

    fn locate(&self, offset: usize, bytes: usize, stream: &Stream) -> Result<usize> {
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
        let Owner::Itself(origin) = self.owner else { return };
        if let Err(error) = self.device.wait_for_all() {
            tracing::debug!("freeing memory of a device that has failed: {error}");
        }
        // SAFETY: it is ours, and the device is idle or dead.
        unsafe { self.device.0.release(self.address, origin) };
    }
}

/// An array on a device. Dropping it waits for the device.
pub struct Buffer<T> {
    memory: Arc<Memory>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `len` zeros on the stream's device.
    pub fn zeroed(len: usize, stream: &Stream) -> Result<Self> {
        Self::zeroed_in(len, stream, |bytes| Memory::allocate(stream.device(), bytes).map(Arc::new))
    }

    pub(crate) fn zeroed_in(
        len: usize,
        stream: &Stream,
        allocate: impl FnOnce(usize) -> Result<Arc<Memory>>,
    ) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>());
        let bytes = bytes.ok_or_else(|| error!(InvalidArgument, "{len} elements are too many"))?;
        let memory = allocate(bytes)?;
        memory.fill(0..bytes, 0, stream)?;
        stream.synchronize()?;
        Ok(Self { memory, len, element: PhantomData })
    }

    /// A copy of `values` on the stream's device.
    pub fn from_slice(values: &[T], stream: &Stream) -> Result<Self> {
        let mut buffer = Self::zeroed(values.len(), stream)?;
        buffer.write(values, stream)?;
        Ok(buffer)
    }

    /// Overwrites the first elements after the stream's earlier work, and waits for that.
    pub fn write(&mut self, values: &[T], stream: &Stream) -> Result<()> {
        self.memory.write(0, values, stream)
    }

    /// Reads the first elements after the stream's earlier work.
    pub fn read(&self, values: &mut [T], stream: &Stream) -> Result<()> {
        // SAFETY: any bits make an `Element`.
        unsafe { self.memory.read(0, values, stream) }
    }

    /// Reads every element after the stream's earlier work.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len];
        self.read(&mut values, stream)?;
        Ok(values)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address on the device.
    pub fn as_ptr(&self) -> *mut c_void {
        self.memory.at(0)
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }
}
