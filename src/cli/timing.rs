//! Times repeated calls with device events, on the slowest rank.

use super::rank::Rank;
use crate::device::Timer;
use crate::error::Result;
use crate::workload::Work;

/// A call can hide its set-up behind the call before it, which it never follows in a model.
pub(super) const BACK_TO_BACK: &str =
    "times are of calls back to back; behind another kernel, a call may add more";

/// Ranks exchange their samples in one message of the mesh, whose size is limited.
const MAX_SAMPLES: usize = 1000;

#[derive(Clone, Copy)]
pub(super) struct Repeats {
    pub warmups: u32,
    pub calls: u32,
    /// Replays of a graph of `calls` calls. 0 runs them eagerly.
    pub replays: u32,
    /// Whether the host waits for each call, which then counts in its time.
    pub blocking: bool,
}

/// Microseconds a call.
pub(super) struct Timing {
    pub mean: f64,
    /// Sorted. One for each replay, or for each eager call.
    samples: Vec<f32>,
}

impl Timing {
    /// By the nearest-rank method.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.samples[(self.samples.len() * percent).div_ceil(100).max(1) - 1].into()
    }
}

/// Every rank must call it. Events between calls slow them, so the mean comes from a run with none,
/// and the samples from a second run.
pub(super) fn time(rank: &Rank, repeats: Repeats, call: &Work) -> Result<Timing> {
    let Repeats { warmups, calls, replays, blocking } = repeats;
    let repeat = |work: &Work, times: u32| {
        let wait = || if blocking { rank.stream.synchronize() } else { Ok(()) };
        (0..times).try_for_each(|_| work.enqueue().and_then(|()| wait()))
    };
    rank.barrier()?;
    repeat(call, warmups)?;
    rank.barrier()?;

    // A unit is what one sample times: a replay of the graph, or else one eager call.
    let graph = (replays > 0).then(|| call.capture(calls)).transpose()?;
    let (unit, units, calls_a_unit) =
        graph.as_ref().map_or((call, calls, 1), |it| (it, replays, calls));
    let whole = Timer::new(rank.comm.device())?;
    let each = (0..units).take(MAX_SAMPLES).map(|_| Timer::new(rank.comm.device()));
    let each: Vec<_> = each.collect::<Result<_>>()?;

    rank.barrier()?;
    // The ranks' hosts leave a barrier at different times. An untimed unit absorbs that skew.
    repeat(unit, 1)?;
    whole.bracket(&rank.stream, || repeat(unit, units))?;
    each.iter().try_for_each(|timer| timer.bracket(&rank.stream, || repeat(unit, 1)))?;
    rank.barrier()?;

    let microseconds =
        |timer: &Timer| Ok(timer.elapsed()?.as_secs_f32() * 1e6 / calls_a_unit as f32);
    let own: Vec<f32> =
        [&whole].into_iter().chain(&each).map(microseconds).collect::<Result<_>>()?;
    let all = rank.gather(own)?;
    let slowest = |index: usize| all.iter().map(|of_rank| of_rank[index]).fold(0.0, f32::max);
    let mut samples: Vec<_> = (1..=each.len()).map(slowest).collect();
    samples.sort_by(f32::total_cmp);
    Ok(Timing { mean: f64::from(slowest(0)) / f64::from(units), samples })
}
