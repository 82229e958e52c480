/* A group of ranks that makes calls for ever. `check` lists the cases.
 *
 *   ONESHOT, TWOSHOT, STAGED, RING  the algorithms that a call may use
 *   DIRECT                          a rank may offer registered tensors
 *   DEPENDENT                       a kernel may start while its predecessor runs
 *   EVERY_STEP                      blocks interleave at every access: see yield.pml
 *   RANKS, WORKERS, ROUNDS          2 or 3 ranks; the most workers and rounds of a call
 *
 * Every other flag is a mutant, and stands where it does its damage.
 */
#ifndef RANKS
#define RANKS 2
#endif
#ifndef WORKERS
#define WORKERS 2
#endif
#ifndef ROUNDS
#define ROUNDS 3
#endif
#if RANKS < 2 || RANKS > 3 || WORKERS > 2 || ROUNDS > 4
#error "the labels and masks have no room for this size"
#endif

#include "yield.pml"
#include "memory.pml"
#include "call.pml"
#include "headers.pml"
#include "lamport.pml"
#include "barrier.pml"

#include "direct.pml"
#include "oneshot.pml"
#include "ring.pml"
#include "staged.pml"
#include "twoshot.pml"

inline work() {
  if
#ifdef DIRECT
  :: registered[rank] -> gather_addresses()
#endif
  :: else
  fi;
  if
#ifdef DIRECT
  :: algorithm == Direct -> direct()
#endif
#ifdef ONESHOT
  :: algorithm == OneShot -> oneshot()
#endif
#ifdef TWOSHOT
  :: algorithm == TwoShot -> twoshot()
#endif
#ifdef STAGED
  :: algorithm == Staged -> staged()
#endif
#ifdef RING
  :: algorithm == Ring -> ring()
#endif
  fi
}

/* A block has one thread. Two kernels of a rank can be resident, so each block exists twice: for even
 * calls and for odd. No process ever ends, which makes any halt a deadlock. */
active [2 * RANKS * (WORKERS + 1)] proctype Block() {
  byte call;   /* which call this truly is, known to the labels alone */
  byte epoch; /* which call the epoch says it is */
  mtype algorithm;
  byte rounds, last_offset, round, hop, at;

  do
  :: between_yields {
      atomic {
        take_epoch();
#ifdef HEADER_BEFORE_BEGIN
        if :: block == 0 -> send_headers() :: else fi;
#endif
        begin()
      };
      if
      :: block == 0 -> check_headers()
      :: else -> work()
      fi;
      finish()
    }
  od
}

/* Last, since a block's place is read from its process id. */
#ifndef EVERY_STEP
active proctype Scheduler() { do :: scheduler ? _ od }
#endif
