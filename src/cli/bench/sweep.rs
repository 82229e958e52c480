//! Goes through the sizes of one type, and times and checks each.

use indicatif::ProgressBar;

use super::args::{Args, Contender};
use super::table::{Cell, Measured, Table};
use super::tensors::Tensors;
use super::{baseline, comparison};
use crate::cli::rank::Rank;
use crate::cli::timing::{self, Repeats};
use crate::error::Result;
use crate::nccl::Session;
use crate::workload::{Implementation, Operation};
use crate::{DType, Element, Pattern, Plan, Strategy};

const NCCL: Contender = Contender::Strategy(Strategy::Nccl);

pub(super) struct Bench<'a> {
    pub operation: Operation,
    pub args: &'a Args,
    pub sizes: Vec<usize>,
    pub plan: Option<&'a Plan>,
    pub nccl: Option<Session>,
    pub progress: ProgressBar,
}

pub(super) fn sweep<T: Element>(bench: &Bench, rank: &Rank, table: &mut Table) -> Result<()> {
    let ((counts, tensors), contender) = (bench.prepare::<T>(rank)?, table.contender);
    let has_in_place = match contender {
        Contender::Plan(plan) => plan.allows_in_place(),
        // NCCL has no all-to-all in place.
        _ => (contender, bench.operation) != (NCCL, Operation::Exchange(Pattern::AllToAll)),
    };
    for count in counts {
        let cell = Cell { contender, dtype: T::DTYPE, count };
        let measure =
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
    rank: &Rank,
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
    /// The counts to time. An execution plan takes only multiples of its granule, so sizes that the
    /// user did not name are rounded to one.
    pub fn counts(&self, dtype: DType, world_size: usize) -> Result<Vec<usize>> {
        let sizes =
            self.args.scanned_sizes(dtype, world_size).unwrap_or_else(|| self.sizes.clone());
        let mut counts: Vec<_> =
            sizes.into_iter().map(|bytes| self.operation.count(bytes, dtype, world_size)).collect();
        let Some(plan) = self.plan else { return Ok(counts) };
        if self.args.scan || self.args.mem_factor.is_some() {
            let granule = plan.granule_bytes() / dtype.size();
            counts.iter_mut().for_each(|count| *count -= *count % granule);
            counts.dedup();
        } else if self.args.minbytes.is_none() {
            counts.iter_mut().for_each(|count| *count = plan.fit_count(*count, dtype));
            counts.dedup();
        }
        counts.iter().try_for_each(|&count| plan.check_count(count, dtype)).map(|()| counts)
    }

    fn prepare<'r, T: Element>(&self, rank: &'r Rank) -> Result<(Vec<usize>, Tensors<'r, T>)> {
        let counts = self.counts(T::DTYPE, rank.comm.world_size())?;
        let max_count = counts.last().copied().unwrap_or(0);
        Ok((counts, Tensors::new(rank, self.operation, max_count, self.args.registered)?))
    }

    fn measure<T: Element>(
        &self,
        rank: &Rank,
        tensors: &Tensors<T>,
        cell: Cell,
        in_place: bool,
        replays: u32,
    ) -> Result<Measured> {
        let (Cell { contender, count, .. }, args) = (cell, self.args);
        let nccl = self.nccl.as_ref().filter(|_| contender == NCCL);
        let by = match (contender, nccl) {
            (_, Some(nccl)) => Implementation::Nccl(nccl),
            (Contender::Strategy(strategy), _) => Implementation::Strategy(strategy, None),
            (Contender::Plan(plan), _) => Implementation::Plan(plan),
        };
        let call = tensors.call(by, count, in_place)?;
        let Args { warmup_iters: warmups, iters: calls, blocking, .. } = *args;
        let direct_calls = || rank.comm.call_counts(&rank.stream).map(|counts| counts.direct);
        baseline::within(nccl, rank.setting.options.timeout, || {
            let direct_before = direct_calls()?;
            tensors.reset(count, in_place)?;
            let timing = timing::time(rank, Repeats { warmups, calls, replays, blocking }, &call)?;
            let checks = (0..args.check).map(|_| tensors.count_wrong(count, in_place, &call));
            let wrong = (args.check > 0).then_some(checks.sum::<Result<u64>>()?);
            if args.debug && !in_place {
                tensors.show(count)?;
            }
            Ok(Measured { timing, wrong, direct: direct_calls()? > direct_before })
        })
    }
}
