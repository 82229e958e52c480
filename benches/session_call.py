"""session_call.py FOLDER GPU...: the host time that a `Session` adds to a replayed call.

FOLDER holds the engines of an encoder whose inputs all take the shape 1x16, such as MiniLM's. The
time is that of a whole call, less that of launching the same graphs and waiting for them.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import trt_allreduce as ta


def median_microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(1000):
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    with ta.tensorrt.Session(sys.argv[1], sys.argv[2:]) as session:
        inputs = dict.fromkeys(session.inputs, np.ones((1, 16), np.int64))
        whole = median_microseconds(lambda: session.run(inputs))
        runner: Any = session._runner
        (captured,) = runner._graphs.graphs.values()
        bare = median_microseconds(lambda: runner._streams.run(captured.launches, None))
        print(
            f"{whole:.1f} us a call, {bare:.1f} for its graphs: "
            f"{(whole - bare) / len(session.devices):.1f} a rank"
        )


if __name__ == "__main__":
    main()
