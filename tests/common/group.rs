//! Groups whose ranks all live in the test's process, and the sums that they should give.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::LazyLock;
use std::time::Duration;

use trt_allreduce::{
    AllReduce, Buffer, Communicator, Device, DeviceKind, Element, Error, ErrorKind, Options,
    Result, Scalar, Strategy, Stream, Transport, UniqueId,
};

/// The strategies that promise the float32 sum in rank order.
pub const EXACT: [Strategy; 3] = [Strategy::Auto, Strategy::OneShot, Strategy::TwoShot];
/// The strategies that name an algorithm, and leave no choice to `auto`.
pub const CHOSEN: [Strategy; 3] = [Strategy::OneShot, Strategy::TwoShot, Strategy::Ring];

/// Opened once, as a context takes a while to create.
static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    (0..Device::cuda_count().unwrap()).map(|i| Device::cuda(i).unwrap()).collect()
});

thread_local! {
    /// The transport of this test's groups.
    pub static TRANSPORT: Cell<Transport> = const { Cell::new(Transport::Auto) };
}

pub struct Rank {
    pub comm: Communicator,
    pub stream: Stream,
}

// `Options` is non-exhaustive, so a struct literal does not compile outside the crate.
#[allow(clippy::field_reassign_with_default)]
pub fn options() -> Options {
    let mut options = Options::default();
    options.timeout = Duration::from_secs(30);
    options.workspace_bytes = 1 << 20;
    options.tuning_table = None;
    options.transport = TRANSPORT.get();
    options
}

/// The deadline is long on the host device, whose threads share a few cores. On a GPU a long wait
/// means a stall, so the test may as well fail soon.
pub fn options_for(kind: DeviceKind) -> Options {
    within(if kind == DeviceKind::Cuda { 5.0 } else { 30.0 })
}

/// The tests' options, with this deadline.
pub fn within(seconds: f64) -> Options {
    let mut options = options();
    options.timeout = Duration::from_secs_f64(seconds);
    options
}

/// A tuning table for these ranks on this card, whatever their link. `thresholds` are members of a
/// JSON object, beside a `one_shot_up_to` of 64 KiB.
pub fn tuning_table(card: &str, ranks: usize, thresholds: &str) -> tempfile::NamedTempFile {
    let entries = ["shared", "nvlink", "pcie", "host"].map(|link| {
        let group = format!(r#""card": {card:?}, "link": "{link}", "ranks": {ranks}"#);
        format!(r#"{{{group}, "one_shot_up_to": 65536, {thresholds}}}"#)
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!(r#"{{"format": 1, "entries": [{}]}}"#, entries.join(",")))
        .unwrap();
    file
}

pub fn gpu_of(rank: usize) -> usize {
    rank % GPUS.len()
}

pub fn device(kind: DeviceKind, rank: usize) -> Device {
    match kind {
        DeviceKind::Cuda => GPUS[gpu_of(rank)].clone(),
        _ => Device::host().unwrap(),
    }
}

pub fn group(kind: DeviceKind, world_size: usize) -> Vec<Rank> {
    group_with(kind, world_size, &options_for(kind))
}

pub fn group_with(kind: DeviceKind, world_size: usize, options: &Options) -> Vec<Rank> {
    group_on(&(0..world_size).map(|rank| device(kind, rank)).collect::<Vec<_>>(), options)
}

/// A group in chaos mode: the host device delays blocks, and tears and reorders stores. A GPU has
/// no such mode, and gets an ordinary group.
pub fn chaotic_group(
    kind: DeviceKind,
    world_size: usize,
    seed: u64,
    options: &Options,
) -> Vec<Rank> {
    if kind == DeviceKind::Cuda {
        return group_with(kind, world_size, options);
    }
    let device = |rank| Device::host_with_chaos(seed << 4 | (rank as u64 + 1)).unwrap();
    group_on(&(0..world_size).map(device).collect::<Vec<_>>(), options)
}

/// Ranks on one device can always map each other. A flaw that made `auto` give up on p2p there would
/// otherwise pass unseen.
pub fn assert_no_fallback(comm: &Communicator, options: &Options) {
    let is_one_device = comm.device().kind() == DeviceKind::Host || GPUS.len() == 1;
    if options.transport == Transport::Auto && is_one_device {
        assert_ne!(comm.transport(), Transport::Shm);
    }
}

pub fn group_on(devices: &[Device], options: &Options) -> Vec<Rank> {
    let streams: Vec<_> = devices.iter().map(|device| Stream::new(device).unwrap()).collect();
    let comms = Communicator::new_all(devices, options).unwrap();
    assert_no_fallback(&comms[0], options);
    comms.into_iter().zip(streams).map(|(comm, stream)| Rank { comm, stream }).collect()
}

/// Runs `body` for each item on a thread of its own.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let (body, transport) = (&body, TRANSPORT.get());
        let run = move |item| {
            TRANSPORT.set(transport);
            body(item)
        };
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(move || run(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Allocates `len(rank)` elements of registered memory on each rank. The call is collective, so
/// each rank needs a thread.
pub fn allocate<T: Element>(ranks: &[Rank], len: impl Fn(usize) -> usize + Sync) -> Vec<Buffer<T>> {
    in_parallel(ranks, |Rank { comm, stream }| comm.allocate(len(comm.rank()), stream).unwrap())
}

#[track_caller]
pub fn assert_error(error: Error, kind: ErrorKind, text: &str) {
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "wanted {kind:?} {text:?}: {error:?}"
    );
}

/// Copies device memory in stream order on either device, by an all-reduce over a group of one.
pub struct Copier(Communicator);

impl Copier {
    pub fn new(rank: &Rank) -> Self {
        Self(Communicator::new_all(&[rank.comm.device().clone()], &options()).unwrap().remove(0))
    }

    /// # Safety
    /// Both hold `count` elements until the copy has run.
    pub unsafe fn copy<T: Element>(
        &self,
        from: *mut c_void,
        to: *mut c_void,
        count: usize,
        stream: &Stream,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.0.enqueue(AllReduce::new(count, T::DTYPE), from, to, stream.raw()) }.unwrap();
    }
}

impl Rank {
    pub fn join(
        device: &Device,
        id: UniqueId,
        rank: usize,
        world_size: usize,
        options: &Options,
    ) -> Result<Self> {
        let stream = Stream::new(device)?;
        Ok(Self { comm: Communicator::new(device, world_size, id, rank, options)?, stream })
    }

    pub fn buffer<T: Element>(&self, values: &[T]) -> Buffer<T> {
        Buffer::from_slice(values, &self.stream).unwrap()
    }

    /// Enqueues a call. The input and the output are each a buffer and an element offset into it.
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

    pub fn result<T: Scalar>(&self, buffer: &Buffer<T>) -> Vec<T> {
        self.comm.synchronize(&self.stream).unwrap();
        buffer.to_vec(&self.stream).unwrap()
    }
}

/// Runs one all-reduce and returns every rank's output. The outputs start as NaN, so an element
/// that was never written shows.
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

/// Finite values of mixed sign and magnitude, so that adding them in another order changes the sum.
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

/// Compares bit for bit, except that any NaN matches any other.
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
