//! Connects every pair of ranks, admitting only holders of the id that run as this user.
//!
//! Each rank listens on an abstract Unix socket, which leaves no file behind, and dials the ranks
//! below it. Both ends send a nonce, and then sign the other's with the id. Nothing here blocks, so
//! a silent stranger delays nobody.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Instant;

use super::id::random;
use super::limit::Limit;
use super::member::Member;
use crate::error::{Error, Result, bail, error, name_ranks};

/// A rank, a world size and a nonce.
const GREETING_BYTES: usize = 2 + 16;
const MAX_PENDING: usize = 64;

/// Gives `links` a socket for every rank but the member's own. On failure it holds those that came.
pub(super) fn connect_all(
    member: &Member,
    limit: &Limit,
    links: &mut [Option<UnixStream>],
) -> Result<()> {
    let rank = member.rank;
    let listener = listen(member).map_err(|cause| match cause.kind() {
        ErrorKind::AddrInUse => {
            error!(
                InvalidArgument,
                "rank {rank} of this group is taken: give each rank its own number"
            )
        }
        _ => error!(System, "cannot listen for the other ranks: {cause}"),
    })?;
    let mut pending: Vec<Handshake> = Vec::new();
    let start = Instant::now();
    loop {
        for lower in (0..rank).filter(|&lower| links[lower].is_none()) {
            if pending.iter().all(|handshake| handshake.dialled != Some(lower))
                && let Ok(socket) =
                    address(member, lower).and_then(|at| UnixStream::connect_addr(&at))
            {
                pending.extend(Handshake::begin(member, socket, Some(lower)));
            }
        }
        for socket in listener.incoming().map_while(io::Result::ok).take(MAX_PENDING) {
            pending.extend(Handshake::begin(member, socket, None));
        }
        pending.drain(..pending.len().saturating_sub(MAX_PENDING));

        for mut handshake in std::mem::take(&mut pending) {
            match handshake.advance(member) {
                Ok(Some(peer)) => links[check(member, peer)?] = Some(handshake.socket),
                Ok(None) => pending.push(handshake),
                Err(cause) => tracing::debug!("turned a connection away: {cause}"),
            }
        }
        let missing: Vec<_> = member.peers().filter(|&peer| links[peer].is_none()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        if !limit.pause(start)? {
            return Err(absent(missing, limit));
        }
    }
}

fn absent(ranks: Vec<usize>, limit: &Limit) -> Error {
    error!(
        Timeout,
        "{} did not join within {:?}: every rank must be running, with the same unique id, as the \
         same user, on this node and in its network namespace",
        name_ranks(ranks),
        limit.timeout
    )
}

fn listen(member: &Member) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&address(member, member.rank)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Socket names are public, so this one is a hash of the id.
pub(super) fn address(member: &Member, rank: usize) -> io::Result<SocketAddr> {
    let user = rustix::process::geteuid().as_raw();
    let group = member.id.sign(b"address").to_hex();
    SocketAddr::from_abstract_name(format!("trt-allreduce/{user}/{}/{rank}", &group[..32]))
}

/// The user at the other end. rustix's call fails for one in another PID namespace, whose id is 0.
fn owner_of(socket: &UnixStream) -> Option<libc::uid_t> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the size is the buffer's.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut peer).cast(), &mut size)
    };
    (status == 0).then_some(peer.uid)
}

struct Handshake {
    socket: UnixStream,
    dialled: Option<usize>,
    greeting: [u8; GREETING_BYTES],
    /// Their greeting, and then their signature.
    received: [u8; GREETING_BYTES + blake3::OUT_LEN],
    filled: usize,
}

impl Handshake {
    fn begin(member: &Member, mut socket: UnixStream, dialled: Option<usize>) -> Option<Self> {
        if owner_of(&socket)? != rustix::process::geteuid().as_raw() {
            return None;
        }
        let mut greeting: [u8; GREETING_BYTES] = random().ok()?;
        greeting[..2].copy_from_slice(&[member.rank as u8, member.world_size as u8]);
        socket.set_nonblocking(true).ok()?;
        socket.write_all(&greeting).ok()?;
        Some(Self { socket, dialled, greeting, received: [0; _], filled: 0 })
    }

    /// Gives the other end's rank and world size once it has proved itself.
    fn advance(&mut self, member: &Member) -> io::Result<Option<(usize, usize)>> {
        let sign =
            |signer: &[u8], checker: &[u8]| member.id.sign(&[b"admit", signer, checker].concat());
        while self.filled < self.received.len() {
            let before = self.filled;
            self.filled += match self.socket.read(&mut self.received[before..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                read => read?,
            };
            if before < GREETING_BYTES && self.filled >= GREETING_BYTES {
                let signature = sign(&self.greeting, &self.received[..GREETING_BYTES]);
                self.socket.write_all(signature.as_bytes())?;
            }
        }
        let (greeting, signature) = self.received.split_at(GREETING_BYTES);
        // A stranger that echoes our own bytes gets a valid signature, but under our own rank.
        if sign(greeting, &self.greeting) != *signature || usize::from(greeting[0]) == member.rank {
            return Err(io::Error::other("it does not hold the id"));
        }
        Ok(Some((greeting[0].into(), greeting[1].into())))
    }
}

fn check(member: &Member, (rank, world_size): (usize, usize)) -> Result<usize> {
    if world_size != member.world_size || rank >= world_size {
        bail!(
            Mismatch,
            "ranks disagree on the world size: rank {} has {}, and rank {rank} has {world_size}",
            member.rank,
            member.world_size
        );
    }
    Ok(rank)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::UniqueId;
    use crate::common::fuzz::{damaged, for_any};

    #[test]
    fn no_fuzzed_greeting_is_admitted() {
        let member = Member::new(UniqueId::new().unwrap(), 0, 2).unwrap();
        let plausible = [[1, 2].as_slice(), &[0; 48]].concat();
        for_any(5000, damaged(&plausible), |bytes| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            theirs.write_all(&bytes).unwrap();
            let outcome = Handshake::begin(&member, ours, None).unwrap().advance(&member);
            assert!(if bytes.len() < plausible.len() {
                outcome.is_ok_and(|peer| peer.is_none())
            } else {
                outcome.is_err()
            });
        });
    }
}
