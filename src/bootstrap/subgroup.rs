//! Which of a launcher's ranks make up a group.

use crate::environment::distinct_numbers;
use crate::error::{Result, bail, error};

/// Cuts the job into groups of so many consecutive ranks.
pub(super) const GROUP_SIZE: &str = "TRTAR_GROUP_SIZE";

/// The job's ranks that are in this one's group, in the group's order. `None` for all of them.
///
/// A name such as `tp:ranks=0,2` lists them. For any other, `size` is the value of [`GROUP_SIZE`].
pub(super) fn members(
    name: &str,
    size: Option<String>,
    (rank, world_size): (usize, usize),
) -> Result<Option<Vec<usize>>> {
    if let Some((_, list)) = name.rsplit_once(":ranks=") {
        let in_job = |ranks: &Vec<usize>| ranks.iter().all(|&it| it < world_size);
        let Some(listed) = distinct_numbers(list).filter(in_job) else {
            bail!(
                InvalidArgument,
                "group {name:?} must list distinct ranks of this job of {world_size}, with commas"
            );
        };
        if !listed.contains(&rank) {
            bail!(
                InvalidArgument,
                "rank {rank} of the job is not in group {name:?}: load its own engine"
            );
        }
        return Ok(Some(listed));
    }
    let Some(text) = size.filter(|text| !text.trim().is_empty()) else { return Ok(None) };
    let size = text.trim().parse().ok().filter(|&size| size > 0 && world_size.is_multiple_of(size));
    let size: usize = size.ok_or_else(|| {
        error!(
            InvalidArgument,
            "{GROUP_SIZE}={text:?} does not divide this job of {world_size} ranks"
        )
    })?;
    let first = rank / size * size;
    Ok((size < world_size).then(|| (first..first + size).collect()))
}
