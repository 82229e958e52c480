//! Runs a command's body on every rank: as a launcher's rank, as threads, or as child processes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};

use super::output::Outcome;
use super::rank::{Rank, Setting};
use super::spawn;
use crate::bootstrap::{Launcher, Member};
use crate::comm::{Siblings, timeout_from_seconds};
use crate::error::{Result, bail, catch_panic, error};
use crate::{Communicator, Compression, Device, Options, Plan, Stream, Transport, UniqueId};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum DeviceChoice {
    /// A GPU if there is one, else the host device
    Auto,
    /// Rank r runs on GPU r, modulo the number of GPUs
    Cuda,
    /// CPU threads that run the same kernel source
    Host,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks")]
pub(super) struct JobArgs {
    /// How many to start [default: a launcher's, else one a GPU and at least 2]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// Where they run
    #[arg(long, value_enum, default_value = "auto")]
    device: DeviceChoice,
    /// Start them as threads of this process
    #[arg(long)]
    pub in_process: bool,
    /// Find the launcher's other ranks through MPI_COMM_WORLD (needs the `mpi` feature)
    #[arg(long, conflicts_with = "in_process")]
    mpi: bool,
    /// The deadline of any one wait for a peer [default: TRTAR_TIMEOUT, else 60]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub timeout: Option<Duration>,
    /// The most blocks that a call launches, at least 2 [default: TRTAR_MAX_BLOCKS, else no cap]
    #[arg(long, value_name = "N")]
    max_blocks: Option<usize>,
    /// How data moves: auto, p2p, shm or nccl [default: TRTAR_TRANSPORT, else auto]
    #[arg(long, value_name = "NAME")]
    transport: Option<Transport>,
    /// Fewer bytes in long calls: auto, off, lossless or int8 [default: TRTAR_COMPRESSION, else auto]
    #[arg(long, value_name = "NAME")]
    compression: Option<Compression>,
    /// Print one JSON object a measurement, and notes on stderr
    #[arg(long, help_heading = None)]
    pub json: bool,
}

impl JobArgs {
    pub fn check(&self) -> Result<()> {
        self.ranks.map(Member::check_world_size).transpose()?;
        if self.mpi && !cfg!(feature = "mpi") {
            bail!(
                InvalidArgument,
                "this build has no MPI: drop --mpi, or build with `--features mpi`"
            );
        }
        Ok(())
    }

    pub fn needs_gpu(&self) -> bool {
        self.device == DeviceChoice::Cuda
    }
}

pub(super) fn parse_seconds(text: &str) -> Result<Duration> {
    timeout_from_seconds(
        text.parse().map_err(|_| error!(InvalidArgument, "not a number of seconds"))?,
    )
}

/// What a rank does. It returns whether every result was right.
pub(super) trait Body: Fn(&Rank) -> Result<bool> + Sync {}
impl<F: Fn(&Rank) -> Result<bool> + Sync> Body for F {}

pub(super) struct Job {
    /// 0 on the host device.
    gpus: usize,
    world_size: usize,
    launcher: Option<Launcher>,
    in_process: bool,
    mpi: bool,
    setting: Setting,
}

impl Job {
    pub fn new(args: &JobArgs) -> Result<Self> {
        Self::for_plan(args, None)
    }

    /// An execution plan is for one rank count, which is then the default and the only one allowed.
    pub fn for_plan(args: &JobArgs, plan: Option<&Plan>) -> Result<Self> {
        args.check()?;
        let launcher = match Launcher::detect() {
            _ if args.in_process => None,
            // With --mpi the id is agreed over MPI, so faulty launcher variables do not matter.
            detected if args.mpi => detected.unwrap_or_default(),
            detected => detected?,
        };
        if let (Some(Launcher { name, member, .. }), Some(ranks)) = (&launcher, args.ranks)
            && member.world_size != ranks
        {
            bail!(
                InvalidArgument,
                "--ranks is {ranks}, but {name} started {}: drop --ranks",
                member.world_size
            );
        }
        let (gpus, fallback) = match args.device {
            DeviceChoice::Host => (0, None),
            DeviceChoice::Cuda => (Device::cuda_count()?, None),
            DeviceChoice::Auto => {
                Device::cuda_count().map_or_else(|why| (0, Some(why)), |gpus| (gpus, None))
            }
        };
        let launched = launcher.as_ref().map(|launcher| launcher.member.world_size);
        let world_size =
            launched.or(args.ranks).or(plan.map(Plan::world_size)).unwrap_or(gpus.clamp(2, 8));
        plan.iter().try_for_each(|plan| plan.check_world_size(world_size))?;

        let stop = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, stop.clone())
                .map_err(|cause| error!(System, "cannot handle signals: {cause}"))?;
        }
        let mut options = Options { abort_setup: Some(stop.clone()), ..Options::from_env()? };
        options.timeout = args.timeout.unwrap_or(options.timeout);
        options.max_blocks = args.max_blocks.or(options.max_blocks);
        options.transport = args.transport.unwrap_or(options.transport);
        options.compression = args.compression.unwrap_or(options.compression);
        options.check()?;
        let setting = Setting { options, stop, fallback, json: args.json };
        Ok(Self { gpus, world_size, launcher, in_process: args.in_process, mpi: args.mpi, setting })
    }

    pub fn options(&self) -> &Options {
        &self.setting.options
    }

    pub fn without_tuning_table(mut self) -> Self {
        self.setting.options.tuning_table = None;
        self
    }

    pub fn on_gpu(&self) -> bool {
        self.gpus > 0
    }

    pub fn run(&self, body: impl Body) -> Result<Outcome> {
        match &self.launcher {
            #[cfg(feature = "mpi")]
            _ if self.mpi => self.run_under_mpi(&body),
            Some(Launcher { member, .. }) if !self.mpi => {
                let stream = Stream::new(&self.device(member.rank)?)?;
                Ok(self.run_rank(*member, stream, &body, Communicator::from_env))
            }
            _ if self.in_process => self.run_threads(&body),
            _ => spawn::run_children(self.world_size, &self.setting),
        }
    }

    fn device(&self, rank: usize) -> Result<Device> {
        if self.on_gpu() { Device::cuda(rank % self.gpus) } else { Device::host() }
    }

    fn run_threads(&self, body: &impl Body) -> Result<Outcome> {
        let (id, siblings) = (UniqueId::new()?, &Siblings::default());
        let devices: Vec<_> =
            (0..self.world_size).map(|rank| self.device(rank)).collect::<Result<_>>()?;
        let streams: Vec<_> = devices.iter().map(Stream::new).collect::<Result<_>>()?;
        std::thread::scope(|scope| {
            let start = |(rank, stream)| {
                let member = Member { id, rank, world_size: self.world_size, launch: None };
                let join = move |device: &Device, options: &Options| {
                    siblings.join(device, member, options)
                };
                scope.spawn(move || self.run_rank(member, stream, body, join))
            };
            let threads: Vec<_> = streams.into_iter().enumerate().map(start).collect();
            let outcomes =
                threads.into_iter().map(|thread| thread.join().unwrap_or(Outcome::Failed));
            Ok(outcomes.max().unwrap_or(Outcome::Failed))
        })
    }

    #[cfg(feature = "mpi")]
    fn run_under_mpi(&self, body: &impl Body) -> Result<Outcome> {
        let universe =
            mpi::initialize().ok_or_else(|| error!(System, "MPI is already initialised"))?;
        // MPI_Finalize waits for every rank, so a failed one must skip it.
        let universe = std::mem::ManuallyDrop::new(universe);
        let world = universe.world();
        let member = crate::bootstrap::member_of(&world, &self.setting.options.limit()?)?;
        let stream = Stream::new(&self.device(member.rank)?)?;
        let join =
            |device: &Device, options: &Options| Communicator::from_mpi(device, &world, options);
        let outcome = self.run_rank(member, stream, body, join);
        if outcome == Outcome::Right {
            drop(std::mem::ManuallyDrop::into_inner(universe));
        }
        Ok(outcome)
    }

    fn run_rank(
        &self,
        member: Member,
        stream: Stream,
        body: &impl Body,
        join: impl FnOnce(&Device, &Options) -> Result<Communicator>,
    ) -> Outcome {
        let run = || {
            let comm = join(stream.device(), &self.setting.options)?;
            Rank::new(comm, stream, member, self.setting.clone())?.run(body)
        };
        match catch_panic(run) {
            Ok(true) => Outcome::Right,
            Ok(false) => Outcome::Failed,
            Err(error) => Outcome::report(&error.context(format!("rank {}", member.rank))),
        }
    }
}
