//! The checks on a call's tensors that need only their addresses and sizes.

use std::ffi::c_void;

use crate::dtype::DType;
use crate::error::{Result, bail, error};

/// No GPU holds 2^38 elements, and below that the count of rounds fits in 32 bits.
pub(super) const COUNT_BITS: u32 = 38;

/// The elements of a tensor of that shape, if they are within the limit.
pub(crate) fn count_of(shape: &[usize]) -> Result<usize> {
    let count = shape.iter().fold(1usize, |count, &extent| count.saturating_mul(extent));
    Some(count).filter(|count| count >> COUNT_BITS == 0).ok_or_else(|| {
        let shape: Vec<_> = shape.iter().filter(|&&it| it != 1).map(usize::to_string).collect();
        let shape = shape.join(" x ");
        error!(InvalidArgument, "{shape} elements are too many: the limit is 2^{COUNT_BITS}")
    })
}

/// The memory of one tensor.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    name: &'static str,
    start: usize,
    bytes: usize,
}

impl Extent {
    /// With no `dtype`, the elements are bytes.
    pub fn new(
        name: &'static str,
        start: *const c_void,
        count: usize,
        dtype: Option<DType>,
    ) -> Result<Self> {
        let (start, size) = (start as usize, dtype.map_or(1, DType::size));
        if count > 0 && start == 0 {
            bail!(InvalidArgument, "the {name} is null, but the count is {count}");
        }
        if let Some(dtype) = dtype.filter(|_| count > 0 && start % size != 0) {
            bail!(InvalidArgument, "the {name} at {start:#x} is not aligned for {dtype}");
        }
        Ok(Self { name, start, bytes: count * size })
    }

    /// Whether it is the part of `whole` with that number.
    pub fn is_part(&self, number: usize, whole: &Self) -> bool {
        self.start == whole.start.wrapping_add(number * self.bytes)
    }

    pub fn check_apart(&self, other: &Self, remedy: &str) -> Result<()> {
        let (first, second) = if self.start <= other.start { (self, other) } else { (other, self) };
        if second.bytes > 0 && second.start - first.start < first.bytes {
            bail!(InvalidArgument, "the {} and the {} overlap: {remedy}", self.name, other.name);
        }
        Ok(())
    }

    pub fn check_same_or_apart(&self, other: &Self) -> Result<()> {
        if self.start == other.start {
            return Ok(());
        }
        self.check_apart(other, "pass the same buffer, or two apart")
    }
}
