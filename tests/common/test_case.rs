//! One call of any collective, with each rank's memory before it and the expected bytes after it.
//!
//! All of a rank's tensors lie in one buffer, between guard bytes, and the whole buffer is
//! compared. So a changed input or a stray store fails the test, as a wrong output does.

use trt_allreduce::{
    AllReduce, AllReduceNorm, Buffer, DType, Element, Exchange, NormOperands, Pattern, Plan,
    Result, RunPlan, Strategy, bf16, f16,
};

use super::call_sequence::make_integers;
use super::group::*;
use super::norm_reference::{normed, to_fp8};

const GUARD: u8 = 0xa5;

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Sum(AllReduce),
    Norm { call: AllReduceNorm, biased: bool },
    Exchange(Exchange),
}

/// Where a rank's tensors lie.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// How many elements each tensor lies past a 16-byte boundary: the inputs, and then the
    /// outputs.
    pub offsets: [usize; 7],
    /// Whether each output that may alias an input does so.
    pub in_place: bool,
}

/// For an output that may be in place: the index of its input, and its byte offset from that input.
type Alias = Option<(usize, isize)>;

/// One rank's tensors.
struct Data {
    inputs: Vec<Vec<u8>>,
    outputs: Vec<(Vec<u8>, Alias)>,
}

struct Memory {
    before: Vec<u8>,
    after: Vec<u8>,
    starts: Vec<usize>,
}

pub struct TestCase {
    call: Call,
    plan: Option<Plan>,
    by_rank: Vec<Memory>,
}

impl TestCase {
    pub fn new(
        call: Call,
        world_size: usize,
        seed: u64,
        placement: impl Fn(usize) -> Placement,
    ) -> Self {
        let dtype = match call {
            Call::Sum(call) => Some(call.dtype),
            Call::Norm { call, .. } => Some(call.dtype),
            Call::Exchange(call) => call.dtype,
        };
        let data = match dtype {
            Some(DType::Float16) => data::<f16>(call, world_size, seed),
            Some(DType::BFloat16) => data::<bf16>(call, world_size, seed),
            _ => data::<f32>(call, world_size, seed),
        };
        let size = dtype.map_or(1, DType::size);
        let mut sizes = [size; 7];
        if let Call::Norm { call, .. } = call {
            sizes[2..4].fill(call.weight_dtype.size());
            sizes[5] = if call.out_scale.is_some() { 1 } else { size };
        }
        let lay = |(rank, data)| lay_out(data, placement(rank), sizes);
        Self { call, plan: None, by_rank: data.into_iter().enumerate().map(lay).collect() }
    }

    /// The same call, run by an execution plan for its collective.
    pub fn by_plan(self, plan: &Plan) -> Self {
        Self { plan: Some(plan.clone()), ..self }
    }

    /// A rank's memory before the call. It is typed as `f32` only because a `Buffer` needs a type.
    pub fn words(&self, rank: usize) -> Vec<f32> {
        self.by_rank[rank]
            .before
            .as_chunks()
            .0
            .iter()
            .map(|&word| f32::from_le_bytes(word))
            .collect()
    }

    pub fn load(&self, rank: &Rank) -> Buffer<f32> {
        rank.buffer(&self.words(rank.comm.rank()))
    }

    pub fn enqueue(&self, Rank { comm, stream }: &Rank, memory: &Buffer<f32>) -> Result<()> {
        let Memory { before, starts, .. } = &self.by_rank[comm.rank()];
        assert_eq!(4 * memory.len(), before.len());
        let at = |tensor: usize| memory.as_ptr().wrapping_byte_add(starts[tensor]);
        // SAFETY: `lay_out` made room for each tensor, and a buffer waits for its device when dropped.
        unsafe {
            let planned = |plan, count, dtype| {
                comm.enqueue_plan(RunPlan::new(plan, count, dtype), at(0), at(1), stream.raw())
            };
            match (self.call, &self.plan) {
                (Call::Sum(call), Some(plan)) => return planned(plan, call.count, call.dtype),
                (Call::Exchange(call), Some(plan)) => {
                    return planned(plan, call.count, call.dtype.unwrap());
                }
                _ => {}
            }
            match self.call {
                Call::Sum(call) => comm.enqueue(call, at(0), at(1), stream.raw()),
                Call::Exchange(call) => comm.enqueue_exchange(call, at(0), at(1), stream.raw()),
                Call::Norm { call, biased } => {
                    let [input, residual, weight, shift, bias] =
                        [0, 1, 2, 3, 4].map(|i| at(i).cast_const());
                    let (shift, bias) =
                        (call.norm.has_shift().then_some(shift), biased.then_some(bias));
                    let (normed, new_residual) = (at(5), at(6));
                    let tensors =
                        NormOperands { input, residual, bias, weight, shift, normed, new_residual };
                    comm.enqueue_norm(call, tensors, stream.raw())
                }
            }
        }
    }

    /// Waits for the call. Returns the group's error if it has failed, and panics on a wrong byte.
    pub fn check(&self, Rank { comm, stream }: &Rank, memory: &Buffer<f32>) -> Result<()> {
        comm.synchronize(stream)?;
        let Memory { after, starts, .. } = &self.by_rank[comm.rank()];
        let got = bytes(&memory.to_vec(stream)?);
        let wrong = got.iter().zip(after).position(|(got, wanted)| got != wanted);
        assert_eq!(wrong, None, "{:?} with tensors at {starts:?}, on {comm:?}", self.call);
        Ok(())
    }

    pub fn run(&self, ranks: &[Rank]) {
        let loaded: Vec<_> = ranks.iter().map(|rank| (rank, self.load(rank))).collect();
        loaded.iter().for_each(|(rank, memory)| self.enqueue(rank, memory).unwrap());
        loaded.iter().for_each(|(rank, memory)| self.check(rank, memory).unwrap());
    }
}

/// Gives each tensor guard bytes on both sides, enough for the longest tensor to alias it in place.
fn lay_out(Data { inputs, outputs }: Data, placement: Placement, sizes: [usize; 7]) -> Memory {
    let longest = inputs.iter().chain(outputs.iter().map(|it| &it.0)).map(Vec::len).max().unwrap();
    let slot = (2 * longest + 128).next_multiple_of(16);
    let tensors = inputs.len() + outputs.len();
    let mut starts: Vec<_> = (0..tensors)
        .map(|i| i * slot + longest.next_multiple_of(16) + 16 + placement.offsets[i] * sizes[i])
        .collect();
    let mut before = vec![GUARD; tensors * slot];
    for (index, (output, alias)) in (inputs.len()..).zip(&outputs) {
        if let Some((input, offset)) = alias.filter(|_| placement.in_place) {
            starts[index] = starts[input].wrapping_add_signed(offset);
        }
        before[starts[index]..][..output.len()].fill(0xfb);
    }
    for (input, &start) in inputs.iter().zip(&starts) {
        before[start..][..input.len()].copy_from_slice(input);
    }
    let mut after = before.clone();
    for ((output, _), &start) in outputs.iter().zip(&starts[inputs.len()..]) {
        after[start..][..output.len()].copy_from_slice(output);
    }
    Memory { before, after, starts }
}

fn bytes<T: Element>(values: &[T]) -> Vec<u8> {
    // SAFETY: an element has no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }.into()
}

/// Every rank's input. The ring and NCCL add in an order of their own, so they get integers.
fn terms<T: Element>(
    world_size: usize,
    count: usize,
    seed: u64,
    strategy: Strategy,
) -> Vec<Vec<T>> {
    let mut terms = random_inputs(world_size, count, seed);
    if matches!(strategy, Strategy::Ring | Strategy::Nccl) {
        terms.iter_mut().for_each(|term| make_integers(term));
    } else if T::DTYPE == DType::BFloat16 {
        // The others span too many exponents for the lossless codec, which would pack no group.
        terms
            .iter_mut()
            .flat_map(|term| term.chunks_mut(100).skip(1).step_by(2))
            .for_each(make_integers);
    }
    terms
}

fn data<T: Element>(call: Call, world_size: usize, seed: u64) -> Vec<Data> {
    match call {
        Call::Sum(call) => {
            let terms = terms::<T>(world_size, call.count, seed, call.strategy);
            let outputs = vec![(bytes(&exact_sum(&terms)), Some((0, 0)))];
            terms
                .iter()
                .map(|term| Data { inputs: vec![bytes(term)], outputs: outputs.clone() })
                .collect()
        }
        Call::Norm { call, biased } => norm_data::<T>(call, biased, world_size, seed),
        Call::Exchange(call) => exchange_data::<T>(call, world_size, seed),
    }
}

fn norm_data<T: Element>(
    call: AllReduceNorm,
    biased: bool,
    world_size: usize,
    seed: u64,
) -> Vec<Data> {
    let (count, hidden) = (call.rows * call.hidden, call.hidden);
    let terms = terms::<T>(world_size, count, seed, call.strategy);
    let [residual, bias] = [(count, 1), (hidden, 3)]
        .map(|(count, salt)| random_inputs::<T>(1, count, seed ^ salt << 40).remove(0));
    let widened = |values: &[T]| Vec::from_iter(values.iter().map(|x| x.to_f32()));
    let [(weight, weight_bytes), (shift, shift_bytes)] = [2, 4].map(|salt| {
        let floats = random_inputs::<f32>(1, hidden, seed ^ salt << 40).remove(0);
        let narrow = Vec::from_iter(floats.iter().copied().map(T::from_f32));
        match call.weight_dtype == T::DTYPE {
            true => (widened(&narrow), bytes(&narrow)),
            false => (floats.clone(), bytes(&floats)),
        }
    });
    let mut addends = terms.clone();
    addends.extend(biased.then(|| bias.repeat(call.rows)).into_iter().chain([residual.clone()]));
    let new_residual = exact_sum(&addends);
    let values =
        new_residual.chunks(hidden).flat_map(|row| normed(&call, &widened(row), &weight, &shift));
    let output = match call.out_scale {
        Some(scale) => (values.map(|value| to_fp8(value / scale)).collect(), None),
        None => (bytes(&Vec::from_iter(values.map(T::from_f32))), Some((0, 0))),
    };
    let holds_the_sum =
        call.out_scale.is_some() && matches!(call.strategy, Strategy::Ring | Strategy::Nccl);
    let outputs = vec![output, (bytes(&new_residual), (!holds_the_sum).then_some((1, 0)))];
    let shared = [bytes(&residual), weight_bytes, shift_bytes, bytes(&bias)];
    let of_rank = |term: &Vec<T>| Data {
        inputs: [bytes(term)].into_iter().chain(shared.clone()).collect(),
        outputs: outputs.clone(),
    };
    terms.iter().map(of_rank).collect()
}

fn exchange_data<T: Element>(call: Exchange, world_size: usize, seed: u64) -> Vec<Data> {
    let Exchange { pattern, rows, count, .. } = call;
    let (shards, piece) = (pattern.shards(world_size).0, count * call.dtype.map_or(1, DType::size));
    // Tests of execution plans pass `Ring` to get integers, since a plan need not copy a NaN's
    // bits.
    let (inputs, sum) = if pattern == Pattern::ReduceScatter || call.strategy == Strategy::Ring {
        let terms = terms::<T>(world_size, rows * shards * count, seed, call.strategy);
        (terms.iter().map(|term| bytes(term)).collect(), bytes(&exact_sum(&terms)))
    } else {
        (
            Vec::from_iter(
                (0..world_size as u64)
                    .map(|rank| any_bits(rows * shards * piece, seed ^ rank << 40)),
            ),
            vec![],
        )
    };
    let of_rank = |rank: usize| {
        let own =
            |tensor: &[u8], row| tensor[(row * shards + rank % shards) * piece..][..piece].to_vec();
        let row = |row| match pattern {
            Pattern::ReduceScatter => own(&sum, row),
            _ => inputs.iter().flat_map(|input| own(input, row)).collect(),
        };
        let offset = match pattern {
            Pattern::AllToAll => (call.strategy != Strategy::Nccl).then_some(0),
            Pattern::AllGather => (rows == 1).then_some(-((rank * piece) as isize)),
            _ => (rows == 1).then_some((rank * piece) as isize),
        };
        let output = (0..rows).flat_map(row).collect();
        Data {
            inputs: vec![inputs[rank].clone()],
            outputs: vec![(output, offset.map(|it| (0, it)))],
        }
    };
    (0..world_size).map(of_rank).collect()
}

/// Random bytes, rich in the Lamport buffer's sentinel (all ones) and the two words below it. A
/// copy has to escape the sentinel, and must still deliver every pattern.
fn any_bits(bytes: usize, seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let word = |_| match random.u32(..16) {
        near @ 0..3 => (u32::MAX - near).to_le_bytes(),
        _ => random.u32(..).to_le_bytes(),
    };
    (0..bytes.div_ceil(4)).flat_map(word).take(bytes).collect()
}
