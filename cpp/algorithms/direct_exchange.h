// The exchanges on registered memory, with no copy through the workspace. They take the steps of
// direct two-shot (direct.h): the headers, the peers' tensors, and a closing barrier.
//
// Between those, no rank waits for another, and any rank's output may be its input. So the thread
// that writes a packet of an output has itself read the input's packet at that address. The host
// offers a rank's addresses only if its tensors and its pieces are whole packets.
#pragma once

#include "algorithms/exchange.h"
#include "protocol/addresses.h"

namespace trtar {

template <typename Call>
class DirectShards {
 public:
  TRTAR_FN DirectShards(const Call& call, const trtar_exchange_args& args,
                        const PeerTensors& tensors)
      : call_(call),
        tensors_(tensors),
        piece_(args.piece_bytes / sizeof(Packet)),
        packets_(args.rows * piece_) {}

  // A rank writes its input to every output.
  TRTAR_FN void gather() const {
    each_batch(kBatch, packets_, [&](uint32_t first) {
      Packet own[kBatch] = {};
      uint32_t to[kBatch];
      unrolled<kBatch>([&](uint32_t i) {
        const uint32_t index = first + i * stride();
        load_streaming_if(index < packets_, tensors_.inputs[call_.rank()] + index, own[i]);
        to[i] = joined(index, packets_);
      });
      TRTAR_NO_UNROLL
      for (uint32_t distance = 0; distance < call_.world_size(); ++distance) {
        unrolled<kBatch>(
            [&](uint32_t i) { store(call_.rank_at(distance), call_.rank(), to[i], own[i]); });
      }
    });
  }

  // A rank reads its shard of every input, in rank order.
  template <typename T>
  TRTAR_FN void reduce() const {
    each_batch(kBatch, packets_, [&](uint32_t first) {
      uint32_t from[kBatch];
      unrolled<kBatch>([&](uint32_t i) { from[i] = joined(first + i * stride(), packets_); });
      auto first_term = [&](uint32_t i) { return Widened<T>(load(0, call_.rank(), from[i])); };
      Widened<T> totals[kBatch] = {first_term(0), first_term(1), first_term(2), first_term(3)};
      TRTAR_NO_UNROLL
      for (uint32_t rank = 1; rank < call_.world_size(); ++rank) {
        Packet terms[kBatch];
        unrolled<kBatch>([&](uint32_t i) { terms[i] = load(rank, call_.rank(), from[i]); });
        unrolled<kBatch>([&](uint32_t i) { totals[i].add(terms[i]); });
      }
      unrolled<kBatch>([&](uint32_t i) {
        if (from[i] != kPastTheEnd)
          store(call_.rank(), 0, first + i * stride(), totals[i].rounded());
      });
    });
  }

  // In place, the shards that two ranks have for each other trade places. So one thread moves a
  // packet of both. Of each pair the lower rank takes the upper half of the shards, and a rank
  // copies both halves of its own.
  TRTAR_FN void swap() const {
    constexpr uint32_t kPairs = kBatch / 2;
    const uint32_t half = (packets_ + 1) / 2, own = call_.rank();
    each_batch(kPairs, half, [&](uint32_t first) {
      uint32_t lower[kPairs], upper[kPairs];
      unrolled<kPairs>([&](uint32_t i) {
        lower[i] = joined(first + i * stride(), half);
        upper[i] = joined(first + i * stride() + half, packets_);
      });
      TRTAR_NO_UNROLL
      for (uint32_t distance = 0; distance < call_.world_size(); ++distance) {
        const uint32_t peer = call_.rank_at(distance);
        auto sent_at = [&](uint32_t i) { return own < peer ? upper[i] : lower[i]; };
        auto received_at = [&](uint32_t i) { return own <= peer ? upper[i] : lower[i]; };
        Packet sent[kPairs], received[kPairs];
        unrolled<kPairs>([&](uint32_t i) {
          sent[i] = load(own, peer, sent_at(i)), received[i] = load(peer, own, received_at(i));
        });
        // PCIe lets a write pass a read, so the store that needs the peer's packet comes first.
        unrolled<kPairs>([&](uint32_t i) {
          store(own, peer, received_at(i), received[i]), store(peer, own, sent_at(i), sent[i]);
        });
      }
    });
  }

 private:
  // The packets that a thread has in flight, on which the size of the grid counts (budget.rs).
  static constexpr uint32_t kBatch = 4;
  static constexpr uint32_t kPastTheEnd = ~0u;

  TRTAR_FN uint32_t stride() const { return call_.workers() * threads(); }

  template <typename Body>
  TRTAR_FN void each_batch(uint32_t batch, uint32_t end, Body body) const {
    TRTAR_NO_UNROLL
    for (uint32_t first = call_.worker() * threads() + thread(); first < end;
         first += batch * stride())
      body(first);
  }

  // Where that packet of shard 0 lies in a tensor with a shard for each rank.
  TRTAR_FN uint32_t joined(uint32_t index, uint32_t end) const {
    return index < end ? index + index / piece_ * (call_.world_size() - 1) * piece_ : kPastTheEnd;
  }

  TRTAR_FN Packet load(uint32_t rank, uint32_t shard, uint32_t at) const {
    Packet packet{};
    load_streaming_if(at != kPastTheEnd, tensors_.inputs[rank] + (at + shard * piece_), packet);
    return packet;
  }

  TRTAR_FN void store(uint32_t rank, uint32_t shard, uint32_t at, const Packet& packet) const {
    if (at != kPastTheEnd) store_streaming(tensors_.outputs[rank] + (at + shard * piece_), packet);
  }

  const Call& call_;
  const PeerTensors& tensors_;
  const uint32_t piece_, packets_;
};

// As `FusedDirect`, it is only in the general kernel, and uses the schedule of `Otherwise`.
template <typename T, typename Otherwise>
struct DirectExchange : Otherwise {
  template <typename Call>
  static TRTAR_FN void work(Call& call, const trtar_exchange_args& args) {
    if (Call::kWhole || !try_direct(call, args)) Otherwise::work(call, args);
  }

 private:
  template <typename Call>
  static TRTAR_FN bool try_direct(Call& call, const trtar_exchange_args& args) {
    if (call.args.addresses[call.rank()].input == 0) return false;
    PeerTensors& tensors = block_shared<PeerTensors>();
    if (gather_addresses(call, tensors) == Registration::kNone) return false;
    Barrier barrier(call);
    const DirectShards shards(call, args, tensors);
    if constexpr (kCopies<T>) {
      args.gathers ? shards.gather() : shards.swap();
    } else {
      shards.template reduce<T>();
    }
    if (call.worker() == 0 && thread() == 0) add_local(&call.state.direct_calls, 1);
    pdl_trigger();
    barrier.sync();
    return true;
  }
};

}  // namespace trtar
