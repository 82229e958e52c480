//! `trt-allreduce soak`: random calls back to back, every one verified on the device.

mod arena;
mod batch;

use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::json;

use self::arena::Arenas;
use self::batch::{Batch, Scope};
use super::Outcome;
use super::job::{Job, JobArgs, parse_seconds};
use super::rank::Rank;
use super::size::Size;
use crate::error::{Result, bail, error};
use crate::workspace::Sharing;
use crate::{DeviceKind, Stream};

/// One batch in this many is captured, and then replayed as many times.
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
    job: JobArgs,
}

pub(super) fn run(args: &Args) -> Result<Outcome> {
    if args
        .max_bytes
        .is_some_and(|Size(bytes)| !(2 * batch::SMALL_BYTES..=4 << 30).contains(&bytes))
    {
        bail!(InvalidArgument, "--max-bytes is out of range: use 128K to 4G");
    }
    Job::new(&args.job)?.run(|rank: &mut Rank| soak(args, rank))
}

#[derive(Default)]
struct Tally {
    calls: u64,
    replayed: u64,
    elements: u64,
    bytes: u64,
    wrong: u64,
}

fn soak(args: &Args, rank: &mut Rank) -> Result<bool> {
    let on_host = rank.comm.device().kind() == DeviceKind::Host;
    let slow = on_host || rank.comm.sharing() == Sharing::TimeSliced;
    let by_default = if args.seconds.is_some() {
        u64::MAX
    } else if slow {
        5000
    } else {
        1_000_000
    };
    let limit = args.calls.unwrap_or(by_default);
    let max_bytes = args.max_bytes.map_or(if on_host { 2 << 20 } else { 32 << 20 }, |size| size.0);
    let arenas = Arenas::new(rank, max_bytes)?;
    let scope = Scope {
        max_bytes,
        arenas: arenas.starts(),
        allow_inexact: rank.setting.options.allow_inexact,
        uses_nccl: rank.comm.uses_nccl(),
    };
    let mut agreed = Rng::with_seed(args.seed);
    let mut own = Rng::with_seed(agreed.u64(..) ^ rank.comm.rank() as u64);
    rank.settle()?;

    let (start, mut tally, mut warm, mut tenths) = (Instant::now(), Tally::default(), None, 0);
    for number in 0.. {
        let left = limit - tally.calls;
        let size = left.min(batch::CALLS as u64);
        let batch = Batch::draw(size as usize, &scope, &mut agreed, &mut own);
        let replays = if number % REPLAYS == 1 { REPLAYS.min(left / size) } else { 0 };
        let wrong = run_batch(rank, &arenas, &batch, replays, args.inject, &mut agreed)?;
        tally.add(&batch, replays);

        let by_time = args.seconds.map_or(0.0, |limit| start.elapsed().div_duration_f64(limit));
        let all = rank.gather((wrong, by_time.max(tally.calls as f64 / limit as f64)))?;
        let progress = all[0].1;
        tally.wrong = all.iter().map(|(wrong, _)| wrong).sum();
        if tally.wrong > 0 {
            rank.note(format_args!("FAILED in batch {number} of seed {}", args.seed));
        }
        if tally.wrong > 0 || progress >= 1.0 {
            break;
        }
        if (progress * 10.0) as u32 > tenths {
            tenths = (progress * 10.0) as u32;
            warm = warm.map_or_else(|| memory_in_use(rank), Ok).map(Some)?;
            rank.note(format_args!("{} calls right after {:.0?}", tally.calls, start.elapsed()));
        }
    }
    let (took, now) = (start.elapsed(), memory_in_use(rank)?);
    let growth = [0, 1].map(|which| now[which] - warm.unwrap_or(now)[which]);
    report(rank, &tally, took, growth)?;
    Ok(tally.wrong == 0)
}

/// Eagerly, or else in a graph. Gives this rank's count of wrong elements.
fn run_batch(
    rank: &mut Rank,
    arenas: &Arenas,
    batch: &Batch,
    replays: u64,
    inject: bool,
    agreed: &mut Rng,
) -> Result<u64> {
    let comm = rank.comm.clone();
    let left_out = batch.calls.iter().position(|one| inject && one.call.count > 64);
    let enqueue = |stream: &Stream| {
        let mut calls =
            batch.calls.iter().enumerate().filter(|(index, _)| Some(*index) != left_out);
        // SAFETY: the tensors lie in the arenas, which wait for the device when dropped.
        calls.try_for_each(|(_, one)| unsafe {
            comm.enqueue(one.call, one.input as _, one.output as _, stream.raw())
        })
    };
    arenas.load(batch, &rank.stream)?;
    if replays == 0 {
        return arenas.count_wrong(rank, batch, agreed.u32(..), || enqueue(&rank.stream));
    }
    let graph = rank.stream.capture(|| enqueue(&rank.stream))?;
    rank.settle()?;
    // SAFETY: as above, and the communicator lives.
    let replay = || unsafe { graph.launch(&rank.stream) };
    let wrong = (0..replays)
        .map(|_| arenas.count_wrong(rank, batch, agreed.u32(..), replay))
        .sum::<Result<_>>()?;
    rank.settle().map(|()| wrong)
}

impl Tally {
    fn add(&mut self, batch: &Batch, replays: u64) {
        let runs = replays.max(1);
        for one in &batch.calls {
            self.calls += runs;
            self.replayed += replays;
            self.elements += runs * one.call.count as u64;
            self.bytes += runs * (one.call.count * one.call.dtype.size()) as u64;
        }
    }
}

/// Bytes of this process's resident memory, and of the device's. Collective, as the latter may
/// count the other ranks' too.
fn memory_in_use(rank: &mut Rank) -> Result<[i64; 2]> {
    rank.settle()?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| {
        line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse::<i64>().ok()
    });
    let resident =
        kibibytes.ok_or_else(|| error!(System, "cannot read RssAnon from /proc/self/status"))?;
    let used = [resident << 10, rank.comm.device().used_bytes()? as i64];
    rank.settle().map(|()| used)
}

fn report(rank: &mut Rank, tally: &Tally, took: Duration, growth: [i64; 2]) -> Result<()> {
    let Tally { calls, replayed, elements, bytes, wrong } = *tally;
    let direct = rank.comm.call_counts(&rank.stream)?.direct;
    let all = rank.gather(growth)?;
    let [host, device] =
        [0, 1].map(|which| all.iter().map(|of_rank| of_rank[which]).max().unwrap_or(0));
    rank.row(format_args!("{calls} calls in {took:.1?}: {replayed} from graphs, {direct} directly on registered memory"));
    rank.row(format_args!("{wrong} wrong, of {elements} elements a rank"));
    rank.row(format_args!(
        "memory after the first tenth: {:+} KiB on the host, {:+} KiB on the device",
        host >> 10,
        device >> 10
    ));
    rank.record(json!({
        "dtype": "mixed", "strategy": "mixed", "count": elements, "bytes": bytes, "wrong": wrong,
        "time_us": took.as_secs_f64() * 1e6 / calls as f64, "calls": calls, "replayed_calls": replayed,
        "direct_calls": direct, "host_growth_bytes": host, "device_growth_bytes": device,
    }));
    Ok(())
}
