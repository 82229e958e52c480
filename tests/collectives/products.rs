//! Both products, against float64.

use trt_allreduce::{
    Activation, Buffer, DType, DeviceKind, Element, ErrorKind, MatMulAllReduce, MatMulOperands,
    Norm, NormMatMul, NormMatMulOperands, Result, Strategy, bf16, f16,
};

use crate::common::group::*;

on_both_devices!(
    a_product_and_its_sum_are_within_rounding_and_the_same_on_all_ranks,
    a_tokens_bits_depend_on_neither_its_batch_nor_the_strategy,
    ranks_that_disagree_on_a_product_get_a_mismatch,
    a_norm_and_its_product_are_within_rounding,
    a_chain_of_mlps_renews_its_residual_in_place_in_a_graph,
    bad_shapes_and_types_are_refused_with_their_values,
);
through_shm_too!(a_product_and_its_sum_are_within_rounding_and_the_same_on_all_ranks);

/// Tokens, depth and width. They take every inner loop, and end within a packet, a step and a tile.
/// The last two need several launches.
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
    let real = [(1, 1792, 4096), (24, 2880, 576), (50, 512, 8192)];
    SHAPES.into_iter().chain(real.into_iter().filter(|_| kind == DeviceKind::Cuda)).collect()
}

/// Values between -`scale` and `scale`.
fn random<T: Element>(count: usize, seed: usize, scale: f32) -> Vec<T> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        T::from_f32((state >> 32) as i32 as f32 / i32::MAX as f32 * scale)
    };
    (0..count).map(|_| next()).collect()
}

fn widened<T: Element>(values: &[T]) -> Vec<f64> {
    values.iter().map(|it| it.to_f32().into()).collect()
}

/// The most by which rounding to `T` changes a value, as a share of it.
fn rounding<T: Element>() -> f64 {
    if T::DTYPE == DType::Float16 { 0.5f64.powi(11) } else { 0.5f64.powi(8) }
}

/// A value, and the most by which a right kernel can miss it.
#[derive(Clone, Copy, Debug, Default)]
struct Bounded {
    value: f64,
    error: f64,
}

impl Bounded {
    /// Each of the `row`'s elements may be off by that share, and the sum is in float32.
    fn dot(row: &[f64], weight: &[f64], share: f64) -> Self {
        let terms = || row.iter().zip(weight).map(|(a, b)| a * b);
        Self { value: terms().sum(), error: terms().map(f64::abs).sum::<f64>() * (share + 1e-6) }
    }

    fn rounded<T: Element>(self) -> Self {
        let rounding = (self.value.abs() + self.error) * rounding::<T>() + 1e-7;
        Self { error: self.error + rounding, ..self }
    }

    fn plus(self, other: Self) -> Self {
        Self { value: self.value + other.value, error: self.error + other.error }
    }

    fn plus_exact(self, value: f64) -> Self {
        self.plus(Self { value, error: value.abs() * 1e-6 })
    }
}

#[track_caller]
fn assert_within<T: Element>(found: &[T], wanted: &[Bounded], case: impl std::fmt::Debug) {
    assert_eq!(found.len(), wanted.len());
    for (i, (found, wanted)) in widened(found).into_iter().zip(wanted).enumerate() {
        let is_near = (found - wanted.value).abs() <= wanted.error;
        assert!(is_near, "{case:?}: element {i} is {found}, not {wanted:?}");
    }
}

fn scratch<T: Element>(rank: &Rank, bytes: usize) -> Option<Buffer<T>> {
    (bytes > 0).then(|| Buffer::zeroed(bytes.div_ceil(2), &rank.stream).unwrap())
}

/// One rank's tensors of a row-parallel layer.
#[derive(Clone)]
struct Layer<T> {
    call: MatMulAllReduce,
    input: Vec<T>,
    weight: Vec<T>,
    bias: Option<Vec<T>>,
    residual: Option<Vec<T>>,
}

/// The last rank has half the depth, as with uneven heads. The bits of `added` choose the bias and the
/// residual.
fn layers<T: Element>(
    ranks: usize,
    (tokens, depth, width): (usize, usize, usize),
    added: usize,
) -> Vec<Layer<T>> {
    let of_rank = |rank| {
        let depth = if rank > 0 && rank + 1 == ranks { depth / 2 } else { depth };
        Layer {
            call: MatMulAllReduce::new(tokens, depth, width, T::DTYPE),
            input: random(tokens * depth, rank, 2.0),
            weight: random(width * depth, 10 + rank, 0.1),
            bias: (added & 1 != 0).then(|| random(width, 20, 1.0)),
            residual: (added & 2 != 0).then(|| random(tokens * width, 21, 4.0)),
        }
    };
    (0..ranks).map(of_rank).collect()
}

fn run<T: Element>(ranks: &[Rank], layers: &[Layer<T>], strategy: Strategy) -> Vec<Result<Vec<T>>> {
    let mut buffers: Vec<_> = std::iter::zip(ranks, layers)
        .map(|(rank, it)| {
            let unwritten = vec![T::from_f32(f32::NAN); it.call.tokens * it.call.width];
            let added = [&it.bias, &it.residual].map(|it| it.as_ref().map(|it| rank.buffer(it)));
            let scratch = scratch(rank, it.call.scratch_bytes());
            (
                rank.buffer(&it.input),
                rank.buffer(&it.weight),
                added,
                rank.buffer(&unwritten),
                scratch,
            )
        })
        .collect();
    for ((Rank { comm, stream }, layer), buffers) in ranks.iter().zip(layers).zip(&mut buffers) {
        let (input, weight, [bias, residual], output, scratch) = buffers;
        let (bias, residual, scratch) = (bias.as_ref(), residual.as_ref(), scratch.as_mut());
        let tensors =
            MatMulOperands { input: &*input, weight: &*weight, bias, residual, output, scratch };
        // After a mismatch, a later rank may be refused. Its status below is the same error.
        let launched = comm.run_matmul_all_reduce(layer.call.strategy(strategy), tensors, stream);
        assert!(launched.is_ok() || comm.status().is_err(), "{launched:?}");
    }
    std::iter::zip(ranks, &buffers)
        .map(|(Rank { comm, stream }, it)| {
            comm.synchronize(stream).and_then(|()| it.3.to_vec(stream))
        })
        .collect()
}

/// Each rank's term is rounded, and then the total.
fn sum_of<T: Element>(layers: &[Layer<T>]) -> Vec<Bounded> {
    let Layer { call: MatMulAllReduce { tokens, width, .. }, bias, residual, .. } = &layers[0];
    let mut sums = vec![Bounded::default(); tokens * width];
    for layer in layers {
        let (depth, input, weight) =
            (layer.call.depth, widened(&layer.input), widened(&layer.weight));
        for (i, sum) in sums.iter_mut().enumerate() {
            let term = Bounded::dot(
                &input[i / width * depth..][..depth],
                &weight[i % width * depth..],
                0.0,
            );
            *sum = sum.plus(term.rounded::<T>());
        }
    }
    let at =
        |values: &Option<Vec<T>>, i: usize| values.as_ref().map_or(0.0, |it| it[i].to_f32().into());
    let finish = |(i, sum): (usize, Bounded)| {
        sum.plus_exact(at(bias, i % width)).plus_exact(at(residual, i)).rounded::<T>()
    };
    sums.into_iter().enumerate().map(finish).collect()
}

fn a_product_and_its_sum_are_within_rounding_and_the_same_on_all_ranks(kind: DeviceKind) {
    fn check<T: Element>(ranks: &[Rank], shape: (usize, usize, usize), variant: usize) {
        let layers = layers::<T>(ranks.len(), shape, variant);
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

fn activated(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => {
            // The standard library has no erf, so this integrates the normal density by Simpson's rule.
            let density = |at: f64| (-at * at / 2.0).exp() / std::f64::consts::TAU.sqrt();
            let step = x.clamp(-8.0, 8.0) / 64.0;
            let part = |at: f64| density(at) + 4.0 * density(at + step / 2.0) + density(at + step);
            x * (0.5 + (0..64).map(|i| part(f64::from(i) * step)).sum::<f64>() * step / 6.0)
        }
        Activation::GeluTanh => {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
            x * (1.0 + inner.tanh()) / 2.0
        }
        _ => x,
    }
}

/// The tensors of a column-parallel layer, whose norm has parameters of type `P`.
struct Normed<T, P> {
    call: NormMatMul,
    input: Vec<T>,
    norm_weight: Vec<P>,
    shift: Option<Vec<P>>,
    /// The weight, and the gate if there is one.
    weights: Vec<Vec<T>>,
    /// Empty, or one for each of those.
    biases: Vec<Vec<T>>,
}

impl<T: Element, P: Element> Normed<T, P> {
    /// The first token has a channel as large as real models have, and the second a mean far from zero.
    fn new(call: NormMatMul, is_gated: bool, is_biased: bool) -> Self {
        let NormMatMul { norm, tokens, depth, width, .. } = call;
        let shaped = |(i, value): (usize, f32)| match i / depth {
            0 if i == depth / 2 => T::from_f32(40_000.0),
            1 => T::from_f32(value + 100.0),
            _ => T::from_f32(value),
        };
        let each = |count, seed, scale| {
            (0..=usize::from(is_gated)).map(|it| random(count, seed + it, scale)).collect()
        };
        Self {
            call: call.norm_dtype(P::DTYPE),
            input: random(tokens * depth, 1, 2.0).into_iter().enumerate().map(shaped).collect(),
            norm_weight: random(depth, 2, 4.0),
            shift: norm.has_shift().then(|| random(depth, 3, 1.0)),
            weights: each(width * depth, 4, (depth as f32).sqrt().recip()),
            biases: if is_biased { each(width, 6, 1.0) } else { Vec::new() },
        }
    }

    fn normed(&self, row: &[f64]) -> Vec<f64> {
        let mean_of =
            |values: &mut dyn Iterator<Item = f64>| values.sum::<f64>() / row.len() as f64;
        let mean = if self.shift.is_some() { mean_of(&mut row.iter().copied()) } else { 0.0 };
        let variance = mean_of(&mut row.iter().map(|it| (it - mean).powi(2)));
        let scale = (variance + f64::from(self.call.eps)).sqrt().recip();
        let element = |(i, x): (usize, &f64)| {
            let weight = self.norm_weight[i].to_f32() + self.call.weight_offset;
            let shift = self.shift.as_ref().map_or(0.0, |it| it[i].to_f32());
            (x - mean) * scale * f64::from(weight) + f64::from(shift)
        };
        row.iter().enumerate().map(element).collect()
    }

    /// The normed input is rounded, and then the result. No activation is steeper than 1.2.
    fn wanted(&self) -> Vec<Bounded> {
        let NormMatMul { depth, width, activation, .. } = self.call;
        let weights: Vec<_> = self.weights.iter().map(|it| widened(it)).collect();
        let element = |row: &[f64], column: usize| {
            let product = |which: usize| {
                let bias = self.biases.get(which).map_or(0.0, |it| it[column].to_f32().into());
                Bounded::dot(row, &weights[which][column * depth..], rounding::<T>())
                    .plus_exact(bias)
            };
            let gate = product(weights.len() - 1);
            let (value, error) = (activated(activation, gate.value), 1.2 * gate.error + 1e-5);
            let own =
                if weights.len() == 2 { product(0) } else { Bounded { value: 1.0, error: 0.0 } };
            let error = error * (own.value.abs() + own.error) + value.abs() * own.error;
            Bounded { value: value * own.value, error }.rounded::<T>()
        };
        let rows: Vec<_> = widened(&self.input).chunks(depth).map(|it| self.normed(it)).collect();
        rows.iter().flat_map(|row| (0..width).map(|column| element(row, column))).collect()
    }

    fn run(&self, rank: &Rank) -> Result<Vec<T>> {
        let load =
            |tensors: &[Vec<T>]| tensors.iter().map(|it| rank.buffer(it)).collect::<Vec<_>>();
        let (weights, biases) = (load(&self.weights), load(&self.biases));
        let shift = self.shift.as_ref().map(|it| rank.buffer(it));
        let mut output =
            rank.buffer(&vec![T::from_f32(f32::NAN); self.call.tokens * self.call.width]);
        let mut scratch = scratch(rank, self.call.scratch_bytes());
        let tensors = NormMatMulOperands {
            input: &rank.buffer(&self.input),
            norm_weight: &rank.buffer(&self.norm_weight),
            shift: shift.as_ref(),
            weight: &weights[0],
            bias: biases.first(),
            gate: weights.get(1),
            gate_bias: biases.get(1),
            output: &mut output,
            scratch: scratch.as_mut(),
        };
        rank.comm.run_norm_matmul(self.call, tensors, &rank.stream)?;
        Ok(rank.result(&output))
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
        assert_within(&layer.run(rank).unwrap(), &layer.wanted(), (layer.call, variant));
    }
    let rank = group(kind, 1).remove(0);
    let checks = [check::<f16, f16>, check::<bf16, bf16>, check::<f16, f32>, check::<bf16, f32>];
    for (index, shape) in shapes_for(kind).into_iter().enumerate() {
        for (types, check) in checks.iter().enumerate() {
            check(&rank, shape, 5 * index + types);
        }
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
    let run = |layer: Normed<f16, f16>| layer.run(&rank).map(drop);
    refused(run(Normed { shift: None, ..layer(Norm::Layer) }), "LayerNorm needs a shift");
    refused(run(Normed { weights: vec![random(32, 0, 1.0)], ..layer(Norm::Rms) }), "but no gate");
    refused(
        run(Normed { norm_weight: random(7, 0, 1.0), ..layer(Norm::Rms) }),
        "has 7 elements, not 8",
    );
    refused(run(Normed { call: layer(Norm::Rms).call.eps(-1.0), ..layer(Norm::Rms) }), "eps is -1");
}
