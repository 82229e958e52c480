//! Registered memory, on which long calls need no staging.

use std::sync::Arc;

use super::Communicator;
use crate::compression::Compression;
use crate::device::{Buffer, Memory, Stream};
use crate::dtype::Scalar;
use crate::error::Result;
use crate::transport::Transport;

/// Which path a communicator's calls took. Replays of a graph count too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallCounts {
    /// All calls.
    pub total: u64,
    /// Those that worked directly on registered memory. The rest went through the workspace, or to NCCL.
    pub direct: u64,
    /// Those that the lossless codec compressed.
    pub lossless: u64,
    /// Those that the codec int8 rounded.
    pub int8: u64,
}

impl CallCounts {
    /// A codec that has run since those counts.
    pub(crate) fn codec_since(&self, before: &Self) -> Option<Compression> {
        let codecs = [
            (Compression::Lossless, self.lossless > before.lossless),
            (Compression::Int8, self.int8 > before.int8),
        ];
        codecs.into_iter().find_map(|(codec, ran)| ran.then_some(codec))
    }
}

impl Communicator {
    /// `len` zeros that the peers can address. Every rank must call this, each with a length of its
    /// own.
    ///
    /// Where all ranks' tensors lie in such memory, at whatever offsets, [`Strategy::TwoShot`] works
    /// on them directly, and so does [`Strategy::Auto`] at the sizes where that is faster. Given to
    /// TensorRT as context memory, it does that for an engine's inner layers.
    ///
    /// The memory goes back once every rank has dropped its buffer, at the group's next allocation
    /// or its end. After a failure, a slow peer may still write to it. Under any
    /// [transport](Self::transport) but p2p, it is plain memory.
    ///
    /// A peer that aborts or stays silent fails the group, as in any call. Too little memory on one
    /// rank fails this allocation on all, and leaves the group as it was.
    ///
    /// [`Strategy::TwoShot`]: crate::Strategy::TwoShot
    /// [`Strategy::Auto`]: crate::Strategy::Auto
    pub fn allocate<T: Scalar>(&self, len: usize, stream: &Stream) -> Result<Buffer<T>> {
        Buffer::zeroed_in(len, stream, |bytes| self.allocate_bytes(bytes))
    }

    pub(crate) fn allocate_bytes(&self, bytes: usize) -> Result<Arc<Memory>> {
        let inner = self.0.get()?;
        let kernels = inner.kernels.as_ref().filter(|_| self.transport() == Transport::P2p);
        let registered = kernels.and_then(|kernels| {
            inner.with_peers("allocating registered memory", |mesh| {
                kernels.workspace.allocate_registered(bytes, mesh)
            })
        });
        self.status()?;
        registered.unwrap_or_else(|| Memory::allocate(self.device(), bytes).map(Arc::new))
    }

    /// The counts after the stream's earlier work.
    pub fn call_counts(&self, stream: &Stream) -> Result<CallCounts> {
        let [own, direct, lossless, int8] = match &self.0.kernels {
            Some(kernels) => kernels.workspace.call_counts(stream)?,
            None => stream.synchronize().map(|()| [0; 4])?,
        };
        let nccl = self.0.fallback.get().into_iter().flatten();
        let handed = nccl.map(|nccl| nccl.calls(stream)).sum::<Result<u64>>()?;
        Ok(CallCounts { total: own + handed, direct, lossless, int8 })
    }
}
