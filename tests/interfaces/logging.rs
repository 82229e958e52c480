//! The library's log reaches a Rust application's `tracing` subscriber. A subscriber is global, so
//! the test runs itself again in a process of its own.

use std::sync::atomic::{AtomicUsize, Ordering};

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use trt_allreduce::{DeviceKind, register_plugins};

use crate::common::group::group;
use crate::common::process::run;
use crate::common::rank_process::this_test;

static EVENTS: AtomicUsize = AtomicUsize::new(0);

struct Counter;

impl Subscriber for Counter {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("trt_allreduce")
    }
    fn event(&self, _: &Event) {
        EVENTS.fetch_add(1, Ordering::Relaxed);
    }
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_subscriber_that_is_set_after_the_plugins_gets_the_events() {
    if std::env::var_os("TRTAR_TEST_ALONE").is_none() {
        run(this_test().env("TRTAR_TEST_ALONE", "1")).exits(0).says("1 passed");
        return;
    }
    // This call sets up logging whether or not it finds TensorRT, so its result does not matter.
    let _ = register_plugins();
    drop(group(DeviceKind::Host, 1));
    tracing::subscriber::set_global_default(Counter).unwrap();
    drop(group(DeviceKind::Host, 1));
    assert!(EVENTS.load(Ordering::Relaxed) > 0);
}
