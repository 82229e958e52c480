//! Buffers and communicators that are used on one stream, and read or dropped from another.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use crate::common::group::*;
use crate::common::user_kernel::on_gpu;
use cudarc::driver::sys;
use trt_allreduce::{AllReduce, DType, DeviceKind, RawStream, Strategy, Stream};

on_both_devices!(
    another_stream_waits_for_a_call_on_its_buffer;
    gpu: a_graph_in_a_green_context_keeps_its_communicator,
);

/// Rank 1 is late, so rank 0's call is still running when its buffer is read or written elsewhere.
fn another_stream_waits_for_a_call_on_its_buffer(kind: DeviceKind) {
    let ranks = group(kind, 2);
    let other = Stream::new(ranks[0].comm.device()).unwrap();
    for writes in [false, true] {
        let mut tensors = [0, 1].map(|r| ranks[r].buffer(&[1f32; 64]));
        in_parallel(ranks.iter().zip(&mut tensors), |(Rank { comm, stream }, tensor)| {
            std::thread::sleep(Duration::from_millis(200) * comm.rank() as u32);
            comm.all_reduce_in_place(tensor, Strategy::Auto, stream).unwrap();
            match (comm.rank(), writes) {
                (0, false) => assert_eq!(tensor.to_vec(&other).unwrap(), [2.0; 64]),
                (0, true) => tensor.write(&[7.0; 64], &other).unwrap(),
                _ => {}
            }
        });
        assert_eq!(ranks[0].result(&tensors[0]), [if writes { 7.0 } else { 2.0 }; 64]);
        assert_eq!(ranks[1].result(&tensors[1]), [2.0; 64]);
    }
}

/// A stream of a green context that has all of a GPU. cudarc binds these only for newer drivers
/// than the crate needs.
fn green_stream(index: usize) -> sys::CUstream {
    type Handle = *mut c_void;
    let (mut resource, mut description) = ([0u64; 64], null_mut());
    let (mut context, mut stream) = (null_mut(), null_mut());
    // SAFETY: the signatures are those of `cuda.h`, and the resource has room for any version's.
    on_gpu(index, |gpu| unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        macro_rules! call {
            ($name:literal($($argument:expr => $type:ty),*)) => {
                let function = driver.get::<unsafe extern "C" fn($($type),*) -> i32>($name);
                assert_eq!(function.unwrap()($($argument),*), 0, $name)
            };
        }
        let resource = resource.as_mut_ptr();
        call!("cuDeviceGetDevResource"(gpu => i32, resource => *mut u64, 1 => i32));
        call!("cuDevResourceGenerateDesc"(&mut description => &mut Handle, resource => *mut u64, 1 => u32));
        call!("cuGreenCtxCreate"(&mut context => &mut Handle, description => Handle, gpu => i32, 1 => u32));
        call!("cuGreenCtxStreamCreate"(&mut stream => &mut Handle, context => Handle, 1 => u32, 0 => i32));
    });
    stream.cast()
}

/// Dropping a communicator cannot wait for such a graph, so the graph must not need it to.
fn a_graph_in_a_green_context_keeps_its_communicator(kind: DeviceKind) {
    let green = [0, 1].map(|rank| green_stream(gpu_of(rank)));
    let ranks = group(kind, 2);
    let tensors = [0, 1].map(|r| ranks[r].buffer(&[1f32; 64]));
    // SAFETY: the handles are live, and the tensors outlive the graphs.
    let graphs = [0, 1].map(|r| unsafe {
        let (mut graph, mut runnable, at) = (null_mut(), null_mut(), tensors[r].as_ptr());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let (call, stream) = (AllReduce::new(64, DType::Float32), green[r]);
        on_gpu(gpu_of(r), |_| {
            sys::cuStreamBeginCapture_v2(stream, mode).result().unwrap();
            ranks[r].comm.enqueue(call, at, at, RawStream::from_ptr(stream.cast())).unwrap();
            sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
            sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0).result().unwrap();
            sys::cuGraphDestroy(graph).result().unwrap();
        });
        runnable
    });
    let streams: Vec<_> = ranks.into_iter().map(|rank| rank.stream).collect();
    // SAFETY: as above.
    on_gpu(0, |_| unsafe {
        (0..2).for_each(|r| sys::cuGraphLaunch(graphs[r], green[r]).result().unwrap());
        green.iter().for_each(|&stream| sys::cuStreamSynchronize(stream).result().unwrap());
        graphs.iter().for_each(|&graph| sys::cuGraphExecDestroy(graph).result().unwrap());
    });
    for (tensor, stream) in tensors.iter().zip(&streams) {
        assert_eq!(tensor.to_vec(stream).unwrap(), [2.0; 64]);
    }
}
