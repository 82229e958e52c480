//! `trt-allreduce tune`: times every algorithm on this node, and saves where each takes over.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::bench::{Inputs, Tensors};
use super::job::{Job, JobArgs};
use super::output::Outcome;
use super::rank::Rank;
use super::size::Size;
use super::timing::{self, Repeats};
use crate::comm::read_table;
use crate::error::{Result, bail, error};
use crate::select::{Entry, Link, Thresholds};
use crate::workload::{Implementation, Operation};
use crate::{ErrorKind, Options, Strategy, Transport, bf16};

const SMALLEST: usize = 4 << 10;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The table to add to [default: TRTAR_TUNING, else ~/.config/trt-allreduce/tuning.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The largest size to time [default: 64M; 256M if NCCL is timed; 256K on the host device]
    #[arg(short = 'e', long, value_name = "BYTES")]
    maxbytes: Option<Size>,
    /// Time the transport shm too, and save which is faster [default: where p2p crosses PCIe]
    #[arg(long)]
    with_shm: bool,
    #[command(flatten)]
    pub job: JobArgs,
}

/// A name, a strategy, the thresholds that force it, and whether the tensors are registered.
type Algorithm = (&'static str, Strategy, Thresholds, bool);

const PLAIN: Thresholds = Thresholds::NEVER;
const STAGED: Thresholds = Thresholds { staged_above: Some(0), ..PLAIN };

/// NCCL runs as `auto` would hand it a call, so its time includes the header check and the
/// watchdog's marks.
const ALGORITHMS: [Algorithm; 9] = [
    ("oneshot", Strategy::OneShot, PLAIN, false),
    ("twoshot", Strategy::TwoShot, PLAIN, false),
    ("staged", Strategy::TwoShot, STAGED, false),
    ("pairwise", Strategy::TwoShot, Thresholds { pairwise_above: Some(0), ..PLAIN }, false),
    ("lossless", Strategy::TwoShot, Thresholds { lossless_above: Some(0), ..PLAIN }, false),
    ("int8", Strategy::Auto, Thresholds { int8_above: Some(0), ..PLAIN }, false),
    ("direct", Strategy::TwoShot, STAGED, true),
    ("ring", Strategy::Ring, PLAIN, false),
    ("nccl", Strategy::Auto, Thresholds { nccl_above: Some(0), ..PLAIN }, false),
];

/// Each algorithm's microseconds at one size, which are infinite if it was not timed.
type Times = [f64; ALGORITHMS.len()];
type Row = (u64, Times);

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
        let Some(rows) = measure(rank, with_nccl, largest)? else { return Ok(false) };
        let (card, ranks) = (rank.comm.device().name(), rank.comm.world_size() as u32);
        let entry = |link, rows: &[Row]| Entry {
            card: card.into(),
            link,
            ranks,
            transport: None,
            thresholds: fit(rows, Thresholds::default_for(link, ranks)),
        };
        let mut entries = vec![entry(link, &rows)];
        let may_lose = link == Link::Pcie && rank.setting.options.transport == Transport::Auto;
        if link != Link::Host && (args.with_shm || may_lose) {
            let time = |rank: &Rank| measure(rank, false, largest);
            match rank.through(Transport::Shm) {
                Err(why) if why.kind() == ErrorKind::Unavailable => rank.note(why),
                on_shm => {
                    let Some(shm) = on_shm?.run(time)? else { return Ok(false) };
                    entries[0].transport = Some(faster_transport(&rows, &shm));
                    entries.push(entry(Link::Host, &shm));
                }
            }
        }
        for entry in entries {
            rank.note(format_args!("saving {} to {}", json!(entry), path.display()));
            if rank.comm.rank() == 0 {
                save(entry, &path)?;
            }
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
fn measure(rank: &Rank, with_nccl: bool, largest: usize) -> Result<Option<Vec<Row>>> {
    // Only `p2p` has registered memory. Elsewhere a direct call would be a staged one.
    let has_registered = rank.comm.transport() == Transport::P2p;
    let algorithms =
        Vec::from_iter(ALGORITHMS.iter().enumerate().filter(|&(_, &(name, .., registered))| {
            (with_nccl || name != "nccl") && (has_registered || !registered)
        }));
    let count = largest / size_of::<bf16>();
    let tensors = [
        Tensors::<bf16>::new(rank, Operation::AllReduce, Inputs::Random, count, false)?,
        Tensors::new(rank, Operation::AllReduce, Inputs::Random, count, true)?,
    ];
    rank.row(format_args!(
        "#      bytes{}  (us)",
        String::from_iter(algorithms.iter().map(|(_, (name, ..))| format!("{name:>10}")))
    ));
    let mut rows = Vec::new();
    for bytes in (0..).map(|power| SMALLEST << power).take_while(|&bytes| bytes <= largest) {
        let mut times = [f64::INFINITY; ALGORITHMS.len()];
        for &(at, &(name, strategy, forced, registered)) in &algorithms {
            let (tensors, count) = (&tensors[usize::from(registered)], bytes / size_of::<bf16>());
            let by = Implementation::Strategy(strategy, Some(&forced));
            let call = tensors.collective.call(by, count, false)?;
            let wrong = tensors.count_wrong(count, false, &call)?;
            let calls = ((16 << 20) / bytes).clamp(2, 50) as u32;
            let repeats = Repeats { warmups: 1, calls, replays: 3, blocking: false };
            times[at] = timing::time(rank, repeats, &call)?.percentile(50);
            rank.record(json!({
                "dtype": "bfloat16", "strategy": name, "count": count, "bytes": bytes,
                "time_us": times[at], "wrong": wrong,
            }));
            if wrong > 0 {
                rank.note(format_args!(
                    "FAILED: {name} got {wrong} elements of {bytes} bytes wrong"
                ));
                return Ok(None);
            }
        }
        let cells = algorithms.iter().map(|&(at, _)| format!("{:>10.2}", times[at]));
        rank.row(format_args!("{bytes:>12}{}", String::from_iter(cells)));
        rows.push((bytes as u64, times));
    }
    Ok(Some(rows))
}

/// The time of the fastest exact algorithm that takes any buffer and any type.
fn best_exact([one, two, staged, pairwise, ..]: Times) -> f64 {
    one.min(two).min(staged).min(pairwise)
}

/// A group has one transport for all sizes, so this compares the products of their times.
fn faster_transport(p2p: &[Row], shm: &[Row]) -> Transport {
    let cost = |rows: &[Row]| rows.iter().map(|&(_, times)| best_exact(times).ln()).sum::<f64>();
    if cost(shm) < cost(p2p) { Transport::Shm } else { Transport::P2p }
}

/// Puts each threshold where the faster algorithm changes.
fn fit(rows: &[Row], defaults: Thresholds) -> Thresholds {
    let largest = rows.last().map_or(0, |&(bytes, _)| bytes);
    let crossover = |pair: fn(Times) -> (f64, f64)| {
        best_switch(&rows.iter().map(|&(bytes, times)| (bytes, pair(times))).collect::<Vec<_>>())
    };
    Thresholds {
        one_shot_up_to: crossover(|[one, two, staged, pairwise, ..]| {
            (one, two.min(staged).min(pairwise))
        })
        .unwrap_or(u64::MAX),
        staged_above: crossover(|[_, two, staged, ..]| (two, staged)),
        pairwise_above: crossover(|[_, two, staged, pairwise, ..]| (two.min(staged), pairwise)),
        direct_above: crossover(|times @ [.., direct, _, _]| (best_exact(times), direct)),
        ring_above: crossover(|times @ [.., ring, _]| (best_exact(times), ring)),
        nccl_above: nccl_above(rows),
        // It overrides all the others, and so must beat them all. If it never did, the default still
        // holds for the sizes that were not timed.
        lossless_above: crossover(|times @ [.., lossless, _, direct, ring, nccl]| {
            (best_exact(times).min(direct).min(ring).min(nccl), lossless)
        })
        .or(defaults.lossless_above.map(|default| default.max(largest))),
        // Which calls are rounded must not change with the noise of a measurement.
        int8_above: None,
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
    let lost = |&(_, times @ [.., ring, nccl]): &Row| nccl >= best_exact(times).min(ring);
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
    fn the_faster_transport_is_judged_by_its_best_exact_algorithms() {
        let rows = |short: f64, long: f64| {
            [
                (1, [short, 9.0, 9.0, 9.0, 0.1, 0.1, 0.1, 0.1, 0.1]),
                (2, [900.0, 900.0, 900.0, long, 0.1, 0.1, 0.1, 0.1, 0.1]),
            ]
        };
        assert_eq!(faster_transport(&rows(2.0, 100.0), &rows(4.0, 60.0)), Transport::P2p);
        assert_eq!(faster_transport(&rows(2.0, 100.0), &rows(4.0, 40.0)), Transport::Shm);
    }

    #[test]
    fn only_the_lossless_codec_gets_the_sizes_that_it_won() {
        let row = |i: usize| {
            (1024 << i, [30.0, 20.0, 12.0, 13.0, [20.0, 11.0, 9.0][i], 1.0, 10.0, 30.0, 30.0])
        };
        let Thresholds { lossless_above, int8_above, .. } =
            fit(&[0, 1, 2].map(row), Thresholds::NEVER);
        assert_eq!((lossless_above, int8_above), (Some(3072), None));
        let having_lost = |lossless_above| {
            fit(&[0, 1].map(row), Thresholds { lossless_above, ..Thresholds::NEVER }).lossless_above
        };
        assert_eq!([None, Some(1000), Some(5000)].map(having_lost), [None, Some(2048), Some(5000)]);
    }

    #[test]
    fn nccl_gets_only_sizes_from_which_it_always_won() {
        let above = |nccl: [f64; 4]| {
            let row =
                |i: usize| (1024 << i, [30.0, 20.0, 12.0, 13.0, 14.0, 1.0, 1.0, 10.0, nccl[i]]);
            fit(&[0, 1, 2, 3].map(row), Thresholds::NEVER).nccl_above
        };
        assert_eq!(above([1.0, 11.0, 9.0, 9.0]), Some(3072));
        assert_eq!(above([9.0; 4]), Some(0));
        assert_eq!(above([1.0, 1.0, 1.0, 11.0]), None);
        assert_eq!(above([f64::INFINITY; 4]), None);
    }
}
