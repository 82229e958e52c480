//! Checks that a store from every rank reaches every other. Some systems report peer access and
//! then lose the writes, which would otherwise show as a timeout in the first call.

use crate::abi::{TRTAR_MAX_RANKS, trtar_group};
use crate::bootstrap::Mesh;
use crate::device::{Memory, Stream};
use crate::error::{Result, bail};
use crate::kernels::PROBE;
use crate::layout::Layout;
use crate::select::Grid;

pub(super) fn run(
    group: &trtar_group,
    own: &Memory,
    mesh: &mut Mesh,
    stream: &Stream,
) -> Result<()> {
    const STEP: &str = "testing the links";
    // SAFETY: the group's memory stays mapped until the stream has been waited for.
    let sent = unsafe { own.device().launch(PROBE.only(), Grid::SMALLEST, group, stream.raw()) };
    mesh.all_gather(STEP, sent.and_then(|()| stream.synchronize()))?;

    let mut probes = [0u32; TRTAR_MAX_RANKS as usize];
    // SAFETY: any bytes make a `u32`.
    let read = unsafe { own.read(Layout::PROBES, &mut probes, stream) };
    for (to, probes) in mesh.all_gather(STEP, read.map(|()| probes))?.iter().enumerate() {
        let arrived = |&from: &usize| probes[from] as usize == to + 1;
        if let Some(from) = (0..group.world_size as usize).find(|from| !arrived(from)) {
            bail!(
                Unavailable,
                "writes from rank {from} to rank {to} are lost, though peer access is reported: \
                 check the PCIe ACS and IOMMU settings"
            );
        }
    }
    Ok(())
}
