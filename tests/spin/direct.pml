/* Direct two-shot, in place on the peers' registered tensors (algorithms/direct.h). It needs no
 * opening barrier, because a rank sends its header only once its earlier kernels have ended. */

#define tensor(owner, shard, at) (tensor_of(owner) + (shard) * SPAN + (at))
#define each_element for (word : 0 .. RANKS * launch.span - 1)
#define element tensor(rank, word % RANKS, word / RANKS)

/* These two stand for the application's kernels, at their worst: the producer writes the input just
 * before the call begins, and the consumer overwrites it as soon as the call has ended. */
inline produce_tensor() {
  if :: launch.kernel != Ring -> registered[rank] = true :: skip fi;
  d_step {
    each_element { value[element] = label(0, TERM, rank, word / RANKS) };
    skip
  }
}

inline consume_tensor() {
  each_element {
    forbid(unordered_access, (storing[element] | loading[element]) != 0);
    forbid(wrong_value,
           went_direct[rank] && value[element] != label(0, SUM, word % RANKS, word / RANKS));
    value[element] = SENTINEL
  };
  registered[rank] = false;
  went_direct[rank] = false
}

#define is_registered(peer) header(rank, peer).addresses

/* The headers carry each rank's registered addresses. The call goes direct only if all have
 * some. */
inline gather_addresses() {
  yield();
  d_step {
    receive_headers();
    if :: every_peer(is_registered) -> algorithm = Direct; went_direct[rank] = true :: else fi
  }
}

inline direct() {
  d_step {
    each_offset {
      for (distance : 0 .. RANKS - 1) {
        load(tensor(rank_at(distance), rank, at), label(0, TERM, rank_at(distance), at));
        store(tensor(rank_at(distance), rank, at), label(0, SUM, rank, at))
      }
    };
    at = 0
  };
  sync()
}
