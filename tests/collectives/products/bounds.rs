//! Random values, and how far a right kernel may be from float64.

use trt_allreduce::{DType, Element};

/// Values between -`scale` and `scale`.
pub fn random<T: Element>(count: usize, seed: usize, scale: f32) -> Vec<T> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut next = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        T::from_f32((state >> 32) as i32 as f32 / i32::MAX as f32 * scale)
    };
    (0..count).map(|_| next()).collect()
}

pub fn widened<T: Element>(values: &[T]) -> Vec<f64> {
    values.iter().map(|it| it.to_f32().into()).collect()
}

/// The most by which rounding to `T` changes a value, as a share of it.
pub fn rounding<T: Element>() -> f64 {
    if T::DTYPE == DType::Float16 { 0.5f64.powi(11) } else { 0.5f64.powi(8) }
}

/// A value, and the most by which a right kernel can miss it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bounded {
    pub value: f64,
    pub error: f64,
}

impl Bounded {
    /// Each of the `row`'s elements may be off by that share, and the sum is in float32.
    pub fn dot(row: &[f64], weight: &[f64], share: f64) -> Self {
        let terms = || row.iter().zip(weight).map(|(a, b)| a * b);
        Self { value: terms().sum(), error: terms().map(f64::abs).sum::<f64>() * (share + 1e-6) }
    }

    pub fn rounded<T: Element>(self) -> Self {
        let rounding = (self.value.abs() + self.error) * rounding::<T>() + 1e-7;
        Self { error: self.error + rounding, ..self }
    }

    pub fn plus(self, other: Self) -> Self {
        Self { value: self.value + other.value, error: self.error + other.error }
    }

    pub fn plus_exact(self, value: f64) -> Self {
        self.plus(Self { value, error: value.abs() * 1e-6 })
    }
}

#[track_caller]
pub fn assert_within<T: Element>(found: &[T], wanted: &[Bounded], case: impl std::fmt::Debug) {
    assert_eq!(found.len(), wanted.len());
    for (i, (found, wanted)) in widened(found).into_iter().zip(wanted).enumerate() {
        let is_near = (found - wanted.value).abs() <= wanted.error;
        assert!(is_near, "{case:?}: element {i} is {found}, not {wanted:?}");
    }
}
