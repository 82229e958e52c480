/* The Lamport buffer (protocol/lamport.h). A sender stores into a slot in its peer's memory. The
 * peer polls the slot until it no longer holds the sentinel, and then writes the sentinel back. The
 * parities of the call and of the round choose one of four banks. */

#if defined(NO_BANK_BY_CALL)
#define call_parity 0
#elif defined(BANK_BY_BLOCK_COUNTER)
#define call_parity calls_of_block[_pid / 2]
#else
#define call_parity (epoch % 2)
#endif

#ifdef NO_BANK_BY_ROUND
#define round_parity 0
#else
#define round_parity (round % 2)
#endif

/* The slots at each offset: kSlotsPerRank for each rank, which is 1 in one-shot and 2 in two-shot
 * and the ring. The ring has only 2 * RANKS - 2 hops, and leaves its last two slots unused. Since
 * the stride differs, a word belongs to different slots under different algorithms. */
#define slots (algorithm == OneShot -> RANKS : 2 * RANKS)
#define lamport(owner, slot) \
  (lamport_of(owner) + (call_parity * 2 + round_parity) * BANK_WORDS + at * slots + (slot))

#define each_round for (round : 0 .. rounds - 1)

/* Round r + 2 reuses the bank of round r, so the sentinels written in round r must land before a
 * peer can get that far. A call of two rounds reuses no bank, and needs no fence. */
inline end_round() {
  if
#ifndef NO_ROUND_FENCE
  :: round + 1 < rounds && rounds != 2 -> fence()
#endif
  :: else
  fi
}

inline send(peer, slot, part) {
  forbid(overwritten_unread, value[lamport(peer, slot)] != SENTINEL);
  store(lamport(peer, slot), label(round, part, rank, at))
}

#define is_full(slot) (value[lamport(rank, slot)] != SENTINEL)

inline take(peer, slot, part) {
  poll(lamport(rank, slot), label(round, part, peer, at));
  store(lamport(rank, slot), SENTINEL)
}

inline receive(peer, slot, part) { d_step { is_full(slot); take(peer, slot, part) } }

/* With N ranks, slot r receives rank r's terms, and slot N + r its sums. */
inline send_to_all(part) {
  d_step {
    for (distance : 1 .. RANKS - 1) { send(rank_at(distance), part * RANKS + rank, part) };
    skip
  }
}

inline receive_from_all(part) {
  d_step {
    is_full(part * RANKS + rank_at(1)) && is_full(part * RANKS + rank_at(RANKS - 1));
    for (distance : 1 .. RANKS - 1) {
      take(rank_at(distance), part * RANKS + rank_at(distance), part)
    };
    skip
  }
}
