//! What a forked child may do with its parent's state.
//!
//! A child has copies of the parent's objects, but none of their threads and no CUDA context, and it
//! shares their sockets and memory with the parent. Using one would hang, and dropping one would
//! take the parent out of its group. So the child refuses to use them, and leaks them.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::process::{Signal, set_parent_process_death_signal};

use crate::error::{Result, bail, lock};

/// How many forks lie between the first process that used this library and this one. Every
/// collective checks for a fork, so this reads a counter where `getpid` would make a system call.
pub(crate) fn generation() -> u32 {
    static GENERATION: AtomicU32 = AtomicU32::new(0);
    static HANDLER: Once = Once::new();
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only touches an atomic, and the library is never unloaded.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    GENERATION.load(Ordering::Relaxed)
}

/// Makes the child get SIGTERM when the thread that spawned it ends, even by SIGKILL.
pub(crate) fn terminate_with_parent(command: &mut Command) -> &mut Command {
    // SAFETY: one system call, which takes no lock and so is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) }
}

/// A value that only the process which made it may use or drop. `get` checks that. `Deref` does
/// not, and is only for reading plain data.
#[derive(Clone)]
pub(crate) struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    generation: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: generation() }
    }

    fn is_inherited(&self) -> bool {
        self.generation != generation()
    }

    pub fn get(&self) -> Result<&T> {
        if self.is_inherited() {
            bail!(
                InvalidArgument,
                "this was made before a fork, and only the parent may use it: make communicators \
                 after forking, or start processes by spawning them"
            );
        }
        Ok(&self.value)
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is the value's last use.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A static mutex whose value starts afresh in a forked child. A thread that held the parent's at
/// the fork does not exist in the child, and would never unlock it.
pub(crate) struct ProcessMutex<T>(AtomicPtr<ProcessLocal<Mutex<T>>>);

impl<T: Default + Send> ProcessMutex<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: it is null or a leaked box.
            if let Some(mutex) = unsafe { current.as_ref() }.filter(|it| !it.is_inherited()) {
                return lock(mutex);
            }
            let fresh = Box::leak(Box::new(ProcessLocal::new(Mutex::default())));
            let _ = self.0.compare_exchange(current, fresh, Ordering::Release, Ordering::Relaxed);
        }
    }
}
