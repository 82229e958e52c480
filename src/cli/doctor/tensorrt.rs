//! Which TensorRT is on the library path, and whether the plugin loads in it.

use std::error::Error as _;

use libloading::Library;

use super::{Finding, Verdict};
use crate::plugin::Interface;

const CHECK: &str = "TensorRT";

pub(super) fn check() -> Vec<Finding> {
    let names = [11, 10, 8].into_iter().flat_map(|major| {
        ["", "_lean"].map(|kind| (major, format!("libnvinfer{kind}.so.{major}")))
    });
    let mut findings: Vec<_> = names.filter_map(|(major, name)| examine(major, &name)).collect();
    if findings.is_empty() {
        let remedy = "none found: for the plugin, put the folder of libnvinfer on LD_LIBRARY_PATH";
        findings.push(Finding::new(CHECK, Verdict::Warning, remedy));
    }
    findings
}

/// `None` if there is no such file.
fn examine(major: u32, name: &str) -> Option<Finding> {
    let failed = |why| Some(Finding::new(CHECK, Verdict::Failed, why));
    let version = match open(name) {
        Ok(version) => version,
        Err(cause) => {
            let cause = cause.source().map_or(cause.to_string(), ToString::to_string);
            let absent = cause.starts_with(name) && cause.contains("No such file");
            return failed(format!("{name} does not load: {cause}. Put what it needs on LD_LIBRARY_PATH, or install it again")).filter(|_| !absent);
        }
    };
    let found = format!("{version} in {name}");
    if (major >= 10) != (Interface::native() == Interface::V3) {
        let remedy = "this build is for other versions: for that one, build with TENSORRT_INCLUDE_DIR naming its headers";
        return Some(Finding::new(CHECK, Verdict::Warning, format!("{found}, but {remedy}")));
    }
    match crate::register_plugins() {
        Ok(()) => Some(Finding::new(CHECK, Verdict::Ok, format!("{found} takes the plugin"))),
        Err(error) => failed(format!("{found}: {error}")),
    }
}

/// Gives its version, and leaves it open for the plugin to find.
fn open(name: &str) -> Result<String, libloading::Error> {
    // SAFETY: TensorRT is made to be opened, and every version has this function.
    let version = unsafe {
        let library = Box::leak(Box::new(Library::new(name)?));
        library.get::<unsafe extern "C" fn() -> i32>("getInferLibVersion")?()
    };
    // 8.6.1 is 8601, and 10.16.1 is 101601.
    let unit = if version < 100_000 { 1000 } else { 10_000 };
    Ok(format!("{}.{}.{}", version / unit, version % unit / 100, version % 100))
}
