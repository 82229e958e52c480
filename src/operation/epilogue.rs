//! What the ranks of a fused call compare of its epilogue.

use std::fmt;

use crate::norm::Norm;

/// A header has no room for the values of the weight offset and the scale. Like the weights, they are
/// the caller's to keep equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Epilogue {
    pub norm: Norm,
    pub biased: bool,
    pub weight_offset: bool,
    /// Whether the weight is float32 beside 16-bit tensors.
    pub wide_weight: bool,
    pub fp8_output: bool,
    /// The bits of a float32 with no sign.
    pub eps: u32,
}

impl Epilogue {
    /// Every combination, with an `eps` of zero.
    pub(super) fn kinds() -> impl Iterator<Item = Self> + Clone {
        Norm::ALL.iter().flat_map(|&norm| {
            (0..16).map(move |flags| {
                let [biased, weight_offset, wide_weight, fp8_output] =
                    [1, 2, 4, 8].map(|flag| flags & flag != 0);
                Self { norm, biased, weight_offset, wide_weight, fp8_output, eps: 0 }
            })
        })
    }

    /// Writes what follows the tag in a call's name.
    pub(super) fn fmt_settings(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, ", eps {:e}", f32::from_bits(self.eps))?;
        let options = [
            (self.weight_offset, "a weight offset"),
            (self.wide_weight, "a float32 weight"),
            (self.fp8_output, "FP8 output"),
        ];
        options.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}
