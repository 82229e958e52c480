//! The CUDA toolkit, and the GPUs to build for.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::{Result, list_setting, run, setting};

const ARCHITECTURES: [&str; 4] = ["80", "90", "100", "120"];
/// The oldest with programmatic dependent launch. The kernels use nothing newer, so all later GPUs
/// get their machine code from its PTX, here or in the driver.
const PTX_ARCHITECTURE: u32 = 90;

pub struct Toolkit {
    pub nvcc: PathBuf,
    pub include: PathBuf,
    pub major: u32,
    /// What `nvcc --version` prints.
    pub banner: String,
}

impl Toolkit {
    pub fn find() -> Result<Self> {
        let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(setting).map(PathBuf::from);
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path).filter_map(|bin| {
            Some(bin.join("nvcc").canonicalize().ok()?.parent()?.parent()?.into())
        });
        let usual = ["/usr/local/cuda", ".tools/cuda/nvidia/cu13"].map(PathBuf::from);
        named.chain(on_path).chain(usual).find_map(|root| Self::at(&root)).ok_or_else(|| {
            "found no nvcc of CUDA 12 or 13: set CUDA_HOME, or run `make build`, which gets one"
                .into()
        })
    }

    fn at(root: &Path) -> Option<Self> {
        let root = root.canonicalize().ok()?;
        let nvcc = root.join("bin/nvcc");
        let banner = run(Command::new(&nvcc).arg("--version")).ok()?.stdout;
        let major = banner.split_once("release ")?.1.split('.').next()?.parse().ok()?;
        (major >= 12).then(|| Self { nvcc, include: root.join("include"), major, banner })
    }

    /// nvcc's arguments for a fatbin, or none for a build with no GPU code.
    pub fn fatbin_arguments(&self) -> Result<Vec<String>> {
        let known = run(Command::new(&self.nvcc).arg("--list-gpu-code"))?.stdout;
        let wanted = list_setting("TRTAR_CUDA_ARCHS").unwrap_or_else(|| {
            let is_known = |arch: &&str| known.lines().any(|line| line == format!("sm_{arch}"));
            ARCHITECTURES.into_iter().filter(is_known).map(String::from).collect()
        });
        if wanted == ["none"] {
            return Ok(Vec::new());
        }
        // With no implicit FMA, here or on the host device, both round alike.
        let flags = "-std=c++17 -O3 -fmad=false -fatbin -Xfatbin=-compress-all -Xptxas=-v --keep --threads=4";
        let machine_code = wanted.iter().map(|arch| match arch.parse() {
            Ok(PTX_ARCHITECTURE..) => {
                format!("-gencode=arch=compute_{PTX_ARCHITECTURE},code=sm_{arch}")
            }
            _ => format!("-gencode=arch=compute_{arch},code=sm_{arch}"),
        });
        let ptx =
            format!("-gencode=arch=compute_{PTX_ARCHITECTURE},code=compute_{PTX_ARCHITECTURE}");
        Ok(flags.split(' ').map(String::from).chain(machine_code).chain([ptx]).collect())
    }
}
