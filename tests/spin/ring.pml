/* The ring (algorithms/ring.h). Slot h receives hop h. The hops of the reduce-scatter and of the
 * all-gather use the Lamport buffer in the same way, so the model does not tell them apart. */
#define HOPS (2 * (RANKS - 1))

inline pass_on(next_hop) { d_step { send(rank_at(1), next_hop, next_hop) } }

inline ring() {
  each_round {
    each_offset { pass_on(0) };
    for (hop : 0 .. HOPS - 1) {
      each_offset {
        receive(rank_at(RANKS - 1), hop, hop);
        if :: hop + 1 < HOPS -> pass_on(hop + 1) :: else fi
      }
    };
    end_round()
  }
}
