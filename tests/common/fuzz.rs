//! Seeded random cases. `TRTAR_TEST_SEED` changes the seed, and `TRTAR_TEST_EFFORT` multiplies the
//! number of cases.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |text| text.parse().unwrap())
}

pub fn seed() -> u64 {
    setting("TRTAR_TEST_SEED")
}

/// A panic in `check` fails the test, with the smallest case that causes one.
pub fn for_any<S: Strategy>(cases: u32, strategy: S, check: impl Fn(S::Value)) {
    let config = Config {
        cases: cases * setting("TRTAR_TEST_EFFORT") as u32,
        rng_seed: RngSeed::Fixed(seed()),
        failure_persistence: None,
        max_shrink_time: 20_000,
        ..Config::default()
    };
    let passes = |case| {
        check(case);
        Ok(())
    };
    TestRunner::new(config).run(&strategy, passes).unwrap();
}

/// Random bytes, or `valid` with a few spans replaced by random bytes or by tokens that often trip
/// up parsers.
pub fn damaged(valid: &[u8]) -> impl Strategy<Value = Vec<u8>> + use<> {
    let noise = |most| prop::collection::vec(any::<u8>(), 0..most);
    let words = [
        "",
        "-1",
        "0",
        "1e999",
        "18446744073709551616",
        "null",
        "\"",
        "\\ud800",
        "[",
        "{",
        "\n",
        "\0",
    ];
    let word = (prop::sample::select(words.to_vec()), prop_oneof![4 => Just(1), 1 => 1..2000usize]);
    let filler =
        prop_oneof![noise(4), word.prop_map(|(word, times)| word.repeat(times).into_bytes())];
    let valid = valid.to_vec();
    let edited =
        prop::collection::vec((any::<Index>(), 0..6usize, filler), 0..4).prop_map(move |edits| {
            let mut bytes = valid.clone();
            for (place, length, filler) in edits {
                let start = place.index(bytes.len() + 1);
                bytes.splice(start..(start + length).min(bytes.len()), filler);
            }
            bytes
        });
    prop_oneof![1 => noise(300), 9 => edited]
}
