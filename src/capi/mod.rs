//! The C API. `include/trt_allreduce.h` documents it, and what it asks of callers is the reason for
//! every `unsafe` block here.
#![allow(clippy::undocumented_unsafe_blocks)]

mod calls;
#[cfg(feature = "cli")]
mod command;
mod names;
mod plans;
mod products;
mod session;
mod status;

use std::ffi::{OsStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use self::status::{c_string, cleared, hand_out, required, status};
use crate::bootstrap::{Member, watching};
use crate::comm::{bound_to, timeout_from_seconds};
use crate::device::Memory;
use crate::error::{Result, bail, error};
use crate::fork::{self, ProcessMutex};
use crate::{Communicator, DEFAULT_GROUP, Device, Options, RawStream, Stream, Transport, UniqueId};

const DEVICE_CURRENT: c_int = -1;
const DEVICE_HOST: c_int = -2;
const NO_COLOR: c_int = -1;

type AllGather = unsafe extern "C" fn(*mut c_void, *const c_void, *mut c_void, usize) -> c_int;
type IdBytes = [u8; UniqueId::BYTES];

#[repr(C)]
struct COptions {
    struct_size: usize,
    name: *const c_char,
    timeout_seconds: f64,
    workspace_bytes: usize,
    tuning_table: *const c_char,
    allow_inexact: c_int,
    abort_setup: *const AtomicI32,
    exact_only: c_int,
    /// Not an `int`, which would fall in the padding that an older caller's `struct_size` covers.
    max_blocks: usize,
    transport: c_int,
    compression: *const c_char,
}

/// What `trtar_comm_alloc` has handed out.
static ALLOCATED: ProcessMutex<Vec<Arc<Memory>>> = ProcessMutex::new();

fn natural(value: c_int, name: &str) -> Result<usize> {
    value
        .try_into()
        .map_err(|_| error!(InvalidArgument, "`{name}` is {value}, and cannot be negative"))
}

unsafe fn group_name<'a>(name: *const c_char) -> Result<&'a str> {
    let name = unsafe { c_string(name) }.map_or(Ok(DEFAULT_GROUP), |name| name.to_str());
    name.map_err(|_| error!(InvalidArgument, "a group's name must be UTF-8"))
}

fn open_device(device: c_int) -> Result<Device> {
    match device {
        DEVICE_CURRENT => Device::current_cuda(),
        DEVICE_HOST => Device::host(),
        index => Device::cuda(natural(index, "device")?),
    }
}

/// A program built with an older header passes a shorter struct. The fields that it lacks are zero.
unsafe fn read_options(given: *const COptions) -> Result<COptions> {
    let mut options: COptions = unsafe { std::mem::zeroed() };
    if given.is_null() {
        return Ok(options);
    }
    let size = unsafe { given.cast::<usize>().read() };
    if size < offset_of!(COptions, abort_setup) {
        bail!(InvalidArgument, "set `options.struct_size` to sizeof(trtar_options)");
    }
    let known = size.min(size_of::<COptions>());
    unsafe { given.cast::<u8>().copy_to_nonoverlapping((&raw mut options).cast(), known) };
    Ok(options)
}

unsafe fn with_options<T>(
    given: *const COptions,
    set_up: impl FnOnce(&Options) -> Result<T>,
) -> Result<T> {
    let (given, mut options) = (unsafe { read_options(given) }?, Options::from_env()?);
    options.name = unsafe { group_name(given.name) }?.into();
    if given.timeout_seconds != 0.0 {
        options.timeout = timeout_from_seconds(given.timeout_seconds)?;
    }
    if given.workspace_bytes != 0 {
        options.workspace_bytes = given.workspace_bytes;
    }
    if given.max_blocks != 0 {
        options.max_blocks = Some(given.max_blocks);
    }
    if given.transport != 0 {
        options.transport = Transport::from_code(natural(given.transport, "transport")?)
            .ok_or_else(|| error!(InvalidArgument, "{} is no trtar_transport", given.transport))?;
    }
    if let Some(name) = unsafe { c_string(given.compression) } {
        options.compression = name.to_string_lossy().parse()?;
    }
    if let Some(path) = unsafe { c_string(given.tuning_table) } {
        let path = OsStr::from_bytes(path.to_bytes());
        options.tuning_table = (!path.is_empty()).then(|| path.into());
    }
    options.allow_inexact =
        given.allow_inexact != 0 || (options.allow_inexact && given.exact_only == 0);
    let Some(theirs) = (unsafe { given.abort_setup.as_ref() }) else { return set_up(&options) };
    // The communicator keeps `abort_setup`, but the caller's flag may be freed once this call
    // returns. So a thread copies it into a flag of our own meanwhile.
    let ours = options.abort_setup.insert(Arc::default()).clone();
    let pass_on = || ours.store(theirs.load(Ordering::Relaxed) != 0, Ordering::Relaxed);
    let outcome = watching(pass_on, || set_up(&options));
    ours.store(false, Ordering::Relaxed);
    outcome
}

unsafe fn create(
    comm: *mut *mut Communicator,
    device: c_int,
    options: *const COptions,
    join: impl FnOnce(&Device, &Options) -> Result<Communicator>,
) -> c_int {
    let set_up = |options: &Options| join(&open_device(device)?, options);
    unsafe { hand_out(comm.as_mut(), "comm", || with_options(options, set_up)) }
}

#[unsafe(no_mangle)]
extern "C" fn trtar_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn trtar_unique_id_create(id: Option<&mut IdBytes>) -> c_int {
    status(|| {
        *required(id, "id")? = UniqueId::new()?.to_bytes();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_unique_id_create_at(
    id: Option<&mut IdBytes>,
    address: *const c_char,
) -> c_int {
    status(|| {
        let address = required(unsafe { c_string(address) }, "address")?;
        *required(id, "id")? = UniqueId::new()?.at(&address.to_string_lossy())?.to_bytes();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_transport(comm: Option<&Communicator>) -> c_int {
    comm.map_or(-1, |comm| comm.transport() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_uses_nccl(comm: Option<&Communicator>) -> c_int {
    comm.map_or(-1, |comm| comm.uses_nccl().into())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_comm_create(
    comm: *mut *mut Communicator,
    device: c_int,
    world_size: c_int,
    id: Option<&IdBytes>,
    rank: c_int,
    options: *const COptions,
) -> c_int {
    let join = |device: &Device, options: &Options| {
        let id = UniqueId::from_bytes(required(id, "id")?)?;
        let (world_size, rank) = (natural(world_size, "world_size")?, natural(rank, "rank")?);
        Communicator::new(device, world_size, id, rank, options)
    };
    unsafe { create(comm, device, options, join) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_comm_create_from_env(
    comm: *mut *mut Communicator,
    device: c_int,
    options: *const COptions,
) -> c_int {
    unsafe { create(comm, device, options, Communicator::from_env) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_comm_create_from_all_gather(
    comm: *mut *mut Communicator,
    device: c_int,
    world_size: c_int,
    rank: c_int,
    all_gather: Option<AllGather>,
    user: *mut c_void,
    options: *const COptions,
) -> c_int {
    let gather = |own: &[u8], all: &mut [u8]| {
        let all_gather = required(all_gather, "all_gather")?;
        match unsafe { all_gather(user, own.as_ptr().cast(), all.as_mut_ptr().cast(), own.len()) } {
            0 => Ok(()),
            code => bail!(System, "the all-gather callback returned {code}"),
        }
    };
    let join = |device: &Device, options: &Options| {
        let (world_size, rank) = (natural(world_size, "world_size")?, natural(rank, "rank")?);
        Communicator::from_all_gather(device, world_size, rank, gather, options)
    };
    unsafe { create(comm, device, options, join) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_comm_create_all(
    comms: *mut *mut Communicator,
    devices: *const c_int,
    world_size: c_int,
    options: *const COptions,
) -> c_int {
    status(|| {
        let world_size = natural(world_size, "world_size")?;
        Member::check_world_size(world_size)?;
        if comms.is_null() || devices.is_null() {
            bail!(InvalidArgument, "`comms` or `devices` is null");
        }
        unsafe { comms.write_bytes(0, world_size) };
        let devices = unsafe { std::slice::from_raw_parts(devices, world_size) };
        let devices: Vec<_> = devices.iter().copied().map(open_device).collect::<Result<_>>()?;
        let created =
            unsafe { with_options(options, |options| Communicator::new_all(&devices, options)) }?;
        for (rank, comm) in created.into_iter().enumerate() {
            unsafe { comms.add(rank).write(Box::into_raw(Box::new(comm))) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_split(
    comm: Option<&Communicator>,
    color: c_int,
    key: c_int,
    part: Option<&mut *mut Communicator>,
) -> c_int {
    status(|| {
        let (part, comm) = (cleared(part), required(comm, "comm")?);
        let color = (color != NO_COLOR).then(|| natural(color, "color")).transpose();
        let (part, color) = comm.checked(|| Ok((required(part, "part")?, color?)))?;
        if let Some(made) = comm.split(color.map(|it| it as u32), Some(key))? {
            *part = Box::into_raw(Box::new(made));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_destroy(comm: Option<Box<Communicator>>) {
    status(|| {
        drop(comm);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_rank(comm: Option<&Communicator>) -> c_int {
    comm.map_or(-1, |comm| comm.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_world_size(comm: Option<&Communicator>) -> c_int {
    comm.map_or(-1, |comm| comm.world_size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_alloc(
    comm: Option<&Communicator>,
    bytes: usize,
    memory: Option<&mut *mut c_void>,
) -> c_int {
    status(|| {
        let (address, comm) = (cleared(memory), required(comm, "comm")?);
        let address = comm.checked(|| required(address, "memory"))?;
        let memory = comm.allocate_bytes(bytes)?;
        *address = memory.at(0);
        ALLOCATED.lock().push(memory);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_free(memory: *mut c_void) -> c_int {
    status(|| {
        let found: Vec<_> =
            ALLOCATED.lock().extract_if(.., |known| known.at(0) == memory).collect();
        // A forked child starts with an empty list, so there an unknown address may be the
        // parent's.
        if found.is_empty() && !memory.is_null() && fork::generation() == 0 {
            bail!(
                InvalidArgument,
                "{memory:?} did not come from trtar_comm_alloc, or is freed already"
            );
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_call_counts(
    comm: Option<&Communicator>,
    total: Option<&mut u64>,
    direct: Option<&mut u64>,
) -> c_int {
    status(|| {
        let comm = required(comm, "comm")?;
        let counts = comm.call_counts(&Stream::new(comm.device())?)?;
        (*required(total, "total")?, *required(direct, "direct")?) = (counts.total, counts.direct);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_status(comm: Option<&Communicator>) -> c_int {
    status(|| required(comm, "comm")?.status())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_comm_synchronize(
    comm: Option<&Communicator>,
    stream: *mut c_void,
) -> c_int {
    status(|| {
        let comm = required(comm, "comm")?;
        comm.device().wait(RawStream::from_ptr(stream))?;
        comm.status()
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_abort(comm: Option<&Communicator>) -> c_int {
    status(|| required(comm, "comm").map(Communicator::abort))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_comm_bind(comm: Option<&Communicator>, group: *const c_char) -> c_int {
    status(|| required(comm, "comm")?.try_bind(unsafe { group_name(group) }?))
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_unbind(comm: Option<&Communicator>) -> c_int {
    status(|| required(comm, "comm").map(Communicator::unbind))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_comm_refuse(comm: Option<&Communicator>, why: *const c_char) -> c_int {
    let why = unsafe { c_string(why) }.unwrap_or(c"no reason was given").to_string_lossy();
    status(|| required(comm, "comm").map(|comm| comm.refuse(&why)))
}

#[unsafe(no_mangle)]
extern "C" fn trtar_comm_id(comm: Option<&Communicator>) -> u64 {
    comm.map_or(0, Communicator::id)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn trtar_bound_comm_id(group: *const c_char, id: Option<&mut u64>) -> c_int {
    status(|| {
        *required(id, "id")? = trtar_comm_id(bound_to(unsafe { group_name(group) }?)?.as_ref());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn trtar_register_plugins() -> c_int {
    status(crate::register_plugins)
}
