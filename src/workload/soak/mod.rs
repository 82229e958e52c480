//! The memory in which `soak` runs its batches, and the kernels that fill and check it.

mod batch;
mod calls;

use std::array::from_fn;
use std::sync::Arc;

use fastrand::Rng;

pub(crate) use self::batch::CALLS;
use self::batch::{Batch, Enqueue, Scope};
use self::calls::IDENTITIES;
pub(crate) use self::calls::SMALL_BYTES;
use super::work::{Work, allocate};
use crate::abi::{trtar_soak_args, trtar_soak_norm, trtar_soak_piece};
use crate::device::Memory;
use crate::error::Result;
use crate::kernels::{SOAK_CHECK, SOAK_FILL};
use crate::{Communicator, DType, Stream, bf16, f16};

/// Two large allocations, in which all the tensors of one batch of calls lie.
pub(crate) struct Arenas<'a> {
    comm: &'a Communicator,
    stream: &'a Stream,
    /// Plain, and registered.
    tensors: [Arc<Memory>; 2],
    /// The device's copies of the batch's pieces and norms.
    pieces: Arc<Memory>,
    norms: Arc<Memory>,
    /// Where the check kernel counts the right elements.
    right: Arc<Memory>,
    _identities: Vec<Arc<Memory>>,
    scope: Scope,
    batch: Batch,
}

impl<'a> Arenas<'a> {
    /// Every rank must call it.
    pub fn new(
        comm: &'a Communicator,
        stream: &'a Stream,
        max_bytes: usize,
        allow_inexact: bool,
    ) -> Result<Self> {
        let bytes = Batch::arena_bytes(max_bytes);
        let tensors = [allocate(comm, bytes, false)?, allocate(comm, bytes, true)?];
        let (rank, world_size, uses_nccl) = (comm.rank(), comm.world_size(), comm.uses_nccl());
        let max_pieces = Batch::max_pieces(max_bytes, world_size);
        let pieces = allocate(comm, max_pieces * size_of::<trtar_soak_piece>(), false)?;
        let norms = allocate(comm, CALLS * size_of::<trtar_soak_norm>(), false)?;
        let right = allocate(comm, size_of::<u64>(), false)?;
        let arenas = tensors.each_ref().map(|arena| arena.address());
        let identity = |(one, size): (u16, usize)| {
            let bits: Vec<_> =
                (0..size * size).map(|it| if it % (size + 1) == 0 { one } else { 0 }).collect();
            let memory = allocate(comm, 2 * bits.len(), false)?;
            memory.write(0, &bits, stream).map(|()| memory)
        };
        let ones = [f16::ONE.to_bits(), bf16::ONE.to_bits()];
        let kinds = ones.into_iter().flat_map(|one| IDENTITIES.map(|size| (one, size)));
        let _identities = kinds.map(identity).collect::<Result<Vec<_>>>()?;
        let identities =
            from_fn(|dtype| from_fn(|it| _identities[dtype * IDENTITIES.len() + it].address()));
        let scope = Scope {
            rank,
            world_size,
            max_bytes,
            arenas,
            identities,
            allow_inexact,
            uses_nccl,
            thresholds: comm.thresholds(),
        };
        let batch = Batch { ends: arenas, ..Batch::default() };
        Ok(Self { comm, stream, tensors, pieces, norms, right, _identities, scope, batch })
    }

    /// Replaces the batch by one of `calls` random calls, as [`Batch::draw`] does.
    pub fn draw(&mut self, calls: usize, agreed: &mut Rng, own: &mut Rng) -> Result<()> {
        let batch = Batch::draw(calls, &self.scope, agreed, own);
        for (arena, end) in self.tensors.iter().zip(batch.ends) {
            arena.locate(0, end - arena.address(), self.stream)?;
        }
        self.norms.write(0, &batch.norms, self.stream)?;
        self.pieces.write(0, &batch.pieces, self.stream).map(|()| self.batch = batch)
    }

    /// The elements and the type of each call's largest tensor.
    pub fn calls(&self) -> impl Iterator<Item = (usize, DType)> {
        self.batch.calls.iter().map(|placed| (placed.elements, placed.dtype))
    }

    /// The batch's calls, but for the one with the index `left_out`.
    pub fn work(&self, left_out: Option<usize>) -> Result<Work<'_>> {
        let calls = self.batch.calls.iter().enumerate().filter(move |it| Some(it.0) != left_out);
        let (comm, on) = (self.comm, self.stream.raw());
        // SAFETY: `draw` has checked that the tensors lie in the arenas, which the work borrows.
        unsafe {
            Work::new(self.comm, self.stream, move || {
                calls.clone().try_for_each(|(_, it)| match it.enqueue {
                    Enqueue::Call(call, tensors) => comm.enqueue_call(call, None, tensors, on),
                    Enqueue::Fused(call, tensors) => comm.enqueue_norm(call, tensors, on),
                    Enqueue::Summed(call, tensors) => {
                        comm.enqueue_matmul_all_reduce(call, tensors, on)
                    }
                    Enqueue::Normed(call, tensors) => comm.enqueue_norm_matmul(call, tensors, on),
                })
            })
        }
    }

    /// Fills the inputs from `seed`, runs `work`, and counts the batch's wrong elements.
    pub fn count_wrong(&self, work: &Work, seed: u32) -> Result<u64> {
        let Self { comm, stream, batch, .. } = self;
        let args = trtar_soak_args {
            pieces: self.pieces.at(0),
            norms: self.norms.at(0),
            right: self.right.at(0),
            piece_count: batch.pieces.len() as u32,
            norm_count: batch.norms.len() as u32,
            seed,
            world_size: comm.world_size() as u32,
        };
        let grid = comm.device().plain_grid(usize::MAX);
        // SAFETY: the pieces lie in the arenas, which wait for the device when dropped.
        let launch = |kernel| unsafe { comm.device().launch(kernel, grid, &args, stream.raw()) };

        for (arena, end) in self.tensors.iter().zip(batch.ends) {
            arena.fill(0..end - arena.address(), 0xff, stream)?;
        }
        self.right.fill(0..size_of::<u64>(), 0, stream)?;
        launch(SOAK_FILL.only())?;
        work.enqueue()?;
        launch(SOAK_CHECK.only())?;
        comm.synchronize(stream)?;
        let mut right = [0u64];
        // SAFETY: any bytes make a `u64`.
        unsafe { self.right.read(0, &mut right, stream) }?;
        Ok(batch.checked_elements().abs_diff(right[0]))
    }
}
