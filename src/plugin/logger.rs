//! Sends `tracing` events to TensorRT's logger.

use std::ffi::CString;
use std::fmt::{Debug, Write as _};
use std::io::Write as _;

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::abi;

/// Does nothing in a Rust program that has set a subscriber of its own, which then gets the events.
/// The shared library has a `tracing` to itself.
pub(crate) fn forward_tracing() {
    let _ = tracing::subscriber::set_global_default(ToTensorRt);
}

struct ToTensorRt;

impl Subscriber for ToTensorRt {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::from("trt-allreduce:");
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let severity = match *event.metadata().level() {
            Level::ERROR => abi::TRTAR_LOG_ERROR,
            Level::WARN => abi::TRTAR_LOG_WARNING,
            Level::INFO => abi::TRTAR_LOG_INFO,
            _ => abi::TRTAR_LOG_VERBOSE,
        };
        let text = CString::new(line.replace('\0', "")).unwrap_or_default();
        // SAFETY: the text ends in a zero.
        let logged = unsafe { abi::trtar_trt_log(severity as i32, text.as_ptr()) };
        if !logged && severity <= abi::TRTAR_LOG_WARNING {
            let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
        }
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
