//! Whatever is dropped first, nothing is freed while in use, and nothing is left.

use std::any::Any;

use crate::common::group::*;
use crate::common::rank_process::{Order, Place, RankProcess};
use crate::device::FaultInjector;
use crate::{Buffer, DeviceKind, ErrorKind, Strategy, UniqueId};

on_both_devices!(
    any_drop_order_is_safe_with_a_call_in_flight,
    a_rank_frees_all_at_once_though_a_peer_still_writes_to_it
);

/// The 24 orders of a rank's four objects come round in turn, while the ranks' turns are shuffled.
/// The output outlives them, to show that the call in flight ended well.
fn any_drop_order_is_safe_with_a_call_in_flight(kind: DeviceKind) {
    let injectors = [0, 1].map(|rank| FaultInjector::new(device(kind, rank), |_| Ok(())));
    let devices = injectors.each_ref().map(FaultInjector::device);
    let readers = devices.each_ref().map(|device| crate::Stream::new(device).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for cycle in 0..200 {
        let ranks = group_on(&devices, &options_for(kind));
        let inputs = random_inputs::<f32>(2, 5000, cycle as u64);
        let (mut tensors, mut outputs) =
            (allocate::<f32>(&ranks, |_| 5000), allocate::<f32>(&ranks, |_| 5000));
        let mut graphs = Vec::new();
        for (r, Rank { comm, stream }) in ranks.iter().enumerate() {
            tensors[r].write(&inputs[r], stream).unwrap();
            let strategy = [Strategy::OneShot, Strategy::TwoShot][cycle / 24 % 2];
            graphs.push(
                stream
                    .capture(|| comm.all_reduce(&tensors[r], &mut outputs[r], strategy, stream))
                    .unwrap(),
            );
        }
        // SAFETY: what a launched graph names waits for the device when dropped.
        (0..2).for_each(|r| unsafe { graphs[r].launch(&ranks[r].stream) }.unwrap());

        let owned = |((Rank { comm, stream }, tensor), graph): ((Rank, Buffer<f32>), _)| -> Vec<Box<dyn Any>> {
            vec![Box::new(comm), Box::new(stream), Box::new(tensor), Box::new(graph)]
        };
        let mut objects: Vec<_> = ranks.into_iter().zip(tensors).zip(graphs).map(owned).collect();
        let mut turns = [0, 0, 0, 0, 1, 1, 1, 1];
        random.shuffle(&mut turns);
        for r in turns {
            let left = objects[r].len();
            objects[r].remove(cycle % 24 / (1..left).product::<usize>() % left);
        }
        (0..2).for_each(|r| {
            assert_same(&outputs[r].to_vec(&readers[r]).unwrap(), &exact_sum(&inputs), cycle)
        });
        drop(outputs);
        assert_eq!(
            injectors.each_ref().map(|injector| injector.held()),
            [1, 1],
            "only the readers, in cycle {cycle}"
        );
    }
}

fn a_rank_frees_all_at_once_though_a_peer_still_writes_to_it(kind: DeviceKind) {
    let (injector, id) =
        (FaultInjector::new(device(kind, 0), |_| Ok(())), UniqueId::new().unwrap());
    let peer = RankProcess::start(1).remove(0);
    peer.order(Order::Join(Place::new(id, 1, 2, 3.0)));
    drop(Place::new(id, 0, 2, 30.0).join(&injector.device()).unwrap());
    peer.done();
    assert_eq!(injector.held(), 0);
    // The peer's mapping has kept the memory alive, so its call merely finds nobody there.
    let (error, _) = peer.order(Order::Reduce(1)).failure();
    assert_error(error, ErrorKind::Timeout, "rank 0 stayed silent");
}
