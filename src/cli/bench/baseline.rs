//! NCCL as the baseline. It is called directly, without the checks and the watchdog that the `nccl`
//! strategy adds to each call.

use std::time::{Duration, Instant};

use crate::bootstrap::watching;
use crate::cli::rank::{HOST_WORK, Rank};
use crate::error::Result;
use crate::nccl::{Config, Library, Session};
use crate::workload::Implementation;

/// Every rank must call it. The communicator is a blocking one, as most of NCCL's users have: a
/// non-blocking one hands calls to a background thread, which would count in the times.
pub(super) fn join(library: &'static Library, rank: &Rank) -> Result<Session> {
    rank.note(format_args!("NCCL {}", library.version()));
    let own = rank.comm.rank();
    let ids = rank.gather(if own == 0 { library.new_id()? } else { Vec::new() })?;
    let join = || Session::join(library, &ids[0], own, ids.len(), Config::BLOCKING);
    when_late(rank.setting.options.timeout.saturating_add(HOST_WORK), give_up, join)
}

/// NCCL's kernels have no deadline, so this aborts them if `body` takes too long.
pub(super) fn within<T>(by: Implementation, limit: Duration, body: impl FnOnce() -> T) -> T {
    let Implementation::Nccl(session) = by else { return body() };
    when_late(limit.saturating_add(HOST_WORK), give_up, || {
        when_late(limit, || session.abort(), body)
    })
}

/// A blocking communicator that is stuck on the host cannot be aborted, so only an exit ends it.
fn give_up() {
    eprintln!("error: NCCL did not answer within the timeout: NCCL_DEBUG=INFO says why");
    std::process::exit(1);
}

fn when_late<T>(limit: Duration, act: impl Fn() + Send, body: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    watching(move || (start.elapsed() > limit).then(&act).unwrap_or(()), body)
}
