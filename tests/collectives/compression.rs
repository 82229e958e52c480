//! The lossless codec keeps every bit, and int8 keeps to its bound. `random_sequences` has the
//! lossless codec's property test.

use proptest::prelude::any;
use proptest::sample::select;
use trt_allreduce::{
    AllReduce, AllReduceNorm, Communicator, Compression, DType, DeviceKind, Element, ErrorKind,
    Exchange, MatMulAllReduce, MatMulOperands, Norm, NormOperands, Options, Pattern, Strategy,
    Transport, UniqueId, bf16, f16,
};

use crate::common::fuzz::for_any;
use crate::common::group::*;
use crate::common::test_case::{Call, Placement, TestCase};

on_both_devices!(
    lossless_carries_every_pattern,
    each_setting_compresses_only_its_own_calls,
    int8_keeps_to_its_bound,
    int8_confines_a_huge_value_an_infinity_and_a_nan,
    under_int8_a_row_has_the_same_bits_in_any_batch,
    int8_gives_the_same_bits_pairwise_as_staged,
    int8_rounds_the_sum_of_a_fused_call_and_not_its_residual,
);
through_shm_too!(lossless_carries_every_pattern, int8_keeps_to_its_bound);

const GROUP: usize = 32;
/// The most elements of 16 bits that a codec leaves alone by default.
const SHORT: usize = 256 << 10;

fn under(compression: Compression, kind: DeviceKind) -> Options {
    let mut options = options_for(kind);
    (options.compression, options.allow_inexact) = (compression, compression == Compression::Int8);
    options
}

/// A group that rounds sums of any size.
fn int8_group(kind: DeviceKind, world_size: usize, seed: u64) -> Vec<Rank> {
    int8_group_with(kind, world_size, seed, r#""int8_above": 0"#)
}

fn int8_group_with(kind: DeviceKind, world_size: usize, seed: u64, thresholds: &str) -> Vec<Rank> {
    let table = tuning_table(device(kind, 0).name(), world_size, thresholds);
    let mut options = under(Compression::Int8, kind);
    options.tuning_table = Some(table.path().into());
    chaotic_group(kind, world_size, seed, &options)
}

/// The lossless calls so far, and those in int8.
fn compressed(ranks: &[Rank]) -> (u64, u64) {
    let counts = ranks[0].comm.call_counts(&ranks[0].stream).unwrap();
    (counts.lossless, counts.int8)
}

fn exchange<T: Element>(ranks: &[Rank], pattern: Pattern, inputs: &[Vec<T>]) -> Vec<Vec<T>> {
    let (shards_in, shards_out) = pattern.shards(ranks.len());
    let call = Exchange::new(pattern, inputs[0].len() / shards_in, T::DTYPE);
    let blank = vec![T::from_f32(f32::NAN); call.count * shards_out];
    let mut loaded: Vec<_> = ranks
        .iter()
        .zip(inputs)
        .map(|(it, input)| (it, it.buffer(input), it.buffer(&blank)))
        .collect();
    for (rank, input, output) in &mut loaded {
        rank.comm.run(call, input, output, &rank.stream).unwrap();
    }
    loaded.iter().map(|(rank, _, output)| rank.result(output)).collect()
}

/// Each pattern comes among its neighbours, among random ones, and in a group of ones, of zeros and
/// of all ones. Then come groups whose exponents just fit in the codec's window, or just do not.
fn lossless_carries_every_pattern(kind: DeviceKind) {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    let mut shuffled = all.clone();
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
    let alone = all.iter().flat_map(|&pattern| {
        let filler = [0x3f80, 0, 0xffff][usize::from(pattern) % 3];
        (0..GROUP).map(move |i| if i == usize::from(pattern) % GROUP { pattern } else { filler })
    });
    let spread = (0..256u16).flat_map(|top| (11..15).map(move |width| (top, width)));
    let spread = spread.flat_map(|(top, width)| {
        (0..GROUP as u16).map(move |i| i << 15 | top.saturating_sub(i % width) << 7 | (4 * i + 3))
    });
    let bits: Vec<u16> = all.iter().copied().chain(shuffled).chain(alone).chain(spread).collect();
    let own: Vec<_> = bits.iter().copied().map(bf16::from_bits).collect();

    let ranks = group_with(kind, 2, &under(Compression::Lossless, kind));
    for output in exchange(&ranks, Pattern::AllGather, &[own.clone(), own.clone()]) {
        assert!(output.iter().map(|it| it.to_bits()).eq(bits.repeat(2)));
    }
    assert_exact(&ranks, &[vec![bf16::NEG_ZERO; own.len()], own], Strategy::Auto);
    assert_eq!(compressed(&ranks), (2, 0));
}

/// Every call here must be exact, so none may take int8.
fn each_setting_compresses_only_its_own_calls(kind: DeviceKind) {
    let sum = |count, dtype, strategy| Call::Sum(AllReduce::new(count, dtype).strategy(strategy));
    let norm = |hidden, scale: Option<f32>| Call::Norm {
        call: AllReduceNorm::new(Norm::Rms, SHORT / 1024 + 1, hidden, DType::BFloat16)
            .out_scale(scale),
        biased: true,
    };
    let copy = Call::Exchange(Exchange::new(Pattern::AllToAll, SHORT / 2 + 1, DType::BFloat16));
    let long = sum(SHORT + 1, DType::BFloat16, Strategy::Auto);
    let of_lossless = [
        (long, 1),
        (copy, 1),
        (norm(1032, None), 1),
        (norm(1024, Some(0.5)), 1),
        (norm(1025, None), 0),
        (sum(SHORT, DType::BFloat16, Strategy::Auto), 0),
        (sum(SHORT + 1, DType::Float16, Strategy::Auto), 0),
        (sum(SHORT + 1, DType::BFloat16, Strategy::OneShot), 0),
    ];
    let of_int8 = [
        sum(SHORT, DType::Float16, Strategy::Auto),
        sum(SHORT + 1, DType::Float16, Strategy::TwoShot),
        sum(SHORT + 1, DType::Float32, Strategy::Auto),
        norm(1032, None),
        norm(1024, Some(0.5)),
        copy,
    ];
    let check = |options: &Options, calls: &[(Call, u64)]| {
        let ranks = group_with(kind, 2, options);
        for &(call, added) in calls {
            let before = compressed(&ranks).0;
            TestCase::new(call, 2, 1, |_| Placement::default()).run(&ranks);
            assert_eq!(compressed(&ranks), (before + added, 0), "{call:?}");
        }
    };
    check(&under(Compression::Lossless, kind), &of_lossless);
    check(&under(Compression::Int8, kind), &of_int8.map(|call| (call, 0)));
    let table = tuning_table(device(kind, 0).name(), 2, r#""lossless_above": 0, "int8_above": 0"#);
    for (compression, added) in [(Compression::Auto, 1), (Compression::Off, 0)] {
        let mut options = under(compression, kind);
        (options.tuning_table, options.allow_inexact) = (Some(table.path().into()), true);
        check(&options, &[(long, added)]);
    }
    // Through host memory it is the default, also under a table that says nothing of it.
    let older = tuning_table(device(kind, 0).name(), 2, r#""staged_above": 0"#);
    for (transport, added) in [(Transport::Shm, 1), (Transport::P2p, 0)] {
        for table in [None, Some(older.path().into())] {
            let mut options = under(Compression::Auto, kind);
            (options.transport, options.tuning_table) = (transport, table);
            check(&options, &[(long, added), (sum(SHORT, DType::BFloat16, Strategy::Auto), 0)]);
        }
    }
}

/// The bound of docs/collectives.md, for the element of the sum with that index.
fn assert_within_bound<T: Element>(inputs: &[Vec<T>], index: usize, got: T) {
    let largest = |input: &Vec<T>| {
        let group = input.chunks(GROUP).nth(index / GROUP).unwrap();
        group.iter().map(|it| f64::from(it.to_f32().abs())).fold(0.0, f64::max)
    };
    let share = if T::DTYPE == DType::Float16 { 1.0 / 110.0 } else { 1.0 / 63.0 };
    let subnormal = 2f64.powi(if T::DTYPE == DType::Float16 { -24 } else { -133 });
    let bound = inputs.iter().map(largest).sum::<f64>() * share + subnormal;
    let wanted: f64 = inputs.iter().map(|input| f64::from(input[index].to_f32())).sum();
    let error = (f64::from(got.to_f32()) - wanted).abs();
    assert!(error <= bound, "element {index} is off by {error}, which is over {bound}");
}

/// The scales reach from each type's subnormals to near its largest values.
fn int8_keeps_to_its_bound(kind: DeviceKind) {
    fn check<T: Element>(ranks: &[Rank], count: usize, scale: f32, seed: u64) {
        let scaled =
            |input: Vec<f32>| input.into_iter().map(|it| T::from_f32(it * scale)).collect();
        let draw = |count| -> Vec<Vec<T>> {
            random_inputs(ranks.len(), count, seed).into_iter().map(scaled).collect()
        };
        let inputs = draw(count);
        let outputs = reduce(ranks, &inputs, Strategy::Auto);
        outputs.iter().for_each(|output| assert_same(output, &outputs[0], "against rank 0"));
        outputs[0].iter().enumerate().for_each(|(i, &got)| assert_within_bound(&inputs, i, got));

        let inputs = draw(count.next_multiple_of(GROUP * ranks.len()));
        let shards = exchange(ranks, Pattern::ReduceScatter, &inputs).concat();
        shards.iter().enumerate().for_each(|(i, &got)| assert_within_bound(&inputs, i, got));
    }
    let powers = [-137, -127, -60, -30, -20, -7, 0, 5, 60, 117].to_vec();
    let cases = (2..=8usize, 1..40_000usize, select(powers), any::<bool>(), 0..u64::MAX >> 4);
    for_any(30, cases, |(world_size, count, power, is_half, seed)| {
        let (ranks, scale) = (int8_group(kind, world_size, seed), 2f64.powi(power) as f32);
        match is_half && (-30..=5).contains(&power) {
            true => check::<f16>(&ranks, count, scale, seed),
            false => check::<bf16>(&ranks, count, scale, seed),
        }
        assert_eq!(compressed(&ranks), (0, 2));
    });
}

fn int8_confines_a_huge_value_an_infinity_and_a_nan(kind: DeviceKind) {
    let (ranks, mut inputs) = (int8_group(kind, 3, 1), random_inputs::<f16>(3, 4096, 1));
    let mut wanted = reduce(&ranks, &inputs, Strategy::Auto).remove(0);
    let odd =
        [(0, 40, 6e4), (1, 1000, f32::INFINITY), (2, 2000, f32::NEG_INFINITY), (2, 3000, f32::NAN)];
    odd.iter().for_each(|&(rank, at, value)| inputs[rank][at] = f16::from_f32(value));
    let got = reduce(&ranks, &inputs, Strategy::Auto).remove(1);
    for (_, at, value) in odd {
        let group = at / GROUP * GROUP..(at / GROUP + 1) * GROUP;
        if value.is_finite() {
            assert_within_bound(&inputs, at, got[at]);
        } else {
            assert_same(&got[at..=at], &[f16::from_f32(value)], at);
        }
        assert!(group.clone().all(|i| i == at || got[i].is_finite()), "{value}");
        wanted[group.clone()].copy_from_slice(&got[group]);
    }
    assert_same(&got, &wanted, "outside those groups");
}

/// The row has another owner, worker and round in each batch.
fn under_int8_a_row_has_the_same_bits_in_any_batch(kind: DeviceKind) {
    let (ranks, hidden) = (int8_group(kind, 3, 2), 96);
    let inputs = random_inputs::<bf16>(3, 2000 * hidden, 2);
    let whole = reduce(&ranks, &inputs, Strategy::Auto).remove(0);
    assert!(whole != exact_sum(&inputs));
    for rows in [0..1, 7..8, 333..1100, 1999..2000] {
        let part = rows.start * hidden..rows.end * hidden;
        let batch: Vec<_> = inputs.iter().map(|input| input[part.clone()].to_vec()).collect();
        assert_same(&reduce(&ranks, &batch, Strategy::Auto)[2], &whole[part], rows);
    }
}

fn int8_gives_the_same_bits_pairwise_as_staged(kind: DeviceKind) {
    for_any(8, (2..=8usize, 1..300_000usize, 0..u64::MAX >> 4), |(world_size, count, seed)| {
        let mut inputs = random_inputs::<f16>(world_size, count, seed);
        inputs[1][count / 2] = f16::INFINITY;
        let staged = reduce(&int8_group(kind, world_size, seed), &inputs, Strategy::Auto).remove(0);
        let pairwise = r#""int8_above": 0, "pairwise_above": 0"#;
        let ranks = int8_group_with(kind, world_size, seed, pairwise);
        for output in reduce(&ranks, &inputs, Strategy::Auto) {
            assert_same(&output, &staged, "against staged");
        }
        assert_eq!(compressed(&ranks), (0, 1));
    });
}

/// A residual has channels in the thousands, beside which int8 would leave nothing of the others.
fn int8_rounds_the_sum_of_a_fused_call_and_not_its_residual(kind: DeviceKind) {
    let (ranks, rows, hidden) = (int8_group(kind, 2, 3), 9, 64);
    let inputs = random_inputs::<f16>(2, rows * hidden, 3);
    let residual = Vec::from_iter(
        (0..rows * hidden).map(|i| f16::from_f32(if i % 8 == 0 { 3e4 } else { 0.3 })),
    );
    let sum = reduce(&ranks, &inputs, Strategy::Auto).remove(0);
    let wanted = exact_sum(&[sum, residual.clone()]);

    let call = AllReduceNorm::new(Norm::Rms, rows, hidden, DType::Float16);
    let load = |(rank, input): (&Rank, &Vec<f16>)| {
        [input, &residual, &vec![f16::ONE; hidden], input, input].map(|it| rank.buffer(it))
    };
    let mut loaded: Vec<_> = ranks.iter().zip(&inputs).map(load).collect();
    for (rank, [input, residual, weight, normed, new_residual]) in ranks.iter().zip(&mut loaded) {
        let (input, residual, weight) = (&*input, &*residual, &*weight);
        let tensors =
            NormOperands { input, residual, bias: None, weight, shift: None, normed, new_residual };
        rank.comm.run_norm(call, tensors, &rank.stream).unwrap();
    }
    for (rank, [.., new_residual]) in ranks.iter().zip(&loaded) {
        assert_same(&rank.result(new_residual), &wanted, "the new residual");
    }
    assert_eq!(compressed(&ranks), (0, 2));
}

/// Rank 0's term holds the residual, which neither int8 nor the ring may round.
#[test]
fn a_products_sum_with_a_residual_is_the_same_under_allow_inexact() {
    let (kind, tokens, width) = (DeviceKind::Host, 65, 64);
    let inputs = random_inputs::<f16>(4, tokens * width, 4);
    let weight =
        Vec::from_iter((0..width * width).map(|i| f16::from(u8::from(i % (width + 1) == 0))));
    let table = tuning_table(
        device(kind, 0).name(),
        3,
        r#""int8_above": 0, "ring_above": 0, "staged_above": 0"#,
    );
    std::fs::write(&table, std::fs::read_to_string(&table).unwrap().replace("65536", "0")).unwrap();
    let [exact, inexact] = [Compression::Off, Compression::Int8].map(|compression| {
        let mut options = under(compression, kind);
        options.tuning_table = Some(table.path().into());
        let call = MatMulAllReduce::new(tokens, width, width, DType::Float16);
        let of_rank = |(rank, input): (&Rank, &Vec<f16>)| {
            let scratch = vec![f16::ZERO; call.scratch_bytes() / 2];
            let [input, weight, residual, mut output, mut scratch] =
                [input, &weight, &inputs[3], input, &scratch].map(|it| rank.buffer(it));
            let tensors = MatMulOperands {
                input: &input,
                weight: &weight,
                bias: None,
                residual: Some(&residual),
                output: &mut output,
                scratch: Some(&mut scratch),
            };
            rank.comm.run_matmul_all_reduce(call, tensors, &rank.stream).unwrap();
            rank.result(&output)
        };
        in_parallel(group_with(kind, 3, &options).iter().zip(&inputs), of_rank).remove(0)
    });
    assert_same(&inexact, &exact, "against exact");
}

#[test]
fn int8_needs_allow_inexact_and_ranks_must_agree() {
    let kind = DeviceKind::Host;
    let mut exact = under(Compression::Int8, kind);
    exact.allow_inexact = false;
    let refused = Communicator::new_all(&[device(kind, 0)], &exact).unwrap_err();
    assert_error(
        refused,
        ErrorKind::InvalidArgument,
        "int8 rounds what it sends: set the option allow_inexact",
    );

    let id = UniqueId::new().unwrap();
    let join = |(rank, it)| Communicator::new(&device(kind, rank), 2, id, rank, &under(it, kind));
    for joined in in_parallel([(0, Compression::Auto), (1, Compression::Lossless)], join) {
        assert_error(
            joined.unwrap_err(),
            ErrorKind::Mismatch,
            "compression: rank 0 has auto, and rank 1 has lossless",
        );
    }
}
