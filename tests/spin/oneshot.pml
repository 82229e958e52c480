/* One-shot (algorithms/oneshot.h): every rank sends its whole tensor to every peer. */
inline oneshot() {
  each_round {
    each_offset { send_to_all(TERM) };
    each_offset { receive_from_all(TERM) };
    end_round()
  }
}
