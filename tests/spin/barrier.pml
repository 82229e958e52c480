/* The counting barrier between the same worker block of every rank (protocol/barrier.h).
 *
 * The real barrier writes its count to every peer. A count is only ever polled, so a store that
 * lands late looks like a slow reader, and the model can keep a single copy. */

byte barriers[WORKERS * RANKS];
#define reached(owner) barriers[worker * RANKS + (owner)]
#define has_arrived(peer) (reached(peer) >= reached(rank))

/* The real counts have 64 bits and never wrap. Subtracting one from all of them keeps their order,
 * and keeps the number of states finite. */
inline rebase_counts() {
  if
  :: every_peer(reached) -> for (distance : 0 .. RANKS - 1) { reached(rank_at(distance))-- }
  :: else
  fi;
  skip
}

inline arrive() {
#ifdef NO_BARRIER_FENCE
  yield();
#else
  fence();
#endif
  d_step { reached(rank)++; rebase_counts() }
}

inline sync() {
  arrive();
  every_peer(has_arrived)
}
