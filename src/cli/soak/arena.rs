//! The memory that a batch runs in, and the kernels that fill and check it.

use std::sync::Arc;

use super::batch::Batch;
use crate::Stream;
use crate::abi::{trtar_soak_args, trtar_soak_piece};
use crate::cli::rank::Rank;
use crate::device::{Kernel, Memory};
use crate::error::Result;

pub(super) struct Arenas {
    /// Plain, and registered.
    tensors: [Arc<Memory>; 2],
    pieces: Arc<Memory>,
    right: Arc<Memory>,
}

impl Arenas {
    /// Collective.
    pub fn new(rank: &Rank, max_bytes: usize) -> Result<Self> {
        let bytes = Batch::arena_bytes(max_bytes);
        Ok(Self {
            tensors: [rank.allocate(bytes, false)?, rank.allocate(bytes, true)?],
            pieces: rank
                .allocate(Batch::max_pieces(max_bytes) * size_of::<trtar_soak_piece>(), false)?,
            right: rank.allocate(size_of::<u64>(), false)?,
        })
    }

    pub fn starts(&self) -> [usize; 2] {
        self.tensors.each_ref().map(|arena| arena.address())
    }

    pub fn load(&self, batch: &Batch, stream: &Stream) -> Result<()> {
        self.pieces.write(0, &batch.pieces, stream)
    }

    /// Runs the loaded batch on the data of `seed`, through `calls`, and counts the wrong elements.
    pub fn count_wrong(
        &self,
        rank: &Rank,
        batch: &Batch,
        seed: u32,
        calls: impl FnOnce() -> Result<()>,
    ) -> Result<u64> {
        let Rank { comm, stream, .. } = rank;
        let args = trtar_soak_args {
            pieces: self.pieces.at(0),
            right: self.right.at(0),
            piece_count: batch.pieces.len() as u32,
            seed,
            rank: comm.rank() as u32,
            world_size: comm.world_size() as u32,
        };
        let grid = comm.device().plain_grid(usize::MAX);
        // SAFETY: the pieces lie in the arenas, which wait for the device when dropped.
        let launch = |kernel| unsafe { comm.device().launch(kernel, grid, &args, stream.raw()) };

        for (arena, end) in self.tensors.iter().zip(batch.ends) {
            arena.fill(0..end - arena.address(), 0xff, stream)?;
        }
        self.right.fill(0..size_of::<u64>(), 0, stream)?;
        launch(Kernel::SoakFill)?;
        calls()?;
        launch(Kernel::SoakCheck)?;
        comm.synchronize(stream)?;
        let mut right = [0u64];
        // SAFETY: any bytes make a `u64`.
        unsafe { self.right.read(0, &mut right, stream) }?;
        Ok(batch.elements().abs_diff(right[0]))
    }
}
