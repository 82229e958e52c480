//! Every public item of the crate. A changed signature, field or trait stops this from compiling.
#![allow(dead_code, clippy::type_complexity)]

use std::ffi::c_void;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use trt_allreduce::{
    AllReduce, AllReduceRmsNorm, Buffer, CallCounts, Communicator, DEFAULT_GROUP, DType, Device,
    DeviceKind, Element, Error, ErrorKind, Exchange, Graph, NormTensors, Options, Pattern, Plan,
    RawStream, Result, RunPlan, Strategy, Stream, UniqueId, bf16, f16, register_plugins,
};

type Comm = Communicator;
type Norm = AllReduceRmsNorm;
type In = *const c_void;
type Out = *mut c_void;

macro_rules! implement {
    ($($type:ty),+ => $($bounds:tt)+) => {{
        fn check<T: $($bounds)+>() {}
        $(check::<$type>();)+
    }};
}

fn _traits() {
    implement!(Comm, Device, Options, Plan, Error, UniqueId => Clone + Debug + Send + Sync);
    implement!(Stream, Buffer<f16>, Buffer<bf16>, Buffer<f32> => Send + Sync);
    implement!(Graph => Send);
    implement!(AllReduce, Exchange, RunPlan<'static>, CallCounts => Copy + Debug + Eq + Send + Sync);
    implement!(DType, Pattern, Strategy, RawStream => Copy + Debug + Eq + Hash + Send + Sync);
    implement!(ErrorKind, DeviceKind => Copy + Debug + Eq + Send + Sync);
    implement!(Norm => Copy + Debug + PartialEq + Send + Sync);
    implement!(NormTensors<In, Out> => Copy + Debug);
    implement!(AllReduce, Exchange, Norm, DType, Pattern, Strategy, DeviceKind, UniqueId => Display);
    implement!(DType, Strategy, UniqueId => FromStr<Err = Error>);
    implement!(Error, ErrorKind, DeviceKind => Serialize + DeserializeOwned);
    implement!(Options, RawStream, Strategy => Default);
    implement!(Error => std::error::Error + Eq);
    implement!(UniqueId => Copy + Eq);
    implement!(Plan => Eq);
    implement!(half::f16, half::bf16, f32 => Element);
}

fn _set_up(all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>, device: &Device) {
    let _: fn() -> Result<UniqueId> = UniqueId::new;
    let _: fn(UniqueId, &str) -> Result<UniqueId> = UniqueId::at;
    let _: fn(&UniqueId) -> [u8; 128] = UniqueId::to_bytes;
    let _: fn(&[u8]) -> Result<UniqueId> = UniqueId::from_bytes;
    let _: fn() -> Result<Options> = Options::from_env;
    let _: fn(&Device, usize, UniqueId, usize, &Options) -> Result<Comm> = Comm::new;
    let _: fn(&Device, &Options) -> Result<Comm> = Comm::from_env;
    let _: fn(&[Device], &Options) -> Result<Vec<Comm>> = Comm::new_all;
    let _: Result<Comm> =
        Comm::from_all_gather(device, 2usize, 0usize, all_gather, &Options::default());
    let _: fn() -> Result<()> = register_plugins;
}

#[cfg(feature = "mpi")]
fn _from_mpi(device: &Device, world: &impl mpi::traits::Communicator) -> Result<Comm> {
    Comm::from_mpi(device, world, &Options::default())
}

fn _communicator<T: Element>() {
    let _: [fn(&Comm) -> usize; 2] = [Comm::rank, Comm::world_size];
    let _: fn(&Comm) -> &Device = Comm::device;
    let _: fn(&Comm) -> bool = Comm::uses_nccl;
    let _: fn(&Comm, &str) = Comm::bind;
    let _: fn(&Comm) = Comm::abort;
    let _: fn(&Comm) -> Result<()> = Comm::status;
    let _: fn(&Comm, &Stream) -> Result<()> = Comm::synchronize;
    let _: fn(&Comm, &Stream) -> Result<CallCounts> = Comm::call_counts;
    let _: fn(&Comm, usize, &Stream) -> Result<Buffer<T>> = Comm::allocate::<T>;
    let _: [fn(&Comm, &Buffer<T>, &mut Buffer<T>, Strategy, &Stream) -> Result<()>; 4] = [
        Comm::all_reduce::<T>,
        Comm::all_gather::<T>,
        Comm::reduce_scatter::<T>,
        Comm::all_to_all::<T>,
    ];
    let _: fn(&Comm, &mut Buffer<T>, Strategy, &Stream) -> Result<()> =
        Comm::all_reduce_in_place::<T>;
    let _: fn(
        &Comm,
        NormTensors<&Buffer<T>, &mut Buffer<T>>,
        f32,
        Strategy,
        &Stream,
    ) -> Result<()> = Comm::all_reduce_rms_norm::<T>;
    let _: fn(&Comm, &Plan) -> Result<()> = Comm::prepare_plan;
    let _: fn(&Comm, &Plan, &mut Buffer<T>, Option<&mut Buffer<T>>, &Stream) -> Result<()> =
        Comm::run_plan::<T>;
    let _: unsafe fn(&Comm, AllReduce, In, Out, RawStream) -> Result<()> = Comm::enqueue;
    let _: unsafe fn(&Comm, Exchange, In, Out, RawStream) -> Result<()> = Comm::enqueue_exchange;
    let _: unsafe fn(&Comm, RunPlan, In, Out, RawStream) -> Result<()> = Comm::enqueue_plan;
    let _: unsafe fn(&Comm, Norm, NormTensors<In, Out>, RawStream) -> Result<()> =
        Comm::enqueue_rms_norm;
}

fn _device<T: Element>(stream: &Stream, enqueue: impl FnOnce() -> Result<()>) {
    let _: [fn() -> Result<Device>; 2] = [Device::current_cuda, Device::host];
    let _: fn(usize) -> Result<Device> = Device::cuda;
    let _: fn() -> Result<usize> = Device::cuda_count;
    let _: fn(u64) -> Result<Device> = Device::host_with_chaos;
    let _: fn(&Device) -> DeviceKind = Device::kind;
    let _: fn(&Device) -> &str = Device::name;
    let _: fn(&Device) -> Result<Stream> = Stream::new;
    let _: fn(&Stream) -> &Device = Stream::device;
    let _: fn(&Stream) -> RawStream = Stream::raw;
    let _: fn(&Stream) -> Result<()> = Stream::synchronize;
    let _: Result<Graph> = stream.capture(enqueue);
    let _: unsafe fn(&Graph, &Stream) -> Result<()> = Graph::launch;
    let _: fn(Out) -> RawStream = RawStream::from_ptr;
    let _: fn(RawStream) -> Out = RawStream::as_ptr;
    let _: fn(usize, &Stream) -> Result<Buffer<T>> = Buffer::zeroed;
    let _: fn(&[T], &Stream) -> Result<Buffer<T>> = Buffer::from_slice;
    let _: fn(&mut Buffer<T>, &[T], &Stream) -> Result<()> = Buffer::write;
    let _: fn(&Buffer<T>, &mut [T], &Stream) -> Result<()> = Buffer::read;
    let _: fn(&Buffer<T>, &Stream) -> Result<Vec<T>> = Buffer::to_vec;
    let _: fn(&Buffer<T>) -> usize = Buffer::len;
    let _: fn(&Buffer<T>) -> bool = Buffer::is_empty;
    let _: fn(&Buffer<T>) -> Out = Buffer::as_ptr;
    let _: (DType, fn(f32) -> T, fn(T) -> f32) = (T::DTYPE, T::from_f32, T::to_f32);
}

fn _errors(message: impl Into<String>) -> Result<Error, ()> {
    std::result::Result::Ok(Error::new(ErrorKind::System, message))
}

fn _element_bounds<T: Element>() -> impl Copy + Default + PartialEq + Send + Sync + 'static {
    T::default()
}

fn _plan(path: impl AsRef<std::path::Path>) {
    let _: Result<Plan> = Plan::load(path);
    let _: fn(&[u8]) -> Result<Plan> = Plan::parse;
    let _: fn(&Plan) -> &str = Plan::name;
    let _: [fn(&Plan) -> usize; 2] = [Plan::world_size, Plan::granule_bytes];
    let _: fn(&Plan) -> Option<Pattern> = Plan::pattern;
    let _: fn(&Plan) -> bool = Plan::allows_in_place;
    let _: fn(&Plan) -> (usize, usize) = Plan::shards;
}

/// Users build `NormTensors` with a struct literal, so a new field would break their code.
fn _fields<I: Copy, O: Copy>(it: I, out: O, counts: CallCounts, options: Options) {
    let _ = NormTensors::<I, O> {
        input: it,
        residual: it,
        weight: it,
        bias: Some(it),
        normed: out,
        new_residual: out,
    };
    let _: [u64; 2] = [counts.total, counts.direct];
    let _: (String, Duration, usize, bool) =
        (options.name, options.timeout, options.workspace_bytes, options.allow_inexact);
    let _: (Option<PathBuf>, Option<Arc<AtomicBool>>) = (options.tuning_table, options.abort_setup);
}

#[test]
fn calls_keep_their_fields_and_defaults() {
    let (half, ring) = (DType::Float16, Strategy::Ring);
    let of_sum = |it: AllReduce| (it.count, it.dtype, it.strategy, it.tag);
    let sum = AllReduce::new(3, half);
    assert_eq!(of_sum(sum), (3usize, half, Strategy::Auto, 0u32));
    assert_eq!(of_sum(sum.strategy(ring).tag(7)), (3, half, ring, 7));

    let of_norm = |it: Norm| (it.rows, it.hidden, it.dtype, it.eps, it.strategy, it.tag);
    let norm = Norm::new(3, 5, half);
    assert_eq!(of_norm(norm), (3usize, 5usize, half, 1e-6f32, Strategy::Auto, 0u32));
    assert_eq!(of_norm(norm.eps(0.5).strategy(ring).tag(7)), (3, 5, half, 0.5, ring, 7));

    let of_exchange = |it: Exchange| (it.pattern, it.count, it.rows, it.dtype, it.strategy, it.tag);
    let gather = Pattern::AllGather;
    assert_eq!(
        of_exchange(Exchange::new(gather, 3, None)),
        (gather, 3usize, 1usize, None, Strategy::Auto, 0u32)
    );
    assert_eq!(
        of_exchange(Exchange::new(gather, 3, half).rows(5).strategy(ring).tag(7)),
        (gather, 3, 5, Some(half), ring, 7)
    );

    let plan = Plan::load(super::stored("plan.json")).unwrap();
    let run = RunPlan::new(&plan, 8, half);
    assert_eq!((run.plan, run.count, run.dtype, run.tag), (&plan, 8usize, half, 0u32));
    assert_eq!(run.tag(7).tag, 7);
}

#[test]
fn enums_keep_their_codes_and_names() {
    use {DType::*, ErrorKind::*, Pattern::*, Strategy::*};
    let kinds =
        [InvalidArgument, Unavailable, System, Timeout, Mismatch, Aborted, PeerFailed, Internal];
    assert_eq!(kinds.map(|it| it as u8), [1, 2, 3, 4, 5, 6, 7, 8]);
    let names = ["auto", "oneshot", "twoshot", "ring", "nccl"];
    for (code, it) in [Auto, OneShot, TwoShot, Ring, Nccl].into_iter().enumerate() {
        assert_eq!((it as usize, &*it.to_string()), (code, names[code]));
        assert_eq!(names[code].parse(), Ok(it));
    }
    const SIZES: [usize; 3] = [Float16.size(), BFloat16.size(), Float32.size()];
    assert_eq!(SIZES, [2, 2, 4]);
    let names = ["float16", "bfloat16", "float32"];
    for (code, it) in [f16::DTYPE, bf16::DTYPE, f32::DTYPE].into_iter().enumerate() {
        assert_eq!((it as usize, &*it.to_string()), (code, names[code]));
        assert_eq!(names[code].parse(), Ok(it));
    }
    let described = |it: Pattern| format!("{} {it} {:?}", it as u8, it.shards(4usize));
    assert_eq!(
        [AllGather, ReduceScatter, AllToAll].map(described),
        ["0 all-gather (1, 4)", "1 reduce-scatter (4, 1)", "2 all-to-all (4, 4)"]
    );
    assert_eq!([DeviceKind::Cuda, DeviceKind::Host].map(|it| it.to_string()), ["cuda", "host"]);
    assert!(Strategy::ALL.starts_with(&[Auto, OneShot, TwoShot, Ring]));
    assert!(DType::ALL.starts_with(&[Float16, BFloat16, Float32]));
    assert!(Pattern::ALL.starts_with(&[AllGather, ReduceScatter, AllToAll]));
}

#[test]
fn constants_and_options_keep_their_values_and_limits_do_not_shrink() {
    const { assert!(Norm::MAX_HIDDEN >= 32_768usize && Plan::MAX_BYTES >= 8usize << 20) };
    assert_eq!((DEFAULT_GROUP, UniqueId::BYTES, Norm::DEFAULT_EPS), ("tp", 128usize, 1e-6f32));
    assert!(RawStream::DEFAULT.as_ptr().is_null());
    let Options { name, timeout, workspace_bytes, allow_inexact, .. } = Options::default();
    assert_eq!(
        (&*name, timeout.as_secs(), workspace_bytes, allow_inexact),
        ("tp", 60, 64 << 20, false)
    );
    let error = Error::new(ErrorKind::System, "why");
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::System, "why"));
}
