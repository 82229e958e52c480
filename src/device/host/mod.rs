//! The host backend: the GPU's kernel source on CPU threads, over shared memory.

mod queue;

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use self::queue::{Pool, Queue, Task};
use super::backend::{
    Backend, DeviceInfo, DeviceKind, Origin, Place, RawStream, Replay, Stopwatch,
};
use super::memfd;
use crate::abi::{trtar_host_pool_run, trtar_kernel};
use crate::error::{Result, bail, error, lock};
use crate::select::{Grid, Link};

/// With one thread a block, a missing block barrier would go unseen.
const THREADS: u32 = 2;
/// Enough for grids to vary with the size, and few enough threads for a small machine.
const RESIDENT_BLOCKS: u32 = 6;

#[derive(Default)]
struct Streams(Mutex<HashMap<RawStream, Arc<Queue>>>);

impl Streams {
    fn get(&self, stream: RawStream) -> Result<Arc<Queue>> {
        lock(&self.0).get(&stream).cloned().ok_or_else(|| {
            error!(InvalidArgument, "the stream is not this host device's: pass a null stream")
        })
    }

    fn push(
        &self,
        on: RawStream,
        task: impl Fn(&Pool) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.get(on)?.push(Arc::new(task))
    }
}

pub(super) struct Host {
    info: DeviceInfo,
    streams: Arc<Streams>,
    /// The bytes of each allocation, by its address.
    allocated: Mutex<HashMap<usize, usize>>,
    /// 0 for none.
    chaos_seed: u64,
}

impl Host {
    pub fn new(chaos_seed: u64) -> Result<Self> {
        let info = DeviceInfo {
            kind: DeviceKind::Host,
            name: "host".into(),
            uuid: "host".into(),
            compute_major: 0,
            resident_threads: RESIDENT_BLOCKS * THREADS,
            max_threads: THREADS,
            min_threads: THREADS,
            concurrent_processes: true,
        };
        let streams = Arc::<Streams>::default();
        lock(&streams.0).insert(RawStream::DEFAULT, Arc::new(Queue::new(chaos_seed)?));
        Ok(Self { info, streams, allocated: Mutex::default(), chaos_seed })
    }
}

impl Backend for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn link_to(&self, _: &DeviceInfo) -> Result<Link> {
        Ok(Link::Shared)
    }

    fn used_and_free(&self) -> Result<(usize, usize)> {
        let used = lock(&self.allocated).values().sum();
        // SAFETY: takes no pointer.
        let [pages, page_bytes] =
            [libc::_SC_AVPHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
        Ok((used, pages.max(0) as usize * page_bytes as usize))
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        Ok(self.allocate_shared(Place::Device, bytes)?.0)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<usize> {
        self.allocate(bytes)
    }

    fn allocate_shared(&self, _: Place, bytes: usize) -> Result<(usize, OwnedFd)> {
        memfd::create(bytes)
            .inspect(|&(address, _)| _ = lock(&self.allocated).insert(address, bytes))
    }

    fn import(
        &self,
        _: Place,
        _: &DeviceInfo,
        descriptor: BorrowedFd,
        bytes: usize,
    ) -> Result<usize> {
        memfd::map(descriptor, bytes)
    }

    fn reach(&self, _: &DeviceInfo, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn release(&self, address: usize, bytes: usize, _: Origin) {
        lock(&self.allocated).remove(&address);
        // SAFETY: the caller's promise.
        unsafe { memfd::unmap(address, bytes) };
    }

    fn create_stream(&self) -> Result<RawStream> {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let stream = RawStream(NEXT.fetch_add(1, Ordering::Relaxed));
        lock(&self.streams.0).insert(stream, Arc::new(Queue::new(self.chaos_seed)?));
        Ok(stream)
    }

    fn destroy_stream(&self, stream: RawStream) {
        // Drained while still listed, so that `wait_for_all` cannot miss its work.
        let _ = self.streams.get(stream).and_then(|queue| queue.drain());
        lock(&self.streams.0).remove(&stream);
    }

    fn wait(&self, stream: RawStream) -> Result<()> {
        let queue = self.streams.get(stream)?;
        if queue.is_capturing() {
            bail!(InvalidArgument, "a stream cannot be waited for while it is being captured");
        }
        queue.drain()
    }

    fn wait_for_all(&self) -> Result<()> {
        let queues: Vec<_> = lock(&self.streams.0).values().cloned().collect();
        let outcomes: Vec<_> = queues.iter().map(|queue| queue.drain()).collect();
        outcomes.into_iter().collect()
    }

    unsafe fn launch(
        &self,
        kernel: &'static trtar_kernel,
        grid: Grid,
        args: *const [u8],
        on: RawStream,
    ) -> Result<()> {
        let mut copy = vec![MaybeUninit::<u128>::uninit(); args.len().div_ceil(16)];
        // SAFETY: `copy` is large enough, and aligned for any argument.
        unsafe { args.cast::<u8>().copy_to_nonoverlapping(copy.as_mut_ptr().cast(), args.len()) };
        self.streams.push(on, move |pool| {
            let (entry, args) = (kernel.on_host, copy.as_ptr().cast());
            let (pool, Grid { blocks, threads, .. }) = (pool.0.as_ptr(), grid);
            // SAFETY: the caller's promise about the arguments.
            if !unsafe { trtar_host_pool_run(pool, entry, args, blocks, threads) } {
                bail!(System, "cannot start the host device's threads: raise `ulimit -u`");
            }
            Ok(())
        })
    }

    unsafe fn copy(&self, to: usize, from: usize, bytes: usize, on: RawStream) -> Result<()> {
        self.streams.push(on, move |_| {
            // SAFETY: the caller's promise.
            unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
            Ok(())
        })
    }

    unsafe fn fill(&self, to: usize, byte: u8, bytes: usize, on: RawStream) -> Result<()> {
        self.streams.push(on, move |_| {
            // SAFETY: the caller's promise.
            unsafe { std::ptr::write_bytes(to as *mut u8, byte, bytes) };
            Ok(())
        })
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        self.streams.get(stream)?.begin_capture()
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        Ok(self.streams.get(stream)?.is_capturing())
    }

    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn Replay>> {
        let tasks = self.streams.get(stream)?.end_capture();
        Ok(Box::new(Recording { streams: self.streams.clone(), tasks }))
    }

    fn stopwatch(&self) -> Result<Box<dyn Stopwatch>> {
        let marks = Arc::new(Mutex::new([Instant::now(); 2]));
        Ok(Box::new(Clock { streams: self.streams.clone(), marks }))
    }
}

struct Recording {
    streams: Arc<Streams>,
    tasks: Vec<Task>,
}

impl Replay for Recording {
    fn launch(&self, stream: RawStream) -> Result<()> {
        let queue = self.streams.get(stream)?;
        self.tasks.iter().try_for_each(|task| queue.push(task.clone()))
    }
}

struct Clock {
    streams: Arc<Streams>,
    marks: Arc<Mutex<[Instant; 2]>>,
}

impl Stopwatch for Clock {
    fn mark(&self, which: usize, stream: RawStream) -> Result<()> {
        let marks = self.marks.clone();
        self.streams.push(stream, move |_| {
            lock(&marks)[which] = Instant::now();
            Ok(())
        })
    }

    fn elapsed(&self) -> Result<Duration> {
        let [start, stop] = *lock(&self.marks);
        Ok(stop - start)
    }
}
