//! `trt-allreduce bench`, with the flags, columns and formulas of nccl-tests.

mod args;
mod baseline;
mod comparison;
mod data;
mod data_file;
mod nccl_tests;
mod products;
mod sweep;
mod table;
mod tensors;

use self::args::Collective;
pub(super) use self::args::{Args, Timed};
pub(super) use self::data::Inputs;
use self::sweep::{Bench, compare, sweep};
use self::table::Table;
pub(super) use self::tensors::Tensors;
use super::job::Job;
use super::output::Outcome;
use super::rank::Rank;
use super::size::Size;
use crate::dtype::with_element;
use crate::error::{Result, bail};
use crate::layout::PACKET_BYTES;
use crate::nccl::Library;
use crate::workload::{Implementation, Operation, ProductKind};
use crate::{DType, Exchange, Plan, Strategy};

pub(super) fn run_timed(timed: &Timed) -> Result<Outcome> {
    match timed {
        Timed::Collective(collective) => run_collective(collective),
        Timed::MatmulAllReduce(it) => products::run(ProductKind::Summed(it.strategy), &it.args),
        Timed::NormMatmul(it) => products::run(ProductKind::Normed { gated: it.gated }, &it.args),
    }
}

fn run_collective(collective: &Collective) -> Result<Outcome> {
    let (operation, args) = collective.parts();
    let plan = args.plan.as_ref().map(Plan::load).transpose()?;
    if let Some(planned) = plan.as_ref().map(Operation::of).filter(|&it| it != operation) {
        bail!(InvalidArgument, "the plan is for {planned}, not {operation}");
    }
    run(operation, args, plan, Size(32 << 20))
}

pub(super) fn run(
    operation: Operation,
    args: &Args,
    plan: Option<Plan>,
    default_size: Size,
) -> Result<Outcome> {
    let range = args.range_of_sizes(default_size)?;
    if args.blocking && args.cudagraph > 0 {
        bail!(InvalidArgument, "a graph cannot wait after each call: drop -z, or give -G 0");
    }
    if let Operation::Exchange(pattern) = operation {
        args.strategy.iter().try_for_each(|it| Exchange::check_strategy(pattern, *it))?;
    }
    if let Operation::Fused(fusion) = operation {
        fusion.call(0, DType::Float32).check_settings()?;
    }
    let has_own_order = |it| matches!(it, &Strategy::Ring | &Strategy::Nccl);
    let may_round = plan.is_some() || args.strategy.iter().any(has_own_order);
    if args.data.is_some() && args.check > 0 && may_round {
        bail!(InvalidArgument, "the ring, NCCL and a plan may round a sum of --data: give -c 0");
    }
    let file = args.data.as_ref().map(|it| data_file::load(it, &args.datatype.0)).transpose()?;
    let job = Job::for_plan(&args.job, plan.as_ref())?;
    let wants_nccl = args.strategy.contains(&Strategy::Nccl);
    if wants_nccl && !job.on_gpu() {
        bail!(InvalidArgument, "NCCL runs only on a GPU: drop it from --strategy");
    }
    // The baseline is NCCL called directly. NCCL has no fused norm, so for that our `nccl` strategy
    // is timed instead.
    let is_direct = wants_nccl && !matches!(operation, Operation::Fused(_));
    let nccl_library = is_direct.then(Library::get).transpose()?;

    job.run(|rank: &Rank| {
        let nccl = nccl_library.map(|library| baseline::join(library, rank)).transpose()?;
        let of_strategy = |&strategy| match &nccl {
            Some(nccl) if strategy == Strategy::Nccl => Implementation::Nccl(nccl),
            _ => Implementation::Strategy(strategy, None),
        };
        let mut contenders: Vec<_> = args.strategy.iter().map(of_strategy).collect();
        contenders.extend(plan.as_ref().map(Implementation::Plan));
        if contenders.is_empty() {
            contenders.push(of_strategy(&Strategy::Auto));
        }
        let sizes = match args.mem_factor {
            Some(factor) => vec![largest_size(rank, operation, factor)?],
            None => range.clone(),
        };
        let inputs = Inputs::new(file.as_deref(), rank.comm.world_size())?;
        let bench = Bench { rank, operation, args, sizes, plan: plan.as_ref(), inputs };
        let counts = args.datatype.0.iter().map(|&dtype| Ok(bench.counts(dtype)?.len()));
        rank.show_progress(contenders.len() * counts.sum::<Result<usize>>()?);
        plan.iter().try_for_each(|plan| rank.comm.prepare_plan(plan))?;
        let mut all_right = true;
        if args.compare {
            comparison::begin(rank);
            for &dtype in &args.datatype.0 {
                all_right &= with_element!(dtype, compare(&bench, &contenders))?;
            }
        } else {
            for &contender in &contenders {
                let mut table = Table::begin(rank, operation, contender, args);
                for &dtype in &args.datatype.0 {
                    with_element!(dtype, sweep(&bench, &mut table))?;
                }
                all_right &= table.end();
            }
        }
        rank.progress.finish_and_clear();
        Ok(all_right)
    })
}

/// The size that `--mem-factor` asks for. Every rank must call it, since ranks that share a device
/// share its free memory.
fn largest_size(rank: &Rank, operation: Operation, factor: f64) -> Result<usize> {
    rank.barrier()?;
    let device = rank.comm.device();
    let all = rank.gather((device.info().uuid.clone(), device.used_and_free()?.1))?;
    let share = |(uuid, free): &(String, usize)| {
        free / all.iter().filter(|(other, _)| other == uuid).count()
    };
    let least = all.iter().map(share).min().unwrap_or(0);
    // Whole packets for each rank, which the fastest kernels need.
    let granule = PACKET_BYTES * all.len();
    Ok((least as f64 * factor) as usize / operation.tensors() / granule * granule)
}
