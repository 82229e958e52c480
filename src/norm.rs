//! The norms that can follow a sum in the same kernel.

use std::fmt;

use crate::error::{Result, bail};

/// How each row of the new residual is normalised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Norm {
    /// `x / sqrt(mean(x^2) + eps) * weight`.
    Rms,
    /// `(x - mean(x)) / sqrt(variance(x) + eps) * weight + shift`.
    Layer,
}

impl Norm {
    /// Every norm.
    pub const ALL: &[Self] = &[Self::Rms, Self::Layer];

    /// The epsilon of a call that sets none.
    pub const fn default_eps(self) -> f32 {
        match self {
            Self::Rms => 1e-6,
            Self::Layer => 1e-5,
        }
    }

    /// Whether it adds a shift after the weight.
    pub const fn has_shift(self) -> bool {
        matches!(self, Self::Layer)
    }

    pub(crate) fn check_shift(self, is_given: bool) -> Result<()> {
        if is_given != self.has_shift() {
            let rule = if self.has_shift() { "needs a" } else { "takes no" };
            bail!(InvalidArgument, "{self} {rule} shift");
        }
        Ok(())
    }
}

impl fmt::Display for Norm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rms => "RMSNorm",
            Self::Layer => "LayerNorm",
        })
    }
}
