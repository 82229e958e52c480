//! `trt-allreduce tune`: times every algorithm on this node, and saves where each takes over.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::bench::Tensors;
use super::job::{Job, JobArgs};
use super::output::Outcome;
use super::rank::Rank;
use super::size::Size;
use super::timing::{self, Repeats};
use crate::comm::read_table;
use crate::error::{Result, bail, error};
use crate::select::{Entry, Thresholds};
use crate::workload::{Implementation, Operation};
use crate::{Options, Strategy, f16};

const SMALLEST: usize = 4 << 10;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The table to add to [default: TRTAR_TUNING, else ~/.config/trt-allreduce/tuning.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The largest size to time [default: 64M; 256M if NCCL is timed; 256K on the host device]
    #[arg(short = 'e', long, value_name = "BYTES")]
    maxbytes: Option<Size>,
    #[command(flatten)]
    pub job: JobArgs,
}

/// A name, a strategy, whether to force staging, and whether the tensors are registered.
type Algorithm = (&'static str, Strategy, bool, bool);

/// NCCL comes last, as it is not always timed. It runs as `auto` would hand it a call, so its time
/// includes the header check and the watchdog's marks.
const ALGORITHMS: [Algorithm; 6] = [
    ("oneshot", Strategy::OneShot, false, false),
    ("twoshot", Strategy::TwoShot, false, false),
    ("staged", Strategy::TwoShot, true, false),
    ("direct", Strategy::TwoShot, true, true),
    ("ring", Strategy::Ring, false, false),
    ("nccl", Strategy::Auto, false, false),
];

/// A size, and each algorithm's microseconds, which are infinite if it was not timed.
type Row = (u64, [f64; ALGORITHMS.len()]);

pub(super) fn run(args: &Args) -> Result<Outcome> {
    let path = args.output.clone().or(Options::default().tuning_table);
    let path =
        path.ok_or_else(|| error!(InvalidArgument, "there is no home folder: pass --output"))?;
    read_table(&path)?;
    let job = Job::new(&args.job)?.without_tuning_table();
    if args.maxbytes.is_some_and(|size| size.0 < SMALLEST) {
        bail!(InvalidArgument, "--maxbytes must be at least {SMALLEST}");
    }
    job.run(|rank: &Rank| {
        let link = rank.comm.link().ok_or_else(|| {
            error!(InvalidArgument, "this group uses NCCL, so there is nothing to tune")
        })?;
        let with_nccl = start_nccl(rank)?;
        let largest = match args.maxbytes {
            Some(size) => size.0,
            // The switch's sum gains most on the longest calls.
            None if with_nccl => 256 << 20,
            None if job.on_gpu() => 64 << 20,
            None => 256 << 10,
        };
        let algorithms = &ALGORITHMS[..ALGORITHMS.len() - usize::from(!with_nccl)];
        let Some(rows) = measure(rank, algorithms, largest)? else { return Ok(false) };
        let (card, ranks) = (rank.comm.device().name().into(), rank.comm.world_size() as u32);
        let entry = Entry { card, link, ranks, thresholds: fit(&rows) };
        rank.note(format_args!("saving {} to {}", json!(entry), path.display()));
        if rank.comm.rank() == 0 {
            save(entry, &path)?;
        }
        Ok(true)
    })
}

/// Whether NCCL is to be timed, and has started on every rank.
fn start_nccl(rank: &Rank) -> Result<bool> {
    if !rank.setting.options.allow_inexact || rank.comm.world_size() == 1 {
        return Ok(false);
    }
    let failure = rank.comm.start_nccl_for_auto()?;
    Ok(failure.inspect(|why| rank.note(format_args!("NCCL is not timed: {why}"))).is_none())
}

/// `None` if a sum was wrong.
fn measure(rank: &Rank, algorithms: &[Algorithm], largest: usize) -> Result<Option<Vec<Row>>> {
    let count = largest / size_of::<f16>();
    let tensors = [
        Tensors::<f16>::new(rank, Operation::AllReduce, count, false)?,
        Tensors::new(rank, Operation::AllReduce, count, true)?,
    ];
    rank.row(format_args!(
        "#      bytes{}  (us)",
        String::from_iter(algorithms.iter().map(|(name, ..)| format!("{name:>10}")))
    ));
    let mut rows = Vec::new();
    for bytes in (0..).map(|power| SMALLEST << power).take_while(|&bytes| bytes <= largest) {
        let mut times = [f64::INFINITY; ALGORITHMS.len()];
        for (time, &(name, strategy, staged, registered)) in times.iter_mut().zip(algorithms) {
            let forced = Thresholds {
                one_shot_up_to: 0,
                staged_above: staged.then_some(0),
                direct_above: None,
                ring_above: None,
                // Only `auto` obeys this.
                nccl_above: Some(0),
            };
            let (tensors, count) = (&tensors[usize::from(registered)], bytes / size_of::<f16>());
            let by = Implementation::Strategy(strategy, Some(&forced));
            let call = tensors.collective.call(by, count, false)?;
            let wrong = tensors.count_wrong(count, false, &call)?;
            let calls = ((16 << 20) / bytes).clamp(2, 50) as u32;
            let repeats = Repeats { warmups: 1, calls, replays: 3, blocking: false };
            *time = timing::time(rank, repeats, &call)?.percentile(50);
            rank.record(json!({
                "dtype": "float16", "strategy": name, "count": count, "bytes": bytes,
                "time_us": *time, "wrong": wrong,
            }));
            if wrong > 0 {
                rank.note(format_args!(
                    "FAILED: {name} got {wrong} elements of {bytes} bytes wrong"
                ));
                return Ok(None);
            }
        }
        let cells = times.map(|time| format!("{time:>10.2}"));
        rank.row(format_args!("{bytes:>12}{}", cells[..algorithms.len()].concat()));
        rows.push((bytes as u64, times));
    }
    Ok(Some(rows))
}

/// Puts each threshold where the faster algorithm changes.
fn fit(rows: &[Row]) -> Thresholds {
    let crossover = |pair: fn([f64; ALGORITHMS.len()]) -> (f64, f64)| {
        best_switch(&rows.iter().map(|&(bytes, times)| (bytes, pair(times))).collect::<Vec<_>>())
    };
    Thresholds {
        one_shot_up_to: crossover(|[one, two, staged, ..]| (one, two.min(staged)))
            .unwrap_or(u64::MAX),
        staged_above: crossover(|[_, two, staged, ..]| (two, staged)),
        direct_above: crossover(|[one, two, staged, direct, ..]| {
            (one.min(two).min(staged), direct)
        }),
        ring_above: crossover(|[one, two, staged, _, ring, _]| (one.min(two).min(staged), ring)),
        nccl_above: nccl_above(rows),
    }
}

/// The size above which to switch from the first algorithm of each pair to the second, or `None` for
/// never. It minimises the product of the times over all sizes, so one noisy size moves it little.
fn best_switch(rows: &[(u64, (f64, f64))]) -> Option<u64> {
    let gain_from =
        |first: usize| rows[first..].iter().map(|(_, (old, new))| (old / new).ln()).sum::<f64>();
    let first = (0..=rows.len()).max_by(|&a, &b| gain_from(a).total_cmp(&gain_from(b)))?;
    threshold_before(rows, first)
}

/// NCCL costs the exact sum, so it gets no size at which it lost: it must have won at every size
/// above the threshold. The ranks must choose alike, and one cannot know whether its peers' tensors
/// are registered, so direct two-shot does not count.
fn nccl_above(rows: &[Row]) -> Option<u64> {
    let lost =
        |&(_, [one, two, staged, _, ring, nccl]): &Row| nccl >= one.min(two).min(staged).min(ring);
    threshold_before(rows, rows.iter().rposition(lost).map_or(0, |last| last + 1))
}

/// Sizes double, so three quarters of one is halfway between it and the one before.
fn threshold_before<T>(rows: &[(u64, T)], first: usize) -> Option<u64> {
    rows.get(first).map(|&(bytes, _)| if first == 0 { 0 } else { bytes / 4 * 3 })
}

fn save(entry: Entry, path: &Path) -> Result<()> {
    let mut table = read_table(path)?;
    table.insert(entry);
    let partial = path.with_extension(format!("partial-{}", std::process::id()));
    (path.parent().map_or(Ok(()), std::fs::create_dir_all))
        .and_then(|()| std::fs::write(&partial, table.to_json()))
        .and_then(|()| std::fs::rename(&partial, path))
        .map_err(|cause| error!(System, "cannot write {}: {cause}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_switch_is_where_the_lasting_gain_begins() {
        let switch =
            |new: [f64; 4]| best_switch(&[0, 1, 2, 3].map(|i| (1024 << i, (10.0, new[i]))));
        assert_eq!(switch([9.9, 20.0, 5.0, 5.0]), Some(3072));
        assert_eq!(switch([5.0, 10.1, 5.0, 5.0]), Some(0));
        assert_eq!(switch([11.0; 4]), None);
    }

    #[test]
    fn nccl_gets_only_sizes_from_which_it_always_won() {
        let above = |nccl: [f64; 4]| {
            let row = |i: usize| (1024 << i, [30.0, 20.0, 12.0, 1.0, 10.0, nccl[i]]);
            fit(&[0, 1, 2, 3].map(row)).nccl_above
        };
        assert_eq!(above([1.0, 11.0, 9.0, 9.0]), Some(3072));
        assert_eq!(above([9.0; 4]), Some(0));
        assert_eq!(above([1.0, 1.0, 1.0, 11.0]), None);
        assert_eq!(above([f64::INFINITY; 4]), None);
    }
}
