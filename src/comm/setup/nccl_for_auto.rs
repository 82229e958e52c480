//! The sizes that `auto` hands to NCCL in a group that has our kernels. NCCL can sum in an NVLink
//! switch, which sends fewer bytes than any exact sum, so `tune` may find it faster for long calls.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use crate::bootstrap::{Limit, Mesh};
use crate::comm::launch::nccl_fallback::{NcclFallback, WARM_UP_COUNTS_FOR_AUTO};
use crate::comm::{Communicator, Inner};
use crate::error::{Error, Result, lock};
use crate::log::log;
use crate::operation::{Description, Operation};
use crate::select::Thresholds;

impl Communicator {
    /// Collective, for `tune`, whose group has no table that would have started NCCL. Gives the
    /// reason if it cannot be started.
    pub(crate) fn start_nccl_for_auto(&self) -> Result<Option<Error>> {
        let inner = self.0.get()?;
        let start = |mesh| inner.start_nccl_for_auto(mesh, &inner.limit());
        inner.mesh.as_ref().map_or(Ok(None), start)
    }
}

impl Inner {
    /// Collective. Starting NCCL allocates and waits for every rank, which `enqueue` must not, so a
    /// group whose table has sizes for NCCL starts it at set-up.
    pub(in crate::comm) fn start_nccl_if_tuned(&self, limit: &Limit) -> Result<()> {
        let (Some(kernels), Some(mesh)) = (&self.kernels, &self.mesh) else { return Ok(()) };
        if let Some(bytes) = kernels.thresholds.nccl_above
            && self.options.allow_inexact
            && self.member.world_size > 1
            && let Some(why) = self.start_nccl_for_auto(mesh, limit)?
            && self.member.rank == 0
        {
            log!(
                WARN,
                "the tuning table gives all-reduces above {bytes} bytes to NCCL, but group {:?} \
                 keeps them on its own kernels: {why}",
                self.options.name
            );
        }
        Ok(())
    }

    /// Collective. If NCCL does not start on some rank, all get the reason, and go on without it.
    fn start_nccl_for_auto(&self, mesh: &Mutex<Mesh>, limit: &Limit) -> Result<Option<Error>> {
        let started = self.start_nccl("NCCL for auto", limit, WARM_UP_COUNTS_FOR_AUTO);
        limit.check_aborts()?;
        let own = started.as_ref().err().cloned();
        let failures = lock(mesh).all_gather("starting NCCL", Ok(own))?;
        if let Some(why) = failures.into_iter().flatten().next() {
            return Ok(Some(why));
        }
        self.fallback
            .get_or_init(|| started.inspect(|nccl| nccl.fail_together_with(&self.kernels)));
        self.auto_has_nccl.store(true, Ordering::Release);
        Ok(None)
    }

    /// NCCL, if `auto` hands it this call. That depends only on what all ranks agree on. `tune` times
    /// only the plain all-reduce, so the fused norm and the exchanges stay on our kernels.
    pub(in crate::comm) fn nccl_for_auto(
        &self,
        call: &Description,
        thresholds: &Thresholds,
    ) -> Option<&NcclFallback> {
        let (rows, row_bytes) = call.rows_and_bytes();
        let is_handed = call.operation == Operation::AllReduce
            && thresholds.goes_to_nccl(call.strategy, (rows * row_bytes) as u64)
            && thresholds.codec(call, self.member.world_size as u32).is_none()
            && self.auto_has_nccl.load(Ordering::Acquire);
        self.fallback.get().filter(|_| is_handed)?.as_ref().ok()
    }
}

#[cfg(test)]
mod tests {
    use crate::{AllReduce, Buffer, Call, Communicator, DType, Device, ErrorKind, Options, Stream};

    /// The host device has no NCCL, but it runs the kernel that precedes each of NCCL's calls.
    #[test]
    fn the_header_check_passes_equal_calls_and_fails_against_a_call_that_our_kernels_take() {
        let devices = [(); 2].map(|()| Device::host().unwrap());
        let options =
            Options { workspace_bytes: 1 << 20, tuning_table: None, ..Options::default() };
        let comms = Communicator::new_all(&devices, &options).unwrap();
        let streams = devices.each_ref().map(|device| Stream::new(device).unwrap());
        let check_header = |rank: usize| {
            let call = Call::from(AllReduce::new(1 << 30, DType::Float32)).description;
            let kernels = comms[rank].0.kernels.as_ref().unwrap();
            // SAFETY: the stream is this rank's.
            unsafe { kernels.launch_header_check(&call, streams[rank].raw()) }.unwrap();
        };
        (0..2).for_each(check_header);
        (0..2).for_each(|rank| comms[rank].synchronize(&streams[rank]).unwrap());

        let mut short = Buffer::from_slice(&[1f32; 100], &streams[1]).unwrap();
        comms[1]
            .run_in_place(AllReduce::new(100, DType::Float32), &mut short, &streams[1])
            .unwrap();
        check_header(0);
        for (comm, stream) in comms.iter().zip(&streams) {
            assert_eq!(comm.synchronize(stream).unwrap_err().kind(), ErrorKind::Mismatch);
        }
    }
}
