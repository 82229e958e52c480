// Direct two-shot, on registered memory: rank r reads shard r from every input, and writes its sum
// to every output. Nothing is copied through the workspace.
//
// The headers serve as the opening barrier, since a rank sends its own only once its earlier
// kernels have ended. The closing barrier keeps a rank's next kernel from touching a tensor that a
// peer still uses. Its fence costs 0.9 to 3.5 us at 2 MiB, and grows with the number of blocks, so
// long calls use wide ones. Weak or streaming accesses, a release fence and an earlier PDL trigger
// all measured within 2% of this code, which is the simplest.
#pragma once

#include "protocol/addresses.h"
#include "protocol/barrier.h"
#include "protocol/sum.h"

namespace trtar {

// This and `reduce_any` sum the packets `first`, `first + stride` and so on, up to `end`.
template <typename T, typename Call>
TRTAR_FN void reduce_whole(const Call& call, const PeerTensors& tensors, uint32_t first,
                           uint32_t stride, uint32_t end) {
  constexpr uint32_t kBatch = TRTAR_MAX_RANKS / Call::kWidth;
  TRTAR_NO_UNROLL
  for (; first < end; first += kBatch * stride) {
    Packet terms[kBatch][Call::kWidth] = {};
    TRTAR_UNROLL
    for (uint32_t i = 0, at = first; i < kBatch; ++i, at += stride) {
      call.each(0, [&](uint32_t rank) {
        load_streaming_if(at < end, tensors.inputs[rank] + at, terms[i][rank]);
      });
    }
    TRTAR_UNROLL
    for (uint32_t i = 0, at = first; i < kBatch && at < end; ++i, at += stride) {
      const Packet total = sum<T>(terms[i]);
      call.each(0, [&](uint32_t rank) { store_streaming(tensors.outputs[rank] + at, total); });
    }
  }
}

template <typename T>
TRTAR_COLD void reduce_any(const trtar_call_args& args, const PeerTensors& tensors, uint64_t first,
                           uint32_t stride, uint64_t end) {
  TRTAR_NO_UNROLL
  for (uint64_t at = first; at < end; at += stride) {
    Widened<T> total(AnyTensor(tensors.inputs[0], args.bytes).load(at));
    TRTAR_NO_UNROLL
    for (uint32_t rank = 1; rank < args.group.world_size; ++rank) {
      total.add(AnyTensor(tensors.inputs[rank], args.bytes).load(at));
    }
    TRTAR_NO_UNROLL
    for (uint32_t rank = 0; rank < args.group.world_size; ++rank) {
      AnyTensor(tensors.outputs[rank], args.bytes).store(at, total.rounded());
    }
  }
}

// Does the whole call and returns true, if every rank's tensors are registered.
template <typename T, typename Call>
TRTAR_FN bool try_direct(Call& call) {
  using Index = typename Call::Index;
  if (Call::kOnePass || call.args.addresses[call.rank()].input == 0) return false;
  const Index packets = (call.args.bytes - 1) / sizeof(Packet) + 1;
  const Index shard =
      ((packets - 1) / (call.world_size() * TRTAR_SPAN_GRANULE) + 1) * TRTAR_SPAN_GRANULE;
  const Index start = call.rank() * shard, end = start + shard < packets ? start + shard : packets;
  const Index first = start + call.worker() * threads() + thread();

  PeerTensors& tensors = block_shared<PeerTensors>();
  const Registration registration = gather_addresses(call, tensors);
  if (registration == Registration::kNone) return false;
  Barrier barrier(call);
  if (Call::kWhole && registration == Registration::kAligned) {
    reduce_whole<T>(call, tensors, first, call.workers() * threads(), end);
  } else {
    reduce_any<T>(call.args, tensors, first, call.workers() * threads(), end);
  }
  if (call.worker() == 0 && thread() == 0) add_local(&call.state.direct_calls, 1);
  pdl_trigger();
  barrier.sync();
  return true;
}

// Only the ranks together know whether all their tensors are registered, so the host cannot choose
// this algorithm. It shares a kernel with the one to run otherwise, whose schedule it uses.
template <typename T, typename Otherwise>
struct DirectTwoShot : Otherwise {
  template <typename Call>
  static TRTAR_FN void work(Call& call) {
    if (!try_direct<T>(call)) Otherwise::work(call);
  }
};

}  // namespace trtar
