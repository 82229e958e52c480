//! Reading a rank's place from the variables of the launcher that started it.

use super::id::UniqueId;
use super::member::Member;
use crate::error::{Result, bail, error};

/// Our own variables, for any launcher that can set three.
pub(crate) mod variables {
    pub const RANK: &str = "TRTAR_RANK";
    pub const WORLD_SIZE: &str = "TRTAR_WORLD_SIZE";
    pub const UNIQUE_ID: &str = "TRTAR_UNIQUE_ID";
}

struct Convention {
    name: &'static str,
    rank: &'static str,
    world_size: &'static str,
    /// Says that the job is on one node, by equalling the world size or else by being 1.
    extent: Extent,
    /// Together these tell the job from any other on the node.
    job: &'static [&'static str],
}

enum Extent {
    LocalRanks(&'static str),
    Nodes(&'static str),
    Unknown,
}

/// Innermost first: torchrun and mpirun often run inside a Slurm job.
const CONVENTIONS: [Convention; 5] = [
    Convention {
        name: "the TRTAR_ variables",
        rank: variables::RANK,
        world_size: variables::WORLD_SIZE,
        extent: Extent::Unknown,
        job: &[],
    },
    Convention {
        name: "torchrun",
        rank: "RANK",
        world_size: "WORLD_SIZE",
        extent: Extent::LocalRanks("LOCAL_WORLD_SIZE"),
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Convention {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        world_size: "OMPI_COMM_WORLD_SIZE",
        extent: Extent::LocalRanks("OMPI_COMM_WORLD_LOCAL_SIZE"),
        job: &[
            "PMIX_NAMESPACE",
            "OMPI_MCA_ess_base_jobid",
            "OMPI_MCA_orte_precondition_transports",
        ],
    },
    Convention {
        name: "MPICH",
        rank: "MPI_LOCALRANKID",
        world_size: "PMI_SIZE",
        extent: Extent::LocalRanks("MPI_LOCALNRANKS"),
        job: &[PARENT],
    },
    Convention {
        name: "Slurm",
        rank: "SLURM_PROCID",
        world_size: "SLURM_STEP_NUM_TASKS",
        extent: Extent::Nodes("SLURM_STEP_NUM_NODES"),
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// Stands for the parent's process id. MPICH names no job, but one proxy starts a node's ranks.
const PARENT: &str = "the parent process";

#[derive(Debug)]
pub(crate) struct Launcher {
    pub name: &'static str,
    pub member: Member,
}

impl Launcher {
    /// `None` if no launcher started this process.
    pub fn detect() -> Result<Option<Self>> {
        Self::read(|name| match name {
            PARENT => Some(std::os::unix::process::parent_id().to_string()),
            _ => std::env::var(name).ok().filter(|value| !value.is_empty()),
        })
    }

    pub fn require() -> Result<Self> {
        Self::detect()?.ok_or_else(|| {
            error!(
                InvalidArgument,
                "no launcher's variables are set: start the ranks with mpirun, srun or torchrun, or \
                 set TRTAR_RANK, TRTAR_WORLD_SIZE and TRTAR_UNIQUE_ID"
            )
        })
    }

    fn read(get: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_set = |c: &&Convention| get(c.rank).is_some() && get(c.world_size).is_some();
        let Some(convention) = CONVENTIONS.iter().find(is_set) else {
            return Ok(None);
        };
        let number = |name: &str, absent: usize| match get(name) {
            None => Ok(absent),
            Some(text) => (text.trim().parse())
                .map_err(|_| error!(InvalidArgument, "{name}={text:?} is not a whole number")),
        };
        let (rank, world_size) = (number(convention.rank, 0)?, number(convention.world_size, 0)?);
        let one_node = match convention.extent {
            Extent::LocalRanks(name) => number(name, world_size)? == world_size,
            Extent::Nodes(name) => number(name, 1)? == 1,
            Extent::Unknown => true,
        };
        let name = convention.name;
        if !one_node {
            bail!(
                Unavailable,
                "this {name} job spans several nodes, and a group lives on one: make a communicator \
                 for each node from a unique id"
            );
        }

        let job: Vec<_> = convention.job.iter().filter_map(|part| get(part)).collect();
        let id = match get(variables::UNIQUE_ID) {
            // Any shared text serves, so that a shell can make one.
            Some(text) => UniqueId::of_job(text.trim()),
            None if job.is_empty() => bail!(
                InvalidArgument,
                "nothing in {name} names this job: set TRTAR_UNIQUE_ID to one random text on all ranks"
            ),
            None => UniqueId::of_job(&format!("{name} {job:?}")),
        };
        Ok(Some(Self { name, member: Member::new(id, rank, world_size)? }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(environment: &str) -> Result<Option<Launcher>> {
        Launcher::read(|name| {
            let mut pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    fn member(environment: &str) -> Member {
        read(environment).unwrap().unwrap().member
    }

    #[test]
    fn ranks_of_a_job_share_an_id_and_jobs_do_not() {
        for template in [
            "TRTAR_RANK=# TRTAR_WORLD_SIZE=4 TRTAR_UNIQUE_ID=@",
            "RANK=# WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_ADDR=localhost MASTER_PORT=@",
            "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=@",
            "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=@",
        ] {
            let of = |rank, job| member(&template.replace('#', rank).replace('@', job));
            assert_eq!((of("3", "1").rank, of("3", "1").world_size), (3, 4), "{template}");
            assert_eq!(of("0", "1").id, of("3", "1").id, "{template}");
            assert_ne!(of("0", "1").id, of("0", "2").id, "{template}");
        }
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=7";
        assert_eq!(member(&format!("{slurm} RANK=1 WORLD_SIZE=2 MASTER_PORT=1")).world_size, 2);
    }

    #[test]
    fn a_batch_script_is_not_a_rank() {
        assert!(read("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7").unwrap().is_none());
    }

    #[test]
    fn bad_variables_are_named() {
        for (environment, cause) in [
            ("RANK=x WORLD_SIZE=2 MASTER_PORT=1", "RANK=\"x\""),
            ("RANK=2 WORLD_SIZE=2 MASTER_PORT=1", "rank 2 is outside a group of 2"),
            ("RANK=0 WORLD_SIZE=9 MASTER_PORT=1", "1 to 8"),
            ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_PORT=1", "several nodes"),
            ("TRTAR_RANK=0 TRTAR_WORLD_SIZE=2", "TRTAR_UNIQUE_ID"),
        ] {
            let message = read(environment).unwrap_err().to_string();
            assert!(message.contains(cause), "{environment}: {message}");
        }
    }
}
