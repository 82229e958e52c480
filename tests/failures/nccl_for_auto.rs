//! Groups that have our kernels, and a tuning table that hands their long all-reduces to NCCL.
//!
//! The `gpu::` tests use the real NCCL, which is told that each process is a host. The others
//! use the fakes, whose GPUs sum nothing, so there a right sum shows that NCCL took the call.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use tempfile::{NamedTempFile, TempDir};
use trt_allreduce::{DeviceKind, ErrorKind, UniqueId};

use crate::common::group::*;
use crate::common::native::{has_real_nccl, with_fakes};
use crate::common::process::*;
use crate::common::rank_process::{Order, Place, RankProcess, Reply};
use crate::common::run_on;

on_both_devices!(
    only_long_calls_of_an_inexact_group_go_to_nccl_and_a_mismatch_is_an_error,
    a_group_without_allow_inexact_ignores_the_threshold;
    gpu: tune_times_nccl_too,
);

const THRESHOLD: &str = r#""nccl_above": 8192"#;
/// Counts of float16 at the threshold, and just above it.
const SHORT: usize = 4096;
const LONG: usize = 4097;

struct Job {
    processes: Vec<RankProcess>,
    table: NamedTempFile,
    /// Holds each rank's stderr, and the fake NCCL's files.
    folder: TempDir,
}

impl Job {
    /// Three ranks, since with two NCCL's sum rounds only once, as ours does.
    fn start(kind: DeviceKind, adapt: impl Fn(usize, &mut Command)) -> Self {
        let (real, folder) = (kind == DeviceKind::Cuda, tempfile::tempdir().unwrap());
        let card = if real { device(kind, 0).name().to_owned() } else { "G".into() };
        let processes = RankProcess::start_with(3, |rank, mut command| {
            on_two_nodes(&mut command, rank).env("TRTAR_HOST", "one");
            if !real {
                with_fakes(&mut command, "").env("FAKE_NCCL_FOLDER", folder.path());
                command.envs([("CUDA_VISIBLE_DEVICES", "0,1,2"), ("FAKE_DRIVER_CALLS", "1")]);
                command.stderr(File::create(folder.path().join(rank.to_string())).unwrap());
            }
            adapt(rank, &mut command);
            command
        });
        Self { processes, table: tuning_table(&card, 3, THRESHOLD), folder }
    }

    fn join(&self, seconds: f64) {
        let id = UniqueId::new().unwrap();
        let place = |rank| Place::new(id, rank, 3, seconds).tuned(self.table.path());
        self.all(|_| Order::Drop, Reply::Done);
        self.all(|rank| Order::Join(place(rank)), Reply::Done);
        self.all(|_| Order::UsesNccl, Reply::Is(false));
    }

    #[track_caller]
    fn all(&self, order: impl Fn(usize) -> Order, wanted: Reply) {
        self.processes.iter().enumerate().for_each(|(rank, it)| _ = it.order(order(rank)));
        for process in &self.processes {
            assert_eq!(process.reply(), wanted);
        }
    }

    fn stderr(&self, rank: usize) -> String {
        std::fs::read_to_string(self.folder.path().join(rank.to_string())).unwrap()
    }
}

fn sum(count: usize) -> Order {
    Order::IsExact { count, integers: false, in_graph: false }
}

fn only_long_calls_of_an_inexact_group_go_to_nccl_and_a_mismatch_is_an_error(kind: DeviceKind) {
    let real = kind == DeviceKind::Cuda;
    if real && !has_real_nccl() {
        return;
    }
    // The real NCCL rounds at each hop, so its sum of fractions is not the exact one.
    let (by_kernels, by_nccl) = (Reply::Is(real), Reply::Is(!real));
    let job = Job::start(kind, |_, _| ());
    job.join(40.0);
    // The group's first call can be captured only if set-up has started NCCL.
    job.all(|_| Order::IsExact { count: LONG, integers: true, in_graph: real }, Reply::Is(true));
    job.all(|_| sum(SHORT), by_kernels);
    job.all(|_| sum(LONG), by_nccl);
    job.all(|_| Order::Calls, Reply::Count(3));
    job.all(|_| Order::OtherCollectives, Reply::Done);
    job.all(|_| Order::Calls, Reply::Count(3 + 6 + u64::from(real)));

    // Across the threshold, and then above it, where NCCL alone would not notice.
    for odd_one in [SHORT, LONG + 1] {
        job.join(40.0);
        for (process, count) in job.processes.iter().zip([LONG, odd_one, LONG]) {
            process.order(sum(count));
        }
        for (error, after) in job.processes.iter().map(RankProcess::failure) {
            assert!(error.to_string().contains("ranks disagree on the count"), "{error}");
            assert!(matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::PeerFailed));
            assert!(after < Duration::from_secs(20), "{after:?}");
        }
    }
}

fn a_group_without_allow_inexact_ignores_the_threshold(kind: DeviceKind) {
    let real = kind == DeviceKind::Cuda;
    let job = Job::start(kind, |_, command| _ = command.env("TRTAR_ALLOW_INEXACT", "0"));
    job.join(40.0);
    job.all(|_| sum(LONG), Reply::Is(real));
    let files = std::fs::read_dir(&job.folder).unwrap().count();
    assert!(real || files == job.processes.len(), "NCCL has been started");
}

#[test]
fn all_keep_our_kernels_if_nccl_fails_on_one_rank() {
    run_on(DeviceKind::Host, |kind| {
        for (flaw, seconds) in [("FAKE_NCCL_STALLS", 5.0), ("FAKE_NCCL_CANNOT_CONNECT", 40.0)] {
            let job = Job::start(kind, |rank, command| {
                command.envs((rank == 1).then_some((flaw, "1")));
            });
            job.join(seconds);
            job.all(|_| sum(LONG), Reply::Is(false));
            job.all(|_| Order::Calls, Reply::Count(1));
        }
    });
}

/// The third of the fake GPUs is across PCIe from the others. This call has work for 50 workers,
/// and 5 fill that link.
#[test]
fn a_long_call_that_stays_on_our_kernels_takes_the_grid_of_its_link() {
    run_on(DeviceKind::Host, |kind| {
        let job = Job::start(kind, |_, command| _ = command.env("TRTAR_ALLOW_INEXACT", "0"));
        job.join(40.0);
        job.all(|_| sum(2400 << 10), Reply::Is(false));
        let log = job.stderr(0);
        assert!(log.ends_with("a call of 6 blocks of 1024\n"), "{log}");
    });
}

#[test]
fn a_group_that_cannot_have_nccl_warns_once_and_only_if_it_would_use_it() {
    let table = tuning_table("host", 2, THRESHOLD);
    for (allowed, warnings) in [("1", 1), ("0", 0)] {
        let mut bench = cli("bench all-reduce --device host --json -b 16K -e 16K");
        let ended =
            run(bench.env("TRTAR_TUNING", table.path()).env("TRTAR_ALLOW_INEXACT", allowed));
        let warning = "keeps them on its own kernels: NCCL runs only on a GPU";
        assert_eq!(ended.stderr.matches(warning).count(), warnings, "{ended:?}");
        ended.all_right(2);
    }
}

#[test]
fn tune_goes_on_without_nccl_and_saves_no_threshold_for_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuning.json");
    let mut tune = cli("tune --device host --json -e 4K -o");
    let ended = run(tune.arg(&path).env("TRTAR_ALLOW_INEXACT", "1"));
    ended.says("NCCL is not timed: NCCL runs only on a GPU").all_right(8);
    assert!(!std::fs::read_to_string(path).unwrap().contains("nccl"));
}

fn tune_times_nccl_too(_: DeviceKind) {
    if !has_real_nccl() {
        return;
    }
    let (folder, id) = (tempfile::tempdir().unwrap(), UniqueId::new().unwrap().to_string());
    let mut ended = in_parallel(0..2, |rank| {
        let mut tune = cli("tune --device cuda --json -e 4K -o");
        tune.arg(folder.path().join("tuning.json")).env("TRTAR_RANK", rank.to_string());
        run(on_two_nodes(&mut tune, rank)
            .envs([("TRTAR_WORLD_SIZE", "2"), ("TRTAR_UNIQUE_ID", &id)]))
    });
    ended.pop().unwrap().exits(0);
    assert_eq!(ended.remove(0).all_right(9)[8]["strategy"], "nccl");
}
