//! A digest of the code that decides what goes between ranks. Ranks compare it at set-up, since two
//! builds between releases can share a version number and yet differ in their protocol.

use std::path::Path;
use std::{fs, io};

/// Whole folders, so that a new file is covered without anyone remembering this list.
pub const PROTOCOL: &[&str] = &[
    "build/kernels.rs",
    "cpp/abi/launch.h",
    "cpp/algorithms",
    "cpp/codecs",
    "cpp/epilogues",
    "cpp/plan_executor",
    "cpp/platform",
    "cpp/products",
    "cpp/protocol",
    "src/bootstrap",
    "src/comm",
    "src/compression.rs",
    "src/device/backend.rs",
    "src/dtype.rs",
    "src/error.rs",
    "src/kernels",
    "src/layout.rs",
    "src/nccl",
    "src/operation",
    "src/pattern.rs",
    "src/plan",
    "src/select",
    "src/strategy.rs",
    "src/transport.rs",
    "src/workspace",
];

pub fn of_protocol(root: &Path) -> io::Result<String> {
    let mut digest = blake3::Hasher::new();
    PROTOCOL.iter().try_for_each(|path| add(&root.join(path), &mut digest))?;
    Ok(format!("{:.8}", digest.finalize().to_hex()))
}

/// Leaves out comments, white space and tests. It relies on the project's style: every comment
/// starts with `//`, and tests are a file's last module or a file `tests.rs`.
fn add(path: &Path, digest: &mut blake3::Hasher) -> io::Result<()> {
    if path.is_dir() {
        let mut entries = path.read_dir()?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        return entries.iter().try_for_each(|entry| add(&entry.path(), digest));
    }
    let is_source = ["rs", "h", "cpp"].iter().any(|it| path.extension() == Some(it.as_ref()));
    if is_source && !path.ends_with("tests.rs") {
        let text = fs::read_to_string(path)?;
        let lines = text.lines().take_while(|line| !line.ends_with("mod tests {"));
        for line in lines.filter(|line| *line != "#[cfg(test)]") {
            for word in line.split_whitespace().take_while(|word| !word.starts_with("//")) {
                digest.update(word.as_bytes());
            }
        }
    }
    Ok(())
}
