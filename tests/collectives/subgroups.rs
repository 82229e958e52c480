//! `split`: who gets which rank, and that the new groups are apart from each other and the old one.

use trt_allreduce::{AllReduce, Communicator, DType, DeviceKind, ErrorKind, Stream};

use crate::common::group::*;

on_both_devices!(
    four_ranks_sum_two_by_two_both_ways_at_once,
    keys_order_the_ranks_and_no_color_gives_none
);
through_shm_too!(four_ranks_sum_two_by_two_both_ways_at_once);

fn four_ranks_sum_two_by_two_both_ways_at_once(kind: DeviceKind) {
    let ranks = group(kind, 4);
    let parts = in_parallel(&ranks, |Rank { comm, .. }| {
        let rank = comm.rank() as u32;
        [rank / 2, rank % 2].map(|color| comm.split(Some(color), None).unwrap().unwrap())
    });
    let with_stream =
        |comm: Communicator| Rank { stream: Stream::new(comm.device()).unwrap(), comm };
    let parts: Vec<_> = parts.into_iter().flatten().map(with_stream).collect();
    ranks[0].comm.abort();
    drop(ranks);

    let term = |(index, part): (usize, &Rank)| part.buffer(&[10f32.powi(index as i32 / 2); 999]);
    let mut tensors: Vec<_> = parts.iter().enumerate().map(term).collect();
    for (Rank { comm, stream }, tensor) in parts.iter().zip(&mut tensors) {
        comm.run_in_place(AllReduce::new(999, DType::Float32), tensor, stream).unwrap();
    }
    let sums = parts.iter().zip(&tensors).map(|(part, tensor)| part.result(tensor));
    let wanted = [11.0, 101.0, 11.0, 1010.0, 1100.0, 101.0, 1100.0, 1010.0];
    assert_eq!(Vec::from_iter(sums), wanted.map(|sum| [sum; 999]));
}

fn keys_order_the_ranks_and_no_color_gives_none(kind: DeviceKind) {
    let ranks = group(kind, 5);
    let choices = [
        (Some(7), Some(0)),
        (None, None),
        (Some(7), Some(-1)),
        (Some(7), Some(0)),
        (Some(0), None),
    ];
    let places = in_parallel(ranks.iter().zip(choices), |(rank, (color, key))| {
        rank.comm.split(color, key).unwrap().map(|part| (part.rank(), part.world_size()))
    });
    assert_eq!(places, [Some((1, 3)), None, Some((0, 3)), Some((2, 3)), Some((0, 1))]);

    std::thread::scope(|scope| {
        let alone = scope.spawn(|| ranks[0].comm.split(Some(0), None).unwrap_err());
        ranks[0].comm.abort();
        assert_eq!(alone.join().unwrap().kind(), ErrorKind::Aborted);
    });
}
