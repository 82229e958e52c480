//! Sends log events to TensorRT's logger, and errors and warnings to stderr while it has none.

use std::cell::Cell;
use std::ffi::CString;
use std::fmt::Arguments;
use std::io::Write;

use tracing::Level;

use crate::abi;

thread_local! {
    static IN_PLUGIN_METHOD: Cell<bool> = const { Cell::new(false) };
}

/// Takes effect only while there is no `tracing` subscriber. A Rust program may set one at any
/// time. The shared library has its own copy of `tracing`, which never has one.
pub(crate) fn forward_tracing() {
    crate::log::set_fallback(write_line);
}

/// TensorRT's logger finder may be asked only on a thread on which TensorRT has called a plugin.
/// Other threads log to its global logger.
pub(super) fn in_plugin_method<T>(body: impl FnOnce() -> T) -> T {
    let before = IN_PLUGIN_METHOD.replace(true);
    let outcome = body();
    IN_PLUGIN_METHOD.set(before);
    outcome
}

fn write_line(level: Level, message: Arguments) {
    let line = format!("trt-allreduce: {message}");
    let severity = match level {
        Level::ERROR => abi::TRTAR_LOG_ERROR,
        Level::WARN => abi::TRTAR_LOG_WARNING,
        Level::INFO => abi::TRTAR_LOG_INFO,
        _ => abi::TRTAR_LOG_VERBOSE,
    };
    let text = CString::new(line.replace('\0', "")).unwrap_or_default();
    // SAFETY: the text ends in a zero.
    let logged =
        unsafe { abi::trtar_trt_log(severity as i32, text.as_ptr(), IN_PLUGIN_METHOD.get()) };
    if !logged && severity <= abi::TRTAR_LOG_WARNING {
        let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
    }
}
