//! The shape that both products share, and its checks.

use std::ffi::c_void;
use std::fmt;

use crate::abi::trtar_product;
use crate::comm::Communicator;
use crate::comm::launch::kernels::Kernels;
use crate::dtype::DType;
use crate::error::{Result, bail, error};
use crate::layout::PACKET_BYTES;
use crate::operation::{Extent, count_of};

/// The kernels index a row in 32 bits, with room for their last tile's padding.
const EXTENT_BITS: u32 = 30;

/// An input of `tokens` x `depth`, times the transpose of a weight of `width` x `depth`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub tokens: usize,
    pub depth: usize,
    pub width: usize,
    pub dtype: DType,
}

impl Product {
    pub fn check(self) -> Result<()> {
        let Self { tokens, depth, width, dtype } = self;
        if dtype == DType::Float32 {
            bail!(InvalidArgument, "a product cannot take {dtype}: use float16 or bfloat16");
        }
        if (tokens | depth | width) >> EXTENT_BITS != 0 {
            bail!(InvalidArgument, "the call has {self}: each must be below 2^{EXTENT_BITS}");
        }
        [[tokens, depth], [width, depth], [tokens, width]]
            .iter()
            .try_for_each(|shape| count_of(shape).map(drop))
    }

    pub fn extent(self, name: &'static str, start: *const c_void, count: usize) -> Result<Extent> {
        Extent::new(name, start, count, Some(self.dtype))
    }

    /// The kernel's argument for the whole product, which the launch then divides.
    pub fn args(self, [input, weight, gate]: [*const c_void; 3]) -> trtar_product {
        let offsets = input as usize | weight as usize | gate as usize | (2 * self.depth);
        trtar_product {
            input,
            weight,
            gate,
            tokens: self.tokens as u32,
            depth: self.depth as u32,
            // With no tokens, there is no need to read the weight.
            width: if self.tokens == 0 { 0 } else { self.width as u32 },
            is_whole: offsets.is_multiple_of(PACKET_BYTES).into(),
            prefetched_packets: knob("PF", 32),
            prefetch_mode: knob("PM", 0),
            ..Default::default()
        }
    }
}

fn knob(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tokens, a depth of {} and a width of {}", self.tokens, self.depth, self.width)
    }
}

impl Communicator {
    pub(super) fn kernels_for_product(&self) -> Result<&Kernels> {
        self.0.kernels.as_deref().ok_or_else(|| {
            error!(
                Unavailable,
                "a product needs our own kernels, but NCCL serves this group: multiply with \
                 another library, and sum with an all-reduce"
            )
        })
    }
}
