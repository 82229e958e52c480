//! Building the C and C++ programs in `tests/cpp`.

use std::path::{Path, PathBuf};

use super::process::{command, run};

pub const TENSORRT_INCLUDE: &str = env!("TRTAR_TENSORRT_INCLUDE");

/// Builds `source` into a folder of its own, named by `output`.
pub fn compile(source: &str, output: &str, flags: &[&str]) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).join(output);
    std::fs::create_dir_all(output.parent().unwrap()).unwrap();
    let (compiler, standard) =
        if source.ends_with(".c") { ("cc", "c11") } else { ("c++", "c++17") };
    let mut build =
        command(compiler, &format!("-std={standard} -Wall -Wextra -Werror -Iinclude -Icpp"));
    build.current_dir(root).args(["-isystem", env!("TRTAR_CUDA_INCLUDE")]);
    build.arg(root.join("tests/cpp").join(source)).args(flags).arg("-o").arg(&output);
    run(&mut build).exits(0);
    output
}
