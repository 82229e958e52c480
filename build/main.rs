//! Builds the kernels twice, as fatbins and for the host device, and the TensorRT shim.

mod digest;
mod jobs;
mod kernels;
mod process;
mod toolkit;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use jobs::Job;
use kernels::{Filter, TABLE};
use process::{Result, run, setting};
use toolkit::Toolkit;

const HOST_SOURCES: [&str; 7] = [
    "cpp/command/engine.cpp",
    "cpp/command/vtable_driver.cpp",
    "cpp/platform/host/pool.cpp",
    "cpp/tensorrt/creator.cpp",
    "cpp/tensorrt/plugin_v2.cpp",
    "cpp/tensorrt/plugin_v3.cpp",
    "cpp/tensorrt/registry.cpp",
];

fn main() {
    for watched in ["cpp"].iter().chain(digest::PROTOCOL) {
        println!("cargo::rerun-if-changed={watched}");
    }
    for name in jobs::COMPILER_VARIABLES {
        println!("cargo::rerun-if-env-changed={name}");
    }
    if let Err(error) = build() {
        println!("cargo::error={error}");
    }
}

fn build() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    println!("cargo::rustc-env=TRTAR_PROTOCOL_DIGEST={}", digest::of_protocol(Path::new("."))?);
    let fatbin_of = |name| out.join(format!("{name}.fatbin"));
    TABLE.iter().try_for_each(|row| fs::write(fatbin_of(row.name), []))?;
    // Documentation links nothing, so it needs no toolkit.
    if setting("DOCS_RS").is_some() {
        println!("cargo::rustc-env=TRTAR_CUDA_MAJOR=");
        return Ok(());
    }

    let (toolkit, tensorrt, filter) = (Toolkit::find()?, tensorrt_headers()?, Filter::new()?);
    let (host, nvcc) = (host_compiler(&toolkit, &tensorrt), toolkit.fatbin_arguments()?);
    let compiler = host.try_get_compiler()?;
    // A job's key follows only the project's own includes, so these stand for all other headers.
    let versions = [
        run(compiler.to_command().arg("--version"))?.stdout,
        toolkit.banner.clone(),
        fs::read_to_string(tensorrt.join("NvInferVersion.h"))?,
    ];
    let host_job = |name: &str, source| {
        let mut command = compiler.to_command();
        command.args(["-c", "-o", &format!("{name}.o")]);
        Job::new(format!("{name}.cpp"), source, command, &versions)
    };

    // The GPU's jobs are the longest, so they go first and the cores finish together.
    let mut jobs = Vec::new();
    let for_gpu = if nvcc.is_empty() { &[] } else { TABLE };
    for row in for_gpu {
        let mut command = Command::new(&toolkit.nvcc);
        command.args(&nvcc).args(["-o", "kernels.fatbin"]);
        jobs.push(Job::new(
            format!("{}.cu", row.name),
            row.source(&filter),
            command,
            &versions[..2],
        )?);
    }
    for row in TABLE {
        jobs.push(host_job(row.name, row.source(&filter))?);
    }
    for file in HOST_SOURCES {
        let name = file.trim_end_matches(".cpp").replace('/', "_");
        jobs.push(host_job(&name, format!("#include \"{}\"\n", file.trim_start_matches("cpp/")))?);
    }
    // Its value changes no output, so it need not rerun the build. A checkout may be read-only.
    let shared = env::var_os("TRTAR_BUILD_CACHE").filter(|it| fs::create_dir_all(it).is_ok());
    let cache = shared.map_or_else(|| out.join("cache"), PathBuf::from);
    let built = jobs::run_all(jobs, &cache)?;
    let (on_gpu, on_host) = built.split_at(for_gpu.len());

    // The PTX and the assembler's report stay, for the tests that read them.
    let kept = out.join("kept");
    let _ = fs::remove_dir_all(&kept);
    fs::create_dir(&kept)?;
    for (row, files) in for_gpu.iter().zip(on_gpu) {
        for file in files {
            let name = file.file_name().ok_or("a file with no name")?;
            let is_fatbin = name == "kernels.fatbin";
            fs::copy(file, if is_fatbin { fatbin_of(row.name) } else { kept.join(name) })?;
        }
    }
    let objects = on_host.iter().flatten().filter(|file| file.extension() == Some("o".as_ref()));
    host.clone().objects(objects).try_compile("trtar_cpp")?;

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

fn host_compiler(toolkit: &Toolkit, tensorrt: &Path) -> cc::Build {
    let mut build = cc::Build::new();
    build
        .cpp(true)
        .std("c++17")
        .opt_level(2)
        .debug(false)
        .warnings(true)
        .flag(format!("-isystem{}", toolkit.include.display()))
        .flag(format!("-isystem{}", tensorrt.display()))
        .flag("-fvisibility=hidden")
        .flag("-ffp-contract=off")
        // The IPluginV2DynamicExt adapter is built, and tested, against newer headers too.
        .flag("-Wno-deprecated-declarations");
    build
}

fn tensorrt_headers() -> Result<PathBuf> {
    if let Some(named) = setting("TENSORRT_INCLUDE_DIR").map(PathBuf::from) {
        if !named.join("NvInfer.h").exists() {
            Err(format!("TENSORRT_INCLUDE_DIR={} holds no NvInfer.h", named.display()))?;
        }
        return Ok(named.canonicalize()?);
    }
    let cargo = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let metadata = run(Command::new(cargo).args(["metadata", "--format-version=1"]))?.stdout;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    packages
        .filter(|package| package["name"] == "trtx-sys")
        .find_map(|package| Path::new(package["manifest_path"].as_str()?).parent())
        .map(|sources| sources.join("TensorRT-Headers/TRT-Enterprise-11.4"))
        .ok_or_else(|| "found no TensorRT headers: set TENSORRT_INCLUDE_DIR".into())
}
