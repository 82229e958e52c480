//! A batch of random calls, and where their tensors lie in a rank's arenas. The gaps between tensors
//! are filled and checked too, so that a write out of bounds shows.

use fastrand::Rng;

use crate::abi::trtar_soak_piece;
use crate::layout::PACKET_BYTES;
use crate::{AllReduce, DType, Strategy};

/// The calls in a full batch. One of them is large, and the rest have at most `SMALL_BYTES`.
pub(crate) const CALLS: usize = 1000;
pub(crate) const SMALL_BYTES: usize = 64 << 10;
const PIECE_ELEMENTS: usize = 4096;
/// The most that lies between two tensors.
const GAP_BYTES: usize = 3 * PACKET_BYTES;

pub(super) struct Scope {
    pub max_bytes: usize,
    /// The arenas' addresses. The second is registered.
    pub arenas: [usize; 2],
    pub allow_inexact: bool,
    pub uses_nccl: bool,
}

pub(super) struct PlacedCall {
    pub call: AllReduce,
    pub input: usize,
    pub output: usize,
}

#[derive(Default)]
pub(super) struct Batch {
    pub calls: Vec<PlacedCall>,
    /// The tensors and the gaps, cut into one block's work each. A piece's index seeds its data, so
    /// every rank must have the same number.
    pub pieces: Vec<trtar_soak_piece>,
    /// Where each arena's used part ends.
    pub ends: [usize; 2],
}

impl Batch {
    pub fn arena_bytes(max_bytes: usize) -> usize {
        2 * (CALLS * (SMALL_BYTES + GAP_BYTES) + max_bytes) + 2 * GAP_BYTES
    }

    pub fn max_pieces(max_bytes: usize) -> usize {
        CALLS * (3 + SMALL_BYTES / 2 / PIECE_ELEMENTS) + max_bytes / 2 / PIECE_ELEMENTS + 3
    }

    /// `agreed` gives the same numbers on every rank, and chooses what ranks must agree on. `own`
    /// chooses what may differ: alignment, and whether a call is in place.
    pub fn draw(calls: usize, scope: &Scope, agreed: &mut Rng, own: &mut Rng) -> Self {
        let mut batch = Self { ends: scope.arenas, ..Self::default() };
        let large = agreed.usize(..CALLS);
        for index in 0..calls {
            let sizes =
                if index == large { (SMALL_BYTES, scope.max_bytes) } else { (1, SMALL_BYTES) };
            let call = draw_call(sizes, agreed);
            let arena = usize::from(agreed.bool() && own.u8(..16) != 0);
            let [input, apart] = [(); 2].map(|()| batch.place(&call, arena, own));
            let any_order = scope.uses_nccl
                || call.strategy == Strategy::Ring
                || (call.strategy == Strategy::Auto && scope.allow_inexact);
            let output = if own.bool() { input } else { apart };
            batch.add(PlacedCall { call, input, output }, any_order);
        }
        (0..2).for_each(|arena| batch.guard(arena, PACKET_BYTES));
        batch
    }

    pub fn elements(&self) -> u64 {
        self.pieces.iter().map(|piece| u64::from(piece.count)).sum()
    }

    fn place(&mut self, call: &AllReduce, arena: usize, own: &mut Rng) -> usize {
        let size = call.dtype.size();
        let skew = if own.u8(..8) == 0 { own.usize(..PACKET_BYTES / size) * size } else { 0 };
        let start = (self.ends[arena] + 1).next_multiple_of(PACKET_BYTES) + skew;
        self.guard(arena, start - self.ends[arena]);
        self.ends[arena] += call.count * size;
        start
    }

    fn guard(&mut self, arena: usize, bytes: usize) {
        let (input, count) = (self.ends[arena] as *mut _, bytes as u32 / 2);
        let dtype = DType::Float16 as u16;
        self.pieces.push(trtar_soak_piece { input, count, dtype, ..Default::default() });
        self.ends[arena] += bytes;
    }

    fn add(&mut self, added: PlacedCall, any_order: bool) {
        let AllReduce { count, dtype, .. } = added.call;
        self.pieces.extend((0..count).step_by(PIECE_ELEMENTS).map(|first| trtar_soak_piece {
            input: (added.input + first * dtype.size()) as *mut _,
            output: (added.output + first * dtype.size()) as *const _,
            count: PIECE_ELEMENTS.min(count - first) as u32,
            dtype: dtype as u16,
            any_order: any_order.into(),
        }));
        self.calls.push(added);
    }
}

/// Sizes are uniform on a logarithmic scale, and most are whole packets.
fn draw_call((least, most): (usize, usize), agreed: &mut Rng) -> AllReduce {
    let dtype = DType::ALL[agreed.usize(..DType::ALL.len())];
    let strategy = Strategy::ALL[agreed.usize(..Strategy::ALL.len())];
    let power = agreed.u32(least.ilog2()..=(most - 1).ilog2());
    let bytes = agreed.usize(1 << power..=2 << power).min(most);
    let bytes = if bytes < PACKET_BYTES || agreed.u8(..4) == 0 {
        bytes
    } else {
        bytes / PACKET_BYTES * PACKET_BYTES
    };
    AllReduce::new(bytes / dtype.size(), dtype).strategy(strategy).tag(agreed.u32(..))
}
