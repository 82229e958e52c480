//! Agreeing on an id over an MPI communicator.

use mpi::request::StaticScope;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::limit::{Limit, RunningClock};
use super::member::Member;
use crate::error::{Result, error};

pub(crate) fn member_of(mpi: &impl Communicator, limit: &Limit) -> Result<Member> {
    Member::through(mpi.rank() as usize, mpi.size() as usize, |own, all| {
        // MPI cannot cancel a collective, and may still use the buffers after a timeout. So they
        // are leaked.
        let own: &[u8] = own.to_vec().leak();
        let gathered = all.to_vec().leak();
        let mut request = mpi.immediate_all_gather_into(StaticScope, own, gathered);
        let mut waited = RunningClock::start();
        loop {
            request = match request.test_with_data() {
                Ok((_, gathered)) => {
                    all.copy_from_slice(gathered);
                    return Ok(());
                }
                Err(pending) => pending,
            };
            match limit.pause(&mut waited) {
                Ok(true) => {}
                outcome => {
                    std::mem::forget(request);
                    outcome?;
                    let timeout = limit.timeout;
                    return Err(error!(Timeout, "not every MPI rank joined within {timeout:?}"));
                }
            }
        }
    })
}
