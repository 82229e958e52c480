//! What the Python package needs of CUDA, and the runner of its `Session`.

use std::ffi::{c_char, c_int, c_void};

use super::status::{hand_out, required, status};
use super::{DEVICE_CURRENT, natural};
use crate::comm::Communicator;
use crate::device::{EngineStream, Owner, contexts, describe_gpu};
use crate::error::Result;
use crate::fork::ProcessLocal;
use crate::runner::{Operation, Runner};

type CRunner = ProcessLocal<Runner>;
type COwner = ProcessLocal<Owner>;

fn store<T>(to: Option<&mut T>, name: &str, make: impl FnOnce() -> Result<T>) -> c_int {
    status(|| {
        *required(to, name)? = make()?;
        Ok(())
    })
}

fn stream_of(runner: Option<&CRunner>, rank: c_int) -> Result<&std::sync::Arc<EngineStream>> {
    required(runner, "runner")?.get()?.stream(natural(rank, "rank")?)
}

/// Stores what `make` has made in `to`, and its owner in `owner`.
fn hand_out_owned(
    to: Option<&mut *mut c_void>,
    owner: Option<&mut *mut COwner>,
    make: impl FnOnce() -> Result<(*mut c_void, Owner)>,
) -> c_int {
    hand_out(owner, "owner", || {
        let (to, (made, owner)) = (required(to, "the result")?, make()?);
        *to = made;
        Ok(ProcessLocal::new(owner))
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_gpu_count(count: Option<&mut c_int>) -> c_int {
    store(count, "count", contexts::count_gpus)
}

#[unsafe(no_mangle)]
extern "C" fn trtar_gpu_name(gpu: c_int, name: Option<&mut [c_char; 256]>) -> c_int {
    store(name, "name", || {
        // The driver's own buffer has this size, and ends with a zero.
        let mut bytes = describe_gpu(natural(gpu, "gpu")?)?.name.into_bytes().into_iter().take(255);
        Ok(std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char))
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_gpu_multiprocessors(gpu: c_int, count: Option<&mut c_int>) -> c_int {
    store(count, "count", || {
        let info = describe_gpu(natural(gpu, "gpu")?)?;
        Ok((info.resident_threads / info.max_threads) as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_gpu_of(address: *const c_void, gpu: Option<&mut c_int>) -> c_int {
    store(gpu, "gpu", || contexts::gpu_of(address))
}

#[unsafe(no_mangle)]
extern "C" fn trtar_context_get(
    device: c_int,
    context: Option<&mut *mut c_void>,
    gpu: Option<&mut c_int>,
) -> c_int {
    status(|| {
        (*required(context, "context")?, *required(gpu, "gpu")?) = match device {
            DEVICE_CURRENT => contexts::current_context().unwrap_or((std::ptr::null_mut(), -1)),
            index => (contexts::primary_context(natural(index, "device")?)?, index),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_context_push(context: *mut c_void) -> c_int {
    status(|| unsafe { contexts::push_context(context) })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_context_pop() -> c_int {
    status(contexts::pop_context)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_context_synchronize(context: *mut c_void) -> c_int {
    status(|| unsafe { contexts::synchronize(context, None) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_stream_synchronize(context: *mut c_void, stream: *mut c_void) -> c_int {
    status(|| unsafe { contexts::synchronize(context, Some(stream)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_stream_allocate(
    context: *mut c_void,
    stream: *mut c_void,
    bytes: usize,
    memory: Option<&mut *mut c_void>,
    owner: Option<&mut *mut COwner>,
) -> c_int {
    hand_out_owned(memory, owner, || unsafe { contexts::allocate(context, stream, bytes) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_runner_create(
    runner: Option<&mut *mut CRunner>,
    gpus: *const c_int,
    ranks: c_int,
    pinned_bytes: usize,
    pinned: Option<&mut *mut c_void>,
) -> c_int {
    hand_out(runner, "runner", || {
        required(unsafe { gpus.as_ref() }, "gpus")?;
        let gpus = unsafe { std::slice::from_raw_parts(gpus, natural(ranks, "ranks")?) };
        let gpus: Vec<_> = gpus.iter().map(|&it| natural(it, "gpu")).collect::<Result<_>>()?;
        let mut runner = Runner::new(&gpus)?;
        *required(pinned, "pinned")? = runner.allocate_pinned(pinned_bytes)?;
        Ok(ProcessLocal::new(runner))
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_runner_destroy(runner: Option<Box<CRunner>>) {
    status(|| {
        drop(runner);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn trtar_owner_destroy(owner: Option<Box<COwner>>) {
    status(|| {
        drop(owner);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn trtar_runner_stream(
    runner: Option<&CRunner>,
    rank: c_int,
    stream: Option<&mut *mut c_void>,
) -> c_int {
    store(stream, "stream", || Ok(stream_of(runner, rank)?.raw()))
}

#[unsafe(no_mangle)]
extern "C" fn trtar_runner_attach(
    runner: Option<&CRunner>,
    rank: c_int,
    comm: Option<&Communicator>,
) -> c_int {
    status(|| required(runner, "runner")?.get()?.attach(natural(rank, "rank")?, comm.cloned()))
}

#[unsafe(no_mangle)]
extern "C" fn trtar_runner_allocate(
    runner: Option<&CRunner>,
    rank: c_int,
    bytes: usize,
    memory: Option<&mut *mut c_void>,
    owner: Option<&mut *mut COwner>,
) -> c_int {
    hand_out_owned(memory, owner, || stream_of(runner, rank)?.allocate(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn trtar_runner_begin_capture(runner: Option<&CRunner>, rank: c_int) -> c_int {
    status(|| stream_of(runner, rank)?.begin_capture())
}

#[unsafe(no_mangle)]
extern "C" fn trtar_runner_end_capture(
    runner: Option<&CRunner>,
    rank: c_int,
    graph: Option<&mut *mut c_void>,
    owner: Option<&mut *mut COwner>,
) -> c_int {
    hand_out_owned(graph, owner, || stream_of(runner, rank)?.end_capture())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_runner_run(
    runner: Option<&CRunner>,
    operations: *const u8,
    count: usize,
    has_ended: Option<&mut c_int>,
) -> c_int {
    store(has_ended, "has_ended", || {
        required(unsafe { operations.as_ref() }, "operations")?;
        // Python passes the content of a `bytes`, of whose alignment it promises nothing.
        let read = |index| unsafe { operations.cast::<Operation>().add(index).read_unaligned() };
        let operations: Vec<_> = (0..count).map(read).collect();
        unsafe { required(runner, "runner")?.get()?.run(&operations) }.map(c_int::from)
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_runner_wait(runner: Option<&CRunner>, has_ended: Option<&mut c_int>) -> c_int {
    store(has_ended, "has_ended", || required(runner, "runner")?.get()?.wait().map(c_int::from))
}
