//! `trt-allreduce chain`: an engine of chained all-reduces, built, run, verified and timed.

mod args;
mod expected;
mod measure;

pub(super) use self::args::Args;
use self::args::{DriverChoice, Range};
use self::expected::Expected;
use self::measure::measure_sizes;
use super::job::Job;
use super::output::Outcome;
use super::rank::Rank;
use crate::dtype::with_element;
use crate::error::{Result, bail};
use crate::plugin::{Interface, TrtVersion};
use crate::workload::chain::{Blueprint, Creators, Engine, EngineCache, Method, Network};
use crate::workload::chain::{SerializedEngine, Vtables, open_tensorrt};
use crate::workspace::Sharing;
use crate::{Compression, DType, DeviceKind, Plan, Strategy, environment};

const DEFAULT_LAYERS: u32 = 1000;
const DEFAULT_RANGE: Range = Range { min: 256, max: 25_600_000, ratio: 10 };

/// What calls the plugins.
#[derive(Clone, Copy)]
enum Driver {
    TensorRt(TrtVersion),
    Vtables(Interface),
}

impl Driver {
    fn choose(args: &Args, job: &Job) -> Result<Self> {
        let wants_engine = match args.driver {
            DriverChoice::Auto => job.on_gpu() && args.inject.is_none(),
            DriverChoice::Tensorrt => true,
            DriverChoice::V2 => return Ok(Self::Vtables(Interface::V2DynamicExt)),
            DriverChoice::V3 => return Ok(Self::Vtables(Interface::V3)),
        };
        if wants_engine && (!job.on_gpu() || args.inject.is_some()) {
            bail!(
                InvalidArgument,
                "TensorRT runs only on a GPU, and without --inject: drop --driver"
            );
        }
        match wants_engine.then(open_tensorrt) {
            Some(Ok(version)) => Ok(Self::TensorRt(version)),
            Some(Err(why)) if args.driver == DriverChoice::Tensorrt => Err(why),
            _ => Ok(Self::Vtables(Interface::native())),
        }
    }

    fn interface(self) -> Interface {
        if let Self::Vtables(interface) = self { interface } else { Interface::native() }
    }

    fn name(self) -> String {
        match self {
            Self::TensorRt(version) => format!("TensorRT {version}"),
            Self::Vtables(interface) => format!("IPlugin{interface:?} vtables"),
        }
    }
}

/// One run of the command, as every rank sees it.
struct Chain<'a> {
    args: &'a Args,
    driver: Driver,
    creators: Creators,
    plan: Option<Plan>,
}

pub(super) fn run(args: &Args) -> Result<Outcome> {
    let plan = args.plan.as_ref().map(Plan::load).transpose()?;
    if let Some(pattern) = plan.as_ref().and_then(Plan::pattern) {
        bail!(InvalidArgument, "the plan is for {pattern}, and the chain is of all-reduces");
    }
    let job = Job::for_plan(&args.job, plan.as_ref())?;
    let driver = Driver::choose(args, &job)?;
    if let Some(fault) =
        args.inject.filter(|fault| fault.layer > args.layers.unwrap_or(DEFAULT_LAYERS))
    {
        bail!(InvalidArgument, "--inject names layer {}, and the chain is shorter", fault.layer);
    }
    let creators = Creators::new(driver.interface())?;
    if let Driver::TensorRt(_) = driver {
        if driver.interface() != Interface::V3 && args.dtype.contains(&DType::BFloat16) {
            bail!(
                InvalidArgument,
                "{} has no bfloat16: choose another type, or --driver v2",
                driver.name()
            );
        }
        creators.register()?;
    }
    if job.options().compression == Compression::Int8 {
        bail!(
            InvalidArgument,
            "the chain needs exact sums, and the compression is int8: use `bench` or `soak`"
        );
    }
    let chain = Chain { args, driver, creators, plan };
    job.run(|rank: &Rank| chain.run_rank(rank))
}

impl Chain<'_> {
    fn run_rank(&self, rank: &Rank) -> Result<bool> {
        rank.note(match self.driver {
            Driver::TensorRt(_) => format!("engines built and run by {}", self.driver.name()),
            Driver::Vtables(_) => format!(
                "no TensorRT builder in use: driving the {} in TensorRT's order of calls",
                self.driver.name()
            ),
        });
        let (sizes, layers) = self.sizes_and_layers(rank);
        if let Some(plan) = &self.plan {
            for &dtype in &self.args.dtype {
                sizes.iter().try_for_each(|&count| plan.check_count(count, dtype))?;
            }
        }
        // Ranges within the default one share a cached engine.
        let max_count = sizes.iter().copied().fold(DEFAULT_RANGE.max, usize::max);
        let mut methods: Vec<_> =
            self.args.strategy.iter().copied().map(Method::Strategy).collect();
        methods.extend(self.plan.clone().map(Method::Plan));
        methods.extend(self.args.baseline.then_some(Method::Empty));
        let of_type = |&dtype: &DType| {
            methods.iter().cloned().map(move |method| Blueprint {
                dtype,
                method,
                layers,
                max_count,
            })
        };
        let blueprints: Vec<_> = self.args.dtype.iter().flat_map(of_type).collect();
        let engines = match self.driver {
            Driver::TensorRt(version) => self.engines(rank, &blueprints, version)?,
            Driver::Vtables(_) => Vec::new(),
        };

        let expected = Expected::new(rank.comm.world_size(), layers);
        measure::print_heading(rank, layers);
        let (comm, &Args { registered, inject, .. }, mut wrong) = (&rank.comm, self.args, 0);
        for (index, blueprint) in blueprints.iter().enumerate() {
            let mut network: Box<dyn Network> = match engines.get(index) {
                Some(engine) => Box::new(Engine::load(engine, comm, registered)?),
                None => {
                    Box::new(Vtables::new(blueprint, &self.creators, comm, registered, inject)?)
                }
            };
            let driver = self.driver.name();
            wrong += with_element!(
                blueprint.dtype,
                measure_sizes(rank, &mut *network, blueprint, &sizes, &expected, &driver)
            )?;
        }
        rank.note(if wrong == 0 {
            "all right".into()
        } else {
            format!("FAILED: {wrong} wrong elements")
        });
        Ok(wrong == 0)
    }

    /// The sizes and the layer count. Defaults shrink where they would take much over a minute.
    fn sizes_and_layers(&self, rank: &Rank) -> (Vec<usize>, u32) {
        let world_size = rank.comm.world_size();
        let on_host = rank.comm.device().kind() == DeviceKind::Host;
        let time_sliced = rank.comm.sharing() == Sharing::TimeSliced;
        let reason = if on_host { "on the host device" } else { "under time slices" };

        let mut range = self.args.range.unwrap_or(DEFAULT_RANGE);
        if self.args.range.is_none() && (on_host || time_sliced) {
            range.max = if on_host && world_size > 4 { 2_560 } else { 25_600 };
            rank.note(format_args!(
                "sizes cut to {} elements {reason}: --range overrides",
                range.max
            ));
        }
        let mut sizes = range.sizes();
        // An execution plan needs a multiple of so many bytes. A count that suits the narrowest
        // type therefore suits the wider ones too.
        let narrowest = self.args.dtype.iter().min_by_key(|dtype| dtype.size());
        if let (None, Some(plan), Some(&dtype)) = (self.args.range, &self.plan, narrowest) {
            sizes.iter_mut().for_each(|count| *count = plan.fit_count(*count, dtype));
            sizes.dedup();
        }

        let mut layers = self.args.layers.unwrap_or(DEFAULT_LAYERS);
        if self.args.layers.is_none() && time_sliced {
            // Without MPS, processes that share a GPU take turns of about 2.2 ms, and each trip
            // between ranks waits for all of them. Fit the layers into 50 s.
            let trips = |strategy: &Strategy| {
                if *strategy == Strategy::Ring { 2 * world_size - 2 } else { 2 }
            };
            let of_plan = self.plan.as_ref().map_or(0, |plan| 3 + plan.needs().signals as usize);
            let trips = (self.args.strategy.iter().map(trips).sum::<usize>() + of_plan)
                * self.args.dtype.len();
            let slices = trips * sizes.len() * measure::RUNS_A_SIZE * world_size;
            let fitting = (50.0 / (2.2e-3 * slices as f64)) as u32;
            layers = fitting
                .clamp(2, DEFAULT_LAYERS)
                .max(self.args.inject.map_or(0, |fault| fault.layer));
            rank.note(format_args!("layers cut to {layers} {reason}: --layers overrides"));
        }
        (sizes, layers)
    }

    /// Each rank starts on a different engine, so that the ranks build in parallel.
    fn engines(
        &self,
        rank: &Rank,
        blueprints: &[Blueprint],
        version: TrtVersion,
    ) -> Result<Vec<SerializedEngine>> {
        let by_default = || environment::xdg_folder("XDG_CACHE_HOME", ".cache");
        let Some(folder) = self.args.engine_cache.clone().or_else(by_default) else {
            bail!(InvalidArgument, "there is no home folder: pass --engine-cache");
        };
        rank.note(format_args!(
            "engines are kept in {}; building one takes up to a minute",
            folder.display()
        ));
        let (card, stop) = (rank.comm.device().name(), rank.setting.stop.clone());
        let cache = EngineCache { folder, version, card, stop };
        let first = rank.comm.rank() % blueprints.len();
        let in_turn = blueprints[first..].iter().chain(&blueprints[..first]);
        let engines = in_turn.map(|blueprint| cache.get_or_build(blueprint, &self.creators));
        let mut engines = engines.collect::<Result<Vec<_>>>()?;
        engines.rotate_right(first);
        Ok(engines)
    }
}
