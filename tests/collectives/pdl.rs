//! Programmatic dependent launch (PDL), which lets a call overlap its neighbours in a stream.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys;
use trt_allreduce::{DeviceKind, Strategy, Stream};

use crate::common::group::*;
use crate::common::user_kernel::UserKernel;

on_both_devices!(
    ; gpu: neighbours_may_be_dependent_launches, a_captured_short_call_uses_pdl_where_it_gains
);

/// Both neighbours use programmatic dependent launch. The producer triggers the all-reduce's launch
/// long before it writes the input, and the consumer starts while the all-reduce still runs.
fn neighbours_may_be_dependent_launches(kind: DeviceKind) {
    let ranks = group(kind, 2);
    let kernels = [0, 1].map(|rank| UserKernel::load(gpu_of(rank)));
    for (count, strategy) in
        [8, 4104, 1 << 21].into_iter().flat_map(|count| CHOSEN.map(|strategy| (count, strategy)))
    {
        let (inputs, nans) = (random_inputs::<f32>(2, count, count as u64), vec![f32::NAN; count]);
        let mut stages =
            [0, 1].map(|r| [&inputs[r], &nans, &nans, &nans].map(|values| ranks[r].buffer(values)));
        for (r, [source, input, output, sink]) in stages.iter_mut().enumerate() {
            let Rank { comm, stream } = &ranks[r];
            kernels[r].copy(source, input, Duration::from_millis(2 + 2 * r as u64), stream);
            comm.all_reduce(input, output, strategy, stream).unwrap();
            kernels[r].copy(output, sink, Duration::ZERO, stream);
        }
        (0..2).for_each(|r| {
            assert_same(&ranks[r].result(&stages[r][3]), &exact_sum(&inputs), (strategy, count))
        });
    }
}

/// How many edges of the graph that is being captured are dependent launches.
fn pdl_edges(stream: &Stream) -> usize {
    const MOST: usize = 8;
    let (mut from, mut to, mut count) = ([null_mut(); MOST], [null_mut(); MOST], MOST);
    // SAFETY: the stream is being captured, and each array has room for `count` entries.
    unsafe {
        let (mut status, mut graph) = (std::mem::zeroed(), null_mut());
        let (raw, id) = (stream.raw().as_ptr().cast(), null_mut());
        sys::cuStreamGetCaptureInfo_v3(
            raw,
            &mut status,
            id,
            &mut graph,
            null_mut(),
            null_mut(),
            null_mut(),
        )
        .result()
        .unwrap();
        let mut edges: [sys::CUgraphEdgeData; MOST] = std::mem::zeroed();
        sys::cuGraphGetEdges_v2(
            graph,
            from.as_mut_ptr(),
            to.as_mut_ptr(),
            edges.as_mut_ptr(),
            &mut count,
        )
        .result()
        .unwrap();
        let pdl = sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8;
        edges[..count].iter().filter(|edge| edge.type_ == pdl).count()
    }
}

fn a_captured_short_call_uses_pdl_where_it_gains(kind: DeviceKind) {
    let kernel = UserKernel::load(gpu_of(0));
    if !kernel.dependent {
        return crate::common::skip(crate::common::Need::Gpu, "PDL needs Hopper or later");
    }
    let ranks = group(kind, 2);
    let Rank { comm, stream } = &ranks[0];
    let (input, mut output) = (ranks[0].buffer(&[0f32; 8]), ranks[0].buffer(&[0f32; 8]));
    let mut call_uses_pdl = || {
        let before = pdl_edges(stream);
        comm.all_reduce(&input, &mut output, Strategy::Auto, stream).unwrap();
        pdl_edges(stream) > before
    };
    let mut found = Vec::new();
    let graph = stream.capture(|| {
        kernel.launch_empty(0, stream);
        found.push(("a plain kernel", call_uses_pdl()));
        found.push(("another call", call_uses_pdl()));
        kernel.copy(&input, &input, Duration::ZERO, stream);
        found.push(("a dependent kernel", call_uses_pdl()));
        Ok(())
    });
    graph.unwrap();
    assert_eq!(
        found,
        [("a plain kernel", false), ("another call", true), ("a dependent kernel", true)]
    );
}
