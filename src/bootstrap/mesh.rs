//! Messages between the ranks of a group, during set-up and at its end.
//!
//! Every rank talks to every other, so each sees for itself who is silent or gone.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handshake;
use super::limit::Limit;
use super::member::Member;
use crate::error::{Error, Result, bail, error, name_ranks};

/// Well within a socket's buffer, so that sending never waits for the receiver.
const MAX_MESSAGE_BYTES: usize = 32 << 10;
/// How often a wait looks at its deadline and its abort flag.
const POLL: Duration = Duration::from_millis(20);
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
        let mut sockets: Vec<_> = (0..member.world_size).map(|_| None).collect();
        let connected = handshake::connect_all(&member, &limit, &mut sockets);
        let links = sockets.into_iter().map(|socket| socket.map(Link::new).transpose());
        let links = links.collect::<io::Result<_>>();
        let links = links.map_err(|cause| error!(System, "cannot set up a socket: {cause}"))?;
        let mut mesh = Self { member, limit, links, out_of_step: None };
        connected.inspect_err(|error| mesh.report(error)).map(|()| mesh)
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
        for link in self.links.iter_mut().flatten() {
            // A peer that is gone is found, and named, when its answer is due.
            let _ = link.socket.write_all(&line);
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

/// A socket that carries lines of JSON.
struct Link {
    socket: UnixStream,
    unread: Vec<u8>,
}

impl Link {
    fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(POLL))?;
        socket.set_write_timeout(Some(POLL))?;
        Ok(Self { socket, unread: Vec::new() })
    }

    /// `None` if no whole line came within `POLL`.
    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.unread.drain(..=end).collect()));
            }
            if self.unread.len() > MAX_MESSAGE_BYTES {
                return Err(ErrorKind::InvalidData.into());
            }
            let mut chunk = [0; 4096];
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(read) => self.unread.extend(&chunk[..read]),
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return Ok(None);
                }
                Err(cause) => return Err(cause),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::common::fuzz::{damaged, for_any};
    use crate::{ErrorKind, UniqueId};

    fn join(id: UniqueId, rank: usize, world_size: usize, seconds: f64) -> Result<Mesh> {
        let limit = Limit { timeout: Duration::from_secs_f64(seconds), aborts: Vec::new() };
        Mesh::join(Member::new(id, rank, world_size)?, limit)
    }

    fn on_ranks<T: Send>(ranks: usize, body: impl Fn(UniqueId, usize) -> T + Sync) -> Vec<T> {
        let (id, body) = (UniqueId::new().unwrap(), &body);
        thread::scope(|scope| {
            let threads: Vec<_> =
                (0..ranks).map(|rank| scope.spawn(move || body(id, rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    #[test]
    fn gathers_in_rank_order_and_an_id_can_be_used_again() {
        on_ranks(5, |id, rank| {
            for _ in 0..3 {
                let gathered =
                    join(id, rank, 5, 30.0).unwrap().all_gather("testing", Ok(rank * 10));
                assert_eq!(gathered.unwrap(), [0, 10, 20, 30, 40]);
            }
        });
    }

    #[test]
    fn an_absent_rank_is_named() {
        for error in on_ranks(2, |id, rank| join(id, rank * 2, 3, 1.0).err().unwrap()) {
            assert_eq!(error.kind(), ErrorKind::Timeout);
            assert!(error.to_string().starts_with("rank 1 did not join"), "{error}");
        }
    }

    #[test]
    fn one_ranks_failure_reaches_all() {
        let errors = on_ranks(3, |id, rank| {
            let own = if rank == 1 { Err(error!(System, "out of memory")) } else { Ok(()) };
            join(id, rank, 3, 30.0).unwrap().all_gather("testing", own).unwrap_err().to_string()
        });
        assert_eq!(
            errors,
            ["rank 1 failed: out of memory", "out of memory", "rank 1 failed: out of memory"]
        );
    }

    #[test]
    fn differing_world_sizes_are_a_mismatch() {
        for error in on_ranks(2, |id, rank| join(id, rank, 2 + rank, 30.0).err().unwrap()) {
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        }
    }

    #[test]
    fn strangers_get_nothing_and_delay_nobody() {
        on_ranks(2, |id, rank| {
            let mut _silent = None;
            if rank == 1 {
                let address = handshake::address(&Member::new(id, 1, 2).unwrap(), 0).unwrap();
                let dial = || {
                    (0..30_000).find_map(|_| {
                        thread::sleep(Duration::from_millis(1));
                        UnixStream::connect_addr(&address).ok()
                    })
                };
                _silent = dial();
                let mut forger = dial().unwrap();
                forger.write_all(&[[1, 2].as_slice(), &[0; 48]].concat()).unwrap();
                let mut heard = Vec::new();
                forger.read_to_end(&mut heard).unwrap();
                assert_eq!(heard.len(), 50, "a greeting and a signature, and then the door");
            }
            assert_eq!(
                join(id, rank, 2, 30.0).unwrap().all_gather("testing", Ok(rank)).unwrap(),
                [0, 1]
            );
        });
    }

    /// Rank 0 hears these bytes from rank 1, which then leaves.
    fn hear(bytes: &[u8]) -> Result<Vec<(String, usize)>> {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(bytes).unwrap();
        theirs.shutdown(Shutdown::Write).unwrap();
        let mut mesh = Mesh {
            member: Member::new(UniqueId::new()?, 0, 2)?,
            limit: Limit { timeout: Duration::from_secs(30), aborts: Vec::new() },
            links: vec![None, Some(Link::new(ours).unwrap())],
            out_of_step: None,
        };
        mesh.all_gather("testing", Ok((String::new(), 0)))
    }

    #[test]
    fn fuzzed_messages_are_read_or_blamed_on_their_sender() {
        let failure = b"{\"Err\":{\"kind\":\"System\",\"message\":\"no\"}}\n";
        for valid in [b"{\"Ok\":[\"card\",4096]}\n".as_slice(), failure] {
            for_any(5000, damaged(valid), |bytes| match hear(&bytes) {
                Ok(values) => assert_eq!(values.len(), 2),
                Err(error) => assert!(error.to_string().starts_with("rank 1 "), "{error}"),
            });
        }
    }

    #[test]
    fn an_overlong_message_is_refused() {
        let message = |bytes| format!("{{\"Ok\":[\"{}\",1]}}\n", "x".repeat(bytes));
        assert!(hear(message(MAX_MESSAGE_BYTES - 20).as_bytes()).is_ok());
        assert_eq!(
            hear(message(2 * MAX_MESSAGE_BYTES).as_bytes()).unwrap_err().kind(),
            ErrorKind::Mismatch
        );
    }

    /// Rank 1 has met rank 0, and never rank 2.
    #[test]
    fn a_rank_stalled_by_the_silent_one_is_not_blamed() {
        on_ranks(2, |id, rank| {
            let limit =
                |seconds| Limit { timeout: Duration::from_secs(seconds), aborts: Vec::new() };
            let member = |rank| Member::new(id, rank, 3).unwrap();
            if rank == 0 {
                let error = Mesh::join(member(0), limit(3))
                    .unwrap()
                    .all_gather("testing", Ok(()))
                    .unwrap_err();
                assert!(
                    error.to_string().starts_with("rank 2 failed: rank 1 did not join"),
                    "{error}"
                );
                return None;
            }
            let mut links = [None, None, UnixStream::pair().ok().map(|pair| pair.0)];
            handshake::connect_all(&member(1), &limit(30), &mut links).unwrap();
            assert!(Mesh::join(member(2), limit(1)).is_err());
            Some(links)
        });
    }
}
