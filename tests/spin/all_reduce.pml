/* A Spin model of the all-reduce kernels: a group of ranks that makes calls for ever. The script
 * `check` lists the cases that are searched. Paths in these files' comments are under cpp/.
 *
 * A block is one thread, a packet is one word, and no rank fails. These flags select a case:
 *
 *   ONESHOT, TWOSHOT, STAGED, RING, PAIRWISE
 *                                   the algorithms that a call may use
 *   CODED                           pairwise two-shot with a codec too, beside STAGED on 2 workers
 *   HOST_MEMORY                     the transport shm: stores may outlast their kernel
 *   DIRECT                          a rank's tensors may be registered, for direct two-shot
 *   DEPENDENT                       programmatic dependent launch (PDL): a kernel may start while
 *                                   its predecessor still runs
 *   EVERY_STEP                      blocks interleave at every access: see yield.pml
 *   RANKS                           2 or 3
 *   WORKERS, ROUNDS                 the most worker blocks and the most rounds that a call may have
 *
 * Every other flag is a mutant: it puts in one bug, at the #ifdef that names it.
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
#include "pairwise.pml"
#include "ring.pml"
#include "staged.pml"
#include "twoshot.pml"
#include "pairwise_coded.pml"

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
#ifdef PAIRWISE
  :: algorithm == Pairwise -> pairwise()
#endif
#ifdef CODED
  :: algorithm == Coded -> pairwise_coded()
#endif
#ifdef RING
  :: algorithm == Ring -> ring()
#endif
  fi
}

/* One thread block (protocol/frame.h). Block 0 checks the headers, and the others are workers.
 * Under PDL two kernels of a rank can be resident, so each block has two processes: one for even
 * calls and one for odd. No process ever ends, so Spin reports any state in which all are stuck as
 * a deadlock. */
active [2 * RANKS * (WORKERS + 1)] proctype Block() {
  byte call;  /* the call's true number, which a real kernel does not know */
  byte epoch; /* the number that the block read from the call counter */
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

/* The partner of every `yield`. It is declared last, because a block's rank and index are computed
 * from its process id. */
#ifndef EVERY_STEP
active proctype Scheduler() { do :: scheduler ? _ od }
#endif
