//! The `trt-allreduce` command.

fn main() -> std::process::ExitCode {
    let mut words: Vec<_> = std::env::args_os().collect();
    if let (Some(first), Ok(program)) = (words.first_mut(), std::env::current_exe()) {
        *first = program.into();
    }
    // SAFETY: this program has no other thread, and the command calls this before it starts any.
    trt_allreduce::cli::run(words, |name, value| unsafe { std::env::set_var(name, value) }).into()
}
