//! What a stream that is being captured has recorded so far.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUgraphDependencyType, CUgraphNodeType, CUstreamCaptureStatus};

use super::driver::{self, cu};
use crate::error::Result;

pub(super) struct Capture {
    pub graph: sys::CUgraph,
    /// The node that the next launch will follow, if there is exactly one.
    last: Option<sys::CUgraphNode>,
}

impl Capture {
    /// # Safety
    /// The stream is valid, and no other thread records on it while the result is used.
    pub unsafe fn of(stream: sys::CUstream) -> Result<Option<Self>> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut graph, mut nodes, mut count) = (null_mut(), std::ptr::null(), 0);
        let id = null_mut();
        unsafe {
            cu!(cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                id,
                &mut graph,
                &mut nodes,
                &mut count
            ))?;
            let is_active = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
            Ok(is_active.then(|| Self { graph, last: (count == 1).then(|| *nodes) }))
        }
    }

    /// The function of the last node, if that is a kernel that was launched without PDL.
    pub fn last_kernel_without_pdl(&self) -> Result<Option<sys::CUfunction>> {
        // Edges have had types since CUDA 12.3.
        let (Some(node), true) = (self.last, driver::version()? >= (12, 3)) else {
            return Ok(None);
        };
        unsafe {
            let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
            cu!(cuGraphNodeGetType(node, &mut kind))?;
            if kind != CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL || has_pdl_edge(node)? {
                return Ok(None);
            }
            let mut parameters: sys::CUDA_KERNEL_NODE_PARAMS = std::mem::zeroed();
            cu!(cuGraphKernelNodeGetParams_v2(node, &mut parameters))?;
            Ok(Some(parameters.func))
        }
    }
}

/// A capture turns the launch attribute into an edge's type, and the node does not keep it.
///
/// # Safety
/// The node is valid, and the driver supports CUDA 12.3.
unsafe fn has_pdl_edge(node: sys::CUgraphNode) -> Result<bool> {
    let mut count = 0;
    unsafe {
        cu!(cuGraphNodeGetDependencies_v2(node, null_mut(), null_mut(), &mut count))?;
        if count == 0 {
            return Ok(false);
        }
        let mut nodes = vec![null_mut(); count];
        let mut edges = vec![std::mem::zeroed::<sys::CUgraphEdgeData>(); count];
        cu!(cuGraphNodeGetDependencies_v2(
            node,
            nodes.as_mut_ptr(),
            edges.as_mut_ptr(),
            &mut count
        ))?;
        let pdl = CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8;
        Ok(edges.iter().any(|edge| edge.type_ == pdl))
    }
}
