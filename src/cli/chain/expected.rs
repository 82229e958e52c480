//! The chain's inputs and its right answer, worked out in integers on the host.
//!
//! Layer 1 sums the inputs. Before each later layer, every rank turns the last sum into `(sum +
//! salt) mod 31`. So values stay small, and exact in every type and order of addition. Each layer
//! multiplies an earlier error by the rank count. That is never a multiple of the prime 31, so an
//! error in any layer survives to the end.
//!
//! An element's result depends only on its index modulo `COLUMNS` and on which of `PATTERNS` sets
//! of inputs it starts from, so a small table holds the answer for any size.

const MODULUS: u32 = 31;
const COLUMNS: usize = 64;
const PATTERNS: usize = 64;

fn scramble(x: u32) -> u32 {
    let x = x.wrapping_add(1).wrapping_mul(0x9e37_79b1);
    (x ^ x >> 15).wrapping_mul(0x85eb_ca6b) >> 16
}

/// As in `cpp/command/chain_step.h`.
fn salt(layer: u32, rank: usize, column: usize) -> u32 {
    scramble((layer * 8 + rank as u32) * COLUMNS as u32 + column as u32)
}

/// It changes with every run, so that output left from an earlier run counts as wrong.
fn pattern(run: u32, element: usize) -> usize {
    scramble(element as u32 ^ run.wrapping_mul(0x632b_e5ab)) as usize % PATTERNS
}

fn first_term(pattern: usize, rank: usize) -> u32 {
    scramble(!(pattern * 8 + rank) as u32) % MODULUS
}

pub(super) struct Expected([[u32; PATTERNS]; COLUMNS]);

impl Expected {
    pub fn new(world_size: usize, layers: u32) -> Self {
        let first_sums = std::array::from_fn(|pattern| {
            (0..world_size).map(|rank| first_term(pattern, rank)).sum()
        });
        Self(std::array::from_fn(|column| {
            (1..layers).fold(first_sums, |sums, layer| {
                let salts: Vec<_> = (0..world_size).map(|rank| salt(layer, rank, column)).collect();
                sums.map(|sum| salts.iter().map(|salt| (sum + salt) % MODULUS).sum())
            })
        }))
    }

    pub fn input(run: u32, rank: usize, element: usize) -> u8 {
        first_term(pattern(run, element), rank) as u8
    }

    pub fn output(&self, run: u32, element: usize) -> u8 {
        self.0[element % COLUMNS][pattern(run, element)] as u8
    }
}
