//! The functions that can follow a product in the same kernel.

/// What is applied to each element of a product, or of its gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `x (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// GELU's approximation by `tanh`, as in GPT-2 and Gemma.
    GeluTanh,
}

impl Activation {
    /// Every activation.
    pub const ALL: &[Self] = &[Self::Identity, Self::Silu, Self::Gelu, Self::GeluTanh];
}
