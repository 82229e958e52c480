//! On registered memory, calls work directly on the peers' tensors. They must give the same results,
//! and fall back to the workspace when any rank's tensors are not registered.

use trt_allreduce::{
    AllReduce, AllReduceNorm, Buffer, DType, DeviceKind, Element, Exchange, Norm, Pattern,
    Strategy, f16,
};

use crate::common::group::*;
use crate::common::test_case::{Call, Placement, TestCase};

on_both_devices!(
    offsets_may_differ_between_ranks,
    one_unregistered_rank_makes_all_use_the_workspace,
    auto_goes_direct_only_for_large_tensors,
    fused_calls_go_direct_where_every_rank_has_whole_packets,
    exchanges_go_direct_where_every_rank_has_whole_packets,
    a_failed_allocation_can_be_tried_again,
    memory_is_reused_and_may_outlive_its_group,
);

/// Runs and checks one call, and returns whether it ran directly. `offsets(rank)` gives the start
/// of the input and of the output within that rank's buffer.
fn runs_directly(
    ranks: &[Rank],
    buffers: &mut [Buffer<f16>],
    (count, strategy): (usize, Strategy),
    offsets: impl Fn(usize) -> (usize, usize),
) -> bool {
    let inputs = random_inputs::<f16>(ranks.len(), count, count as u64);
    let counts = |rank: &Rank| rank.comm.call_counts(&rank.stream).unwrap();
    let before = counts(&ranks[0]);
    let mut contents: Vec<_> =
        buffers.iter().map(|buffer| vec![f16::from_f32(-7.0); buffer.len()]).collect();
    for (r, rank) in ranks.iter().enumerate() {
        contents[r][offsets(r).0..][..count].copy_from_slice(&inputs[r]);
        buffers[r].write(&contents[r], &rank.stream).unwrap();
    }
    let call = AllReduce::new(count, f16::DTYPE).strategy(strategy);
    for (r, rank) in ranks.iter().enumerate() {
        rank.enqueue(call, (&buffers[r], offsets(r).0), (&buffers[r], offsets(r).1)).unwrap();
    }
    for (r, rank) in ranks.iter().enumerate() {
        contents[r][offsets(r).1..][..count].copy_from_slice(&exact_sum(&inputs));
        assert_same(&rank.result(&buffers[r]), &contents[r], (call, r));
    }
    let after = counts(&ranks[0]);
    assert!(ranks.iter().all(|rank| counts(rank) == after) && after.total == before.total + 1);
    after.direct > before.direct
}

fn offsets_may_differ_between_ranks(kind: DeviceKind) {
    for world_size in [2, 3, 8] {
        let ranks = group(kind, world_size);
        let mut buffers = allocate::<f16>(&ranks, |rank| 90_000 + 100 * rank);
        for count in [1, 8, 1001, 40_000] {
            // Offsets of 8 elements keep the tensors 16-byte aligned, and offsets of 1 do not.
            for unit in [8, 1] {
                let call = (count, Strategy::TwoShot);
                assert!(runs_directly(&ranks, &mut buffers, call, |r| (r * unit, r * unit)));
                assert!(runs_directly(&ranks, &mut buffers, call, |r| (
                    r * unit,
                    48_000 + 3 * r * unit
                )));
            }
        }
    }
}

fn one_unregistered_rank_makes_all_use_the_workspace(kind: DeviceKind) {
    let ranks = group(kind, 5);
    let mut buffers = allocate::<f16>(&ranks, |_| 400_000);
    let registered =
        std::mem::replace(&mut buffers[3], Buffer::zeroed(400_000, &ranks[3].stream).unwrap());
    for count in [8, 4096, 400_000] {
        assert!(!runs_directly(&ranks, &mut buffers, (count, Strategy::TwoShot), |_| (0, 0)));
    }
    buffers[3] = registered;
    assert!(runs_directly(&ranks, &mut buffers, (400_000, Strategy::TwoShot), |_| (0, 0)));
}

fn auto_goes_direct_only_for_large_tensors(kind: DeviceKind) {
    let ranks = group(kind, 2);
    let mut buffers = allocate::<f16>(&ranks, |_| 4_200_000);
    assert!(!runs_directly(&ranks, &mut buffers, (4096, Strategy::Auto), |_| (0, 0)));
    assert!(runs_directly(&ranks, &mut buffers, (4_200_000, Strategy::Auto), |_| (0, 0)));
}

fn fused_calls_go_direct_where_every_rank_has_whole_packets(kind: DeviceKind) {
    for world_size in [2, 3, 8] {
        let ranks = group(kind, world_size);
        // The offsets are rank 1's, of its input and of its weight.
        for (norm, rows, hidden, scale, [input, weight], is_direct) in [
            (Norm::Rms, 1, 4096, None, [0, 0], true),
            (Norm::Layer, 301, 1032, None, [8, 0], true),
            (Norm::Layer, 3, 32_768, Some(0.5), [0, 8], true),
            (Norm::Layer, 3, 768, None, [0, 1], false),
            (Norm::Rms, 37, 768, None, [1, 0], false),
            (Norm::Rms, 37, 767, None, [0, 0], false),
        ] {
            let call = AllReduceNorm::new(norm, rows, hidden, DType::Float16).out_scale(scale);
            let call = Call::Norm { call: call.strategy(Strategy::TwoShot), biased: true };
            let case = TestCase::new(call, world_size, 1, |rank| Placement {
                offsets: if rank == 1 { [input, 0, weight, 0, 0, 0, 0] } else { [0; 7] },
                in_place: rank % 2 == 0,
            });
            assert_eq!(case_runs_directly(&ranks, &case), is_direct, "{call:?}");
        }
    }
}

/// Runs and checks it on registered memory.
fn case_runs_directly(ranks: &[Rank], case: &TestCase) -> bool {
    let direct_calls = |rank: &Rank| rank.comm.call_counts(&rank.stream).unwrap().direct;
    let mut memory = allocate(ranks, |rank| case.words(rank).len());
    for (r, rank) in ranks.iter().enumerate() {
        memory[r].write(&case.words(r), &rank.stream).unwrap();
    }
    let before = direct_calls(&ranks[0]);
    ranks.iter().zip(&memory).for_each(|(rank, it)| case.enqueue(rank, it).unwrap());
    ranks.iter().zip(&memory).for_each(|(rank, it)| case.check(rank, it).unwrap());
    let after = direct_calls(&ranks[0]);
    assert!(ranks.iter().all(|rank| direct_calls(rank) == after));
    after > before
}

/// The table puts the longer calls in the staged kernel, and the shorter in the Lamport one.
fn exchanges_go_direct_where_every_rank_has_whole_packets(kind: DeviceKind) {
    for world_size in [2, 3, 8] {
        let thresholds = r#""direct_above": 0, "staged_above": 10000"#;
        let table = tuning_table(device(kind, 0).name(), world_size, thresholds);
        let mut options = options_for(kind);
        options.tuning_table = Some(table.path().into());
        let ranks = chaotic_group(kind, world_size, 1, &options);
        // The offset is rank 1's, of its input.
        for (rows, count, offset, is_direct) in [
            (1, 8, 0, true),
            (1, 20_008, 8, true),
            (37, 24, 0, true),
            (3, 4096, 0, true),
            (1, 20_008, 1, false),
            (3, 64, 1, false),
            (3, 63, 0, false),
            (0, 8, 0, false),
        ] {
            for &pattern in Pattern::ALL {
                let call = Call::Exchange(Exchange::new(pattern, count, DType::Float16).rows(rows));
                let case = TestCase::new(call, world_size, 1, |rank| Placement {
                    offsets: [if rank == 1 { offset } else { 0 }, 0, 0, 0, 0, 0, 0],
                    in_place: rank % 2 == 0,
                });
                assert_eq!(case_runs_directly(&ranks, &case), is_direct, "{call:?}");
            }
        }
    }
}

fn a_failed_allocation_can_be_tried_again(kind: DeviceKind) {
    let ranks = group(kind, 3);
    std::thread::scope(|scope| {
        for Rank { comm, stream } in &ranks {
            scope.spawn(|| {
                let error = comm
                    .allocate::<f16>(if comm.rank() == 1 { 1 << 50 } else { 8 }, stream)
                    .err()
                    .unwrap();
                assert!(comm.rank() == 1 || error.to_string().contains("rank 1 failed"), "{error}");
            });
        }
    });
    assert!(runs_directly(
        &ranks,
        &mut allocate::<f16>(&ranks, |_| 8),
        (8, Strategy::TwoShot),
        |_| (0, 0)
    ));
}

/// It makes more allocations than a group may hold at once, so it fails unless freed ones are
/// reused.
fn memory_is_reused_and_may_outlive_its_group(kind: DeviceKind) {
    let ranks = group(kind, 2);
    let mut first = allocate::<f16>(&ranks, |_| 64);
    (0..1100).for_each(|_| drop(allocate::<f16>(&ranks, |_| 64)));
    assert!(runs_directly(&ranks, &mut first, (64, Strategy::TwoShot), |_| (0, 0)));
    let sum = ranks[0].result(&first[0]);
    let streams: Vec<_> = ranks.into_iter().map(|rank| rank.stream).collect();
    assert_eq!(first[0].to_vec(&streams[0]).unwrap(), sum);
}
