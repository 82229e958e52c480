//! `trt-allreduce chain` on the host device.

use crate::common::Need;
use crate::common::process::*;

const SHORT: &str = "chain --device host --json --layers 20 --range 1,3000,60";

#[test]
fn a_thousand_layers_pass_across_processes() {
    let rows = run(&mut cli("chain --device host --json"))
        .says("sizes cut")
        .says("vtables")
        .all_right(3 * 3 * 2);
    assert!(
        rows.iter()
            .all(|row| row["layers"] == 1000 && row["ranks"] == 2 && row["device"] == "host")
    );
    let counts: Vec<_> = rows.iter().step_by(2).take(3).map(|row| &row["count"]).collect();
    assert_eq!(counts, [256, 2560, 25600]);
}

#[test]
fn every_type_passes_on_odd_and_full_groups() {
    for ranks in [1, 3, 8] {
        run(&mut cli(&format!("{SHORT} --ranks {ranks} -t half,bf16,FP32")))
            .all_right(3 * 3 * 3 * 2);
    }
}

#[test]
fn ranks_may_share_a_process_and_use_the_older_interface() {
    let rows =
        run(&mut cli(&format!("{SHORT} --ranks 4 --in-process --driver v2"))).all_right(3 * 3 * 2);
    assert_eq!(rows[0]["driver"], "IPluginV2DynamicExt vtables");
}

#[test]
fn inner_layers_run_directly_on_registered_memory() {
    for (flag, direct) in [("--registered", 18), ("", 0)] {
        let rows = run(&mut cli(&format!("{SHORT} --ranks 3 --strategy two-shot {flag}")))
            .all_right(3 * 2);
        assert!(rows.iter().all(|row| row["direct_layers"] == direct), "{rows:?}");
    }
}

#[test]
fn each_injected_fault_fails_the_check() {
    for fault in ["skip", "drop", "stale"] {
        for layer in [1, 500, 1000] {
            let args = format!(
                "chain --device host --json --strategy oneshot -r 256,256,2 --inject {fault}:{layer}"
            );
            let rows = run(&mut cli(&args)).exits(1).says("FAILED").json();
            assert_eq!(rows.len(), 2);
            // The two ranks have 512 elements in all, of which about one in 31 is right by chance.
            assert!(
                rows.iter().all(|row| row["wrong"].as_u64().unwrap() > 400),
                "{fault}:{layer}: {rows:?}"
            );
        }
    }
}

#[test]
fn joins_mpirun_by_its_variables() {
    if installed("mpirun", Need::Tools) {
        assert_eq!(run(&mut mpirun(3, &cli(SHORT))).all_right(3 * 3 * 2)[0]["ranks"], 3);
    }
}

#[test]
#[cfg(feature = "mpi")]
fn joins_mpirun_through_mpi() {
    let chain = cli("chain --device host --json --mpi --range 256,2560,10");
    assert_eq!(run(&mut mpirun(3, &chain)).all_right(3 * 2 * 2)[0]["ranks"], 3);
}

#[test]
fn a_rank_that_never_starts_is_named() {
    let mut lonely = cli("chain --device host --timeout 0.3");
    lonely.envs([
        ("RANK", "0"),
        ("WORLD_SIZE", "2"),
        ("MASTER_PORT", &std::process::id().to_string()),
    ]);
    run(&mut lonely).exits(1).says("rank 1 did not join");
}

#[test]
fn bad_usage_gets_one_message() {
    for (args, cause) in [
        ("--strategy tree", "use auto, oneshot, twoshot, ring or nccl"),
        ("--dtype int8", "use float16, bfloat16 or float32"),
        ("--ranks 9", "1 to 8"),
        ("--ranks 0", "1 to 8"),
        ("--range 256", "MIN,MAX,RATIO"),
        ("--range 256,10,10", "MIN <= MAX"),
        ("--range 1,10,1", "at least 2"),
        ("--timeout 0", "positive"),
        ("--inject skip:1001", "shorter"),
        ("--driver tensorrt", "only on a GPU"),
    ] {
        let ended = run(&mut cli(&format!("chain --device host {args}"))).exits(2).says(cause);
        assert_eq!(ended.stderr.matches("error:").count(), 1, "{}", ended.stderr);
    }
}
