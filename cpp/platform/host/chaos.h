// Makes the host device as hostile as PTX allows. A block starts late and pauses at random, and its
// stores reach memory late, word by word and in any order, until it fences or ends.
#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

namespace trtar::host {

// One block's, for one launch.
class Chaos {
 public:
  explicit Chaos(uint64_t seed)
      : random_(seed), salt_(random_() | 1), linger_odds_(2 << below(12)) {}

  void begin() {
    std::unique_lock lock(mutex_);
    pause_one_time_in(8, lock);
  }

  template <typename Word>
  void store(Word* to, Word value) {
    std::unique_lock lock(mutex_);
    Held& slot = slot_of(to);
    const Held fresh{to, value, sizeof(Word),
                     below(linger_odds_) ? Time{} : Clock::now() + delay()};
    if (slot.to && slot.to != to && slot.lingers_until != Time{}) {
      land(fresh);
    } else {
      land(std::exchange(slot, fresh));
    }
    pause_one_time_in(4 * linger_odds_ + 256, lock);
  }

  // A block sees its own stores.
  void before_load(const void* from) {
    std::lock_guard lock(mutex_);
    if (Held& slot = slot_of(from); slot.to == from) land(std::exchange(slot, {}));
  }

  // Between two polls some stores land, so that every one does in the end.
  void relax() {
    std::lock_guard lock(mutex_);
    const Time now = Clock::now();
    for (Held& slot : held_) {
      if (slot.to && slot.lingers_until < now && below(4)) land(std::exchange(slot, {}));
    }
  }

  void flush() {
    std::lock_guard lock(mutex_);
    for (Held& slot : held_) land(std::exchange(slot, {}));
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Time = Clock::time_point;
  static constexpr int kSlotBits = 6;

  struct Held {
    void* to = nullptr;
    uint64_t value = 0;
    uint32_t bytes = 0;
    Time lingers_until;
  };

  static void land(const Held& store) {
    if (!store.to) return;
    auto as = [&](auto word) {
      __atomic_store_n(static_cast<decltype(word)*>(store.to), word, __ATOMIC_RELEASE);
    };
    if (store.bytes == 8) as(store.value);
    if (store.bytes == 4) as(uint32_t(store.value));
    if (store.bytes == 2) as(uint16_t(store.value));
  }

  Held& slot_of(const void* address) {
    return held_[uintptr_t(address) * salt_ >> (64 - kSlotBits)];
  }
  uint64_t below(uint64_t limit) { return random_() % limit; }
  std::chrono::microseconds delay() { return std::chrono::microseconds(1 << below(10)); }

  void pause_one_time_in(uint64_t odds, std::unique_lock<std::mutex>& lock) {
    if (below(odds)) return;
    const auto pause = delay();
    lock.unlock();
    std::this_thread::sleep_for(pause);
  }

  std::mutex mutex_;
  std::mt19937_64 random_;
  const uint64_t salt_, linger_odds_;
  Held held_[1 << kSlotBits];
};

}  // namespace trtar::host
