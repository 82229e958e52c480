//! What one GPU cannot show: that the code in the library is right for peers on other GPUs.

#[allow(warnings, clippy::all)]
#[path = "../../../src/abi/generated.rs"]
mod abi;
mod trace;

use std::collections::BTreeSet;
use std::mem::offset_of;
use std::path::Path;

use crate::common::native::{Mutant, root};
use crate::common::process::{command, run};
use abi::{trtar_control, trtar_report};
use trace::{Base, Function, Instruction};

fn touches(access: &Instruction, bases: &[Base]) -> bool {
    bases.iter().any(|base| access.origins.contains_key(base))
}

/// Whether it may touch that part of a control block.
fn lies_in(access: &Instruction, base: Base, part: std::ops::Range<usize>) -> bool {
    access.origins.get(&base).is_some_and(|&offset| part.contains(&(offset as usize)))
}

fn broken_rule(access: &Instruction) -> Option<&'static str> {
    let shared =
        touches(access, &[Base::Lamport, Base::Stage, Base::PeerControl, Base::OwnControl]);
    // No peer can address a block's shared memory.
    let private = access.is("shared") || (touches(access, &[Base::State]) && !shared);
    let flags = lies_in(access, Base::Report, 0..offset_of!(trtar_report, culprits));
    let narrow_scope =
        ["cta", "cluster", "gpu", "gl", "volatile"].iter().any(|scope| access.is(scope));
    match access.opcode.split('.').next().unwrap() {
        "cp" if shared => Some("an asynchronous copy of memory that a peer touches"),
        _ if access.is("nc") || access.is("ldu") => Some("a load through the read-only cache"),
        "atom" | "red" if !private => Some("an atomic on memory that a peer touches"),
        "fence" | "membar" if !access.is("sys") => Some("a fence without system scope"),
        "ld" | "st" if (shared || flags || narrow_scope) && !private && !access.is("sys") => {
            Some("an access without system scope")
        }
        "ld" | "st" if access.is("sys") && access.origins.is_empty() => {
            Some("an address that cannot be traced")
        }
        _ => None,
    }
}

fn faults_of(function: &Function, dependent_launch: bool) -> Vec<String> {
    let Function { name, instructions } = function;
    let mut faults: Vec<_> = instructions
        .iter()
        .filter_map(|access| Some(format!("{}: {}", broken_rule(access)?, access.text)))
        .collect();
    let has = |test: &dyn Fn(&Instruction) -> bool| instructions.iter().any(test);
    let headers = offset_of!(trtar_control, headers)..offset_of!(trtar_control, fault_codes);
    let barriers = offset_of!(trtar_control, barriers)..offset_of!(trtar_control, plan_signals);

    let mut fenced = false;
    for instruction in instructions {
        fenced = instruction.is("fence") || (fenced && !instruction.is("bar"));
        // A header's fence runs only where the workspace is in host memory.
        for (part, name) in [(&barriers, "a barrier's flag"), (&headers, "a header")] {
            let is_it = lies_in(instruction, Base::PeerControl, part.clone());
            if instruction.is("st") && is_it && !fenced {
                faults.push(format!("{name} with no fence before it"));
            }
        }
    }
    let is_any =
        |families: &[&str]| families.iter().any(|it| name.starts_with(&format!("trtar_{it}")));
    let has_codec = name.contains("lossless") || name.contains("int8");
    let goes_direct = !has_codec
        && (is_any(&["oneshot", "twoshot", "staged", "pairwise"])
            || (is_any(&["fused_twoshot", "fused_staged", "exchange"]) && !is_hot(name)));
    let runs_plans = is_any(&["plan"]) && !is_any(&["plan_fast"]);
    let is_staged = has_codec || name.contains("staged");
    let has_barriers = goes_direct || is_staged;
    let data = if is_staged { Base::Stage } else { Base::Lamport };
    let acquires = |part: &std::ops::Range<usize>| {
        has(&|load| load.is("acquire") && lies_in(load, Base::OwnControl, part.clone()))
    };
    let musts = [
        (!goes_direct || acquires(&headers), "no acquire of a header"),
        (!has_barriers || acquires(&barriers), "no acquire of a barrier's flag"),
        (
            !has_barriers
                || has(&|store| {
                    store.is("st") && lies_in(store, Base::PeerControl, barriers.clone())
                }),
            "no barrier's flag",
        ),
        (has(&|store| store.is("st") && touches(store, &[data])), "no store of data to a peer"),
        (
            has(&|wait| wait.opcode == "griddepcontrol.wait") == dependent_launch,
            "the wrong wait for its predecessor",
        ),
    ];
    let signals = offset_of!(trtar_control, plan_signals)..size_of::<trtar_control>();
    if runs_plans && !(acquires(&headers) && acquires(&signals) && has(&|it| it.is("fence"))) {
        faults.push("no acquire of a header or a signal, or no fence".into());
    }
    // Under PDL the previous kernel may still be writing a weight. A product's first wait comes before
    // its first copy in the text, as in its source.
    let first = |opcode| instructions.iter().position(|it| it.opcode.starts_with(opcode));
    let wait = first("griddepcontrol.wait").unwrap_or(usize::MAX);
    if dependent_launch && first("cp.async.cg").is_some_and(|copy| copy < wait) {
        faults.push("a copy before the wait for its predecessor".into());
    }
    let sums = is_any(&["ring", "staged", "pairwise", "fused", "exchange", "matmul_all_reduce"]);
    if goes_direct || (sums && !is_any(&["fused_local"])) {
        faults.extend(musts.iter().filter(|(holds, _)| !holds).map(|(_, fault)| fault.to_string()));
    }
    faults.iter().map(|fault| format!("{name}: {fault}")).collect()
}

fn faults(ptx: &str) -> Vec<String> {
    let old = ptx.contains(".target sm_8");
    trace::functions(ptx).iter().flat_map(|function| faults_of(function, !old)).collect()
}

/// Whether it is a kernel for aligned tensors: one specialised for a world size, the plans' fast path
/// or a product.
fn is_hot(name: &str) -> bool {
    let world_size = name.rsplit('_').next().and_then(|last| last.parse::<u8>().ok());
    let is_named =
        ["plan_fast", "norm_matmul"].iter().any(|it| name.starts_with(&format!("trtar_{it}")));
    is_named || (name.starts_with("trtar_") && world_size > Some(0))
}

/// Each hot kernel in ptxas's report, with whether it has a stack frame, for every architecture.
fn hot_kernels(report: &str) -> Vec<(&str, bool)> {
    let frame = |text| {
        let (name, rest) = str::split_once(text, '\n')?;
        let is_clean = rest.trim_start().starts_with("0 bytes stack frame, 0 bytes spill stores");
        is_hot(name).then_some((name, !is_clean))
    };
    report.split("Function properties for ").filter_map(frame).collect()
}

/// The text of each file with that extension that the build has kept.
fn kept(extension: &str) -> Vec<String> {
    let folder = Path::new(env!("OUT_DIR")).join("kept");
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let wanted = files.filter(|path| path.extension().is_some_and(|it| it == extension));
    wanted.map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn the_shipped_ptx_keeps_every_rule() {
    let files = kept("ptx");
    for family in [
        "oneshot",
        "staged",
        "staged_lossless",
        "staged_int8",
        "pairwise",
        "pairwise_lossless",
        "pairwise_int8",
        "ring",
        "fused_twoshot",
        "exchange_lamport",
        "plan",
        "matmul_all_reduce",
        "norm_matmul",
    ] {
        let entry = format!(".entry trtar_{family}_");
        let ptx = files.iter().find(|ptx| ptx.contains(&entry)).expect(family);
        assert!(trace::functions(ptx).len() >= ptx.matches(".entry ").count(), "{family}");
    }
    for ptx in files {
        let faults = faults(&ptx);
        assert!(faults.is_empty(), "{}: {:#?}", faults.len(), &faults[..faults.len().min(10)]);
    }
}

#[test]
fn no_hot_kernel_spills() {
    let (report, ptx) = (kept("log").concat(), kept("ptx").concat());
    let mut kernels = hot_kernels(&report);
    let entries = ptx.split(".entry ").skip(1).filter_map(|rest| rest.split('(').next());
    let hot: BTreeSet<_> = entries.filter(|name| is_hot(name)).collect();
    assert!(!hot.is_empty());
    assert_eq!(kernels.iter().map(|(name, _)| *name).collect::<BTreeSet<_>>(), hot);
    kernels.retain(|(_, spills)| *spills);
    assert_eq!(kernels, []);
}

const fn in_platform(name: &'static str, right: &'static str, wrong: &'static str) -> Mutant {
    Mutant { name, file: "platform/cuda.h", right, wrong }
}

/// Each is named by the fault that must be found.
const MUTANTS: [Mutant; 13] = [
    in_platform(
        "an access without system scope: st.relaxed.gpu",
        "st.relaxed.sys.global.v4",
        "st.relaxed.gpu.global.v4",
    ),
    in_platform(
        "an access without system scope: @p ld.volatile",
        "@p ld.relaxed.sys.global.v4",
        "@p ld.volatile.global.v4",
    ),
    in_platform(
        "an access without system scope: st.global.v2",
        "st.relaxed.sys.global.v2",
        "st.global.v2",
    ),
    in_platform(
        "an access without system scope: ld.acquire.gpu",
        "ld.acquire.sys",
        "ld.acquire.gpu",
    ),
    in_platform("a fence without system scope", "fence.acq_rel.sys", "fence.acq_rel.gpu"),
    in_platform(
        "no acquire of a barrier's flag",
        "ld.acquire.sys.global.u64",
        "ld.relaxed.sys.global.u64",
    ),
    in_platform("no acquire of a header", "ld.acquire.sys.global.v2", "ld.relaxed.sys.global.v2"),
    in_platform("a load through the read-only cache", "ld.global.cs.v4", "ld.global.nc.v4"),
    in_platform("the wrong wait for its predecessor", "griddepcontrol.wait;", ""),
    Mutant {
        name: "a barrier's flag with no fence",
        file: "protocol/barrier.h",
        right: "fence_system();",
        wrong: "",
    },
    Mutant {
        name: "a header with no fence",
        file: "protocol/headers.h",
        right: "fence_system();",
        wrong: "{}",
    },
    Mutant {
        name: "an atomic on memory that a peer touches",
        file: "protocol/barrier.h",
        right: "store_system(theirs[i], reached_)",
        wrong: "add_local(theirs[i], 1)",
    },
    Mutant {
        name: "spills",
        file: "protocol/lamport.h",
        right: "own.packet.words[i] |= row[rank].words[i] & ones_if_own(rank)",
        wrong: "own.packet.words[i] = row[call_.rank()].words[i]",
    },
];

#[test]
fn every_mutant_is_caught() {
    for mutant in MUTANTS {
        let folder = mutant.write();
        let mut nvcc =
            command(env!("TRTAR_NVCC"), "-std=c++17 -O3 -arch=sm_90 -cubin -Xptxas=-v --keep -I.");
        nvcc.arg("-I").arg(root().join("cpp")).arg(root().join("tests/cpp/two_kernels.cu"));
        let report = run(nvcc.current_dir(&folder)).exits(0).stderr;
        let mut faults =
            faults(&std::fs::read_to_string(folder.path().join("two_kernels.ptx")).unwrap());
        faults.extend(
            hot_kernels(&report)
                .iter()
                .filter(|(_, spills)| *spills)
                .map(|(name, _)| format!("{name} spills")),
        );
        assert!(
            faults.iter().any(|fault| fault.contains(mutant.name)),
            "{}: {faults:#?}",
            mutant.name
        );
    }
}
