//! The inputs of `bench`, and what each operation must make of them.

use std::marker::PhantomData;

use crate::error::{Result, bail};
use crate::select::{GROUP_ELEMENTS, INT8_ERROR};
use crate::workload::{Fusion, Operation};
use crate::{DType, Element, Norm};

/// The data repeats after this many elements, so that gigabytes are quick to make and to check. It
/// is prime, so a shard, tile or round that is misplaced does not land on equal data.
pub(super) const PERIOD: usize = 1_000_003;
/// The residual, the weight and the shift are the same on all ranks. They are drawn by `term` too, under these
/// rank numbers that no rank has.
pub(super) const RESIDUAL: usize = 1 << 40;
pub(super) const WEIGHT: usize = 1 << 41;
pub(super) const SHIFT: usize = 1 << 42;
const LEAST_FLOAT16: f32 = 1.0 / (1 << 24) as f32;

/// An element of a rank's random input. It has three significant bits fewer than its type, so a
/// sum of eight is exact in any order, and one expected output serves every strategy.
pub(super) fn term<T: Element>(rank: usize, index: usize) -> T {
    let bits = match T::DTYPE {
        DType::Float16 => 8,
        DType::BFloat16 => 5,
        DType::Float32 => 21,
    };
    let x = ((index % PERIOD * 8 + rank + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    T::from_f32(((x as i64) >> (63 - bits)) as f32 / (1 << bits) as f32)
}

#[derive(Clone, Copy)]
pub(in crate::cli) enum Inputs<'a> {
    Random,
    /// A rank repeats its part of the numbers.
    Given {
        numbers: &'a [f32],
        part: usize,
    },
}

impl<'a> Inputs<'a> {
    pub(super) fn new(numbers: Option<&'a [f32]>, world_size: usize) -> Result<Self> {
        let Some(numbers) = numbers else { return Ok(Self::Random) };
        if numbers.len() < world_size {
            bail!(InvalidArgument, "--data has {} numbers for {world_size} ranks", numbers.len());
        }
        Ok(Self::Given { numbers, part: numbers.len() / world_size })
    }

    pub(super) fn term<T: Element>(self, rank: usize, index: usize) -> T {
        match self {
            Self::Random => term(rank, index),
            Self::Given { numbers, part } => {
                T::from_f32(numbers[rank * part + index % PERIOD % part])
            }
        }
    }
}

/// One rank's right outputs.
pub(super) struct Answers<'a, T> {
    pub inputs: Inputs<'a>,
    rank: usize,
    world_size: usize,
    /// Not yet rounded, since a fused call adds the residual first.
    sums: Vec<f32>,
    element: PhantomData<T>,
}

impl<'a, T: Element> Answers<'a, T> {
    pub fn new(inputs: Inputs<'a>, rank: usize, world_size: usize, max_elements: usize) -> Self {
        let sum = |index| (0..world_size).map(|rank| inputs.term::<T>(rank, index).to_f32()).sum();
        let sums = (0..max_elements.min(PERIOD)).map(sum).collect();
        Self { inputs, rank, world_size, sums, element: PhantomData }
    }

    pub fn sum(&self, index: usize) -> T {
        T::from_f32(self.sums[index % PERIOD])
    }

    /// Element `index` of the output of an exchange whose shards have `count` elements.
    pub fn exchanged(&self, operation: Operation, count: usize, index: usize) -> T {
        let source = self.first_source(operation, count) + index % count;
        if operation.flow().sums() {
            self.sum(source)
        } else {
            self.inputs.term(index / count, source)
        }
    }

    /// An input with a shard for each rank sends this rank its own. Otherwise it sends all of it.
    fn first_source(&self, operation: Operation, count: usize) -> usize {
        if operation.flow().shards(self.world_size).0 > 1 { self.rank * count } else { 0 }
    }

    pub fn new_residual(&self, index: usize) -> T {
        T::from_f32(self.sums[index % PERIOD] + term::<T>(RESIDUAL, index).to_f32())
    }

    /// How far int8 may be off in each group of a sum's output.
    pub fn int8_errors(&self, operation: Operation, count: usize) -> Vec<f32> {
        let first = self.first_source(operation, count);
        let bound = |group: usize| {
            let largest = |rank| {
                let terms =
                    (group..group + GROUP_ELEMENTS).map(|it| self.inputs.term::<T>(rank, it));
                terms.fold(0.0, |largest, it| it.to_f32().abs().max(largest))
            };
            let terms: f32 = (0..self.world_size).map(largest).sum();
            // The new residual is rounded once more, and the residual is at most 1.
            let rounding =
                if matches!(operation, Operation::Fused(_)) { (terms + 1.0) / 128.0 } else { 0.0 };
            terms * INT8_ERROR + rounding + LEAST_FLOAT16
        };
        (first..first + count).step_by(GROUP_ELEMENTS).map(bound).collect()
    }
}

/// Compares a row with the norm of the new residual in float64, allowing for the kernel's rounding.
pub(super) fn count_misnormed<T: Element>(
    fusion: Fusion,
    new_residual: &[f32],
    row: &[f32],
) -> usize {
    // The relative error of one rounding, and the value below which the type is subnormal and
    // the error absolute. Float32's allows for the arithmetic too.
    let (tolerance, least_normal) = match T::DTYPE {
        _ if fusion.out_scale.is_some() => (0.0626, 1.0 / 64.0),
        DType::Float16 => (1e-3, 1e-4),
        DType::BFloat16 => (8e-3, 1e-4),
        DType::Float32 => (2e-6, 1e-4),
    };
    let wide = |value: T| f64::from(value.to_f32());
    let values: Vec<_> = new_residual.iter().copied().map(f64::from).collect();
    let mean_of = |of: &dyn Fn(&f64) -> f64| values.iter().map(of).sum::<f64>() / row.len() as f64;
    let center = if fusion.norm == Norm::Layer { mean_of(&|&x| x) } else { 0.0 };
    let variance = mean_of(&|x| (x - center).powi(2));
    let scale = (variance + f64::from(fusion.norm.default_eps())).sqrt().recip();
    let is_right = |i: usize| {
        let weight = wide(term(WEIGHT, i)) + f64::from(fusion.weight_offset);
        let (mut wanted, mut slack) = ((values[i] - center) * scale * weight, 0.0);
        if fusion.norm.has_shift() {
            // The shift may cancel the product, but not the float32 error that is in it.
            slack = 1e-6 * (wanted.abs() + weight.abs());
            wanted += wide(term(SHIFT, i));
        }
        if let Some(out_scale) = fusion.out_scale.map(f64::from) {
            (wanted, slack) = ((wanted / out_scale).clamp(-448.0, 448.0), slack / out_scale);
        }
        (f64::from(row[i]) - wanted).abs() <= tolerance * wanted.abs().max(least_normal) + slack
    };
    (0..row.len()).filter(|&i| !is_right(i)).count()
}

/// The value of an E4M3 byte: a sign, four bits of exponent with a bias of 7, and three of fraction.
pub(super) fn from_fp8(byte: u8) -> f32 {
    let (exponent, fraction) = (i32::from(byte >> 3 & 15), f32::from(byte & 7));
    let magnitude = match exponent {
        _ if byte & 0x7f == 0x7f => f32::NAN,
        0 => fraction / 512.0,
        _ => (8.0 + fraction) * 2f32.powi(exponent - 10),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}
