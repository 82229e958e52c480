//! The random calls of `soak`. All ranks draw the same.

use fastrand::Rng;

use crate::layout::PACKET_BYTES;
use crate::{
    AllReduce, AllReduceNorm, DType, Exchange, MatMulAllReduce, Norm, NormMatMul, Pattern, Strategy,
};

/// The most bytes of a tensor, in all calls of a batch but one.
pub(crate) const SMALL_BYTES: usize = 64 << 10;
/// The most rows of an exchange.
pub(super) const MAX_ROWS: usize = 3;
/// A product's weight is the identity of one of these sizes, so that its result is that of a sum or a
/// norm. They end within a packet, a step and a tile, and the last takes more steps than stages.
pub(super) const IDENTITIES: [usize; 6] = [8, 37, 64, 104, 264, 1288];

#[derive(Clone, Copy)]
pub(super) enum Drawn {
    Sum(AllReduce),
    Fused(AllReduceNorm),
    /// It always has a type, which is repeated here.
    Exchange(Exchange, DType),
    Summed(MatMulAllReduce),
    Normed(NormMatMul),
}

/// Three calls in eight are plain sums, and one is a product. The largest tensor has between `least` and `most` bytes, but a
/// fused call's and a product's have `most_fused` at most.
pub(super) fn draw(
    (least, most, most_fused): (usize, usize, usize),
    for_codec: bool,
    world_size: usize,
    rng: &mut Rng,
) -> Drawn {
    let drawn = (pick(DType::ALL, rng), pick(Strategy::WITHOUT_NCCL, rng));
    let (dtype, strategy) = if for_codec { (DType::BFloat16, Strategy::Auto) } else { drawn };
    let tag = rng.u32(..);
    let mut elements = |most| draw_bytes(least, most, rng) / dtype.size();
    match tag % 4 {
        0 => Drawn::Fused(draw_fused(elements(most_fused), dtype, rng).strategy(strategy).tag(tag)),
        1 => {
            let (elements, rows) = (elements(most), rng.usize(1..=MAX_ROWS));
            let count =
                mostly_whole(elements / world_size / rows, PACKET_BYTES / dtype.size(), rng);
            let call = Exchange::new(pick(Pattern::ALL, rng), count, dtype).rows(rows).tag(tag);
            Drawn::Exchange(call.strategy(pick(&[Strategy::Auto, Strategy::OneShot], rng)), dtype)
        }
        2 if tag % 8 == 2 => draw_product(most_fused.min(SMALL_BYTES / 4) / 2, tag, rng),
        _ => {
            let count = mostly_whole(elements(most), PACKET_BYTES / dtype.size(), rng);
            Drawn::Sum(AllReduce::new(count, dtype).strategy(strategy).tag(tag))
        }
    }
}

fn draw_fused(elements: usize, dtype: DType, rng: &mut Rng) -> AllReduceNorm {
    let longest = elements.clamp(1, AllReduceNorm::MAX_HIDDEN);
    let longest = (longest >> rng.u32(..6)).max(1);
    let hidden = rng.usize(1..=longest);
    let hidden = mostly_whole(hidden, PACKET_BYTES / dtype.size(), rng);
    AllReduceNorm::new(pick(Norm::ALL, rng), elements / hidden, hidden, dtype)
        .weight_dtype(pick(&[dtype, dtype, DType::Float32], rng))
        .weight_offset(pick(&[0.0, 0.0, 1.0], rng))
        .out_scale(pick(&[None, None, Some(0.3)], rng))
}

/// It has too few tokens to need scratch memory. The largest weight is rare, as the host device takes
/// long over it.
fn draw_product(most_elements: usize, tag: u32, rng: &mut Rng) -> Drawn {
    let size = pick(&IDENTITIES[..IDENTITIES.len() - usize::from(rng.u8(..8) != 0)], rng);
    let dtype = pick(&[DType::Float16, DType::BFloat16], rng);
    if rng.bool() {
        let tokens = rng.usize(..=(most_elements / size).min(64));
        let strategy = pick(&[Strategy::Auto, Strategy::OneShot, Strategy::TwoShot], rng);
        return Drawn::Summed(
            MatMulAllReduce::new(tokens, size, size, dtype).strategy(strategy).tag(tag),
        );
    }
    // The check allows one rounding. RMSNorm with a weight of 16 bits has two, of which the first is
    // exact for these values only in float16.
    let norm_dtype = pick(&[DType::Float32, dtype], rng);
    let norm = if norm_dtype == DType::BFloat16 { Norm::Layer } else { pick(Norm::ALL, rng) };
    let call =
        NormMatMul::new(norm, rng.usize(..=(most_elements / size).min(32)), size, size, dtype);
    Drawn::Normed(call.norm_dtype(norm_dtype).weight_offset(pick(&[0.0, 1.0], rng)))
}

/// Uniform on a logarithmic scale.
fn draw_bytes(least: usize, most: usize, rng: &mut Rng) -> usize {
    let power = rng.u32(least.ilog2()..=(most - 1).ilog2());
    rng.usize(1 << power..=2 << power).min(most)
}

/// Three times in four it is rounded down to whole packets, which the fastest kernels need.
fn mostly_whole(count: usize, packet: usize, rng: &mut Rng) -> usize {
    if count < packet || rng.u8(..4) == 0 { count } else { count / packet * packet }
}

fn pick<T: Copy>(from: &[T], rng: &mut Rng) -> T {
    from[rng.usize(..from.len())]
}
