//! Starts this same command once for each rank, and sees that none outlives the rest.

use std::ffi::OsString;
use std::process::{Child, Command, ExitStatus};
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use super::output::{self, Outcome};
use super::rank::Setting;
use crate::UniqueId;
use crate::bootstrap::variables;
use crate::error::{Result, error, lock};
use crate::fork::terminate_with_parent;

/// The program that runs this same command, and its arguments.
pub(super) static INVOCATION: Mutex<Vec<OsString>> = Mutex::new(Vec::new());

/// This program again, and the arguments that it was given.
pub(super) fn this_command() -> (Command, Vec<OsString>) {
    let mut words = lock(&INVOCATION).clone().into_iter();
    (Command::new(words.next().unwrap_or_default()), words.collect())
}

pub(super) fn run_children(world_size: usize, setting: &Setting) -> Result<Outcome> {
    let id = UniqueId::new()?;
    let children = (0..world_size).map(|rank| Ok((rank, start(rank, world_size, id)?)));
    let children: std::io::Result<Vec<_>> = children.collect();
    let mut running = children.map_err(|cause| error!(System, "cannot start a rank: {cause}"))?;

    let mut worst = Outcome::Right;
    let mut ending_since = None;
    while !running.is_empty() {
        std::thread::sleep(Duration::from_millis(10));
        running.retain_mut(|(rank, child)| match child.try_wait() {
            Ok(None) => true,
            ended => {
                worst = worst.max(outcome_of(*rank, ended.ok().flatten()));
                false
            }
        });
        let stopping = setting.stop.load(Ordering::Relaxed);
        if !stopping && worst == Outcome::Right {
            continue;
        }
        // After a failure, the other ranks get their timeout in which to report the cause. SIGTERM
        // then lets a rank abort and drain its GPU. SIGKILL comes last, since killing a client with
        // running kernels can hang an MPS server.
        let waited = ending_since.get_or_insert_with(Instant::now).elapsed();
        let grace = setting.options.timeout.saturating_add(Duration::from_secs(2));
        let signal = match waited {
            _ if waited > grace.saturating_add(Duration::from_secs(60)) => Signal::KILL,
            _ if waited > grace || stopping => Signal::TERM,
            _ => continue,
        };
        for (_, child) in &running {
            let _ = rustix::process::kill_process(Pid::from_child(child), signal);
        }
    }
    Ok(worst)
}

fn start(rank: usize, world_size: usize, id: UniqueId) -> std::io::Result<Child> {
    let (mut command, args) = this_command();
    command.args(args);
    command.env(variables::RANK, rank.to_string());
    command.env(variables::WORLD_SIZE, world_size.to_string());
    command.env(variables::UNIQUE_ID, id.to_string());
    terminate_with_parent(&mut command).spawn()
}

fn outcome_of(rank: usize, status: Option<ExitStatus>) -> Outcome {
    match status.and_then(|status| status.code()) {
        Some(0) => Outcome::Right,
        Some(1) => Outcome::Failed,
        Some(2) => Outcome::BadUsage,
        _ => {
            let how = status.map_or("lost".into(), |status| status.to_string());
            output::complain(format_args!("error: rank {rank} ended: {how}"));
            Outcome::Failed
        }
    }
}
