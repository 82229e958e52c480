/* Memory in which an access takes effect late, and in any order with the others.
 *
 * A store is in flight until a poll sees it, its block executes a fence, or its kernel ends. A load
 * that is not a poll is in flight until that fence or end. Rather than try every moment at which
 * each could land, the model keeps it in flight for as long as it may, and forbids any access whose
 * outcome would depend on when it lands.
 */

#define rank (_pid / 2 / (WORKERS + 1))
#define block (_pid / 2 % (WORKERS + 1))
#define worker (block - 1)

#define rank_at(distance) ((rank + (distance)) % RANKS)
#define every_peer(holds) (holds(rank_at(1)) && holds(rank_at(RANKS - 1)))

/* Spin prints the expression of a failed assertion. Asserting on one of these variables makes it
 * print the kind of bug, which `check` reads. */
hidden byte wrong_value, overwritten_unread, unordered_access, false_overlap;
#define forbid(flaw, condition) flaw = (condition); assert(!flaw)

/* Loop counters. None outlives a d_step, so they can be left out of the state. */
hidden short word, distance;

/* Calls are numbered modulo this, so the counters and the stamp wrap every few calls. */
#define CALLS 4

/* In place of data, a word holds a label that says where it came from, so a reader can tell stale
 * or misplaced data from the right data. `part` is TERM, SUM or the number of a hop in the ring. */
#define SENTINEL 0
#define TERM 0
#define SUM 1
#define label(round, part, sender, at) \
  (((((4 + (round)) * 4 + (part)) * RANKS + (sender)) * SPAN + (at)) * CALLS + call)
#define call_of(value) ((value) % CALLS)

/* The offsets in a round. With two, the second belongs to different workers in grids of different
 * sizes, which is the case that breaks a per-block call counter. */
#define SPAN WORKERS

#if defined(TWOSHOT) || defined(RING) || defined(PAIRWISE)
#define BANK_WORDS (2 * RANKS * SPAN)
#elif defined(ONESHOT)
#define BANK_WORDS (RANKS * SPAN)
#else
#define BANK_WORDS 0
#endif
#ifdef STAGED
#define STAGE_WORDS ((2 * RANKS + 1) * SPAN)
#else
#define STAGE_WORDS 0
#endif
#ifdef DIRECT
#define TENSOR_WORDS (RANKS * SPAN)
#else
#define TENSOR_WORDS 0
#endif

#define RANK_WORDS (4 * BANK_WORDS + STAGE_WORDS + TENSOR_WORDS)
#define lamport_of(owner) ((owner) * RANK_WORDS)
#define stage_of(owner) (lamport_of(owner) + 4 * BANK_WORDS)
#define tensor_of(owner) (stage_of(owner) + STAGE_WORDS)
#define each_word for (word : 0 .. RANKS * RANK_WORDS - 1)

/* For each word: the last value stored, and a bit for each worker that has a store or a load of it
 * in flight. */
short value[RANKS * RANK_WORDS];
byte storing[RANKS * RANK_WORDS], loading[RANKS * RANK_WORDS];

#define this_block ((1 << block) / 2 << rank * WORKERS)
#define this_kernel ((1 << WORKERS) - 1 << rank * WORKERS)

#ifdef HOST_MEMORY
/* The end of a kernel orders its stores only for its own GPU. For each word: a bit for the rank
 * that has a store of an ended kernel in flight. */
byte outlasting[RANKS * RANK_WORDS];
#define peer_store_outlasts(address) ((outlasting[address] & ~(1 << rank)) != 0)

inline leave_stores_in_flight() {
  each_word { if :: storing[word] & this_kernel -> outlasting[word] = 1 << rank :: else fi };
  skip
}

/* A fence also completes what happened before it, and so the stores of the rank's ended kernels. */
inline flush_ended_kernels() {
  each_word { outlasting[word] = outlasting[word] & ~(1 << rank) };
  skip
}
#else
#define peer_store_outlasts(address) false
#endif

inline store(address, content) {
  forbid(unordered_access, peer_store_outlasts(address));
  forbid(unordered_access, ((storing[address] | loading[address]) & ~this_block) != 0);
  value[address] = content;
  storing[address] = this_block
}

inline load(address, expected) {
  forbid(unordered_access, peer_store_outlasts(address));
  forbid(wrong_value, value[address] != expected);
  forbid(unordered_access, (storing[address] & ~this_block) != 0);
  loading[address] = loading[address] | this_block
}

/* The last poll of a wait, which succeeds. The store that it sees has landed, but that store's
 * neighbours may still be in flight. */
inline poll(address, expected) {
  forbid(wrong_value, value[address] != expected);
#ifdef HOST_MEMORY
  outlasting[address] = 0;
#endif
  storing[address] = 0
}

/* Completes every access that those blocks have in flight. */
inline flush(blocks) {
  each_word {
    storing[word] = storing[word] & ~blocks;
    loading[word] = loading[word] & ~blocks
  };
  skip
}

inline fence() {
  yield();
  d_step { flush(this_block) }
}
