//! Any sequence of calls gives the exact sums.

#[macro_use]
mod common;

use common::fuzz::for_any;
use common::group::*;
use common::tape::make_whole;
use proptest::prelude::{Strategy as Cases, any, prop, prop_oneof};
use trt_allreduce::{AllReduce, DType, DeviceKind, Element, Result, Strategy, bf16, f16};

on_both_devices!(any_sequence_of_calls_is_exact);

#[derive(Clone, Debug)]
struct Case {
    call: AllReduce,
    /// By rank: the input's offset, and the output's unless it is in place.
    offsets: [(usize, Option<usize>); 8],
    registered: bool,
    in_graph: bool,
    seed: u64,
}

fn cases() -> impl Cases<Value = Case> {
    let count =
        prop_oneof![3 => 0..40usize, 3 => (0..500usize).prop_map(|n| 8 * n), 1 => 0..40_000usize];
    let call = (
        count,
        prop::sample::select(DType::ALL),
        prop::sample::select(Strategy::ALL),
        any::<u32>(),
    )
        .prop_map(|(count, dtype, strategy, tag)| {
            AllReduce::new(count, dtype).strategy(strategy).tag(tag)
        });
    let offset = || prop_oneof![(0..3usize).prop_map(|n| 8 * n), 0..17usize];
    let offsets = prop::array::uniform8((offset(), prop::option::of(offset())));
    (call, offsets, prop::bool::weighted(0.3), any::<bool>(), any::<u64>()).prop_map(
        |(call, offsets, registered, in_graph, seed)| Case {
            call,
            offsets,
            registered,
            in_graph,
            seed,
        },
    )
}

/// A call whose tensors are in place, whatever their type.
struct Prepared<'a> {
    enqueue: Box<dyn Fn(usize) -> Result<()> + 'a>,
    check: Box<dyn Fn() + 'a>,
}

/// Each rank has one buffer: the input in its first half, the output in either, and guards all round.
fn prepare<'a, T: Element>(ranks: &'a [Rank], case: &'a Case) -> Prepared<'a> {
    let (count, half) = (case.call.count, (case.call.count + 32).next_multiple_of(8));
    let starts = move |r: usize| {
        (case.offsets[r].0, case.offsets[r].1.map_or(case.offsets[r].0, |apart| half + apart))
    };
    let mut inputs = random_inputs::<T>(ranks.len(), count, case.seed);
    if case.call.strategy == Strategy::Ring {
        inputs.iter_mut().for_each(|input| make_whole(input));
    }
    let mut contents = vec![vec![T::from_f32(-1000.0); 2 * half]; ranks.len()];
    let mut buffers = match case.registered {
        true => allocate::<T>(ranks, |_| 2 * half),
        false => ranks.iter().map(|rank| rank.buffer(&contents[0])).collect(),
    };
    for (r, rank) in ranks.iter().enumerate() {
        contents[r][starts(r).1..][..count].fill(T::from_f32(f32::NAN));
        contents[r][starts(r).0..][..count].copy_from_slice(&inputs[r]);
        buffers[r].write(&contents[r], &rank.stream).unwrap();
        contents[r][starts(r).1..][..count].copy_from_slice(&exact_sum(&inputs));
    }
    let buffers = std::rc::Rc::new(buffers);
    let tensors = buffers.clone();
    Prepared {
        enqueue: Box::new(move |r| {
            ranks[r].enqueue(case.call, (&tensors[r], starts(r).0), (&tensors[r], starts(r).1))
        }),
        check: Box::new(move || {
            (0..ranks.len())
                .for_each(|r| assert_same(&ranks[r].result(&buffers[r]), &contents[r], r))
        }),
    }
}

fn any_sequence_of_calls_is_exact(kind: DeviceKind) {
    let sequences = (1..=8usize, 0..u64::MAX >> 4, prop::collection::vec(cases(), 1..10));
    for_any(40, sequences, |(world_size, seed, cases)| {
        let ranks = chaotic_group(kind, world_size, seed, &options_for(kind));
        let prepared: Vec<_> = cases
            .iter()
            .map(|case| match case.call.dtype {
                DType::Float16 => (case.in_graph, prepare::<f16>(&ranks, case)),
                DType::BFloat16 => (case.in_graph, prepare::<bf16>(&ranks, case)),
                _ => (case.in_graph, prepare::<f32>(&ranks, case)),
            })
            .collect();
        let mut stretches = Vec::new();
        for calls in prepared.chunk_by(|a, b| a.0 == b.0) {
            for (r, rank) in ranks.iter().enumerate() {
                let enqueue = move || calls.iter().try_for_each(|(_, call)| (call.enqueue)(r));
                stretches.push((
                    rank,
                    calls[0].0.then(|| rank.stream.capture(enqueue).unwrap()),
                    enqueue,
                ));
            }
        }
        for (rank, graph, enqueue) in &stretches {
            // SAFETY: the buffers and the communicators live.
            graph
                .as_ref()
                .map_or_else(enqueue, |graph| unsafe { graph.launch(&rank.stream) })
                .unwrap();
        }
        prepared.iter().for_each(|(_, call)| (call.check)());
    });
}
