//! Turns a plan's bytes into a JSON tree of bounded size.

use serde_json::Value;

use super::Plan;
use crate::error::{Result, bail, error};

/// The limit on objects, and that on lists. In a `serde_json` tree `{"":0}` takes some 640 bytes
/// and `[0]` 140, so the file's size alone bounds memory too loosely. MSCCL++'s own plans spend
/// over 32 bytes of text on each, and so reach the limit on size first.
const MAX_CONTAINERS: usize = 1 << 18;

/// Takes UTF-8, or UTF-16 with a byte-order mark. The parser refuses nesting beyond 128 levels.
pub(super) fn read(bytes: &[u8]) -> Result<Value> {
    if bytes.len() > Plan::MAX_BYTES {
        bail!(InvalidArgument, "a plan has at most {} MiB", Plan::MAX_BYTES >> 20);
    }
    let wide = |text: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = Vec::from_iter(text.as_chunks().0.iter().copied().map(unit));
        parse(String::from_utf16_lossy(&units).as_bytes())
    };
    match bytes {
        [0xff, 0xfe, text @ ..] => wide(text, u16::from_le_bytes),
        [0xfe, 0xff, text @ ..] => wide(text, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => parse(text),
    }
}

fn parse(text: &[u8]) -> Result<Value> {
    let (mut objects, mut lists, mut in_string, mut bytes) = (0, 0, false, text.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'{' if !in_string => objects += 1,
            b'[' if !in_string => lists += 1,
            _ => {}
        }
    }
    if objects.max(lists) > MAX_CONTAINERS {
        bail!(
            InvalidArgument,
            "a plan has at most {MAX_CONTAINERS} JSON objects and as many lists, not {objects} and {lists}"
        );
    }
    serde_json::from_slice(text)
        .map_err(|cause| error!(InvalidArgument, "not a plan in JSON: {cause}"))
}
