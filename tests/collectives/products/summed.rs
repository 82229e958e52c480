//! A row-parallel layer on each rank, and what its sum must be.

use trt_allreduce::{Element, MatMulAllReduce, MatMulOperands, Norm, NormMatMul, Result, Strategy};

use super::bounds::*;
use super::normed::Normed;
use super::placed::Placed;
use crate::common::group::*;

/// One rank's tensors of a row-parallel layer.
#[derive(Clone)]
pub struct Layer<T> {
    pub call: MatMulAllReduce,
    pub input: Vec<T>,
    pub weight: Vec<T>,
    pub bias: Option<Vec<T>>,
    pub residual: Option<Vec<T>>,
}

/// The last rank has half the depth, as with uneven heads. The bits of `added` choose the bias and the
/// residual.
pub fn layers<T: Element>(
    ranks: usize,
    (tokens, depth, width): (usize, usize, usize),
    added: usize,
) -> Vec<Layer<T>> {
    let of_rank = |rank| {
        let depth = if rank > 0 && rank + 1 == ranks { depth / 2 } else { depth };
        Layer {
            call: MatMulAllReduce::new(tokens, depth, width, T::DTYPE),
            input: random(tokens * depth, rank, 2.0),
            weight: random(width * depth, 10 + rank, 0.1),
            bias: (added & 1 != 0).then(|| random(width, 20, 1.0)),
            residual: (added & 2 != 0).then(|| random(tokens * width, 21, 4.0)),
        }
    };
    (0..ranks).map(of_rank).collect()
}

/// A layer on its rank's device.
pub struct Loaded<T> {
    call: MatMulAllReduce,
    /// The input, the weight, the bias, the residual, the output and the scratch memory.
    tensors: [Option<Placed<T>>; 6],
}

impl<T: Element> Layer<T> {
    /// With `in_place`, the output is the residual if there is one.
    pub fn load(&self, rank: &Rank, offsets: [usize; 8], in_place: bool) -> Loaded<T> {
        let MatMulAllReduce { tokens, width, .. } = self.call;
        let place = |values: Option<&Vec<T>>, at: usize| {
            values.map(|it| Placed::new(rank, it, offsets[at]))
        };
        let has_output = !in_place || self.residual.is_none();
        let tensors = [
            place(Some(&self.input), 0),
            place(Some(&self.weight), 1),
            place(self.bias.as_ref(), 2),
            place(self.residual.as_ref(), 3),
            has_output.then(|| Placed::unwritten(rank, tokens * width, offsets[4])),
            Placed::scratch(rank, self.call.scratch_bytes(), offsets[5]),
        ];
        Loaded { call: self.call, tensors }
    }
}

impl<T: Element> Loaded<T> {
    pub fn enqueue(&self, Rank { comm, stream }: &Rank, strategy: Strategy) -> Result<()> {
        let [input, weight, bias, residual, _, scratch] =
            self.tensors.each_ref().map(|it| it.as_ref().map(Placed::at));
        let tensors = MatMulOperands {
            input: input.unwrap(),
            weight: weight.unwrap(),
            bias,
            residual,
            output: self.output().at().cast_mut(),
            scratch: scratch.map(<*const _>::cast_mut),
        };
        // SAFETY: the buffers have the call's sizes, and wait for their device when dropped.
        unsafe {
            comm.enqueue_matmul_all_reduce(self.call.strategy(strategy), tensors, stream.raw())
        }
    }

    pub fn result(&self, rank: &Rank) -> Result<Vec<T>> {
        rank.comm.synchronize(&rank.stream).map(|()| self.output().read(rank))
    }

    fn output(&self) -> &Placed<T> {
        self.tensors[4].as_ref().or(self.tensors[3].as_ref()).unwrap()
    }
}

/// Has cuBLASLt load the kernels of the ranks after the first, by a product that waits for no peer.
/// Later, a load would wait for an earlier rank's sum on the same GPU, which waits for this rank.
pub fn warm_up<T: Element>(ranks: &[Rank], layers: &[Layer<T>]) {
    for (rank, layer) in ranks.iter().zip(layers).skip(1) {
        let MatMulAllReduce { tokens, depth, width, .. } = layer.call;
        if layer.call.scratch_bytes() > 0 && depth > 0 {
            let call = NormMatMul::new(Norm::Rms, tokens, depth, width, T::DTYPE);
            Normed::<T, T>::new(call, false, false).run(rank, [0; 8]).unwrap();
        }
    }
}

pub fn run<T: Element>(
    ranks: &[Rank],
    layers: &[Layer<T>],
    strategy: Strategy,
) -> Vec<Result<Vec<T>>> {
    let loaded: Vec<_> =
        ranks.iter().zip(layers).map(|(rank, it)| it.load(rank, [0; 8], false)).collect();
    for (rank, layer) in ranks.iter().zip(&loaded) {
        // After a mismatch, a later rank may be refused. Its status below is the same error.
        let launched = layer.enqueue(rank, strategy);
        assert!(launched.is_ok() || rank.comm.status().is_err(), "{launched:?}");
    }
    ranks.iter().zip(&loaded).map(|(rank, it)| it.result(rank)).collect()
}

/// Each rank's term is rounded, and then the total. Where the sum may be a kernel of its own, which it
/// never is up to 48 KiB, rank 0 rounds its term again with the bias and the residual.
pub fn sum_of<T: Element>(layers: &[Layer<T>]) -> Vec<Bounded> {
    let Layer { call: MatMulAllReduce { tokens, width, .. }, bias, residual, .. } = &layers[0];
    let is_one_kernel = *tokens <= 64 && 2 * tokens * width <= 48 << 10;
    let wide: Vec<_> =
        layers.iter().map(|it| (it.call.depth, widened(&it.input), widened(&it.weight))).collect();
    let at =
        |values: &Option<Vec<T>>, i: usize| values.as_ref().map_or(0.0, |it| it[i].to_f32().into());
    let element = |i: usize| {
        let mut terms = wide.iter().map(|(depth, input, weight)| {
            Bounded::dot(&input[i / width * depth..][..*depth], &weight[i % width * depth..], 0.0)
                .rounded::<T>()
        });
        let first =
            terms.next().unwrap().plus_exact(at(bias, i % width)).plus_exact(at(residual, i));
        terms
            .fold(if is_one_kernel { first } else { first.rounded::<T>() }, Bounded::plus)
            .rounded::<T>()
    };
    (0..tokens * width).map(element).collect()
}
