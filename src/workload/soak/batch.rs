//! A batch of random calls, and where their tensors lie in a rank's arenas. The gaps between tensors
//! are filled and checked too, so that a write out of bounds shows.

use std::ffi::c_void;

use fastrand::Rng;

use super::calls::{self, Drawn, IDENTITIES, MAX_ROWS, SMALL_BYTES};
use crate::abi::{self, trtar_soak_norm, trtar_soak_piece};
use crate::comm::NormPointers;
use crate::layout::PACKET_BYTES;
use crate::operation::Tensors;
use crate::select::{INT8_ERROR, Thresholds};
use crate::{
    AllReduce, AllReduceNorm, Call, DType, Exchange, MatMulAllReduce, MatMulOperands, NormMatMul,
    NormMatMulOperands, Pattern, Strategy,
};

/// The calls in a full batch. One of them is large, and the rest have at most `SMALL_BYTES`.
pub(crate) const CALLS: usize = 1000;
const PIECE_ELEMENTS: usize = 4096;
/// The most that lies between two tensors.
const GAP_BYTES: usize = 3 * PACKET_BYTES;
/// The most tensors of a call.
const TENSORS: usize = 6;

const SHARED: u8 = abi::TRTAR_SOAK_SHARED as u8;
const SUM: u8 = abi::TRTAR_SOAK_SUM as u8;
const NEW_RESIDUAL: u8 = abi::TRTAR_SOAK_NEW_RESIDUAL as u8;

pub(super) struct Scope {
    pub rank: usize,
    pub world_size: usize,
    pub max_bytes: usize,
    /// The arenas' addresses. The second is registered.
    pub arenas: [usize; 2],
    /// The addresses of [`IDENTITIES`], in float16 and in bfloat16.
    pub identities: [[usize; IDENTITIES.len()]; 2],
    pub allow_inexact: bool,
    pub uses_nccl: bool,
    pub thresholds: Thresholds,
}

pub(super) enum Enqueue {
    Call(Call<'static>, Tensors),
    Fused(AllReduceNorm, NormPointers),
    Summed(MatMulAllReduce, MatMulOperands<*const c_void, *mut c_void>),
    Normed(NormMatMul, NormMatMulOperands<*const c_void, *const c_void, *mut c_void>),
}

pub(super) struct PlacedCall {
    pub enqueue: Enqueue,
    /// Of its largest tensor.
    pub elements: usize,
    pub dtype: DType,
}

#[derive(Default)]
pub(super) struct Batch {
    pub calls: Vec<PlacedCall>,
    /// The tensors and the gaps, cut into one block's work each.
    pub pieces: Vec<trtar_soak_piece>,
    pub norms: Vec<trtar_soak_norm>,
    /// Where each arena's used part ends.
    pub ends: [usize; 2],
}

impl Batch {
    /// A fused call has four tensors, and two rows that may be float32. A small one is therefore held
    /// to a quarter of the size of other calls, which have two tensors.
    pub fn arena_bytes(max_bytes: usize) -> usize {
        let large = 4 * max_bytes + 2 * AllReduceNorm::MAX_HIDDEN * size_of::<f32>();
        CALLS * (2 * SMALL_BYTES + (TENSORS + 1) * GAP_BYTES) + large
    }

    /// Each gap, each tensor and each shard of an exchange may end in a short piece.
    pub fn max_pieces(max_bytes: usize, world_size: usize) -> usize {
        let short = CALLS * (2 * TENSORS + 1 + MAX_ROWS * world_size);
        Self::arena_bytes(max_bytes) / 2 / PIECE_ELEMENTS + short
    }

    /// `agreed` gives the same numbers on every rank, and chooses what ranks must agree on. `own`
    /// chooses what may differ: alignment, and whether a call is in place.
    pub fn draw(calls: usize, scope: &Scope, agreed: &mut Rng, own: &mut Rng) -> Self {
        let batch = Self { ends: scope.arenas, ..Self::default() };
        let mut placer = Placer { batch, scope, own, arena: 0 };
        let large = agreed.usize(..CALLS);
        // Few calls are long enough for a codec. So where there is one, every other batch's large call
        // is made to suit it.
        let Thresholds { lossless_above, int8_above, .. } = scope.thresholds;
        let compressed_above =
            int8_above.or(lossless_above).filter(|_| agreed.bool()).map(|bytes| bytes as usize);
        let least = compressed_above.unwrap_or(0).clamp(SMALL_BYTES, scope.max_bytes / 2);
        for index in 0..calls {
            let sizes = match index == large {
                true => (least, scope.max_bytes, scope.max_bytes),
                false => (1, SMALL_BYTES, SMALL_BYTES / 4),
            };
            let for_codec = index == large && compressed_above.is_some();
            let drawn = calls::draw(sizes, for_codec, scope.world_size, agreed);
            placer.arena = usize::from(agreed.bool() && placer.own.u8(..16) != 0);
            let placed = match drawn {
                Drawn::Sum(call) => placer.sum(call),
                Drawn::Fused(call) => placer.fused(call),
                Drawn::Exchange(call, dtype) => placer.exchange(call, dtype),
                Drawn::Summed(call) => placer.summed(call),
                Drawn::Normed(call) => placer.normed(call),
            };
            placer.batch.calls.push(placed);
        }
        for arena in 0..2 {
            placer.arena = arena;
            placer.guard(PACKET_BYTES);
        }
        placer.batch
    }

    pub fn checked_elements(&self) -> u64 {
        let pieces = self.pieces.iter().filter(|it| it.checked).map(|it| u64::from(it.count));
        pieces.chain(self.norms.iter().map(|it| u64::from(it.rows) * u64::from(it.hidden))).sum()
    }
}

struct Placer<'a> {
    batch: Batch,
    scope: &'a Scope,
    own: &'a mut Rng,
    /// Where the present call's tensors go.
    arena: usize,
}

impl Placer<'_> {
    fn sum(&mut self, call: AllReduce) -> PlacedCall {
        let AllReduce { count, dtype, strategy, .. } = call;
        let (terms, in_place) = (self.terms(dtype, strategy), self.own.bool());
        let input = self.input(terms, count, !in_place);
        let output = if in_place { input } else { self.place(count, dtype.size()) };
        let tolerance = self.tolerance(count, dtype, strategy);
        self.expect(trtar_soak_piece { at: output, source: SUM, tolerance, ..terms }, count);
        PlacedCall { enqueue: Enqueue::Call(call.into(), (input, output)), elements: count, dtype }
    }

    fn exchange(&mut self, call: Exchange, dtype: DType) -> PlacedCall {
        let (Exchange { pattern, rows, count, .. }, size) = (call, dtype.size());
        let (shards_in, shards_out) = pattern.shards(self.scope.world_size);
        let in_place = pattern == Pattern::AllToAll && !self.scope.uses_nccl && self.own.bool();
        let elements = rows * self.scope.world_size * count;
        let sums = pattern == Pattern::ReduceScatter;
        let tolerance = if sums { self.tolerance(elements, dtype, call.strategy) } else { 0.0 };
        let terms =
            self.terms(dtype, if tolerance > 0.0 { Strategy::Ring } else { Strategy::OneShot });
        let input = self.input(terms, rows * shards_in * count, !in_place);
        let output = if in_place { input } else { self.place(rows * shards_out * count, size) };
        for shard in 0..rows * shards_out {
            let (row, sender) = (shard / shards_out, shard % shards_out);
            let piece = trtar_soak_piece {
                at: output.wrapping_byte_add(shard * count * size),
                first: ((row * shards_in + self.scope.rank % shards_in) * count) as u32,
                source: if sums { SUM } else { sender as u8 },
                tolerance,
                ..terms
            };
            self.expect(piece, count);
        }
        PlacedCall { enqueue: Enqueue::Call(call.into(), (input, output)), elements, dtype }
    }

    fn fused(&mut self, call: AllReduceNorm) -> PlacedCall {
        let AllReduceNorm { rows, hidden, dtype, weight_dtype, out_scale, .. } = call;
        let (count, terms) = (rows * hidden, self.terms(dtype, call.strategy));
        let shared = |later, dtype| shared_beside(terms, later, dtype);
        let normed_in_place = out_scale.is_none() && self.own.bool();
        let renewed_in_place = (out_scale.is_none() || terms.any_order == 0) && self.own.bool();
        let input = self.input(terms, count, !normed_in_place);
        let residual = self.input(shared(1, dtype), count, !renewed_in_place);
        let mut row = |later| self.input(shared(later, weight_dtype), hidden, true).cast_const();
        let (weight, shift) = (row(2), call.norm.has_shift().then(|| row(3)));
        let normed_size = call.normed_dtype().map_or(1, DType::size);
        let normed = if normed_in_place { input } else { self.place(count, normed_size) };
        let new_residual =
            if renewed_in_place { residual } else { self.place(count, dtype.size()) };
        let tolerance = self.tolerance(count, dtype, call.strategy);
        self.expect(
            trtar_soak_piece { at: new_residual, source: NEW_RESIDUAL, tolerance, ..terms },
            count,
        );
        self.batch.norms.push(trtar_soak_norm {
            normed,
            new_residual,
            weight,
            shift: shift.unwrap_or_default(),
            rows: rows as u32,
            hidden: hidden as u32,
            eps: call.eps,
            weight_offset: call.weight_offset,
            out_scale: out_scale.unwrap_or(0.0),
            dtype: dtype as u8,
            weight_dtype: weight_dtype as u8,
        });
        let tensors =
            NormPointers { input, residual, bias: None, weight, shift, normed, new_residual };
        PlacedCall { enqueue: Enqueue::Fused(call, tensors), elements: count, dtype }
    }

    /// Its values are small integers, since rank 0 may add the residual to its term.
    fn summed(&mut self, call: MatMulAllReduce) -> PlacedCall {
        let MatMulAllReduce { tokens, width, dtype, .. } = call;
        let (count, terms, in_place) =
            (tokens * width, self.terms(dtype, Strategy::Ring), self.own.bool());
        let input = self.input(terms, count, true).cast_const();
        let residual = self.input(shared_beside(terms, 1, dtype), count, !in_place);
        let output = if in_place { residual } else { self.place(count, dtype.size()) };
        self.expect(trtar_soak_piece { at: output, source: NEW_RESIDUAL, ..terms }, count);
        let (weight, residual) = (self.identity(width, dtype), Some(residual.cast_const()));
        let tensors = MatMulOperands { input, weight, bias: None, residual, output, scratch: None };
        PlacedCall { enqueue: Enqueue::Summed(call, tensors), elements: count, dtype }
    }

    fn normed(&mut self, call: NormMatMul) -> PlacedCall {
        let NormMatMul { tokens, width, dtype, norm_dtype, .. } = call;
        let (count, terms) = (tokens * width, self.terms(dtype, Strategy::Ring));
        let input = self.input(terms, count, true).cast_const();
        let mut row =
            |later| self.input(shared_beside(terms, later, norm_dtype), width, true).cast_const();
        let (norm_weight, shift) = (row(2), call.norm.has_shift().then(|| row(3)));
        let output = self.place(count, dtype.size());
        self.batch.norms.push(trtar_soak_norm {
            normed: output,
            new_residual: input,
            weight: norm_weight,
            shift: shift.unwrap_or_default(),
            rows: tokens as u32,
            hidden: width as u32,
            eps: call.eps,
            weight_offset: call.weight_offset,
            out_scale: 0.0,
            dtype: dtype as u8,
            weight_dtype: norm_dtype as u8,
        });
        let (weight, [bias, gate, gate_bias]) = (self.identity(width, dtype), [None; 3]);
        let tensors = NormMatMulOperands {
            input,
            norm_weight,
            shift,
            weight,
            bias,
            gate,
            gate_bias,
            output,
            scratch: None,
        };
        PlacedCall { enqueue: Enqueue::Normed(call, tensors), elements: count, dtype }
    }

    fn identity(&self, size: usize, dtype: DType) -> *const c_void {
        self.scope.identities[dtype as usize][IDENTITIES.partition_point(|&it| it < size)]
            as *const _
    }

    /// This rank's terms of the present call. The next three series are that call's too.
    fn terms(&self, dtype: DType, strategy: Strategy) -> trtar_soak_piece {
        let any_order = self.scope.uses_nccl
            || strategy == Strategy::Ring
            || (strategy == Strategy::Auto && self.scope.allow_inexact);
        trtar_soak_piece {
            series: 4 * self.batch.calls.len() as u32,
            source: self.scope.rank as u8,
            dtype: dtype as u8,
            any_order: any_order.into(),
            ..Default::default()
        }
    }

    /// Zero unless int8 may round the sum. Its terms are then integers of at most 32, and the residual
    /// counts as one more, for the rounding of the new residual.
    fn tolerance(&self, elements: usize, dtype: DType, strategy: Strategy) -> f32 {
        let is_long =
            self.scope.thresholds.int8_above.is_some_and(|bytes| 2 * elements as u64 > bytes);
        let may_round = is_long && dtype.size() == 2 && strategy == Strategy::Auto;
        if may_round { 32.0 * (self.scope.world_size + 1) as f32 * INT8_ERROR } else { 0.0 }
    }

    /// Places a tensor that is filled before the calls. If it is `kept`, they must leave it as it is.
    fn input(&mut self, values: trtar_soak_piece, count: usize, kept: bool) -> *mut c_void {
        let at = self.place(count, size_of_element(&values));
        self.cut(trtar_soak_piece { at, filled: true, checked: kept, ..values }, count);
        at
    }

    fn expect(&mut self, values: trtar_soak_piece, count: usize) {
        self.cut(trtar_soak_piece { checked: true, ..values }, count);
    }

    fn cut(&mut self, whole: trtar_soak_piece, count: usize) {
        self.batch.pieces.extend((0..count).step_by(PIECE_ELEMENTS).map(|first| {
            trtar_soak_piece {
                at: whole.at.wrapping_byte_add(first * size_of_element(&whole)),
                count: PIECE_ELEMENTS.min(count - first) as u32,
                first: whole.first + first as u32,
                ..whole
            }
        }));
    }

    /// Guards are of float16, so a tensor of bytes starts and ends on even addresses.
    fn place(&mut self, count: usize, size: usize) -> *mut c_void {
        let (end, step) = (self.batch.ends[self.arena], size.max(2));
        let is_skewed = self.own.u8(..8) == 0;
        let skew = if is_skewed { self.own.usize(..PACKET_BYTES / step) * step } else { 0 };
        let start = (end + 1).next_multiple_of(PACKET_BYTES) + skew;
        self.guard(start - end);
        self.batch.ends[self.arena] += (count * size).next_multiple_of(2);
        start as *mut c_void
    }

    fn guard(&mut self, bytes: usize) {
        let (at, series) = (self.batch.ends[self.arena] as *mut _, self.batch.pieces.len() as u32);
        let values = self.terms(DType::Float16, Strategy::OneShot);
        self.cut(trtar_soak_piece { at, series, filled: true, checked: true, ..values }, bytes / 2);
        self.batch.ends[self.arena] += bytes;
    }
}

/// Values that all ranks share, of a series that many after the terms'.
fn shared_beside(terms: trtar_soak_piece, later: u32, dtype: DType) -> trtar_soak_piece {
    trtar_soak_piece { series: terms.series + later, source: SHARED, dtype: dtype as u8, ..terms }
}

fn size_of_element(piece: &trtar_soak_piece) -> usize {
    DType::ALL[usize::from(piece.dtype)].size()
}
