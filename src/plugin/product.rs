//! What the two products' plugins share: optional inputs, and the shapes of an input and its weight.

use std::ffi::c_void;

use super::tensor::{Operands, agree};
use crate::abi::{trtar_scaling, trtar_tensor};
use crate::error::{Result, bail};

/// A product's inputs in order, each with its name and whether the layer's fields give it one.
pub(super) struct Inputs<const N: usize>(pub [(&'static str, bool); N]);

impl<const N: usize> Inputs<N> {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.into_iter().filter_map(|(name, is_given)| is_given.then_some(name))
    }

    /// Each one's item of `given`, which has an item for each that the layer has.
    pub fn of<'a, T>(&self, given: &'a [T]) -> [Option<&'a T>; N] {
        let mut given = given.iter();
        self.0.map(|(_, is_given)| if is_given { given.next() } else { None })
    }

    pub fn addresses(&self, on: &Operands) -> [Option<*const c_void>; N] {
        self.of(on.inputs).map(Option::<&_>::copied)
    }

    pub fn check_count(&self, given: usize) -> Result<()> {
        if given != self.names().count() {
            let names: Vec<_> = self.names().collect();
            bail!(
                InvalidArgument,
                "by its fields it takes {}, but it has {given} inputs",
                names.join(", ")
            );
        }
        Ok(())
    }
}

/// The output has the input's shape, but for a last extent that is the weight's first.
pub(super) fn scaling_by_weight(weight: usize, axes: i32) -> Option<trtar_scaling> {
    (axes > 0).then_some(trtar_scaling {
        axis: axes - 1,
        times: 1,
        over: 1,
        rows_of: weight as i32,
    })
}

/// The depth and the width, of which either may be dynamic.
pub(super) fn check_weight(input: &trtar_tensor, weight: &trtar_tensor) -> Result<[i64; 2]> {
    match (input.extents().last(), weight.extents()) {
        (Some(&own), &[width, depth]) if agree(&[own], &[depth]) => Ok([own.max(depth), width]),
        _ => bail!(
            InvalidArgument,
            "the input is {input} and the weight {weight}, but they must be [..., depth] and [width, depth]"
        ),
    }
}

pub(super) fn check_row(name: &str, row: Option<&trtar_tensor>, length: i64) -> Result<()> {
    match row {
        Some(row) if !row.is_row_of(length) => {
            bail!(InvalidArgument, "the {name} is {row}, but must be one row of {length} elements")
        }
        _ => Ok(()),
    }
}

/// The tokens, the depth and the width. An extent that is unknown may be any, and counts as huge.
pub(super) fn extents_of(input: &trtar_tensor, weight: &trtar_tensor) -> [usize; 3] {
    let known = |&extent: &i64| usize::try_from(extent).unwrap_or(u32::MAX as usize);
    let (depth, others) = input.extents().split_last().unwrap_or((&0, &[]));
    [others.iter().map(known).fold(1, usize::saturating_mul), known(depth), known(&weight.shape[0])]
}
