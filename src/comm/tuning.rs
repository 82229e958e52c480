//! Finds the thresholds that a group's `auto` uses: rank 0's tuning table, else the defaults.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::environment;
use crate::error::{Result, error};
use crate::log::log;
use crate::select::{Link, Table, Thresholds};
use crate::workspace::Workspace;

fn configured_table_path() -> Option<PathBuf> {
    Some(environment::xdg_folder("XDG_CONFIG_HOME", ".config")?.join("tuning.json"))
}

/// `TRTAR_TUNING`, else a file in the user's configuration folder.
pub(crate) fn default_table_path() -> Option<PathBuf> {
    environment::path("TRTAR_TUNING").or_else(configured_table_path)
}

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

/// Collective. Rank 0 brings the table.
pub(super) fn agree(workspace: &Workspace, link: Link, table: Option<&Path>) -> Result<Thresholds> {
    let world_size = workspace.peers().len() as u32;
    let find = |path: &Path| {
        let (table, card) = (read_table(path)?, workspace.device().name());
        if !path.exists() && Some(path) != configured_table_path().as_deref() {
            log!(WARN, "the tuning table {} does not exist, so the defaults hold", path.display());
        }
        let found = table.find(card, link, world_size);
        if found.is_none() && table != Table::default() {
            log!(
                WARN,
                "{} has no entry for {world_size} ranks on {card:?} ({link:?}), so the defaults hold: \
                 `trt-allreduce tune` adds one",
                path.display()
            );
        }
        Ok(found)
    };
    let own = table.map_or(Ok(None), find);
    let tuned = workspace.all_gather("reading the tuning table", own)?[0];
    let thresholds = tuned.unwrap_or(Thresholds::default_for(link, world_size));
    log!(DEBUG, "{link:?} link, tuned: {}, {thresholds:?}", tuned.is_some());
    Ok(thresholds)
}
