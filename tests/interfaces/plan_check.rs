//! The parser and checker of MSCCL++ execution plans, and the command `plan check`.

use std::cell::Cell;

use proptest::prelude::{any, prop};
use proptest::sample::Index;
use serde_json::{Value, json};
use trt_allreduce::{ErrorKind, Plan};

use crate::common::fuzz::{damaged, for_any};
use crate::common::plans;
use crate::common::process::*;

fn fault_of(plan: &Value) -> String {
    Plan::parse(plan.to_string().as_bytes()).unwrap_err().to_string()
}

/// The paths of all values within this one, as JSON pointers.
fn pointers(value: &Value, path: String, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(i, it)| pointers(it, format!("{path}/{i}"), found))
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, it)| pointers(it, format!("{path}/{key}"), found))
        }
        _ => {}
    }
    found.push(path);
}

/// Removes each signal in turn, and puts each offset out of range, for at most `most` of either.
/// Every such plan must be refused. Returns how many were tried.
fn assert_each_break_is_found(plan: &Value, most: usize) -> usize {
    Plan::parse(plan.to_string().as_bytes()).unwrap();
    let mut paths = Vec::new();
    pointers(plan, String::new(), &mut paths);
    let step_of =
        |path: &str| plan.pointer(&path.split('/').take(7).collect::<Vec<_>>().join("/")).unwrap();
    let is_signal = |path: &&String| {
        plan.pointer(path).unwrap().as_str().is_some_and(|it| it.ends_with("signal"))
    };
    let is_offset = |path: &&String| {
        ["/index", "/srcoff", "/dstoff", "/off"].iter().any(|key| path.ends_with(key))
            && !["signal", "wait"].contains(&step_of(path)["name"].as_str().unwrap())
    };
    let broken = |path: &str, value: Value| {
        let mut plan = plan.clone();
        *plan.pointer_mut(path).unwrap() = value;
        fault_of(&plan)
    };
    let signals = paths.iter().filter(is_signal).take(most).inspect(|path| {
        let fault = broken(path, "nop".into());
        assert!(
            fault.contains("wait): unmatched wait") && fault.starts_with("rank "),
            "{path}: {fault}"
        );
    });
    let offsets = paths.iter().filter(is_offset).take(most).inspect(|path| {
        let (fault, parts) = (broken(path, 200.into()), path.split('/').collect::<Vec<_>>());
        let place = format!("rank {}, block {}, step {}", parts[2], parts[4], parts[6]);
        assert!(fault.starts_with(&place) && fault.contains("out of range"), "{path}: {fault}");
    });
    signals.count() + offsets.count()
}

#[test]
fn our_plans_pass_until_a_signal_is_removed_or_an_offset_is_out_of_range() {
    assert!(
        plans::all(2)
            .iter()
            .chain(&plans::all(3))
            .all(|plan| assert_each_break_is_found(plan, 100) > 0)
    );
}

#[test]
fn public_plans_pass_until_a_signal_is_removed_or_an_offset_is_out_of_range() {
    for path in
        plans::public().into_iter().flatten().filter(|it| !it.ends_with("allreduce_pipeline.json"))
    {
        assert!(
            assert_each_break_is_found(
                &serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap(),
                20
            ) > 0
        );
    }
}

#[test]
fn each_kind_of_fault_is_named_with_its_place() {
    let (direct, packets, pipelined) =
        (plans::direct_all_reduce(2), plans::packet_all_reduce(2), plans::pipelined_all_reduce(2));
    let step = |block: usize, rest: &str| format!("/gpus/1/threadblocks/{block}/ops/{rest}");
    let wait_first =
        json!([{"name": "wait", "channel_ids": [0]}, {"name": "signal", "channel_ids": [0]}]);
    let lists = plans::all_reduce_with_lists(3);
    let mut circular = direct.clone();
    circular["gpus"][0]["threadblocks"][0]["ops"] = wait_first.clone();
    for (plan, path, value, text) in [
        (
            &direct,
            step(2, "5/name"),
            json!("nop"),
            "rank 0, block 2, step 4 (signal): unmatched signal",
        ),
        (
            &circular,
            "/gpus/1/threadblocks/0/ops".into(),
            wait_first,
            "deadlock: 2 blocks wait for ever, among them rank 0, block 0, step 0 (wait); rank 1",
        ),
        (
            &packets,
            step(0, "0/name"),
            json!("nop"),
            "rank 0, block 1, step 0 (recspkt): it waits for packets in scratch chunk 1",
        ),
        (&packets, step(1, "0/dst_buff/2/index"), json!(1), "gets packets twice"),
        (&packets, step(0, "0/dst_buff/0/buffer_id"), json!(0), "packets must lie in scratch"),
        (
            &pipelined,
            step(0, "0/ops/4/name"),
            json!("nop"),
            "rank 1, block 1, step 0.0 (sem_acquire): semaphore 0 is acquired more often",
        ),
        (&pipelined, step(2, "0/ops/0/name"), json!("nop"), "rank 1, block 1, step 0.4 (barrier)"),
        (&pipelined, step(2, "0/ops/0/name"), json!("pipeline"), "cannot hold another"),
        (&direct, step(0, "0/channel_ids/0"), json!(1), "there is no channel 1"),
        (&direct, step(0, "3/tbg_info/tb_id"), json!(3), "block 3 of a group of 3"),
        (&direct, step(0, "3/dst_buff/1/size"), json!(1), "differ in size"),
        (&direct, step(0, "3/src_buff/0/index"), json!(-1), "step 3 (rres): invalid value"),
        (&direct, step(0, "3/name"), json!("pwsf"), "port channels are not supported"),
        (&direct, step(0, "3/name"), json!("glres"), "switch (multicast) channels"),
        (&direct, step(0, "3/name"), json!("scan"), "(scan): unknown operation"),
        (&direct, "/gpus/0/channels/0/channel_type".into(), json!("port"), "rank 0: port channels"),
        (&direct, "/gpus/0/input_chunks".into(), json!(5000), "the limit is 4096 chunks"),
        (&direct, "/gpus/1/input_chunks".into(), json!(2), "rank 1: 2 input and 4 output chunks"),
        (
            &direct,
            "/gpus/0/threadblocks/0/ops".into(),
            json!(vec![&direct["gpus"][0]["threadblocks"][0]["ops"][0]; 1025]),
            "1024 steps",
        ),
        (&direct, "/gpus".into(), json!(vec![0; 9]), "1 to 8"),
        (&lists, step(0, "0/srcs"), json!([{"buff": "i", "off": 0}]), "1 sources for 2 targets"),
        (&lists, step(0, "6/i_cids"), json!([]), "step 6 (get): it has 0 sources for 2 targets"),
        (&lists, step(0, "0/name"), json!("pws"), "port channels are not supported"),
        (&lists, step(0, "0/name"), json!("glres"), "switch (multicast) channels"),
        (&direct, "/collective".into(), json!("broadcast"), "the collective is broadcast"),
    ] {
        let mut plan = plan.clone();
        *plan.pointer_mut(&path).unwrap() = value;
        assert!(fault_of(&plan).contains(text), "{path}: {}", fault_of(&plan));
    }
    for (bytes, text) in [
        (vec![b'['; 1 << 18], "recursion limit"),
        (b"[]".into(), "is a JSON object"),
        (vec![b' '; Plan::MAX_BYTES + 1], "at most 8 MiB"),
    ] {
        assert!(Plan::parse(&bytes).unwrap_err().to_string().contains(text));
    }
    assert!(Plan::load("/dev/zero").unwrap_err().to_string().contains("at most 8 MiB"));
}

/// Parsed into a JSON tree, either of the first two files would take more than 512 MiB, so they
/// must be refused before that. The last two take as much memory as a file within the limits can.
#[test]
fn no_file_takes_more_than_512_mib_to_check() {
    const LIMIT: usize = 1 << 18;
    let (object, nest) = (r#"{"":0},"#, "[[[[[[[[0]]]]]]]],");
    let fill = |item: &str, bytes: usize| item.repeat(bytes / item.len());
    let most = object.repeat(LIMIT - 3) + &nest.repeat(LIMIT / 8 - 1);
    let zeros = fill("0,", Plan::MAX_BYTES - most.len() - 200);
    let too_many = "at most 262144 JSON objects and as many lists";
    for (steps, chunks, answer) in [
        (fill(object, 8_000_000), "input_chunks", too_many),
        (fill(nest, 8_000_000), "input_chunks", too_many),
        (object.repeat(LIMIT - 2), "input_chunks", "not 262145 and 3"),
        (format!("{most}{zeros}"), "input_chunks", "step 0 (no name): unknown operation"),
        (format!("{most}{zeros}"), "inputChunks", "step 0 (no name): unknown operation"),
    ] {
        let counts = ["input", "output", "scratch"]
            .map(|it| format!("\"{}\":1", chunks.replace("input", it)));
        let gpu = format!(
            r#"{{"id":0,{},"threadblocks":[{{"id":0,"ops":[{steps}0]}}]}}"#,
            counts.join(",")
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            format!(r#"{{"collective":"allreduce","inplace":true,"gpus":[{gpu}]}}"#),
        )
        .unwrap();
        let mut capped = wrapped("prlimit", &format!("--as={}", 512 << 20), &cli("plan check"));
        run(capped.arg(file.path())).exits(1).says(answer);
    }
    let mut named = plans::all_gather(2);
    named["name"] = format!("\\\"{}", "{[".repeat(LIMIT + 1)).into();
    Plan::parse(named.to_string().as_bytes()).expect("brackets in a string do not count");
}

#[test]
fn a_size_that_the_user_did_not_give_is_fitted_to_the_plan() {
    let bytes = |plan: &Value, args: &str, measurements| {
        let file = plans::save(plan);
        let rows = run(cli(args).arg(file.path()).args(["--device", "host", "--json"]));
        let rows = rows.all_right(measurements);
        Vec::from_iter(rows.iter().step_by(2).map(|row| row["bytes"].as_u64().unwrap()))
    };
    // This plan has six chunks, each of whole 16-byte packets, so it takes multiples of 96 bytes.
    let (mut plan, once) = (plans::direct_all_reduce(3), "plan run -n 1 -w 0 -G 1");
    assert_eq!(bytes(&plan, once, 2), [(1 << 20) / 96 * 96]);
    assert_eq!(bytes(&plans::all_gather(3), once, 2), [(1 << 20) / 96 * 96]);
    assert_eq!(bytes(&plan, "chain --layers 2 --plan", 6), [480, 5088, 51168]);
    plan["min_message_size"] = 1_100_000.into();
    assert_eq!(bytes(&plan, once, 2), [1_100_064]);
    (plan["min_message_size"], plan["max_message_size"]) = (0.into(), 1000.into());
    assert_eq!(bytes(&plan, "bench all-reduce -n 1 --plan", 2), [960]);
    plan["max_message_size"] = 95.into();
    run(cli("plan run --device host").arg(plans::save(&plan).path()))
        .exits(2)
        .says("messages of 0 to 95 bytes, not 96");
}

#[test]
fn however_a_file_is_saved_it_reads_the_same() {
    for plan in [plans::pipelined_all_reduce(2), plans::all_reduce_of_2024()] {
        let (mut noted, mut paths) = (plan.clone(), Vec::new());
        pointers(&plan, String::new(), &mut paths);
        for path in paths {
            if let Some(fields) = noted.pointer_mut(&path).unwrap().as_object_mut() {
                fields.insert("note".into(), json!({"by": ["é"]}));
            }
        }
        let text = format!("\u{feff}{noted:#}\n").replace('\n', "\r\n");
        let [little, big] = [u16::to_le_bytes, u16::to_be_bytes]
            .map(|it| text.encode_utf16().flat_map(it).collect());
        for bytes in [text.into_bytes(), little, big] {
            assert_eq!(Plan::parse(&bytes), Plan::parse(plan.to_string().as_bytes()));
        }
    }
}

#[test]
fn fuzzed_plans_are_read_or_refused() {
    let (read, refused) = (Cell::new(0), Cell::new(0));
    let is_answered = |bytes: &[u8]| match Plan::parse(bytes) {
        Ok(_) => read.set(read.get() + 1),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
            refused.set(refused.get() + 1);
        }
    };
    let words = ["put", "get", "rres", "ppkt", "upkt", "rppkt", "barrier", "wait", "i", "o", "s"]
        .map(Value::from);
    let numbers = [0u32, 1, 2, 3, 7, 63, 4096, u32::MAX].map(Value::from);
    let values =
        [&words[..], &numbers, &numbers, &[json!([]), json!({}), json!(null), json!(false)]]
            .concat();
    for plan in plans::all(2) {
        for_any(300, damaged(plan.to_string().as_bytes()), |bytes| is_answered(&bytes));
        let mut paths = Vec::new();
        pointers(&plan, String::new(), &mut paths);
        for_any(
            1500,
            prop::collection::vec((any::<Index>(), prop::sample::select(values.clone())), 1..3),
            |edits| {
                let mut plan = plan.clone();
                for (path, value) in edits {
                    plan.pointer_mut(path.get::<String>(&paths))
                        .into_iter()
                        .for_each(|it| *it = value.clone());
                }
                is_answered(plan.to_string().as_bytes());
            },
        );
        // A refused plan skips the checker's later passes, so the fuzzer must produce both kinds.
        let (read, refused) = (read.take(), refused.take());
        assert!(read > 50 && refused > 50, "{read} read and {refused} refused");
    }
}

#[test]
fn the_command_passes_or_fails_a_file() {
    let mut plan = plans::all_gather(3);
    let check = |plan: &Value, flags| {
        run(cli(&format!("plan check {flags}")).arg(plans::save(plan).path()))
    };
    check(&plan, "")
        .exits(0)
        .says("all-gather on 3 ranks of 1 blocks, for shards of any multiple of 32 bytes");
    assert_eq!(check(&plan, "--json").json()[0]["granule_bytes"], 32);
    let file = plans::save(&plan);
    for (args, cause) in [
        ("plan run --device host --ranks 2", "is for 3 ranks, not 2"),
        ("plan run --device host -b 1000 -e 1000", "use a multiple of 16 float16"),
        ("bench all-reduce --device host --plan", "the plan is for all-gather, not all-reduce"),
        ("chain --device host --plan", "the chain is of all-reduces"),
    ] {
        run(cli(args).arg(file.path())).exits(2).says(cause);
    }
    plan["max_message_size"] = 960.into();
    check(&plan, "").exits(0).says("in messages of 0 to 960 bytes");
    plan["min_message_size"] = 961.into();
    check(&plan, "").exits(1).says("is above `max_message_size`");
    plan["min_message_size"] = 0.into();
    plan["gpus"][2]["threadblocks"][0]["ops"][2]["src_buff"][0]["index"] = 1.into();
    check(&plan, "").exits(1).says("rank 2, block 0, step 2 (get): chunks 1..3 are out of range");
    run(cli("plan run --device host").arg(plans::save(&plan).path())).exits(2).says("out of range");
}

#[test]
fn a_chain_of_plan_driven_layers_is_right_and_can_fail() {
    for plan in [plans::packet_all_reduce(2), plans::direct_all_reduce(2)] {
        let file = plans::save(&plan);
        let chain = |more| {
            run(cli(&format!(
                "chain --device host --json --layers 30 -r 256,2560,10 {more} --plan"
            ))
            .arg(file.path()))
        };
        assert!(chain("--registered").all_right(2 * 2).iter().all(|row| row["strategy"] == "plan"));
        chain("--inject skip:7").exits(1).says("FAILED");
    }
}
