//! The tuning table: thresholds measured on a user's own node. docs/tuning.md has the format.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::thresholds::{Link, Thresholds};
use crate::error::{Result, bail, error};
use crate::log::log;
use crate::transport::Transport;

/// Tables outlive releases: a new format gets a new number, and every old one keeps its reader.
const FORMAT: u32 = 1;

/// Keys that format 1 has gained since its first tables. They are not written where they are null.
const OPTIONAL_KEYS: [&str; 5] =
    ["int8_above", "lossless_above", "nccl_above", "pairwise_above", "transport"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub card: String,
    pub link: Link,
    pub ranks: u32,
    /// What `auto` tries first on these GPUs: p2p or shm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<Transport>,
    #[serde(flatten)]
    pub thresholds: Thresholds,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Table {
    format: u32,
    entries: Vec<Entry>,
}

impl Default for Table {
    fn default() -> Self {
        Self { format: FORMAT, entries: Vec::new() }
    }
}

impl Table {
    pub const MAX_BYTES: usize = 1 << 20;

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        if bytes.len() > Self::MAX_BYTES {
            bail!(InvalidArgument, "it is over {} bytes long", Self::MAX_BYTES);
        }
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            bail!(InvalidArgument, "it is UTF-16: save it as UTF-8");
        }
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let malformed = |cause| error!(InvalidArgument, "{cause}");
        match serde_json::from_slice(json).map_err(malformed)? {
            Version { format: FORMAT } => {
                let table: Self = serde_json::from_slice(json).map_err(malformed)?;
                table.check_keys(&serde_json::from_slice(json).map_err(malformed)?).map(|()| table)
            }
            Version { format } => {
                bail!(InvalidArgument, "it has format {format}, and this version reads {FORMAT}")
            }
        }
    }

    /// Most thresholds mean never if left out, so a misspelt one would silently change the
    /// tuning. An unknown key is therefore an error where a threshold is missing. Elsewhere, as for
    /// a comment, it is ignored.
    fn check_keys(&self, json: &Value) -> Result<()> {
        for (index, entry) in self.entries.iter().enumerate() {
            let (given, known) = (&json["entries"][index], serde_json::json!(entry));
            if let Some(other @ (Transport::Auto | Transport::Nccl)) = entry.transport {
                bail!(
                    InvalidArgument,
                    "entry {} has the transport {other}: use p2p or shm",
                    index + 1
                );
            }
            let only_in = |one: &Value, other: &Value| {
                let is_absent = |key: &&String| {
                    !OPTIONAL_KEYS.contains(&key.as_str()) && other.get(key).is_none()
                };
                one.as_object()?.keys().find(is_absent).cloned()
            };
            match (only_in(given, &known), only_in(&known, given)) {
                (Some(unknown), Some(absent)) => bail!(
                    InvalidArgument,
                    "entry {} has the unknown key {unknown:?}, and lacks {absent:?}",
                    index + 1
                ),
                (Some(unknown), None) => {
                    log!(WARN, "the tuning table's key {unknown:?} is ignored")
                }
                (None, _) => {}
            }
        }
        Ok(())
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub fn find(&self, card: &str, link: Link, ranks: u32) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.is_for(card, link, ranks))
    }

    /// Replaces the entry for the same group, and keeps the rest.
    pub fn insert(&mut self, new: Entry) {
        self.entries.retain(|old| !old.is_for(&new.card, new.link, new.ranks));
        self.entries.push(new);
    }
}

impl Entry {
    fn is_for(&self, card: &str, link: Link, ranks: u32) -> bool {
        self.card.trim().eq_ignore_ascii_case(card) && self.link == link && self.ranks == ranks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::fuzz::{damaged, for_any};

    const FORMAT_1: &str = r#"{"format": 1, "entries": [{"card": "NVIDIA H200", "link": "nvlink",
        "ranks": 4, "one_shot_up_to": 1, "staged_above": 2, "direct_above": null, "ring_above": 4}]}"#;

    #[test]
    fn format_1_is_read_as_an_editor_may_save_it() {
        let expected = Thresholds {
            one_shot_up_to: 1,
            staged_above: Some(2),
            ring_above: Some(4),
            ..Thresholds::NEVER
        };
        for text in [
            FORMAT_1.into(),
            format!("\u{feff}{}\r\n", FORMAT_1.replace('\n', "\r\n")),
            FORMAT_1.replace("\"ranks\"", "\"note\": \"rack 7\", \"ranks\""),
            FORMAT_1.replace("\"direct_above\": null,", ""),
            FORMAT_1.replace("direct_above", "nccl_above"),
        ] {
            let table = Table::parse(text.as_bytes()).unwrap();
            assert_eq!(table.find("NVIDIA H200", Link::Nvlink, 4).unwrap().thresholds, expected);
            assert_eq!(table.find("NVIDIA H200", Link::Nvlink, 8), None);
            assert_eq!(Table::parse(table.to_json().as_bytes()), Ok(table));
        }
    }

    #[test]
    fn the_threshold_of_nccl_is_saved_only_where_it_is_set() {
        let saved = |text: &str| Table::parse(text.as_bytes()).unwrap().to_json();
        assert!(!saved(FORMAT_1).contains("nccl"));
        let with_nccl = saved(&FORMAT_1.replace("4}", "4, \"nccl_above\": 5}"));
        assert!(with_nccl.contains("\"format\": 1") && with_nccl.contains("\"nccl_above\": 5"));
    }

    #[test]
    fn other_formats_and_damage_are_refused() {
        for (text, cause) in [
            (r#"{"format": 2, "rows": []}"#.into(), "format 2"),
            (FORMAT_1.replace("nvlink", "wire"), "unknown variant `wire`"),
            (FORMAT_1.replace("one_shot_up_to", "one_shot"), "missing field `one_shot_up_to`"),
            (FORMAT_1.replace("staged_above", "staged_abov"), "unknown key \"staged_abov\""),
            (FORMAT_1.replace("ring_above", "Ring_Above"), "lacks \"ring_above\""),
            (FORMAT_1.replace("4,", "4, \"transport\": \"nccl\","), "use p2p or shm"),
            (FORMAT_1[..40].into(), "EOF"),
            (FORMAT_1.to_owned() + &" ".repeat(Table::MAX_BYTES), "over 1048576 bytes"),
            (FORMAT_1.replace("4,", &format!("4, \"x\": {}", "[".repeat(100_000))), "line 2"),
        ] {
            let message = Table::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn fuzzed_tables_are_refused_or_survive_saving() {
        for_any(20_000, damaged(FORMAT_1.as_bytes()), |bytes| {
            if let Ok(table) = Table::parse(&bytes) {
                assert_eq!(Table::parse(table.to_json().as_bytes()), Ok(table));
            }
        });
    }
}
