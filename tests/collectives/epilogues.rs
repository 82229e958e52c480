//! Each epilogue against float64, through the safe API, and what is refused of its settings.

use trt_allreduce::{
    AllReduceNorm, Buffer, DType, DeviceKind, Element, ErrorKind, Norm, NormOperands, Result,
    Scalar, Strategy, bf16, f16,
};

use crate::common::group::*;
use crate::common::norm_reference::to_fp8;

on_both_devices!(
    a_row_has_the_same_bits_in_any_batch,
    every_norm_is_within_one_rounding_of_float64,
    a_constant_row_gives_the_shift,
    fp8_is_the_float32_output_divided_and_saturated,
    fp8_rounds_as_a_division_does_beside_every_tie,
    bad_settings_are_refused_with_their_values,
);
through_shm_too!(a_row_has_the_same_bits_in_any_batch);

/// Rank 0's normed output, which every rank must have too. Rank 0 has `values` as its term, and the
/// other terms and the residual are zeros, so that `values` is the new residual.
fn normed<T: Element, W: Element, Out: Scalar>(
    ranks: &[Rank],
    call: AllReduceNorm,
    values: &[T],
    [weight, shift]: [&[W]; 2],
) -> Vec<Out> {
    let count = call.rows * call.hidden;
    let load = |rank: &Rank| {
        let zeros = || Buffer::<T>::zeroed(count, &rank.stream).unwrap();
        let input = if rank.comm.rank() == 0 { rank.buffer(&values[..count]) } else { zeros() };
        let normed = Buffer::<Out>::zeroed(count, &rank.stream).unwrap();
        ([input, zeros(), zeros()], [weight, shift].map(|it| rank.buffer(it)), normed)
    };
    let mut loaded: Vec<_> = ranks.iter().map(load).collect();
    for (rank, ([input, residual, new_residual], [weight, shift], normed)) in
        ranks.iter().zip(&mut loaded)
    {
        let (input, weight, shift) = (&*input, &*weight, call.norm.has_shift().then_some(&*shift));
        let tensors =
            NormOperands { input, residual, bias: None, weight, shift, normed, new_residual };
        rank.comm.run_norm(call, tensors, &rank.stream).unwrap();
    }
    let mut outputs = ranks.iter().zip(&loaded).map(|(rank, it)| rank.result(&it.2));
    let first = outputs.next().unwrap();
    assert!(outputs.all(|other| other == first), "the ranks differ in {call}");
    first
}

fn a_row_has_the_same_bits_in_any_batch(kind: DeviceKind) {
    const HIDDEN: usize = 5120;
    let ranks = group(kind, 3);
    let data = random_inputs::<f32>(3, 200 * HIDDEN, 1);
    for &norm in Norm::ALL {
        let first_row = |rows, strategy| {
            let call = AllReduceNorm::new(norm, rows, HIDDEN, DType::Float32).strategy(strategy);
            let parameters = [&data[1][..HIDDEN], &data[2][..HIDDEN]];
            normed::<_, _, f32>(&ranks, call, &data[0], parameters)[..HIDDEN].to_vec()
        };
        let alone = first_row(1, Strategy::Auto);
        for (rows, strategy) in [1, 7, 200].into_iter().flat_map(|rows| EXACT.map(|it| (rows, it)))
        {
            assert_same(&first_row(rows, strategy), &alone, (norm, rows, strategy));
        }
    }
}

const HARD_ROWS: usize = 5;

/// An ordinary row, one with the few huge channels of a large model, one with a mean of 1000, one
/// whose mean drifts along it, and one whose mean is about where LayerNorm takes a second pass.
fn hard_rows(hidden: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(hidden as u64);
    let center = |row, i| match row {
        1 if i % 1000 == 7 => 20_000.0,
        2 => 1000.0,
        3 => 1000.0 + (i / 100) as f32,
        4 => 0.85,
        _ => 0.0,
    };
    (0..HARD_ROWS * hidden)
        .map(|at| center(at / hidden, at % hidden) + 8.0 * random.f32() - 4.0)
        .collect()
}

/// `unit` is the relative error of one rounding to `T`. The arithmetic before it is in float32, whose
/// few roundings are relative to the terms and not to their sum.
fn compare_with_float64<T: Element, W: Element>(
    ranks: &[Rank],
    norm: Norm,
    hidden: usize,
    unit: f64,
) {
    let values = Vec::from_iter(hard_rows(hidden).into_iter().map(T::from_f32));
    let parameters = random_inputs::<W>(2, hidden, 5);
    let offset = if T::DTYPE == W::DTYPE { 0.0 } else { 1.0 };
    let call = AllReduceNorm::new(norm, HARD_ROWS, hidden, T::DTYPE).weight_dtype(W::DTYPE);
    let call = call.weight_offset(offset);
    let got = normed::<_, _, T>(ranks, call, &values, [&parameters[0], &parameters[1]]);
    for (row, got) in values.chunks(hidden).zip(got.chunks(hidden)) {
        let row = Vec::from_iter(row.iter().map(|x| f64::from(x.to_f32())));
        let is_layer = f64::from(u8::from(norm == Norm::Layer));
        let center = is_layer * row.iter().sum::<f64>() / hidden as f64;
        let variance = row.iter().map(|x| (x - center).powi(2)).sum::<f64>() / hidden as f64;
        for i in 0..hidden {
            let [weight, shift] = [0, 1].map(|it| f64::from(parameters[it][i].to_f32()));
            let weight = weight + f64::from(offset);
            let product = (row[i] - center) / (variance + f64::from(call.eps)).sqrt() * weight;
            let wanted = product + is_layer * shift;
            let allowed = unit * wanted.abs().max(2f64.powi(-14))
                + 2f64.powi(-22) * (product.abs() + is_layer * weight.abs());
            let error = (f64::from(got[i].to_f32()) - wanted).abs();
            assert!(error <= allowed, "{call}: {} gave {wanted} + {error:e}", row[i]);
        }
    }
}

fn every_norm_is_within_one_rounding_of_float64(kind: DeviceKind) {
    let ranks = group(kind, 2);
    for (&norm, hidden) in Norm::ALL.iter().flat_map(|it| [33, 768, 5121, 32_768].map(|n| (it, n)))
    {
        compare_with_float64::<f16, f16>(&ranks, norm, hidden, 2f64.powi(-11));
        compare_with_float64::<f16, f32>(&ranks, norm, hidden, 2f64.powi(-11));
        compare_with_float64::<bf16, bf16>(&ranks, norm, hidden, 2f64.powi(-8));
        compare_with_float64::<bf16, f32>(&ranks, norm, hidden, 2f64.powi(-8));
        compare_with_float64::<f32, f32>(&ranks, norm, hidden, 2f64.powi(-24));
    }
}

/// Its variance is zero, so any error in its mean is multiplied by 1 / sqrt(eps).
fn a_constant_row_gives_the_shift(kind: DeviceKind) {
    let ranks = group(kind, 2);
    for hidden in [1, 100, 5121] {
        let call = AllReduceNorm::new(Norm::Layer, 1, hidden, DType::Float32).eps(1e-12);
        let [row, weight, shift] = [1000.1f32, 1.0, 2.0].map(|it| vec![it; hidden]);
        let got = normed::<_, _, f32>(&ranks, call, &row, [&weight, &shift]);
        assert!(got.iter().all(|it| (it - 2.0).abs() < 1e-4), "{hidden}: {}", got[0]);
    }
}

fn fp8_is_the_float32_output_divided_and_saturated(kind: DeviceKind) {
    let ranks = group(kind, 2);
    let (values, parameters) = (hard_rows(4096), random_inputs::<f32>(2, 4096, 5));
    let parameters = [&parameters[0][..], &parameters[1]];
    for &norm in Norm::ALL {
        let call = AllReduceNorm::new(norm, HARD_ROWS, 4096, DType::Float32);
        let floats = normed::<_, _, f32>(&ranks, call, &values, parameters);
        let bytes = normed::<_, _, u8>(&ranks, call.out_scale(0.3), &values, parameters);
        assert!(floats.iter().map(|it| to_fp8(it / 0.3)).eq(bytes.iter().copied()), "{call}");
        assert!([0, 1, 0x7e, 0xfe].iter().all(|byte| bytes.contains(byte)), "{call}");
    }
}

/// The norm of a row of ones is the weight, so any float32 can be made the output.
fn fp8_rounds_as_a_division_does_beside_every_tie(kind: DeviceKind) {
    let (ranks, mut random) = (group(kind, 1), fastrand::Rng::with_seed(1));
    let ties = (-10..9).flat_map(|power| (16..32).map(move |it| it as f32 * 2f32.powi(power - 4)));
    let extremes = [f32::MAX, f32::MIN_POSITIVE, f32::from_bits(1), 1.0, 1f32.next_down()];
    let any_scale = std::iter::repeat_with(|| f32::from_bits(random.u32(1..=f32::MAX.to_bits())));
    for scale in extremes.into_iter().chain(any_scale.take(500)) {
        let near = |x: f32| [x.next_down(), x, x.next_up(), -x];
        let mut weight: Vec<_> = ties.clone().flat_map(|tie| near(tie * scale)).collect();
        weight.extend([0.0, -0.0, f32::INFINITY, f32::MIN]);
        weight.resize(2048, 1.0);
        let call = AllReduceNorm::new(Norm::Rms, 1, 2048, DType::Float32).eps(0.0).out_scale(scale);
        let bytes = normed::<_, _, u8>(&ranks, call, &[1f32; 2048], [&weight; 2].map(|it| &it[..]));
        let wrong = weight.iter().zip(bytes).find(|&(x, byte)| to_fp8(x / scale) != byte);
        assert_eq!(wrong, None, "with a scale of {scale:e}");
    }
}

fn bad_settings_are_refused_with_their_values(kind: DeviceKind) {
    fn attempt<W: Scalar, Out: Scalar>(
        rank: &Rank,
        call: AllReduceNorm,
        shift: usize,
    ) -> Result<()> {
        let Rank { comm, stream } = rank;
        let halves = || Buffer::<f16>::zeroed(8, stream).unwrap();
        let [weight, shift] = [8, shift].map(|it| Buffer::<W>::zeroed(it, stream).unwrap());
        let tensors = NormOperands {
            input: &halves(),
            residual: &halves(),
            bias: None,
            weight: &weight,
            shift: Some(&shift).filter(|it| !it.is_empty()),
            normed: &mut Buffer::<Out>::zeroed(8, stream).unwrap(),
            new_residual: &mut halves(),
        };
        comm.run_norm(call, tensors, stream)
    }
    let rank = &group(kind, 2)[0];
    let [rms, layer] =
        [Norm::Rms, Norm::Layer].map(|it| AllReduceNorm::new(it, 1, 8, DType::Float16));
    let memory = Buffer::<f16>::zeroed(32, &rank.stream).unwrap();
    let in_place = |call, normed: usize, new_residual: usize| {
        let at = |tensor: usize| memory.as_ptr().wrapping_byte_add(16 * tensor);
        let [input, residual, weight] = [0, 1, 2].map(|it| at(it).cast_const());
        let (normed, new_residual) = (at(normed), at(new_residual));
        let tensors =
            NormOperands { input, residual, bias: None, weight, shift: None, normed, new_residual };
        // SAFETY: each of these is refused before anything is launched.
        unsafe { rank.comm.enqueue_norm(call, tensors, rank.stream.raw()) }
    };
    for (outcome, text) in [
        (attempt::<f16, u8>(rank, rms.out_scale(0.0), 0), "out_scale is 0:"),
        (attempt::<f16, u8>(rank, rms.out_scale(-2.0), 0), "out_scale is -2"),
        (attempt::<f16, u8>(rank, rms.out_scale(f32::INFINITY), 0), "out_scale is inf"),
        (attempt::<f16, u8>(rank, rms.out_scale(f32::NAN), 0), "out_scale is NaN"),
        (attempt::<f16, f16>(rank, rms.weight_offset(f32::NAN), 0), "weight_offset is NaN"),
        (
            attempt::<f16, f16>(rank, rms.out_scale(1.0), 0),
            "bytes in the normed output, but got float16",
        ),
        (attempt::<f16, u8>(rank, rms, 0), "float16 in the normed output, but got bytes"),
        (attempt::<f32, f16>(rank, rms, 0), "float16 in the weight, but got float32"),
        (
            attempt::<bf16, f16>(rank, rms.weight_dtype(DType::BFloat16), 0),
            "the weight is bfloat16",
        ),
        (attempt::<f16, f16>(rank, rms, 8), "RMSNorm takes no shift"),
        (attempt::<f16, f16>(rank, layer, 0), "LayerNorm needs a shift"),
        (attempt::<f16, f16>(rank, layer, 7), "the shift has 7 elements, not 8"),
        (in_place(rms.out_scale(1.0), 0, 1), "an FP8 output needs memory of its own"),
        (in_place(rms.out_scale(1.0).strategy(Strategy::Ring), 3, 1), "apart from the residual"),
    ] {
        assert_error(outcome.unwrap_err(), ErrorKind::InvalidArgument, text);
    }
    rank.comm.status().expect("a refused call is a call not made");
}
