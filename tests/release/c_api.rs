//! A C program written for the release still builds and runs, with that release's header and with
//! the current one.

use super::{read, stored};
use crate::common::native::compile_against_library;
use crate::common::process::{command, free_address, run};

fn build_and_run(name: &str, flags: &[&str]) {
    let mut program = command(compile_against_library("../release/c_api.c", name, flags), "");
    program.arg(stored("plan.json")).arg(read("plan.json"));
    let address = free_address();
    let (host, port) = address.split_once(':').unwrap();
    program.envs([
        ("RANK", "0"),
        ("WORLD_SIZE", "1"),
        ("MASTER_ADDR", host),
        ("MASTER_PORT", port),
    ]);
    run(&mut program).exits(0).says("done");
}

/// The two headers have one include guard, so the one that comes first is the only one read.
#[test]
fn a_program_built_on_the_released_header_runs() {
    build_and_run("released_header", &["-include", "tests/release/trt_allreduce.h"]);
}

#[test]
fn it_also_builds_and_runs_on_the_current_header() {
    build_and_run("current_header", &[]);
}

#[test]
fn it_calls_every_function_of_the_released_header() {
    let (header, program) = (read("trt_allreduce.h"), read("c_api.c"));
    let functions: Vec<_> = (header.split_whitespace())
        .filter_map(|word| Some(word.split_once('(')?.0).filter(|it| it.starts_with("trtar_")))
        .collect();
    assert!(functions.len() >= 32, "{functions:?}");
    for function in functions {
        assert!(program.contains(&format!("{function}(")), "{function} is not called");
    }
}
