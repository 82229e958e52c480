//! The flags of nccl-tests that `bench` has under another name, or cannot follow.

use std::ffi::OsString;

use clap::{Arg, value_parser};

use crate::bootstrap::Launcher;
use crate::error::{Result, bail};

/// A flag's two names, the one value that asks for what `bench` does anyway, and what to tell a
/// user who gives another.
const FIXED: [(char, &str, Option<&str>, &str); 15] = [
    ('o', "op", Some("sum"), "the only reduction is the sum"),
    ('m', "agg_iters", Some("1"), "calls are not grouped: -G 1 launches the -n calls as one graph"),
    ('N', "run_cycles", Some("1"), "run the command again, or use `trt-allreduce soak`"),
    ('a', "average", Some("3"), "times are always the slowest rank's"),
    ('C', "report_cputime", Some("0"), "times come from device events: -z adds the host's wait"),
    ('I', "per_iter_timing", Some("0"), "--json gives median_us and p99_us"),
    ('K', "per_iter_skip", Some("0"), "-w sets the number of untimed calls"),
    ('S', "report_timestamps", Some("0"), "rows have no timestamps"),
    ('J', "output_file", None, "--json prints to stdout, which the shell can redirect"),
    ('M', "memory", Some("0"), "`trt-allreduce soak` reports the growth of memory"),
    ('u', "unalign", Some("0"), "tensors are aligned: `trt-allreduce soak` checks others"),
    ('y', "stream_null", Some("0"), "each rank runs on a stream of its own"),
    ('x', "cta_policy", Some("0"), "--strategy chooses the kernel"),
    ('D', "device_implementation", Some("0"), "--strategy chooses the kernel"),
    ('V', "device_cta_count", None, "the size and --strategy set the number of blocks"),
];

fn fixed_flags() -> [Arg; FIXED.len()] {
    FIXED.map(|(short, long, taken, advice)| {
        let check = move |given: &str| match taken {
            Some(taken) if given.eq_ignore_ascii_case(taken) => Ok(()),
            Some(taken) => Err(format!("{advice}. Drop -{short}, or give -{short} {taken}")),
            None => Err(format!("{advice}. Drop -{short}")),
        };
        Arg::new(long).short(short).long(long).hide(true).value_parser(check)
    })
}

// As with nccl-tests' getopt, the last of a repeated flag wins.
#[derive(clap::Args)]
#[command(args = fixed_flags(), args_override_self = true, next_help_heading = "As in nccl-tests")]
pub(in crate::cli) struct Flags {
    /// Start -g times -t ranks in this process; under a launcher, both must be 1
    #[arg(short = 'g', long, value_parser = value_parser!(u16).range(1..))]
    ngpus: Option<u16>,
    /// See -g; each rank gets a thread of its own in any case
    #[arg(short = 't', long, value_parser = value_parser!(u16).range(1..))]
    nthreads: Option<u16>,
    /// 1 and 2 are --registered
    #[arg(short = 'R', long = "local_register", value_name = "0|1|2", value_parser = value_parser!(u8).range(0..=2))]
    local_register: Option<u8>,
    /// The same as --timeout, but 0 leaves the default
    #[arg(short = 'T', value_name = "SECONDS")]
    test_timeout: Option<u32>,
    /// No effect: set-up is not timed
    #[arg(short = 'p', long = "parallel_init", hide = true, value_parser = value_parser!(u8).range(0..=1))]
    parallel_init: Option<u8>,
    /// No effect, there or here: these collectives have no root
    #[arg(short = 'r', long, hide = true)]
    root: Option<String>,
}

impl Flags {
    /// The same request in this command's own flags, to be parsed along with the user's `words`.
    pub fn translate(&self, words: &[OsString]) -> Result<Vec<String>> {
        let mut own = self.ranks()?;
        // Declared to clap, this conflict would also catch the `--ranks` that is added here.
        if !own.is_empty() && words.iter().any(|it| it.as_encoded_bytes().starts_with(b"--ranks")) {
            bail!(InvalidArgument, "-g and -t set the number of ranks: drop them, or --ranks");
        }
        own.extend(matches!(self.local_register, Some(1..)).then(|| "--registered".into()));
        own.extend(self.test_timeout.filter(|&it| it > 0).map(|it| format!("--timeout={it}")));
        Ok(own)
    }

    fn ranks(&self) -> Result<Vec<String>> {
        let given = [self.ngpus, self.nthreads].into_iter().flatten().map(u32::from);
        let Some(ranks) = given.reduce(|gpus, threads| gpus * threads) else { return Ok(vec![]) };
        match Launcher::detect() {
            // Under a launcher, one rank a process is what happens anyway. `Job` reports faulty
            // variables.
            Ok(Some(_)) | Err(_) if ranks == 1 => Ok(vec![]),
            Ok(Some(launcher)) if launcher.member.world_size > 1 => bail!(
                InvalidArgument,
                "-g and -t ask for {ranks} ranks a process, and under {} a process is one rank: \
                 start a process for each GPU, with -g 1 -t 1",
                launcher.name
            ),
            detected => detected.map(|_| vec![format!("--ranks={ranks}"), "--in-process".into()]),
        }
    }
}
