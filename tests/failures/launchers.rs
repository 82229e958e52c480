//! Ranks find each other, or say why they cannot: under real launchers, in Kubernetes pods, beside
//! another job or its leftovers, and short of file descriptors.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use crate::common::group::in_parallel;
use crate::common::native::{compile_against_library, root};
use crate::common::process::*;
use crate::common::{Need, skip};

/// The variables that a Kubernetes operator sets in a pod, describing a job of one rank. A launcher
/// inside the pod must take precedence over them.
const POD: [(&str, &str); 4] =
    [("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500")];

/// `examples/sum.c`, which prints its rank, the group's size, and how many sums are wrong.
fn example() -> Command {
    static PROGRAM: LazyLock<PathBuf> =
        LazyLock::new(|| compile_against_library("../../examples/sum.c", "sum", &[]));
    command(&*PROGRAM, "")
}

/// Runs `before` and then `inner` in a shell. The closing `exit` keeps the shell from using `exec`,
/// so `inner` has a wrapper script for its parent.
fn in_script(before: &str, inner: &Command) -> Command {
    let mut shell = command("sh", "-c");
    shell.arg(format!("{before} \"$@\"; exit $?")).arg("sh");
    shell.arg(inner.get_program()).args(inner.get_args());
    shell
}

fn mpich(flags: &str, inner: &Command) -> Option<Command> {
    let mpiexec = root().join(".tools/mpich/bin/mpiexec");
    if !mpiexec.exists() {
        skip(Need::Tools, "needs MPICH");
        return None;
    }
    let flags = format!("-launcher fork -hosts 127.0.0.1 -iface lo {flags}");
    Some(wrapped(mpiexec.to_str().unwrap(), &flags, inner))
}

#[track_caller]
fn assert_sums_of(ranks: usize, job: &mut Command) {
    let ended = run(job).exits(0);
    assert_eq!(ended.stdout.matches(&format!("of {ranks}: 0 wrong")).count(), ranks, "{ended:?}");
}

#[test]
fn open_mpi_wins_over_a_pods_variables() {
    if installed("mpirun", Need::Tools) {
        for rank in [example(), in_script("", &example())] {
            assert_sums_of(3, mpirun(3, &rank).envs(POD));
        }
    }
}

#[test]
fn torchruns_variables_win_inside_open_mpi() {
    let each = format!(
        "export WORLD_SIZE=2 MASTER_PORT={} TORCHELASTIC_RUN_ID=none; RANK=0 \"$@\" & RANK=1",
        free_port()
    );
    if installed("mpirun", Need::Tools) {
        assert_sums_of(2, &mut mpirun(1, &in_script(&each, &example())));
    }
}

#[test]
fn mpich_ranks_meet_with_or_without_wrapper_scripts_and_in_a_pod() {
    let nested = in_script("", &in_script("", &example()));
    for rank in [example(), in_script("", &example()), nested] {
        let Some(mut job) = mpich("-n 3", &rank) else { return };
        assert_sums_of(3, &mut job);
        assert_sums_of(3, job.envs(POD));
    }
}

#[test]
fn two_mpich_jobs_keep_apart() {
    let jobs = [2, 3].map(|ranks| Some((ranks, mpich(&format!("-n {ranks}"), &example())?)));
    in_parallel(jobs.into_iter().flatten(), |(ranks, mut job)| assert_sums_of(ranks, &mut job));
}

#[test]
fn mpich_that_hides_the_world_size_is_refused() {
    if let Some(mut job) = mpich("-pmi-port -n 2", &example()) {
        let ended = run(job.envs(POD)).says("drop its flag -pmi-port");
        assert!(ended.code != Some(0) && !ended.stdout.contains("0 wrong"), "{ended:?}");
    }
}

#[test]
fn a_rank_left_from_an_earlier_launch_is_named_and_sums_with_nobody() {
    for (left, has_launcher) in [(0, false), (1, false), (0, true), (1, true)] {
        let port = free_port();
        let rank = |rank: usize| {
            let place = format!("RANK={rank} WORLD_SIZE=2 MASTER_PORT={port} TRTAR_TIMEOUT=5");
            let run_id = if has_launcher { "TORCHELASTIC_RUN_ID=none" } else { "" };
            wrapped("env", &format!("{place} {run_id}"), &example())
        };
        let leftover = rank(left).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(Duration::from_secs(1));
        // The new rank that the leftover is waiting for starts first, so that the two meet.
        let ended = in_parallel([(1 - left, 0), (left, 200)], |(number, delay)| {
            std::thread::sleep(Duration::from_millis(delay));
            run(&mut in_script("", &rank(number)))
        });
        let named = format!("process {}", leftover.id());
        let old = leftover.wait_with_output().unwrap();
        assert!(!old.status.success() && old.stdout.is_empty(), "{old:?}");
        for (number, ended) in ended.into_iter().enumerate() {
            // Under a launcher, the leftover is found out at once, because it is older than the
            // launcher. It has then exited before the new rank of its own number starts, and that
            // rank meets nobody.
            let has_met_it = number == 0 || !has_launcher;
            ended.exits(1).says(if has_met_it { &named } else { "did not join" });
        }
    }
}

#[test]
fn a_lack_of_descriptors_is_named() {
    let job = cli("soak --device host --in-process --ranks 4 --timeout 6");
    let ended = run(&mut in_script("ulimit -n 8;", &job)).exits(1).says("ulimit -n");
    assert!(!ended.stderr.contains("did not join"), "{ended:?}");
}

#[test]
fn a_tuning_table_that_is_named_and_missing_gets_a_warning() {
    let soak = |table| run(cli("soak --device host --calls 1").env("TRTAR_TUNING", table)).exits(0);
    soak("/nonexistent/node.json").says("/nonexistent/node.json does not exist");
    assert!(!soak("").stderr.contains("tuning"));
}
