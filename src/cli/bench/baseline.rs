//! NCCL as the baseline: bare, with none of what the `nccl` strategy adds to each call.

use std::time::{Duration, Instant};

use crate::bootstrap::watching;
use crate::cli::rank::Rank;
use crate::error::Result;
use crate::nccl::{Library, Session};

/// Collective.
pub(super) fn join(library: &'static Library, rank: &mut Rank) -> Result<Session> {
    rank.note(format_args!("NCCL {}", library.version()));
    let own = rank.comm.rank();
    let ids = rank.gather(if own == 0 { library.new_id()? } else { Vec::new() })?;
    Session::join(library, &ids[0], own, ids.len())
}

/// NCCL's kernels have no deadline, so this aborts them if `body` takes too long.
pub(super) fn within<T>(session: &Session, limit: Duration, body: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let abort_if_late = || {
        if start.elapsed() > limit {
            session.abort();
        }
    };
    watching(abort_if_late, body)
}
