"""A run as a CUDA graph, which takes the host's share out of its time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from graphfuse_triton.core import runtime

Run = Callable[[], tuple[torch.Tensor, ...]]


class _Launches(list[Callable[[], None]]):
    """Stands in for a CUDA graph on a CPU: it keeps launches, with their buffers, for later."""

    @contextmanager
    def capture(self) -> Iterator[None]:
        launch = runtime.launch

        def keep(*where: Any, **arguments: Any) -> None:
            self.append(partial(launch, *where, **arguments))

        with patch.object(runtime, "launch", keep):
            yield

    def replay(self) -> None:
        for launch in self:
            launch()


def replayed(run: Run) -> Run:
    on_gpu = run()[0].is_cuda  # compiles and lays out, which a capture would not allow
    graph = torch.cuda.CUDAGraph() if on_gpu else _Launches()
    with torch.cuda.graph(graph) if on_gpu else graph.capture():
        results = run()
    for result in results:
        result.fill_(torch.nan)  # so that only a replay can pass the check

    def replay(
        keep_alive: Run = run,
    ) -> tuple[torch.Tensor, ...]:  # a CUDA graph does not own its inputs
        graph.replay()
        return results

    return replay
