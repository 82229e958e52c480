"""What the tests of a cache share: the whole model as a reference, and a session's life."""

import numpy as np

import trt_allreduce as ta
from trt_allreduce.onnx.files import protos
from trt_allreduce.onnx.verifying import evaluation


def whole_model(path):
    """A function that gives the logits of one sequence, with no cache and no padding."""
    model = protos.with_weights(protos.load(path))
    evaluator = evaluation.evaluator(model)

    def logits(tokens):
        ids = np.array([tokens])
        known = dict(
            input_ids=ids, attention_mask=ids * 0 + 1, position_ids=np.arange(ids.size)[None]
        )
        inputs = {}
        for value in model.graph.input:
            tensor = value.type.tensor_type
            shape = [1, *(it.dim_value for it in tensor.shape.dim[1:])]
            dtype = {1: np.float32, 10: np.float16}.get(tensor.elem_type)
            inputs[value.name] = (
                known[value.name] if value.name in known else np.zeros(shape, dtype)
            )
        return np.float32(evaluation.run(evaluator, inputs)["logits"][0])

    return logits


class Texts:
    """Runs a session with a cache, and compares each call's logits with the whole model's."""

    def __init__(self, session, model, batch, length, tolerance=1e-4):
        self.session, self.cache = session, session.cache(batch, length)
        self.whole, self.tolerance = whole_model(model), tolerance
        self.texts, self.random = [[] for _ in range(batch)], np.random.default_rng(0)

    def append(self, *counts, last=False, left=False):
        new = [self.random.integers(101, size=it).tolist() for it in counts]
        inputs, width = {"input_ids": new}, max(counts)
        if left:
            inputs = {
                "input_ids": np.array([[0] * (width - len(it)) + it for it in new]),
                "attention_mask": np.arange(width, 0, -1) <= np.array(counts)[:, None],
            }
        (found,) = self.session.run(inputs, cache=self.cache, last=last).values()
        wanted = np.zeros((len(counts), 1 if last else width, found.shape[2]), np.float32)
        for text, tokens, row in zip(self.texts, new, wanted, strict=True):
            text += tokens
            if count := min(len(tokens), len(row)):
                row[len(row) - count if left else 0 :][:count] = self.whole(text)[-count:]
        assert found.shape == wanted.shape and self.cache.lengths == tuple(map(len, self.texts))
        limit = self.tolerance * abs(wanted).max()
        np.testing.assert_allclose(found, wanted, 0, limit, err_msg=f"{counts} to {self.cache}")

    def reset(self, sequence):
        self.cache.reset(sequence)
        self.texts[sequence].clear()

    def go_through_every_shape(self):
        """For a cache of 3x300. A shape that comes three times is run, captured and replayed."""
        self.append(5, 1, 9)
        for _ in range(3):
            self.append(1, 1, 1)
        self.append(3, 0, 7, left=True)
        self.append(8, 8, 8)
        self.reset(1)
        self.append(1, 40, 0, last=True)
        self.append(105, 2, 1, last=True, left=True)
        # The longest passes 128 tokens.
        for _ in range(6):
            self.append(1, 1, 1, last=True)
        self.append(0, 1, 1)
        self.reset(2)
        self.append(1, 0, 290)
        for _ in range(3):
            self.append(1, 1, 1)
        # One sequence reaches the end, while another is in the midst of a prompt.
        self.append(100, 70, 7, last=True)
        try:
            self.append(1, 1, 1)
        except ta.InvalidArgumentError as error:
            assert "the cache is full: sequence 2 has 300 of its 300" in str(error)
        else:
            raise AssertionError("a full cache took a token")
        self.append(1, 1, 0)
        self.reset(2)
        self.append(2, 2, 2)
