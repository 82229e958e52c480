//! Verifies and times one network at each size, eagerly and as a graph.

use serde_json::json;

use super::expected::Expected;
use crate::cli::rank::Rank;
use crate::cli::timing::BACK_TO_BACK;
use crate::device::Timer;
use crate::error::Result;
use crate::workload::Work;
use crate::workload::chain::{Blueprint, Method, Network, without_steps};
use crate::{Buffer, Element};

/// How often `measure` runs the network: twice to verify it, once to time it eagerly, and twice as
/// a graph, of which the second is timed.
pub(super) const RUNS_A_SIZE: usize = 5;

pub(super) fn print_heading(rank: &Rank, layers: u32) {
    rank.note(format_args!(
        "{layers} layers; microseconds a layer on the slowest rank, without the steps between"
    ));
    rank.note(BACK_TO_BACK);
    rank.row("# strategy     type   elements      bytes   eager us   graph us   direct    wrong");
}

/// Returns how many elements were wrong, on all ranks together.
pub(super) fn measure_sizes<T: Element>(
    rank: &Rank,
    network: &mut dyn Network,
    blueprint: &Blueprint,
    sizes: &[usize],
    expected: &Expected,
    driver: &str,
) -> Result<u64> {
    let (&Blueprint { dtype, layers, .. }, strategy) = (blueprint, blueprint.name());
    // Empty kernels compute nothing to check.
    let expected = (blueprint.method != Method::Empty).then_some(expected);
    let mut all_wrong = 0;
    for (index, &count) in sizes.iter().enumerate() {
        let before = rank.comm.call_counts(&rank.stream)?.direct;
        let results = measure::<T>(rank, network, count, expected, 2 * index as u32)?;
        let results = rank.gather(results)?;
        let direct = (rank.comm.call_counts(&rank.stream)?.direct - before) / RUNS_A_SIZE as u64;
        let bytes = count * dtype.size();
        let [eager, graph] = [(0, "eager"), (1, "graph")].map(|(which, mode)| {
            let seconds = results.iter().map(|result| result[which].0).fold(0.0, f64::max);
            let wrong: u64 = results.iter().map(|result| result[which].1).sum();
            let time_us = seconds * 1e6 / f64::from(layers);
            rank.record(json!({
                "dtype": dtype.to_string(), "strategy": strategy, "count": count,
                "bytes": bytes, "time_us": time_us, "wrong": wrong, "mode": mode, "layers": layers,
                "driver": driver, "direct_layers": direct,
            }));
            (time_us, wrong)
        });
        let wrong = eager.1 + graph.1;
        rank.row(format_args!(
            "{strategy:>10} {dtype:>8} {count:>10} {bytes:>10} {:>10.2} {:>10.2} {direct:>8} {wrong:>8}",
            eager.0, graph.0
        ));
        all_wrong += wrong;
    }
    Ok(all_wrong)
}

/// Seconds and wrong elements on this rank: eagerly, and then as a graph.
fn measure<T: Element>(
    rank: &Rank,
    network: &mut dyn Network,
    count: usize,
    expected: Option<&Expected>,
    first_run: u32,
) -> Result<[(f64, u64); 2]> {
    let input = Buffer::<T>::zeroed(count, &rank.stream)?;
    let output = Buffer::<T>::zeroed(count, &rank.stream)?;
    let timer = Timer::new(rank.comm.device())?;
    let eager = network.work([input.memory(), output.memory()], &rank.stream)?;
    let verify = |run, work| verified_run(rank, (&input, &output), expected, run, work);

    // TensorRT wants an eager run after a change of shape, before any capture.
    let eager_wrong = verify(first_run, &eager)?;
    let (whole, stepless) = (eager.capture(1)?, without_steps(|| eager.capture(1))?);
    let graph_wrong = verify(first_run + 1, &whole)?;

    let time = |work: &Work| {
        timer.bracket(&rank.stream, || work.enqueue())?;
        rank.barrier()?;
        timer.elapsed().map(|time| time.as_secs_f64())
    };
    rank.barrier()?;
    let eager_seconds = without_steps(|| time(&eager))?;
    // The ranks' hosts leave a barrier at different times. An untimed replay absorbs that skew.
    stepless.enqueue()?;
    Ok([(eager_seconds, eager_wrong), (time(&stepless)?, graph_wrong)])
}

fn verified_run<T: Element>(
    rank: &Rank,
    (input, output): (&Buffer<T>, &Buffer<T>),
    expected: Option<&Expected>,
    run: u32,
    work: &Work,
) -> Result<u64> {
    let typed: [T; 256] = std::array::from_fn(|whole| T::from_f32(whole as f32));
    let own = rank.comm.rank();
    let mut values: Vec<T> =
        (0..input.len()).map(|i| typed[usize::from(Expected::input(run, own, i))]).collect();
    input.memory().write(0, &values, &rank.stream)?;
    output.memory().fill(0..size_of_val(&values[..]), 0xff, &rank.stream)?;
    rank.run_between_barriers(work)?;

    let Some(expected) = expected else { return Ok(0) };
    output.read(&mut values, &rank.stream)?;
    let is_wrong = |&(i, value): &(usize, &T)| value.to_f32() != f32::from(expected.output(run, i));
    Ok(values.iter().enumerate().filter(is_wrong).count() as u64)
}
