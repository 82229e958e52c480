//! How a group comes by its transport: by the option, by a tuning table, or by finding that another
//! does not work. A fake CUDA driver stands in for nodes on which one does not.

use std::os::unix::net::UnixListener;
use std::process::Command;

use trt_allreduce::{DeviceKind, ErrorKind, Plan, Transport, UniqueId};

use crate::common::group::*;
use crate::common::native::with_fakes;
use crate::common::plans;
use crate::common::process::*;

on_both_devices!(shm_has_no_registered_memory_and_refuses_plans, ranks_must_agree_on_the_transport);

fn shm_has_no_registered_memory_and_refuses_plans(kind: DeviceKind) {
    let mut options = options_for(kind);
    assert_eq!(group_with(kind, 2, &options)[0].comm.transport(), Transport::P2p);
    options.transport = Transport::Shm;
    let ranks = group_with(kind, 2, &options);
    let mut tensors = allocate::<f32>(&ranks, |_| 1000);
    for (Rank { comm, stream }, tensor) in ranks.iter().zip(&mut tensors) {
        assert_eq!((comm.transport(), comm.uses_nccl()), (Transport::Shm, false));
        tensor.write(&[1.5; 1000], stream).unwrap();
    }
    for (Rank { comm, stream }, tensor) in ranks.iter().zip(&mut tensors) {
        comm.all_reduce_in_place(tensor, trt_allreduce::Strategy::TwoShot, stream).unwrap();
    }
    assert_eq!(ranks[1].result(&tensors[1]), [3.0; 1000]);
    let counts = ranks[0].comm.call_counts(&ranks[0].stream).unwrap();
    assert_eq!((counts.total, counts.direct), (1, 0));

    let plan = Plan::parse(plans::direct_all_reduce(2).to_string().as_bytes()).unwrap();
    let refusal = ranks[0].comm.prepare_plan(&plan).unwrap_err();
    assert_error(refusal, ErrorKind::Unavailable, "this group's transport is shm");
}

fn ranks_must_agree_on_the_transport(kind: DeviceKind) {
    let id = UniqueId::new().unwrap();
    in_parallel([Transport::Auto, Transport::Shm].into_iter().enumerate(), |(rank, transport)| {
        let mut options = options();
        options.transport = transport;
        let error = Rank::join(&device(kind, rank), id, rank, 2, &options).err().unwrap();
        assert_error(error, ErrorKind::Mismatch, "transport: rank 0 has auto, and rank 1 has shm");
    });
}

#[test]
fn the_flag_overrides_the_variable_and_both_override_the_table() {
    let table = tuning_table("host", 2, r#""transport": "shm""#);
    let bench = |flag: &str, variable: &str, tuned: bool| {
        let mut bench = cli(&format!("bench all-reduce --device host --json -b 4K -e 4K {flag}"));
        bench.envs(tuned.then_some(("TRTAR_TUNING", table.path())));
        run(bench.env("TRTAR_TRANSPORT", variable))
    };
    for (flag, variable, tuned, wanted) in [
        ("", "", false, "p2p"),
        ("", " SHM\r", false, "shm"),
        ("--transport auto", "shm", false, "p2p"),
        ("", "", true, "shm"),
        ("", "p2p", true, "p2p"),
    ] {
        assert_eq!(bench(flag, variable, tuned).all_right(2)[0]["transport"], wanted);
    }
    bench("", "tcp", false).exits(2).says("TRTAR_TRANSPORT: unknown transport \"tcp\": use auto");
    bench("--transport nccl", "", false).exits(1).says("set the option allow_inexact");
}

#[test]
fn tune_saves_thresholds_for_both_transports_and_which_was_faster() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuning.json");
    let rows = run(cli("tune --device host --json -e 4K --with-shm -o").arg(&path)).all_right(15);
    assert_eq!([&rows[0]["transport"], &rows[8]["transport"]], ["p2p", "shm"]);
    assert!(rows[8..].iter().all(|row| row["strategy"] != "direct"), "shm registers no memory");
    let table: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let entries = table["entries"].as_array().unwrap();
    assert_eq!([&entries[0]["link"], &entries[1]["link"]], ["shared", "host"]);
    let mut bench = cli("bench all-reduce --device host --json -b 4K -e 4K");
    let rows = run(bench.env("TRTAR_TUNING", &path)).all_right(2);
    assert_eq!(rows[0]["transport"], entries[0]["transport"]);
}

/// The fake GPUs sum only the self-test, so the soak then fails its check.
fn soak_on_fakes(flaw: &str, more: &str) -> Command {
    let mut soak = cli(&format!("soak --device cuda --calls 1 --max-bytes 128K {more}"));
    with_fakes(&mut soak, flaw);
    soak
}

#[test]
fn any_flaw_of_peer_memory_leads_all_ranks_to_shm_with_one_line_that_says_why() {
    for (flaw, cause, threads_too) in [
        ("isolated", "there is no peer access from GPU-", true),
        ("no-export", "cuMemExportToShareableHandle failed", true),
        ("no-import", "cuMemImportFromShareableHandle failed", false),
        ("lossy", "writes from rank 0 to rank 0 are lost", true),
        ("unreadable", "reads of rank 1's memory by rank 0 return 0xffffffff", true),
        ("garbling", "the self-test's twoshot gave rank 1 a wrong sum", true),
    ] {
        for ranks in [""].into_iter().chain(threads_too.then_some("--in-process")) {
            let ended = run(&mut soak_on_fakes(flaw, ranks)).says("through host memory (shm)");
            let lines: Vec<_> = ended.stderr.lines().filter(|line| line.contains(cause)).collect();
            let start = "group \"tp\" uses the transport shm, as p2p does not work: ";
            assert!(lines.len() == 1 && lines[0].contains(start), "{ended:?}");
        }
        let ended = run(&mut soak_on_fakes(flaw, "--transport p2p")).exits(1).says(cause);
        assert!(!ended.stdout.contains("shm"), "{ended:?}");
    }
}

#[test]
fn a_rank_that_cannot_pin_is_an_error_on_all() {
    let ended = run(&mut soak_on_fakes("no-pin", "--transport shm")).exits(1);
    assert_eq!(ended.stderr.matches("shm does not work: cannot pin").count(), 2, "{ended:?}");
}

fn as_rank<'a>(command: &'a mut Command, rank: usize, id: &str) -> &'a mut Command {
    command.env("TRTAR_RANK", rank.to_string());
    command.envs([("TRTAR_WORLD_SIZE", "2"), ("TRTAR_UNIQUE_ID", id)])
}

#[test]
fn a_hidden_peer_is_on_nvlink_only_if_nvml_says_so() {
    // The warning that this table does not fit names the group's link.
    let table = tuning_table("another card", 2, r#""staged_above": 0"#);
    for (gpus, flaw, link) in
        [(["0", "1"], "", "Nvlink"), (["1", "2"], "", "Pcie"), (["0", "1"], "no-nvml", "Pcie")]
    {
        let id = UniqueId::new().unwrap().to_string();
        let mut ended = in_parallel(0..2, |rank| {
            let mut soak = soak_on_fakes(flaw, "");
            soak.env("CUDA_VISIBLE_DEVICES", gpus[rank]).env("TRTAR_TUNING", table.path());
            run(as_rank(&mut soak, rank, &id))
        });
        ended.remove(0).says(&format!("no entry for 2 ranks on \"G\" ({link})"));
    }
}

#[test]
fn ranks_meet_in_a_folder_whatever_a_killed_rank_left_there_and_leave_it_empty() {
    let (folder, id) = (tempfile::tempdir().unwrap(), UniqueId::new().unwrap().to_string());
    let files = || folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let soak = |rank| {
        let mut soak = cli("soak --device host --calls 10 --max-bytes 128K");
        as_rank(&mut soak, rank, &id).env("TRTAR_SOCKET_DIR", folder.path());
        soak
    };
    let mut killed = soak(0).spawn().unwrap();
    let wait = |_| std::thread::sleep(std::time::Duration::from_millis(10));
    (0..6000).take_while(|_| files().count() == 0).for_each(wait);
    killed.kill().and_then(|()| killed.wait()).unwrap();
    assert!(UnixListener::bind(files().next().unwrap()).is_err());

    in_parallel(0..2, |rank| run(&mut soak(rank)).exits(0));
    assert_eq!(files().count(), 0);

    let long = folder.path().join("x".repeat(73));
    run(soak(0).env("TRTAR_SOCKET_DIR", &long)).exits(2).says("is not a folder");
    std::fs::create_dir(&long).unwrap();
    run(soak(0).env("TRTAR_SOCKET_DIR", &long)).exits(2).says("too long for a socket");
}
