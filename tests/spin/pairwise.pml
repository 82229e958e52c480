/* Pairwise two-shot (algorithms/pairwise.h). It has two-shot's slots, but sends to one peer at a
 * time, and waits for one between two sends. */

#ifdef PAIRWISE_AWAITS_ITS_RECEIVER
#define sender_of(step) rank_at(step)
#else
#define sender_of(step) rank_at(RANKS - (step))
#endif

inline pairwise() {
  each_round {
    for (hop : 1 .. RANKS - 1) {
      each_offset { d_step { send(rank_at(hop), rank, TERM) } };
      each_offset { is_full(sender_of(hop)) }
    };
    each_offset { receive_from_all(TERM) };
    for (hop : 1 .. RANKS - 1) {
      each_offset { d_step { send(rank_at(hop), RANKS + rank, SUM) } };
      each_offset { receive(sender_of(hop), RANKS + sender_of(hop), SUM) }
    };
    end_round()
  }
}
