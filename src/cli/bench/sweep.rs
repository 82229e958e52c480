//! Goes through the sizes of one type, and times and checks each.

use super::args::Args;
use super::data::Inputs;
use super::table::{Cell, Measured, Table};
use super::tensors::Tensors;
use super::{baseline, comparison};
use crate::cli::rank::Rank;
use crate::cli::timing::{self, Repeats};
use crate::error::Result;
use crate::workload::{Implementation, Operation};
use crate::{DType, Element, Pattern, Plan};

pub(super) struct Bench<'a> {
    pub rank: &'a Rank,
    pub operation: Operation,
    pub args: &'a Args,
    pub sizes: Vec<usize>,
    pub plan: Option<&'a Plan>,
    pub inputs: Inputs<'a>,
}

pub(super) fn sweep<T: Element>(bench: &Bench, table: &mut Table) -> Result<()> {
    let ((counts, tensors), contender) = (bench.prepare::<T>()?, table.contender);
    let has_in_place = match contender {
        Implementation::Strategy(..) => {
            !matches!(bench.operation, Operation::Fused(fusion) if fusion.out_scale.is_some())
        }
        Implementation::Plan(plan) => plan.allows_in_place(),
        Implementation::Nccl(_) => bench.operation != Operation::Exchange(Pattern::AllToAll),
    };
    for count in counts {
        let cell = Cell { contender, dtype: T::DTYPE, count };
        let measure = |in_place| bench.measure(&tensors, cell, in_place, bench.args.cudagraph);
        table.add(cell, &[Some(measure(false)?), has_in_place.then(|| measure(true)).transpose()?]);
        bench.rank.progress.inc(1);
    }
    Ok(())
}

/// Whether nothing was wrong.
pub(super) fn compare<T: Element>(bench: &Bench, contenders: &[Implementation]) -> Result<bool> {
    let ((counts, tensors), mut all_right) = (bench.prepare::<T>()?, true);
    for count in counts {
        for &contender in contenders {
            let cell = Cell { contender, dtype: T::DTYPE, count };
            for (mode, replays) in [("eager", 0), ("graph", bench.args.cudagraph.max(1))] {
                let measured = bench.measure(&tensors, cell, false, replays)?;
                comparison::add(bench.rank, bench.operation, cell, mode, &measured);
                all_right &= measured.wrong.unwrap_or(0) == 0;
            }
            bench.rank.progress.inc(1);
        }
    }
    Ok(all_right)
}

impl Bench<'_> {
    /// The counts to time. An execution plan takes only multiples of its granule, so sizes that the
    /// user did not name are rounded to one.
    pub fn counts(&self, dtype: DType) -> Result<Vec<usize>> {
        let world_size = self.rank.comm.world_size();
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

    fn prepare<T: Element>(&self) -> Result<(Vec<usize>, Tensors<'_, T>)> {
        let counts = self.counts(T::DTYPE)?;
        let max_count = counts.last().copied().unwrap_or(0);
        Ok((
            counts,
            Tensors::new(self.rank, self.operation, self.inputs, max_count, self.args.registered)?,
        ))
    }

    fn measure<T: Element>(
        &self,
        tensors: &Tensors<T>,
        Cell { contender, count, .. }: Cell,
        in_place: bool,
        replays: u32,
    ) -> Result<Measured> {
        let Self { rank, args, .. } = *self;
        let call = tensors.collective.call(contender, count, in_place)?;
        let Args { warmup_iters: warmups, iters: calls, blocking, .. } = *args;
        baseline::within(contender, rank.setting.options.timeout, || {
            let before = rank.comm.call_counts(&rank.stream)?;
            tensors.reset(count, in_place)?;
            let timing = timing::time(rank, Repeats { warmups, calls, replays, blocking }, &call)?;
            let checks = (0..args.check).map(|_| tensors.count_wrong(count, in_place, &call));
            let wrong = (args.check > 0).then_some(checks.sum::<Result<u64>>()?);
            if args.debug && !in_place {
                tensors.show(count)?;
            }
            let after = rank.comm.call_counts(&rank.stream)?;
            let codec = after.codec_since(&before).map(|it| it.to_string());
            Ok(Measured { timing, wrong, direct: after.direct > before.direct, codec })
        })
    }
}
