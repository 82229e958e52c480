//! `trt-allreduce soak` on the host device. `gpu::commands` has the long run on a GPU.

use trt_allreduce::Device;

use crate::common::group::tuning_table;
use crate::common::process::*;

#[test]
fn mixed_calls_are_right_on_every_path_and_memory_stays_flat() {
    let row = &run(&mut cli("soak --device host --json --ranks 3 --calls 15345")).all_right(1)[0];
    assert!(row["calls"] == 15345 && row["replayed_calls"] == 8000, "{row}");
    assert!(row["direct_calls"].as_u64().unwrap() > 500, "{row}");
    assert!(
        row["host_growth_bytes"].as_i64().unwrap() < 4 << 20 && row["device_growth_bytes"] == 0,
        "{row}"
    );
}

#[test]
fn mixed_calls_are_right_under_chaos() {
    let mut soak = cli("soak --device host --json --ranks 2 --seconds 0.1 --seed 7");
    assert_eq!(run(soak.env("TRTAR_HOST_CHAOS", "3")).all_right(1)[0]["calls"], 1000);
}

/// The table gives the codecs most calls, where by default they would get few of a batch. It lets
/// every other call go direct.
#[test]
fn compressed_calls_are_right_under_chaos() {
    let card = Device::host().unwrap();
    let table = tuning_table(
        card.name(),
        3,
        r#""lossless_above": 100, "int8_above": 1000, "direct_above": 0"#,
    );
    for (codec, inexact) in [("auto", "0"), ("int8", "1")] {
        let mut soak =
            cli(&format!("soak --device host --json --ranks 3 --calls 1000 --compression {codec}"));
        soak.env("TRTAR_TUNING", table.path()).env("TRTAR_ALLOW_INEXACT", inexact);
        let row = &run(soak.env("TRTAR_HOST_CHAOS", "5")).all_right(1)[0];
        assert!(row["lossless_calls"].as_u64().unwrap() > 20, "{row}");
        assert_eq!(row["int8_calls"].as_u64().unwrap() > 20, codec == "int8", "{row}");
    }
}

#[test]
fn a_codec_that_is_named_gets_calls() {
    let mut soak = cli("soak --device host --json --calls 12000 --compression lossless");
    assert!(run(&mut soak).all_right(1)[0]["lossless_calls"].as_u64() > Some(0));
}

#[test]
fn a_skipped_call_fails_the_check() {
    let rows = run(&mut cli("soak --device host --json --inject"))
        .exits(1)
        .says("FAILED in batch 0")
        .json();
    assert!(rows[0]["wrong"].as_u64().unwrap() > 0, "{rows:?}");
}

#[test]
fn bad_usage_gets_one_message() {
    for (args, cause) in [
        ("--max-bytes 1K", "128K to 4G"),
        ("--seconds 0", "positive"),
        ("--calls 0", "0 is not in"),
    ] {
        run(&mut cli(&format!("soak --device host {args}"))).exits(2).says(cause);
    }
    run(cli("soak --device host --in-process").env("TRTAR_HOST_CHAOS", "yes"))
        .exits(2)
        .says("not a number");
}
