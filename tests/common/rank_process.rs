//! A rank in a child process, which reads orders from stdin and writes replies to stdout.
//!
//! The child is the test program running the current test again, and `run_on` diverts it to
//! `serve`. So only a test that starts in `run_on`, as those of `on_both_devices!` do, can have
//! one.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use trt_allreduce::{
    AllReduceNorm, DType, Device, DeviceKind, Error, Exchange, Norm, Options, Pattern, Result,
    Strategy, Stream, Transport, UniqueId, f16,
};

use super::call_sequence::{CallSequence, make_integers};
use super::group::*;
use super::test_case::{Call, Placement, TestCase};
use super::user_kernel::UserKernel;

const VARIABLE: &str = "TRTAR_TEST_RANK_PROCESS";
/// Sets a reply apart from the harness's own output.
const MARK: &str = "reply: ";

/// What a rank needs to join a group. `seconds` is its deadline.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    id: String,
    rank: usize,
    world_size: usize,
    seconds: f64,
    transport: Transport,
    tuning_table: Option<PathBuf>,
}

impl Place {
    pub fn new(id: UniqueId, rank: usize, world_size: usize, seconds: f64) -> Self {
        let transport = TRANSPORT.get();
        Self { id: id.to_string(), rank, world_size, seconds, transport, tuning_table: None }
    }

    /// With this table, and the default workspace that its thresholds assume.
    pub fn tuned(self, table: &Path) -> Self {
        Self { tuning_table: Some(table.into()), ..self }
    }

    pub fn join(&self, device: &Device) -> Result<Rank> {
        let mut options = within(self.seconds);
        options.transport = self.transport;
        options.allow_inexact = Options::from_env()?.allow_inexact;
        if let Some(table) = &self.tuning_table {
            options.tuning_table = Some(table.clone());
            options.workspace_bytes = Options::default().workspace_bytes;
        }
        Rank::join(device, self.id.parse()?, self.rank, self.world_size, &options)
            .inspect(|rank| assert_no_fallback(&rank.comm, &options))
    }
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Join(Place),
    /// Runs and checks `short_sequence` with this seed.
    Reduce(u64),
    /// The same, as a captured graph.
    Replay(u64),
    ReduceThroughNccl(u64),
    /// Runs the fused norm and each exchange with the strategy `nccl`.
    OtherCollectives,
    /// Whether `auto` gives the exact sum of so many float16.
    IsExact {
        count: usize,
        integers: bool,
        in_graph: bool,
    },
    /// How many calls have run.
    Calls,
    UsesNccl,
    Drop,
    /// Repeats every `Phase` in turn, and announces each, until one fails.
    Cycle(Place),
    /// Fills most of the GPU with kernels of 50 ms, until the process is killed.
    OccupyGpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    SetUp,
    Calls,
    Replays,
    Teardown,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Is(bool),
    Count(u64),
    Entered(Phase),
    /// The error, and the time from the start of the order or phase that failed.
    Failed(Error, Duration),
}

pub struct RankProcess {
    child: Child,
    replies: mpsc::Receiver<Reply>,
}

/// The command that runs the current test again.
pub fn this_test() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        "--exact",
        std::thread::current().name().unwrap(),
        "--include-ignored",
        "--nocapture",
    ]);
    command
}

impl RankProcess {
    /// Starts `count` processes, and returns once each has opened its device.
    pub fn start(count: usize) -> Vec<Self> {
        Self::start_with(count, |_, command| command)
    }

    pub fn start_with(count: usize, adapt: impl Fn(usize, Command) -> Command) -> Vec<Self> {
        let start = |number: usize| {
            let mut command = adapt(number, this_test());
            command.env(VARIABLE, number.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut child = command.spawn().unwrap();
            let (lines, (sender, replies)) =
                (BufReader::new(child.stdout.take().unwrap()).lines(), mpsc::channel());
            let parse = |line: String| serde_json::from_str(line.split_once(MARK)?.1).ok();
            std::thread::spawn(move || {
                lines
                    .map_while(Result::ok)
                    .filter_map(parse)
                    .try_for_each(|reply| sender.send(reply))
            });
            Self { child, replies }
        };
        let processes: Vec<_> = (0..count).map(start).collect();
        processes.iter().for_each(Self::done);
        processes
    }

    pub fn order(&self, order: Order) -> &Self {
        let mut pipe = self.child.stdin.as_ref().unwrap();
        writeln!(pipe, "{}", serde_json::to_string(&order).unwrap()).unwrap();
        self
    }

    #[track_caller]
    pub fn reply(&self) -> Reply {
        self.replies.recv_timeout(Duration::from_secs(60)).expect("the process has died or hangs")
    }

    #[track_caller]
    pub fn done(&self) {
        assert_eq!(self.reply(), Reply::Done);
    }

    #[track_caller]
    pub fn failure(&self) -> (Error, Duration) {
        loop {
            match self.reply() {
                Reply::Failed(error, after) => return (error, after),
                reply => assert_ne!(reply, Reply::Done),
            }
        }
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

/// What a rank process runs for `Order::Reduce`, and in each phase of a cycle that makes calls.
pub fn short_sequence(world_size: usize, seed: u64) -> CallSequence<f16> {
    let calls = [8, 4104].into_iter().flat_map(|count| CHOSEN.map(|strategy| (count, strategy)));
    CallSequence::new(calls.chain([(410_000, Strategy::TwoShot)]), world_size, seed)
}

pub fn reduce_once(rank: &Rank, seed: u64) -> Result<()> {
    play_once(rank, &short_sequence(rank.comm.world_size(), seed))
}

fn play_once(rank: &Rank, sequence: &CallSequence<f16>) -> Result<()> {
    let loaded = sequence.load(rank);
    sequence.play(rank, &loaded).and_then(|()| sequence.check(rank, &loaded))
}

fn replay_once(rank: &Rank, seed: u64) -> Result<()> {
    let sequence = short_sequence(rank.comm.world_size(), seed);
    let loaded = sequence.load(rank);
    let graph = rank.stream.capture(|| sequence.play(rank, &loaded))?;
    // SAFETY: the buffers and the communicator live.
    unsafe { graph.launch(&rank.stream) }.and_then(|()| sequence.check(rank, &loaded))
}

fn is_exact(rank: &Rank, count: usize, integers: bool, in_graph: bool) -> Result<bool> {
    let Rank { comm, stream } = rank;
    let mut inputs = random_inputs::<f16>(comm.world_size(), count, 1);
    if integers {
        inputs.iter_mut().for_each(|input| make_integers(input));
    }
    let mut tensor = rank.buffer(&inputs[comm.rank()]);
    let mut sum = || comm.all_reduce_in_place(&mut tensor, Strategy::Auto, stream);
    let graph = in_graph.then(|| stream.capture(&mut sum)).transpose()?;
    // SAFETY: the buffer and the communicator live.
    graph.as_ref().map_or_else(sum, |graph| unsafe { graph.launch(stream) })?;
    comm.synchronize(stream)?;
    Ok(tensor.to_vec(stream)? == exact_sum(&inputs))
}

/// The norm needs one of our kernels after NCCL's sum. The fake driver runs no kernel, so there
/// only the exchanges are checked.
fn other_collectives(rank: &Rank, runs_kernels: bool) -> Result<()> {
    let exchanges = Pattern::ALL.iter().flat_map(|&pattern| {
        let dtype = (pattern == Pattern::ReduceScatter).then_some(DType::Float16);
        [1, 3].map(|rows| {
            Call::Exchange(Exchange::new(pattern, 101, dtype).rows(rows).strategy(Strategy::Nccl))
        })
    });
    let call = AllReduceNorm::new(Norm::Rms, 5, 576, DType::Float16).strategy(Strategy::Nccl);
    exchanges.chain(runs_kernels.then_some(Call::Norm { call, biased: true })).try_for_each(
        |call| {
            let placement = |rank| Placement { in_place: rank % 2 == 1, ..Placement::default() };
            let case = TestCase::new(call, rank.comm.world_size(), 1, placement);
            let memory = case.load(rank);
            case.enqueue(rank, &memory).and_then(|()| case.check(rank, &memory))
        },
    )
}

pub(super) fn is_this_process() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

pub(super) fn serve(kind: DeviceKind) {
    let number = std::env::var(VARIABLE).unwrap().parse().unwrap();
    // A `host::` test that loads the fake driver wants its GPUs, which run no kernels.
    let real = kind;
    let kind = if std::env::var_os("FAKE_DRIVER_FLAW").is_some() { DeviceKind::Cuda } else { kind };
    let (device, mut joined) = (device(kind, number), None);
    say(Reply::Done);
    for line in std::io::stdin().lines() {
        let mut since = Instant::now();
        let outcome = match serde_json::from_str(&line.unwrap()).unwrap() {
            Order::Join(place) => place.join(&device).map(|rank| joined = Some(rank)),
            Order::Reduce(seed) => reduce_once(joined.as_ref().unwrap(), seed),
            Order::Replay(seed) => replay_once(joined.as_ref().unwrap(), seed),
            Order::ReduceThroughNccl(seed) => {
                let sequence = CallSequence::<f16>::new([(4104, Strategy::Nccl); 3], 2, seed);
                play_once(joined.as_ref().unwrap(), &sequence)
            }
            Order::OtherCollectives => other_collectives(joined.as_ref().unwrap(), kind == real),
            Order::IsExact { count, integers, in_graph } => {
                let exact = is_exact(joined.as_ref().unwrap(), count, integers, in_graph);
                say(exact.map_or_else(|error| Reply::Failed(error, since.elapsed()), Reply::Is));
                continue;
            }
            Order::Calls => {
                let Rank { comm, stream } = joined.as_ref().unwrap();
                say(Reply::Count(comm.call_counts(stream).unwrap().total));
                continue;
            }
            Order::UsesNccl => {
                say(Reply::Is(joined.as_ref().is_some_and(|rank| rank.comm.uses_nccl())));
                continue;
            }
            Order::Drop => {
                joined = None;
                Ok(())
            }
            Order::Cycle(place) => cycle(&place, &device, &mut joined, &mut since),
            Order::OccupyGpu => occupy_gpu(&device, gpu_of(number)),
        };
        say(outcome.map_or_else(|error| Reply::Failed(error, since.elapsed()), |()| Reply::Done));
    }
}

fn say(reply: Reply) {
    println!("{MARK}{}", serde_json::to_string(&reply).unwrap());
}

fn cycle(
    place: &Place,
    device: &Device,
    joined: &mut Option<Rank>,
    since: &mut Instant,
) -> Result<()> {
    let sequence = short_sequence(place.world_size, 1);
    let mut enter = |phase| {
        say(Reply::Entered(phase));
        *since = Instant::now();
    };
    loop {
        enter(Phase::SetUp);
        let rank = joined.insert(place.join(device)?);
        let mut loaded = sequence.load(rank);
        let graph = rank.stream.capture(|| sequence.play(rank, &loaded))?;
        for phase in [Phase::Calls, Phase::Replays] {
            sequence.reset_output(rank, &mut loaded);
            enter(phase);
            match phase {
                Phase::Calls => sequence.play(rank, &loaded)?,
                // SAFETY: the buffers and the communicator live.
                _ => unsafe { graph.launch(&rank.stream) }?,
            }
            sequence.check(rank, &loaded)?;
        }
        drop((graph, loaded));
        enter(Phase::Teardown);
        *joined = None;
    }
}

fn occupy_gpu(device: &Device, gpu: usize) -> Result<()> {
    let (kernel, stream) = (UserKernel::load(gpu), Stream::new(device)?);
    kernel.occupy_gpu(Duration::from_millis(50), &stream);
    say(Reply::Done);
    loop {
        kernel.occupy_gpu(Duration::from_millis(50), &stream);
        stream.synchronize()?;
    }
}
