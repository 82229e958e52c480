//! Products of random shapes at random alignments, back to back, eager and in graphs.

use proptest::prelude::{Just, Strategy as Cases, any, prop, prop_oneof};
use trt_allreduce::{Activation, DeviceKind, Element, Norm, NormMatMul, bf16, f16};

use super::bounds::assert_within;
use super::normed::Normed;
use super::summed::{Layer, layers, sum_of};
use crate::common::fuzz::for_any;
use crate::common::group::*;

on_both_devices!(
    any_sequence_of_products_is_within_rounding,
    any_normed_product_is_within_rounding
);
through_shm_too!(any_sequence_of_products_is_within_rounding);

fn shapes(most_tokens: usize) -> impl Cases<Value = (usize, usize, usize)> {
    let extent = |most: usize| prop_oneof![3 => (0..most / 8).prop_map(|it| 8 * it), 1 => 0..most];
    (prop_oneof![3 => 0..10usize, 1 => 0..=most_tokens], extent(700), extent(200))
}

fn offsets() -> impl Cases<Value = [usize; 8]> {
    prop_oneof![2 => Just([0; 8]), 1 => prop::array::uniform8(prop_oneof![Just(0), 0..9usize])]
}

fn any_sequence_of_products_is_within_rounding(kind: DeviceKind) {
    type Call = ((usize, usize, usize), usize, [([usize; 8], bool); 8]);
    fn check<T: Element>(ranks: &[Rank], calls: &[Call], in_graph: bool) {
        let all: Vec<_> = calls.iter().map(|it| layers::<T>(ranks.len(), it.0, it.1)).collect();
        let load = |r: usize| -> Vec<_> {
            let of_call = |(call, layers): (&Call, &Vec<Layer<T>>)| {
                layers[r].load(&ranks[r], call.2[r].0, call.2[r].1)
            };
            calls.iter().zip(&all).map(of_call).collect()
        };
        let loaded: Vec<_> = (0..ranks.len()).map(load).collect();
        let enqueue = |r: usize| {
            loaded[r]
                .iter()
                .zip(calls)
                .try_for_each(|(it, call)| it.enqueue(&ranks[r], EXACT[call.1 % 3]))
        };
        let capture = |r: usize| in_graph.then(|| ranks[r].stream.capture(|| enqueue(r)).unwrap());
        let graphs: Vec<_> = (0..ranks.len()).map(capture).collect();
        for (r, graph) in graphs.iter().enumerate() {
            // SAFETY: the buffers and the communicators live.
            graph
                .as_ref()
                .map_or_else(|| enqueue(r), |it| unsafe { it.launch(&ranks[r].stream) })
                .unwrap();
        }
        for (index, (call, layers)) in calls.iter().zip(&all).enumerate() {
            let outputs: Vec<_> = ranks
                .iter()
                .zip(&loaded)
                .map(|(rank, it)| it[index].result(rank).unwrap())
                .collect();
            assert_within(&outputs[0], &sum_of(layers), call);
            outputs.iter().for_each(|it| assert_same(it, &outputs[0], call));
        }
    }
    let call = (shapes(64), 0..12usize, prop::array::uniform8((offsets(), any::<bool>())));
    let cases = (1..=8usize, 0..u64::MAX >> 4, any::<bool>(), prop::collection::vec(call, 1..5));
    for_any(24, cases, |(world_size, seed, in_graph, calls)| {
        let ranks = chaotic_group(kind, world_size, seed, &options_for(kind));
        [check::<f16>, check::<bf16>][seed as usize % 2](&ranks, &calls, in_graph);
    });
}

fn any_normed_product_is_within_rounding(kind: DeviceKind) {
    fn check<T: Element, P: Element>(
        rank: &Rank,
        (tokens, depth, width): (usize, usize, usize),
        variant: usize,
        offsets: [usize; 8],
    ) {
        let call = NormMatMul::new(Norm::ALL[variant % 2], tokens, depth.max(1), width, T::DTYPE)
            .activation(Activation::ALL[variant / 2 % 4])
            .weight_offset((variant % 3) as f32 / 2.0);
        let layer = Normed::<T, P>::new(call, variant % 5 < 3, variant % 7 < 4);
        assert_within(&layer.run(rank, offsets).unwrap(), &layer.wanted(), (layer.call, variant));
    }
    let rank = group(kind, 1).remove(0);
    let checks = [check::<f16, f16>, check::<bf16, bf16>, check::<f16, f32>, check::<bf16, f32>];
    for_any(
        200,
        (shapes(80), 0..4usize, 0..840usize, offsets()),
        |(shape, types, variant, offsets)| {
            checks[types](&rank, shape, variant, offsets);
        },
    );
}
