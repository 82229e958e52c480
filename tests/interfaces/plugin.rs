//! The plugins' life cycle.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use trt_allreduce::DeviceKind;

use crate::common::Need;
use crate::common::native::*;
use crate::common::process::*;

on_both_devices!(
    a_plugin_finds_the_communicator_bound_on_its_thread,
    a_plugin_makes_its_own_communicator_under_a_launcher,
    a_layer_built_for_one_rank_runs_on_no_other,
    layers_of_two_splits_or_shapes_are_a_mismatch,
    a_layer_in_its_build_phase_warns_once,
    a_launchers_group_of_one_runs_only_if_that_is_meant,
    a_plugin_survives_saving_and_refuses_damage,
    clones_outlive_their_original_and_none_leaks,
    two_contexts_give_the_sum_or_an_error,
    the_other_plugins_are_built_saved_and_run,
    the_products_plugins_are_built_saved_and_run,
);

/// `tests/cpp/life_cycle.cpp`, which calls the plugin as TensorRT would. A GPU bundle has it
/// prebuilt.
fn life_cycle(kind: DeviceKind, args: &str) -> Command {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| match artifact("life_cycle") {
        bundled if bundled.exists() => bundled,
        _ => {
            compile_against_library("life_cycle.cpp", "life_cycle", &["-isystem", TENSORRT_INCLUDE])
        }
    });
    command(&*PROGRAM, &format!("{kind} {args}"))
}

fn a_plugin_finds_the_communicator_bound_on_its_thread(kind: DeviceKind) {
    run(&mut life_cycle(kind, "bound"))
        .exits(0)
        .says("no communicator for group \"tp\"")
        .says("embedded in the engine (setPluginsToSerialize)")
        .says("none is bound on this thread")
        .says("built with world_size=8, but group \"tp\" has 1");
}

fn a_plugin_makes_its_own_communicator_under_a_launcher(kind: DeviceKind) {
    if installed("mpirun", if kind == DeviceKind::Host { Need::Tools } else { Need::Gpu }) {
        let ended =
            run(mpirun(3, &life_cycle(kind, "launched")).env("TRTAR_DEVICE", kind.to_string()))
                .exits(0);
        assert_eq!(ended.stdout.matches("sum 3").count(), 3, "{ended:?}");
    }
}

#[test]
fn contexts_that_one_thread_creates_in_turn_take_the_ranks_of_their_gpus() {
    let with = |gpus| {
        let mut program = life_cycle(DeviceKind::Host, "listed");
        run(with_fakes(&mut program, "").envs([("TRTAR_DEVICE", "host"), ("TRTAR_GPUS", gpus)]))
    };
    with(" 1, 0\r").exits(0).says("is on GPU 2, which TRTAR_GPUS=\"1, 0\" does not list");
    with("0,1").says("holds the weights of rank");
    with("0,0").says("not a list of distinct GPUs");
}

/// The rows are named by their ranks, or else cut by a size. The columns cross them.
#[test]
fn the_layers_of_four_ranks_sum_two_by_two_both_ways() {
    if installed("mpirun", Need::Tools) {
        for (rows, size) in [("tp:ranks=0,1 tp:ranks=2,3", ""), ("tp tp", "2")] {
            let program =
                life_cycle(DeviceKind::Host, &format!("groups {rows} tp:ranks=0,2 tp:ranks=3,1"));
            run(mpirun(4, &program).envs([("TRTAR_DEVICE", "host"), ("TRTAR_GROUP_SIZE", size)]))
                .exits(0)
                .says("rank 0: 11 and 101")
                .says("rank 1: 11 and 1010")
                .says("rank 2: 1100 and 101")
                .says("rank 3: 1100 and 1010");
        }
    }
}

fn a_layer_built_for_one_rank_runs_on_no_other(kind: DeviceKind) {
    run(&mut life_cycle(kind, "ranked"))
        .exits(0)
        .says("holds the weights of rank 0, but runs on rank 1");
}

fn layers_of_two_splits_or_shapes_are_a_mismatch(kind: DeviceKind) {
    for case in ["splits second", "splits"] {
        run(&mut life_cycle(kind, case))
            .exits(0)
            .says("disagree on the split: the engine of rank 0")
            .says("disagree on the split: the engine of rank 1");
    }
    run(&mut life_cycle(kind, "splits first")).exits(0).says("disagree on the shape");
}

fn a_layer_in_its_build_phase_warns_once(kind: DeviceKind) {
    let ended = run(&mut life_cycle(kind, "never-serialised")).exits(0);
    assert_eq!(ended.stderr.matches("buildSerializedNetwork").count(), 1, "{ended:?}");
}

fn a_launchers_group_of_one_runs_only_if_that_is_meant(kind: DeviceKind) {
    let alone = |layer: &str, group_size| {
        let mut program = life_cycle(kind, &format!("alone {layer}"));
        program.envs([("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_PORT", &free_port())]);
        program.env("TRTAR_GROUP_SIZE", group_size);
        run(program.env("TRTAR_DEVICE", kind.to_string())).exits(0)
    };
    alone("unsized", "").says("refused\nrefused").says("torchrun make group \"tp\" a group of one");
    alone("unsized", "1").says("ran\nran");
    alone("sized", "").says("ran\nran");
}

fn a_plugin_survives_saving_and_refuses_damage(kind: DeviceKind) {
    let folder = tempfile::tempdir().unwrap();
    let file = |number: u32| folder.path().join(number.to_string());
    run(life_cycle(kind, "save").arg(file(0))).exits(0);
    for number in 0..2 {
        run(life_cycle(kind, "reload").args([file(number), file(number + 1)]))
            .exits(0)
            .says("the serialised plugin is damaged")
            .says("must be one integer");
    }
    assert_eq!(std::fs::read(file(0)).unwrap(), std::fs::read(file(2)).unwrap());
}

fn clones_outlive_their_original_and_none_leaks(kind: DeviceKind) {
    run(&mut life_cycle(kind, "copies")).exits(0);
}

fn two_contexts_give_the_sum_or_an_error(kind: DeviceKind) {
    run(&mut life_cycle(kind, "contexts")).exits(0);
}

fn the_other_plugins_are_built_saved_and_run(kind: DeviceKind) {
    run(&mut life_cycle(kind, "others"))
        .exits(0)
        .says("the weight is float32 [3], but must be one row of the input, float32 [-1, 2]")
        .says("the input is float32 [1, 2], but the residual float32 [2, 2]")
        .says("the hidden size is 32769")
        .says("but got float32, float32, float16")
        .says("3 or 4 inputs and 2 outputs")
        .says("eps is -1")
        .says("has not been told whether it has a bias")
        .says("set the field \"world_size\"")
        .says("axis 1 of float32 [-1, 3] does not divide among 2 ranks")
        .says("float32 [2, 2] has no axis 2")
        .says("but got int32")
        .says("axis 0 of float32 [3, 2] does not divide among 2 ranks");
}

fn the_products_plugins_are_built_saved_and_run(kind: DeviceKind) {
    run(&mut life_cycle(kind, "products"))
        .exits(0)
        .says("the input is float16 [-1, 2] and the weight float16 [2, 3]")
        .says("it takes x, weight, bias, residual, but it has 3 inputs")
        .says("the output is float16 [-1, 3], but the residual float16 [-1, 2]")
        .says("of float16 or bfloat16, but got float32, float32")
        .says("the norm's weight is float16 [3], but must be one row of 2 elements")
        .says("\"activation\" is \"relu\": use none, silu, gelu, gelu_tanh");
}
