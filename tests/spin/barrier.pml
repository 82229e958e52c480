/* The counting barrier between the same worker of every rank (barrier.h).
 *
 * Counts are only ever polled, as headers are, so one copy stands for every rank's. */

byte barriers[WORKERS * RANKS];
#define reached(owner) barriers[worker * RANKS + (owner)]
#define has_arrived(peer) (reached(peer) >= reached(rank))

/* The real counts never wrap. Taking the same from all keeps them finite and in order. */
inline rebase_counts() {
  if
  :: every_peer(reached) -> for (distance : 0 .. RANKS - 1) { reached(rank_at(distance))-- }
  :: else
  fi;
  skip
}

inline sync() {
#ifdef NO_BARRIER_FENCE
  yield();
#else
  fence();
#endif
  d_step { reached(rank)++; rebase_counts() };
  every_peer(has_arrived)
}
