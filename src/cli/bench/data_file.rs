//! The file of `bench --data`.

use std::path::Path;

use crate::error::{Result, bail, error};
use crate::{DType, Element, dtype::with_element};

/// How the files of `numpy.save` and `torch.save` begin. Their headers would pass for numbers.
const CONTAINERS: [&[u8]; 2] = [b"\x93NUMPY", b"PK\x03\x04"];

/// Gives the file's numbers, each of which is finite in every one of those types.
pub(super) fn load(path: &Path, dtypes: &[DType]) -> Result<Vec<f32>> {
    let name = path.display();
    let bytes = std::fs::read(path)
        .map_err(|cause| error!(InvalidArgument, "cannot read {name}: {cause}"))?;
    let (words, rest) = bytes.as_chunks();
    if words.is_empty() || !rest.is_empty() || CONTAINERS.iter().any(|it| bytes.starts_with(it)) {
        bail!(
            InvalidArgument,
            "{name} must hold float32 numbers and nothing else: write it with \
             `x.astype(\"float32\").tofile(...)`"
        );
    }
    let numbers: Vec<_> = words.iter().copied().map(f32::from_le_bytes).collect();
    for &dtype in dtypes {
        if let Some(at) = with_element!(dtype, first_not_finite(&numbers)) {
            bail!(
                InvalidArgument,
                "number {at} of {name} is {}, which is not finite in {dtype}",
                numbers[at]
            );
        }
    }
    Ok(numbers)
}

fn first_not_finite<T: Element>(numbers: &[f32]) -> Option<usize> {
    numbers.iter().position(|&it| !T::from_f32(it).to_f32().is_finite())
}
