//! Reads and checks MSCCL++'s execution plans, and lowers them to code for `cpp/plan_executor`. In
//! this module a plan is always one of those, and never a TensorRT engine.
//!
//! `schema` and `schema_2024` read the JSON into the form in `source`. `pieces` cuts its steps so
//! that no two partly overlap, `dry_run` orders the pieces and finds deadlocks, and `program` emits
//! the code. Nothing here touches a device.

mod buffers;
mod dry_run;
mod json;
mod pieces;
mod program;
mod schema;
mod schema_2024;
mod source;

use std::fmt;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use self::buffers::Buffers;
pub(crate) use self::program::{Code, Needs};
use self::source::{MAX_BLOCKS, Rank, read_as};
use crate::abi::TRTAR_MAX_RANKS;
use crate::dtype::DType;
use crate::error::{Result, bail, error};
use crate::layout::PACKET_BYTES;
use crate::pattern::Pattern;

/// A collective algorithm as data: an MSCCL++ execution plan that has passed its checks. Clones
/// share it.
#[derive(Clone)]
pub struct Plan(Arc<Checked>);

struct Checked {
    name: String,
    json: String,
    digest: [u8; 32],
    buffers: Buffers,
    message_bytes: RangeInclusive<u64>,
    /// By rank and block.
    codes: Vec<Vec<Code>>,
    needs: Needs,
}

#[derive(Deserialize)]
struct Head {
    #[serde(default)]
    name: String,
    #[serde(alias = "colletive")]
    collective: String,
    inplace: bool,
    #[serde(default)]
    min_message_size: u64,
    /// Read as a float, since tools that hold numbers as doubles round the usual 2^64 - 1 up, past
    /// `u64`.
    max_message_size: Option<f64>,
}

impl Plan {
    /// The limit on the size of the JSON.
    pub const MAX_BYTES: usize = 8 << 20;

    /// Reads and checks a file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(Self::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        let plan = read
            .map_err(|cause| error!(InvalidArgument, "{cause}"))
            .and_then(|_| Self::parse(&bytes));
        plan.map_err(|cause| cause.context(path.display()))
    }

    /// Reads and checks JSON of either schema. An error names the rank, the block and the step.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let document = json::read(json)?;
        if !document.is_object() {
            bail!(InvalidArgument, "a plan is a JSON object, with `collective` and `gpus`");
        }
        let head: Head = read_as(&document)?;
        let message_bytes =
            head.min_message_size..=head.max_message_size.map_or(u64::MAX, |most| most as u64);
        if message_bytes.is_empty() {
            bail!(InvalidArgument, "`min_message_size` is above `max_message_size`");
        }
        let pattern = match head.collective.as_str() {
            "allreduce" => None,
            "allgather" => Some(Pattern::AllGather),
            "reducescatter" => Some(Pattern::ReduceScatter),
            "alltoall" => Some(Pattern::AllToAll),
            other => bail!(
                InvalidArgument,
                "the collective is {other:.40}: use allreduce, allgather, reducescatter or alltoall"
            ),
        };
        let ranks = read_ranks(&document)?;
        let buffers = Buffers::new(pattern, head.inplace, &ranks)?;
        let pieces = pieces::cut(&ranks, &buffers)?;
        let dry_run = dry_run::run(&pieces.blocks)?;
        let (codes, needs) = program::lower(&pieces, &dry_run, &buffers)?;

        let mut digest = blake3::Hasher::new();
        digest.update(format!("{pattern:?} {} {needs:?}", buffers.shard).as_bytes());
        for Code { steps, operands } in codes.iter().flatten() {
            digest.update(format!("{steps:?} {operands:?}").as_bytes());
        }
        Ok(Self(Arc::new(Checked {
            name: head.name,
            json: document.to_string(),
            digest: digest.finalize().into(),
            message_bytes,
            buffers,
            codes,
            needs,
        })))
    }

    /// The name in its file.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The number of ranks that it is for.
    pub fn world_size(&self) -> usize {
        self.0.codes.len()
    }

    /// Its collective, or `None` for an all-reduce.
    pub fn pattern(&self) -> Option<Pattern> {
        self.0.buffers.pattern
    }

    /// Whether it can run in place. Every plan can run out of place.
    pub fn allows_in_place(&self) -> bool {
        self.0.buffers.in_place
    }

    /// A shard, which for an all-reduce is the whole tensor, must be a multiple of this size.
    pub fn granule_bytes(&self) -> usize {
        self.0.buffers.shard as usize * PACKET_BYTES
    }

    /// The sizes that its file allows the larger tensor.
    pub(crate) fn message_bytes(&self) -> &RangeInclusive<u64> {
        &self.0.message_bytes
    }

    /// How many shards the input has, and how many the output.
    pub fn shards(&self) -> (usize, usize) {
        self.pattern().map_or((1, 1), |pattern| pattern.shards(self.world_size()))
    }

    pub(crate) fn check_world_size(&self, ranks: usize) -> Result<()> {
        let (name, wanted) = (self.name(), self.world_size());
        if ranks != wanted {
            bail!(InvalidArgument, "plan {name:?} is for {wanted} ranks, not {ranks}");
        }
        Ok(())
    }

    pub(crate) fn check_count(&self, count: usize, dtype: DType) -> Result<()> {
        let (bytes, granule) = (count.saturating_mul(dtype.size()), self.granule_bytes());
        if !bytes.is_multiple_of(granule) {
            let part = if self.pattern().is_some() { "a shard" } else { "the tensor" };
            bail!(
                InvalidArgument,
                "plan {:?} cuts {part} into {} chunks of whole 16-byte packets, so use a multiple of {} {dtype}, not {count}",
                self.name(),
                self.0.buffers.shard,
                granule / dtype.size()
            );
        }
        let (message, allowed) =
            (bytes.saturating_mul(self.shards().0.max(self.shards().1)), self.message_bytes());
        if !allowed.contains(&(message as u64)) {
            bail!(
                InvalidArgument,
                "plan {:?} is for messages of {} to {} bytes, not {message}",
                self.name(),
                allowed.start(),
                allowed.end()
            );
        }
        Ok(())
    }

    /// Rounds a default size down to a count that the plan accepts, or up to its smallest. A
    /// minimum above 1 GiB is not followed, so that a file alone cannot cause a huge allocation.
    pub(crate) fn fit_count(&self, count: usize, dtype: DType) -> usize {
        let (granule, allowed) = (self.granule_bytes() / dtype.size(), self.message_bytes());
        let message = (self.granule_bytes() * self.shards().0.max(self.shards().1)) as u64;
        let least = (*allowed.start()).clamp(1, 1 << 30).div_ceil(message);
        ((count / granule) as u64).min(allowed.end() / message).max(least) as usize * granule
    }

    /// Its JSON with no white space, as an engine stores it.
    pub(crate) fn json(&self) -> &str {
        &self.0.json
    }

    /// A hash of the lowered code, so that files which differ only in layout or name agree.
    pub(crate) fn digest(&self) -> &[u8; 32] {
        &self.0.digest
    }

    pub(crate) fn code_of(&self, rank: usize) -> &[Code] {
        &self.0.codes[rank]
    }

    pub(crate) fn needs(&self) -> Needs {
        self.0.needs
    }

    /// How many chunks the input has, and how many the output.
    pub(crate) fn chunks(&self) -> (u32, u32) {
        (self.0.buffers.inputs, self.0.buffers.outputs)
    }
}

/// Plans are equal if they lower to the same code.
impl PartialEq for Plan {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for Plan {}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plan {:?} ({})", self.name(), hex::encode(&self.digest()[..8]))
    }
}

fn read_ranks(document: &Value) -> Result<Vec<Rank>> {
    let gpus = document["gpus"].as_array().map_or(&[][..], Vec::as_slice);
    if !(1..=TRTAR_MAX_RANKS as usize).contains(&gpus.len()) {
        bail!(
            InvalidArgument,
            "the plan has {} `gpus`, and a node 1 to {TRTAR_MAX_RANKS}",
            gpus.len()
        );
    }
    let read = |(rank, gpu): (usize, &Value)| {
        let blocks = gpu["threadblocks"].as_array().map_or(&[][..], Vec::as_slice);
        if gpu["id"] != rank || blocks.iter().enumerate().any(|(id, block)| block["id"] != id) {
            bail!(
                InvalidArgument,
                "rank {rank}: list `gpus` and `threadblocks` in the order of their ids, from 0"
            );
        }
        if blocks.len() > MAX_BLOCKS {
            bail!(
                InvalidArgument,
                "rank {rank}: the limit is {MAX_BLOCKS} blocks, not {}",
                blocks.len()
            );
        }
        let read_rank = if gpu.get("input_chunks").is_none() && gpu.get("inputChunks").is_some() {
            schema_2024::read_rank
        } else {
            schema::read_rank
        };
        read_rank(gpu, rank, gpus.len())
    };
    gpus.iter().enumerate().map(read).collect()
}
