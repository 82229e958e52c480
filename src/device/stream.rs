//! Owned streams, and the graphs and timers that run on them.

use std::time::Duration;

use super::backend::{RawStream, Replay, Stopwatch};
use super::handle::Device;
use crate::error::Result;

/// A queue of work on a device. On a GPU it does not synchronise with the default stream.
pub struct Stream {
    device: Device,
    raw: RawStream,
}

impl Stream {
    /// A new stream. Where ranks of one process share a GPU, create their streams together and
    /// first, so that each gets a hardware queue of its own.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), raw: device.0.create_stream()? })
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its handle, valid while it lives.
    pub fn raw(&self) -> RawStream {
        self.raw
    }

    /// Waits for its work. [`Communicator::synchronize`](crate::Communicator::synchronize) also
    /// says whether that work succeeded.
    pub fn synchronize(&self) -> Result<()> {
        self.device.wait(self.raw)
    }

    /// Records what `enqueue` puts on this stream, instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.device.0.begin_capture(self.raw)?;
        let enqueued = enqueue();
        let replay = self.device.0.end_capture(self.raw);
        enqueued?;
        Ok(Graph(replay?))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.device.0.destroy_stream(self.raw);
    }
}

/// Captured work, which can be replayed any number of times.
pub struct Graph(Box<dyn Replay>);

impl Graph {
    /// Enqueues the work.
    ///
    /// # Safety
    /// The buffers and communicators that it was captured with are still alive, and `stream` is of
    /// the same device.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        self.0.launch(stream.raw)
    }
}

/// Times work on the device's clock.
pub(crate) struct Timer(Box<dyn Stopwatch>);

impl Timer {
    pub fn new(device: &Device) -> Result<Self> {
        device.0.stopwatch().map(Self)
    }

    /// Brackets what `enqueue` puts on the stream, without waiting for it.
    pub fn bracket(&self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.0.start(stream.raw)?;
        enqueue()?;
        self.0.stop(stream.raw)
    }

    /// Valid once the stream has been waited for.
    pub fn elapsed(&self) -> Result<Duration> {
        self.0.elapsed()
    }
}
