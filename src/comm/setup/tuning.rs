//! Finds the transport and the thresholds that a group's `auto` uses: rank 0's tuning table, else the defaults.

use std::io::Read;
use std::path::Path;

use crate::bootstrap::Mesh;
use crate::comm::options::configured_table_path;
use crate::device::Device;
use crate::error::{Result, error};
use crate::log::log;
use crate::select::{Entry, Link, Table, Thresholds};
use crate::transport::Transport;

/// A file that is not there is an empty table.
pub(crate) fn read_table(path: &Path) -> Result<Table> {
    let mut bytes = Vec::new();
    let limit = Table::MAX_BYTES as u64 + 1;
    let table =
        match std::fs::File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
            Ok(_) => Table::parse(&bytes),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(Table::default()),
            Err(cause) => Err(error!(System, "{cause}")),
        };
    table.map_err(|cause| {
        cause.context(format!("mend or delete the tuning table {}", path.display()))
    })
}

/// The entries of rank 0's table for this group: for its GPUs' link, and for host memory.
pub(in crate::comm) struct Tuning {
    world_size: u32,
    entries: Vec<Entry>,
}

impl Tuning {
    /// Collective.
    pub fn agree(
        device: &Device,
        link: Link,
        table: Option<&Path>,
        mesh: &mut Mesh,
    ) -> Result<Self> {
        let (card, world_size) = (device.name(), mesh.member().world_size as u32);
        let find = |path: &Path| {
            let table = read_table(path)?;
            if !path.exists() && Some(path) != configured_table_path().as_deref() {
                log!(
                    WARN,
                    "the tuning table {} does not exist, so the defaults hold",
                    path.display()
                );
            }
            let found = [link, Link::Host].map(|link| table.find(card, link, world_size).cloned());
            if found == [None, None] && table != Table::default() {
                log!(
                    WARN,
                    "{} has no entry for {world_size} ranks on {card:?} ({link:?}), so the defaults \
                     hold: `trt-allreduce tune` adds one",
                    path.display()
                );
            }
            Ok(found.into_iter().flatten().collect())
        };
        let path = table.filter(|_| mesh.member().rank == 0);
        let own = path.map_or(Ok(Vec::new()), find);
        Ok(Self {
            world_size,
            entries: mesh.all_gather("reading the tuning table", own)?.swap_remove(0),
        })
    }

    pub fn prefers_shm(&self) -> bool {
        self.entries.iter().any(|entry| entry.transport == Some(Transport::Shm))
    }

    pub fn thresholds(&self, link: Link) -> Thresholds {
        let tuned = self.entries.iter().find(|entry| entry.link == link).map(|it| it.thresholds);
        let defaults = Thresholds::default_for(link, self.world_size);
        let mut thresholds = tuned.unwrap_or(defaults);
        // Tables from before the codec say nothing of it.
        thresholds.lossless_above = thresholds.lossless_above.or(defaults.lossless_above);
        log!(DEBUG, "{link:?} link, tuned: {}, {thresholds:?}", tuned.is_some());
        thresholds
    }
}
