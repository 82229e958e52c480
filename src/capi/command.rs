//! The command's entry point in the shared library, which the Python package's script calls.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use crate::error::catch_panic;

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_main(count: c_int, words: *const *const c_char) -> c_int {
    let word =
        |index| OsStr::from_bytes(unsafe { CStr::from_ptr(*words.add(index)) }.to_bytes()).into();
    let words = (0..if words.is_null() { 0 } else { count.max(0) as usize }).map(word).collect();
    // The header asks for a program that does nothing else, so no thread reads the environment.
    let run =
        || Ok(crate::cli::run(words, |name, value| unsafe { std::env::set_var(name, value) }));
    let report = |bug: &_| _ = writeln!(std::io::stderr(), "error: {bug}");
    catch_panic(run).inspect_err(report).map_or(1, c_int::from)
}
