//! A communicator's settings.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::bootstrap::Limit;
use crate::compression::Compression;
use crate::environment::{self, flag, number, text};
use crate::error::{Error, Result, bail, error};
use crate::transport::Transport;

/// The group that a plugin looks for unless told otherwise.
pub const DEFAULT_GROUP: &str = "tp";

/// A communicator's settings. Start from [`Options::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Names the group in errors, and tells apart groups made from one launcher's variables.
    pub name: String,
    /// How long any one wait for a peer may last, in set-up or in a call. 60 seconds by default.
    pub timeout: Duration,
    /// How data moves between ranks, the same on all of them. [`Transport::Auto`] by default.
    pub transport: Transport,
    /// Whether long calls send fewer bytes, the same on all ranks. [`Compression::Auto`] by default.
    pub compression: Compression,
    /// The memory that each rank shares, on its GPU or under shm on the host. The same on all ranks.
    /// Larger tensors stream through it. 64 MiB by default.
    pub workspace_bytes: usize,
    /// Lets `auto` choose the ring, which rounds at every hop, or NCCL where the tuning table says
    /// so, lets a group that our kernels cannot serve use NCCL, and permits [`Compression::Int8`]. The
    /// same on all ranks. Off by default.
    pub allow_inexact: bool,
    /// The most blocks that a call launches, to leave room for kernels on other streams. At least 2,
    /// and the same on all ranks. An execution plan that needs more is refused. No cap by default.
    pub max_blocks: Option<usize>,
    /// The table that `trt-allreduce tune` saved, which only rank 0 reads. By default
    /// `TRTAR_TUNING`, else `~/.config/trt-allreduce/tuning.json`. A missing file gives the default
    /// thresholds, with a warning unless it is the latter.
    pub tuning_table: Option<PathBuf>,
    /// Setting this flag ends set-up early. After set-up, use
    /// [`Communicator::abort`](crate::Communicator::abort).
    pub abort_setup: Option<Arc<AtomicBool>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            name: DEFAULT_GROUP.into(),
            timeout: Duration::from_secs(60),
            transport: Transport::Auto,
            compression: Compression::Auto,
            workspace_bytes: 64 << 20,
            allow_inexact: false,
            max_blocks: None,
            tuning_table: default_table_path(),
            abort_setup: None,
        }
    }
}

impl Options {
    /// The defaults, changed by `TRTAR_TIMEOUT` (seconds), `TRTAR_TRANSPORT`, `TRTAR_COMPRESSION`,
    /// `TRTAR_WORKSPACE_MIB`, `TRTAR_ALLOW_INEXACT` (1, true, yes or on) and `TRTAR_MAX_BLOCKS`.
    pub fn from_env() -> Result<Self> {
        let mut options = Self::default();
        if let Some(seconds) = number("TRTAR_TIMEOUT")? {
            options.timeout =
                timeout_from_seconds(seconds).map_err(|e| e.context("TRTAR_TIMEOUT"))?;
        }
        if let Some(mebibytes) = number::<usize>("TRTAR_WORKSPACE_MIB")? {
            options.workspace_bytes = mebibytes.saturating_mul(1 << 20);
        }
        if let Some(name) = text("TRTAR_TRANSPORT")? {
            options.transport = name.parse().map_err(|e: Error| e.context("TRTAR_TRANSPORT"))?;
        }
        if let Some(name) = text("TRTAR_COMPRESSION")? {
            options.compression =
                name.parse().map_err(|e: Error| e.context("TRTAR_COMPRESSION"))?;
        }
        options.allow_inexact = flag("TRTAR_ALLOW_INEXACT")?.unwrap_or(false);
        options.max_blocks = number("TRTAR_MAX_BLOCKS")?;
        Ok(options)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.compression == Compression::Int8 && !self.allow_inexact {
            bail!(
                InvalidArgument,
                "the compression int8 rounds what it sends: set the option allow_inexact \
                 (TRTAR_ALLOW_INEXACT=1), or use lossless"
            );
        }
        if let Some(blocks @ ..2) = self.max_blocks {
            bail!(
                InvalidArgument,
                "max_blocks (TRTAR_MAX_BLOCKS) is {blocks}, but a call needs at least 2 blocks: one \
                 checks the headers, and the others move the data"
            );
        }
        Ok(())
    }

    pub(crate) fn limit(&self) -> Result<Limit> {
        if self.timeout.is_zero() {
            bail!(InvalidArgument, "the timeout must be more than zero");
        }
        Ok(Limit { timeout: self.timeout, aborts: self.abort_setup.iter().cloned().collect() })
    }
}

pub(crate) fn timeout_from_seconds(seconds: f64) -> Result<Duration> {
    let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| {
        error!(
            InvalidArgument,
            "a timeout of {seconds} is not a positive, finite number of seconds"
        )
    })
}

pub(super) fn configured_table_path() -> Option<PathBuf> {
    Some(environment::xdg_folder("XDG_CONFIG_HOME", ".config")?.join("tuning.json"))
}

/// `TRTAR_TUNING`, else a file in the user's configuration folder.
fn default_table_path() -> Option<PathBuf> {
    environment::path("TRTAR_TUNING").or_else(configured_table_path)
}
