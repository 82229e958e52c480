//! Where ranks listen for each other: within a node by default, and on the network only where the id
//! names an address.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::id::UniqueId;
use crate::environment;
use crate::error::{Error, Result, bail, error};

/// An address that does not answer holds up the other handshakes for this long.
const DIAL: Duration = Duration::from_millis(250);

/// Names a folder for the sockets. An abstract socket is seen only within one network namespace, and
/// a file by all who have its folder.
const FOLDER: &str = "TRTAR_SOCKET_DIR";

pub(super) fn socket_folder() -> Option<PathBuf> {
    environment::path(FOLDER)
}

/// By default an abstract Unix socket, which leaves no file behind. Any user can list such names, so
/// the name holds a hash of the id and not the id.
pub(super) fn local_address(id: &UniqueId, rank: usize) -> Result<SockAddr> {
    let user = rustix::process::geteuid().as_raw();
    let group = &id.sign(b"address").to_hex()[..32];
    let Some(folder) = socket_folder() else {
        return SockAddr::unix(format!("\0trt-allreduce/{user}/{group}/{rank}"))
            .map_err(|cause| error!(System, "cannot name a socket: {cause}"));
    };
    if !folder.is_dir() {
        bail!(InvalidArgument, "{FOLDER}={folder:?} is not a folder");
    }
    SockAddr::unix(folder.join(format!("{group}.{rank}"))).map_err(|_| {
        error!(
            InvalidArgument,
            "{FOLDER}={folder:?} is too long for a socket: use at most 72 bytes"
        )
    })
}

pub(super) fn remove_file_of(address: &SockAddr) {
    address.as_pathname().into_iter().for_each(|path| _ = std::fs::remove_file(path));
}

/// `None` if another process holds this rank's address within the node.
pub(super) fn listen(address: &SockAddr, rank: usize) -> Result<Option<Socket>> {
    // A rank that was killed while it joined has left a file at which nobody answers.
    if address.as_pathname().is_some() && dial(address)?.is_none() {
        remove_file_of(address);
    }
    let listener = open(address)?;
    let bind = || {
        listener.set_reuse_address(true)?;
        listener.bind(address)?;
        listener.listen(128)?;
        listener.set_nonblocking(true)
    };
    match (bind(), address.as_socket()) {
        (Ok(()), _) => Ok(Some(listener)),
        (Err(cause), Some(address)) => bail!(
            System,
            "cannot listen on {address}: {cause}. Name a free port of rank {rank}'s host, or end \
             the rank of an earlier launch that holds it"
        ),
        (Err(cause), None) if cause.kind() == io::ErrorKind::AddrInUse => Ok(None),
        (Err(cause), None) => bail!(System, "cannot listen for the other ranks: {cause}"),
    }
}

fn open(address: &SockAddr) -> Result<Socket> {
    Socket::new(address.domain(), Type::STREAM, None).map_err(no_socket)
}

fn no_socket(cause: io::Error) -> Error {
    let remedy =
        if cause.raw_os_error() == Some(libc::EMFILE) { ": raise `ulimit -n`" } else { "" };
    error!(System, "cannot open a socket to another rank: {cause}{remedy}")
}

/// `None` if no caller is waiting.
pub(super) fn accept(listener: &Socket) -> Result<Option<Socket>> {
    match listener.accept() {
        Ok((socket, _)) => Ok(Some(socket)),
        Err(cause) => match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM) => {
                Err(no_socket(cause))
            }
            // Other errors concern one incoming connection, whose rank will dial again.
            _ => Ok(None),
        },
    }
}

/// `None` if nobody listens there yet.
pub(super) fn dial(address: &SockAddr) -> Result<Option<Socket>> {
    let socket = open(address)?;
    Ok(socket.connect_timeout(address, DIAL).ok().map(|()| socket))
}

pub(super) fn own_end(socket: &Socket) -> Result<SocketAddr> {
    let address = socket.local_addr().ok().and_then(|address| address.as_socket());
    address.ok_or_else(|| error!(System, "a socket has no address"))
}

/// Prepares a new connection. False if the peer runs as another user, which only a Unix socket can
/// tell.
pub(super) fn admit(socket: &Socket) -> bool {
    if !socket.domain().is_ok_and(|domain| domain == Domain::UNIX) {
        return socket.set_tcp_nodelay(true).is_ok();
    }
    peer_credentials(socket).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

pub(super) fn peer_credentials(socket: &Socket) -> Option<libc::ucred> {
    // rustix's wrapper fails for a peer in another PID namespace, whose process id reads as 0.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the size is the buffer's.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut peer).cast(), &mut size)
    };
    (status == 0).then_some(peer)
}

/// The same on all ranks of a node. `TRTAR_HOST` overrides it, as does `NCCL_HOSTID`.
pub(crate) fn host_name() -> String {
    let named = |variable| std::env::var(variable).ok().filter(|name| !name.is_empty());
    named("TRTAR_HOST").or_else(|| named("NCCL_HOSTID")).unwrap_or_else(machine_name)
}

pub(super) fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Sends all the bytes. A peer that has gone gives an error and not SIGPIPE, which would kill a C
/// program.
pub(super) fn send(socket: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            sent => bytes = &bytes[sent?..],
        }
    }
    Ok(())
}
