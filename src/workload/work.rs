//! Device work that can be enqueued again and again, and the memory that it runs on.

use std::sync::Arc;

use crate::device::Memory;
use crate::error::{Result, bail};
use crate::{Communicator, Scalar, Stream};

/// Launches on one stream, eagerly or from a graph. It borrows or owns all that they touch. Memory
/// and communicators wait for the device when dropped, so queued launches never outlive them.
pub(crate) struct Work<'a> {
    stream: &'a Stream,
    enqueue: Box<dyn Fn() -> Result<()> + 'a>,
}

impl<'a> Work<'a> {
    /// # Safety
    /// `enqueue` launches only on `stream`, and all that its launches touch lives as long as the
    /// result, so that a graph may replay them.
    pub(super) unsafe fn new(
        comm: &'a Communicator,
        stream: &'a Stream,
        enqueue: impl Fn() -> Result<()> + 'a,
    ) -> Result<Self> {
        if !stream.device().is(comm.device()) {
            bail!(Internal, "the stream is not of the communicator's device");
        }
        Ok(Self { stream, enqueue: Box::new(enqueue) })
    }

    pub fn enqueue(&self) -> Result<()> {
        (self.enqueue)()
    }

    /// A graph of this work, repeated `times` times.
    pub fn capture(&self, times: u32) -> Result<Work<'_>> {
        let graph = self.stream.capture(|| (0..times).try_for_each(|_| self.enqueue()))?;
        // SAFETY: the graph borrows `self`, which keeps alive all that was captured on this stream.
        let replay = move || unsafe { graph.launch(self.stream) };
        Ok(Work { stream: self.stream, enqueue: Box::new(replay) })
    }
}

/// Every rank must call it if `registered`.
pub(crate) fn allocate(comm: &Communicator, bytes: usize, registered: bool) -> Result<Arc<Memory>> {
    if registered {
        comm.allocate_bytes(bytes)
    } else {
        Memory::allocate(comm.device(), bytes).map(Arc::new)
    }
}

/// `count` elements, from the one with the index `first`.
pub(crate) fn read<T: Scalar>(
    from: &Memory,
    first: usize,
    count: usize,
    stream: &Stream,
) -> Result<Vec<T>> {
    let mut values = vec![T::default(); count];
    // SAFETY: any bits make a `Scalar`.
    unsafe { from.read(first * size_of::<T>(), &mut values, stream) }.map(|()| values)
}
