//! The commands' flags, and the keys of their `--json`.

use serde_json::Value;

use super::{read, stored};
use crate::common::process::{cli, run};

const JOB: &str = "--ranks 2; --device auto; --device cuda; --device host; --in-process; --mpi; \
    --timeout 1.5; --json";

const BENCH: &str = "-b 8; --minbytes 8K; -e 1.5M; --maxbytes 2GiB; -i 1M; --stepbytes 1M; -f 2; \
    --stepfactor 2; --scan; --maxsize 35; --mem-factor 0.5; -n 1; --iters 1; --trials 1; -w 0; \
    --warmup_iters 0; --warmup-iters 0; --warmups 0; -d all; --datatype half,bf16,float; \
    --dtype fp16,fp32; -c 0; --check 2; -G 1; --cudagraph 1; -z; -z 0; --blocking; --blocking 1; \
    --async-op; --bw-unit GBps; --bw-unit Gbps; --raw; --debug; --plan p.json; --compare; \
    --strategy auto,oneshot,twoshot,ring,nccl; --registered";

const CHAIN: &str = "-t half; --dtype float16,bfloat16,float32; -r 1,10,2; --range 1,10,2; \
    --strategy auto,one-shot,two_shot,ring,nccl; --plan p.json; --layers 100000; --registered; \
    --baseline; --driver auto; --driver tensorrt; --driver v2; --driver v3; --plan-cache folder; \
    --inject skip:1; --inject drop:1; --inject stale:1";

/// Flags are parsed from the left, so `--help` is reached only past a known flag and a good value.
#[test]
fn every_released_flag_is_still_taken() {
    for (command, flags) in [
        ("chain", &[CHAIN, JOB][..]),
        ("bench all-reduce", &[BENCH, JOB]),
        ("bench all-reduce-rmsnorm", &["--hidden 32768", BENCH, JOB]),
        ("bench all-gather", &[BENCH, JOB]),
        ("bench reduce-scatter", &[BENCH, JOB]),
        ("bench all-to-all", &[BENCH, JOB]),
        ("plan check", &["p.json; --json"]),
        ("plan run", &["p.json", BENCH, JOB]),
        ("tune", &["-o t.json; --output t.json; -e 8K; --maxbytes 8K", JOB]),
        ("doctor", &[JOB]),
        ("soak", &["--calls 1; --seconds 0.5; --seed 1; --max-bytes 1M; --inject", JOB]),
    ] {
        let help = |flag: &str| run(&mut cli(&format!("{command} {flag} --help")));
        for flag in flags.iter().flat_map(|list| list.split(';')) {
            help(flag).exits(0).says("Usage:");
        }
        help("--never-released").exits(2);
    }
    run(&mut cli("chain --driver never-released --help")).exits(2);
    run(&mut cli("--version")).exits(0).says("trt-allreduce ");
}

/// Each line holds a command, and the first object that the release printed for it. What depends
/// on the machine or on the clock is given by its type alone.
#[test]
fn json_keeps_its_keys_and_their_values() {
    let (cases, folder) = (read("json.jsonl"), tempfile::tempdir().unwrap());
    std::fs::copy(stored("plan.json"), folder.path().join("plan.json")).unwrap();
    assert_eq!(cases.lines().count(), 13);
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let args = case["args"].as_str().unwrap();
        let ended = run(cli(args).current_dir(&folder).env("CUDA_VISIBLE_DEVICES", ""));
        let row = &ended.exits(case["exit"].as_i64().unwrap() as i32).json()[0];
        for (key, released) in case["first"].as_object().unwrap() {
            let kept = row.get(key).is_some_and(|value| match released.as_str() {
                Some("<number>") => value.is_number(),
                Some("<text>") => value.is_string(),
                _ => value == released,
            });
            assert!(kept, "{args}: {key} was {released}, but is not in {row}");
        }
    }
}
