//! Which of a launcher's ranks make up a group.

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
        let Some(listed) = distinct_ranks(list, world_size) else {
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

fn distinct_ranks(list: &str, world_size: usize) -> Option<Vec<usize>> {
    let ranks: Vec<usize> =
        list.split(',').map(|it| it.trim().parse().ok()).collect::<Option<_>>()?;
    let is_sound = |(at, rank): (usize, &usize)| *rank < world_size && !ranks[..at].contains(rank);
    ranks.iter().enumerate().all(is_sound).then_some(ranks)
}
