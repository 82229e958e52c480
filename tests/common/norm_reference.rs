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

/// The center, and the sums of the deviations from it and of their squares, which `about` gives.
fn centered(count: usize, about: impl Fn(f32) -> [f32; 2]) -> [f32; 3] {
    let [sum, squares] = about(0.0);
    let mean = sum * (1.0 / count as f32);
    let center = if 8.0 * mean * sum < squares { 0.0 } else { mean };
    let [sum, squares] = about(center);
    [center, sum, squares]
}

fn layer_statistics(row: &[f32], packet: usize, eps: f32) -> (f32, f32, f32) {
    let of_chunk = |chunk: &[f32]| {
        let moments = centered(chunk.len(), |center| {
            let square = |sum, x: f32| (x - center).mul_add(x - center, sum);
            [
                over_chunk(chunk, packet, |sum, x| sum + (x - center)),
                over_chunk(chunk, packet, square),
            ]
        });
        (chunk.len() as f32, moments)
    };
    let chunks: Vec<_> = row.chunks(32 * packet).map(of_chunk).collect();
    let [center, sum, squares] = centered(row.len(), |center| {
        let mut lanes = [[0.0; 2]; 32];
        for (index, &(count, [own, sum, squares])) in chunks.iter().enumerate() {
            let moved = count.mul_add(own - center, sum);
            lanes[index % 32][0] += moved;
            lanes[index % 32][1] += (own - center).mul_add(sum + moved, squares);
        }
        [0, 1].map(|i| tree(lanes.map(|lane| lane[i])))
    });
    let inverse = 1.0 / row.len() as f32;
    let rest = inverse * sum;
    let scale = 1.0 / ((-rest).mul_add(rest, squares * inverse).max(0.0) + eps).sqrt();
    (center, scale, -rest * scale)
}
