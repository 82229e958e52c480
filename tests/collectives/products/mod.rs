//! Both products, against float64.

mod bounds;
mod normed;
mod placed;
mod random;
mod summed;

use trt_allreduce::{
    Activation, Buffer, DType, DeviceKind, Element, ErrorKind, MatMulAllReduce, MatMulOperands,
    Norm, NormMatMul, NormMatMulOperands, Result, Strategy, bf16, f16,
};

use self::bounds::{assert_within, random};
use self::normed::Normed;
use self::summed::{Layer, layers, run, sum_of, warm_up};
use crate::common::group::*;

on_both_devices!(
    a_product_and_its_sum_are_within_rounding_and_the_same_on_all_ranks,
    a_tokens_bits_depend_on_neither_its_batch_nor_the_strategy,
    ranks_that_disagree_on_a_product_get_a_mismatch,
    a_norm_and_its_product_are_within_rounding,
    tokens_that_overflow_or_underflow_when_weighted_are_right_and_change_no_other,
    a_constant_row_far_from_zero_gives_the_shift_at_any_depth,
    a_chain_of_mlps_renews_its_residual_in_place_in_a_graph,
    bad_shapes_and_types_are_refused_with_their_values,
);
through_shm_too!(a_product_and_its_sum_are_within_rounding_and_the_same_on_all_ranks);

/// Tokens, depth and width. They take every inner loop, and end within a packet, a step and a tile.
/// The last two are too long and too wide for one launch.
const SHAPES: [(usize, usize, usize); 9] = [
    (1, 256, 64),
    (8, 1160, 40),
    (13, 424, 96),
    (32, 328, 72),
    (3, 7, 5),
    (11, 101, 35),
    (0, 8, 8),
    (70, 64, 24),
    (2, 40, 1100),
];

/// The sizes of real layers, which would take the host device too long.
fn shapes_for(kind: DeviceKind) -> Vec<(usize, usize, usize)> {
    let real = [(1, 1792, 4096), (24, 2880, 576), (50, 512, 8192), (300, 256, 576)];
    SHAPES.into_iter().chain(real.into_iter().filter(|_| kind == DeviceKind::Cuda)).collect()
}

fn a_product_and_its_sum_are_within_rounding_and_the_same_on_all_ranks(kind: DeviceKind) {
    fn check<T: Element>(ranks: &[Rank], shape: (usize, usize, usize), variant: usize) {
        let layers = layers::<T>(ranks.len(), shape, variant);
        warm_up(ranks, &layers);
        let (outputs, case) =
            (run(ranks, &layers, EXACT[variant % 3]), (ranks.len(), shape, variant));
        let first = outputs[0].as_ref().unwrap();
        assert_within(first, &sum_of(&layers), case);
        outputs.iter().for_each(|it| assert_same(it.as_ref().unwrap(), first, case));
    }
    for world_size in [1, 2, 3, 8] {
        let ranks = chaotic_group(kind, world_size, 1, &options_for(kind));
        for (index, shape) in shapes_for(kind).into_iter().enumerate() {
            [check::<f16>, check::<bf16>][index % 2](&ranks, shape, index + world_size);
        }
    }
}

fn a_tokens_bits_depend_on_neither_its_batch_nor_the_strategy(kind: DeviceKind) {
    let (ranks, (depth, width)) = (group(kind, 3), (528, 72));
    let whole = layers::<f16>(3, (40, depth, width), 1);
    let wanted = run(&ranks, &whole, Strategy::OneShot).remove(0).unwrap();
    for (first, tokens) in [(0, 40), (0, 1), (35, 5), (7, 12), (3, 25)] {
        let mut part = whole.clone();
        for Layer { call, input, .. } in &mut part {
            (call.tokens, *input) =
                (tokens, input[first * call.depth..][..tokens * call.depth].into());
        }
        let found = run(&ranks, &part, Strategy::TwoShot).remove(0).unwrap();
        assert_same(&found, &wanted[first * width..][..tokens * width], (first, tokens));
    }
}

fn ranks_that_disagree_on_a_product_get_a_mismatch(kind: DeviceKind) {
    let agreed = layers::<f16>(2, (4, 16, 32), 3);
    let cases = [
        (layers(2, (8, 16, 16), 3).remove(1), "shape"),
        (layers(2, (4, 16, 32), 1).remove(1), "operation"),
        (Layer { residual: Some(random(128, 5, 4.0)), ..agreed[1].clone() }, "residual"),
        (Layer { bias: Some(random(32, 5, 4.0)), ..agreed[1].clone() }, "bias"),
    ];
    for (other, what) in cases {
        for outcome in run(&group(kind, 2), &[agreed[0].clone(), other], Strategy::Auto) {
            assert_error(
                outcome.unwrap_err(),
                ErrorKind::Mismatch,
                &format!("disagree on the {what}"),
            );
        }
    }
}

fn a_norm_and_its_product_are_within_rounding(kind: DeviceKind) {
    fn check<T: Element, P: Element>(
        rank: &Rank,
        (tokens, depth, width): (usize, usize, usize),
        variant: usize,
    ) {
        let call = NormMatMul::new(Norm::ALL[variant % 2], tokens, depth, width, T::DTYPE)
            .activation(Activation::ALL[variant / 2 % 4])
            .weight_offset((variant % 3) as f32 / 2.0);
        let layer = Normed::<T, P>::new(call, variant % 5 < 3, variant % 7 < 4);
        assert_within(&layer.run(rank, [0; 8]).unwrap(), &layer.wanted(), (layer.call, variant));
    }
    let rank = group(kind, 1).remove(0);
    let checks = [check::<f16, f16>, check::<bf16, bf16>, check::<f16, f32>, check::<bf16, f32>];
    for (index, shape) in shapes_for(kind).into_iter().enumerate() {
        for (types, check) in checks.iter().enumerate() {
            check(&rank, shape, 5 * index + types);
        }
    }
}

/// RMSNorm takes one pass, in which the input is only weighted, and a second for such tokens.
fn tokens_that_overflow_or_underflow_when_weighted_are_right_and_change_no_other(kind: DeviceKind) {
    let (rank, depth, width) = (group(kind, 1).remove(0), 520, 48);
    let call = NormMatMul::new(Norm::Rms, 20, depth, width, DType::Float16).eps(1e-14);
    let mut layer = Normed::<f16, f16>::new(call.activation(Activation::Silu), true, false);
    layer.norm_weight[depth / 2] = f16::from_f32(30.0);
    layer.input[2 * depth..][..depth].copy_from_slice(&random(depth, 9, 2e-6));
    layer.input[3 * depth..][..depth].fill(f16::ZERO);
    let whole = layer.run(&rank, [0; 8]).unwrap();
    assert_within(&whole, &layer.wanted(), "the batch");
    for (first, tokens) in [(0, 1), (2, 1), (3, 17), (5, 1), (4, 9)] {
        let mut part = layer.clone();
        (part.call.tokens, part.input) =
            (tokens, layer.input[first * depth..][..tokens * depth].into());
        assert_same(
            &part.run(&rank, [0; 8]).unwrap(),
            &whole[first * width..][..tokens * width],
            first,
        );
    }
}

/// The kernel fills a row up with zeros, which here lie millions of deviations from the mean.
fn a_constant_row_far_from_zero_gives_the_shift_at_any_depth(kind: DeviceKind) {
    let rank = group(kind, 1).remove(0);
    for depth in [1, 3, 8, 21, 72, 520] {
        let call = NormMatMul::new(Norm::Layer, 1, depth, 8, DType::Float16).weight_offset(1.0);
        let mut layer = Normed::<f16, f16>::new(call, false, false);
        layer.input.fill(f16::from_f32(32_768.0));
        assert_within(&layer.run(&rank, [0; 8]).unwrap(), &layer.wanted(), depth);
    }
}

/// Each kernel reads what the one before it wrote, which under PDL is still running when it starts. So
/// the chain must give the bits that it gives with a wait after each block.
fn a_chain_of_mlps_renews_its_residual_in_place_in_a_graph(kind: DeviceKind) {
    const BLOCKS: usize = 6;
    let (hidden, inner) = if kind == DeviceKind::Cuda { (4096, 512) } else { (96, 32) };
    for (world_size, tokens) in [(2, 1), (3, 20), (8, 9)] {
        let ranks = group(kind, world_size);
        let start = random::<f16>(tokens * hidden, 0, 1.0);
        let load = |rank: &Rank| {
            let weight = |seed| random(hidden * inner, 4 * rank.comm.rank() + seed, 0.03);
            let ones = vec![f16::ONE; hidden];
            let between = vec![f16::NAN; tokens * inner];
            [&start, &ones, &weight(1), &weight(2), &weight(3), &between].map(|it| rank.buffer(it))
        };
        let enqueue = |Rank { comm, stream }: &Rank, tensors: &[Buffer<f16>; 6]| {
            let [x, norm_weight, weight, gate, down, between] =
                tensors.each_ref().map(|it| it.as_ptr().cast_const());
            let up = NormMatMulOperands {
                input: x,
                norm_weight,
                shift: None,
                weight,
                bias: None,
                gate: Some(gate),
                gate_bias: None,
                output: between.cast_mut(),
                scratch: None,
            };
            let (residual, output) = (Some(x), x.cast_mut());
            let down = MatMulOperands {
                input: between,
                weight: down,
                bias: None,
                residual,
                output,
                scratch: None,
            };
            let first = NormMatMul::new(Norm::Rms, tokens, hidden, inner, DType::Float16);
            let second = MatMulAllReduce::new(tokens, inner, hidden, DType::Float16);
            // SAFETY: the buffers have the calls' sizes, and outlive the waits below.
            unsafe {
                comm.enqueue_norm_matmul(first.activation(Activation::Silu), up, stream.raw())?;
                comm.enqueue_matmul_all_reduce(second, down, stream.raw())
            }
        };
        let [stepped, chained] = [(); 2].map(|()| ranks.iter().map(load).collect::<Vec<_>>());
        for _ in 0..2 * BLOCKS {
            ranks.iter().zip(&stepped).for_each(|(rank, it)| enqueue(rank, it).unwrap());
            ranks.iter().for_each(|rank| rank.comm.synchronize(&rank.stream).unwrap());
        }
        let graphs: Vec<_> = std::iter::zip(&ranks, &chained)
            .map(|(rank, it)| {
                rank.stream.capture(|| (0..BLOCKS).try_for_each(|_| enqueue(rank, it)))
            })
            .collect();
        for (rank, graph) in
            [ranks.iter().zip(&graphs), ranks.iter().zip(&graphs)].into_iter().flatten()
        {
            // SAFETY: as above.
            unsafe { graph.as_ref().unwrap().launch(&rank.stream) }.unwrap();
        }
        let found: Vec<_> =
            ranks.iter().zip(&chained).map(|(rank, it)| rank.result(&it[0])).collect();
        let wanted = ranks[0].result(&stepped[0][0]);
        assert!(wanted != start && wanted.iter().all(|it| it.is_finite()));
        found.iter().for_each(|it| assert_same(it, &wanted, (world_size, tokens)));
    }
}

fn bad_shapes_and_types_are_refused_with_their_values(kind: DeviceKind) {
    let rank = group(kind, 1).remove(0);
    let refused = |outcome: Result<()>, text| {
        assert_error(outcome.unwrap_err(), ErrorKind::InvalidArgument, text);
    };
    let (ones, mut sixteen) = (rank.buffer(&[f16::ONE; 16]), rank.buffer(&[f16::ONE; 16]));
    let square = MatMulAllReduce::new(4, 4, 4, DType::Float16);
    for (call, text) in [
        (
            MatMulAllReduce::new(4, 4, 5, DType::Float16),
            "a width of 5, but the weight has 16 elements, not 20",
        ),
        (MatMulAllReduce::new(4, 4, 4, DType::Float32), "cannot take float32"),
        (MatMulAllReduce::new(4, 4, 4, DType::BFloat16), "needs bfloat16"),
        (MatMulAllReduce::new(4, 1 << 30, 4, DType::Float16), "a depth of 1073741824"),
        (square.strategy(Strategy::Ring), "cannot use ring"),
        (MatMulAllReduce::new(65, 4, 4, DType::Float16), "bytes of scratch memory, not 0"),
    ] {
        let output = &mut sixteen;
        let tensors = MatMulOperands {
            input: &ones,
            weight: &ones,
            bias: None,
            residual: None,
            output,
            scratch: None,
        };
        refused(rank.comm.run_matmul_all_reduce(call, tensors, &rank.stream), text);
    }
    let (weight, output) = (ones.as_ptr().cast_const(), sixteen.as_ptr());
    let in_place = MatMulOperands {
        input: output.cast_const(),
        weight,
        bias: None,
        residual: None,
        output,
        scratch: None,
    };
    // SAFETY: the buffers have the call's sizes.
    let outcome =
        unsafe { rank.comm.enqueue_matmul_all_reduce(square, in_place, rank.stream.raw()) };
    refused(outcome, "the input and the output overlap");

    let layer =
        |norm| Normed::<f16, f16>::new(NormMatMul::new(norm, 2, 8, 4, DType::Float16), true, true);
    let run = |layer: Normed<f16, f16>| layer.run(&rank, [0; 8]).map(drop);
    refused(run(Normed { shift: None, ..layer(Norm::Layer) }), "LayerNorm needs a shift");
    refused(run(Normed { weights: vec![random(32, 0, 1.0)], ..layer(Norm::Rms) }), "but no gate");
    let tensors = NormMatMulOperands {
        input: &ones,
        norm_weight: &ones,
        shift: None,
        weight: &ones,
        bias: None,
        gate: None,
        gate_bias: None,
        output: &mut sixteen,
        scratch: None,
    };
    let call = NormMatMul::new(Norm::Rms, 4, 4, 4, DType::Float16);
    refused(rank.comm.run_norm_matmul(call, tensors, &rank.stream), "has 16 elements, not 4");
    refused(run(Normed { call: layer(Norm::Rms).call.eps(-1.0), ..layer(Norm::Rms) }), "eps is -1");
}
