/* Two-shot on the peers' own tensors, in place. The headers are the opening barrier. */

#define tensor(owner, shard, at) (tensor_of(owner) + (shard) * SPAN + (at))
#define each_element for (word : 0 .. RANKS * launch.span - 1)
#define element tensor(rank, word % RANKS, word / RANKS)

/* The stream's other kernels write the input at the last moment, and reuse it at the first. */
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
