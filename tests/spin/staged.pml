/* Staged two-shot (algorithms/staged.h, protocol/staging.h). In each bank, a rank's staging has a
 * place for every peer's terms. Its own two places and a last one hold its sums. */

#ifdef ONE_STAGE_BANK
#define STAGE_BANKS 1
#else
#define STAGE_BANKS 2
#endif
#define place(owner, sender, round) \
  (stage_of(owner) + ((sender) * STAGE_BANKS + (round) % STAGE_BANKS) * SPAN + at)
#ifdef TWO_BANKS_OF_SUMS
#define sum_place(owner, round) place(owner, owner, round)
#else
#define sum_place(owner, round) \
  (place(owner, owner, (round) % 3) + (round) % 3 / 2 * (RANKS - (owner)) * STAGE_BANKS * SPAN)
#endif

inline scatter(of_round) {
  for (distance : 1 .. RANKS - 1) {
    store(place(rank_at(distance), rank, of_round), label(of_round, TERM, rank, at))
  }
}

inline reduce(of_round) {
  for (distance : 1 .. RANKS - 1) {
    load(place(rank, rank_at(distance), of_round), label(of_round, TERM, rank_at(distance), at))
  };
  store(sum_place(rank, of_round), label(of_round, SUM, rank, at))
}

inline gather(of_round) {
  for (distance : 1 .. RANKS - 1) {
    load(sum_place(rank_at(distance), of_round), label(of_round, SUM, rank_at(distance), at))
  }
}

/* The three phases are pipelined, each a round behind the one before. Making them d_steps
 * hides no bug: its accesses stay in flight until the next fence, so a conflicting access that
 * could have come between two of them is still caught. */
inline staged() {
  for (round : 0 .. rounds + 1) {
    if :: round > 0 -> every_peer(has_arrived) :: else fi;
    d_step {
      if :: round >= 1 && round <= rounds -> each_offset { reduce(round - 1) } :: else fi;
      if :: round < rounds -> each_offset { scatter(round) } :: else fi;
      at = 0
    };
    if :: round <= rounds -> arrive() :: else fi;
    d_step {
      if :: round >= 2 -> each_offset { gather(round - 2) } :: else fi;
      at = 0
    }
  }
}
