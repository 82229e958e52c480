//! The secret that makes a set of ranks a group.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, bail, error};

const MAGIC: [u8; 8] = *b"TRTARID\x01";

/// Made once, in any process, and handed to every rank. Whoever holds it and runs as the same user
/// can join the group and so reach its memory.
///
/// As text it is hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; 32]);

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes), with room to spare for later versions.
    pub const BYTES: usize = 128;

    /// A fresh random id. It opens nothing, so the process that makes it need not be a rank.
    pub fn new() -> Result<Self> {
        random().map(Self)
    }

    /// The form to send to other ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..40].copy_from_slice(&self.0);
        bytes
    }

    /// The reverse of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk) {
            Some(&secret) if bytes.len() == Self::BYTES => Ok(Self(secret)),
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
        Self(blake3::derive_key("trt-allreduce job id", name.as_bytes()))
    }

    /// Another id, which reveals nothing of this one.
    pub(crate) fn derive(&self, purpose: &str) -> Self {
        Self(self.sign(format!("derive {purpose}").as_bytes()).into())
    }

    pub(super) fn sign(&self, message: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.0, message)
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
        assert!(UniqueId::from_bytes(&id.to_bytes()[..127]).is_err());
        assert!(UniqueId::from_bytes(&[0; UniqueId::BYTES]).is_err());
    }

    #[test]
    fn fuzzed_text_is_refused_or_names_its_own_secret() {
        for_any(20_000, damaged(UniqueId([7; 32]).to_string().as_bytes()), |bytes| {
            let text = String::from_utf8_lossy(&bytes);
            if let Ok(id) = text.parse::<UniqueId>() {
                assert!(text.to_lowercase().contains(&hex::encode(id.0)));
            }
        });
    }
}
