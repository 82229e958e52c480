//! The command on a real GPU, with and without real TensorRT. docs/testing.md says how to run these.

mod common;

use std::path::PathBuf;
use std::process::Command;
use std::sync::MutexGuard;

use common::group::in_parallel;
use common::process::*;
use common::{Need, gpu, skip};
use trt_allreduce::{Communicator, Device, Options};

/// A private MPS daemon, so that processes on one GPU run side by side.
struct Mps {
    folder: tempfile::TempDir,
    _alone: MutexGuard<'static, ()>,
}

impl Mps {
    fn start() -> Option<Self> {
        let alone = gpu()?;
        installed("nvidia-cuda-mps-control", Need::Gpu).then(|| {
            let mps = Self { folder: tempfile::tempdir().unwrap(), _alone: alone };
            mps.run(&mut command("nvidia-cuda-mps-control", "-d")).exits(0);
            mps
        })
    }

    /// The short deadline ends a stall long before anything would have to be killed.
    fn run(&self, command: &mut Command) -> Ended {
        let folder = self.folder.path();
        command.env("CUDA_MPS_PIPE_DIRECTORY", folder).env("CUDA_MPS_LOG_DIRECTORY", folder);
        // MPS has too few hardware queues to give that many to each process.
        command.env_remove("CUDA_DEVICE_MAX_CONNECTIONS");
        let ended = run(command.env("TRTAR_TIMEOUT", "10"));
        print!("{}", ended.stdout);
        ended
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        self.run(Command::new("sh").args(["-c", "echo quit | nvidia-cuda-mps-control"]));
    }
}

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
    // The most ranks come first, since each builds one of the six plans.
    for ranks in [8, 4, 3] {
        assert_real_engine(mps.run(&mut chain(&format!("--ranks {ranks} -r 256,256000,10"))), 4, 2);
    }
    assert_real_engine(mps.run(&mut chain("--ranks 2")), 6, 2);
    assert_real_engine(mps.run(&mut chain("--ranks 4 --in-process -r 256,256000,10")), 4, 2);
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
    let plan = common::plans::save(&common::plans::direct_all_reduce(2));
    for memory in ["", "--registered"] {
        let args = format!("chain --json --driver tensorrt -r 256,2560000,100 {memory} --plan");
        let rows = mps.run(command(&program, &args).arg(plan.path())).all_right(3 * 2);
        assert!(
            rows.iter().all(|row| row["layers"] == 1000 && row["strategy"] == "plan"),
            "{rows:?}"
        );
    }
}

/// As `mpirun trtexec --dynamicPlugins=...` does it: TensorRT loads the library, and nothing is bound.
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

/// The plans are those of a single node.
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

fn soak_under_mps(calls: u64) {
    let Some(mps) = Mps::start() else { return };
    for ranks in [2, 3, 8] {
        let mut soak = cli(&format!(
            "soak --device cuda --json --ranks {ranks} --seed {ranks} --calls {calls}"
        ));
        let row = &mps.run(&mut soak).all_right(1)[0];
        assert!(
            row["calls"] == calls && row["direct_calls"].as_u64().unwrap() > calls / 50,
            "{row}"
        );
        // In the long run, a leak of one byte a call would be more.
        for growth in ["host_growth_bytes", "device_growth_bytes"] {
            assert!(row[growth].as_i64().unwrap() < 8 << 20, "{row}");
        }
    }
    mps.run(&mut cli("soak --device cuda --ranks 2 --inject")).exits(1).says("FAILED in batch 0");
}

#[test]
fn a_short_soak_is_right() {
    soak_under_mps(200_000);
}

#[test]
#[ignore = "takes minutes: make test-long runs it"]
fn ten_million_mixed_calls_are_right_in_flat_memory() {
    soak_under_mps(10_000_000);
}

#[test]
fn the_doctor_passes_a_gpu_named_by_its_uuid() {
    let Some(_alone) = gpu() else { return };
    let device = format!("{:?}", Device::cuda(0).unwrap());
    let uuid = device.rsplit('(').next().unwrap().trim_end_matches(')');
    let ended = run(cli("doctor --device cuda").env("CUDA_VISIBLE_DEVICES", uuid)).exits(0);
    print!("{}", ended.says(uuid).says("200 calls right").stdout);
}

#[test]
fn the_v3_vtables_pass_the_chain_in_every_type() {
    let Some(mps) = Mps::start() else { return };
    let chain =
        |args| cli(&format!("chain --device cuda --json --driver v3 -t fp16,bf16,fp32 {args}"));
    mps.run(&mut chain("--ranks 2")).all_right(3 * 3 * 6 * 2);
    for args in
        ["--ranks 3 -r 256,256000,10", "--ranks 4 -r 256,256000,10", "--ranks 8 -r 256,256000,10"]
    {
        mps.run(&mut chain(args)).all_right(3 * 3 * 4 * 2);
    }
}

#[test]
fn time_sliced_ranks_shrink_the_chain_and_pass() {
    let Some(_alone) = gpu() else { return };
    let mut chain = cli("chain --device cuda --json --driver v3 --ranks 2 --layers 10");
    run(chain.env("CUDA_VISIBLE_DEVICES", "0"))
        .says("sizes cut")
        .says("time slices")
        .all_right(3 * 3 * 2);
}

#[test]
fn memcheck_is_clean() {
    let Some(_alone) = gpu() else { return };
    if installed("compute-sanitizer", Need::Gpu) {
        // The sizes reach the one-pass, looping, staged and direct kernels, whole and ragged.
        let chain = cli(
            "chain --device cuda --driver v3 --ranks 2 --layers 3 --registered -r 1001,2300000,48",
        );
        let flags = "--tool memcheck --target-processes all --error-exitcode 9";
        run(&mut wrapped("compute-sanitizer", flags, &chain))
            .exits(0)
            .says("# all right")
            .says("ERROR SUMMARY: 0 errors");
    }
}

#[test]
fn the_current_context_is_left_as_found() {
    use cudarc::driver::result::{ctx, device, primary_ctx};
    let Some(_alone) = gpu() else { return };
    let use_a_communicator =
        |device: Device| drop(Communicator::new_all(&[device], &Options::default()).unwrap());

    use_a_communicator(Device::cuda(0).unwrap());
    assert_eq!(ctx::get_current().unwrap(), None);

    // SAFETY: GPU 0 exists, and its context is never released.
    let own = unsafe { primary_ctx::retain(device::get(0).unwrap()) }.unwrap();
    // SAFETY: as above.
    unsafe { ctx::set_current(own) }.unwrap();
    use_a_communicator(Device::current_cuda().unwrap());
    assert_eq!(ctx::get_current().unwrap(), Some(own));
    ctx::synchronize().expect("the context is still alive");
}
