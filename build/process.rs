//! The build's settings, and the programs that it runs.

use std::env;
use std::process::Command;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// A setting whose items are separated by commas or spaces.
pub fn list_setting(name: &str) -> Option<Vec<String>> {
    let value = setting(name)?.to_lowercase().replace(',', " ");
    Some(value.split_whitespace().map(String::from).collect())
}

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Result<Printed> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|e| format!("cannot run {program}: {e}"))?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if !output.status.success() {
        eprint!("{stderr}");
        Err(format!("{program} failed: {}", stderr.lines().next().unwrap_or_default()))?;
    }
    Ok(Printed { stdout, stderr })
}
