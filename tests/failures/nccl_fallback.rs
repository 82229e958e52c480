//! Groups that fall back to NCCL, because they span nodes or can share no memory.
//!
//! The `gpu::` test uses the real NCCL, which is told that each process is a host. The others use a
//! fake driver and a fake NCCL, or the host device, so they cover everything but NCCL itself.

use std::process::Command;

use trt_allreduce::{AllReduce, DType, DeviceKind, ErrorKind, Strategy, UniqueId};

use crate::common::group::*;
use crate::common::native::{has_real_nccl, with_fakes};
use crate::common::process::*;
use crate::common::rank_process::{Order, Place, RankProcess, Reply};

on_both_devices!(two_nodes_of_two_ranks);

fn join(processes: &[RankProcess], address: Option<String>, seconds: f64) -> Vec<Reply> {
    let id = UniqueId::new().unwrap();
    let id = address.map_or(id, |address| id.at(&address).unwrap());
    for (rank, process) in processes.iter().enumerate() {
        process
            .order(Order::Drop)
            .order(Order::Join(Place::new(id, rank, processes.len(), seconds)))
            .order(Order::UsesNccl);
    }
    processes
        .iter()
        .map(|process| [(); 3].map(|()| process.reply()))
        .map(|[_, joined, uses_nccl]| {
            assert_eq!(joined, Reply::Done);
            uses_nccl
        })
        .collect()
}

fn all(processes: &[RankProcess], order: impl Fn() -> Order) {
    processes.iter().for_each(|process| _ = process.order(order()));
    processes.iter().for_each(RankProcess::done);
}

/// Several scenarios share this test, because NCCL takes seconds to start in each process.
fn two_nodes_of_two_ranks(kind: DeviceKind) {
    let real = kind == DeviceKind::Cuda;
    if real && !has_real_nccl() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let processes = RankProcess::start_with(4, |rank, mut command| {
        on_two_nodes(&mut command, rank);
        if !real {
            with_fakes(&mut command, "").env("FAKE_NCCL_FOLDER", folder.path());
        }
        command
    });

    assert_eq!(join(&processes, Some(free_address()), 40.0), [const { Reply::Is(true) }; 4]);
    all(&processes, || Order::Reduce(1));
    all(&processes, || Order::OtherCollectives);
    if real {
        all(&processes, || Order::Replay(2));
    }

    for node in processes.chunks(2) {
        assert_eq!(join(node, Some(free_address()), 40.0), [const { Reply::Is(false) }; 2]);
        all(node, || Order::ReduceThroughNccl(3));
        if real {
            all(node, || Order::Reduce(4));
        }
    }

    // Rank 1 of this pair never calls. A graph replay runs none of our host code, and must time out
    // all the same.
    let apart = &processes[1..3];
    join(apart, Some(free_address()), 4.0);
    let (error, _) =
        apart[0].order(if real { Order::Replay(5) } else { Order::Reduce(5) }).failure();
    assert_error(
        error.clone(),
        ErrorKind::Timeout,
        "NCCL call 0 (all-reduce of 8 float16, oneshot, tag 0)",
    );
    assert_eq!(apart[0].order(Order::Reduce(6)).failure().0, error);
    let (told, _) = apart[1].order(Order::Reduce(6)).failure();
    assert_error(told, ErrorKind::PeerFailed, "rank 0 failed: NCCL call 0");
    join(apart, Some(free_address()), 40.0);
    all(apart, || Order::Reduce(7));
}

fn soak_on_fakes(flaw: &str, folder: &tempfile::TempDir) -> Command {
    let mut soak = cli("soak --device cuda --calls 1 --seed 2 --max-bytes 128K");
    with_fakes(&mut soak, flaw).env("FAKE_NCCL_FOLDER", folder.path());
    soak
}

/// The fake GPUs run no kernels, so every soak fails its check. What counts is what it says first.
#[test]
fn gpus_that_can_share_no_memory_use_nccl_only_if_allowed_and_say_so_once() {
    let folder = tempfile::tempdir().unwrap();
    for flaw in ["isolated no-pin", "lossy no-pin"] {
        run(&mut soak_on_fakes(flaw, &folder)).exits(1).says("set the option allow_inexact");
        let ended = run(soak_on_fakes(flaw, &folder).env("TRTAR_ALLOW_INEXACT", "1"))
            .says("FAILED in batch 0");
        assert_eq!(ended.stderr.matches("hands every call to NCCL").count(), 1, "{ended:?}");
    }
}

#[test]
fn nccl_that_never_starts_is_aborted_at_the_deadline() {
    let folder = tempfile::tempdir().unwrap();
    let mut soak = soak_on_fakes("isolated no-pin", &folder);
    soak.envs([("TRTAR_ALLOW_INEXACT", "1"), ("FAKE_NCCL_STALLS", "1"), ("TRTAR_TIMEOUT", "2")]);
    let ended = run(&mut soak).exits(1).says("NCCL did not start within 2s");
    assert!(!ended.stderr.contains("fake_nccl.c"), "{ended:?}");
}

#[test]
fn a_job_across_hosts_needs_the_option_and_a_gpu() {
    for (allowed, cause) in
        [("0", "set the option allow_inexact"), ("1", "NCCL runs only on a GPU")]
    {
        let address = free_address();
        in_parallel(0..4, |rank| {
            let mut soak = cli("soak --device host");
            as_rank_across_hosts(&mut soak, rank, &address).env("TRTAR_ALLOW_INEXACT", allowed);
            run(&mut soak).exits(1).says("rank 0 is on node0, and rank 2 on node1").says(cause);
        });
    }
}

#[test]
fn a_job_with_an_address_on_one_node_uses_our_kernels() {
    let address = free_address();
    in_parallel(0..4, |rank| {
        let mut soak = cli("soak --device host --calls 100");
        run(as_rank_across_hosts(&mut soak, rank, &address).env("TRTAR_HOST", "one")).exits(0);
    });
}

#[test]
fn the_nccl_strategy_is_refused_on_the_host_device() {
    in_parallel(&group(DeviceKind::Host, 2), |rank| {
        let (call, tensor) =
            (AllReduce::new(1, DType::Float32).strategy(Strategy::Nccl), rank.buffer(&[1f32]));
        assert_error(
            rank.enqueue(call, (&tensor, 0), (&tensor, 0)).unwrap_err(),
            ErrorKind::Unavailable,
            "only on a GPU",
        );
    });
}
