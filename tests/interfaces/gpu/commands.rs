//! `soak`, `doctor` and `chain` on a GPU, without TensorRT.

use trt_allreduce::Device;

use super::Mps;
use crate::common::group::tuning_table;
use crate::common::process::*;
use crate::common::{Need, gpu};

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
        // Over the long soak's ten million calls, a leak of one byte a call would exceed this.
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

/// The table gives the codecs most calls, where by default they would get few of a batch.
#[test]
fn a_soak_of_the_codecs_is_right() {
    let Some(mps) = Mps::start() else { return };
    let thresholds = r#""lossless_above": 100, "int8_above": 1000"#;
    let table = tuning_table(Device::cuda(0).unwrap().name(), 3, thresholds);
    for (codec, inexact, counter) in [("auto", "0", "lossless_calls"), ("int8", "1", "int8_calls")]
    {
        let args =
            format!("soak --device cuda --json --transport shm --ranks 3 --compression {codec}");
        let mut soak = cli(&args);
        soak.env("TRTAR_TUNING", table.path()).env("TRTAR_ALLOW_INEXACT", inexact);
        let row = &mps.run(&mut soak).all_right(1)[0];
        assert!(row[counter].as_u64().unwrap() > 20_000, "{row}");
    }
}

#[test]
fn a_short_soak_is_right_through_shm() {
    let Some(mps) = Mps::start() else { return };
    for ranks in [2, 3, 8] {
        let args =
            format!("soak --device cuda --json --transport shm --ranks {ranks} --calls 20000");
        assert_eq!(mps.run(&mut cli(&args)).all_right(1)[0]["transport"], "shm");
    }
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
        // These sizes run the one-pass, looping, staged and direct kernels, on tensors that are
        // whole packets and on ones that are not.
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
