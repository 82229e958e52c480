//! Lowers a plan that has passed its dry run to the kernel's three instructions: reduce-copy,
//! signal and wait.

use std::collections::{HashMap, HashSet};

use super::buffers::{Buffers, Chunk};
use super::dry_run::{DryRun, Event};
use super::pieces::{Action, Cell, Pieces};
use super::source::Buffer;
use crate::abi::{self, trtar_plan_operand, trtar_plan_step};
use crate::error::{Result, bail};

const SEND_SLOTS: u32 = abi::TRTAR_PLAN_SEND_SLOTS;
const RECEIVE_SLOTS: u32 = abi::TRTAR_PLAN_RECEIVE_SLOTS;
const MAX_INDEX: usize = u16::MAX as usize;

/// One block's steps, and the operands that they index.
#[derive(Clone, Default)]
pub(crate) struct Code {
    pub steps: Vec<trtar_plan_step>,
    pub operands: Vec<trtar_plan_operand>,
}

/// What a plan asks of the kernel and the workspace, on the rank that asks the most.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Needs {
    pub blocks: u32,
    pub scratch_chunks: u32,
    pub slots: u32,
    pub signals: u32,
    /// The denominator of a reduce-copy's `from` and `to`.
    pub whole: u32,
    pub touches_peer_tensors: bool,
    /// Whether the blocks communicate only through Lamport buffers, and their code is short enough
    /// for the kernel's fast path.
    pub has_fast_path: bool,
}

/// A reduce-copy of one cell, with its operands resolved.
struct Transfer {
    part: usize,
    sources: Vec<trtar_plan_operand>,
    targets: Vec<trtar_plan_operand>,
}

/// Gives the code by rank and block.
pub(super) fn lower(
    pieces: &Pieces,
    dry_run: &DryRun,
    buffers: &Buffers,
) -> Result<(Vec<Vec<Code>>, Needs)> {
    let action = |at: &Event| &pieces.blocks[at.rank][at.block][at.index].action;
    let mut slots = Slots::default();
    for at in &dry_run.order {
        if let Action::ReduceCopy { sources, targets } = action(at) {
            slots.note(at.rank, sources, targets)?;
        }
    }
    let mut listeners = HashMap::<Event, u8>::new();
    for (at, awaited) in &dry_run.awaited {
        others(at, awaited).for_each(|&raise| *listeners.entry(raise).or_default() |= 1 << at.rank);
    }

    let blocks = pieces.blocks.iter().map(Vec::len).max().unwrap_or(0).max(1);
    let mut codes = vec![vec![Code::default(); blocks]; pieces.blocks.len()];
    let (mut written, mut signals) = (HashSet::new(), HashMap::new());
    let mut last_block = None;
    for at in &dry_run.order {
        let code = &mut codes[at.rank][at.block];
        let is_unbroken = last_block.replace((at.rank, at.block)) == Some((at.rank, at.block));
        if let Action::ReduceCopy { sources, targets } = action(at) {
            // A merged step loads before it stores. If other blocks ran in between, the packets
            // read here may be a reply to this block's previous step, and merging the two would
            // deadlock.
            let may_join = is_unbroken || sources.iter().all(|cell| !cell.packets);
            let transfer = transfer(sources, targets, buffers, &mut written, &mut slots);
            code.add_reduce_copy(may_join, transfer, &pieces.cuts);
        } else if let Some(&ranks) = listeners.get(at) {
            signals.insert(*at, code.add_signal(ranks));
        } else if let Some(awaited) = dry_run.awaited.get(at) {
            let signal = |it: &Event| operand(it.block as u32, it.rank, signals[it]);
            code.add_wait(others(at, awaited).map(signal));
        }
    }
    // An in-place plan need not write a chunk whose input is already its result. Run out of place,
    // that chunk must still be copied to the output.
    for (rank, own) in codes.iter_mut().enumerate() {
        for (part, index) in (0..pieces.cuts.len() - 1)
            .flat_map(|part| (0..buffers.outputs).map(move |it| (part, it)))
        {
            if let (home, Some(input)) =
                buffers.locate(Chunk { rank, buffer: Buffer::Output, index })
                && !written.contains(&(home, part))
            {
                let copy = Transfer {
                    part,
                    sources: vec![chunk_operand(input)],
                    targets: vec![chunk_operand(home)],
                };
                own[(index % buffers.shard) as usize * blocks / buffers.shard as usize]
                    .add_reduce_copy(true, copy, &pieces.cuts);
            }
        }
    }
    let mut needs = Needs {
        blocks: blocks as u32,
        signals: signals.values().copied().max().unwrap_or(0).into(),
        whole: pieces.cuts[pieces.cuts.len() - 1],
        ..Needs::default()
    };
    for (rank, own) in codes.iter().enumerate() {
        own.iter().for_each(|code| code.add_needs(rank, &mut needs));
    }
    let is_short = |code: &Code| {
        code.steps.len() <= abi::TRTAR_FAST_PLAN_STEPS as usize
            && code.operands.len() <= abi::TRTAR_FAST_PLAN_OPERANDS as usize
    };
    let only_lamport =
        needs.signals == 0 && needs.scratch_chunks == 0 && !needs.touches_peer_tensors;
    let has_fast_path = only_lamport && codes.iter().flatten().all(is_short);
    Ok((codes, Needs { has_fast_path, ..needs }))
}

fn others<'a>(at: &'a Event, awaited: &'a [Event]) -> impl Iterator<Item = &'a Event> {
    awaited.iter().filter(|it| (it.rank, it.block) != (at.rank, at.block))
}

fn operand(space: u32, rank: usize, index: u16) -> trtar_plan_operand {
    trtar_plan_operand { space: space as u8, rank: rank as u8, index }
}

fn chunk_operand(Chunk { rank, buffer, index }: Chunk) -> trtar_plan_operand {
    let space = match buffer {
        Buffer::Input => abi::TRTAR_PLAN_INPUT,
        Buffer::Output => abi::TRTAR_PLAN_OUTPUT,
        Buffer::Scratch => abi::TRTAR_PLAN_SCRATCH,
    };
    operand(space, rank, index as u16)
}

fn transfer(
    sources: &[Cell],
    targets: &[Cell],
    buffers: &Buffers,
    written: &mut HashSet<(Chunk, usize)>,
    slots: &mut Slots,
) -> Transfer {
    let read = |cell: &Cell| match buffers.locate(cell.chunk) {
        _ if cell.packets => slots.next_slot(cell),
        (home, Some(input)) if !written.contains(&(home, cell.part)) => chunk_operand(input),
        (home, _) => chunk_operand(home),
    };
    let mut transfer = Transfer {
        part: sources[0].part,
        sources: sources.iter().map(read).collect(),
        targets: Vec::new(),
    };
    for cell in targets {
        if cell.packets {
            transfer.targets.extend(slots.slots_of(cell));
        } else {
            let home = buffers.locate(cell.chunk).0;
            written.insert((home, cell.part));
            transfer.targets.push(chunk_operand(home));
        }
    }
    transfer
}

/// Assigns Lamport slots to MSCCL++'s packets. Reading a slot resets it to the sentinel, so a cell
/// that is read several times needs a slot for each read.
#[derive(Default)]
struct Slots {
    cells: HashMap<Cell, Readers>,
    /// By chunk and number of the read. A chunk's parts share a slot, since they occupy different
    /// ranges of it.
    slots: HashMap<(Chunk, usize), u16>,
    slots_by_rank: [usize; abi::TRTAR_MAX_RANKS as usize],
}

#[derive(Default)]
struct Readers {
    sender: usize,
    slots: Vec<u16>,
    taken: usize,
}

impl Slots {
    fn note(&mut self, rank: usize, sources: &[Cell], targets: &[Cell]) -> Result<()> {
        for cell in sources.iter().filter(|cell| cell.packets) {
            let (readers, count) =
                (self.cells.entry(*cell).or_default(), &mut self.slots_by_rank[rank]);
            if *count == MAX_INDEX || readers.slots.len() == 64 {
                bail!(
                    InvalidArgument,
                    "rank {rank} reads over {MAX_INDEX} chunks of packets, or one of them over 64 times"
                );
            }
            let fresh = || std::mem::replace(count, *count + 1) as u16;
            readers
                .slots
                .push(*self.slots.entry((cell.chunk, readers.slots.len())).or_insert_with(fresh));
        }
        for cell in targets.iter().filter(|cell| cell.packets) {
            self.cells.entry(*cell).or_default().sender = rank;
        }
        Ok(())
    }

    /// The slot for the cell's next read. Its `rank` is the sender's, so that a timeout can name
    /// it.
    fn next_slot(&mut self, cell: &Cell) -> trtar_plan_operand {
        let readers = self.cells.entry(*cell).or_default();
        readers.taken += 1;
        operand(RECEIVE_SLOTS, readers.sender, readers.slots[readers.taken - 1])
    }

    fn slots_of(&self, cell: &Cell) -> impl Iterator<Item = trtar_plan_operand> {
        self.cells[cell].slots.iter().map(|&index| operand(SEND_SLOTS, cell.chunk.rank, index))
    }
}

impl Code {
    fn add(&mut self, kind: u32, step: trtar_plan_step) {
        self.steps.push(trtar_plan_step {
            kind: kind as u8,
            first_operand: self.operands.len() as u32,
            ..step
        });
    }

    fn last_if(&mut self, kind: u32) -> Option<&mut trtar_plan_step> {
        self.steps.last_mut().filter(|last| u32::from(last.kind) == kind)
    }

    fn add_reduce_copy(
        &mut self,
        may_join: bool,
        Transfer { part, sources, targets }: Transfer,
        cuts: &[u32],
    ) {
        let [from, to] = [part, part + 1].map(|cut| cuts[cut] as u16);
        let counts = (sources.len() as u16, targets.len() as u16);
        let operands = [sources, targets].concat();
        if let Some(last) = self.steps.last_mut()
            && may_join
            && u32::from(last.kind) == abi::TRTAR_PLAN_REDUCE_COPY
            && (last.from, (last.sources, last.targets)) == (from, counts)
            && extends(&self.operands[last.first_operand as usize..], *last, &operands)
        {
            last.count += 1;
            return;
        }
        let step = trtar_plan_step {
            sources: counts.0,
            targets: counts.1,
            count: 1,
            from,
            to,
            ..Default::default()
        };
        self.add(abi::TRTAR_PLAN_REDUCE_COPY, step);
        self.operands.extend(operands);
    }

    /// Gives the signal's number in its block, from 1. Consecutive signals are merged.
    fn add_signal(&mut self, ranks: u8) -> u16 {
        if let Some(last) = self.last_if(abi::TRTAR_PLAN_SIGNAL) {
            last.ranks |= ranks;
            return last.count;
        }
        let earlier =
            self.steps.iter().rfind(|step| u32::from(step.kind) == abi::TRTAR_PLAN_SIGNAL);
        let count = earlier.map_or(1, |signal| signal.count + 1);
        self.add(abi::TRTAR_PLAN_SIGNAL, trtar_plan_step { ranks, count, ..Default::default() });
        count
    }

    fn add_wait(&mut self, signals: impl Iterator<Item = trtar_plan_operand>) {
        for signal in signals {
            match self.last_if(abi::TRTAR_PLAN_WAIT) {
                Some(last) if last.sources < u16::MAX => last.sources += 1,
                _ => self.add(
                    abi::TRTAR_PLAN_WAIT,
                    trtar_plan_step { sources: 1, ..Default::default() },
                ),
            }
            self.operands.push(signal);
        }
    }

    fn add_needs(&self, rank: usize, needs: &mut Needs) {
        for step in
            self.steps.iter().filter(|step| u32::from(step.kind) == abi::TRTAR_PLAN_REDUCE_COPY)
        {
            for it in &self.operands[step.first_operand as usize..]
                [..usize::from(step.sources + step.targets)]
            {
                let end = u32::from(it.index) + u32::from(step.count);
                match it.space.into() {
                    SEND_SLOTS | RECEIVE_SLOTS => needs.slots = needs.slots.max(end),
                    abi::TRTAR_PLAN_SCRATCH => needs.scratch_chunks = needs.scratch_chunks.max(end),
                    _ => needs.touches_peer_tensors |= usize::from(it.rank) != rank,
                }
            }
        }
    }
}

/// Whether `next` can be merged into the step: each operand is the chunk after the step's last. The
/// kernel loads several chunks before it stores any, so `next` must also touch nothing that the
/// step writes.
fn extends(
    operands: &[trtar_plan_operand],
    step: trtar_plan_step,
    next: &[trtar_plan_operand],
) -> bool {
    let space = |it: &trtar_plan_operand| {
        if it.space == RECEIVE_SLOTS as u8 { SEND_SLOTS as u8 } else { it.space }
    };
    let gap = |a: &trtar_plan_operand, b: &trtar_plan_operand| {
        b.index.checked_sub(a.index).filter(|_| (space(a), a.rank) == (space(b), b.rank))
    };
    let sources = usize::from(step.sources);
    let is_written = |it| {
        operands[sources..].iter().any(|target| gap(target, it).is_some_and(|gap| gap < step.count))
    };
    operands.iter().zip(next).all(|(first, next)| gap(first, next) == Some(step.count))
        && !next.iter().any(is_written)
}
