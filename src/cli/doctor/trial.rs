//! A short soak. It runs in child processes, so that a crash there does not cut the report short.

use std::time::Duration;

use serde_json::Value;

use super::finding::{Finding, Verdict};
use crate::bootstrap::Launcher;
use crate::cli::spawn::this_command;
use crate::fork::terminate_with_parent;

const CALLS: &str = "200";

/// A soak whose sums were right.
struct Passed {
    place: String,
    /// `None` on a launcher's ranks but the first, which print nothing.
    transport: Option<String>,
    /// Why `auto` did not take p2p.
    fallback: Option<String>,
    /// Which calls each of the group's codecs takes.
    codecs: Vec<String>,
}

pub(super) fn check(timeout: Duration) -> Vec<Finding> {
    let all_reduce = |verdict, detail| Finding::new("all-reduce", verdict, detail);
    let may_retry_in_process = !given("--in-process") && matches!(Launcher::detect(), Ok(None));
    match soak(&[], timeout) {
        Ok(Passed { place, transport, fallback, codecs }) => {
            let used_ipc = !given("--in-process")
                && !place.starts_with("1 rank ")
                && transport.as_deref() != Some("nccl");
            let ipc = Finding::new("IPC", Verdict::Ok, "the ranks map each other's memory");
            let transport = match fallback {
                Some(why) => Some(Finding::new("transport", Verdict::Warning, why)),
                None => transport.map(|name| Finding::new("transport", Verdict::Ok, name)),
            };
            let right = all_reduce(Verdict::Ok, format!("{CALLS} calls right, with {place}"));
            let codecs = codecs.into_iter().map(|it| Finding::new("compression", Verdict::Ok, it));
            let found = used_ipc.then_some(ipc).into_iter().chain(transport).chain(codecs);
            found.chain([right]).collect()
        }
        Err(why) => match may_retry_in_process.then(|| soak(&["--in-process"], timeout)) {
            Some(Ok(Passed { place, .. })) => {
                let remedy = "Give the ranks one user, and one network namespace or one folder for \
                              TRTAR_SOCKET_DIR, or run them as threads of one process";
                vec![
                    Finding::new("IPC", Verdict::Failed, format!("{why}. {remedy}")),
                    all_reduce(
                        Verdict::Ok,
                        format!("{CALLS} calls right in one process, with {place}"),
                    ),
                ]
            }
            _ => vec![all_reduce(Verdict::Failed, why)],
        },
    }
}

fn given(flag: &str) -> bool {
    this_command().1.iter().any(|arg| arg == flag)
}

/// `soak` takes all of `doctor`'s flags. If the doctor gives up on it, it gets SIGTERM.
fn soak(more: &[&str], timeout: Duration) -> Result<Passed, String> {
    let (mut soak, args) = this_command();
    soak.args(["soak", "--calls", CALLS, "--max-bytes", "1M"]).args(more);
    soak.args(args.into_iter().skip(1).filter(|arg| arg != "--json")).arg("--json");
    soak.env("TRTAR_TIMEOUT", timeout.as_secs_f64().to_string());
    let ended = terminate_with_parent(&mut soak).output();
    let ended = ended.map_err(|cause| format!("cannot start the ranks: {cause}"))?;
    let notes = String::from_utf8_lossy(&ended.stderr);
    let said = |prefix| notes.lines().find_map(|line| line.strip_prefix(prefix)).map(str::to_owned);
    let place = said("# ").unwrap_or("the launcher's ranks".into());
    match (ended.status.code(), said("error: ")) {
        (Some(0), _) => {
            let row: Value = serde_json::from_slice(&ended.stdout).unwrap_or_default();
            let fallback = notes.lines().find_map(|line| {
                let nccl = || Some(format!("nccl, as {}", line.split_once("call to NCCL: ")?.1));
                line.split_once("uses the transport ").map(|(_, why)| why.into()).or_else(nccl)
            });
            let in_use = |(codec, calls)| {
                let bytes = row[format!("{codec}_above")].as_u64()?;
                Some(format!("{codec}, for {calls} above {bytes} bytes"))
            };
            let codecs = [("lossless", "calls of bfloat16"), ("int8", "sums of 16-bit types")];
            let codecs = codecs.into_iter().filter_map(in_use).collect();
            let transport = row["transport"].as_str().map(Into::into);
            Ok(Passed { place, transport, fallback, codecs })
        }
        (_, Some(error)) => Err(error),
        (None, _) => {
            Err(format!("the ranks ended with {}: see `dmesg`, and report it", ended.status))
        }
        _ => Err(format!(
            "wrong sums, with {place}: check the PCIe ACS and IOMMU settings and `nvidia-smi -q -d ECC`, and report it"
        )),
    }
}
