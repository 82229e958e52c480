"""triton_clients.py FOLDER: serves FOLDER/models with Triton, and prints what eight clients saw.

It runs in a network of its own, where the port is free.
"""

import json
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

FOLDER, MODEL = Path(sys.argv[1]), "http://127.0.0.1:8000/v2/models/sharded"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# The model has 101 tokens.
BEYOND_THE_VOCABULARY = np.array([[5000, 1, 2, 3]])


def inputs_of(ids):
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def ask(ids):
    """The output, or the error's text."""
    inputs = [
        dict(name=name, shape=it.shape, datatype="INT64", data=it.tolist())
        for name, it in inputs_of(ids).items()
    ]
    try:
        with OPENER.open(
            f"{MODEL}/infer", json.dumps({"inputs": inputs}).encode(), 120
        ) as response:
            (output,) = json.load(response)["outputs"]
    except urllib.error.HTTPError as error:
        return json.load(error)["error"]
    return np.reshape(output["data"], output["shape"])


def count_right(requests):
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(ask, requests))
    right = 0
    for length in {ids.shape[1] for ids in requests}:
        pairs = [
            it
            for it in zip(requests, answers, strict=True)
            if it[0].shape[1] == length and not isinstance(it[1], str)
        ]
        if pairs:
            wanted = WHOLE.run(None, inputs_of(np.concatenate([ids for ids, _ in pairs])))[0]
            right += (
                np.isclose(np.concatenate([it for _, it in pairs]), wanted, 0, 1e-4)
                .all((1, 2))
                .sum()
            )
    return int(right)


def resident_bytes(server):
    """Of the server, and of the process in which it runs the model."""
    children = " ".join(
        path.read_text() for path in Path(f"/proc/{server.pid}/task").glob("*/children")
    )
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (server.pid, *children.split()))
    return sum(
        int(size) << 10 for it in statuses for size in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", it)
    )


def wait_until_ready(server):
    for _ in range(600):
        assert server.poll() is None, "the server has ended"
        try:
            return OPENER.open(f"{MODEL}/ready", timeout=5)
        except OSError:
            time.sleep(0.1)
    raise TimeoutError("the server is not ready")


def exercise(server):
    wait_until_ready(server)
    # The first two tokens spell the request's number, so that no two requests are alike.
    requests = [
        np.array([[*divmod(number, 100), 7, 8, 9][: 4 + number % 2]]) for number in range(1000)
    ]
    seen = {"right": count_right(requests[:300])}
    seen["failure"], seen["right after it"] = ask(BEYOND_THE_VOCABULARY), count_right(requests[:1])
    seen["right beside failures"] = count_right([*requests[:14:2], BEYOND_THE_VOCABULARY] * 5)
    # A failure frees the group, so both readings follow a request that has made the next one.
    count_right(requests[:8])
    warm = resident_bytes(server)
    seen["right"] += count_right(requests[300:])
    count_right([BEYOND_THE_VOCABULARY] * 10 + requests[:8])
    seen["growth"] = resident_bytes(server) - warm
    (statistics,) = json.load(OPENER.open(f"{MODEL}/stats"))["model_stats"]
    return seen | {"largest batch": max(it["batch_size"] for it in statistics["batch_stats"])}


WHOLE = ReferenceEvaluator(onnx.load(FOLDER / "model.onnx"))
flags = "--http-address=127.0.0.1 --allow-grpc=false --allow-metrics=false --exit-timeout-secs=5"
server = subprocess.Popen(
    [*sys.argv[2:], f"--model-repository={FOLDER}/models", *flags.split()], stdout=sys.stderr
)
try:
    print(json.dumps(exercise(server)))
finally:
    server.send_signal(signal.SIGINT)
    try:
        server.wait(30)
    finally:
        server.kill()
