//! Ranks in processes of their own: killed, stopped, restarted, and in namespaces.
//!
//! An error must come within a second of its deadline, which a busy neighbour could prevent. So
//! these tests are a program of their own, as Cargo runs one at a time, and they take turns in it.

#[macro_use]
mod common;

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::{Mutex, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use common::group::*;
use common::process::{cli, command, installed, wrapped};
use common::rank_process::{Order, Phase, Place, RankProcess, Reply};
use common::{Need, fuzz, skip};
use rustix::process::Signal;
use trt_allreduce::{DeviceKind, ErrorKind, UniqueId};
use wait_timeout::ChildExt;

on_both_devices!(
    survivors_name_a_rank_that_is_killed_or_stopped,
    a_crashed_job_restarts_beside_another,
    ranks_may_have_namespaces_of_their_own,
);
through_shm_too!(
    survivors_name_a_rank_that_is_killed_or_stopped,
    ranks_may_have_namespaces_of_their_own
);

const DEADLINE: Duration = Duration::from_millis(1500);
const PHASES: [Phase; 4] = [Phase::SetUp, Phase::Calls, Phase::Replays, Phase::Teardown];

/// Held by each test for as long as it runs.
static ALONE: Mutex<()> = Mutex::new(());

fn join_and_reduce(processes: &[RankProcess], id: UniqueId, seed: u64) {
    for (rank, process) in processes.iter().enumerate() {
        process
            .order(Order::Join(Place::new(id, rank, processes.len(), 30.0)))
            .order(Order::Reduce(seed));
    }
    processes.iter().for_each(|process| (0..2).for_each(|_| process.done()));
}

/// Kills or stops one of three ranks in each trial. Both survivors must name it in time, and then
/// be able to form a new group. They are timed from the start of the phase that fails, which is no
/// later than the first call that the lost rank missed.
fn lose_ranks(trials: usize) {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut random, mut slowest) = (fastrand::Rng::with_seed(fuzz::seed()), Duration::ZERO);
    for trial in 0..trials {
        let (signal, phase) = ([Signal::KILL, Signal::STOP][trial % 2], PHASES[trial / 2 % 4]);
        let (mut processes, id, victim) =
            (RankProcess::start(3), UniqueId::new().unwrap(), random.usize(..3));
        for (rank, process) in processes.iter().enumerate() {
            process.order(Order::Cycle(Place::new(id, rank, 3, DEADLINE.as_secs_f64())));
        }
        for awaited in [Phase::Teardown, phase] {
            while processes[victim].reply() != Reply::Entered(awaited) {}
        }
        let most = 1 << random.u32(..15);
        sleep(Duration::from_micros(random.u64(..most)));
        let lost = processes.remove(victim);
        lost.signal(signal);

        for (error, after) in processes.iter().map(RankProcess::failure) {
            let case =
                format!("{signal:?} of rank {victim} in {phase:?}: after {after:?}, {error}");
            assert!(blamed(&error.to_string()).contains(&victim), "{case}");
            assert!(after < DEADLINE + Duration::from_secs(1), "{case}");
            slowest = slowest.max(after);
        }
        drop(lost);
        join_and_reduce(&processes, UniqueId::new().unwrap(), 2);
    }
    println!(
        "{trials} ranks lost; with a deadline of {DEADLINE:?}, the slowest error took {slowest:?}"
    );
}

/// The ranks that an error message reports as silent or gone.
fn blamed(message: &str) -> Vec<usize> {
    let charges = [" stayed silent", " did not join", " did not answer", " left the group"];
    let Some((before, _)) = charges.iter().find_map(|charge| message.split_once(charge)) else {
        return Vec::new();
    };
    let ranks = before.rsplit("rank").next().unwrap().trim_start_matches('s');
    ranks.split(',').filter_map(|rank| rank.trim().parse().ok()).collect()
}

fn survivors_name_a_rank_that_is_killed_or_stopped(kind: DeviceKind) {
    lose_ranks(if kind == DeviceKind::Cuda { 10 } else { 8 });
}

/// Both ranks are stopped for two deadlines while rank 0 waits for rank 1, in set-up and then in a
/// call. Time spent stopped must not count. A GPU would keep running the call, so this test is for
/// the host device only.
fn suspend_a_job(_: DeviceKind) {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let (processes, id) = (RankProcess::start(2), UniqueId::new().unwrap());
    let join = |rank| Order::Join(Place::new(id, rank, 2, DEADLINE.as_secs_f64()));
    for [first, second] in [[join(0), join(1)], [Order::Reduce(1), Order::Reduce(1)]] {
        processes[0].order(first);
        sleep(DEADLINE / 5);
        processes.iter().for_each(|process| process.signal(Signal::STOP));
        sleep(2 * DEADLINE);
        processes.iter().for_each(|process| process.signal(Signal::CONT));
        sleep(DEADLINE / 4);
        processes[1].order(second);
        processes.iter().for_each(RankProcess::done);
    }
}

mod on_host {
    #[test]
    fn a_job_that_is_suspended_and_resumed_blames_nobody() {
        super::common::run_on(super::DeviceKind::Host, super::suspend_a_job);
    }

    #[test]
    #[ignore = "takes minutes: make test-long runs it"]
    fn survivors_name_each_of_a_hundred_lost_ranks() {
        super::common::run_on(super::DeviceKind::Host, |_| super::lose_ranks(100));
    }
}

fn a_crashed_job_restarts_beside_another(_: DeviceKind) {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut processes, ids) = (RankProcess::start(5), [(); 3].map(|()| UniqueId::new().unwrap()));
    let crashed = processes.pop().unwrap();
    crashed.order(Order::Join(Place::new(ids[0], 0, 2, 30.0)));
    sleep(Duration::from_millis(200));

    let (error, _) = processes[0].order(Order::Join(Place::new(ids[2], 1, 2, 0.3))).failure();
    assert_error(error, ErrorKind::Timeout, "rank 0 did not join");
    drop(crashed);
    in_parallel(processes.chunks_mut(2).zip(ids).zip(0..), |((job, id), seed)| {
        join_and_reduce(job, id, seed)
    });
}

/// As in separate containers, each rank is process 1, and shares only a folder with the other.
fn ranks_may_have_namespaces_of_their_own(kind: DeviceKind) {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let user = if rustix::process::geteuid().is_root() { "" } else { "--map-current-user" };
    // The CUDA driver looks its process up in /proc, which must therefore match the namespace.
    let proc = if kind == DeviceKind::Cuda { "--mount-proc" } else { "" };
    let flags = format!("{user} {proc} --pid --ipc --net --fork --kill-child");
    if !installed("unshare", Need::Namespaces) {
        return;
    }
    if !command("unshare", &format!("{flags} true")).output().unwrap().status.success() {
        return skip(Need::Namespaces, "needs the right to make namespaces");
    }
    let folder = tempfile::tempdir().unwrap();
    let processes = RankProcess::start_with(2, |_, mut test| {
        wrapped("unshare", &flags, test.env("TRTAR_SOCKET_DIR", folder.path()))
    });
    join_and_reduce(&processes, UniqueId::new().unwrap(), 1);
}

/// Starts three ranks, and returns while they are running a chain that has many seconds to go.
fn running_chain() -> Vec<Child> {
    let id = UniqueId::new().unwrap().to_string();
    let start = |rank: usize| {
        let mut chain = cli("chain --device host --timeout 3 --strategy ring -r 1,65536,2");
        chain.envs([
            ("TRTAR_RANK", &*rank.to_string()),
            ("TRTAR_WORLD_SIZE", "3"),
            ("TRTAR_UNIQUE_ID", &id),
        ]);
        chain.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut ranks: Vec<_> = (0..3).map(start).collect();
    let mut lines = BufReader::new(ranks[0].stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().trim_start().starts_with("ring")));
    sleep(Duration::from_millis(100));
    ranks
}

/// Waits for the rank to exit with status 1, and returns what it wrote to stderr.
fn error_output(rank: &mut Child) -> String {
    let status = rank.wait_timeout(Duration::from_secs(60)).unwrap();
    rank.kill().unwrap();
    let stderr = std::io::read_to_string(rank.stderr.take().unwrap()).unwrap();
    assert_eq!(status.and_then(|status| status.code()), Some(1), "{stderr}");
    stderr
}

#[test]
fn the_chain_command_names_a_rank_killed_mid_run() {
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let mut ranks = running_chain();
    ranks[1].kill().and_then(|()| ranks[1].wait()).unwrap();
    for stderr in [0, 2].map(|survivor| error_output(&mut ranks[survivor])) {
        assert!(
            stderr.contains("rank 1 stayed silent") || stderr.contains("rank 1 left"),
            "{stderr}"
        );
    }
}
