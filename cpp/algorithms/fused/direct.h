// Direct two-shot with an epilogue, for an input and a new residual in registered memory. A rank
// reads its chunks of a tile from every input, and writes their new residual to every rank. After a
// barrier, each block finishes its tile from there, while that is still in L2.
//
// The headers serve as the opening barrier, as in algorithms/direct.h. Only the same block of each
// rank touches a tile, and no peer does so after that tile's barrier. So the output may overwrite
// the input, and the call needs no closing barrier. The new residual may overwrite the residual,
// since a rank reads only the chunks of it that no peer writes.
#pragma once

#include "algorithms/fused/tile.h"
#include "protocol/addresses.h"
#include "protocol/barrier.h"
#include "protocol/sample.h"

namespace trtar {

// Does the whole call and returns true, if every rank's tensors are registered. The host gives
// their addresses only for tensors that `WholeTensor` can view.
template <typename T, typename Call>
TRTAR_FN bool try_direct(Call& call, const trtar_fused_args& args) {
  using Tensor = WholeTensor<true>;
  using Index = Tensor::Index;
  constexpr uint32_t kBatch = 2;
  if (call.args.addresses[call.rank()].input == 0) return false;
  PeerTensors& tensors = block_shared<PeerTensors>();
  call.begin();
  send_sample<T>(call, args);
  if (gather_addresses(call, tensors) != Registration::kAligned) return false;
  // On rank 0 this warp writes the first chunk of every rank's new residual, which may be the
  // residual. So it first waits until all have taken their samples of that.
  if ((call.worker() | warp()) == 0 && args.rows != 0) {
    await_samples(call);
    warp_sync();
  }

  const Epilogue<T, Tensor> epilogue(args);
  const uint32_t columns = args.row_bytes / sizeof(Packet);
  const TileWriter<T, Tensor, kBatch, false> writer(args);
  Barrier barrier(call);
  TRTAR_NO_UNROLL
  for (uint32_t round = 0; round < call.args.rounds; ++round) {
    const Tile<Index> tile(args, Index{round} * call.workers() + call.worker());
    each_own_chunk(call, tile.rows * args.row_chunks, [&](uint32_t chunk) {
      const Index row = tile.first_row + chunk / args.row_chunks;
      each_lane([&](uint32_t lane) {
        const uint32_t column = chunk % args.row_chunks * kLanes + lane;
        if (column >= columns || !call.healthy) return;
        const Index at = row * columns + column;
        const Packet residual = epilogue.residual(row).load(column);
        Packet terms[Call::kWidth] = {};
        call.each(0, [&](uint32_t rank) {
          load_streaming_if(true, tensors.inputs[rank] + at, terms[rank]);
        });
        const Packet total = epilogue.add(wide_sum<T>(terms, call.world_size()), column, residual);
        call.each(0, [&](uint32_t rank) { store_system(tensors.outputs[rank] + at, total); });
      });
    });
    if (round + 1 == call.args.rounds) pdl_trigger();
    barrier.sync();
    writer.template write<true>(
        tile, [&](uint32_t row, uint32_t count, uint32_t column, Packet(&sums)[kBatch]) {
          unrolled<kBatch>([&](uint32_t i) {
            const Index at = (tile.first_row + row + i) * columns + column;
            sums[i] = poison();
            load_system_if((i < count) & call.healthy, tensors.outputs[call.rank()] + at, sums[i]);
          });
        });
  }
  if (call.worker() == 0 && thread() == 0) add_local(&call.state.direct_calls, 1);
  return true;
}

// As `DirectTwoShot`, it shares a kernel and a schedule with the algorithm to run otherwise. Only
// the general kernel has it, since in the others it would make that algorithm spill registers.
template <typename T, typename Otherwise>
struct FusedDirect : Otherwise {
  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_fused_args& args) {
    if (Call::kWhole || !try_direct<T>(call, args)) Otherwise::work(call, args);
  }
};

}  // namespace trtar
