//! Random sequences of all the collectives, eager and in graphs, give the exact results.

use proptest::prelude::{Just, Strategy as Cases, any, prop, prop_oneof};
use proptest::sample::select;
use trt_allreduce::{
    AllReduce, AllReduceNorm, Buffer, DType, DeviceKind, Exchange, Norm, Pattern, Strategy,
};

use crate::common::fuzz::for_any;
use crate::common::group::*;
use crate::common::test_case::{Call, Placement, TestCase};

on_both_devices!(any_sequence_of_calls_is_exact, any_sequence_is_exact_under_the_lossless_codec);
through_shm_too!(any_sequence_of_calls_is_exact, any_sequence_is_exact_under_the_lossless_codec);

#[derive(Clone, Debug)]
struct RandomCall {
    call: Call,
    by_rank: [Placement; 8],
    registered: bool,
    in_graph: bool,
    seed: u64,
}

fn counts(most: usize) -> impl Cases<Value = usize> {
    prop_oneof![3 => 0..40usize, 3 => (0..most / 80).prop_map(|n| 8 * n), 1 => 0..most]
}

fn calls(dtypes: &'static [DType]) -> impl Cases<Value = Call> {
    let common = move || (select(dtypes), select(Strategy::WITHOUT_NCCL), any::<u32>());
    let sum = (counts(40_000), common()).prop_map(|(count, (dtype, strategy, tag))| {
        Call::Sum(AllReduce::new(count, dtype).strategy(strategy).tag(tag))
    });
    let epilogues = (
        select(Norm::ALL),
        select(vec![1e-6, 0.5]),
        select(vec![0.0, 1.0]),
        prop::option::weighted(0.3, 0.01..4f32),
        any::<(bool, bool)>(),
    );
    let norm = (0..20usize, counts(10_000), epilogues, common()).prop_map(
        |(rows, hidden, (norm, eps, offset, scale, (wide, biased)), (dtype, strategy, tag))| {
            let call = AllReduceNorm::new(norm, rows, hidden.max(1), dtype)
                .weight_dtype(if wide { DType::Float32 } else { dtype })
                .weight_offset(offset)
                .out_scale(scale);
            Call::Norm { call: call.eps(eps).strategy(strategy).tag(tag), biased }
        },
    );
    let rows = prop_oneof![Just(1), 0..6usize];
    let exchange = (select(Pattern::ALL), rows, counts(10_000), any::<(bool, bool)>(), common())
        .prop_map(|(pattern, rows, count, (typed, auto), (dtype, _, tag))| {
            let dtype = Some(dtype).filter(|_| typed || pattern == Pattern::ReduceScatter);
            let strategy = if auto { Strategy::Auto } else { Strategy::OneShot };
            Call::Exchange(
                Exchange::new(pattern, count, dtype).rows(rows).strategy(strategy).tag(tag),
            )
        });
    prop_oneof![sum, norm, exchange]
}

fn cases(dtypes: &'static [DType]) -> impl Cases<Value = RandomCall> {
    let offsets = prop_oneof![
        Just([0; 7]),
        prop::array::uniform7(prop_oneof![2 => Just(0), 1 => 0..17usize])
    ];
    let placement =
        (offsets, any::<bool>()).prop_map(|(offsets, in_place)| Placement { offsets, in_place });
    (
        calls(dtypes),
        prop::array::uniform8(placement),
        prop::bool::weighted(0.3),
        any::<bool>(),
        any::<u64>(),
    )
        .prop_map(|(call, by_rank, registered, in_graph, seed)| RandomCall {
            call,
            by_rank,
            registered,
            in_graph,
            seed,
        })
}

fn prepare(ranks: &[Rank], random: &RandomCall) -> (bool, TestCase, Vec<Buffer<f32>>) {
    let case = TestCase::new(random.call, ranks.len(), random.seed, |rank| random.by_rank[rank]);
    let mut buffers = match random.registered {
        true => allocate(ranks, |rank| case.words(rank).len()),
        false => ranks.iter().map(|rank| case.load(rank)).collect(),
    };
    for (r, buffer) in buffers.iter_mut().enumerate() {
        buffer.write(&case.words(r), &ranks[r].stream).unwrap();
    }
    (random.in_graph, case, buffers)
}

fn any_sequence_of_calls_is_exact(kind: DeviceKind) {
    check_sequences(kind, 120, DType::ALL, None);
}

/// The strategies that take no codec come between, and share its staging.
fn any_sequence_is_exact_under_the_lossless_codec(kind: DeviceKind) {
    for pairwise in ["null", "0"] {
        let table =
            format!(r#""staged_above": 0, "lossless_above": 0, "pairwise_above": {pairwise}"#);
        check_sequences(kind, 40, &[DType::BFloat16], Some(&table));
    }
}

fn check_sequences(
    kind: DeviceKind,
    count: u32,
    dtypes: &'static [DType],
    thresholds: Option<&str>,
) {
    let sequences = (1..=8usize, 0..u64::MAX >> 4, prop::collection::vec(cases(dtypes), 1..10));
    for_any(count, sequences, |(world_size, seed, cases)| {
        let table = thresholds.map(|it| tuning_table(device(kind, 0).name(), world_size, it));
        let mut options = options_for(kind);
        options.tuning_table = table.as_ref().map(|it| it.path().into());
        let ranks = chaotic_group(kind, world_size, seed, &options);
        let prepared: Vec<_> = cases.iter().map(|random| prepare(&ranks, random)).collect();
        let mut segments = Vec::new();
        for calls in prepared.chunk_by(|a, b| a.0 == b.0) {
            for (r, rank) in ranks.iter().enumerate() {
                let enqueue = move || {
                    calls.iter().try_for_each(|(_, case, buffers)| case.enqueue(rank, &buffers[r]))
                };
                segments.push((
                    rank,
                    calls[0].0.then(|| rank.stream.capture(enqueue).unwrap()),
                    enqueue,
                ));
            }
        }
        for (rank, graph, enqueue) in &segments {
            // SAFETY: the buffers and the communicators live.
            graph
                .as_ref()
                .map_or_else(enqueue, |graph| unsafe { graph.launch(&rank.stream) })
                .unwrap();
        }
        for (_, case, buffers) in &prepared {
            ranks.iter().zip(buffers).for_each(|(rank, buffer)| case.check(rank, buffer).unwrap());
        }
    });
}
