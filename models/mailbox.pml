/* Mail in four banks, by the parity of the call and of the round (mailbox.h). */

#if defined(NO_BANK_BY_CALL)
#define call_parity 0
#elif defined(BANK_BY_BLOCK_COUNTER)
#define call_parity calls_of_block[_pid / 2]
#else
#define call_parity (number % 2)
#endif

#ifdef NO_BANK_BY_ROUND
#define round_parity 0
#else
#define round_parity (round % 2)
#endif

/* Each algorithm lays its boxes out differently over the same words. */
#define boxes (algorithm == OneShot -> RANKS : (algorithm == TwoShot -> 2 * RANKS : 2 * RANKS - 2))
#define mail(owner, box) \
  (mail_of(owner) + (call_parity * 2 + round_parity) * BANK_WORDS + at * boxes + (box))

#define each_round for (round : 0 .. rounds - 1)

inline end_round() {
  if
#ifndef NO_ROUND_FENCE
  :: round + 1 < rounds && rounds != 2 -> fence()
#endif
  :: else
  fi
}

inline send(peer, box, part) {
  forbid(overwritten_unread, value[mail(peer, box)] != EMPTY);
  store(mail(peer, box), label(round, part, rank, at))
}

#define is_full(box) (value[mail(rank, box)] != EMPTY)

inline take(peer, box, part) {
  poll(mail(rank, box), label(round, part, peer, at));
  store(mail(rank, box), EMPTY)
}

inline receive(peer, box, part) { d_step { is_full(box); take(peer, box, part) } }

/* Box r holds rank r's terms, and box N + r its sums. */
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
