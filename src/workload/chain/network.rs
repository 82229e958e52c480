//! The chain's layers, whichever driver runs them: all-reduce, step, all-reduce, and so on.

use super::step::Step;
use crate::abi::{trtar_io, trtar_layer_spec};
use crate::device::Memory;
use crate::error::{Result, bail};
use crate::plugin::{Creator, Field, Interface, all_reduce_creator};
use crate::workload::work::Work;
use crate::{DType, Plan, Strategy, Stream};

pub(crate) trait Network {
    /// One run from an input to an output of `count` elements. The work borrows the network, so the
    /// shape cannot change under a graph.
    fn work<'a>(
        &'a mut self,
        count: usize,
        tensors: [&'a Memory; 2],
        stream: &'a Stream,
    ) -> Result<Work<'a>>;
}

/// Fails unless the input and the output each hold `bytes` bytes on the stream's device.
pub(super) fn io(tensors: [&Memory; 2], bytes: usize, stream: &Stream) -> Result<trtar_io> {
    let [input, output] = tensors.map(|tensor| tensor.locate(0, bytes, stream));
    Ok(trtar_io { input: input? as _, output: output? as _, stream: stream.raw().as_ptr() })
}

pub(crate) struct Creators {
    pub(super) interface: Interface,
    all_reduce: Creator,
    step: Creator,
}

impl Creators {
    pub fn new(interface: Interface) -> Result<Self> {
        let (all_reduce, step) = (all_reduce_creator(interface)?, Creator::new::<Step>(interface)?);
        Ok(Self { interface, all_reduce, step })
    }

    pub fn register(&self) -> Result<()> {
        if !(self.all_reduce.register(false) && self.step.register(false)) {
            bail!(Unavailable, "TensorRT's registry refused the plugins");
        }
        Ok(())
    }
}

/// What a network is built from. Its `Debug` text is part of the engine cache's key.
#[derive(Clone, Debug)]
pub(crate) struct Blueprint {
    pub dtype: DType,
    /// `None` puts an empty kernel in the place of each all-reduce.
    pub strategy: Option<Strategy>,
    pub plan: Option<Plan>,
    pub layers: u32,
    pub max_count: usize,
}

impl Blueprint {
    pub fn name(&self) -> String {
        match (&self.plan, self.strategy) {
            (Some(_), _) => "plan".into(),
            (None, Some(strategy)) => strategy.to_string(),
            (None, None) => "empty".into(),
        }
    }

    /// Lends `body` the `2 * layers - 1` plugin layers, in order.
    pub(super) fn with_specs<T>(
        &self,
        creators: &Creators,
        body: impl FnOnce(&[trtar_layer_spec]) -> T,
    ) -> T {
        let strategy = self.strategy.unwrap_or_default().to_string();
        let plan = Field::text(c"plan", self.plan.as_ref().map_or("", Plan::json).as_bytes());
        let numbers: Vec<i32> = (1..=self.layers as i32).collect();
        let fields: Vec<_> = numbers
            .iter()
            .map(|number| {
                let strategy = Field::text(c"strategy", strategy.as_bytes());
                (
                    [strategy, plan, Field::integer(c"tag", Some(number))],
                    [Field::integer(c"layer", Some(number))],
                )
            })
            .collect();
        let spec = |creator: Creator, fields: &[_]| trtar_layer_spec {
            creator: creator.as_ptr(),
            fields: fields.as_ptr(),
            field_count: fields.len() as i32,
        };
        let empty = [Field::integer(c"layer", Some(&0))];
        let specs = fields.iter().flat_map(|(sum, step)| match self.strategy {
            Some(_) => [spec(creators.all_reduce, sum), spec(creators.step, step)],
            None => [spec(creators.step, &empty), spec(creators.step, step)],
        });
        body(&specs.take(2 * fields.len() - 1).collect::<Vec<_>>())
    }
}
