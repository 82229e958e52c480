//! This process's ancestors, from `/proc`. A launcher's variables are inherited by every
//! descendant, so where launchers are nested, only the ancestors' environments show which came
//! last.

use std::fs;

pub(super) struct Ancestor {
    pub pid: u32,
    /// In hundredths of a second since boot.
    pub started: u64,
    /// What it was started with: `NAME=value` entries, each closed by a zero.
    pub environment: Vec<u8>,
}

impl Ancestor {
    pub fn has(&self, name: &str, value: &str) -> bool {
        let wanted = format!("{name}={value}");
        self.environment.split(|&byte| byte == 0).any(|entry| entry == wanted.as_bytes())
    }
}

/// The parent first. Another user's processes, such as Slurm's daemons, cannot be read and are left out.
pub(super) fn ancestors() -> Vec<Ancestor> {
    let mut found = Vec::new();
    let mut next = parent_and_start("self");
    while let Some((pid, _)) = next.filter(|&(pid, _)| pid != 0) {
        next = parent_and_start(&pid.to_string());
        if let (Some((_, started)), Ok(environment)) =
            (next, fs::read(format!("/proc/{pid}/environ")))
        {
            found.push(Ancestor { pid, started, environment });
        }
    }
    found
}

/// Fields 4 and 22 of `stat`. Field 2 is the program's name in brackets, and may hold anything.
fn parent_and_start(process: &str) -> Option<(u32, u64)> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let field = |number: usize| stat.rsplit_once(") ")?.1.split(' ').nth(number - 3);
    Some((field(4)?.parse().ok()?, field(22)?.parse().ok()?))
}

/// The present, on the clock of [`Ancestor::started`].
pub(super) fn uptime() -> Option<u64> {
    fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.replace('.', "").parse().ok()
}
