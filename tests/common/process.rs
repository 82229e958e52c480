//! Runs programs with a deadline, and checks what they print.

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde_json::Value;
use wait_timeout::ChildExt;

use super::{Need, skip};

/// The path of a built file, such as the command or the library: in the GPU bundle if this is one,
/// or else where Cargo put it.
pub fn artifact(name: &str) -> PathBuf {
    match std::env::var_os("TRTAR_BUNDLE") {
        Some(bundle) => PathBuf::from(bundle).join(name),
        // `cargo test` refreshes the library only in `deps`.
        None if name.ends_with(".so") => std::env::current_exe().unwrap().with_file_name(name),
        None => std::env::current_exe().unwrap().parent().unwrap().with_file_name(name),
    }
}

/// A command with these space-separated arguments. It sees no tuning table, since the user's own
/// would change what `auto` picks.
pub fn command(program: impl AsRef<OsStr>, args: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args.split_whitespace());
    command.env("TRTAR_TUNING", "").env("XDG_CONFIG_HOME", "/nonexistent");
    command
}

pub fn cli(args: &str) -> Command {
    command(artifact("trt-allreduce"), args)
}

/// Whether the program is on `PATH`. If not, this reports a skip.
pub fn installed(program: &str, need: Need) -> bool {
    let found = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .any(|bin| bin.join(program).exists());
    if !found {
        skip(need, format!("needs {program}"));
    }
    found
}

/// `inner` under Open MPI's launcher, on this node and over loopback only.
pub fn mpirun(ranks: usize, inner: &Command) -> Command {
    let flags = "--oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo";
    let launch = wrapped("mpirun", &format!("-n {ranks} {flags}"), inner);
    // The script is compiled in, since a GPU bundle has no sources.
    let mut mpirun = command("sh", "-c");
    mpirun.args([include_str!("../loopback-only"), "sh", "mpirun"]).args(launch.get_args());
    mpirun.envs(launch.get_envs().filter_map(|(name, value)| Some((name, value?))));
    mpirun.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    mpirun
}

/// `program args inner...`, with the environment of `inner`.
pub fn wrapped(program: &str, args: &str, inner: &Command) -> Command {
    let mut outer = command(program, args);
    outer.arg(inner.get_program()).args(inner.get_args());
    outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

/// The exit code and the output of a program that has ended.
#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs the command to its end. If that takes ten minutes, it fails the test and sends SIGTERM,
/// which unlike SIGKILL lets the ranks finish their work on the GPU.
pub fn run(command: &mut Command) -> Ended {
    let mut files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    command
        .stdin(Stdio::null())
        .stdout(files[0].try_clone().unwrap())
        .stderr(files[1].try_clone().unwrap());
    let mut child = command.spawn().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let status = child.wait_timeout(Duration::from_secs(600)).unwrap();
    if status.is_none() {
        rustix::process::kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        child.wait_timeout(Duration::from_secs(30)).unwrap();
    }
    let [stdout, stderr] = files.each_mut().map(|file| {
        let mut text = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
        text
    });
    let status = status.unwrap_or_else(|| panic!("{command:?} hung:\n{stdout}{stderr}"));
    Ended { code: status.code(), stdout, stderr }
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Asserts that the command succeeded and printed this many JSON rows, none with a wrong
    /// element.
    #[track_caller]
    pub fn all_right(self, measurements: usize) -> Vec<Value> {
        let rows = self.exits(0).json();
        assert_eq!(rows.len(), measurements, "{rows:?}");
        for row in &rows {
            assert!(row["wrong"] == 0 && row["time_us"].as_f64().unwrap() > 0.0, "{row}");
        }
        rows
    }
}

/// A loopback port that is free now. It lies below the ephemeral range, so no outgoing connection
/// takes it before the test binds it.
pub fn free_port() -> String {
    let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..30_000)).take(1000);
    ports.find(is_free).unwrap().to_string()
}

pub fn free_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

/// Makes the library see ranks 0 and 1 on one node, and 2 and 3 on another. NCCL refuses two ranks
/// of one host on one GPU, so it is told that each rank is a host, reached over loopback.
pub fn on_two_nodes(command: &mut Command, rank: usize) -> &mut Command {
    command
        .env("TRTAR_HOST", format!("node{}", rank / 2))
        .env("NCCL_HOSTID", format!("host{rank}"));
    command.envs([
        ("TRTAR_ALLOW_INEXACT", "1"),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_DISABLE", "1"),
    ])
}

/// Sets the variables that a launcher would give this rank of a job on those two nodes.
pub fn as_rank_across_hosts<'a>(
    command: &'a mut Command,
    rank: usize,
    address: &str,
) -> &'a mut Command {
    on_two_nodes(command, rank).env("TRTAR_RANK", rank.to_string());
    command.envs([
        ("TRTAR_WORLD_SIZE", "4"),
        ("TRTAR_ADDRESS", address),
        ("TRTAR_UNIQUE_ID", address),
    ])
}
