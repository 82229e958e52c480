//! Builds the kernels twice, as a fatbin and for the host device, and the TensorRT shim.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const ARCHITECTURES: &str = "80,90,100,120";
/// The oldest with dependent launch. The kernels use nothing newer, so all later GPUs get their
/// machine code from its PTX, here or in the driver.
const PTX_ARCHITECTURE: u32 = 90;

const SHIM: [&str; 6] = [
    "cpp/tensorrt/creator.cpp",
    "cpp/command/engine.cpp",
    "cpp/tensorrt/plugin_v2.cpp",
    "cpp/tensorrt/plugin_v3.cpp",
    "cpp/tensorrt/registry.cpp",
    "cpp/command/vtable_driver.cpp",
];

/// The kernels' sources, which ranks must have in common to work together.
const PROTOCOL: [&str; 3] = ["cpp/abi/launch.h", "cpp/plan_executor", "cpp/protocol"];

type Result<T> = std::result::Result<T, String>;

fn main() {
    println!("cargo::rerun-if-changed=cpp");
    let built = if setting("DOCS_RS").is_some() { stand_in_for_docs() } else { build() };
    if let Err(message) = built {
        println!("cargo::error={message}");
    }
}

/// Documentation links nothing, so it needs no toolkit: only what the sources include must exist.
fn stand_in_for_docs() -> Result<()> {
    println!("cargo::rustc-env=TRTAR_KERNELS_DIGEST=");
    println!("cargo::rustc-env=TRTAR_CUDA_MAJOR=");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    std::fs::write(out.join("kernels.fatbin"), []).map_err(|e| e.to_string())
}

fn build() -> Result<()> {
    let toolkit = Toolkit::find()?;
    let tensorrt = tensorrt_headers()?;
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    std::thread::scope(|scope| {
        let fatbin = scope.spawn(|| toolkit.build_fatbin(&out));
        build_host_code(&toolkit, &tensorrt, &out)?;
        fatbin.join().map_err(|_| "building the fatbin panicked")?
    })?;
    println!(
        "cargo::rustc-env=TRTAR_KERNELS_DIGEST={}",
        kernels_digest().map_err(|e| e.to_string())?
    );
    println!("cargo::rustc-env=TRTAR_CUDA_MAJOR={}", toolkit.major);
    // For the tests that compile C++ of their own.
    println!("cargo::rustc-env=TRTAR_NVCC={}", toolkit.nvcc.display());
    println!("cargo::rustc-env=TRTAR_CUDA_INCLUDE={}", toolkit.include.display());
    println!("cargo::rustc-env=TRTAR_TENSORRT_INCLUDE={}", tensorrt.display());
    // The library registers its plugins when opened. TensorRT then points into it, so it stays.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-init=trtar_on_load,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname=libtrt_allreduce.so");
    Ok(())
}

fn build_host_code(toolkit: &Toolkit, tensorrt: &Path, out: &Path) -> Result<()> {
    let host_kernels = out.join("host_kernels.cpp");
    std::fs::write(&host_kernels, "#include \"kernels.cu\"\n").map_err(|e| e.to_string())?;
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(2)
        .debug(false)
        .include("cpp")
        .flag(format!("-isystem{}", toolkit.include.display()))
        .flag(format!("-isystem{}", tensorrt.display()))
        .flag("-fvisibility=hidden")
        // The IPluginV2DynamicExt adapter is built, and tested, against newer headers too.
        .flag("-Wno-deprecated-declarations")
        .files(SHIM)
        .files([Path::new("cpp/platform/host/pool.cpp"), &host_kernels])
        .try_compile("trtar_cpp")
        .map_err(|e| e.to_string())
}

struct Toolkit {
    nvcc: PathBuf,
    include: PathBuf,
    major: u32,
}

impl Toolkit {
    fn find() -> Result<Self> {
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
        (major >= 12).then(|| Self { nvcc, include: root.join("include"), major })
    }

    /// Leaves the PTX and the assembler's report beside it, for tests/ptx.rs.
    fn build_fatbin(&self, out: &Path) -> Result<()> {
        let known = run(Command::new(&self.nvcc).arg("--list-gpu-code"))?.stdout;
        let wanted = setting("TRTAR_CUDA_ARCHS").unwrap_or_else(|| {
            let is_known = |arch: &&str| known.lines().any(|line| line == format!("sm_{arch}"));
            ARCHITECTURES.split(',').filter(is_known).collect::<Vec<_>>().join(",")
        });
        let fatbin = out.join("kernels.fatbin");
        if wanted == "none" {
            return std::fs::write(fatbin, []).map_err(|e| e.to_string());
        }
        let mut nvcc = Command::new(&self.nvcc);
        // More threads than targets, since those that share a PTX wait for it in theirs.
        nvcc.args(["-std=c++17", "-O3", "-Icpp", "--threads=8", "-Xfatbin=-compress-all"]);
        nvcc.args(wanted.split(',').map(|arch| match arch.parse() {
            Ok(PTX_ARCHITECTURE..) => {
                format!("-gencode=arch=compute_{PTX_ARCHITECTURE},code=sm_{arch}")
            }
            _ => format!("-gencode=arch=compute_{arch},code=sm_{arch}"),
        }));
        nvcc.arg(format!(
            "-gencode=arch=compute_{PTX_ARCHITECTURE},code=compute_{PTX_ARCHITECTURE}"
        ));
        let kept = out.join("kept");
        let _ = std::fs::remove_dir_all(&kept);
        std::fs::create_dir(&kept).map_err(|e| e.to_string())?;
        nvcc.args(["-Xptxas=-v", "--keep", "--keep-dir"]).arg(&kept);
        let report = run(nvcc.args(["-fatbin", "cpp/kernels.cu", "-o"]).arg(fatbin))?.stderr;
        std::fs::write(kept.join("ptxas.log"), report).map_err(|e| e.to_string())
    }
}

fn kernels_digest() -> std::io::Result<String> {
    let mut digest = blake3::Hasher::new();
    for path in PROTOCOL.map(Path::new) {
        let mut files = match path.read_dir() {
            Ok(entries) => {
                entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?
            }
            Err(_) => vec![path.to_owned()],
        };
        files.sort();
        for file in files {
            digest.update(&std::fs::read(file)?);
        }
    }
    Ok(digest.finalize().to_string())
}

fn tensorrt_headers() -> Result<PathBuf> {
    if let Some(named) = setting("TENSORRT_INCLUDE_DIR").map(PathBuf::from) {
        if !named.join("NvInfer.h").exists() {
            return Err(format!("TENSORRT_INCLUDE_DIR={} holds no NvInfer.h", named.display()));
        }
        return Ok(named);
    }
    let cargo = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let metadata = run(Command::new(cargo).args(["metadata", "--format-version=1"]))?.stdout;
    let metadata: serde_json::Value = serde_json::from_str(&metadata).map_err(|e| e.to_string())?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    packages
        .filter(|package| package["name"] == "trtx-sys")
        .find_map(|package| Path::new(package["manifest_path"].as_str()?).parent())
        .map(|sources| sources.join("TensorRT-Headers/TRT-Enterprise-11.4"))
        .ok_or_else(|| "found no TensorRT headers: set TENSORRT_INCLUDE_DIR".into())
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

struct Printed {
    stdout: String,
    stderr: String,
}

fn run(command: &mut Command) -> Result<Printed> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|e| format!("cannot run {program}: {e}"))?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if !output.status.success() {
        eprint!("{stderr}");
        return Err(format!("{program} failed: {}", stderr.lines().next().unwrap_or_default()));
    }
    Ok(Printed { stdout, stderr })
}
