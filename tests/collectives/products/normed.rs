//! A column-parallel layer with its norm, and what it must give.

use trt_allreduce::{Activation, Element, NormMatMul, NormMatMulOperands, Result};

use super::bounds::*;
use super::placed::Placed;
use crate::common::group::*;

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
#[derive(Clone)]
pub struct Normed<T, P> {
    pub call: NormMatMul,
    pub input: Vec<T>,
    pub norm_weight: Vec<P>,
    pub shift: Option<Vec<P>>,
    /// The weight, and the gate if there is one.
    pub weights: Vec<Vec<T>>,
    /// Empty, or one for each of those.
    pub biases: Vec<Vec<T>>,
}

impl<T: Element, P: Element> Normed<T, P> {
    /// The first token has a channel as large as real models have, and the second a mean far from zero.
    pub fn new(call: NormMatMul, is_gated: bool, is_biased: bool) -> Self {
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

    /// The normed input is rounded, and then the result, and between kernels each product. No
    /// activation is steeper than 1.2.
    pub fn wanted(&self) -> Vec<Bounded> {
        let NormMatMul { depth, width, activation, .. } = self.call;
        let weights: Vec<_> = self.weights.iter().map(|it| widened(it)).collect();
        let element = |row: &[f64], column: usize| {
            let product = |which: usize| {
                let bias = self.biases.get(which).map_or(0.0, |it| it[column].to_f32().into());
                let dot = Bounded::dot(row, &weights[which][column * depth..], rounding::<T>());
                match self.call.scratch_bytes() {
                    0 => dot.plus_exact(bias),
                    _ => dot.rounded::<T>().plus_exact(bias).rounded::<T>(),
                }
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

    pub fn run(&self, rank: &Rank, offsets: [usize; 8]) -> Result<Vec<T>> {
        let place = |values: Option<&Vec<T>>, at: usize| {
            values.map(|it| Placed::new(rank, it, offsets[at]))
        };
        let given = [
            place(Some(&self.input), 0),
            place(self.weights.first(), 1),
            place(self.weights.get(1), 2),
            place(self.biases.first(), 3),
            place(self.biases.get(1), 3),
            Placed::scratch(rank, self.call.scratch_bytes(), offsets[4]),
        ];
        let norm_weight = Placed::new(rank, &self.norm_weight, offsets[5]);
        let shift = self.shift.as_ref().map(|it| Placed::new(rank, it, offsets[6]));
        let output = Placed::unwritten(rank, self.call.tokens * self.call.width, offsets[7]);
        let [input, weight, gate, bias, gate_bias, scratch] =
            given.each_ref().map(|it| it.as_ref().map(Placed::at));
        let tensors = NormMatMulOperands {
            input: input.unwrap(),
            norm_weight: norm_weight.at(),
            shift: shift.as_ref().map(Placed::at),
            weight: weight.unwrap(),
            bias,
            gate,
            gate_bias,
            output: output.at().cast_mut(),
            scratch: scratch.map(<*const _>::cast_mut),
        };
        // SAFETY: the buffers have the call's sizes, and outlive the wait.
        unsafe { rank.comm.enqueue_norm_matmul(self.call, tensors, rank.stream.raw()) }?;
        rank.comm.synchronize(&rank.stream).map(|()| output.read(rank))
    }
}
