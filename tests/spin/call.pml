/* What every kernel does around its algorithm: it takes its epoch (the call's number), waits for
 * its predecessor, and counts itself as finished (protocol/epoch.h, protocol/call.h). */

mtype = { OneShot, TwoShot, Staged, Ring, Pairwise, Coded, Direct };

/* A call's launch parameters, which are the same on every rank. The first block that needs a field
 * picks any value for it, so the search covers every sequence of grids, sizes and algorithms. */
typedef Launch {
  byte workers, span, round_count;
  mtype kernel;
  byte ranks_ended
}
Launch launches[CALLS];
#define launch launches[call]

/* A rank's stream. `running` is the oldest kernel that has not ended, and `triggered` the one whose
 * blocks may start. The three masks have a bit for each block. */
byte running[RANKS], triggered[RANKS];
byte blocks_started[RANKS], blocks_begun[RANKS], blocks_ended[RANKS];
#define whole_grid ((2 << launch.workers) - 1)

/* Each block adds its weight to `started` when it starts, and to `finished` when it ends. The
 * weights of any grid add up to CALL_WEIGHT, so a counter divided by that counts whole calls. */
#define CALL_WEIGHT 4
#define weight (block == 0 -> CALL_WEIGHT - launch.workers : 1)
#define advance(counter) counter = (counter + weight) % (CALLS * CALL_WEIGHT)
byte started[RANKS], finished[RANKS];

/* Whether the rank's tensors are registered, and whether it has found that every rank's are. */
bool registered[RANKS], went_direct[RANKS];

#ifdef BANK_BY_BLOCK_COUNTER
bit calls_of_block[RANKS * (WORKERS + 1)];
#endif

/* A worker's part of a round: every offset if it is the only worker, and otherwise one. */
#define each_offset for (at : worker .. last_offset)

inline choose_grid() {
  if
  :: launch.workers == 0 -> if :: block <= 1 -> launch.workers = 1 :: launch.workers = WORKERS fi
  :: else
  fi
}

inline choose_algorithm_and_size() {
  if
#ifdef ONESHOT
  :: launch.kernel = OneShot
#endif
#ifdef TWOSHOT
  :: launch.kernel = TwoShot
#endif
#ifdef STAGED
  :: launch.kernel = Staged
#endif
#ifdef PAIRWISE
  :: launch.kernel = Pairwise
#endif
#ifdef CODED
  :: launch.workers == 1 -> launch.kernel = Coded
#endif
#ifdef RING
  :: launch.kernel = Ring
#endif
  fi;
  if
  /* The smallest call. An empty call is launched like this too, and sends padding. */
  :: launch.workers == 1 -> launch.span = 1; launch.round_count = 1
  :: launch.span = (launch.kernel == Coded -> 1 : SPAN);
    select (rounds : 1 .. ROUNDS);
    launch.round_count = rounds
  fi
}

/* A block starts once its kernel has been triggered, if it belongs to that kernel's grid. No two
 * calls overlap in the model, so the kernels' overlap check must never fire. */
inline take_epoch() {
  triggered[rank] % 2 == _pid % 2 && !(blocks_started[rank] & 1 << block) &&
    (launches[triggered[rank]].workers == 0 || block <= launches[triggered[rank]].workers);
  call = triggered[rank];
  choose_grid();
  d_step {
    blocks_started[rank] = blocks_started[rank] | 1 << block;
    epoch = started[rank] / CALL_WEIGHT;
    forbid(false_overlap, block == 0 && started[rank] % CALL_WEIGHT > launch.workers);
#ifndef FROZEN_CALL_COUNTER
    advance(started[rank])
#endif
  }
}

inline pdl_trigger() {
  triggered[rank] = (call + 1) % CALLS;
  blocks_started[rank] = 0
}

/* The PDL wait, which returns once the previous kernel has ended. */
inline begin() {
  running[rank] == call;
  if :: launch.span == 0 -> choose_algorithm_and_size() :: else fi;
#ifdef DIRECT
  if :: blocks_begun[rank] == 0 -> produce_tensor() :: else fi;
#endif
  d_step {
    algorithm = launch.kernel;
    rounds = launch.round_count;
    last_offset = (launch.workers == 1 -> launch.span - 1 : block - 1);
    blocks_begun[rank] = blocks_begun[rank] | 1 << block;
#ifdef DEPENDENT
    if :: blocks_begun[rank] == whole_grid -> pdl_trigger() :: else fi
#endif
  }
}

/* Runs when a call has ended on every rank. It erases the call's labels from staging and from the
 * tensors, where they would pass for those of a later call once the call numbers wrap. */
inline retire_call() {
  each_word {
    if
    :: word % RANK_WORDS >= stage_of(0) && call_of(value[word]) == call -> value[word] = SENTINEL
    :: else
    fi
  };
  launch.workers = 0; launch.span = 0; launch.round_count = 0; launch.kernel = 0; launch.ranks_ended = 0
}

inline end_kernel() {
#ifdef HOST_MEMORY
  leave_stores_in_flight();
#endif
  flush(this_kernel);
#ifdef DIRECT
  consume_tensor();
#endif
#ifndef DEPENDENT
  pdl_trigger();
#endif
  running[rank] = (call + 1) % CALLS;
  blocks_begun[rank] = 0;
  blocks_ended[rank] = 0;
  launch.ranks_ended++;
  if :: launch.ranks_ended == RANKS -> retire_call() :: else fi
}

inline finish() {
  if :: block > 0 -> yield() :: else fi;
  d_step {
    advance(finished[rank]);
#ifdef BANK_BY_BLOCK_COUNTER
    calls_of_block[_pid / 2] = !calls_of_block[_pid / 2];
#endif
    blocks_ended[rank] = blocks_ended[rank] | 1 << block;
    if :: blocks_ended[rank] == whole_grid -> end_kernel() :: else fi;
    call = 0; epoch = 0; algorithm = 0; rounds = 0; last_offset = 0; round = 0; hop = 0; at = 0
  }
}
