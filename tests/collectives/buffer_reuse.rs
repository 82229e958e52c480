//! Every call reuses the workspace of the calls before it. That must be safe however far the ranks
//! and their blocks drift apart.

use std::thread::sleep;
use std::time::{Duration, Instant};

use trt_allreduce::{AllReduce, DeviceKind, Element, Stream, f16};

use crate::common::call_sequence::CallSequence;
use crate::common::group::*;
use crate::common::rank_process::{Order, RankProcess, short_sequence};
use crate::common::user_kernel::UserKernel;

on_both_devices!(
    many_tiny_calls_outrun_a_rank_that_pauses,
    a_fast_rank_may_overwrite_its_input,
    any_call_may_follow_any_two,
    #[ignore = "takes minutes: make test-long runs it"]
    any_call_may_follow_any_two_of_a_million_elements;
    gpu: another_process_causes_no_false_timeout,
);
through_shm_too!(any_call_may_follow_any_two);

fn many_tiny_calls_outrun_a_rank_that_pauses(kind: DeviceKind) {
    let calls = (0..100_000).map(|index| (1 + index % 11, CHOSEN[index % 7 % 3]));
    CallSequence::<f16>::new(calls, 2, 1).run(&group(kind, 2), |rank, index| {
        let mut random = fastrand::Rng::with_seed(index as u64);
        if rank == 1 && random.u32(..500) == 0 {
            sleep(Duration::from_micros(random.u64(..5000)));
        }
    });
}

/// Rank 0 overwrites its input right after its call. In a direct call the peers read that input
/// themselves, so the call must not end before they have.
fn a_fast_rank_may_overwrite_its_input(kind: DeviceKind) {
    const COUNT: usize = 20_000;
    let ranks = chaotic_group(kind, 3, 1, &options_for(kind));
    let (copier, nans) = (Copier::new(&ranks[0]), ranks[0].buffer(&vec![f32::NAN; COUNT]));
    let outputs = allocate::<f32>(&ranks, |_| COUNT);
    let plain = ranks.iter().map(|rank| rank.buffer(&vec![0f32; COUNT])).collect();
    for mut tensors in [plain, allocate::<f32>(&ranks, |_| COUNT)] {
        for (turn, strategy) in EXACT.into_iter().cycle().take(30).enumerate() {
            let inputs = random_inputs::<f32>(3, COUNT, turn as u64);
            (0..3).for_each(|r| tensors[r].write(&inputs[r], &ranks[r].stream).unwrap());
            let call = AllReduce::new(COUNT, f32::DTYPE).strategy(strategy);
            for (r, rank) in ranks.iter().enumerate() {
                rank.enqueue(call, (&tensors[r], 0), (&outputs[r], 0)).unwrap();
                if r == 0 {
                    // SAFETY: both hold that many, and wait for their device when dropped.
                    unsafe {
                        copier.copy::<f32>(nans.as_ptr(), tensors[0].as_ptr(), COUNT, &rank.stream)
                    };
                }
            }
            (0..3).for_each(|r| {
                assert_same(&ranks[r].result(&outputs[r]), &exact_sum(&inputs), (call, r))
            });
        }
    }
    assert_eq!(ranks[0].comm.call_counts(&ranks[0].stream).unwrap().direct, 10);
}

/// A de Bruijn sequence over `0..kinds`: every ordered triple occurs in it once.
fn every_triple(kinds: usize) -> Vec<usize> {
    let (mut sequence, mut seen) = (vec![0; 3], std::collections::HashSet::from([[0; 3]]));
    while let [.., a, b] = sequence[..]
        && let Some(next) = (0..kinds).rev().find(|&c| seen.insert([a, b, c]))
    {
        sequence.push(next);
    }
    assert_eq!(seen.len(), kinds.pow(3));
    sequence
}

/// Banks alternate, so a call shares its bank with the call two before it. This runs every triple
/// of strategies and sizes. Chaos delays blocks on the host device, and on a GPU another kernel
/// does, by holding most of the multiprocessors.
fn run_every_triple(kind: DeviceKind, large: usize) {
    let ranks = chaotic_group(kind, 2, 2, &options_for(kind));
    let competitor = (kind == DeviceKind::Cuda)
        .then(|| (UserKernel::load(0), Stream::new(ranks[0].comm.device()).unwrap()));
    let calls: Vec<_> = every_triple(9)
        .iter()
        .map(|which| ([8, 4104, large][which / 3], CHOSEN[which % 3]))
        .collect();
    for start in (0..calls.len()).step_by(100) {
        let segment = calls[start..].iter().copied().take(102);
        CallSequence::<f16>::new(segment, 2, start as u64).run(&ranks, |rank, index| {
            if let Some((kernel, stream)) =
                competitor.as_ref().filter(|_| rank == 0 && index % 5 == 0)
            {
                kernel.occupy_gpu(Duration::from_micros(50), stream);
            }
        });
    }
}

fn any_call_may_follow_any_two(kind: DeviceKind) {
    run_every_triple(kind, 70_000);
}

fn any_call_may_follow_any_two_of_a_million_elements(kind: DeviceKind) {
    run_every_triple(kind, 1 << 20);
}

fn another_process_causes_no_false_timeout(kind: DeviceKind) {
    let ranks = group_with(kind, 3, &within(1.0));
    let other = RankProcess::start(1);
    other[0].order(Order::OccupyGpu).done();
    let start = Instant::now();
    for seed in (0..).take_while(|_| start.elapsed() < Duration::from_secs(2)) {
        short_sequence(3, seed).run(&ranks, |_, _| {});
    }
}
