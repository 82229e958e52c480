// Two-shot on registered memory: rank r reads shard r from every input, and writes its sum to every
// output. Nothing is staged. The headers are the opening barrier, as each is sent only once its
// rank's earlier kernels have ended.
//
// Only the ranks together know whether all their tensors are registered. So this is no kernel of
// its own, but the first thing that an exact one tries.
#pragma once

#include "protocol/barrier.h"
#include "protocol/headers.h"
#include "protocol/sum.h"

namespace trtar {

// Every rank's tensors, as this rank addresses them.
struct PeerTensors {
  Packet* inputs[TRTAR_MAX_RANKS];
  Packet* outputs[TRTAR_MAX_RANKS];
};

enum class Registration { kNone, kRagged, kAligned };

// Begins the call, and says whether every rank offers its tensors for it. All agree on that.
template <typename Call>
TRTAR_FN Registration gather_addresses(Call& call, PeerTensors& tensors) {
  bool aligned = true;
  auto note = [&](uint32_t rank, const trtar_addresses& addresses) {
    tensors.inputs[rank] = reinterpret_cast<Packet*>(addresses.input * 2);
    tensors.outputs[rank] = reinterpret_cast<Packet*>(addresses.output * 2);
    aligned &= (addresses.input | addresses.output) * 2 % sizeof(Packet) == 0;
  };
  if (thread() == 0) note(call.rank(), call.args.addresses[call.rank()]);
  call.begin();
  if (thread() == threads() - 1) call.check_health();
  bool registered = call.healthy;
  call.each_peer_of_thread([&](uint32_t peer) {
    const trtar_header& header = header_at(call.control, call.epoch, peer);
    Pair signature, addresses;
    registered &= call.wait_for(peer, [&] {
      signature = stamped(call.epoch, load_system(&header.signature));
      addresses = stamped(call.epoch, acquire_system(&header.addresses));
      return is_open(signature) & is_open(addresses);
    });
    registered &= agrees(signature, call.args.signature) && addresses.first != 0;
    note(peer, {addresses.first, addresses.second});
  });
  if (block_all(registered & aligned)) return Registration::kAligned;
  return block_all(registered) ? Registration::kRagged : Registration::kNone;
}

// Both of these sum packets `first`, `first + stride` and so on, up to `end`.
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
        load_system_if(at < end, tensors.inputs[rank] + at, terms[i][rank]);
      });
    }
    TRTAR_UNROLL
    for (uint32_t i = 0, at = first; i < kBatch && at < end; ++i, at += stride) {
      const Packet total = sum<T>(terms[i]);
      call.each(0, [&](uint32_t rank) { store_system(tensors.outputs[rank] + at, total); });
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

// Returns true if the call could be done directly, and so is over.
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
  if (call.worker() == 0 && thread() == 0) add_local(&call.control.direct_calls, 1);
  pdl_trigger();
  barrier.sync();
  return true;
}

}  // namespace trtar
