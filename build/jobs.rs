//! Runs compilers in parallel, and skips each whose inputs have been compiled before.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

use crate::process::{Result, run};

/// nvcc also leaves some tens of megabytes of intermediate files, which nothing reads.
const KEPT_EXTENSIONS: [&str; 3] = ["o", "ptx", "log"];

/// These change what a compiler does, and do not show in its command.
pub const COMPILER_VARIABLES: [&str; 5] =
    ["NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN", "CPATH", "CPLUS_INCLUDE_PATH"];

/// The compilation of one translation unit, in a folder of its own.
pub struct Job {
    file: String,
    source: String,
    command: Command,
    headers: BTreeMap<PathBuf, String>,
    /// A hash of all that decides the output.
    key: String,
}

impl Job {
    pub fn new(
        file: String,
        source: String,
        mut command: Command,
        versions: &[String],
    ) -> Result<Self> {
        let mut headers = BTreeMap::new();
        collect_includes(&source, Path::new("cpp"), &mut headers)?;
        let variables = COMPILER_VARIABLES.map(env::var_os);
        let inputs = format!("{:?}", (&source, &command, versions, &headers, variables));
        let key = format!("{file}-{:.16}", blake3::hash(inputs.as_bytes()).to_hex());
        command.arg("-I").arg(env::current_dir()?.join("cpp")).arg(&file);
        Ok(Self { file, source, command, headers, key })
    }

    /// Gives the output files. The folder gets its name only when it is complete, so a build that
    /// is interrupted, or that shares the cache with another, never finds half a result.
    fn run(mut self, cache: &Path) -> Result<Vec<PathBuf>> {
        let done = cache.join(&self.key);
        if !done.exists() {
            let folder = cache.join(format!("{}.{}", self.key, std::process::id()));
            fs::create_dir_all(&folder)?;
            fs::write(folder.join(&self.file), &self.source)?;
            let report = run(self.command.current_dir(&folder))?.stderr;
            // The compiler has read the headers anew, so an edit since would be filed under the old key.
            for (path, text) in &self.headers {
                if fs::read_to_string(path)? != *text {
                    Err(format!("{} changed during the build: build again", path.display()))?;
                }
            }
            for warning in report.lines().filter(|line| line.contains("warning")) {
                println!("cargo::warning={warning}");
            }
            fs::write(folder.join(&self.file).with_extension("log"), report)?;
            for file in files_in(&folder)? {
                let is_kept =
                    KEPT_EXTENSIONS.iter().any(|it| file.extension() == Some(it.as_ref()));
                if !is_kept && !file.ends_with("kernels.fatbin") {
                    fs::remove_file(file)?;
                }
            }
            fs::rename(&folder, &done).or_else(|error| match done.exists() {
                true => fs::remove_dir_all(&folder),
                false => Err(error),
            })?;
        }
        files_in(&done)
    }
}

/// Gives each job's output files, in the order of the jobs.
pub fn run_all(jobs: Vec<Job>, cache: &Path) -> Result<Vec<Vec<PathBuf>>> {
    let mut outputs = vec![Vec::new(); jobs.len()];
    let queue = Mutex::new(jobs.into_iter().zip(&mut outputs));
    let next = || queue.lock().ok()?.next();
    let work = || -> Result<()> {
        while let Some((job, output)) = next() {
            // Draining the queue stops the other threads, so that an error shows at once.
            *output = job.run(cache).inspect_err(|_| while next().is_some() {})?;
        }
        Ok(())
    };
    let threads = env::var("NUM_JOBS")?.parse()?;
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_: usize| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|it| it.join().map_err(|_| "a job panicked")?)
    })?;
    drop(queue);
    Ok(outputs)
}

/// Reads every file that `text` includes in quotes, directly or not, whatever its `#if`s say.
fn collect_includes(
    text: &str,
    folder: &Path,
    found: &mut BTreeMap<PathBuf, String>,
) -> Result<()> {
    for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next())
    {
        let path = Some(folder.join(name)).filter(|beside| beside.exists());
        let path = path.unwrap_or_else(|| Path::new("cpp").join(name));
        if !found.contains_key(&path) {
            let header =
                fs::read_to_string(&path).map_err(|e| format!("{}: {e}", path.display()))?;
            found.insert(path.clone(), header.clone());
            collect_includes(&header, path.parent().unwrap_or(folder), found)?;
        }
    }
    Ok(())
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    folder.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}
