//! The kernels' protocol under ThreadSanitizer, under chaos and under Spin, and proof that each of
//! those can fail.

use std::path::Path;

use crate::common::native::{Mutant, compile, root};
use crate::common::process::*;
use crate::common::{Need, fuzz};

#[test]
fn the_kernels_are_clean_under_thread_sanitizer() {
    let program = compile(
        "race_check.cpp",
        "race_check",
        &["cpp/platform/host/pool.cpp", "-O1", "-g1", "-fsanitize=thread"],
    );
    // Older sanitizers cannot cope with the address randomisation of newer kernels.
    let sanitized = |args| run(&mut wrapped("setarch", "-R", &command(&program, args)));
    let ended = sanitized("").exits(0).says("wrong 0");
    assert!(!ended.stderr.contains("ThreadSanitizer"), "{}", ended.stderr);
    sanitized("shared-output").says("WARNING: ThreadSanitizer: data race");
}

fn under_chaos(program: &Path, seed: u64, timeout_ms: u32) -> Ended {
    run(&mut command(program, &format!("chaos {} {timeout_ms}", 1000 * fuzz::seed() + seed)))
}

#[test]
fn the_kernels_are_exact_under_chaos() {
    let program = compile("race_check.cpp", "chaos_check", &["cpp/platform/host/pool.cpp", "-O1"]);
    (0..3).for_each(|seed| drop(under_chaos(&program, seed, 120_000).exits(0).says("wrong 0")));
}

const MUTANTS: [Mutant; 10] = [
    Mutant {
        name: "no overlap check before sending",
        file: "protocol/call.h",
        right: " & is_alone(args, found)",
        wrong: "",
    },
    Mutant {
        name: "no fence in the barrier",
        file: "protocol/barrier.h",
        right: "fence_system();",
        wrong: "",
    },
    Mutant {
        name: "no fence between rounds",
        file: "protocol/lamport.h",
        right: "fence_system();",
        wrong: "{}",
    },
    Mutant {
        name: "a frozen counter",
        file: "protocol/call.h",
        right: "epoch_of(found.started)",
        wrong: "0",
    },
    Mutant {
        name: "one Lamport bank for all calls",
        file: "protocol/lamport.h",
        right: "call_.epoch % 2",
        wrong: "0",
    },
    Mutant {
        name: "one Lamport bank for all rounds",
        file: "protocol/lamport.h",
        right: "bank_ += round % 2 ?",
        wrong: "bank_ += bank_packets ? 0 : round % 2 ?",
    },
    Mutant {
        name: "one staging buffer",
        file: "protocol/staging.h",
        right: "afresh(round) % TRTAR_STAGE_BANKS",
        wrong: "round * 0",
    },
    Mutant {
        name: "two banks for staged sums",
        file: "protocol/staging.h",
        right: "round % (TRTAR_STAGE_BANKS + 1)",
        wrong: "round % TRTAR_STAGE_BANKS",
    },
    Mutant {
        name: "pairwise sums in the slots of the terms",
        file: "algorithms/pairwise.h",
        right: "constexpr uint32_t kSlotsPerRank = 2",
        wrong: "constexpr uint32_t kSlotsPerRank = 1",
    },
    Mutant {
        name: "a packet taken whole",
        file: "protocol/lamport.h",
        right: "larger(larger(p.words[0], p.words[1]), larger(p.words[2], p.words[3]))",
        wrong: "p.words[3]",
    },
];

/// A mutant may stall, so the deadline is short. It is still some thousand times the longest wait.
#[test]
fn chaos_catches_every_mutant() {
    let build = |headers: &Path| {
        compile(
            "race_check.cpp",
            "mutant",
            &[
                "cpp/platform/host/pool.cpp",
                "-DTWO_RANKS_ONLY",
                "-DSUMS_ONLY",
                "-I",
                headers.to_str().unwrap(),
            ],
        )
    };
    under_chaos(&build(Path::new("cpp")), 0, 3000).exits(0);
    for mutant in MUTANTS {
        let program = build(mutant.write().path());
        let caught =
            (0..100).find(|&seed| under_chaos(&program, seed, 3000).says("wrong").code == Some(1));
        println!("{}: caught by seed {}", mutant.name, caught.expect(mutant.name));
    }
}

/// The sanitizer sees the first three. What peers write is all atomics to it, so the others may show only as
/// wrong data.
#[test]
fn a_dropped_barrier_in_the_norm_or_in_an_exchange_is_caught() {
    let in_file = |name, file, right| Mutant { name, file, right, wrong: "" };
    for mutant in [
        in_file(
            "no barrier before the partials are read",
            "algorithms/fused/tile.h",
            "block_sync();  // after the partials",
        ),
        in_file(
            "no barrier before the statistics are read",
            "algorithms/fused/tile.h",
            "block_sync();  // after the statistics",
        ),
        in_file(
            "no barrier in a short call",
            "algorithms/fused/short.h",
            "if (!kSpread) block_sync();",
        ),
        in_file(
            "no barrier before the new residual is read",
            "algorithms/fused/direct.h",
            "barrier.sync();",
        ),
        in_file(
            "no barrier before staging is read",
            "algorithms/exchange.h",
            "      barrier.sync();",
        ),
        in_file(
            "no barrier behind a direct exchange",
            "algorithms/direct_exchange.h",
            "barrier.sync();",
        ),
    ] {
        let headers = mutant.write();
        let flags = [
            "cpp/platform/host/pool.cpp",
            "-fsanitize=thread",
            "-DTWO_RANKS_ONLY",
            "-I",
            headers.path().to_str().unwrap(),
        ];
        let program = command(compile("race_check.cpp", "racy_mutant", &flags), "");
        let ended = run(wrapped("setarch", "-R", &program).env("TSAN_OPTIONS", "halt_on_error=1"));
        let is_wrong = ended.code == Some(1) && ended.stdout.starts_with("wrong");
        assert!(
            is_wrong || ended.stderr.contains("ThreadSanitizer: data race"),
            "{}: {ended:?}",
            mutant.name
        );
    }
}

#[test]
fn spin_passes_the_models_and_catches_their_mutants() {
    if installed("spin", Need::Tools) {
        run(&mut command(root().join("tests/spin/check"), "")).exits(0);
    }
}
