//! The shared library as C programs see it.

use std::process::Command;

use crate::common::native::{compile_against_library, library};
use crate::common::process::*;

#[test]
fn the_c_api_works() {
    run(&mut command(compile_against_library("c_api.c", "c_api", &[]), "")).exits(0).says("done");
}

#[test]
fn a_forked_child_neither_hangs_nor_harms_its_parent() {
    run(&mut command(compile_against_library("fork.c", "fork", &[]), "")).exits(0);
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
