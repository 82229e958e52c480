use super::*;

/// The environments of a process and then of its ancestors, with ` < ` between them.
fn read(family: &str) -> Result<Option<Launcher>> {
    read_for("tp", family)
}

fn read_for(group: &str, family: &str) -> Result<Option<Launcher>> {
    let mut environments = family.split(" < ");
    let own = environments.next().unwrap();
    let ancestor = |(environment, pid): (&str, u32)| Ancestor {
        pid,
        started: 0,
        environment: environment.replace(' ', "\0").into(),
    };
    let get = |name: &str| {
        let mut pairs = own.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    };
    Launcher::read(group, get, &Vec::from_iter(environments.zip(1..).map(ancestor)))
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
fn a_job_of_two_nodes_is_cut_by_a_size_or_by_a_list_in_the_name() {
    let place = |group, rank: usize, size: &str| {
        let job = "WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 MASTER_PORT=1";
        let found = read_for(group, &format!("RANK={rank} {job} TRTAR_GROUP_SIZE={size}"));
        found.map(|it| it.unwrap().member).map(|it| (it.id, it.rank, it.world_size))
    };
    let [(first, 1, 4), (same, 3, 4), (other, 0, 4)] =
        [9, 11, 12].map(|it| place("tp", it, "4\r").unwrap())
    else {
        panic!("wrong ranks")
    };
    assert!(first == same && first != other);
    assert!(matches!(place("tp:ranks=6, 2,4", 2, "4"), Ok((_, 1, 3))));
    for (group, size, cause) in [
        ("tp", "5", "does not divide this job of 16"),
        ("tp", "0", "does not divide"),
        ("tp", "16", "spans several nodes"),
        ("tp:ranks=0,1", "", "rank 2 of the job is not in group"),
        ("tp:ranks=0-3", "", "with commas"),
        ("tp:ranks=2,2", "", "distinct ranks"),
        ("tp:ranks=2,16", "", "of this job of 16"),
    ] {
        let message = place(group, 2, size).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_launcher_that_started_this_process_wins_over_any_whose_variables_it_inherited() {
    let launchers = [
        "TRTAR_RANK=0 TRTAR_WORLD_SIZE=# TRTAR_UNIQUE_ID=x",
        "RANK=0 WORLD_SIZE=# MASTER_PORT=1",
        "RANK=0 WORLD_SIZE=# TORCHELASTIC_RUN_ID=none",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=# PMIX_NAMESPACE=1",
        "MPI_LOCALRANKID=0 PMI_SIZE=#",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=# SLURM_JOB_ID=7",
    ];
    for (inner, outer) in launchers.iter().flat_map(|a| launchers.iter().map(move |b| (a, b))) {
        for size in ["1", "2"] {
            let (inner, outer) = (inner.replace('#', "3"), outer.replace('#', size));
            for wrapper in [String::new(), format!("{inner} {outer} < ")] {
                let family = format!("{inner} {outer} < {wrapper}{outer} < ");
                assert_eq!(member(&family).world_size, 3, "{family}");
            }
        }
    }
}

#[test]
fn where_no_ancestor_can_be_read_a_group_of_one_must_be_meant() {
    let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=7";
    for (inner, world_size) in [
        ("RANK=1 WORLD_SIZE=2 MASTER_PORT=1", 2),
        ("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none", 1),
        ("TRTAR_RANK=0 TRTAR_WORLD_SIZE=1 TRTAR_UNIQUE_ID=x", 1),
    ] {
        assert_eq!(member(&format!("{slurm} {inner}")).world_size, world_size, "{inner}");
    }
    let message = read(&format!("{slurm} RANK=0 WORLD_SIZE=1 MASTER_PORT=1")).unwrap_err();
    assert!(
        ["torchrun's", "Slurm's a group of 3"].iter().all(|it| message.to_string().contains(it))
    );
}

#[test]
fn an_inner_group_of_one_does_not_displace_a_larger_group() {
    let outer = "RANK=1 WORLD_SIZE=2 MASTER_PORT=1";
    assert_eq!(member(&format!("MPI_LOCALRANKID=0 PMI_SIZE=1 {outer} < {outer}")).world_size, 2);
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
        ("RANK=0 WORLD_SIZE=4 LOCAL_SIZE=2 CROSS_SIZE=2 MASTER_PORT=1", "spans several nodes"),
        (
            "RANK=1 WORLD_SIZE=4 MASTER_PORT=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2",
            "spans several nodes",
        ),
        ("MPI_LOCALRANKID=0 PMI_ID=0 RANK=0 WORLD_SIZE=1 MASTER_PORT=1", "-pmi-port"),
        ("TRTAR_RANK=0 TRTAR_WORLD_SIZE=2", "TRTAR_UNIQUE_ID"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1 TRTAR_ADDRESS=127.0.0.1:1", "one secret"),
        ("RANK=0 WORLD_SIZE=65 TRTAR_UNIQUE_ID=x TRTAR_ADDRESS=127.0.0.1:1", "across hosts is 64"),
    ] {
        let message = read(environment).unwrap_err().to_string();
        assert!(message.contains(cause), "{environment}: {message}");
    }
}
