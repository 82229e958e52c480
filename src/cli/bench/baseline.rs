//! NCCL as the baseline. It is called directly, without the checks and the watchdog that the `nccl`
//! strategy adds to each call.

use std::time::{Duration, Instant};

use crate::bootstrap::watching;
use crate::cli::rank::Rank;
use crate::error::Result;
use crate::nccl::{Config, Library, Session};
use crate::workload::Implementation;

/// Every rank must call it. The communicator is a blocking one, as most of NCCL's users have: a
/// non-blocking one hands calls to a background thread, which would count in the times.
pub(super) fn join(library: &'static Library, rank: &Rank) -> Result<Session> {
    rank.note(format_args!("NCCL {}", library.version()));
    let own = rank.comm.rank();
    let ids = rank.gather(if own == 0 { library.new_id()? } else { Vec::new() })?;
    Session::join(library, &ids[0], own, ids.len(), Config::BLOCKING)
}

/// NCCL's kernels have no deadline, so this aborts them if `body` takes too long.
pub(super) fn within<T>(by: Implementation, limit: Duration, body: impl FnOnce() -> T) -> T {
    let Implementation::Nccl(session) = by else { return body() };
    let start = Instant::now();
    let abort_if_late = || {
        if start.elapsed() > limit {
            session.abort();
        }
    };
    watching(abort_if_late, body)
}
