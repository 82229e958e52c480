//! `trt-allreduce soak`: random calls back to back, every one verified on the device.

use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::json;

use super::job::{Job, JobArgs, parse_seconds};
use super::output::Outcome;
use super::rank::Rank;
use super::size::Size;
use crate::error::{Result, bail, error};
use crate::select::Thresholds;
use crate::workload::soak::{Arenas, CALLS, SMALL_BYTES};
use crate::workspace::Sharing;
use crate::{CallCounts, DeviceKind};

/// One batch in this many is captured as a graph, which is replayed this many times.
const REPLAYS: u64 = 8;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Stop after this many [default: 1000000, or 5000 on the host device and under time slices]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    calls: Option<u64>,
    /// Stop after this long
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Chooses the calls and their data
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The limit of the one call in 1000 that is over 64K [default: 32M, or 2M on the host device]
    #[arg(long)]
    max_bytes: Option<Size>,
    /// Leave out one call of each batch, to see the check fail
    #[arg(long)]
    inject: bool,
    #[command(flatten)]
    pub job: JobArgs,
}

pub(super) fn run(args: &Args) -> Result<Outcome> {
    if args.max_bytes.is_some_and(|Size(bytes)| !(2 * SMALL_BYTES..=4 << 30).contains(&bytes)) {
        bail!(InvalidArgument, "--max-bytes is out of range: use 128K to 4G");
    }
    Job::new(&args.job)?.run(|rank: &Rank| soak(args, rank))
}

#[derive(Default)]
struct Totals {
    calls: u64,
    replayed: u64,
    elements: u64,
    bytes: u64,
    wrong: u64,
}

fn soak(args: &Args, rank: &Rank) -> Result<bool> {
    let on_host = rank.comm.device().kind() == DeviceKind::Host;
    let slow = on_host || rank.comm.sharing() == Sharing::TimeSliced;
    let by_default = if slow { 5000 } else { 1_000_000 };
    let limit = args.calls.unwrap_or(if args.seconds.is_some() { u64::MAX } else { by_default });
    let max_bytes = args.max_bytes.map_or(if on_host { 2 << 20 } else { 32 << 20 }, |size| size.0);
    let allow_inexact = rank.setting.options.allow_inexact;
    let mut arenas = Arenas::new(&rank.comm, &rank.stream, max_bytes, allow_inexact)?;
    let mut agreed = Rng::with_seed(args.seed);
    let mut own = Rng::with_seed(agreed.u64(..) ^ rank.comm.rank() as u64);
    rank.barrier()?;

    let (start, mut totals, mut warm, mut tenths) = (Instant::now(), Totals::default(), None, 0);
    for number in 0.. {
        let left = limit - totals.calls;
        let size = left.min(CALLS as u64);
        arenas.draw(size as usize, &mut agreed, &mut own)?;
        let replays = if number % REPLAYS == 1 { REPLAYS.min(left / size) } else { 0 };
        let wrong = run_batch(rank, &arenas, replays, args.inject, &mut agreed)?;
        totals.add(&arenas, replays);

        let by_time = args.seconds.map_or(0.0, |limit| start.elapsed().div_duration_f64(limit));
        let all = rank.gather((wrong, by_time.max(totals.calls as f64 / limit as f64)))?;
        let progress = all[0].1;
        totals.wrong = all.iter().map(|(wrong, _)| wrong).sum();
        if totals.wrong > 0 {
            rank.note(format_args!("FAILED in batch {number} of seed {}", args.seed));
        }
        if totals.wrong > 0 || progress >= 1.0 {
            break;
        }
        if (progress * 10.0) as u32 > tenths {
            tenths = (progress * 10.0) as u32;
            warm = warm.map_or_else(|| memory_in_use(rank), Ok).map(Some)?;
            rank.note(format_args!("{} calls right after {:.0?}", totals.calls, start.elapsed()));
        }
    }
    let (took, now) = (start.elapsed(), memory_in_use(rank)?);
    let growth = [0, 1].map(|which| now[which] - warm.unwrap_or(now)[which]);
    report(rank, &totals, took, growth)?;
    Ok(totals.wrong == 0)
}

/// Runs the batch eagerly if `replays` is 0, and else as a graph. Gives this rank's count of wrong elements.
fn run_batch(
    rank: &Rank,
    arenas: &Arenas,
    replays: u64,
    inject: bool,
    agreed: &mut Rng,
) -> Result<u64> {
    let work = arenas.work(arenas.calls().position(|(count, _)| inject && count > 64))?;
    if replays == 0 {
        return arenas.count_wrong(&work, agreed.u32(..));
    }
    let graph = work.capture(1)?;
    rank.barrier()?;
    let wrong =
        (0..replays).map(|_| arenas.count_wrong(&graph, agreed.u32(..))).sum::<Result<_>>()?;
    rank.barrier().map(|()| wrong)
}

impl Totals {
    fn add(&mut self, arenas: &Arenas, replays: u64) {
        let runs = replays.max(1);
        for (count, dtype) in arenas.calls() {
            self.calls += runs;
            self.replayed += replays;
            self.elements += runs * count as u64;
            self.bytes += runs * (count * dtype.size()) as u64;
        }
    }
}

/// Bytes of this process's resident memory, and of the device's. Every rank must call it:
/// ranks may share the device, so none may allocate while another measures.
fn memory_in_use(rank: &Rank) -> Result<[i64; 2]> {
    rank.barrier()?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| {
        line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse::<i64>().ok()
    });
    let resident =
        kibibytes.ok_or_else(|| error!(System, "cannot read RssAnon from /proc/self/status"))?;
    let used = [resident << 10, rank.comm.device().used_and_free()?.0 as i64];
    rank.barrier().map(|()| used)
}

fn report(rank: &Rank, totals: &Totals, took: Duration, growth: [i64; 2]) -> Result<()> {
    let Totals { calls, replayed, elements, bytes, wrong } = *totals;
    let CallCounts { direct, lossless, int8, .. } = rank.comm.call_counts(&rank.stream)?;
    let Thresholds { lossless_above, int8_above, .. } = rank.comm.thresholds();
    let all = rank.gather(growth)?;
    let [host, device] =
        [0, 1].map(|which| all.iter().map(|of_rank| of_rank[which]).max().unwrap_or(0));
    rank.row(format_args!("{calls} calls in {took:.1?}: {replayed} from graphs, {direct} directly on registered memory"));
    if lossless_above.or(int8_above).is_some() {
        rank.row(format_args!("{lossless} compressed without loss, and {int8} to int8"));
    }
    rank.row(format_args!("{wrong} wrong, of {elements} elements a rank"));
    rank.row(format_args!(
        "memory after the first tenth: {:+} KiB on the host, {:+} KiB on the device",
        host >> 10,
        device >> 10
    ));
    rank.record(json!({
        "dtype": "mixed", "strategy": "mixed", "count": elements, "bytes": bytes, "wrong": wrong,
        "time_us": took.as_secs_f64() * 1e6 / calls as f64, "calls": calls, "replayed_calls": replayed,
        "direct_calls": direct, "lossless_calls": lossless, "int8_calls": int8,
        "lossless_above": lossless_above, "int8_above": int8_above,
        "host_growth_bytes": host, "device_growth_bytes": device,
    }));
    Ok(())
}
