//! Owned streams, and the graphs and timers that run on them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use super::backend::{RawStream, Replay, Stopwatch};
use super::handle::Device;
use crate::error::Result;
use crate::fork::ProcessLocal;

/// A queue of work on a device. On a GPU it does not synchronise with the default stream.
pub struct Stream(Arc<Inner>);

struct Inner {
    device: Device,
    raw: RawStream,
    capturing: AtomicBool,
    /// How many positions have been handed out, and how many of them a wait has passed.
    positions: AtomicU64,
    reached: AtomicU64,
}

impl Stream {
    /// A new stream. Where ranks of one process share a GPU, create their streams together and
    /// first, so that each gets a hardware queue of its own.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self(Arc::new(Inner {
            device: device.clone(),
            raw: device.backend()?.create_stream()?,
            capturing: false.into(),
            positions: 0.into(),
            reached: 0.into(),
        })))
    }

    /// A second handle to the same stream.
    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its handle, valid while it lives.
    pub fn raw(&self) -> RawStream {
        self.0.raw
    }

    /// Waits for its work. [`Communicator::synchronize`](crate::Communicator::synchronize) also
    /// says whether that work succeeded.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// Records what `enqueue` puts on this stream, instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let backend = self.device().backend()?;
        backend.begin_capture(self.raw())?;
        self.0.capturing.store(true, Ordering::Relaxed);
        let enqueued = enqueue();
        self.0.capturing.store(false, Ordering::Relaxed);
        let replay = backend.end_capture(self.raw());
        enqueued?;
        Ok(Graph(ProcessLocal::new(replay?)))
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.0.capturing.load(Ordering::Relaxed)
    }

    /// The end of the work enqueued so far. `None` during a capture, which enqueues nothing.
    pub(super) fn position(&self) -> Option<Position> {
        let number = self.0.positions.fetch_add(1, Ordering::AcqRel) + 1;
        (!self.is_capturing()).then(|| Position { stream: self.0.clone(), number })
    }
}

impl Inner {
    fn synchronize(&self) -> Result<()> {
        let enqueued = self.positions.load(Ordering::Acquire);
        self.device.wait(self.raw)?;
        self.reached.fetch_max(enqueued, Ordering::AcqRel);
        Ok(())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Ok(backend) = self.device.backend() {
            backend.destroy_stream(self.raw);
        }
    }
}

/// A point in a stream's work. It is a count and not a CUDA event, because an event between two
/// kernels would prevent the second's programmatic dependent launch.
#[derive(Clone)]
pub(super) struct Position {
    stream: Arc<Inner>,
    number: u64,
}

impl Position {
    pub fn is_on(&self, stream: &Stream) -> bool {
        Arc::ptr_eq(&self.stream, &stream.0)
    }

    pub fn is_known_to_be_reached(&self) -> bool {
        self.stream.reached.load(Ordering::Acquire) >= self.number
    }

    pub fn wait(&self) -> Result<()> {
        if self.is_known_to_be_reached() { Ok(()) } else { self.stream.synchronize() }
    }
}

/// Captured work, which can be replayed any number of times.
pub struct Graph(ProcessLocal<Box<dyn Replay>>);

impl Graph {
    /// Enqueues the work.
    ///
    /// # Safety
    /// The buffers and communicators that it was captured with are still alive, and `stream` is of
    /// the same device. No other stream uses those buffers meanwhile.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        self.0.get()?.launch(stream.raw())
    }
}

/// Times work on the device's clock.
pub(crate) struct Timer(Box<dyn Stopwatch>);

impl Timer {
    pub fn new(device: &Device) -> Result<Self> {
        device.backend()?.stopwatch().map(Self)
    }

    /// Brackets what `enqueue` puts on the stream, without waiting for it.
    pub fn bracket(&self, stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.0.mark(0, stream.raw())?;
        enqueue()?;
        self.0.mark(1, stream.raw())
    }

    /// Valid once the stream has been waited for.
    pub fn elapsed(&self) -> Result<Duration> {
        self.0.elapsed()
    }
}
