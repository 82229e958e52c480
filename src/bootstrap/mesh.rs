//! Messages between the ranks of a group, during set-up and at its end.
//!
//! Every rank talks to every other, so each sees for itself who is silent or gone.

use std::io::ErrorKind;
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockAddr, Socket};

use super::handshake;
use super::limit::Limit;
use super::link::Link;
use super::member::Member;
use super::transport::{listen, local_address, own_end, send};
use crate::error::{Error, Result, bail, error, name_ranks};

/// A rank that waits for the silent one is a step behind, and silent too. This is its time to say so.
const HEARING: Duration = Duration::from_millis(250);

pub(crate) struct Mesh {
    member: Member,
    limit: Limit,
    links: Vec<Option<Link>>,
    /// Once an answer has been given up on, it could be taken for the next.
    out_of_step: Option<Error>,
}

impl Mesh {
    pub fn join(member: Member, limit: Limit) -> Result<Self> {
        let links = (0..member.world_size).map(|_| None).collect();
        let mut mesh = Self { member, limit, links, out_of_step: None };
        let joined = match member.id.address() {
            None => mesh.join_within_a_node(),
            Some(root) => mesh.join_across_hosts(root),
        };
        joined.inspect_err(|error| mesh.report(error)).map(|()| mesh)
    }

    fn join_within_a_node(&mut self) -> Result<()> {
        let rank = self.member.rank;
        let addresses: Vec<_> =
            (0..=rank).map(|rank| local_address(&self.member, rank)).collect::<Result<_>>()?;
        self.connect(Some(&listen(&addresses[rank], rank)?), &addresses[..rank])
    }

    /// All meet rank 0 first. Each other rank listens on the interface by which it got there, and
    /// rank 0 passes those addresses round.
    fn join_across_hosts(&mut self, root: SocketAddr) -> Result<()> {
        const STEP: &str = "exchanging addresses";
        let Member { rank, world_size, .. } = self.member;
        if rank == 0 {
            self.connect(Some(&listen(&root.into(), 0)?), &[])?;
            let mut addresses = vec![None; world_size];
            addresses[0] = Some(Ok(root));
            self.receive_all(STEP, &mut addresses)?;
            return self
                .broadcast(&Ok(addresses.into_iter().flatten().collect::<Result<Vec<_>>>()?));
        }
        self.connect(None, &[root.into()])?;
        let to_root =
            self.links[0].as_ref().ok_or_else(|| error!(Internal, "no link to rank 0"))?;
        let listener = listen(&SocketAddr::new(own_end(&to_root.socket)?.ip(), 0).into(), rank)?;
        self.broadcast(&Ok(own_end(&listener)?))?;
        // Rank 0 waits for the rest, and knows which is missing. So it gets twice the time.
        let mut table: [Option<Result<Vec<SocketAddr>>>; 1] = [None];
        self.receive_all(STEP, &mut table).or_else(|error| {
            if error.kind() == crate::ErrorKind::Timeout {
                self.receive_all(STEP, &mut table)
            } else {
                Err(error)
            }
        })?;
        let table = table.into_iter().flatten().collect::<Result<Vec<_>>>()?.concat();
        self.connect(
            Some(&listener),
            &table.into_iter().take(rank).map(SockAddr::from).collect::<Vec<_>>(),
        )
    }

    fn connect(&mut self, listener: Option<&Socket>, below: &[SockAddr]) -> Result<()> {
        handshake::connect(&self.member, &self.limit, listener, below, &mut self.links)
    }

    pub fn member(&self) -> &Member {
        &self.member
    }

    pub fn is_out_of_step(&self) -> bool {
        self.out_of_step.is_some()
    }

    /// Every rank's value, in rank order. If any rank brings an error, all get one, and stay in
    /// step for the next exchange.
    pub fn all_gather<T>(&mut self, step: &str, own: Result<T>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.out_of_step.clone().map_or(Ok(()), Err)?;
        self.broadcast(&own)?;
        let mut answers: Vec<_> = self.links.iter().map(|_| None).collect();
        answers[self.member.rank] = Some(own);
        let heard = self.receive_all(step, &mut answers);
        // A rank's own word of its failure says more than the silence that may follow.
        let own = answers[self.member.rank].as_ref().and_then(|own| own.as_ref().err()).cloned();
        let values = own.map_or_else(|| answers.into_iter().flatten().collect(), Err);
        let Err(unheard) = heard else { return values };
        let error = values.err().unwrap_or(unheard);
        self.report(&error);
        Err(self.out_of_step.insert(error).clone())
    }

    /// Tells the peers why this rank stops, so that they do not blame it for leaving.
    pub fn report(&mut self, error: &Error) {
        let _ = self.broadcast(&Err::<(), _>(error.clone()));
    }

    fn broadcast<T: Serialize>(&mut self, message: &Result<T>) -> Result<()> {
        let mut line = serde_json::to_vec(message).map_err(|cause| error!(Internal, "{cause}"))?;
        line.push(b'\n');
        for link in self.links.iter().flatten() {
            // A peer that is gone is found, and named, when its answer is due.
            let _ = send(&link.socket, &line);
        }
        Ok(())
    }

    fn receive_all<T: DeserializeOwned>(
        &mut self,
        step: &str,
        answers: &mut [Option<Result<T>>],
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            for (peer, answer) in
                answers.iter_mut().enumerate().filter(|(_, answer)| answer.is_none())
            {
                *answer = self.receive(peer, step)?;
            }
            let silent: Vec<_> =
                (0..answers.len()).filter(|&peer| answers[peer].is_none()).collect();
            if silent.is_empty() {
                return Ok(());
            }
            let hearing = if silent.len() > 1 { HEARING } else { Duration::ZERO };
            if self.limit.expired(start + hearing)? {
                let (ranks, waited) = (name_ranks(silent), self.limit.timeout);
                bail!(Timeout, "{ranks} did not answer within {waited:?} while {step}");
            }
        }
    }

    fn receive<T: DeserializeOwned>(
        &mut self,
        peer: usize,
        step: &str,
    ) -> Result<Option<Result<T>>> {
        let line = match self.links[peer].as_mut().map(Link::read_line) {
            Some(Ok(Some(line))) => line,
            Some(Ok(None)) => return Ok(None),
            Some(Err(cause)) if cause.kind() == ErrorKind::InvalidData => Vec::new(),
            _ => bail!(PeerFailed, "rank {peer} left the group while {step}"),
        };
        match serde_json::from_slice::<Result<T>>(&line) {
            // One that is already another rank's news goes on as it is.
            Ok(answer) => Ok(Some(answer.map_err(|cause| match cause.kind() {
                crate::ErrorKind::PeerFailed => cause,
                _ => error!(PeerFailed, "rank {peer} failed: {cause}"),
            }))),
            Err(_) => bail!(
                Mismatch,
                "rank {peer} sent what this rank cannot read while {step}: use one version of \
                 trt-allreduce on all ranks"
            ),
        }
    }

    /// What a peer has reported, if any has, without waiting. No exchange may follow.
    pub fn bad_news(&mut self) -> Option<Error> {
        (0..self.links.len()).find_map(|peer| {
            self.links[peer].as_ref()?.socket.set_nonblocking(true).ok()?;
            self.receive::<()>(peer, "running").ok()??.err()
        })
    }

    /// Tells the peers that this rank is done with their memory.
    pub fn leave(&mut self) {
        for link in self.links.iter().flatten() {
            let _ = link.socket.shutdown(Shutdown::Write);
        }
    }

    /// Whether `peer` has left, or died. Waits a moment at most.
    pub fn has_left(&mut self, peer: usize) -> bool {
        self.links[peer].as_mut().is_none_or(|link| link.read_line().is_err())
    }
}

#[cfg(test)]
mod tests;
