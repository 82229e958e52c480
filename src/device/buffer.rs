//! A typed array on a device, which orders its uses on different streams.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use super::memory::Memory;
use super::stream::{Position, Stream};
use crate::dtype::Scalar;
use crate::error::{Result, error, lock};

/// An array on a device. Dropping it waits for the device.
///
/// A safe call waits on the host for an unfinished use of the buffer on another stream, unless both
/// only read it. Work that is given its [address](Self::as_ptr), or replayed by a graph, is the
/// caller's to order.
pub struct Buffer<T> {
    memory: Arc<Memory>,
    len: usize,
    /// The uses that may not have ended, each with its place in its stream.
    uses: Mutex<Vec<(Access, Position)>>,
    element: PhantomData<T>,
}

impl<T: Scalar> Buffer<T> {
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
        Ok(Self { memory, len, uses: Mutex::default(), element: PhantomData })
    }

    /// A copy of `values` on the stream's device.
    pub fn from_slice(values: &[T], stream: &Stream) -> Result<Self> {
        let mut buffer = Self::zeroed(values.len(), stream)?;
        buffer.write(values, stream)?;
        Ok(buffer)
    }

    /// Overwrites the first elements after the stream's earlier work, and waits for that.
    pub fn write(&mut self, values: &[T], stream: &Stream) -> Result<()> {
        self.wait_for_other_streams(Access::Write, stream)?;
        self.memory.write(0, values, stream)
    }

    /// Reads the first elements after the stream's earlier work.
    pub fn read(&self, values: &mut [T], stream: &Stream) -> Result<()> {
        self.wait_for_other_streams(Access::Read, stream)?;
        // SAFETY: any bits make a `Scalar`.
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

    pub(super) fn access<'a>(
        &'a self,
        access: Access,
        stream: &'a Stream,
    ) -> Result<(*mut [T], InUse<'a>)> {
        self.wait_for_other_streams(access, stream)?;
        let elements = std::ptr::slice_from_raw_parts_mut(self.memory.at(0), self.len);
        Ok((elements, InUse { uses: &self.uses, access, stream }))
    }

    fn wait_for_other_streams(&self, access: Access, stream: &Stream) -> Result<()> {
        self.memory.device().backend()?;
        // A capture runs nothing, and no stream may be waited for during one.
        if !stream.is_capturing() {
            let conflicts = |(earlier, position): &&(Access, Position)| {
                !position.is_on(stream) && (access, *earlier) != (Access::Read, Access::Read)
            };
            let pending: Vec<_> = lock(&self.uses).iter().filter(conflicts).cloned().collect();
            pending.iter().try_for_each(|(_, position)| position.wait())?;
        }
        Ok(())
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

/// Held while a use of a buffer is enqueued. Dropping it notes where in the stream that use ends.
pub(super) struct InUse<'a> {
    uses: &'a Mutex<Vec<(Access, Position)>>,
    access: Access,
    stream: &'a Stream,
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        let Some(end) = self.stream.position() else { return };
        let mut uses = lock(self.uses);
        // A write has waited for all earlier uses, and a read ends after earlier reads on its stream.
        let outlasts = |(access, earlier): &(Access, Position)| {
            self.access == Access::Read && (*access == Access::Write || !earlier.is_on(self.stream))
        };
        uses.retain(|it| outlasts(it) && !it.1.is_known_to_be_reached());
        uses.push((self.access, end));
    }
}
