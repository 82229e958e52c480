//! Goes through the sizes of one type, and times and checks each.

use indicatif::ProgressBar;

use super::args::{Args, Contender};
use super::operation::Operation;
use super::table::{Cell, Measured, Table};
use super::tensors::Tensors;
use super::{baseline, comparison};
use crate::cli::rank::Rank;
use crate::cli::timing::{self, Repeats};
use crate::error::{Result, bail};
use crate::nccl::Session;
use crate::{
    AllReduce, AllReduceRmsNorm, DType, Element, Exchange, Pattern, Plan, RunPlan, Strategy, Stream,
};

const NCCL: Contender = Contender::Strategy(Strategy::Nccl);

pub(super) struct Bench<'a> {
    pub operation: Operation,
    pub args: &'a Args,
    pub sizes: Vec<usize>,
    pub plan: Option<&'a Plan>,
    pub nccl: Option<Session>,
    pub progress: ProgressBar,
}

pub(super) fn sweep<T: Element>(bench: &Bench, rank: &mut Rank, table: &mut Table) -> Result<()> {
    let ((counts, tensors), contender) = (bench.prepare::<T>(rank)?, table.contender());
    let has_in_place = match contender {
        Contender::Plan => bench.plan.is_some_and(Plan::allows_in_place),
        _ => (contender, bench.operation) != (NCCL, Operation::Exchange(Pattern::AllToAll)),
    };
    for count in counts {
        let cell = Cell { contender, dtype: T::DTYPE, count };
        let mut measure =
            |in_place| bench.measure(rank, &tensors, cell, in_place, bench.args.cudagraph);
        let both = [Some(measure(false)?), has_in_place.then(|| measure(true)).transpose()?];
        table.add(rank, cell, &both);
        bench.progress.inc(1);
    }
    Ok(())
}

/// Whether nothing was wrong.
pub(super) fn compare<T: Element>(
    bench: &Bench,
    rank: &mut Rank,
    contenders: &[Contender],
) -> Result<bool> {
    let ((counts, tensors), mut all_right) = (bench.prepare::<T>(rank)?, true);
    for (count, &contender) in
        counts.into_iter().flat_map(|count| contenders.iter().map(move |it| (count, it)))
    {
        let cell = Cell { contender, dtype: T::DTYPE, count };
        for (mode, replays) in [("eager", 0), ("graph", bench.args.cudagraph.max(1))] {
            let measured = bench.measure(rank, &tensors, cell, false, replays)?;
            bench
                .progress
                .suspend(|| comparison::add(rank, bench.operation, cell, mode, &measured));
            all_right &= measured.wrong.unwrap_or(0) == 0;
        }
        bench.progress.inc(1);
    }
    Ok(all_right)
}

impl Bench<'_> {
    /// Sizes that the user did not name are rounded to what the plan can divide.
    pub fn counts(&self, dtype: DType, world_size: usize) -> Result<Vec<usize>> {
        let sizes =
            self.args.scanned_sizes(dtype, world_size).unwrap_or_else(|| self.sizes.clone());
        let mut counts: Vec<_> =
            sizes.into_iter().map(|bytes| self.operation.count(bytes, dtype, world_size)).collect();
        let Some(plan) = self.plan else { return Ok(counts) };
        if self.args.scan || self.args.mem_factor.is_some() {
            counts
                .iter_mut()
                .for_each(|count| *count -= *count % (plan.granule_bytes() / dtype.size()));
            counts.dedup();
        } else if self.args.minbytes.is_none() {
            counts.iter_mut().for_each(|count| *count = plan.fit_count(*count, dtype));
            counts.dedup();
        }
        counts.iter().try_for_each(|&count| plan.check_count(count, dtype)).map(|()| counts)
    }

    fn prepare<T: Element>(&self, rank: &mut Rank) -> Result<(Vec<usize>, Tensors<T>)> {
        let counts = self.counts(T::DTYPE, rank.comm.world_size())?;
        let max_count = counts.last().copied().unwrap_or(0);
        Ok((counts, Tensors::new(rank, self.operation, max_count, self.args.registered)?))
    }

    fn measure<T: Element>(
        &self,
        rank: &mut Rank,
        tensors: &Tensors<T>,
        cell: Cell,
        in_place: bool,
        replays: u32,
    ) -> Result<Measured> {
        let limit = rank.setting.options.timeout;
        let mut measure = || self.time_and_check(rank, tensors, cell, in_place, replays);
        match &self.nccl {
            Some(nccl) if cell.contender == NCCL => baseline::within(nccl, limit, measure),
            _ => measure(),
        }
    }

    fn time_and_check<T: Element>(
        &self,
        rank: &mut Rank,
        tensors: &Tensors<T>,
        cell: Cell,
        in_place: bool,
        replays: u32,
    ) -> Result<Measured> {
        let (Cell { contender, dtype, count }, args) = (cell, self.args);
        let (comm, (input, output)) = (rank.comm.clone(), tensors.pointers(count, in_place));
        let bare_nccl = self.nccl.as_ref().filter(|_| contender == NCCL);
        // SAFETY: the tensors are of the largest size, and outlive every wait below.
        let call = |on: &Stream| unsafe {
            let strategy = match (contender, self.plan) {
                (Contender::Strategy(strategy), _) => strategy,
                (Contender::Plan, Some(plan)) => {
                    return comm.enqueue_plan(
                        RunPlan::new(plan, count, dtype),
                        input,
                        output,
                        on.raw(),
                    );
                }
                (Contender::Plan, None) => bail!(Internal, "there is no plan"),
            };
            match (self.operation, bare_nccl) {
                (Operation::AllReduce, Some(nccl)) => {
                    nccl.all_reduce(count, dtype, (input, output), on.raw())
                }
                (Operation::AllReduce, None) => comm.enqueue(
                    AllReduce::new(count, dtype).strategy(strategy),
                    input,
                    output,
                    on.raw(),
                ),
                (Operation::RmsNorm { hidden }, _) => {
                    let call =
                        AllReduceRmsNorm::new(count / hidden, hidden, dtype).strategy(strategy);
                    comm.enqueue_rms_norm(call, tensors.norm_pointers(in_place), on.raw())
                }
                (Operation::Exchange(pattern), nccl) => {
                    let call = Exchange::new(pattern, count, dtype).strategy(strategy);
                    match nccl {
                        Some(nccl) => nccl.exchange(call.shards(), (input, output), on.raw()),
                        None => comm.enqueue_exchange(call, input, output, on.raw()),
                    }
                }
            }
        };
        let direct_before = comm.call_counts(&rank.stream)?.direct;
        tensors.reset(count, in_place, &rank.stream)?;
        let repeats = Repeats {
            warmups: args.warmup_iters,
            calls: args.iters,
            replays,
            blocking: args.blocking,
        };
        let timing = timing::time(rank, repeats, &call)?;
        let checks = (0..args.check).map(|_| tensors.count_wrong(rank, count, in_place, &call));
        let wrong = (args.check > 0).then_some(checks.sum::<Result<u64>>()?);
        if args.debug && !in_place {
            tensors.show(rank, count)?;
        }
        Ok(Measured {
            timing,
            wrong,
            direct: comm.call_counts(&rank.stream)?.direct > direct_before,
        })
    }
}
