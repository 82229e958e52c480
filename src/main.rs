//! The `trt-allreduce` command.

fn main() -> std::process::ExitCode {
    trt_allreduce::cli::main()
}
