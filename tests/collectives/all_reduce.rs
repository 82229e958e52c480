//! All-reduce gives the exact sum for every type, rank count, size and bit pattern.

use std::time::Duration;

use approx::abs_diff_eq;
use half::slice::HalfFloatSliceExt;
use trt_allreduce::{AllReduce, Buffer, DeviceKind, Element, Strategy, bf16, f16};

use crate::common::call_sequence::CallSequence;
use crate::common::foreign_memory::ForeignMemory;
use crate::common::group::*;

on_both_devices!(
    small_tensors_are_exact_on_every_rank_count,
    every_count_to_300_is_exact,
    large_tensors_stream_through_the_workspace,
    sizes_around_each_capacity_are_exact,
    #[ignore = "takes 9 GB: make test-long runs it"]
    a_tensor_may_have_over_2_to_the_31_elements,
    tensors_may_come_from_any_allocator,
    every_bit_pattern_survives,
    terms_are_added_in_rank_order,
    the_ring_gives_all_ranks_the_same_bits_within_its_error_bound,
    pointers_may_be_misaligned_and_differ_between_ranks,
    graphs_replay_among_eager_calls_of_other_sizes,
    groups_in_one_process_are_independent,
);
through_shm_too!(
    small_tensors_are_exact_on_every_rank_count,
    large_tensors_stream_through_the_workspace,
    sizes_around_each_capacity_are_exact,
    every_bit_pattern_survives,
    terms_are_added_in_rank_order,
    pointers_may_be_misaligned_and_differ_between_ranks,
    graphs_replay_among_eager_calls_of_other_sizes
);

fn small_tensors_are_exact_on_every_rank_count(kind: DeviceKind) {
    fn check<T: Element>(ranks: &[Rank]) {
        for count in [0, 1, 7, 8, 16, 33, 64, 300, 4104] {
            for strategy in EXACT {
                assert_exact(
                    ranks,
                    &random_inputs::<T>(ranks.len(), count, count as u64),
                    strategy,
                );
            }
        }
    }
    for world_size in 1..=8 {
        let ranks = group(kind, world_size);
        check::<f16>(&ranks);
        check::<bf16>(&ranks);
        check::<f32>(&ranks);
    }
}

fn every_count_to_300_is_exact(kind: DeviceKind) {
    for world_size in 1..=8 {
        let calls = (0..=300).flat_map(|count| CHOSEN.map(|strategy| (count, strategy)));
        CallSequence::<f16>::new(calls, world_size, 1).run(&group(kind, world_size), |_, _| {});
    }
}

/// A tensor that outgrows a buffer takes another round, so off-by-one errors lie at the buffers'
/// sizes. These are the whole workspace, a bank of the Lamport buffer, a rank's slots in that bank
/// under one-shot and two-shot, and the three rounds after which staging's banks are all in use.
fn sizes_around_each_capacity_are_exact(kind: DeviceKind) {
    let (workspace, ranks) = (options().workspace_bytes / size_of::<f32>(), group(kind, 2));
    for capacity in
        [workspace, workspace / 8, workspace / 16, workspace / 32, 3 * workspace / 8, 4 * workspace]
    {
        let counts = [capacity - 1, capacity, capacity + 1, 3 * capacity];
        let calls = counts.into_iter().flat_map(|count| CHOSEN.map(|strategy| (count, strategy)));
        CallSequence::<f32>::new(calls, 2, 2).run(&ranks, |_, _| {});
    }
}

/// The data repeats with a period that is no power of two, so an index truncated to 31 or 32 bits
/// reads a different value.
fn a_tensor_may_have_over_2_to_the_31_elements(kind: DeviceKind) {
    const COUNT: usize = (1 << 31) + 8;
    const PERIOD: usize = 8 * 2_000_003;
    let mut options = options_for(kind);
    options.workspace_bytes = 64 << 20;
    let ranks = group_with(kind, 2, &options);
    let inputs = random_inputs::<bf16>(2, PERIOD, 5);
    let sum = exact_sum(&inputs);
    let prepare = |(rank, input): (&Rank, &Vec<bf16>)| {
        let tensor = Buffer::<bf16>::zeroed(COUNT + 8, &rank.stream).unwrap();
        (Copier::new(rank), rank.buffer(input), rank.buffer(input), tensor)
    };
    let all: Vec<_> = ranks.iter().zip(&inputs).map(prepare).collect();
    let periods = || (0..COUNT).step_by(PERIOD).map(|start| (start, PERIOD.min(COUNT - start)));

    for strategy in CHOSEN {
        for (rank, (copier, period, _, tensor)) in ranks.iter().zip(&all) {
            for (start, count) in periods() {
                // SAFETY: within both buffers, which wait for their device when dropped.
                unsafe {
                    copier.copy::<bf16>(
                        period.as_ptr(),
                        tensor.as_ptr().byte_add(2 * start),
                        count,
                        &rank.stream,
                    )
                };
            }
            rank.stream.synchronize().unwrap();
        }
        for (rank, (.., tensor)) in ranks.iter().zip(&all) {
            let call = AllReduce::new(COUNT, bf16::DTYPE).strategy(strategy);
            rank.enqueue(call, (tensor, 0), (tensor, 0)).unwrap();
        }
        ranks.iter().for_each(|rank| rank.comm.synchronize(&rank.stream).unwrap());
        in_parallel(ranks.iter().zip(&all), |(rank, (copier, _, window, tensor))| {
            let mut got = vec![bf16::ZERO; PERIOD];
            for (start, count) in periods().chain([(COUNT, 8)]) {
                // SAFETY: as above.
                unsafe {
                    copier.copy::<bf16>(
                        tensor.as_ptr().byte_add(2 * start),
                        window.as_ptr(),
                        count,
                        &rank.stream,
                    )
                };
                window.read(&mut got, &rank.stream).unwrap();
                let wanted = if start == COUNT { &[bf16::ZERO; 8] } else { &sum[..count] };
                assert!(
                    got[..count].reinterpret_cast() == wanted.reinterpret_cast(),
                    "{strategy} from {start}"
                );
            }
        });
    }
}

fn tensors_may_come_from_any_allocator(kind: DeviceKind) {
    const COUNT: usize = 700_001;
    let ranks = group(kind, 3);
    let copiers: Vec<_> = ranks.iter().map(Copier::new).collect();
    let memories: Vec<_> =
        ranks.iter().map(|rank| ForeignMemory::of_each_kind(rank, 4 << 20)).collect();
    let middle = |r: usize, turn: usize| {
        memories[r][(turn + r) % memories[r].len()].address.wrapping_byte_add(4100 * r + 256)
    };
    for (turn, strategy) in EXACT.into_iter().enumerate() {
        let inputs = random_inputs::<f32>(3, COUNT, turn as u64);
        let buffers: Vec<_> =
            ranks.iter().zip(&inputs).map(|(rank, input)| rank.buffer(input)).collect();
        for (r, Rank { comm, stream }) in ranks.iter().enumerate() {
            let (input, output) = (middle(r, turn), middle(r, turn + 1));
            // SAFETY: within the allocations, which outlive the waits below.
            unsafe {
                copiers[r].copy::<f32>(buffers[r].as_ptr(), input, COUNT, stream);
                stream.synchronize().unwrap();
                comm.enqueue(
                    AllReduce::new(COUNT, f32::DTYPE).strategy(strategy),
                    input,
                    output,
                    stream.raw(),
                )
                .unwrap();
            }
        }
        for (r, rank) in ranks.iter().enumerate() {
            rank.stream.synchronize().unwrap();
            // SAFETY: as above.
            unsafe {
                copiers[r].copy::<f32>(
                    middle(r, turn + 1),
                    buffers[r].as_ptr(),
                    COUNT,
                    &rank.stream,
                )
            };
            assert_same(&rank.result(&buffers[r]), &exact_sum(&inputs), (strategy, r));
        }
    }
}

/// Two-shot goes through the Lamport buffer at the smaller sizes, and through staging at the
/// larger.
fn large_tensors_stream_through_the_workspace(kind: DeviceKind) {
    for (world_size, count) in
        [(2, 300_000), (2, 1_100_000), (3, 600_001), (4, 600_000), (5, 190_000), (8, 200_000)]
    {
        let ranks = group(kind, world_size);
        for strategy in [Strategy::OneShot, Strategy::TwoShot] {
            assert_exact(&ranks, &random_inputs::<f32>(world_size, count, 1), strategy);
        }
        assert_exact(&ranks, &random_inputs::<bf16>(world_size, 2 * count, 2), Strategy::Auto);
    }
}

fn every_bit_pattern_survives(kind: DeviceKind) {
    fn check<T: Element>(ranks: &[Rank], patterns: Vec<T>) {
        let negated = patterns.iter().map(|x| T::from_f32(-x.to_f32())).collect();
        let reversed = patterns.iter().rev().copied().collect();
        let negative_zeros = vec![T::from_f32(-0.0); patterns.len()];
        for other in [patterns.clone(), negated, reversed, negative_zeros] {
            for strategy in [Strategy::OneShot, Strategy::TwoShot, Strategy::Ring] {
                assert_exact(ranks, &[patterns.clone(), other.clone()], strategy);
            }
        }
    }
    let ranks = group(kind, 2);
    // Each pattern comes twice in a row, so that 0xffff makes a whole word of the sentinel.
    let halves = || (0..=u16::MAX).flat_map(|bits| [bits; 2]);
    check(&ranks, halves().map(f16::from_bits).collect());
    check(&ranks, halves().map(bf16::from_bits).collect());
    let words = [0, 1, 0x8000_0000, 0x8000_0001, 0x7f80_0000, 0xff80_0000, 0xffbf_ffff, u32::MAX];
    check(&ranks, words.map(f32::from_bits).into());
}

/// In float32, 1e8 + 1 is 1e8. So which of the ones survive depends on the order of addition.
fn terms_are_added_in_rank_order(kind: DeviceKind) {
    for (world_size, sum) in [(3, 0.0), (4, 1.0), (8, 1.0)] {
        let inputs: Vec<_> = [1e8f32, 1.0, -1e8, 1.0]
            .iter()
            .cycle()
            .take(world_size)
            .map(|&x| vec![x; 1000])
            .collect();
        for strategy in EXACT {
            assert_eq!(
                reduce(&group(kind, world_size), &inputs, strategy),
                vec![vec![sum; 1000]; world_size]
            );
        }
    }
}

/// The ring rounds at each of its N - 1 hops, so it has the usual error bound of a recursive sum.
fn the_ring_gives_all_ranks_the_same_bits_within_its_error_bound(kind: DeviceKind) {
    fn check<T: Element>(ranks: &[Rank], count: usize, unit_roundoff: f64) {
        let inputs = random_inputs::<T>(ranks.len(), count, 3);
        let outputs = reduce(ranks, &inputs, Strategy::Ring);
        outputs.iter().for_each(|output| assert_same(output, &outputs[0], "against rank 0"));
        let hops = ranks.len() as f64 - 1.0;
        for (i, got) in outputs[0].iter().enumerate() {
            let terms = inputs.iter().map(|input| f64::from(input[i].to_f32()));
            let bound = hops * unit_roundoff / (1.0 - hops * unit_roundoff)
                * terms.clone().map(f64::abs).sum::<f64>();
            assert!(
                abs_diff_eq!(f64::from(got.to_f32()), terms.sum::<f64>(), epsilon = bound),
                "element {i} of {count}"
            );
        }
    }
    for world_size in 1..=8 {
        let ranks = group(kind, world_size);
        for count in [0, 5, 4096, 70_001] {
            check::<f16>(&ranks, count, 2f64.powi(-11));
            check::<bf16>(&ranks, count, 2f64.powi(-8));
            check::<f32>(&ranks, count, 2f64.powi(-24));
        }
    }
}

/// Rank 0's tensors are aligned and its peers' are not. So they run different instantiations of the
/// kernel, which must speak one protocol.
fn pointers_may_be_misaligned_and_differ_between_ranks(kind: DeviceKind) {
    let ranks = group(kind, 5);
    let guard = f16::from_f32(-7.0);
    let padded =
        |offset: usize, values: &[f16]| [&vec![guard; offset], values, &[guard; 16]].concat();
    for (count, strategy) in
        [8, 1003, 400_000].into_iter().flat_map(|count| EXACT.map(|s| (count, s)))
    {
        for in_place in [false, true] {
            let inputs = random_inputs::<f16>(5, count, 4);
            let at = |r: usize| (r, if in_place { r } else { 3 * r });
            let sources: Vec<_> =
                (0..5).map(|r| ranks[r].buffer(&padded(at(r).0, &inputs[r]))).collect();
            let apart: Vec<_> =
                (0..5).map(|r| ranks[r].buffer(&padded(at(r).1, &vec![f16::NAN; count]))).collect();
            let targets = if in_place { &sources } else { &apart };
            let call = AllReduce::new(count, f16::DTYPE).strategy(strategy);
            (0..5).for_each(|r| {
                ranks[r].enqueue(call, (&sources[r], at(r).0), (&targets[r], at(r).1)).unwrap()
            });
            let sum = exact_sum(&inputs);
            (0..5).for_each(|r| {
                assert_same(&ranks[r].result(&targets[r]), &padded(at(r).1, &sum), (call, r))
            });
        }
    }
}

fn graphs_replay_among_eager_calls_of_other_sizes(kind: DeviceKind) {
    let ranks = group(kind, 3);
    for calls in 1..=3 {
        let mut tensors: Vec<_> =
            ranks.iter().map(|rank| Buffer::<f32>::zeroed(2000, &rank.stream).unwrap()).collect();
        let capture = |(rank, tensor): (&Rank, &mut Buffer<f32>)| {
            let each = |&strategy: &Strategy| {
                rank.comm.all_reduce_in_place(tensor, strategy, &rank.stream)
            };
            rank.stream.capture(|| EXACT[..calls].iter().try_for_each(each)).unwrap()
        };
        let graphs: Vec<_> = ranks.iter().zip(&mut tensors).map(capture).collect();
        for replay in 0..100 {
            let inputs = random_inputs::<f32>(3, 2000, replay);
            (0..3).for_each(|r| tensors[r].write(&inputs[r], &ranks[r].stream).unwrap());
            for (order, r) in (0..3).map(|i| (i + replay as usize) % 3).enumerate() {
                std::thread::sleep(Duration::from_millis(u64::from(order == 2)));
                // SAFETY: the tensors and the communicators live.
                unsafe { graphs[r].launch(&ranks[r].stream) }.unwrap();
            }
            let sum = (1..calls).fold(exact_sum(&inputs), |sum, _| exact_sum(&vec![sum; 3]));
            (0..3).for_each(|r| assert_same(&ranks[r].result(&tensors[r]), &sum, (calls, replay)));
            assert_exact(
                &ranks,
                &random_inputs::<f16>(3, 1 << (replay % 14), replay),
                Strategy::TwoShot,
            );
        }
    }
}

fn groups_in_one_process_are_independent(kind: DeviceKind) {
    let (pair, trio) = (group(kind, 2), group(kind, 3));
    assert_exact(&pair, &random_inputs::<f32>(2, 100, 1), Strategy::Auto);
    assert_exact(&trio, &random_inputs::<f32>(3, 200, 2), Strategy::Auto);
    pair[0].comm.abort();
    drop(pair);
    assert_exact(&trio, &random_inputs::<f32>(3, 300, 3), Strategy::Auto);
}
