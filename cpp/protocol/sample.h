// The check that the ranks of a fused call or a product pass the same residual and bias. One-shot
// adds each rank's own, and two-shot takes each chunk's from one rank, so different ones give wrong
// results.
//
// Every rank sends the first 32 elements of both to every peer, and the header block compares them
// while the workers finish the rows. It cannot read them itself, since the new residual may
// overwrite the residual at any time. The first warp of worker 0 does. It overwrites them itself,
// or passes a barrier before another warp does.
#pragma once

#include <cmath>

#include "protocol/call.h"
#include "protocol/chunk.h"
#include "protocol/sum.h"

namespace trtar {

// Engines that were built apart differ by rounding, which in bfloat16 can reach a few percent.
// Unrelated tensors differ by 70% of their magnitudes' sum.
constexpr float kSampleTolerance = 1.f / 16;
// Values that are zero but for rounding may differ by any ratio.
constexpr float kSampleFloor = 1.f / 1024;

// Only such calls write these words, so a stale one can be of any age. The upper half of a word
// therefore holds 32 bits of its epoch, where a header needs only four bits.
TRTAR_FN uint32_t sample_stamp(uint64_t epoch) { return uint32_t(epoch) + 1; }

// The first row of each, or null. Nothing is sampled if `count`, a row's length, is zero.
struct Sampled {
  TRTAR_FN Sampled(const trtar_fused_args& args)
      : residual(args.epilogue.residual),
        bias(args.epilogue.bias),
        count(args.rows ? args.epilogue.hidden : 0) {}

  TRTAR_FN Sampled(const trtar_matmul_args& args)
      : residual(args.residual),
        bias(args.bias),
        count(args.product.tokens && !args.product.first_tile && (residual || bias)
                  ? args.product.width
                  : 0) {}

  const void *residual, *bias;
  uint32_t count;
};

// The upper 16 bits of each element, which of a float32 are a bfloat16.
template <typename T>
class Sample {
 public:
  // After `call.begin()`. The loads are not waited for until `send`.
  template <typename Call>
  TRTAR_FN Sample(const Call& call, Sampled rows)
      : is_sender_((call.worker() | warp()) == 0 && rows.count != 0) {
    if (!is_sender_) return;
    each_lane([&](uint32_t lane) {
      const uint32_t at = T::kPerWord == 1 ? 2 * lane + 1 : lane;
      auto load = [&](const void* row) -> uint32_t {
        return row && lane < rows.count ? static_cast<const uint16_t*>(row)[at] : 0;
      };
      residual_[lane] = load(rows.residual), bias_[lane] = load(rows.bias);
    });
  }

  TRTAR_FN bool is_sender() const { return is_sender_; }

  // After `call.clear_to_send()`, and before the first store of the new residual.
  template <typename Call>
  TRTAR_FN void send(const Call& call) {
    if (!is_sender_) return;
    const uint32_t epoch = afresh(call.epoch);
    each_lane([&](uint32_t lane) {
      const uint64_t word =
          uint64_t{sample_stamp(epoch)} << 32 | bias_[lane] << 16 | residual_[lane];
      TRTAR_NO_UNROLL
      for (uint32_t rank = 0; rank < call.world_size() && call.healthy; ++rank) {
        store_system(&call.args.group.controls[rank]->samples[epoch % 2][call.rank()][lane], word);
      }
    });
    warp_sync();  // another lane overwrites what this one has read
  }

 private:
  const bool is_sender_;
  PerLane<uint32_t> residual_, bias_;
};

// For a call with loops, which has no registers to hold the sample meanwhile.
template <typename T, typename Call>
TRTAR_FN void send_sample(Call& call, const trtar_fused_args& args) {
  Sample<T> sample(call, args);
  if (sample.is_sender()) call.clear_to_send();
  sample.send(call);
}

template <typename Call>
TRTAR_FN uint64_t sample_of(const Call& call, uint32_t rank, uint32_t lane) {
  return load_system(&call.control().samples[call.epoch % 2][rank][lane]);
}

// One warp waits for every rank's sample. True if this thread's lanes are the same in all.
template <typename Call>
TRTAR_FN bool await_samples(Call& call) {
  bool all_same = true;
  each_lane([&](uint32_t lane) {
    uint32_t late = 0;
    bool same = true;
    auto arrived = [&] {
      uint64_t words[Call::kWidth];
      call.each(0, [&](uint32_t rank) { words[rank] = sample_of(call, rank, lane); });
      late = TRTAR_MAX_RANKS, same = true;
      call.each(0, [&](uint32_t rank) {
        if (words[rank] >> 32 != sample_stamp(call.epoch)) late = rank;
        same &= uint32_t(words[rank]) == uint32_t(words[0]);
      });
      return late == TRTAR_MAX_RANKS;
    };
    call.wait([] {}, arrived, [&] { return late; });
    all_same &= same;
  });
  return all_same;
}

// Compares this rank's sample with the peer's, which gets the same answer. `tensor` is 0 for the
// residual, and 1 for the bias. A NaN or an infinity makes it false.
template <typename T, typename Call>
TRTAR_FN bool exceeds_tolerance(const Call& call, uint32_t count, uint32_t peer, uint32_t tensor) {
  auto value = [&](uint32_t rank, uint32_t lane) {
    using Half = std::conditional_t<T::kPerWord == 1, BFloat16, T>;
    return widen<Half>(uint32_t(sample_of(call, rank, lane)) >> 16 * tensor);
  };
  return 0 < sum_over_lanes([&](uint32_t lane) {
           if (lane >= count) return 0.f;
           const float ours = value(call.rank(), lane), theirs = value(peer, lane);
           return fabsf(ours - theirs) - (fabsf(ours) + fabsf(theirs)) * kSampleTolerance -
                  kSampleFloor;
         });
}

// What an algorithm with a residual derives from. Its `work` must send a `Sample`.
template <typename T>
struct SampledCollective : Collective {
  template <typename Call>
  static TRTAR_FN void check(Call& call, Sampled rows) {
    if (rows.count == 0) return;
    // The headers have shown that the peers are running, which is all that the trigger waits for.
    block_sync();
    pdl_trigger();
    const bool same = warp() != 0 || await_samples(call);
    if (block_all(same) || warp() != 0) return;
    TRTAR_NO_UNROLL
    for (uint32_t i = 0; i < 2 * call.world_size(); ++i) {
      const uint32_t peer = i / 2, tensor = i % 2;
      // A third rank may be near enough to both. Untold, it would time out in its next call.
      if (exceeds_tolerance<T>(call, rows.count, peer, tensor) && leads_warp() &&
          !load_system(&call.state.failed)) {
        announce_fault(call.args, TRTAR_FAULT_RESIDUAL + tensor, 1 << peer | 1 << call.rank());
      }
    }
  }
};

}  // namespace trtar
