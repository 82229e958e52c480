//! Many all-reduces enqueued back to back, and all checked at the end. A wait between calls would
//! hide the races between one call and the next.
//!
//! Each call reads its own window of one long input, so stale data from another call gives a wrong
//! sum. It writes its own window of one long output, which starts as NaN and lies between guard
//! values, so a missing or stray store shows too.

use trt_allreduce::{AllReduce, Buffer, Element, Result, Strategy, Stream};

use super::group::*;

/// Elements between the input windows of consecutive calls. It keeps them 16-byte aligned.
const STEP: usize = 8;
const GUARD: f32 = -1000.0;

pub struct CallSequence<T> {
    /// Each call, and the index at which its output starts.
    calls: Vec<(AllReduce, usize)>,
    inputs: Vec<Vec<T>>,
    /// The output before the calls.
    blank: Vec<T>,
    /// The output after them.
    wanted: Vec<T>,
}

/// One rank's tensors on its device.
pub struct Loaded<T> {
    pub input: Buffer<T>,
    pub output: Buffer<T>,
}

impl<T: Element> CallSequence<T> {
    /// Each call is an element count and a strategy. The ring adds in an order of its own, so where
    /// that could change a sum, the inputs are integers.
    pub fn new(
        calls: impl IntoIterator<Item = (usize, Strategy)>,
        world_size: usize,
        seed: u64,
    ) -> Self {
        let mut end = STEP;
        let place = |(index, (count, strategy)): (usize, (usize, _))| {
            let next = (end + count + 1).next_multiple_of(STEP);
            (
                AllReduce::new(count, T::DTYPE).strategy(strategy).tag(index as u32),
                std::mem::replace(&mut end, next),
            )
        };
        let calls: Vec<_> = calls.into_iter().enumerate().map(place).collect();
        let longest = calls.iter().map(|(call, _)| call.count).max().unwrap();
        let mut inputs = random_inputs::<T>(world_size, longest + STEP * calls.len(), seed);
        if world_size > 2 && calls.iter().any(|(call, _)| call.strategy == Strategy::Ring) {
            inputs.iter_mut().for_each(|input| make_integers(input));
        }
        let sum = exact_sum(&inputs);
        let (mut blank, mut wanted) =
            (vec![T::from_f32(GUARD); end], vec![T::from_f32(GUARD); end]);
        for (index, &(AllReduce { count, .. }, start)) in calls.iter().enumerate() {
            blank[start..][..count].fill(T::from_f32(f32::NAN));
            wanted[start..][..count].copy_from_slice(&sum[STEP * index..][..count]);
        }
        Self { calls, inputs, blank, wanted }
    }

    pub fn load(&self, rank: &Rank) -> Loaded<T> {
        Loaded {
            input: rank.buffer(&self.inputs[rank.comm.rank()]),
            output: rank.buffer(&self.blank),
        }
    }

    pub fn reset_output(&self, rank: &Rank, loaded: &mut Loaded<T>) {
        loaded.output.write(&self.blank, &rank.stream).unwrap();
    }

    /// Enqueues every call, on the stream that `stream_of(index)` returns. That function may sleep,
    /// to make this rank late.
    pub fn play_on<'a>(
        &self,
        rank: &Rank,
        loaded: &Loaded<T>,
        mut stream_of: impl FnMut(usize) -> &'a Stream,
    ) -> Result<()> {
        let at =
            |buffer: &Buffer<T>, start| buffer.as_ptr().wrapping_byte_add(start * size_of::<T>());
        self.calls.iter().enumerate().try_for_each(|(index, &(call, start))| {
            let (input, output) = (at(&loaded.input, STEP * index), at(&loaded.output, start));
            // SAFETY: `new` made room for both, and buffers wait for their device when dropped.
            unsafe { rank.comm.enqueue(call, input, output, stream_of(index).raw()) }
        })
    }

    /// Enqueues every call on the rank's own stream.
    pub fn play(&self, rank: &Rank, loaded: &Loaded<T>) -> Result<()> {
        self.play_on(rank, loaded, |_| &rank.stream)
    }

    /// Waits for the calls. Returns the group's error if it has failed, and panics on a wrong
    /// output.
    pub fn check(&self, rank: &Rank, loaded: &Loaded<T>) -> Result<()> {
        rank.comm.synchronize(&rank.stream)?;
        assert_same(&loaded.output.to_vec(&rank.stream)?, &self.wanted, &rank.comm);
        Ok(())
    }

    /// Loads, enqueues and checks, on a thread for each rank. That thread calls `before(rank,
    /// index)` ahead of each call.
    pub fn run(&self, ranks: &[Rank], before: impl Fn(usize, usize) + Sync) {
        let loaded: Vec<_> = ranks.iter().map(|rank| self.load(rank)).collect();
        in_parallel(ranks.iter().zip(&loaded), |(rank, loaded)| {
            let stream_of = |index| {
                before(rank.comm.rank(), index);
                &rank.stream
            };
            self.play_on(rank, loaded, stream_of).and_then(|()| self.check(rank, loaded)).unwrap();
        });
    }
}

/// Replaces the values by small integers, whose sum is exact in any order.
pub fn make_integers<T: Element>(values: &mut [T]) {
    for value in values {
        *value = T::from_f32(((value.to_f32().to_bits() >> 16) % 31) as f32 - 15.0);
    }
}
