//! A host stream: a thread that runs tasks in order, or a list of them while it is captured.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use crate::abi::{trtar_host_pool, trtar_host_pool_create, trtar_host_pool_destroy};
use crate::error::{Error, Result, bail, error, lock};

/// The threads that play a kernel's threads.
pub(super) struct Pool(pub NonNull<trtar_host_pool>);

// SAFETY: a pool has one user at a time, on any thread.
unsafe impl Send for Pool {}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: it is ours, and idle.
        unsafe { trtar_host_pool_destroy(self.0.as_ptr()) };
    }
}

pub(super) type Task = Arc<dyn Fn(&Pool) -> Result<()> + Send + Sync>;

enum Message {
    Run(Task),
    /// Asks for the first failure so far, once all earlier tasks have run.
    Report(mpsc::Sender<Option<Error>>),
    Stop,
}

pub(super) struct Queue {
    sender: mpsc::Sender<Message>,
    captured: Mutex<Option<Vec<Task>>>,
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    pub fn new(chaos_seed: u64) -> Result<Self> {
        // SAFETY: takes no pointer.
        let pool = NonNull::new(unsafe { trtar_host_pool_create(chaos_seed) });
        let pool = Pool(pool.ok_or_else(|| error!(System, "out of memory"))?);
        let (sender, receiver) = mpsc::channel();
        let serve = move || {
            let mut failure = None;
            for message in receiver {
                match message {
                    Message::Run(task) if failure.is_none() => failure = task(&pool).err(),
                    Message::Run(_) => {}
                    Message::Report(reply) => drop(reply.send(failure.clone())),
                    Message::Stop => break,
                }
            }
        };
        let thread = std::thread::Builder::new().name("trtar-stream".into()).spawn(serve);
        let thread = thread.map_err(|cause| error!(System, "cannot start a thread: {cause}"))?;
        Ok(Self { sender, captured: Mutex::default(), thread: Some(thread) })
    }

    pub fn push(&self, task: Task) -> Result<()> {
        match &mut *lock(&self.captured) {
            Some(tasks) => tasks.push(task),
            None => self.sender.send(Message::Run(task)).map_err(stopped)?,
        }
        Ok(())
    }

    pub fn is_capturing(&self) -> bool {
        lock(&self.captured).is_some()
    }

    pub fn drain(&self) -> Result<()> {
        let (reply, answer) = mpsc::channel();
        self.sender.send(Message::Report(reply)).map_err(stopped)?;
        answer.recv().map_err(stopped)?.map_or(Ok(()), Err)
    }

    pub fn begin_capture(&self) -> Result<()> {
        let mut captured = lock(&self.captured);
        if captured.is_some() {
            bail!(InvalidArgument, "the stream is already being captured");
        }
        *captured = Some(Vec::new());
        Ok(())
    }

    pub fn end_capture(&self) -> Vec<Task> {
        lock(&self.captured).take().unwrap_or_default()
    }
}

fn stopped<Cause>(_: Cause) -> Error {
    error!(Internal, "a host stream's thread has stopped")
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.sender.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
