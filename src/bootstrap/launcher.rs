//! Reading a rank's place from the variables of the launcher that started it.

use super::id::UniqueId;
use super::member::{ADDRESS, Member};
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
        rank: MPICH_LOCAL_RANK,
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

/// It is this that tells MPICH from Slurm, which sets `PMI_RANK` too.
const MPICH_LOCAL_RANK: &str = "MPI_LOCALRANKID";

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
        let (mut rank, world_size) =
            (number(convention.rank, 0)?, number(convention.world_size, 0)?);
        if convention.rank == MPICH_LOCAL_RANK {
            rank = number("PMI_RANK", rank)?;
        }
        let one_node = match convention.extent {
            Extent::LocalRanks(name) => number(name, world_size)? == world_size,
            Extent::Nodes(name) => number(name, 1)? == 1,
            Extent::Unknown => true,
        };
        let name = convention.name;
        let address = get(ADDRESS);
        if !one_node && address.is_none() {
            bail!(
                Unavailable,
                "this {name} job spans several nodes, and our kernels one: make a communicator \
                 for each node from a unique id, or set {ADDRESS} to a host:port of rank 0 and use NCCL"
            );
        }

        let job: Vec<_> = convention.job.iter().filter_map(|part| get(part)).collect();
        let id = match get(variables::UNIQUE_ID) {
            // Any shared text serves, so that a shell can make one.
            Some(text) => UniqueId::of_job(text.trim()),
            None if address.is_some() => bail!(
                InvalidArgument,
                "{ADDRESS} opens a port, and a job's own variables can be guessed: set TRTAR_UNIQUE_ID to one secret on all ranks"
            ),
            None if job.is_empty() => bail!(
                InvalidArgument,
                "nothing in {name} names this job: set TRTAR_UNIQUE_ID to one random text on all ranks"
            ),
            None => UniqueId::of_job(&format!("{name} {job:?}")),
        };
        let id = address.map_or(Ok(id), |address| id.at(&address))?;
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
    fn a_job_with_an_address_may_span_nodes() {
        let job = "MPI_LOCALRANKID=3 MPI_LOCALNRANKS=8 PMI_RANK=11 PMI_SIZE=16 TRTAR_UNIQUE_ID=x";
        assert_eq!(member(&format!("{job} TRTAR_ADDRESS=127.0.0.1:1")).rank, 11);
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
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1 TRTAR_ADDRESS=127.0.0.1:1", "one secret"),
            (
                "RANK=0 WORLD_SIZE=65 TRTAR_UNIQUE_ID=x TRTAR_ADDRESS=127.0.0.1:1",
                "across hosts is 64",
            ),
        ] {
            let message = read(environment).unwrap_err().to_string();
            assert!(message.contains(cause), "{environment}: {message}");
        }
    }
}
