//! The safe calls that take a description and any kind of buffer.

use trt_allreduce::cudarc::driver::CudaContext;
use trt_allreduce::cudarc::driver::sys::CUgraphInstantiate_flags_enum;
use trt_allreduce::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use trt_allreduce::{
    AllReduce, AllReduceNorm, Buffer, DType, DeviceKind, ErrorKind, Exchange, Norm, NormTensors,
    Pattern,
};

use crate::common::group::{Rank, assert_error, gpu_of, group};

on_both_devices!(
    an_exchange_of_bytes_takes_rows_and_a_tag,
    buffers_that_do_not_match_the_call_are_refused;
    gpu: cudarc_slices_and_views_are_buffers
);

fn an_exchange_of_bytes_takes_rows_and_a_tag(kind: DeviceKind) {
    let ranks = group(kind, 2);
    let call = Exchange::new(Pattern::AllGather, size_of::<f32>(), None).rows(2).tag(7);
    let load = |Rank { comm, stream }: &Rank| {
        let rank = comm.rank() as f32;
        let input = Buffer::from_slice(&[rank, 10.0 + rank], stream).unwrap();
        (input, Buffer::zeroed(4, stream).unwrap())
    };
    let mut tensors: Vec<_> = ranks.iter().map(load).collect();
    for (Rank { comm, stream }, (input, output)) in ranks.iter().zip(&mut tensors) {
        comm.run(call, input, output, stream).unwrap();
    }
    for (Rank { comm, stream }, (_, output)) in ranks.iter().zip(&tensors) {
        comm.synchronize(stream).unwrap();
        assert_eq!(output.to_vec(stream).unwrap(), [0.0, 1.0, 10.0, 11.0]);
    }
}

fn buffers_that_do_not_match_the_call_are_refused(kind: DeviceKind) {
    let Rank { comm, stream } = &group(kind, 1)[0];
    let [mut buffer, mut other, row] = [8, 8, 4].map(|n| Buffer::<f32>::zeroed(n, stream).unwrap());
    for (call, why) in [
        (AllReduce::new(9, DType::Float32), "the input has 8 elements"),
        (AllReduce::new(7, DType::Float32), "all-reduce of 7 float32"),
        (AllReduce::new(8, DType::Float16), "needs float16 in its buffers, but got float32"),
    ] {
        let error = comm.run_in_place(call, &mut buffer, stream).unwrap_err();
        assert_error(error, ErrorKind::InvalidArgument, why);
    }
    let input = Buffer::zeroed(8, stream).unwrap();
    for (rows, hidden, why) in
        [(3, 4, "3 rows of 4 elements"), (1, 8, "the weight has 4 elements, not 8")]
    {
        let (normed, new_residual) = (&mut buffer, &mut other);
        let tensors = NormTensors {
            input: &input,
            residual: &input,
            weight: &row,
            bias: None,
            normed,
            new_residual,
        };
        let call = AllReduceNorm::new(Norm::Rms, rows, hidden, DType::Float32);
        let error = comm.run_norm(call, tensors.into(), stream).unwrap_err();
        assert_error(error, ErrorKind::InvalidArgument, why);
    }
    comm.status().expect("a refused call is a call not made");
}

fn cudarc_slices_and_views_are_buffers(kind: DeviceKind) {
    let ranks = group(kind, 2);
    let load = |rank: usize| {
        let stream = CudaContext::new(gpu_of(rank)).unwrap().new_stream().unwrap();
        let input = stream.clone_htod(&[9.0, 1.0, rank as f32, 9.0]).unwrap();
        let output = stream.alloc_zeros::<f32>(3).unwrap();
        stream.synchronize().unwrap();
        (stream, input, output)
    };
    let mut tensors = [0, 1].map(load);
    let call = |count| AllReduce::new(count, DType::Float32);
    for (Rank { comm, .. }, (stream, input, output)) in ranks.iter().zip(&mut tensors) {
        comm.run(call(2), &input.slice(1..3), &mut output.slice_mut(1..), stream).unwrap();
    }
    for (Rank { comm, .. }, (stream, _, output)) in ranks.iter().zip(&mut tensors) {
        comm.run_in_place(call(3), output, stream).unwrap();
    }
    for (Rank { comm, .. }, (stream, _, output)) in ranks.iter().zip(&tensors) {
        assert_eq!(stream.clone_dtoh(output).unwrap(), [0.0, 4.0, 2.0]);
        comm.status().unwrap();
    }

    let (stream, input, _) = &mut tensors[0];
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    let captured = ranks[0].comm.run_in_place(call(4), input, stream);
    drop(stream.end_capture(CUgraphInstantiate_flags_enum(0)).unwrap());
    assert_error(captured.unwrap_err(), ErrorKind::InvalidArgument, "cannot be captured");

    let mut foreign =
        CudaContext::new(gpu_of(0)).unwrap().default_stream().alloc_zeros::<f32>(4).unwrap();
    let of_another_context = ranks[0].comm.run_in_place(call(4), &mut foreign, stream);
    assert_error(of_another_context.unwrap_err(), ErrorKind::InvalidArgument, "own Device");

    let on_host = &group(DeviceKind::Host, 1)[0].comm;
    let error = on_host.run_in_place(call(4), input, stream).unwrap_err();
    assert_error(error, ErrorKind::InvalidArgument, "own Device");
}
