//! What a command has on each rank: a communicator, a stream, a side channel, and printing.

use std::cell::RefCell;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::output;
use crate::bootstrap::{Limit, Member, Mesh, watching};
use crate::error::{Error, Result};
use crate::workload::Work;
use crate::workspace::Sharing;
use crate::{Communicator, DeviceKind, Options, Stream, Transport};

/// Added to the side channel's timeout. Ranks drift apart while they load engines and check results,
/// by more than the timeout of one call.
pub(super) const HOST_WORK: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct Setting {
    pub options: Options,
    /// Set by SIGINT and SIGTERM.
    pub stop: Arc<AtomicBool>,
    /// Why `--device auto` chose the host device.
    pub fallback: Option<Error>,
    pub json: bool,
}

pub(super) struct Rank {
    pub comm: Communicator,
    pub stream: Stream,
    pub setting: Setting,
    /// Hidden until [`Self::show_progress`]. Printing clears it first, and draws it again after.
    pub progress: ProgressBar,
    mesh: RefCell<Mesh>,
}

impl Rank {
    pub fn new(
        comm: Communicator,
        stream: Stream,
        member: Member,
        setting: Setting,
    ) -> Result<Self> {
        let timeout = setting.options.timeout.saturating_add(HOST_WORK);
        let limit = Limit { timeout, aborts: vec![setting.stop.clone()] };
        let mesh = Mesh::join(member.in_group("the command's side channel"), limit)?;
        Ok(Self { comm, stream, setting, progress: ProgressBar::hidden(), mesh: mesh.into() })
    }

    /// Collective: the same rank in a second group, which has that transport. It keeps the stream,
    /// since one that is made later might share a hardware queue with another rank's.
    pub fn through(&self, transport: Transport) -> Result<Self> {
        let member = self.mesh.borrow().member().in_group(&transport.to_string());
        let mut setting = self.setting.clone();
        setting.options.transport = transport;
        let comm = Communicator::join(self.comm.device(), member, &setting.options)?;
        Self::new(comm, self.stream.share(), member, setting)
    }

    /// Runs `body` with the rank's context current, turning a signal into an abort.
    pub fn run<T>(self, body: impl Fn(&Self) -> Result<T>) -> Result<T> {
        self.introduce();
        let (comm, stop) = (&self.comm, &self.setting.stop);
        let abort_on_signal = || {
            if stop.load(Ordering::Relaxed) {
                comm.abort();
            }
        };
        let outcome = watching(abort_on_signal, || comm.device().while_current(|| body(&self)));
        outcome.inspect_err(|error| {
            self.mesh.borrow_mut().report(error);
            self.comm.abort();
        })
    }

    fn introduce(&self) {
        let device = self.comm.device();
        let sharing = match self.comm.sharing() {
            Sharing::Dedicated => "a GPU each",
            Sharing::Concurrent if self.comm.transport() == Transport::Shm => {
                "sharing a GPU and its link"
            }
            Sharing::Concurrent => "sharing a GPU: no link is timed",
            Sharing::TimeSliced => "sharing a GPU in time slices: start MPS for meaningful times",
        };
        let place = match (device.kind(), self.setting.fallback.as_ref().map(Error::to_string)) {
            (DeviceKind::Host, None) => "the host device (CPU threads)".into(),
            (DeviceKind::Host, Some(why)) => {
                let cause = why.split(':').next().unwrap_or_default();
                format!("the host device (CPU threads), as {cause}")
            }
            _ => format!("{}, {sharing}", device.name()),
        };
        let ranks = self.comm.world_size();
        self.note(format_args!("{ranks} rank{} on {place}", if ranks == 1 { "" } else { "s" }));
        match self.comm.transport() {
            Transport::Shm => self.note("data goes through host memory (shm)"),
            Transport::Nccl => self.note("every call is handed to NCCL"),
            _ => {}
        }
    }

    /// Every rank's value, in rank order.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        self.mesh.borrow_mut().all_gather("keeping step", Ok(own))
    }

    /// This rank's outcome, unless another rank's is a failure. Every rank must call it.
    pub fn all_succeed<T>(&self, own: Result<T>) -> Result<T> {
        let shared = own.as_ref().map(drop).map_err(Clone::clone);
        self.mesh.borrow_mut().all_gather("keeping step", shared).and(own)
    }

    /// Waits for every rank's stream. Call it before allocating or freeing: those wait for the whole
    /// GPU, and would deadlock with a kernel of another rank of this process that waits for ours.
    pub fn barrier(&self) -> Result<()> {
        self.comm.synchronize(&self.stream)?;
        self.gather(()).map(drop)
    }

    pub fn run_between_barriers(&self, work: &Work) -> Result<()> {
        self.barrier().and_then(|()| work.enqueue()).and_then(|()| self.barrier())
    }

    /// Rank 0 draws it on stderr, and only on a terminal.
    pub fn show_progress(&self, sizes: usize) {
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} sizes, {elapsed}");
        if let (0, Ok(style)) = (self.comm.rank(), style) {
            self.progress.set_style(style);
            self.progress.reset_elapsed();
            self.progress.set_draw_target(ProgressDrawTarget::stderr());
            self.progress.set_length(sizes as u64);
        }
    }

    /// A remark from rank 0. It goes to stderr if the output is JSON.
    pub fn note(&self, text: impl Display) {
        let print = if self.setting.json { output::complain } else { output::say };
        if self.comm.rank() == 0 {
            self.progress.suspend(|| print(format!("# {text}")));
        }
    }

    /// A line of the table, from rank 0, unless the output is JSON.
    pub fn row(&self, text: impl Display) {
        if self.comm.rank() == 0 && !self.setting.json {
            self.progress.suspend(|| output::say(text));
        }
    }

    /// A measurement, from rank 0, if the output is JSON.
    pub fn record(&self, mut fields: serde_json::Value) {
        if self.comm.rank() == 0 && self.setting.json {
            fields["ranks"] = self.comm.world_size().into();
            fields["device"] = self.comm.device().kind().to_string().into();
            fields["transport"] = self.comm.transport().to_string().into();
            fields["card"] = self.comm.device().name().into();
            fields["shared_gpu"] = (self.comm.sharing() != Sharing::Dedicated).into();
            self.progress.suspend(|| output::say(fields));
        }
    }
}
