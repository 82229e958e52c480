//! A short soak. It runs in child processes, so that a crash there does not cut the report short.

use super::finding::{Finding, Verdict};
use crate::bootstrap::Launcher;
use crate::cli::spawn::this_command;

const CALLS: &str = "200";
const BY_NCCL: &str = ", through NCCL";

pub(super) fn check() -> Vec<Finding> {
    let all_reduce = |verdict, detail| Finding::new("all-reduce", verdict, detail);
    let may_retry_in_process = !given("--in-process") && matches!(Launcher::detect(), Ok(None));
    match soak(&[]) {
        Ok(place) => {
            let ipc = Finding::new("IPC", Verdict::Ok, "the ranks map each other's memory");
            let used_ipc = !given("--in-process")
                && !place.starts_with("1 rank ")
                && !place.ends_with(BY_NCCL);
            let right = all_reduce(Verdict::Ok, format!("{CALLS} calls right, with {place}"));
            used_ipc.then_some(ipc).into_iter().chain([right]).collect()
        }
        Err(why) => match may_retry_in_process.then(|| soak(&["--in-process"])) {
            Some(Ok(place)) => {
                let remedy = "Give the ranks one user and one IPC and network namespace (docker run \
                              --ipc=host), or run them as threads of one process";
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

/// Says where the ranks ran, or why they failed. `soak` takes all of `doctor`'s flags.
fn soak(more: &[&str]) -> Result<String, String> {
    let (mut soak, args) = this_command();
    soak.args(["soak", "--calls", CALLS, "--max-bytes", "1M"]).args(more);
    soak.args(args.into_iter().skip(1).filter(|arg| arg != "--json")).arg("--json");
    if std::env::var_os("TRTAR_TIMEOUT").is_none() {
        soak.env("TRTAR_TIMEOUT", "20");
    }
    let ended = soak.output().map_err(|cause| format!("cannot start the ranks: {cause}"))?;
    let notes = String::from_utf8_lossy(&ended.stderr);
    let said = |prefix| notes.lines().find_map(|line| line.strip_prefix(prefix)).map(str::to_owned);
    let route = if notes.contains("handed to NCCL") { BY_NCCL } else { "" };
    let place = said("# ").unwrap_or("the launcher's ranks".into()) + route;
    match (ended.status.code(), said("error: ")) {
        (Some(0), _) => Ok(place),
        (_, Some(error)) => Err(error),
        (None, _) => {
            Err(format!("the ranks ended with {}: see `dmesg`, and report it", ended.status))
        }
        _ => Err(format!(
            "wrong sums, with {place}: check the PCIe ACS and IOMMU settings and `nvidia-smi -q -d ECC`, and report it"
        )),
    }
}
