//! A whole group driven from one thread, and the sums that it should give.

use std::sync::LazyLock;
use std::time::Duration;

use trt_allreduce::{
    AllReduce, Buffer, Communicator, Device, DeviceKind, Element, Options, Result, Strategy, Stream,
};

pub const EXACT: [Strategy; 3] = [Strategy::Auto, Strategy::OneShot, Strategy::TwoShot];

/// Opened once, as a context takes a while to create.
static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    (0..Device::cuda_count().unwrap()).map(|i| Device::cuda(i).unwrap()).collect()
});

pub struct Rank {
    pub comm: Communicator,
    pub stream: Stream,
}

pub fn options() -> Options {
    let mut options = Options::default();
    options.timeout = Duration::from_secs(30);
    options.workspace_bytes = 1 << 20;
    options.tuning_table = None;
    options
}

pub fn group(kind: DeviceKind, world_size: usize) -> Vec<Rank> {
    let mut options = options();
    if kind == DeviceKind::Cuda {
        options.timeout = Duration::from_secs(5);
    }
    group_with(kind, world_size, &options)
}

pub fn group_with(kind: DeviceKind, world_size: usize, options: &Options) -> Vec<Rank> {
    let devices: Vec<_> = match kind {
        DeviceKind::Cuda => GPUS.iter().cycle().take(world_size).cloned().collect(),
        _ => (0..world_size).map(|_| Device::host().unwrap()).collect(),
    };
    let streams: Vec<_> = devices.iter().map(|device| Stream::new(device).unwrap()).collect();
    let comms = Communicator::new_all(&devices, options).unwrap();
    comms.into_iter().zip(streams).map(|(comm, stream)| Rank { comm, stream }).collect()
}

impl Rank {
    pub fn buffer<T: Element>(&self, values: &[T]) -> Buffer<T> {
        Buffer::from_slice(values, &self.stream).unwrap()
    }

    /// Enqueues a call that starts so many elements into each buffer.
    pub fn enqueue<T: Element>(
        &self,
        call: AllReduce,
        input: (&Buffer<T>, usize),
        output: (&Buffer<T>, usize),
    ) -> Result<()> {
        let at = |(buffer, offset): (&Buffer<T>, usize)| {
            assert!(
                (offset * size_of::<T>() + call.count * call.dtype.size())
                    <= buffer.len() * size_of::<T>()
            );
            buffer.as_ptr().wrapping_byte_add(offset * size_of::<T>())
        };
        // SAFETY: both ranges were checked, and a buffer waits for its device when dropped.
        unsafe { self.comm.enqueue(call, at(input), at(output), self.stream.raw()) }
    }

    pub fn result<T: Element>(&self, buffer: &Buffer<T>) -> Vec<T> {
        self.comm.synchronize(&self.stream).unwrap();
        buffer.to_vec(&self.stream).unwrap()
    }
}

/// Every rank's output for these inputs, written over NaN.
pub fn reduce<T: Element>(ranks: &[Rank], inputs: &[Vec<T>], strategy: Strategy) -> Vec<Vec<T>> {
    let poison = vec![T::from_f32(f32::NAN); inputs[0].len()];
    let mut buffers: Vec<_> = ranks
        .iter()
        .zip(inputs)
        .map(|(rank, input)| (rank.buffer(input), rank.buffer(&poison)))
        .collect();
    for (rank, (input, output)) in ranks.iter().zip(&mut buffers) {
        rank.comm.all_reduce(input, output, strategy, &rank.stream).unwrap();
    }
    ranks.iter().zip(&buffers).map(|(rank, (_, output))| rank.result(output)).collect()
}

/// Finite values of mixed sign and size, so that the order of addition shows.
pub fn random_inputs<T: Element>(world_size: usize, count: usize, seed: u64) -> Vec<Vec<T>> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        T::from_f32((state >> 32) as i32 as f32 / (1u64 << (24 + state % 16)) as f32)
    };
    (0..world_size).map(|_| (0..count).map(|_| next()).collect()).collect()
}

/// The float32 sum in rank order, rounded once.
pub fn exact_sum<T: Element>(inputs: &[Vec<T>]) -> Vec<T> {
    let sum = |i: usize| {
        inputs.iter().map(|input| input[i].to_f32()).reduce(|sum, term| sum + term).unwrap()
    };
    (0..inputs[0].len()).map(|i| T::from_f32(sum(i))).collect()
}

/// Bit for bit, except that any NaN will do for a NaN.
#[track_caller]
pub fn assert_same<T: Element>(got: &[T], wanted: &[T], case: impl std::fmt::Debug) {
    assert_eq!(got.len(), wanted.len());
    for (i, (got, wanted)) in
        got.iter().map(|x| x.to_f32()).zip(wanted.iter().map(|x| x.to_f32())).enumerate()
    {
        let same = got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan());
        assert!(same, "{case:?}, {}: element {i} is {got:?}, not {wanted:?}", T::DTYPE);
    }
}

#[track_caller]
pub fn assert_exact<T: Element>(ranks: &[Rank], inputs: &[Vec<T>], strategy: Strategy) {
    let wanted = exact_sum(inputs);
    for (rank, output) in reduce(ranks, inputs, strategy).iter().enumerate() {
        assert_same(
            output,
            &wanted,
            (strategy, "rank", rank, "of", ranks.len(), "count", wanted.len()),
        );
    }
}
