//! Host memory that processes share by passing a file descriptor.
//!
//! A memfd has no name, so it needs no common IPC namespace, takes no room in /dev/shm, and is gone
//! with its last mapping, even after a crash.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::error::{Result, error};
use crate::log::log;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Zeroed memory: its address, and its descriptor.
pub(super) fn create(bytes: usize) -> Result<(usize, OwnedFd)> {
    let create = || -> io::Result<_> {
        // Linux charges a memfd only page by page, and answers a shortage then by killing a process.
        // It refuses a private mapping of an impossible size at once, so one is tried first.
        // SAFETY: the kernel chooses a free address, and nothing uses the mapping.
        unsafe {
            munmap(mmap_anonymous(null_mut(), bytes, READ_WRITE, MapFlags::PRIVATE)?, bytes)
        }?;
        let file = memfd_create("trt-allreduce", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, bytes as u64)?;
        Ok(file)
    };
    let file = create().map_err(|cause| {
        error!(System, "cannot allocate {bytes} bytes of shared memory: {cause}")
    })?;
    Ok((map(file.as_fd(), bytes)?, file))
}

pub(super) fn map(file: BorrowedFd, bytes: usize) -> Result<usize> {
    // SAFETY: the kernel chooses a free address.
    let address = unsafe { mmap(null_mut(), bytes, READ_WRITE, MapFlags::SHARED, file, 0) };
    address
        .map(|address| address as usize)
        .map_err(|cause| error!(System, "cannot map {bytes} bytes of shared memory: {cause}"))
}

/// # Safety
/// The range came from `create` or `map`, and nothing uses it any more.
pub(super) unsafe fn unmap(address: usize, bytes: usize) {
    // SAFETY: the caller's promise.
    let _ = unsafe { munmap(address as _, bytes) };
}

/// Asks that pages which nobody has touched yet come from that NUMA node. A container's seccomp
/// profile may refuse, which costs only speed.
pub(super) fn prefer_node(address: usize, bytes: usize, node: usize) {
    let mut nodes = vec![0u64; node / 64 + 1];
    nodes[node / 64] = 1 << (node % 64);
    // SAFETY: the kernel reads one bit fewer than it is told, which is the whole mask.
    let status = unsafe {
        let bits = 64 * nodes.len() + 1;
        libc::syscall(
            libc::SYS_mbind,
            address,
            bytes,
            libc::MPOL_PREFERRED,
            nodes.as_ptr(),
            bits,
            0,
        )
    };
    if status != 0 {
        log!(DEBUG, "cannot place memory on NUMA node {node}: {}", io::Error::last_os_error());
    }
}
