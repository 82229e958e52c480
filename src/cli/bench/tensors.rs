//! A rank's tensors for one operation, and the count of wrong elements in them.

use super::data::{
    Answers, Inputs, PERIOD, RESIDUAL, SHIFT, WEIGHT, count_misnormed, from_fp8, term,
};
use crate::Element;
use crate::cli::rank::Rank;
use crate::device::Memory;
use crate::error::{Result, error};
use crate::select::GROUP_ELEMENTS;
use crate::workload::{Collective, Operation, Work, allocate, read};

/// The most elements that `--debug` prints of a tensor.
const SHOWN: usize = 64;

pub(in crate::cli) struct Tensors<'r, T> {
    rank: &'r Rank,
    pub collective: Collective<'r>,
    answers: Answers<'r, T>,
}

impl<'r, T: Element> Tensors<'r, T> {
    /// Every rank must call it. If one rank lacks the memory, all fail.
    pub fn new(
        rank: &'r Rank,
        operation: Operation,
        inputs: Inputs<'r>,
        max_count: usize,
        registered: bool,
    ) -> Result<Self> {
        let (own, world_size) = (rank.comm.rank(), rank.comm.world_size());
        let elements = operation.elements(max_count, world_size);
        let (residuals, hidden) = operation.norm_elements(elements);
        let allocate = |count: usize, registered| {
            let bytes = count * size_of::<T>();
            let memory = allocate(&rank.comm, bytes, registered).map_err(|cause| {
                error!(System, "out of memory for a tensor of {bytes} bytes: lower -e, --maxsize or --mem-factor ({cause})")
            });
            rank.all_succeed(memory)
        };
        let room_for_floats = hidden * size_of::<f32>() / size_of::<T>();
        let collective = Collective {
            comm: &rank.comm,
            stream: &rank.stream,
            operation,
            dtype: T::DTYPE,
            input: allocate(elements, registered)?,
            output: allocate(elements, registered)?,
            residual: allocate(residuals, false)?,
            new_residual: allocate(residuals, registered && residuals > 0)?,
            weight: allocate(room_for_floats, false)?,
            shift: allocate(room_for_floats, false)?,
        };
        let tensors =
            Self { rank, collective, answers: Answers::new(inputs, own, world_size, elements) };
        tensors.write(&tensors.collective.input, 0, elements, |i| inputs.term(own, i))?;
        tensors.write(&tensors.collective.residual, 0, residuals, |i| term(RESIDUAL, i))?;
        let Collective { weight, shift, .. } = &tensors.collective;
        for (memory, series) in [(weight, WEIGHT), (shift, SHIFT)] {
            if matches!(operation, Operation::Fused(fusion) if fusion.float32_weight) {
                let floats = Vec::from_iter((0..hidden).map(|i| term::<T>(series, i).to_f32()));
                memory.write(0, &floats, &rank.stream)?;
            } else {
                tensors.write(memory, 0, hidden, |i| term(series, i))?;
            }
        }
        Ok(tensors)
    }

    /// Leaves the outputs holding the inputs if `in_place`, and otherwise NaN.
    pub fn reset(&self, count: usize, in_place: bool) -> Result<()> {
        let Collective { comm, stream, input, output, residual, new_residual, .. } =
            &self.collective;
        let (shards_in, shards_out) = self.collective.shards();
        let bytes = shards_in.max(shards_out) * count * size_of::<T>();
        let gathers = shards_in < shards_out;
        for (to, from) in [(output, input), (new_residual, residual)] {
            if in_place && !gathers {
                to.copy_from(from, bytes.min(to.bytes()), stream)?;
            } else {
                to.fill(0..bytes.min(to.bytes()), 0xff, stream)?;
            }
        }
        let own_shard = if in_place && gathers { count } else { 0 };
        self.write(output, comm.rank() * own_shard, own_shard, |i| {
            self.answers.inputs.term(comm.rank(), i)
        })
    }

    /// Runs `call` once on every rank, and counts the wrong elements of all ranks together.
    pub fn count_wrong(&self, count: usize, in_place: bool, call: &Work) -> Result<u64> {
        self.reset(count, in_place)?;
        let Self { rank, collective, answers } = self;
        let rounded_calls = || rank.comm.call_counts(&rank.stream).map(|counts| counts.int8);
        let before = rounded_calls()?;
        rank.run_between_barriers(call)?;
        let bounds =
            (rounded_calls()? > before).then(|| answers.int8_errors(collective.operation, count));

        let (first, elements) =
            (collective.starts(count, in_place).1, collective.shards().1 * count);
        let step = match collective.operation {
            Operation::Fused(fusion) => PERIOD / fusion.hidden * fusion.hidden,
            _ => PERIOD,
        };
        let mut wrong = 0;
        for start in (0..elements).step_by(step) {
            let length = step.min(elements - start);
            let unlike = |memory, wanted: &dyn Fn(usize) -> T| -> Result<usize> {
                let got = self.values(memory, first + start, length)?;
                let is_right = |&(got, index): &(f32, usize)| {
                    let bound = bounds.as_ref().map_or(0.0, |it| it[index / GROUP_ELEMENTS]);
                    let wanted = wanted(index).to_f32();
                    got == wanted || (got - wanted).abs() <= bound
                };
                Ok(length - got.into_iter().zip(start..).filter(is_right).count())
            };
            wrong += match collective.operation {
                Operation::AllReduce => unlike(&collective.output, &|index| answers.sum(index))?,
                operation @ Operation::Exchange(_) => {
                    unlike(&collective.output, &|index| answers.exchanged(operation, count, index))?
                }
                Operation::Fused(fusion) => {
                    let got = self.output_values(start, length)?;
                    let new_residual = self.values(&collective.new_residual, start, length)?;
                    let rows = new_residual.chunks(fusion.hidden).zip(got.chunks(fusion.hidden));
                    let misnormed = |(values, row)| count_misnormed::<T>(fusion, values, row);
                    rows.map(misnormed).sum::<usize>()
                        + unlike(&collective.new_residual, &|index| answers.new_residual(index))?
                }
            } as u64;
        }
        Ok(rank.gather(wrong)?.iter().sum())
    }

    /// Prints how each rank's input and output begin, after a call out of place. Every rank must
    /// call it.
    pub(super) fn show(&self, count: usize) -> Result<()> {
        let Self { rank, collective, .. } = self;
        let text = |values: Vec<f32>, elements: usize| {
            format!("{values:?}{}", if elements > SHOWN { " and more" } else { "" })
        };
        let (shards_in, shards_out) = collective.shards();
        let (inputs, outputs) = (shards_in * count, shards_out * count);
        let input = text(self.values(&collective.input, 0, inputs.min(SHOWN))?, inputs);
        let output = text(self.output_values(0, outputs.min(SHOWN))?, outputs);
        for (number, (input, output)) in rank.gather((input, output))?.into_iter().enumerate() {
            rank.note(format_args!("rank {number} input:  {input}"));
            rank.note(format_args!("rank {number} output: {output}"));
        }
        Ok(())
    }

    fn values(&self, of: &Memory, first: usize, count: usize) -> Result<Vec<f32>> {
        Ok(read(of, first, count, &self.rank.stream)?.into_iter().map(T::to_f32).collect())
    }

    fn output_values(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        let Collective { output, stream, operation, .. } = &self.collective;
        match operation {
            Operation::Fused(fusion) if fusion.out_scale.is_some() => {
                Ok(read(output, first, count, stream)?.into_iter().map(from_fp8).collect())
            }
            _ => self.values(output, first, count),
        }
    }

    /// Writes `count` elements, which repeat with the period, from the index `first` on.
    fn write(
        &self,
        to: &Memory,
        first: usize,
        count: usize,
        element: impl Fn(usize) -> T,
    ) -> Result<()> {
        let stream = &self.rank.stream;
        let terms: Vec<T> = (0..count.min(PERIOD)).map(element).collect();
        (0..count).step_by(PERIOD).try_for_each(|start| {
            to.write((first + start) * size_of::<T>(), &terms[..PERIOD.min(count - start)], stream)
        })
    }
}
