//! Connects ranks, admitting only holders of the id and, within a node, only this user.
//!
//! Each rank listens, and dials the ranks below it. Both ends send a nonce, and then sign the other's
//! with the id. No read blocks, so a silent stranger delays nobody.

use std::io::{self, ErrorKind, Read};
use std::time::Instant;

use socket2::{SockAddr, Socket};

use super::id::random;
use super::limit::Limit;
use super::link::Link;
use super::member::Member;
use super::transport::{self, send};
use crate::error::{Error, Result, bail, error, name_ranks};

/// A rank, a world size and a nonce.
const GREETING_BYTES: usize = 2 + 16;
const MAX_PENDING: usize = 128;

/// Fills `links` for the ranks `below`, at those addresses, and with a listener for all ranks above.
/// On failure it holds those that came.
pub(super) fn connect(
    member: &Member,
    limit: &Limit,
    listener: Option<&Socket>,
    below: &[SockAddr],
    links: &mut [Option<Link>],
) -> Result<()> {
    let wanted = |&peer: &usize| peer < below.len() || (peer > member.rank && listener.is_some());
    let mut pending: Vec<Handshake> = Vec::new();
    let start = Instant::now();
    loop {
        for (lower, address) in
            below.iter().enumerate().filter(|&(lower, _)| links[lower].is_none())
        {
            if pending.iter().all(|handshake| handshake.dialled != Some(lower))
                && let Ok(socket) = transport::dial(address)
            {
                pending.extend(Handshake::begin(member, socket, Some(lower)));
            }
        }
        for (socket, _) in std::iter::from_fn(|| listener?.accept().ok()).take(MAX_PENDING) {
            pending.extend(Handshake::begin(member, socket, None));
        }
        for mut handshake in std::mem::take(&mut pending) {
            match handshake.advance(member) {
                Ok(Some(peer)) => {
                    let link = Link::new(handshake.socket)
                        .map_err(|cause| error!(System, "cannot set up a socket: {cause}"));
                    links[check(member, peer)?] = Some(link?);
                }
                Ok(None) => pending.push(handshake),
                Err(cause) => tracing::debug!("turned a connection away: {cause}"),
            }
        }
        // The oldest callers make way. Each has been heard once, and this rank's own dials stay.
        let mut surplus = pending.len().saturating_sub(MAX_PENDING);
        pending.retain(|handshake| {
            handshake.dialled.is_some()
                || surplus.checked_sub(1).map(|less| surplus = less).is_none()
        });
        let missing: Vec<_> =
            member.peers().filter(wanted).filter(|&peer| links[peer].is_none()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        if !limit.pause(start)? {
            return Err(absent(member, missing, limit));
        }
    }
}

fn absent(member: &Member, ranks: Vec<usize>, limit: &Limit) -> Error {
    let place = match member.id.address() {
        Some(address) => format!("and reach rank 0 at {address} and the others on any port"),
        None => "as the same user, on this node and in its network namespace".into(),
    };
    error!(
        Timeout,
        "{} did not join within {:?}: every rank must be running, with the same unique id, {place}",
        name_ranks(ranks),
        limit.timeout
    )
}

struct Handshake {
    socket: Socket,
    dialled: Option<usize>,
    greeting: [u8; GREETING_BYTES],
    /// Their greeting, and then their signature.
    received: [u8; GREETING_BYTES + blake3::OUT_LEN],
    filled: usize,
}

impl Handshake {
    fn begin(member: &Member, socket: Socket, dialled: Option<usize>) -> Option<Self> {
        if !transport::admit(&socket) {
            return None;
        }
        let mut greeting: [u8; GREETING_BYTES] = random().ok()?;
        greeting[..2].copy_from_slice(&[member.rank as u8, member.world_size as u8]);
        socket.set_nonblocking(true).ok()?;
        send(&socket, &greeting).ok()?;
        Some(Self { socket, dialled, greeting, received: [0; _], filled: 0 })
    }

    /// Gives the other end's rank and world size once it has proved itself.
    fn advance(&mut self, member: &Member) -> io::Result<Option<(usize, usize)>> {
        // On a network anyone can dial two ranks, and pass each the other's words. So a signature
        // says whether its signer dialled.
        let sign = |dialled: bool, signer: &[u8], checker: &[u8]| {
            let purpose =
                if dialled && member.id.address().is_some() { b"enter" } else { b"admit" };
            member.id.sign(&[purpose, signer, checker].concat())
        };
        let dialled = self.dialled.is_some();
        while self.filled < self.received.len() {
            let before = self.filled;
            self.filled += match self.socket.read(&mut self.received[before..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                read => read?,
            };
            if before < GREETING_BYTES && self.filled >= GREETING_BYTES {
                let signature = sign(dialled, &self.greeting, &self.received[..GREETING_BYTES]);
                send(&self.socket, signature.as_bytes())?;
            }
        }
        let (greeting, signature) = self.received.split_at(GREETING_BYTES);
        // A stranger that echoes our own bytes gets a valid signature, but under our own rank.
        if sign(!dialled, greeting, &self.greeting) != *signature
            || usize::from(greeting[0]) == member.rank
        {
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
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::UniqueId;
    use crate::common::fuzz::{damaged, for_any};

    #[test]
    fn two_listeners_cannot_be_relayed_to_each_other() {
        let id = UniqueId::new().unwrap().at("127.0.0.1:1").unwrap();
        let members = [1, 2].map(|rank| Member::new(id, rank, 3).unwrap());
        let (one, other) = UnixStream::pair().unwrap();
        let mut ends = [(&members[0], one), (&members[1], other)].map(|(member, socket)| {
            (member, Handshake::begin(member, socket.into(), None).unwrap())
        });
        assert!(ends[0].1.advance(ends[0].0).unwrap().is_none());
        assert!(ends.iter_mut().rev().all(|(member, end)| end.advance(member).is_err()));
    }

    #[test]
    fn no_fuzzed_greeting_is_admitted() {
        let member = Member::new(UniqueId::new().unwrap(), 0, 2).unwrap();
        let plausible = [[1, 2].as_slice(), &[0; 48]].concat();
        for_any(5000, damaged(&plausible), |bytes| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            theirs.write_all(&bytes).unwrap();
            let outcome = Handshake::begin(&member, ours.into(), None).unwrap().advance(&member);
            assert!(if bytes.len() < plausible.len() {
                outcome.is_ok_and(|peer| peer.is_none())
            } else {
                outcome.is_err()
            });
        });
    }
}
