//! The shared library as C and C++ programs see it, and the kernels under ThreadSanitizer.

mod common;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use common::native::{TENSORRT_INCLUDE, compile};
use common::process::*;
use common::{Need, skip};

fn library() -> String {
    artifact("libtrt_allreduce.so").display().to_string()
}

fn compile_against_library(source: &str, output: &str, flags: &[&str]) -> PathBuf {
    let rpath = format!(
        "-Wl,--disable-new-dtags,-rpath,{}",
        artifact("libtrt_allreduce.so").parent().unwrap().display()
    );
    compile(source, output, &[flags, &[&library(), &rpath, "-pthread"]].concat())
}

#[test]
fn the_c_api_works() {
    run(&mut command(compile_against_library("c_api.c", "c_api", &[]), "")).exits(0).says("done");
}

#[test]
fn the_library_needs_only_the_c_and_cpp_runtimes() {
    let needed = run(Command::new("readelf").arg("-d").arg(library())).exits(0).stdout;
    let needed: Vec<_> = needed.lines().filter(|line| line.contains("(NEEDED)")).collect();
    let allowed = ["libc.so", "libm.so", "libstdc++.so", "libgcc_s.so", "ld-linux"];
    assert!(
        !needed.is_empty()
            && needed.iter().all(|line| allowed.iter().any(|name| line.contains(name))),
        "{needed:?}"
    );
}

static LIFE_CYCLE: LazyLock<PathBuf> = LazyLock::new(|| {
    compile_against_library("life_cycle.cpp", "life_cycle", &["-isystem", TENSORRT_INCLUDE])
});

#[test]
fn a_plugin_finds_the_communicator_bound_on_its_thread() {
    let ended =
        run(&mut command(&*LIFE_CYCLE, "bound")).exits(0).says("no communicator for group \"tp\"");
    ended
        .says("none is bound on this thread")
        .says("built with world_size=4, but group \"tp\" has 1");
}

#[test]
fn a_plugin_makes_its_own_communicator_under_a_launcher() {
    if installed("mpirun", Need::Tools) {
        let ended =
            run(mpirun(3, &command(&*LIFE_CYCLE, "launched")).env("TRTAR_DEVICE", "host")).exits(0);
        assert_eq!(ended.stdout.matches("sum 3").count(), 3, "{ended:?}");
    }
}

/// `make tools` gets the runtimes. TensorRT-RTX 1.4's headers have the vtables of 10.x.
fn loads_in_lean_runtime(major: u32, headers: &str) {
    let runtime = format!(".tools/tensorrt-{major}/tensorrt_lean_libs/libnvinfer_lean.so.{major}");
    let runtime = Path::new(env!("CARGO_MANIFEST_DIR")).join(runtime);
    let headers = Path::new(TENSORRT_INCLUDE).with_file_name(headers);
    if !runtime.exists() || !headers.exists() {
        return skip(
            Need::Tools,
            format!("needs TensorRT {major}'s lean runtime and the default headers"),
        );
    }
    let program = compile(
        "load_plugin.cpp",
        &format!("load_plugin_{major}"),
        &["-isystem", headers.to_str().unwrap()],
    );
    let mut routes = vec!["load", "dlopen", "dlopen load", "load dlopen", "load register register"];
    match trt_allreduce::Device::cuda_count() {
        Ok(_) => routes.extend(["local", "dlopen local"]),
        Err(_) => skip(Need::Gpu, "only its routes through a runtime's own registry need a GPU"),
    }
    for route in routes {
        let ended = run(Command::new(&program).arg(&runtime).arg(library()).args(route.split(' ')))
            .exits(0);
        ended
            .says("log 4: trt-allreduce: created AllReduce (strategy=ring group=tp)")
            .says("log 1: trt-allreduce: AllReduce: unknown strategy");
    }
}

#[test]
fn tensorrt_10_loads_the_plugin_by_every_route() {
    loads_in_lean_runtime(10, "TRT-RTX-1.4");
}

#[test]
fn tensorrt_11_loads_the_plugin_by_every_route() {
    loads_in_lean_runtime(11, "TRT-Enterprise-11.4");
}

#[test]
fn a_lacking_driver_gets_a_cause_and_a_way_out() {
    let driver = compile("fake_driver.c", "fake_driver/libcuda.so", &["-shared", "-fPIC"]);
    for (flaw, cause) in [
        ("old", "too old: it supports CUDA 11.8"),
        ("empty", "no usable GPU"),
        ("isolated", "no peer access from GPU-"),
        ("lossy", "writes from rank 0 to rank 0 are lost"),
    ] {
        let mut chain = cli("chain --device cuda --in-process --driver v2");
        run(chain.env("LD_LIBRARY_PATH", driver.parent().unwrap()).env("FAKE_DRIVER_FLAW", flaw))
            .exits(1)
            .says(cause);
    }
    let mut chain = cli("chain --layers 1 -r 1,1,2");
    let ended =
        run(chain.env("LD_LIBRARY_PATH", driver.parent().unwrap()).env("FAKE_DRIVER_FLAW", "old"))
            .exits(0);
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

#[test]
fn the_kernels_are_clean_under_thread_sanitizer() {
    let program = compile(
        "race_check.cpp",
        "race_check",
        &["cpp/host/pool.cpp", "-O1", "-g", "-fsanitize=thread"],
    );
    // Older sanitizers cannot cope with the address randomisation of newer kernels.
    let sanitized = |args| run(&mut wrapped("setarch", "-R", &command(&program, args)));
    let ended = sanitized("").exits(0).says("wrong 0");
    assert!(!ended.stderr.contains("ThreadSanitizer"), "{}", ended.stderr);
    sanitized("shared-output").says("WARNING: ThreadSanitizer: data race");
}
