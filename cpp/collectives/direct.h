// Two-shot on registered memory: rank r reads shard r from every input, and writes its sum to every
// output. Nothing is staged. The headers are the opening barrier, as each is sent only once its
// rank's earlier kernels have ended.
//
// Only the ranks together know whether all their tensors are registered. So this is no kernel of
// its own, but the first thing that an exact one tries.
#pragma once

#include "device/barrier.h"
#include "device/herald.h"
#include "device/sum.h"

namespace trtar {

// Every rank's tensors, as this rank addresses them.
struct Addresses {
  Packet* inputs[TRTAR_MAX_RANKS];
  Packet* outputs[TRTAR_MAX_RANKS];
};

enum class Offers { kLacking, kRagged, kAligned };

// Begins the call, and says whether every rank offers its tensors for it. All agree on that.
template <typename Call>
TRTAR_FN Offers gather_offers(Call& call, Addresses& addresses) {
  bool aligned = true;
  auto note = [&](uint32_t rank, const trtar_offer& offer) {
    addresses.inputs[rank] = reinterpret_cast<Packet*>(offer.input * 2);
    addresses.outputs[rank] = reinterpret_cast<Packet*>(offer.output * 2);
    aligned &= (offer.input | offer.output) * 2 % sizeof(Packet) == 0;
  };
  if (lane() == 0) note(call.rank(), call.args.offers[call.rank()]);
  call.begin();
  if (lane() == lanes() - 1) call.check_health();
  bool offered = call.healthy;
  call.each_peer_of_lane([&](uint32_t peer) {
    const trtar_header& header = header_at(call.control, call.number, peer);
    Pair signature, offer;
    offered &= call.wait_for(peer, [&] {
      signature = stamped(call.number, load_system(&header.signature));
      offer = stamped(call.number, acquire_system(&header.offer));
      return is_open(signature) & is_open(offer);
    });
    offered &= agrees(signature, call.args.signature) && offer.first != 0;
    note(peer, {offer.first, offer.second});
  });
  if (block_all(offered & aligned)) return Offers::kAligned;
  return block_all(offered) ? Offers::kRagged : Offers::kLacking;
}

// Both of these sum packets `first`, `first + stride` and so on, up to `end`.
template <typename T, typename Call>
TRTAR_FN void reduce_whole(const Call& call, const Addresses& addresses, uint32_t first,
                           uint32_t stride, uint32_t end) {
  constexpr uint32_t kBatch = TRTAR_MAX_RANKS / Call::kWidth;
  TRTAR_NO_UNROLL
  for (; first < end; first += kBatch * stride) {
    Packet terms[kBatch][Call::kWidth] = {};
    TRTAR_UNROLL
    for (uint32_t i = 0, at = first; i < kBatch; ++i, at += stride) {
      call.each(0, [&](uint32_t rank) {
        load_system_if(at < end, addresses.inputs[rank] + at, terms[i][rank]);
      });
    }
    TRTAR_UNROLL
    for (uint32_t i = 0, at = first; i < kBatch && at < end; ++i, at += stride) {
      const Packet total = sum<T>(terms[i]);
      call.each(0, [&](uint32_t rank) { store_system(addresses.outputs[rank] + at, total); });
    }
  }
}

template <typename T>
TRTAR_COLD void reduce_any(const trtar_call_args& args, const Addresses& addresses, uint64_t first,
                           uint32_t stride, uint64_t end) {
  TRTAR_NO_UNROLL
  for (uint64_t at = first; at < end; at += stride) {
    Widened<T> total(AnyTensor(addresses.inputs[0], args.bytes).load(at));
    TRTAR_NO_UNROLL
    for (uint32_t rank = 1; rank < args.group.world_size; ++rank) {
      total.add(AnyTensor(addresses.inputs[rank], args.bytes).load(at));
    }
    TRTAR_NO_UNROLL
    for (uint32_t rank = 0; rank < args.group.world_size; ++rank) {
      AnyTensor(addresses.outputs[rank], args.bytes).store(at, total.rounded());
    }
  }
}

// Returns true if the call could be done directly, and so is over.
template <typename T, typename Call>
TRTAR_FN bool try_direct(Call& call) {
  using Index = typename Call::Index;
  if (Call::kOnePass || call.args.offers[call.rank()].input == 0) return false;
  const Index packets = (call.args.bytes - 1) / sizeof(Packet) + 1;
  const Index shard =
      ((packets - 1) / (call.world_size() * TRTAR_SPAN_GRANULE) + 1) * TRTAR_SPAN_GRANULE;
  const Index start = call.rank() * shard, end = start + shard < packets ? start + shard : packets;
  const Index first = start + call.worker() * lanes() + lane();

  Addresses& addresses = block_shared<Addresses>();
  const Offers offers = gather_offers(call, addresses);
  if (offers == Offers::kLacking) return false;
  Barrier barrier(call);
  if (Call::kWhole && offers == Offers::kAligned) {
    reduce_whole<T>(call, addresses, first, call.workers() * lanes(), end);
  } else {
    reduce_any<T>(call.args, addresses, first, call.workers() * lanes(), end);
  }
  if (call.worker() == 0 && lane() == 0) add_local(&call.control.direct_calls, 1);
  admit_successor();
  barrier.sync();
  return true;
}

}  // namespace trtar
