//! Simulates a plan with no data, to find deadlocks and to pair each wait with the signal that ends
//! it.
//!
//! In MSCCL++ a wait takes whichever signal comes next on its channel, so the pairing can depend on
//! timing. Our kernel always uses the pairing found here. MSCCL++ could have produced it too, and
//! since it has completed once, it cannot deadlock however the blocks are scheduled.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::pieces::{Action, Cell, Piece};
use super::source::{Counter, MAX_BLOCKS};
use crate::error::{Error, Result, bail, error};

const MAX_PAIRS: usize = 1 << 20;

/// The position of a [`Piece`] in the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Event {
    pub rank: usize,
    pub block: usize,
    pub index: usize,
}

#[derive(Default)]
pub(super) struct DryRun {
    /// Every piece, after all that it depends on.
    pub order: Vec<Event>,
    /// The signals that each wait needs: at most one from each block.
    pub awaited: HashMap<Event, Vec<Event>>,
}

/// The state of a [`Counter`].
#[derive(Default)]
struct Tally {
    raised: Vec<Event>,
    lowered: usize,
    /// By rank and block, the latest raise that a wait has consumed. A block runs in order, so
    /// waiting for that one covers its earlier ones.
    used: BTreeMap<(usize, usize), Event>,
}

#[derive(Default)]
struct State {
    counters: BTreeMap<Counter, Tally>,
    /// Arrivals at barriers, by rank and barrier id.
    arrivals: HashMap<(usize, u32), Vec<Event>>,
    /// By rank and block, the index of its latest arrival in `arrivals`.
    turns: HashMap<(usize, usize), usize>,
    /// The cells to which packets have been sent.
    packets: HashSet<Cell>,
}

type Blocks<'a> = [Vec<Vec<Piece<'a>>>];

pub(super) fn run(blocks: &Blocks) -> Result<DryRun> {
    let starts = |(rank, own): (usize, &Vec<_>)| {
        (0..own.len()).map(move |block| Event { rank, block, index: 0 })
    };
    let mut next: Vec<_> = blocks.iter().enumerate().flat_map(starts).collect();
    let piece = |at: &Event| blocks[at.rank][at.block].get(at.index);
    let (mut state, mut dry_run) = (State::default(), DryRun::default());
    let mut pairs = 0;
    while !next.is_empty() {
        let before = dry_run.order.len();
        for at in &mut next {
            while let Some(Piece { label, action }) = piece(at)
                && let Some(awaited) =
                    state.try_run(*at, action).map_err(|cause| cause.context(label))?
            {
                pairs += awaited.len();
                if pairs > MAX_PAIRS {
                    bail!(
                        InvalidArgument,
                        "{label}: the plan has over {MAX_PAIRS} waits of one block for another"
                    );
                }
                dry_run.awaited.extend((!awaited.is_empty()).then_some((*at, awaited)));
                dry_run.order.push(*at);
                at.index += 1;
            }
        }
        next.retain(|at| piece(at).is_some());
        if dry_run.order.len() == before && !next.is_empty() {
            return Err(why_stuck(blocks, &next.iter().flat_map(piece).collect::<Vec<_>>()));
        }
    }
    for (counter, tally) in &state.counters {
        if let (Counter::Channel { to, .. }, Some(at)) = (counter, tally.raised.get(tally.lowered))
        {
            bail!(
                InvalidArgument,
                "{}: unmatched signal, for which rank {to} never waits",
                blocks[at.rank][at.block][at.index].label
            );
        }
    }
    Ok(dry_run)
}

impl State {
    /// Runs the action if it can, and gives the events that it depends on. `None` if it is still
    /// blocked.
    fn try_run(&mut self, at: Event, action: &Action) -> Result<Option<Vec<Event>>> {
        match *action {
            Action::ReduceCopy { ref sources, ref targets } => {
                if sources.iter().any(|cell| cell.packets && !self.packets.contains(cell)) {
                    return Ok(None);
                }
                for cell in sources.iter().filter(|cell| !cell.packets) {
                    if self.packets.contains(&Cell { packets: true, ..*cell }) {
                        bail!(
                            InvalidArgument,
                            "it reads the packets of scratch chunk {} as plain data",
                            cell.chunk.index
                        );
                    }
                }
                if let Some(cell) =
                    targets.iter().find(|&&cell| cell.packets && !self.packets.insert(cell))
                {
                    bail!(
                        InvalidArgument,
                        "rank {}'s scratch chunk {} gets packets twice, which its reader cannot tell apart",
                        cell.chunk.rank,
                        cell.chunk.index
                    );
                }
            }
            Action::Raise(counters) => {
                counters
                    .iter()
                    .for_each(|&it| self.counters.entry(it).or_default().raised.push(at));
            }
            Action::Lower(counter) => {
                let tally = self.counters.entry(counter).or_default();
                if let Some(needed) = tally.lowered.checked_sub(initial(counter)) {
                    let Some(&raise) = tally.raised.get(needed) else { return Ok(None) };
                    tally.used.insert((raise.rank, raise.block), raise);
                }
                tally.lowered += 1;
                return Ok(Some(tally.used.values().copied().collect()));
            }
            Action::Arrive { id, blocks } => {
                if !(1..=MAX_BLOCKS).contains(&blocks) {
                    bail!(InvalidArgument, "it is a barrier of {blocks} blocks");
                }
                let arrivals = self.arrivals.entry((at.rank, id)).or_default();
                self.turns.insert((at.rank, at.block), arrivals.len());
                arrivals.push(at);
            }
            Action::Leave { id, blocks } => {
                let first = self.turns[&(at.rank, at.block)] / blocks * blocks;
                return Ok(self.arrivals[&(at.rank, id)].get(first..first + blocks).map(Vec::from));
            }
        }
        Ok(Some(Vec::new()))
    }
}

fn initial(counter: Counter) -> usize {
    match counter {
        Counter::Channel { .. } => 0,
        Counter::Semaphore { initial, .. } => initial as usize,
    }
}

/// Blames a wait that nothing in the whole plan could end, since the other blocks may only be stuck
/// behind it. If there is none, the waits form a cycle.
fn why_stuck(blocks: &Blocks, stuck: &[&Piece]) -> Error {
    let (mut balances, mut packets) = (BTreeMap::<Counter, isize>::new(), HashSet::new());
    for piece in blocks.iter().flatten().flatten() {
        match &piece.action {
            Action::Raise(counters) => {
                counters.iter().for_each(|&it| *balances.entry(it).or_default() += 1)
            }
            Action::Lower(counter) => *balances.entry(*counter).or_default() -= 1,
            Action::ReduceCopy { targets, .. } => {
                packets.extend(targets.iter().filter(|it| it.packets).copied())
            }
            Action::Arrive { .. } | Action::Leave { .. } => {}
        }
    }
    let lacking = |piece: &Piece| match piece.action {
        Action::Lower(counter) if balances[&counter] + (initial(counter) as isize) < 0 => {
            Some(match counter {
                Counter::Channel { from, .. } => {
                    format!("unmatched wait, as rank {from} sends too few signals on this channel")
                }
                Counter::Semaphore { id, .. } => {
                    format!("semaphore {id} is acquired more often than it is released")
                }
            })
        }
        Action::ReduceCopy { ref sources, .. } => {
            let cell = sources.iter().find(|cell| cell.packets && !packets.contains(cell))?;
            Some(format!(
                "it waits for packets in scratch chunk {}, which nothing sends",
                cell.chunk.index
            ))
        }
        _ => None,
    };
    match stuck.iter().find_map(|piece| Some((piece.label, lacking(piece)?))) {
        Some((label, cause)) => error!(InvalidArgument, "{label}: {cause}"),
        None => {
            let labels: Vec<_> = stuck.iter().take(4).map(|piece| piece.label).collect();
            error!(
                InvalidArgument,
                "deadlock: {} blocks wait for ever, among them {}",
                stuck.len(),
                labels.join("; ")
            )
        }
    }
}
