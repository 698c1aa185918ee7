"""Capture leaves a model as it was, and leaves other threads alone."""

import collections
import dataclasses
import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import onnx_ops
from tests.helpers import T, export, run

UP, DOWN = T([1.0, 2, 3]), T([-1.0, -2, -3])
calls = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Counting(torch.nn.Module):
    """It counts its calls in every kind of place."""

    of_the_class = 0

    def __init__(self):
        super().__init__()
        self.counter, self.slotted, self.array = collections.Counter(calls=0), Slotted(), np.zeros(1)
        self.nested, self.queue = {"lists": [[]]}, collections.deque()

    def count(self):
        global calls
        calls += 1
        type(self).of_the_class += 1
        self.counter["calls"] += 1
        self.slotted.count += 1
        self.array[0] += 1
        self.nested["lists"][0].append(0)
        self.queue.append(0)
        self.added = getattr(self, "added", 0) + 1

    def counts(self):
        numbers = calls, self.of_the_class, self.counter["calls"], self.slotted.count, self.array[0]
        return [*map(float, numbers), len(self.nested["lists"][0]), len(self.queue), getattr(self, "added", 0)]

    def forward(self, x):
        self.count()
        return T(self.counts()) * (x.sum() if x.sum() > 0 else -1)


def test_each_path_and_the_user_find_the_model_as_it_was():
    model = Counting()
    nested = model.nested
    exported = export(model, [(UP,)], route="export")
    assert model.counts() == [0] * 8 and model.nested is nested
    assert [run(exported, [x])[0].tolist() for x in (UP, DOWN)] == [[6.0] * 8, [-1.0] * 8]


def test_state_that_cannot_be_put_back_fails_the_export():
    steps = itertools.count()
    with pytest.raises(torch.onnx.OnnxExporterError, match="it changes steps, and that cannot be undone"):
        export(lambda x: x + next(steps), [(UP,)], route="export")


def test_an_except_does_not_swallow_an_error_of_capture():
    def program(x):
        try:
            factor = [10, 20, 30][x[0].item()]
        except Exception:
            factor = 0
        return x * factor

    with pytest.raises(torch.onnx.OnnxExporterError, match="it needs a Python number"):
        export(program, [(T([1, 3]),)], route="export", validate=False)


def test_an_except_still_catches_the_models_own_error():
    def program(x):
        try:
            return x * {}["factor"]
        except KeyError:
            return x * 2

    assert run(export(program, [(UP,)], route="export"), [UP])[0].tolist() == [2, 4, 6]


def test_exports_from_several_threads():
    def exported(limit):
        return export(lambda x: x * limit if len(x) > limit else -x, [(torch.ones(5),), (UP,)], route="export")

    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(exported, (1, 2, 3)))
    assert [run(model, [UP])[0][0].item() for model in models] == [1, 2, -1]


def test_another_thread_keeps_its_logs_and_its_data(caplog):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.requests = []

        def forward(self, x):
            pause()
            return x * 2 if len(self.requests) < 100 else x

    model, asked, served = Model().eval(), threading.Semaphore(0), threading.Semaphore(0)

    def pause():
        asked.release()
        served.acquire(timeout=0.2)

    def serve():
        asked.acquire()
        model.requests.append(torch.ones(3)[1:].sum().item())
        logging.getLogger("torch.serving").addHandler(caplog.handler)
        logging.getLogger("torch.serving").warning("served")
        served.release()

    thread = threading.Thread(target=serve)
    thread.start()
    onnx_ops.export(model, (UP,), verbose=False)
    thread.join()
    assert model.requests == [2.0] and "served" in caplog.text
