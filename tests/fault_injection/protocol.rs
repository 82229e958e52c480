//! Counters that wrap, peers that speak another protocol, and what a failure leaves behind.

use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use super::argument;
use crate::abi::{
    TRTAR_CALL_WEIGHT, TRTAR_MAX_RANKS, TRTAR_MAX_WORKERS, trtar_control, trtar_state,
};
use crate::bootstrap::{Member, Mesh};
use crate::common::call_sequence::CallSequence;
use crate::common::group::*;
use crate::common::plans;
use crate::device::FaultInjector;
use crate::error::bail;
use crate::kernels;
use crate::workspace::meet;
use crate::{Communicator, DeviceKind, ErrorKind, Plan, Strategy, UniqueId, bf16, f16};

on_both_devices!(
    counters_pass_2_to_the_31_and_32,
    another_operation_is_a_mismatch,
    another_version_is_a_mismatch,
    pairwise_two_shot_is_exact_among_other_calls,
    a_codec_goes_pairwise_and_names_a_silent_rank,
    a_plan_that_has_not_heard_from_its_peers_leaves_staging_alone,
    a_rank_that_hears_of_an_abort_is_not_blamed_for_it,
);

/// The tiny calls are enough to bring the headers' stamp round to the first large call's.
fn counters_pass_2_to_the_31_and_32(kind: DeviceKind) {
    for start in [(1u64 << 31) - 3, (1 << 32) - 3] {
        let controls =
            [(); 2].map(|()| Arc::<(AtomicPtr<trtar_state>, AtomicPtr<trtar_control>)>::default());
        let devices = [0, 1].map(|rank| {
            let control = controls[rank].clone();
            let spy = FaultInjector::new(device(kind, rank), move |step| {
                if let Some(group) = argument(step, &kernels::PROBE) {
                    control.0.store(group.state, Ordering::Relaxed);
                    control.1.store(group.own, Ordering::Relaxed);
                }
                Ok(())
            });
            spy.device()
        });
        let ranks = group_on(&devices, &options_for(kind));
        for (device, control) in devices.iter().zip(&controls) {
            let (state, control) =
                (control.0.load(Ordering::Relaxed), control.1.load(Ordering::Relaxed));
            let counter = [start * u64::from(TRTAR_CALL_WEIGHT)];
            let reached = [start; TRTAR_MAX_WORKERS as usize];
            let barriers = vec![[start; TRTAR_MAX_RANKS as usize]; TRTAR_MAX_WORKERS as usize];
            // SAFETY: these are fields of the idle workspace.
            unsafe {
                device.poke(&raw mut (*state).started, &counter).unwrap();
                device.poke(&raw mut (*state).finished, &counter).unwrap();
                device.poke((&raw mut (*state).barriers_reached).cast(), &reached).unwrap();
                device.poke((&raw mut (*control).barriers).cast(), &barriers).unwrap();
            }
        }
        let large = [(2_200_000, Strategy::TwoShot), (300_000, Strategy::OneShot)];
        let tiny = std::iter::repeat_n((8, Strategy::OneShot), (1 << 16) - large.len());
        CallSequence::<f16>::new(large.into_iter().chain(tiny).chain(large), 2, 1)
            .run(&ranks, |_, _| {});
        assert_eq!(
            ranks[0].comm.call_counts(&ranks[0].stream).unwrap().total,
            start + (1 << 16) + 2
        );
    }
}

fn another_operation_is_a_mismatch(kind: DeviceKind) {
    let other = FaultInjector::new(device(kind, 1), |step| {
        if let Some(args) = argument(step, &kernels::ONESHOT).filter(|args| args.bytes == 200) {
            args.signature.words[1] |= 0xf << 40;
        }
        Ok(())
    });
    let usual = FaultInjector::new(device(kind, 0), |_| Ok(()));
    let ranks = group_on(&[usual.device(), other.device()], &options_for(kind));
    let sequence = CallSequence::<f16>::new([(100, Strategy::OneShot)], 2, 1);
    let loaded: Vec<_> = ranks.iter().map(|rank| sequence.load(rank)).collect();
    (0..2).for_each(|r| sequence.play(&ranks[r], &loaded[r]).unwrap());
    for r in 0..2 {
        let words = format!("disagree on the operation: rank {}", 1 - r);
        assert_error(
            sequence.check(&ranks[r], &loaded[r]).unwrap_err(),
            ErrorKind::Mismatch,
            &words,
        );
    }
}

fn another_version_is_a_mismatch(kind: DeviceKind) {
    let (id, options) = (UniqueId::new().unwrap(), options());
    let errors = in_parallel([0, 1], |rank| {
        if rank == 0 {
            return Communicator::new(&device(kind, 0), 2, id, 0, &options).unwrap_err();
        }
        let mut mesh =
            Mesh::join(Member::new(id, 1, 2).unwrap(), options.limit().unwrap()).unwrap();
        meet(&device(kind, 1), &[("library version", "99.0.0".into())], &mut mesh).err().unwrap()
    });
    for error in errors {
        assert_error(
            error.clone(),
            ErrorKind::Mismatch,
            "disagree on the library version: rank 0 has 0.",
        );
        assert_error(error, ErrorKind::Mismatch, "rank 1 has 99.0.0");
    }
}

fn pairwise_two_shot_is_exact_among_other_calls(kind: DeviceKind) {
    for world_size in [2, 3, 8] {
        let launches = Arc::new(AtomicUsize::new(0));
        let counted = launches.clone();
        let spy = FaultInjector::new(device(kind, 0), move |step| {
            counted
                .fetch_add(argument(step, &kernels::PAIRWISE).is_some().into(), Ordering::Relaxed);
            Ok(())
        });
        let others = (1..world_size).map(|rank| device(kind, rank));
        let devices: Vec<_> = [spy.device()].into_iter().chain(others).collect();
        let table = tuning_table(devices[0].name(), world_size, r#""pairwise_above": 0"#);
        let mut options = options_for(kind);
        options.tuning_table = Some(table.path().into());
        let ranks = group_on(&devices, &options);
        for count in [1, 4096, 300_001] {
            let inputs = random_inputs::<f16>(world_size, count, 1);
            assert_exact(&ranks, &inputs, Strategy::TwoShot);
            assert_exact(&ranks, &inputs, Strategy::OneShot);
        }
        assert_eq!(launches.load(Ordering::Relaxed), 3);
    }
}

fn a_codec_goes_pairwise_and_names_a_silent_rank(kind: DeviceKind) {
    let launches = Arc::new(AtomicUsize::new(0));
    let counted = launches.clone();
    let spy = FaultInjector::new(device(kind, 0), move |step| {
        let is_it = argument(step, &kernels::PAIRWISE_LOSSLESS).is_some();
        counted.fetch_add(is_it.into(), Ordering::Relaxed);
        Ok(())
    });
    let devices = [spy.device(), device(kind, 1), device(kind, 2)];
    let table = tuning_table(devices[0].name(), 3, r#""pairwise_above": 0, "lossless_above": 0"#);
    let mut options = within(2.0);
    options.tuning_table = Some(table.path().into());
    let (ranks, inputs) = (group_on(&devices, &options), random_inputs::<bf16>(3, 30_001, 1));
    assert_exact(&ranks, &inputs, Strategy::Auto);
    assert_eq!(launches.load(Ordering::Relaxed), 1);

    let mut present = [0, 2].map(|rank| (&ranks[rank], ranks[rank].buffer(&inputs[rank])));
    for (Rank { comm, stream }, tensor) in &mut present {
        comm.all_reduce_in_place(tensor, Strategy::Auto, stream).unwrap();
    }
    for (Rank { comm, stream }, _) in present {
        assert_error(comm.synchronize(stream).unwrap_err(), ErrorKind::Timeout, "rank 1");
    }
}

/// A slow peer may still be fetching the sums of the call before from there.
fn a_plan_that_has_not_heard_from_its_peers_leaves_staging_alone(kind: DeviceKind) {
    for make in [plans::direct_all_reduce, plans::pipelined_all_reduce] {
        let stage = Arc::new(AtomicPtr::<u8>::default());
        let noted = stage.clone();
        let spy = FaultInjector::new(device(kind, 0), move |step| {
            if let Some(group) = argument(step, &kernels::PROBE) {
                noted.store(group.stage[0].cast(), Ordering::Relaxed);
            }
            Ok(())
        });
        let silent = FaultInjector::new(device(kind, 1), |_| Ok(()));
        let ranks = group_on(&[spy.device(), silent.device()], &within(0.2));
        // SAFETY: the smallest staging is larger, and the workspace is idle.
        let staged =
            || unsafe { spy.device().peek(stage.load(Ordering::Relaxed), 1 << 18) }.unwrap();
        let (before, Rank { comm, stream }) = (staged(), &ranks[0]);
        let plan = Plan::parse(make(2).to_string().as_bytes()).unwrap();
        let [mut input, mut output] = [(); 2].map(|()| ranks[0].buffer(&[1f32; 1024]));
        comm.run_plan(&plan, &mut input, Some(&mut output), stream).unwrap();
        assert_error(comm.synchronize(stream).unwrap_err(), ErrorKind::Timeout, "rank 1");
        assert!(staged() == before);
    }
}

/// Rank 1's abort is lost on its way to the workspaces, as if it were slow, so rank 0 hears of it over
/// the sockets first. Rank 1's replay then reads whatever rank 0 has announced.
fn a_rank_that_hears_of_an_abort_is_not_blamed_for_it(kind: DeviceKind) {
    let aborter = FaultInjector::new(device(kind, 1), |step| {
        if argument(step, &kernels::SPREAD_ABORT).is_some() {
            bail!(System, "the launch is lost");
        }
        Ok(())
    });
    let devices = [device(kind, 0), aborter.device()];
    let ranks = group_on(&devices, &options_for(kind));
    let (Rank { comm, stream }, mut tensor) = (&ranks[1], ranks[1].buffer(&[1f32; 8]));
    let sum = || comm.all_reduce_in_place(&mut tensor, Strategy::Auto, stream);
    let graph = stream.capture(sum).unwrap();
    comm.abort();
    let heard = ranks[0].comm.allocate::<f32>(8, &ranks[0].stream).err().unwrap();
    devices[0].wait_for_all().unwrap();
    // SAFETY: the tensor and the communicator live.
    unsafe { graph.launch(stream) }.unwrap();
    for error in [heard, comm.synchronize(stream).unwrap_err()] {
        assert_error(error, ErrorKind::Aborted, "rank 1 aborted");
    }
}
