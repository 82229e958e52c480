//! The norms in float32, in the order that docs/collectives.md promises, so that the kernels must
//! match them bit for bit. `collectives::epilogues` compares the kernels with float64 too.

use trt_allreduce::{AllReduceNorm, Norm};

/// One row's output, before it is rounded to its type. `shift` is ignored by RMSNorm.
pub fn normed(call: &AllReduceNorm, row: &[f32], weight: &[f32], shift: &[f32]) -> Vec<f32> {
    let packet = 16 / call.dtype.size();
    let weighted = |x: f32, i: usize| match call.weight_offset {
        0.0 => x * weight[i],
        offset => x * (weight[i] + offset),
    };
    let elements = row.iter().copied().enumerate();
    if call.norm == Norm::Rms {
        let scale = rms_scale(row, packet, call.eps);
        return elements.map(|(i, x)| weighted(x * scale, i)).collect();
    }
    let (center, scale, offset) = layer_statistics(row, packet, call.eps);
    elements.map(|(i, x)| weighted((x - center).mul_add(scale, offset), i) + shift[i]).collect()
}

/// E4M3, saturated and rounded to nearest even.
pub fn to_fp8(value: f32) -> u8 {
    let magnitude = value.abs().min(448.0);
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(-6);
    let eighths = (magnitude * 2f32.powi(3 - exponent)).round_ties_even() as u8;
    u8::from(value.is_sign_negative()) << 7 | (8 * (exponent + 6) as u8 + eighths)
}

/// Adds up to 32 terms as a warp does.
fn tree(terms: impl IntoIterator<Item = f32>) -> f32 {
    let mut sums = [0.0; 32];
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = term);
    for half in [16, 8, 4, 2, 1] {
        (0..half).for_each(|i| sums[i] += sums[i + half]);
    }
    sums[0]
}

fn over_chunk(chunk: &[f32], packet: usize, add: impl Fn(f32, f32) -> f32) -> f32 {
    tree(chunk.chunks(packet).map(|packet| packet.iter().copied().fold(0.0, &add)))
}

fn rms_scale(row: &[f32], packet: usize, eps: f32) -> f32 {
    let squares = |chunk| over_chunk(chunk, packet, |sum, x| x.mul_add(x, sum));
    let chunks: Vec<_> = row.chunks(32 * packet).map(squares).collect();
    let total = tree((0..32).map(|lane| chunks.iter().skip(lane).step_by(32).sum()));
    1.0 / total.mul_add(1.0 / row.len() as f32, eps).sqrt()
}

/// The count of some values, their center, and the sums of their deviations from it and of the squares.
type Moments = [f32; 4];

fn about([count, center, sum, squares]: Moments, other: f32) -> Moments {
    let moved = count.mul_add(center - other, sum);
    [count, other, moved, (center - other).mul_add(sum + moved, squares)]
}

fn layer_statistics(row: &[f32], packet: usize, eps: f32) -> (f32, f32, f32) {
    let mut lanes = [Moments::default(); 32];
    for (index, chunk) in row.chunks(32 * packet).enumerate() {
        let center = over_chunk(chunk, packet, |sum, x| sum + x) * (1.0 / chunk.len() as f32);
        let [count, _, sum, squares] = about(lanes[index % 32], center);
        lanes[index % 32] = [
            count + chunk.len() as f32,
            center,
            sum + over_chunk(chunk, packet, |sum, x| sum + (x - center)),
            squares + over_chunk(chunk, packet, |sum, x| (x - center).mul_add(x - center, sum)),
        ];
    }
    let inverse = 1.0 / row.len() as f32;
    let center = inverse * tree(lanes.map(|[count, center, ..]| center * count));
    let lanes = lanes.map(|lane| about(lane, center));
    let rest = inverse * tree(lanes.map(|lane| lane[2]));
    let variance = (-rest).mul_add(rest, tree(lanes.map(|lane| lane[3])) * inverse);
    let scale = 1.0 / (variance.max(0.0) + eps).sqrt();
    (center, scale, -rest * scale)
}
