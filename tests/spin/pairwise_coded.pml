/* Pairwise two-shot with a codec (algorithms/pairwise_coded.h). It has one worker, whose terms and
 * sums take the two offsets of a place. A staged call may fill both with terms. */

#define sent_sum(owner, sender, round) (place(owner, sender, round) + 1)

inline send_to(peer) {
  if
  :: round < rounds -> store(place(peer, rank, round), label(round, TERM, rank, at))
  :: else
  fi;
  if
  :: round >= 1 ->
    load(sum_place(rank, round - 1), label(round - 1, SUM, rank, at));
    store(sent_sum(peer, rank, round - 1), label(round - 1, SUM, rank, at))
  :: else
  fi
}

inline gather_sent(of_round) {
  for (distance : 1 .. RANKS - 1) {
    load(sent_sum(rank, rank_at(distance), of_round), label(of_round, SUM, rank_at(distance), at))
  }
}

inline pairwise_coded() {
  for (round : 0 .. rounds + 1) {
    d_step {
      if :: round >= 1 && round <= rounds -> reduce(round - 1) :: else fi;
      if :: round >= 2 -> gather_sent(round - 2) :: else fi;
      skip
    };
    for (hop : 1 .. (round <= rounds -> RANKS - 1 : 0)) {
      d_step { send_to(rank_at(hop)) };
      sync()
    }
  };
#ifndef NO_CLOSING_BARRIER
  sync()
#endif
}
