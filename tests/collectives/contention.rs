//! A call makes progress while it competes for the device with its peers' calls and with other
//! kernels.

use std::time::Duration;

use trt_allreduce::{
    AllReduce, AllReduceNorm, DType, DeviceKind, Norm, Options, Result, Strategy, Stream, f16,
};

use crate::common::call_sequence::CallSequence;
use crate::common::group::*;
use crate::common::process::{cli, run};
use crate::common::test_case::{Call, Placement, TestCase};
use crate::common::user_kernel::UserKernel;

on_both_devices!(
    eight_ranks_finish_at_the_largest_grid,
    a_fresh_process_needs_no_warm_up;
    gpu: a_late_rank_finds_room_behind_its_peers_long_calls,
    a_late_rank_finds_room_among_blocks_of_two_widths,
    a_late_rank_finds_room_when_a_capture_lies_between_two_calls,
    a_late_rank_finds_room_when_a_call_follows_a_replay,
    a_late_rank_finds_room_within_a_replay,
    a_late_ranks_own_kernel_runs_beside_its_waiting_peers,
);

/// The tests' usual workspace has room for too few blocks to cover the GPU.
fn group_with_large_workspace(kind: DeviceKind, ranks: usize, mut options: Options) -> Vec<Rank> {
    options.workspace_bytes = 64 << 20;
    group_with(kind, ranks, &options)
}

/// Blocks spin while they wait for their peers, so ranks that share a GPU deadlock unless all their
/// grids fit on it together. On a GPU this also runs beside a kernel that holds most of it.
fn eight_ranks_finish_at_the_largest_grid(kind: DeviceKind) {
    let ranks = group_with_large_workspace(kind, 8, options_for(kind));
    let large = if kind == DeviceKind::Cuda { 1 << 21 } else { 1 << 19 };
    let calls = [large, 16_384, large / 8]
        .into_iter()
        .flat_map(|count| CHOSEN.map(|strategy| (count, strategy)));
    let calls: Vec<_> = calls.collect();
    let sequence = CallSequence::<f16>::new((0..18).map(|index| calls[index * 4 % 9]), 8, 1);
    sequence.run(&ranks, |_, _| {});
    if kind == DeviceKind::Cuda {
        let (kernel, stream) = (UserKernel::load(0), Stream::new(ranks[0].comm.device()).unwrap());
        sequence.run(&ranks, |rank, index| {
            if rank == 0 && index % 6 == 0 {
                kernel.occupy_gpu(Duration::from_millis(100), &stream);
            }
        });
    }
}

/// While rank 1 is late, its peers wait in a short call with a long one queued behind it. If
/// dependent launch let the long calls' blocks fill the shared GPU, rank 1 could never start.
fn a_late_rank_finds_room_behind_its_peers_long_calls(kind: DeviceKind) {
    for world_size in [2, 3, 4, 8] {
        let ranks = group_with_large_workspace(kind, world_size, within(1.0));
        let (one, two) = (Strategy::OneShot, Strategy::TwoShot);
        let seconds = [(1_200_000, two), (1_200_001, two), (300_000, one), (8000, one)];
        let firsts = [8, 961, 4096, 131_072 / world_size.pow(2) * 4].repeat(4);
        let pairs =
            firsts.into_iter().flat_map(|first| seconds.map(|second| [(first, one), second]));
        CallSequence::<f32>::new(pairs.flatten(), world_size, 1).run(&ranks, |rank, index| {
            if rank == 1 && index % 2 == 0 {
                std::thread::sleep(Duration::from_millis(3));
            }
        });
    }
}

/// Many short rows put a narrow block on every multiprocessor, and a long row needs a whole one.
fn narrow_and_wide() -> [TestCase; 2] {
    [(166, 24), (1, 4631)].map(|(rows, hidden)| {
        let call = AllReduceNorm::new(Norm::Rms, rows, hidden, DType::BFloat16);
        TestCase::new(Call::Norm { call, biased: false }, 2, 1, |_| Placement::default())
    })
}

/// Rank 0 enqueues both calls before rank 1 enqueues either. `enqueue` is given a function that makes
/// the first call or the second. What it returns is kept until the calls have ended.
fn with_a_late_rank<T>(
    ranks: &[Rank],
    enqueue: impl Fn(&Rank, &dyn Fn(usize) -> Result<()>) -> Result<T>,
) {
    let [narrow, wide] = narrow_and_wide();
    for cases in [[&narrow, &wide], [&wide, &narrow]] {
        // This leaves the second call's block width as the last that the communicator has seen. If it
        // then misses the first call, as it does a replay, it launches the second with PDL.
        cases[1].run(ranks);
        let loaded: Vec<_> = ranks.iter().map(|rank| cases.map(|it| it.load(rank))).collect();
        let mut kept = Vec::new();
        for (rank, tensors) in ranks.iter().zip(&loaded) {
            let call = |which: usize| cases[which].enqueue(rank, &tensors[which]);
            kept.push(enqueue(rank, &call).unwrap());
            std::thread::sleep(Duration::from_millis(20));
        }
        for (rank, tensors) in ranks.iter().zip(&loaded) {
            cases.iter().zip(tensors).for_each(|(case, it)| case.check(rank, it).unwrap());
        }
    }
}

fn a_late_rank_finds_room_among_blocks_of_two_widths(kind: DeviceKind) {
    let ranks = group_with_large_workspace(kind, 2, within(1.0));
    with_a_late_rank(&ranks, |_, call| (0..2).try_for_each(call));
}

/// A captured call does not run, so the eager calls on either side of it are neighbours on the GPU.
/// The capture is on a stream of its own, as PyTorch's are.
fn a_late_rank_finds_room_when_a_capture_lies_between_two_calls(kind: DeviceKind) {
    let ranks = group_with_large_workspace(kind, 2, within(1.0));
    let side = Stream::new(ranks[0].comm.device()).unwrap();
    let tensor = ranks[0].buffer(&vec![0f32; 1 << 21]);
    let (long, at) = (AllReduce::new(tensor.len(), DType::Float32), tensor.as_ptr());
    with_a_late_rank(&ranks, |Rank { comm, .. }, call| {
        call(0)?;
        // SAFETY: the graph is never launched.
        let unused = side.capture(|| unsafe { comm.enqueue(long, at, at, side.raw()) })?;
        call(1).map(|()| unused)
    });
}

/// The communicator does not see a replay, so this relies on CUDA overlapping no graph with the
/// kernel behind it.
fn a_late_rank_finds_room_when_a_call_follows_a_replay(kind: DeviceKind) {
    let ranks = group_with_large_workspace(kind, 2, within(1.0));
    with_a_late_rank(&ranks, |Rank { stream, .. }, call| {
        let graph = stream.capture(|| call(0))?;
        // SAFETY: the tensors and the communicator live until the calls have been checked.
        unsafe { graph.launch(stream) }?;
        call(1).map(|()| graph)
    });
}

fn a_late_rank_finds_room_within_a_replay(kind: DeviceKind) {
    let ranks = group_with_large_workspace(kind, 2, within(1.0));
    with_a_late_rank(&ranks, |Rank { stream, .. }, call| {
        let graph = stream.capture(|| (0..2).try_for_each(call))?;
        // SAFETY: as above.
        unsafe { graph.launch(stream) }.map(|()| graph)
    });
}

/// The waiting ranks have blocks on every multiprocessor, and a multiprocessor changes its
/// shared-memory carve-out only when idle. The late rank's own kernel must still be able to run,
/// whatever carve-out it needs.
fn a_late_ranks_own_kernel_runs_beside_its_waiting_peers(kind: DeviceKind) {
    for world_size in [3, 8] {
        let ranks = group_with_large_workspace(kind, world_size, within(1.0));
        let kernel = UserKernel::load(0);
        let counts = [12_800, 128_000, 256_000, 1 << 21].repeat(3);
        let calls = counts.into_iter().flat_map(|count| CHOSEN.map(|strategy| (count, strategy)));
        let sequence = CallSequence::<f32>::new(calls, world_size, 1);
        for shared_bytes in [0, 32 << 10] {
            sequence.run(&ranks, |rank, _| {
                if rank == 1 {
                    std::thread::sleep(Duration::from_millis(3));
                    kernel.launch_empty(shared_bytes, &ranks[rank].stream);
                }
            });
        }
    }
}

/// Loading a kernel lazily waits for the kernels that are running. With all ranks in one process,
/// it would wait for a peer that is spinning on this rank, so set-up must load every kernel.
fn a_fresh_process_needs_no_warm_up(kind: DeviceKind) {
    let mut soak = cli(&format!(
        "soak --device {kind} --in-process --ranks 3 --calls 1000 --timeout 10 --json"
    ));
    run(soak.env("CUDA_MODULE_LOADING", "LAZY")).all_right(1);
}
