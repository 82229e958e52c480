/* Two-shot (algorithms/twoshot.h): each rank receives the terms of its shard, and sends their sum
 * to every peer. */
inline twoshot() {
  each_round {
    each_offset { send_to_all(TERM) };
    each_offset { receive_from_all(TERM); send_to_all(SUM) };
    each_offset { receive_from_all(SUM) };
    end_round()
  }
}
