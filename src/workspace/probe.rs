//! Checks that every rank can write to every other and read from it. Some systems report peer access
//! and then lose one or the other. The probe waits for nobody, so it finds that at once, and can
//! name the pair.

use super::Workspace;
use crate::abi::TRTAR_MAX_RANKS;
use crate::bootstrap::Mesh;
use crate::device::Memory;
use crate::error::{Result, bail};
use crate::kernels::PROBE;
use crate::layout::Layout;
use crate::select::Grid;

pub(super) fn run(workspace: &Workspace, mesh: &mut Mesh) -> Result<()> {
    const STEP: &str = "testing the links";
    let (group, stream) = (workspace.group(), &workspace.stream);
    // SAFETY: the group's memory stays mapped until the stream has been waited for.
    let sent =
        unsafe { stream.device().launch(PROBE.only(), Grid::SMALLEST, &group, stream.raw()) };
    mesh.all_gather(STEP, sent.and_then(|()| stream.synchronize()))?;

    let words = |memory: &Memory, offset| {
        let mut words = [0u32; TRTAR_MAX_RANKS as usize];
        // SAFETY: any bytes make a `u32`.
        unsafe { memory.read(offset, &mut words, stream) }.map(|()| words)
    };
    let own = words(workspace.own(), Layout::PROBES)
        .and_then(|written| Ok((written, words(&workspace.state, Layout::PROBES_READ)?)));
    for (rank, (written, read)) in mesh.all_gather(STEP, own)?.into_iter().enumerate() {
        for peer in 0..workspace.peers.len() {
            let flaw = if written[peer] as usize != rank + 1 {
                format!("writes from rank {peer} to rank {rank} are lost")
            } else if read[peer] as usize != peer + 1 {
                format!("reads of rank {peer}'s memory by rank {rank} return {:#x}", read[peer])
            } else {
                continue;
            };
            bail!(Unavailable, "{flaw}: check the PCIe ACS and IOMMU settings");
        }
    }
    Ok(())
}
