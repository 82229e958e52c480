//! `trt-allreduce bench` and `tune` on the host device.

mod common;

use common::process::*;

#[test]
fn the_table_has_the_columns_formulas_and_footer_of_nccl_tests() {
    let ended = run(&mut cli(
        "bench all-reduce --device host --ranks 4 -b 64K -e 256k -f 2 -n 2 -w 1 -d half",
    ))
    .exits(0);
    let ended =
        ended.says("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : ").says("out-of-place");
    let rows: Vec<Vec<_>> = ended
        .stdout
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["65536", "131072", "262144"]);
    assert_eq!(rows[0][1..5], ["32768", "half", "sum", "-1"]);
    assert!(rows.iter().all(|row| row.len() == 13 && row[8] == "0" && row[12] == "0"));
}

#[test]
fn json_covers_every_strategy_type_and_placement() {
    let args = "bench all-reduce --device host --ranks 3 --json -b 0 -e 2K -i 1K -n 3 -G 2 -d all --strategy auto,ring";
    for row in run(&mut cli(args)).all_right(2 * 3 * 3 * 2) {
        let number = |name: &str| row[name].as_f64().unwrap();
        assert!(
            (number("algbw_gbs") - number("bytes") / number("time_us") / 1e3).abs() < 1e-9,
            "{row}"
        );
        assert!((number("busbw_gbs") - number("algbw_gbs") * 4.0 / 3.0).abs() < 1e-9, "{row}");
        assert!(0.0 < number("median_us") && number("median_us") <= number("p99_us"), "{row}");
    }
}

#[test]
fn unchecked_runs_do_not_claim_to_be_right() {
    let rows =
        run(&mut cli("bench all-reduce --device host --json -b 1K -e 1K -c 0")).exits(0).json();
    assert!(rows.len() == 2 && rows.iter().all(|row| row["wrong"].is_null()));
}

#[test]
fn bad_usage_is_named() {
    for (args, cause) in [
        ("-b 2M -e 1M", "above the last"),
        ("-b 8X", "8K"),
        ("-i 0", "raise -i"),
        ("--strategy nccl", "only on a GPU"),
    ] {
        run(&mut cli(&format!("bench all-reduce --device host {args}"))).exits(2).says(cause);
    }
}

#[test]
fn tune_adds_to_a_table_that_auto_then_obeys() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/tuning.json");
    for ranks in [2, 3, 2] {
        run(cli(&format!("tune --device host --json -e 8K --ranks {ranks}"))
            .env("TRTAR_TUNING", &path))
        .all_right(2 * 5);
    }
    let mut table: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let ranks: Vec<_> =
        table["entries"].as_array().unwrap().iter().map(|entry| &entry["ranks"]).collect();
    assert_eq!(ranks, [3, 2]);

    table["entries"][1]["direct_above"] = 3000.into();
    table["entries"][1]["ring_above"] = 0.into();
    table["entries"][1]["one_shot_up_to"] = 0.into();
    std::fs::write(&path, table.to_string()).unwrap();
    let direct = |inexact| {
        let mut bench = cli("bench all-reduce --device host --json --registered -b 2K -e 4K -f 2");
        let rows =
            run(bench.env("TRTAR_TUNING", &path).env("TRTAR_ALLOW_INEXACT", inexact)).all_right(4);
        [0, 2].map(|row| rows[row]["direct"] == true)
    };
    assert_eq!(direct("0"), [false, true]);
    assert_eq!(direct("1"), [false, false], "the ring never runs directly");

    std::fs::write(&path, "{").unwrap();
    run(cli("bench all-reduce --device host").env("TRTAR_TUNING", &path))
        .exits(2)
        .says("mend or delete");
}
