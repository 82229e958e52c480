//! Each step of set-up is late, fails or misleads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::argument;
use crate::abi::trtar_control;
use crate::common::Need;
use crate::common::group::*;
use crate::common::process::{installed, mpirun, run};
use crate::common::rank_process::{Order, Place, RankProcess, reduce_once, this_test};
use crate::device::{FaultInjector, Memory, Step};
use crate::error::{Result, bail};
use crate::kernels;
use crate::{Communicator, DeviceKind, ErrorKind, Strategy, Transport, UniqueId};

on_both_devices!(
    a_rank_may_be_late_at_any_step,
    any_failed_step_reaches_every_rank_and_leaks_nothing,
    lost_writes_are_named_by_the_pair,
    a_self_test_that_stalls_leads_to_shm,
    a_failed_exchange_ends_an_mpirun_job,
);

/// Rank 0 of three. Rank 1 is a thread and rank 2 a process, so every kind of step occurs.
struct Trio {
    kind: DeviceKind,
    process: RankProcess,
}

impl Trio {
    fn new(kind: DeviceKind) -> Self {
        Self { kind, process: RankProcess::start(1).remove(0) }
    }

    /// A device that calls `meddle` at its step number `at`, and lists its steps.
    fn injector(
        &self,
        at: usize,
        inject: fn() -> Result<()>,
    ) -> (Arc<FaultInjector>, Arc<Mutex<Vec<&'static str>>>) {
        let steps = Arc::<Mutex<Vec<_>>>::default();
        let (listed, next) = (steps.clone(), AtomicUsize::new(0));
        let hook = move |step: Step| {
            listed.lock().unwrap().push(if let Step::Named(name) = step { name } else { "launch" });
            if next.fetch_add(1, Ordering::Relaxed) == at { inject() } else { Ok(()) }
        };
        (FaultInjector::new(device(self.kind, 0), hook), steps)
    }

    /// The rank process's reply is left to the caller.
    fn join<T: Send>(
        &self,
        first: &Arc<FaultInjector>,
        then: impl Fn(Result<Communicator>) -> T + Sync,
    ) -> Vec<T> {
        let (id, second) =
            (UniqueId::new().unwrap(), FaultInjector::new(device(self.kind, 1), |_| Ok(())));
        self.process.order(Order::Join(Place::new(id, 2, 3, 20.0)));
        in_parallel([first.device(), second.device()].into_iter().enumerate(), |(rank, device)| {
            then(Communicator::new(&device, 3, id, rank, &within(20.0)))
        })
    }

    fn steps(&self) -> Vec<&'static str> {
        let (injector, steps) = self.injector(usize::MAX, || Ok(()));
        let comms = self.join(&injector, Result::unwrap);
        self.process.done();
        self.process.order(Order::Drop);
        in_parallel(comms, drop);
        self.process.done();
        let steps = steps.lock().unwrap().clone();
        for name in [
            "allocate",
            "allocate_pinned",
            "fill",
            "allocate_shared",
            "import",
            "reach",
            "launch",
            "copy",
            "wait",
        ] {
            assert!(steps.contains(&name), "{steps:?}");
        }
        steps
    }
}

/// The test mostly sleeps, so on the host device several groups share the steps.
fn a_rank_may_be_late_at_any_step(kind: DeviceKind) {
    let groups = if kind == DeviceKind::Host { 8 } else { 1 };
    in_parallel(RankProcess::start(2 * groups).chunks_mut(2).zip(0..), |(peers, first)| {
        be_late_at(kind, peers, (first..).step_by(groups))
    });
}

/// The two others are processes, as on a GPU a thread's allocations would wait for their calls.
fn be_late_at(kind: DeviceKind, processes: &[RankProcess], steps: impl Iterator<Item = usize>) {
    for at in steps {
        let (id, next) = (UniqueId::new().unwrap(), Arc::new(AtomicUsize::new(0)));
        for (rank, process) in processes.iter().enumerate() {
            process
                .order(Order::Join(Place::new(id, rank + 1, 3, 20.0)))
                .order(Order::Reduce(1))
                .order(Order::Drop);
        }
        let taken = next.clone();
        let late = FaultInjector::new(device(kind, 0), move |_| {
            if next.fetch_add(1, Ordering::Relaxed) == at {
                std::thread::sleep(Duration::from_secs(1));
            }
            Ok(())
        });
        // Step 0 is the rank's own stream, before it has met anyone.
        let rank = Place::new(id, 0, 3, 20.0).join(&late.device()).unwrap();
        let was_the_last = taken.load(Ordering::Relaxed) <= at + 1;
        reduce_once(&rank, 1).unwrap();
        drop(rank);
        processes.iter().for_each(|process| (0..3).for_each(|_| process.done()));
        if was_the_last {
            return assert!(at > 10);
        }
    }
}

fn any_failed_step_reaches_every_rank_and_leaks_nothing(kind: DeviceKind) {
    let trio = Trio::new(kind);
    for (at, name) in trio.steps().into_iter().enumerate() {
        let (injector, _) = trio.injector(at, || bail!(System, "out of memory"));
        let errors = trio.join(&injector, Result::unwrap_err);
        let kinds = [ErrorKind::System, ErrorKind::PeerFailed, ErrorKind::PeerFailed];
        for (error, kind) in errors.into_iter().chain([trio.process.failure().0]).zip(kinds) {
            assert_error(error, kind, "out of memory");
        }
        assert_eq!(injector.held(), 0, "after step {at}, {name}");
    }
}

fn lost_writes_are_named_by_the_pair(kind: DeviceKind) {
    let nowhere = Memory::allocate(&device(kind, 2), size_of::<trtar_control>()).unwrap();
    let address = nowhere.address();
    let devices = [0, 1, 2].map(|rank| {
        let lossy = FaultInjector::new(device(kind, rank), move |step| {
            if let Some(group) = argument(step, &kernels::PROBE).filter(|_| rank == 2) {
                group.controls[1] = address as _;
            }
            Ok(())
        });
        lossy.device()
    });
    let id = UniqueId::new().unwrap();
    for error in in_parallel(0..3, |rank| {
        Communicator::new(&devices[rank], 3, id, rank, &options()).unwrap_err()
    }) {
        assert_error(error, ErrorKind::Unavailable, "writes from rank 2 to rank 1 are lost");
    }
}

/// Rank 1 passes the probe, but the data of its calls over p2p goes nowhere.
fn a_self_test_that_stalls_leads_to_shm(kind: DeviceKind) {
    let nowhere = Memory::allocate(&device(kind, 1), options().workspace_bytes).unwrap();
    let address = nowhere.address();
    let lossy = FaultInjector::new(device(kind, 1), move |step| {
        if let Some(call) =
            argument(step, &kernels::ONESHOT).filter(|it| it.group.in_host_memory == 0)
        {
            call.group.lamport[1] = address as _;
        }
        Ok(())
    });
    let (devices, id) = ([device(kind, 0), lossy.device()], UniqueId::new().unwrap());
    let ranks =
        in_parallel(0..2, |rank| Rank::join(&devices[rank], id, rank, 2, &within(4.0)).unwrap());
    assert!(ranks.iter().all(|rank| rank.comm.transport() == Transport::Shm));
    assert_exact(&ranks, &random_inputs::<f32>(2, 1000, 1), Strategy::OneShot);
}

/// The job's ranks are this test again. Their deadline is far beyond the 10 seconds allowed.
fn a_failed_exchange_ends_an_mpirun_job(kind: DeviceKind) {
    if let Ok(rank) = std::env::var("OMPI_COMM_WORLD_RANK").map(|rank| rank.parse().unwrap()) {
        let failing = FaultInjector::new(device(kind, rank), move |step| match step {
            Step::Named("import") if rank == 1 => bail!(System, "bad handle"),
            _ => Ok(()),
        });
        let error = Communicator::from_env(&failing.device(), &within(60.0)).unwrap_err();
        eprintln!("{error}");
        std::process::exit(7);
    }
    if installed("mpirun", if kind == DeviceKind::Host { Need::Tools } else { Need::Gpu }) {
        let start = Instant::now();
        run(&mut mpirun(3, &this_test())).exits(7).says("mapping the memory of rank 0: bad handle");
        assert!(start.elapsed() < Duration::from_secs(10), "{:?}", start.elapsed());
    }
}
