//! How the commands find GPUs and report what is wrong with them. A fake CUDA driver stands in for
//! nodes with several GPUs, an old driver or no peer access.

use std::process::Command;

use trt_allreduce::UniqueId;

use crate::common::group::in_parallel;
use crate::common::native::{root, with_fakes};
use crate::common::process::*;
use crate::common::{Need, skip};

fn on_fake_driver(flaw: &str, args: &str) -> Command {
    let mut command = cli(args);
    with_fakes(&mut command, flaw);
    command
}

#[test]
fn each_defect_of_the_driver_is_named() {
    for (flaw, cause) in [
        ("old", "too old: it supports CUDA 11.8"),
        ("empty", "no usable GPU"),
        ("isolated no-pin", "no peer access from GPU-"),
        ("lossy no-pin", "writes from rank 0 to rank 0 are lost"),
    ] {
        run(&mut on_fake_driver(flaw, "chain --device cuda --in-process --driver v2"))
            .exits(1)
            .says(cause);
        run(&mut on_fake_driver(flaw, "doctor --device cuda")).exits(1).says("FAILED").says(cause);
    }
    let ended = run(&mut on_fake_driver("old", "chain --layers 1 -r 1,1,2")).exits(0);
    assert!(ended.stdout.starts_with(
        "# 2 ranks on the host device (CPU threads), as the NVIDIA driver is too old"
    ));
}

#[test]
fn no_driver_is_an_error_when_a_gpu_is_asked_for() {
    match trt_allreduce::Device::cuda_count() {
        Err(error) if error.to_string().contains("no NVIDIA driver") => {
            run(&mut cli("chain --device cuda"))
                .exits(1)
                .says("no NVIDIA driver")
                .says("--device host");
        }
        _ => skip(Need::Gpu, "needs a machine with no NVIDIA driver"),
    }
}

/// The fake GPUs run no kernels, so every soak fails its check. What counts is which GPU it used.
#[test]
fn ranks_find_their_gpus_however_those_are_named() {
    for (visible, gpus, place) in [
        (["3,1", "3,1"], [3, 1], "a GPU each"),
        (["GPU-02,GPU-00", "GPU-02,GPU-00"], [2, 0], "a GPU each"),
        (["2", "1"], [2, 1], "a GPU each"),
        (["2", "GPU-02"], [2, 2], "sharing a GPU"),
        (["1,0", "0,1"], [1, 1], "sharing a GPU"),
    ] {
        let id = UniqueId::new().unwrap().to_string();
        let ended = in_parallel(0..2, |rank: usize| {
            let mut soak = on_fake_driver("", "soak --device cuda --calls 1 --max-bytes 128K");
            soak.envs([
                ("TRTAR_RANK", &*rank.to_string()),
                ("TRTAR_WORLD_SIZE", "2"),
                ("TRTAR_UNIQUE_ID", &id),
            ]);
            run(soak.env("CUDA_VISIBLE_DEVICES", visible[rank]))
                .exits(1)
                .says(&format!("probing from GPU {}", gpus[rank]))
        });
        assert!(ended[0].stdout.contains(place), "{visible:?}: {ended:?}");
    }
}

#[test]
fn the_doctor_lists_gpus_and_links_and_sees_wrong_sums() {
    let ended = run(on_fake_driver("", "doctor").env("CUDA_VISIBLE_DEVICES", "3,2,0")).exits(1);
    let lines: Vec<_> = ended
        .stdout
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    for start in [
        "ok driver supports CUDA 99.0",
        "ok GPU 0 G, GPU-03000000-",
        "ok GPU 2 G, GPU-00000000-",
        "ok GPUs 0, 1 peer access over NVLink",
        "ok GPUs 1, 2 peer access over PCIe",
        "FAILED all-reduce wrong sums, with 3 ranks on G, a GPU each: check",
    ] {
        assert!(lines.iter().any(|line| line.starts_with(start)), "{start}: {lines:#?}");
    }
    run(&mut on_fake_driver("isolated", "doctor"))
        .says("no peer access, so their data goes through");
}

#[test]
fn the_doctor_gives_up_on_a_driver_that_does_not_answer() {
    let findings = run(&mut on_fake_driver("stuck", "doctor --json --timeout 0.2")).exits(1).json();
    for check in ["driver", "all-reduce"] {
        let found = findings.iter().find(|found| found["check"] == check).unwrap();
        assert!(found["detail"].as_str().unwrap().starts_with("no answer within 1.2s"), "{found}");
    }
}

#[test]
fn the_doctor_names_the_codec_in_use() {
    run(&mut cli("doctor --device host --compression lossless"))
        .says("lossless, for calls of bfloat16 above 524288 bytes");
    assert!(!run(&mut cli("doctor --device host")).stdout.contains("compression"));
}

#[test]
fn the_doctor_is_of_use_without_a_gpu() {
    let runtime = root().join(".tools/tensorrt-11/tensorrt_lean_libs");
    let broken = tempfile::tempdir().unwrap();
    std::fs::write(broken.path().join("libnvinfer.so.10"), "").unwrap();
    let doctor = |libraries: &std::path::Path| {
        run(cli("doctor --json").env("CUDA_VISIBLE_DEVICES", "").env("LD_LIBRARY_PATH", libraries))
    };
    doctor(broken.path()).exits(1).says("libnvinfer.so.10 does not load");
    if !runtime.exists() {
        return skip(Need::Tools, "needs TensorRT 11's lean runtime");
    }
    let findings =
        doctor(&runtime).exits(0).says("11.4.0 in libnvinfer_lean.so.11 takes the plugin").json();
    for (check, verdict) in
        [("driver", "warning"), ("IPC", "ok"), ("transport", "ok"), ("all-reduce", "ok")]
    {
        assert!(
            findings.iter().any(|found| found["check"] == check && found["verdict"] == verdict),
            "{findings:?}"
        );
    }
}
