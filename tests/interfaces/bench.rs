//! `trt-allreduce bench` and `tune` on the host device.

use approx::abs_diff_eq;

use crate::common::Need;
use crate::common::process::*;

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
        let [algbw, busbw] = ["algbw_gbs", "busbw_gbs"].map(number);
        let gbs = number("bytes") / number("time_us") / 1e3;
        assert!(abs_diff_eq!(algbw, gbs, epsilon = 1e-9), "{row}");
        assert!(abs_diff_eq!(busbw, algbw * 4.0 / 3.0, epsilon = 1e-9), "{row}");
        assert!(0.0 < number("median_us") && number("median_us") <= number("p99_us"), "{row}");
    }
}

#[test]
fn every_other_collective_is_verified_and_has_its_own_bus_bandwidth() {
    for (collective, count, factor) in [
        ("all-reduce-rmsnorm --hidden 100", 3000, 4.0 / 3.0),
        ("all-reduce-layernorm --hidden 100 --float32-weight --weight-offset 1", 3000, 4.0 / 3.0),
        ("all-gather", 1024, 2.0 / 3.0),
        ("reduce-scatter", 1024, 2.0 / 3.0),
        ("all-to-all", 1024, 2.0 / 3.0),
    ] {
        let args = format!(
            "bench {collective} --device host --ranks 3 --json -b 0 -e 12K -i 6K -n 2 -d all"
        );
        let row = run(&mut cli(&args)).all_right(3 * 3 * 2).pop().unwrap();
        let number = |name: &str| row[name].as_f64().unwrap();
        assert!(
            row["count"] == count && collective.starts_with(row["operation"].as_str().unwrap()),
            "{row}"
        );
        let gbs = number("bytes") / number("time_us") / 1e3;
        assert!(abs_diff_eq!(number("busbw_gbs"), gbs * factor, epsilon = 1e-9), "{row}");
    }
    run(&mut cli("bench all-gather --device host --strategy ring"))
        .exits(2)
        .says("no strategy ring");
}

#[test]
fn an_fp8_output_is_verified_out_of_place_only() {
    for norm in ["rmsnorm", "layernorm"] {
        let bench = |scale| {
            let flags =
                "--device host --json -b 32K -e 32K -n 2 -d all --strategy twoshot --registered";
            run(&mut cli(&format!("bench all-reduce-{norm} {flags} --out-scale {scale}")))
        };
        assert!(bench("0.004").all_right(3).iter().all(|row| row["direct"] == true));
        bench("-1").exits(2).says("out_scale is -1");
    }
}

#[test]
fn all_to_all_takes_the_flags_of_deepspeed() {
    let bench = |args| {
        run(&mut cli(&format!("bench all-to-all --device host --trials 3 --warmups 1 {args}")))
            .exits(0)
    };
    let raw = bench("--scan --maxsize 4 --raw --bw-unit Gbps --blocking").stdout;
    let rows = raw.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<f64>> =
        rows.map(|row| row.split(' ').filter_map(|it| it.parse().ok()).collect()).collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), [16.0, 32.0, 64.0]);
    for row in &rows {
        let (bytes, time_us, busbw_gbps) = (row[0], row[3], row[5]);
        assert!(abs_diff_eq!(busbw_gbps, 8.0 * bytes / time_us / 2e3, epsilon = 1e-12), "{raw}");
    }

    let debug = bench("-b 8 -e 8 --debug --async-op --bw-unit Gbps").says("(Gb/s)").stdout;
    let shown = |label| {
        let line = debug.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        serde_json::from_str::<[f32; 2]>(line).unwrap()
    };
    assert_eq!(
        shown("# rank 1 output:"),
        [shown("# rank 0 input:")[1], shown("# rank 1 input:")[1]]
    );

    let bytes = |args| bench(args).json()[0]["bytes"].as_f64().unwrap();
    let ratio = bytes("--json --mem-factor 0.0001") / bytes("--json --mem-factor 0.00001");
    assert!((3.0..30.0).contains(&ratio), "the free memory varies, but not by {ratio} / 10");
}

const ONE_SIZE: &str = "bench all-reduce --device host --json -b 1K -e 1K -n 1 -w 0";

#[test]
fn lines_pasted_from_nccl_tests_mean_what_they_do_there() {
    let first = |args: &str| run(&mut cli(&format!("{ONE_SIZE} {args}"))).all_right(2).remove(0);
    for (args, ranks) in [
        ("-g 8", 8),
        ("-g 1", 1),
        ("-t 4", 4),
        ("--nthreads 2 --ngpus=3 --in-process", 6),
        ("-g 2 -g3", 3),
        ("-o sum -p 0 -m 1 -r 0 -a 3 -N 1 -T 0 -C 0 -I 0 -K 0 -S 0 -M 0 -u 0 -y 0 -x 0 -D 0", 2),
        ("--op Sum --parallel_init 1 --agg_iters=1 --root all", 2),
    ] {
        assert_eq!(first(args)["ranks"], ranks, "{args}");
    }
    for (args, direct) in [("-R 0", false), ("-R 1", true), ("--local_register 2", true)] {
        assert_eq!(first(&format!("--strategy twoshot {args}"))["direct"], direct, "{args}");
    }
    assert_eq!(first("-z 2")["blocking"], true);

    let mut lonely = cli(&format!("{ONE_SIZE} -T 1"));
    let id = trt_allreduce::UniqueId::new().unwrap().to_string();
    lonely.envs([("TRTAR_RANK", "0"), ("TRTAR_WORLD_SIZE", "2"), ("TRTAR_UNIQUE_ID", &id)]);
    run(&mut lonely).exits(1).says("rank 1 did not join within 1s");
}

#[test]
fn under_a_launcher_of_several_processes_each_is_one_rank() {
    if installed("mpirun", Need::Tools) {
        let launch = |ranks, args| run(&mut mpirun(ranks, &cli(&format!("{ONE_SIZE} {args}"))));
        assert_eq!(launch(3, "-g 1 -t 1").all_right(2)[0]["ranks"], 3);
        assert_eq!(launch(1, "-g 4").all_right(2)[0]["ranks"], 4);
        launch(2, "-g 4").exits(2).says("start a process for each GPU, with -g 1");
    }
}

#[test]
fn what_only_nccl_tests_can_do_is_refused_by_name() {
    for (args, name, remedy) in [
        ("--agg_iters=10", "--agg_iters", "-G 1"),
        ("-o max", "--op", "give -o sum"),
        ("-N 0", "--run_cycles", "soak"),
        ("-a 1", "--average", "slowest rank's"),
        ("-C 1", "--report_cputime", "-z"),
        ("-I 1", "--per_iter_timing", "p99_us"),
        ("-K 2", "--per_iter_skip", "-w"),
        ("-S 1", "--report_timestamps", "Drop -S"),
        ("-J out.json", "--output_file", "--json"),
        ("-M 1", "--memory", "soak"),
        ("-u 1", "--unalign", "Drop -u"),
        ("-y 1", "--stream_null", "Drop -y"),
        ("-x 1", "--cta_policy", "--strategy"),
        ("-D 1", "--device_implementation", "--strategy"),
        ("-V 16", "--device_cta_count", "Drop -V"),
        ("-z 3", "--blocking", "use 1 or 2"),
        ("-d int8", "--datatype", "use float16"),
        ("-g 2 --ranks 2", "-g and -t", "drop them, or --ranks"),
        ("-g 8 -t 2", "16", "1 to 8"),
    ] {
        run(&mut cli(&format!("{ONE_SIZE} {args}"))).exits(2).says(name).says(remedy);
    }
}

#[test]
fn a_rank_that_runs_out_of_memory_stops_all_with_the_reason() {
    let address = free_address();
    crate::common::group::in_parallel(0..4, |rank| {
        let bench = cli("bench all-to-all --device host -b 8G -e 8G");
        let mut bench =
            if rank == 2 { wrapped("prlimit", "--as=6000000000", &bench) } else { bench };
        let ended = run(as_rank_across_hosts(&mut bench, rank, &address).env("TRTAR_HOST", "one"));
        ended.exits(1).says("out of memory for a tensor of 8589934592 bytes").says("rank 2");
    });
}

#[test]
fn a_comparison_has_each_algorithm_with_and_without_a_graph() {
    let args = "bench all-reduce --device host --ranks 6 -b 24K -e 24K -n 2 --strategy ring,oneshot,twoshot --compare";
    run(&mut cli(args)).exits(0).says("seconds      GB/s   GFLOP/s   wrong");
    for (row, mode) in
        run(cli(args).arg("--json")).all_right(6).iter().zip(["eager", "graph"].iter().cycle())
    {
        let [seconds, gflops] = ["seconds", "gflops"].map(|name| row[name].as_f64().unwrap());
        assert!(row["mode"] == *mode, "{row}");
        assert!(abs_diff_eq!(seconds * gflops * 1e9, 5.0 * 6144.0, epsilon = 1e-3), "{row}");
    }
}

#[test]
fn unchecked_runs_do_not_claim_to_be_right() {
    let rows =
        run(&mut cli("bench all-reduce --device host --json -b 1K -e 1K -c 0")).exits(0).json();
    assert!(rows.len() == 2 && rows.iter().all(|row| row.get("wrong").unwrap().is_null()));
}

#[test]
fn bad_usage_is_named() {
    for (args, cause) in [
        ("-b 2M -e 1M", "above the last"),
        ("-b 8X", "8K"),
        ("-i 0", "raise -i"),
        ("--strategy nccl", "only on a GPU"),
        ("--mem-factor 1.5", "at most 1"),
        ("--scan -b 1K", "cannot be used with"),
        ("-z -G 2", "drop -z, or give -G 0"),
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
        .all_right(2 * 8);
    }
    let mut table: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let ranks: Vec<_> =
        table["entries"].as_array().unwrap().iter().map(|entry| &entry["ranks"]).collect();
    assert_eq!(ranks, [3, 2]);

    table["entries"][1]["direct_above"] = 3000.into();
    table["entries"][1]["ring_above"] = 0.into();
    table["entries"][1]["one_shot_up_to"] = 0.into();
    table["entries"][1]["lossless_above"] = 3000.into();
    std::fs::write(&path, table.to_string()).unwrap();
    let direct = |inexact| {
        let mut bench =
            cli("bench all-reduce --device host --json --registered -b 2K -e 4K -f 2 -d half");
        let rows =
            run(bench.env("TRTAR_TUNING", &path).env("TRTAR_ALLOW_INEXACT", inexact)).all_right(4);
        [0, 2].map(|row| rows[row]["direct"].as_bool().unwrap())
    };
    assert_eq!(direct("0"), [false, true]);
    assert_eq!(direct("1"), [false, false], "the ring never runs directly");

    let mut bench = cli("bench all-reduce --device host --json -b 2K -e 4K -f 2 -d bfloat16");
    let rows = run(bench.env("TRTAR_TUNING", &path)).all_right(4);
    assert_eq!([0, 2].map(|row| rows[row]["codec"].as_str()), [None, Some("lossless")]);

    std::fs::write(&path, "{").unwrap();
    run(cli("bench all-reduce --device host").env("TRTAR_TUNING", &path))
        .exits(2)
        .says("mend or delete");
}

#[test]
fn it_checks_and_names_the_codec_that_ran() {
    let bench = |operation: &str, codec: &str| {
        let sizes = "--device host --ranks 3 -b 384K -e 768K -f 2 -n 1 -w 0 -d bfloat16";
        let mut bench = cli(&format!("bench {operation} {sizes} --compression {codec}"));
        run(bench.env("TRTAR_ALLOW_INEXACT", "1"))
    };
    for operation in ["all-reduce", "all-reduce-rmsnorm", "reduce-scatter"] {
        for codec in ["lossless", "int8"] {
            let rows = bench(&format!("{operation} --json"), codec).all_right(4);
            assert_eq!([0, 2].map(|row| rows[row]["codec"].as_str()), [None, Some(codec)]);
        }
    }
    bench("all-gather", "Lossless").exits(0).says("# compression from here on: lossless");
    let inexact = |args: &str| {
        let mut command = cli(&format!("{args} --device host --compression int8"));
        run(command.env("TRTAR_ALLOW_INEXACT", "1"))
    };
    let product = "bench matmul-all-reduce --json --depth 16 --width 4096 --tokens 65 -n 1 -w 0";
    assert_eq!(inexact(product).all_right(1)[0]["codec"], "int8");
    inexact("chain").exits(2).says("the chain needs exact sums");
    bench("all-gather", "zip").exits(2).says("use auto, off, lossless or int8");
}

fn file_of(bytes: &[u8]) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn bench_on(args: &str, bytes: &[u8]) -> Ended {
    let (file, mut bench) = (file_of(bytes), cli(&format!("bench {args} --device host -n 1 -w 0")));
    run(bench.arg("--data").arg(file.path()).env("TRTAR_ALLOW_INEXACT", "1"))
}

#[test]
fn each_rank_repeats_its_part_of_a_file() {
    let bytes = [1f32, 2.0, 30.0, 40.0].map(f32::to_le_bytes).concat();
    bench_on("all-reduce --ranks 2 -b 12 -e 12 --debug", &bytes)
        .exits(0)
        .says("rank 1 input:  [30.0, 40.0, 30.0]")
        .says("rank 0 output: [31.0, 42.0, 31.0]");
}

/// The numbers' exponents are too far apart for the lossless codec, and their sums are rounded.
#[test]
fn the_codecs_are_verified_on_a_file() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut draw = || (random.f32() - 0.5) * 2f32.powi(random.i32(-20..10));
    let bytes = Vec::from_iter((0..9001).flat_map(|_| draw().to_le_bytes()));
    for operation in ["all-reduce", "all-reduce-rmsnorm", "reduce-scatter"] {
        for codec in ["lossless", "int8"] {
            let size = "--ranks 3 -b 768K -e 768K -d bfloat16";
            let args = format!("{operation} --json {size} --compression {codec}");
            assert_eq!(bench_on(&args, &bytes).all_right(2)[0]["codec"], codec);
        }
    }
}

#[test]
fn a_file_that_cannot_be_the_input_is_refused() {
    let large = [1f32, 7e4].map(f32::to_le_bytes).concat();
    for (args, bytes, cause) in [
        ("", &b""[..], "must hold float32 numbers and nothing else"),
        ("", b"1.5 2.5", "must hold float32"),
        ("", b"\x93NUMPY\x01\x00", "tofile"),
        ("-d half", &large, "is 70000, which is not finite in float16"),
        ("--ranks 3", &large, "2 numbers for 3 ranks"),
        ("--strategy auto,ring", &large, "give -c 0"),
    ] {
        bench_on(&format!("all-reduce {args}"), bytes).exits(2).says(cause);
    }
}

#[test]
fn the_products_are_timed_and_verified() {
    let shape = "--device host --ranks 3 --json --depth 72 --width 40 --tokens 1,9,70 -n 2 -w 1";
    for product in ["matmul-all-reduce -G 2", "norm-matmul", "norm-matmul --gated"] {
        let rows = run(&mut cli(&format!("bench {product} {shape} -d half,bfloat16"))).all_right(6);
        assert!(rows.iter().all(|row| row["weights_gbs"].as_f64() > Some(0.0)), "{rows:?}");
    }
    run(&mut cli(&format!("bench norm-matmul {shape} -d float"))).says("cannot take float32");
}
