//! The secret that makes a set of ranks a group.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use crate::error::{Error, Result, bail, error};

const MAGIC: [u8; 8] = *b"TRTARID\x01";

/// Made once, in any process, and handed to every rank. Whoever holds it and runs as the same user
/// can join the group and so reach its memory.
///
/// As text it is hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    secret: [u8; 32],
    /// Where rank 0 listens, for a group that may span hosts.
    address: Option<SocketAddr>,
}

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes), with room to spare for later versions.
    pub const BYTES: usize = 128;

    /// A fresh random id. It opens nothing, so the process that makes it need not be a rank.
    pub fn new() -> Result<Self> {
        random().map(|secret| Self { secret, address: None })
    }

    /// The same for a group that may span hosts, whose rank 0 will listen at this `host:port` during
    /// set-up. The name is resolved now.
    pub fn at(self, address: &str) -> Result<Self> {
        let resolved = address.trim().to_socket_addrs().ok().and_then(|mut all| all.next());
        match resolved.filter(|address| address.port() != 0 && !address.ip().is_unspecified()) {
            None => bail!(
                InvalidArgument,
                "{address:?} is no address for rank 0: use its host and a port, such as 10.0.0.1:29400"
            ),
            address => Ok(Self { address, ..self }),
        }
    }

    pub(crate) fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    pub(crate) fn within_a_node(self) -> Self {
        Self { address: None, ..self }
    }

    /// The form to send to other ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..40].copy_from_slice(&self.secret);
        let address = self.address.map(|address| address.to_string()).unwrap_or_default();
        bytes[40..][..address.len()].copy_from_slice(address.as_bytes());
        bytes
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let (&secret, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
            let text = std::str::from_utf8(rest).ok()?.trim_end_matches('\0');
            Some(Self {
                secret,
                address: if text.is_empty() { None } else { Some(text.parse().ok()?) },
            })
        };
        match read() {
            Some(id) if bytes.len() == Self::BYTES => Ok(id),
            _ => bail!(
                InvalidArgument,
                "these {} bytes are not a unique id: make one on one rank, and pass all its {} bytes",
                bytes.len(),
                Self::BYTES
            ),
        }
    }

    /// The id that all ranks of the job with this name compute.
    pub(super) fn of_job(name: &str) -> Self {
        Self { secret: blake3::derive_key("trt-allreduce job id", name.as_bytes()), address: None }
    }

    /// An id for that purpose, which every holder of this one computes alike. It reveals nothing of
    /// this one.
    pub(crate) fn derive(&self, purpose: &str) -> Self {
        Self { secret: self.sign(format!("derive {purpose}").as_bytes()).into(), ..*self }
    }

    pub(super) fn sign(&self, message: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.secret, message)
    }
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| error!(System, "no random numbers: {cause}"))?;
    Ok(bytes)
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = hex::decode(text.trim());
        Self::from_bytes(
            &bytes.map_err(|cause| error!(InvalidArgument, "not a unique id: {cause}"))?,
        )
    }
}

/// Keeps the secret out of logs.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("UniqueId(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::fuzz::{damaged, for_any};

    #[test]
    fn survives_bytes_and_text_but_not_damage() {
        let id = UniqueId::new().unwrap();
        assert_ne!(id, UniqueId::new().unwrap());
        assert_eq!(UniqueId::from_bytes(&id.to_bytes()), Ok(id));
        assert_eq!(id.to_string().parse(), Ok(id));
        for address in
            ["127.0.0.1:29400", "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff%4294967295]:65535"]
        {
            assert_eq!(id.at(address).unwrap().to_string().parse(), id.at(address));
        }
        assert!(
            ["127.0.0.1", "127.0.0.1:0", "0.0.0.0:1"].iter().all(|address| id.at(address).is_err())
        );
        assert!(UniqueId::from_bytes(&id.to_bytes()[..127]).is_err());
        assert!(UniqueId::from_bytes(&[0; UniqueId::BYTES]).is_err());
    }

    #[test]
    fn fuzzed_text_is_refused_or_names_its_own_secret() {
        for_any(
            20_000,
            damaged(UniqueId::of_job("").at("[::1]:1").unwrap().to_string().as_bytes()),
            |bytes| {
                let text = String::from_utf8_lossy(&bytes);
                if let Ok(id) = text.parse::<UniqueId>() {
                    assert!(text.to_lowercase().contains(&hex::encode(id.secret)));
                }
            },
        );
    }
}
