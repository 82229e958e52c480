//! The plugin in engines that a full TensorRT builds and runs.

use std::path::PathBuf;
use std::process::Command;

use super::Mps;
use crate::common::group::in_parallel;
use crate::common::process::*;
use crate::common::{Need, skip};

/// A program of the bundle that was built for the TensorRT on this machine.
fn for_tensorrt(name: &str) -> Option<PathBuf> {
    let path = Some(artifact(&format!("tensorrt/{name}"))).filter(|path| path.exists());
    if path.is_none() {
        skip(Need::TensorRt, "needs a bundle built with TensorRT's headers");
    }
    path
}

#[track_caller]
fn assert_real_engine(ended: Ended, sizes: usize, types: usize) {
    for row in ended.all_right(3 * types * sizes * 2) {
        assert!(
            row["layers"] == 1000 && row["driver"].as_str().unwrap().starts_with("TensorRT"),
            "{row}"
        );
    }
}

#[test]
fn a_real_engine_of_a_thousand_layers_is_right() {
    let Some(mps) = Mps::start() else { return };
    let Some(program) = for_tensorrt("trt-allreduce") else { return };
    let chain = |args: &str| {
        command(&program, &format!("chain --json --driver tensorrt -t float16,float32 {args}"))
    };
    // The largest group goes first. Its ranks build the six engines in parallel, and the later runs
    // find them in the cache.
    for ranks in [8, 4, 3] {
        assert_real_engine(mps.run(&mut chain(&format!("--ranks {ranks} -r 256,256000,10"))), 4, 2);
    }
    assert_real_engine(mps.run(&mut chain("--ranks 2")), 6, 2);
    assert_real_engine(mps.run(&mut chain("--ranks 4 --in-process -r 256,256000,10")), 4, 2);
    for ranks in [2, 3] {
        let through_shm = format!("--ranks {ranks} --transport shm -r 256,256000,10");
        assert_real_engine(mps.run(&mut chain(&through_shm)).says("(shm)"), 4, 2);
    }
    if installed("mpirun", Need::Gpu) {
        assert_real_engine(mps.run(&mut mpirun(4, &chain("-r 256,256000,10"))), 4, 2);
    }
    let registered =
        mps.run(&mut chain("--ranks 4 --registered --strategy twoshot -r 256,2560000,100"));
    assert!(
        registered
            .all_right(2 * 3 * 2)
            .iter()
            .all(|row| row["direct_layers"].as_u64().unwrap() >= 998)
    );
}

#[test]
fn a_real_engine_of_a_thousand_plan_driven_layers_is_right() {
    let Some(mps) = Mps::start() else { return };
    let Some(program) = for_tensorrt("trt-allreduce") else { return };
    let plan = crate::common::plans::save(&crate::common::plans::direct_all_reduce(2));
    for memory in ["", "--registered"] {
        let args = format!("chain --json --driver tensorrt -r 256,2560000,100 {memory} --plan");
        let rows = mps.run(command(&program, &args).arg(plan.path())).all_right(3 * 2);
        assert!(
            rows.iter().all(|row| row["layers"] == 1000 && row["strategy"] == "plan"),
            "{rows:?}"
        );
    }
}

/// As with `mpirun trtexec --dynamicPlugins=...`, TensorRT loads the library and the program binds
/// no communicator. The plugin has to make one from the launcher's variables.
#[test]
fn a_real_engine_needs_no_code_under_a_launcher() {
    let Some(mps) = Mps::start() else { return };
    let Some(program) = for_tensorrt("launched_engine") else { return };
    let mut user = Command::new(program);
    user.arg(artifact("tensorrt/libtrt_allreduce.so"));
    if installed("mpirun", Need::Gpu) {
        let ended = mps.run(&mut mpirun(3, &user)).exits(0);
        assert_eq!(ended.stdout.matches("sum 6").count(), 3, "{ended:?}");
    }
    mps.run(user.arg("for-eight")).exits(1).says("built").says("no communicator for group \"tp\"");
}

#[test]
fn two_branches_of_a_real_engine_give_the_sum_or_an_error() {
    let Some(mps) = Mps::start() else { return };
    let Some(program) = for_tensorrt("launched_engine") else { return };
    let launch = |variant| {
        let mut user = Command::new(&program);
        user.arg(artifact("tensorrt/libtrt_allreduce.so")).arg(variant);
        let ended = mps.run(&mut mpirun(2, &user)).exits(0);
        assert_eq!(ended.stdout.matches("branches: ").count(), 2, "{ended:?}");
        (ended.stdout.matches("branches: the sums").count(), ended)
    };
    if installed("mpirun", Need::Gpu) {
        let (sums, ended) = launch("branches-in-order");
        assert_eq!(sums, 2, "on one stream nothing may fail: {ended:?}");
        // A rank may hear only of its peer's abort, but then that peer names the cause.
        let (sums, ended) = launch("branches");
        let causes = ["ran two calls at once", "ranks disagree on the tag"];
        assert!(sums == 2 || causes.iter().any(|it| ended.stderr.contains(it)), "{ended:?}");
    }
}

/// The engines are the same as on a single node, since an engine holds no transport.
#[test]
fn a_real_engine_runs_on_two_nodes_through_nccl() {
    let Some(mps) = Mps::start() else { return };
    let Some(program) = for_tensorrt("trt-allreduce") else { return };
    let address = free_address();
    let ended = in_parallel(0..4, |rank| {
        let args = "chain --json --driver tensorrt --layers 20 --strategy oneshot,nccl -r 256,25600,10 --timeout 40";
        mps.run(as_rank_across_hosts(&mut command(&program, args), rank, &address)).exits(0)
    });
    ended.into_iter().next().unwrap().says("every call is handed to NCCL").all_right(2 * 3 * 2);
}
