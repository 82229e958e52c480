//! Where ranks listen for each other: within a node by default, and on the network only where the id
//! names an address.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::member::Member;
use crate::error::{Result, error};

/// An address that does not answer holds up the other handshakes for this long.
const DIAL: Duration = Duration::from_millis(250);

/// An abstract Unix socket, which leaves no file behind. Its name is public, so that is a hash of the id.
pub(super) fn local_address(member: &Member, rank: usize) -> Result<SockAddr> {
    let user = rustix::process::geteuid().as_raw();
    let group = member.id.sign(b"address").to_hex();
    let name = format!("\0trt-allreduce/{user}/{}/{rank}", &group[..32]);
    SockAddr::unix(name).map_err(|cause| error!(System, "cannot name a socket: {cause}"))
}

pub(super) fn listen(address: &SockAddr, rank: usize) -> Result<Socket> {
    let bind = || {
        let listener = Socket::new(address.domain(), Type::STREAM, None)?;
        listener.set_reuse_address(true)?;
        listener.bind(address)?;
        listener.listen(128)?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    bind().map_err(|cause: io::Error| match address.as_socket() {
        Some(address) => error!(
            System,
            "cannot listen on {address}: {cause}. Name a free port of rank {rank}'s host"
        ),
        None if cause.kind() == io::ErrorKind::AddrInUse => {
            error!(
                InvalidArgument,
                "rank {rank} of this group is taken: give each rank its own number"
            )
        }
        None => error!(System, "cannot listen for the other ranks: {cause}"),
    })
}

pub(super) fn dial(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect_timeout(address, DIAL).map(|()| socket)
}

pub(super) fn own_end(socket: &Socket) -> Result<SocketAddr> {
    let address = socket.local_addr().ok().and_then(|address| address.as_socket());
    address.ok_or_else(|| error!(System, "a socket has no address"))
}

/// Readies a fresh connection. False if it is another user's; across hosts there is no telling.
pub(super) fn admit(socket: &Socket) -> bool {
    if !socket.domain().is_ok_and(|domain| domain == Domain::UNIX) {
        return socket.set_tcp_nodelay(true).is_ok();
    }
    // rustix's call fails for a peer in another PID namespace, whose id is 0.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the size is the buffer's.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut peer).cast(), &mut size)
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

/// The same on all ranks of a node. NCCL's own way to override it holds for us too.
pub(crate) fn host_name() -> String {
    let named = |variable| std::env::var(variable).ok().filter(|name| !name.is_empty());
    named("TRTAR_HOST").or_else(|| named("NCCL_HOSTID")).unwrap_or_else(machine_name)
}

pub(super) fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// With no SIGPIPE for a peer that has gone, which would kill a C program.
pub(super) fn send(socket: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            sent => bytes = &bytes[sent?..],
        }
    }
    Ok(())
}
