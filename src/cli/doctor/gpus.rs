//! The driver, the GPUs, and the link between each two.

use super::finding::{Finding, Verdict};
use crate::Device;
use crate::device::{describe_gpu, driver_version, link_between};
use crate::error::Result;
use crate::select::Link;

pub(super) fn check(needs_gpu: bool) -> Vec<Finding> {
    let found = driver_version().and_then(|version| Ok((version, Device::cuda_count()?)));
    let ((major, minor), count) = match found {
        Ok(found) => found,
        Err(why) => {
            let verdict = if needs_gpu { Verdict::Failed } else { Verdict::Warning };
            return vec![Finding::new("driver", verdict, why)];
        }
    };
    let mut findings =
        vec![Finding::new("driver", Verdict::Ok, format!("supports CUDA {major}.{minor}"))];
    for index in 0..count {
        let gpu = describe_gpu(index).map(|gpu| format!("{}, {}", gpu.name, gpu.uuid));
        findings.push(judge(format!("GPU {index}"), gpu));
    }
    for (a, b) in (0..count).flat_map(|a| (a + 1..count).map(move |b| (a, b))) {
        let link = link_between(a, b).and_then(|there| Ok(there.max(link_between(b, a)?)));
        let words = link.map(|link| match link {
            Link::Shared => "are one GPU",
            Link::Nvlink => "peer access over NVLink",
            Link::Pcie => "peer access over PCIe",
            Link::Host => "no peer access, so their data goes through host memory (shm)",
        });
        findings.push(judge(format!("GPUs {a}, {b}"), words));
    }
    findings
}

fn judge(check: String, outcome: Result<impl std::fmt::Display>) -> Finding {
    match outcome {
        Ok(detail) => Finding::new(check, Verdict::Ok, detail),
        Err(error) => Finding::new(check, Verdict::Failed, error),
    }
}
