//! A communicator runs one call at a time. Calls on two streams that nothing orders may overlap,
//! and must then end in the right sum or in an error, never in a hang or a wrong sum.

use trt_allreduce::{DeviceKind, Error, ErrorKind, Stream, f16};

use crate::common::call_sequence::CallSequence;
use crate::common::group::*;

on_both_devices!(two_streams_in_order_give_the_sum, two_streams_give_the_sum_or_an_error);
through_shm_too!(two_streams_give_the_sum_or_an_error);

/// Alternates each rank's calls between two streams, with a wait between calls only if `ordered`.
/// Returns the errors of the ranks that failed, and checks the sums of the others.
fn play_on_two_streams(kind: DeviceKind, seed: u64, ordered: bool) -> Vec<Error> {
    let options = if ordered { options_for(kind) } else { within(1.0) };
    let ranks = chaotic_group(kind, 2, seed, &options);
    let calls = (0..2 + seed as usize % 4)
        .map(|index| ([8, 4104, 40_000][seed as usize % 3], CHOSEN[index / 2]));
    let sequence = CallSequence::<f16>::new(calls, 2, seed);
    let prepare = |rank| (rank, sequence.load(rank), Stream::new(rank.comm.device()).unwrap());
    let prepared: Vec<_> = ranks.iter().map(prepare).collect();
    let errors = in_parallel(&prepared, |(rank, loaded, other)| {
        // With an odd seed, rank 0 keeps to one stream. Its peer's overlapping calls must not give
        // it a wrong sum.
        let streams =
            [&rank.stream, if rank.comm.rank() as u64 >= seed % 2 { other } else { &rank.stream }];
        let played = sequence.play_on(rank, loaded, |index| {
            if ordered {
                streams[(index + 1) % 2].synchronize().unwrap();
            }
            streams[index % 2]
        });
        other.synchronize().unwrap();
        played.and(sequence.check(rank, loaded)).err()
    });
    errors.into_iter().flatten().collect()
}

fn two_streams_in_order_give_the_sum(kind: DeviceKind) {
    for seed in 0..12 {
        assert_eq!(play_on_two_streams(kind, seed, true), [], "seed {seed}");
    }
}

fn two_streams_give_the_sum_or_an_error(kind: DeviceKind) {
    let errors: Vec<_> = (0..30).flat_map(|seed| play_on_two_streams(kind, seed, false)).collect();
    for error in &errors {
        let (kind, cause) = match error.kind() {
            ErrorKind::Mismatch => (ErrorKind::Mismatch, "ranks disagree on the"),
            ErrorKind::Timeout => (ErrorKind::Timeout, "stayed silent"),
            _ => (ErrorKind::InvalidArgument, "ran two calls at once"),
        };
        assert_error(error.clone(), kind, cause);
    }
    // A GPU may happen to run the two streams in turn. The host device gives each its own threads,
    // so there some calls must have overlapped.
    let overlapped = errors.iter().any(|error| error.kind() == ErrorKind::InvalidArgument);
    assert!(overlapped || kind == DeviceKind::Cuda, "no overlap was reported: {errors:?}");
}
