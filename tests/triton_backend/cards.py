"""What the tests of a GPU need of one: this machine's card, or else a stand-in on the CPU."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from gpu import stand_in
from gpu.tally import counting


class RealCard:
    device, is_real = "cuda", True

    def on_host(self, x):
        return x

    def second_device(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        return "cuda:1"

    @contextmanager
    def waits(self, count):
        """Asserts that the host waits for the device so often inside the block."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        found = [one for one in caught if "called a synchronizing" in str(one.message)]
        assert len(found) == count, [f"{one.filename}:{one.lineno}" for one in found]

    def captured(self, run):
        """A function that replays `run` from a CUDA graph, and returns the list of its results."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run()

        def replay():
            graph.replay()
            return [result.clone() for result in results]

        return replay


class StandInCard:
    device, is_real = "cpu", False

    def __init__(self, gpu):
        self.gpu, self.on_host = gpu, gpu.on_host

    def second_device(self):
        return "cpu"

    @contextmanager
    def waits(self, count):
        with counting() as counted:
            yield
        assert counted.waits == count, counted.ops

    def captured(self, run):
        """Each replay is a new capture. That shows a wait or a refusal, but no frozen value."""

        def capture():
            self.gpu.is_capturing = True
            try:
                with torch.cuda.stream(torch.cuda.Stream()), self.waits(0):
                    return run()
            finally:
                self.gpu.is_capturing = False

        capture()
        return capture


@contextmanager
def best_card():
    if torch.cuda.is_available():
        yield RealCard()
    else:
        with stand_in.active() as gpu:
            yield StandInCard(gpu)
