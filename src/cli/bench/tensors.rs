//! A rank's random input and its output, and the count of wrong elements.

use std::ffi::c_void;
use std::sync::Arc;

use crate::cli::rank::Rank;
use crate::device::Memory;
use crate::error::Result;
use crate::{DType, Element, Stream};

/// The data repeats after this many elements, so that gigabytes are quick to make and to check. It
/// is prime, so no misplaced shard, tile or round lands on its like.
const PERIOD: usize = 1_000_003;

pub(in crate::cli) struct Tensors<T> {
    input: Arc<Memory>,
    output: Arc<Memory>,
    terms: Vec<T>,
    sums: Vec<T>,
}

/// Random, with as many bits as leave the sum of eight exact in any order. So one answer serves
/// every strategy.
fn term(dtype: DType, rank: usize, index: usize) -> f32 {
    let bits = match dtype {
        DType::Float16 => 8,
        DType::BFloat16 => 5,
        DType::Float32 => 21,
    };
    let x = (index as u64 * 8 + rank as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    ((x as i64) >> (63 - bits)) as f32 / (1 << bits) as f32
}

impl<T: Element> Tensors<T> {
    /// Collective.
    pub fn new(rank: &Rank, max_count: usize, registered: bool) -> Result<Self> {
        let (own, world_size) = (rank.comm.rank(), rank.comm.world_size());
        let period = 0..max_count.clamp(1, PERIOD);
        let sum = |index| (0..world_size).map(|rank| term(T::DTYPE, rank, index)).sum();
        let tensors = Self {
            input: rank.allocate(max_count * size_of::<T>(), registered)?,
            output: rank.allocate(max_count * size_of::<T>(), registered)?,
            terms: period.clone().map(|index| T::from_f32(term(T::DTYPE, own, index))).collect(),
            sums: period.map(|index| T::from_f32(sum(index))).collect(),
        };
        tensors.write_terms(&tensors.input, max_count, &rank.stream)?;
        Ok(tensors)
    }

    pub fn pointers(&self, in_place: bool) -> (*const c_void, *mut c_void) {
        (if in_place { &self.output } else { &self.input }.at(0), self.output.at(0))
    }

    /// Leaves the output holding the input if `in_place`, and otherwise NaN.
    pub fn reset(&self, count: usize, in_place: bool, stream: &Stream) -> Result<()> {
        let bytes = count * size_of::<T>();
        if in_place {
            self.output.copy_from(&self.input, bytes, stream)
        } else {
            self.output.fill(0..bytes, 0xff, stream)
        }
    }

    /// Collective: runs one call, and counts on all ranks together.
    pub fn count_wrong(
        &self,
        rank: &mut Rank,
        count: usize,
        in_place: bool,
        call: &dyn Fn(&Stream) -> Result<()>,
    ) -> Result<u64> {
        self.reset(count, in_place, &rank.stream)?;
        rank.settle()?;
        call(&rank.stream)?;
        rank.settle()?;

        let mut wrong = 0;
        let mut got = vec![T::default(); count.min(PERIOD)];
        for start in (0..count).step_by(PERIOD) {
            let got = &mut got[..PERIOD.min(count - start)];
            // SAFETY: any bits make an `Element`.
            unsafe { self.output.read(start * size_of::<T>(), got, &rank.stream) }?;
            wrong += got.iter().zip(&self.sums).filter(|(got, sum)| got != sum).count() as u64;
        }
        Ok(rank.gather(wrong)?.iter().sum())
    }

    fn write_terms(&self, to: &Memory, count: usize, stream: &Stream) -> Result<()> {
        (0..count).step_by(PERIOD).try_for_each(|start| {
            to.write(start * size_of::<T>(), &self.terms[..PERIOD.min(count - start)], stream)
        })
    }
}
