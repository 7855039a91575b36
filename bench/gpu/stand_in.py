"""A stand-in for a CUDA card, so that the code which only a GPU reaches runs on CPU tensors.

To graphfuse, and to nobody else, every tensor then says that it is on a GPU. Streams, captures and
the device's generator keep their state, but all work is done at once, on the CPU.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from unittest.mock import patch

import torch
from torch import Tensor

from graphfuse._core import backends, compat


@dataclass(eq=False)
class Stream:
    cuda_stream: int = field(default_factory=count().__next__)
    waited_for: list["Stream"] = field(default_factory=list)

    def wait_stream(self, other: "Stream") -> None:
        self.waited_for.append(other)


class _Generator:
    """A seed and an offset that follow the CPU's generator, which torch seeds and restores."""

    initial_seed = staticmethod(torch.initial_seed)

    def get_offset(self) -> int:
        with torch.random.fork_rng(devices=[]):
            return 4 * torch.randint(1 << 40, (1,)).numpy().item()

    def set_offset(self, offset: int) -> None:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        if offset != self.get_offset():
            torch.rand(())


@dataclass
class StandIn:
    stream: Stream = field(default_factory=Stream)
    is_capturing: bool = False
    # The file and line of each of graphfuse's questions about a tensor's device.
    questions: set[tuple[str, int]] = field(default_factory=set)

    def on_host(self, x: Tensor) -> Tensor:
        """x, which goes on saying that it is on the CPU."""
        x.stays_on_host = True
        return x

    @contextmanager
    def _using(self, stream: Stream) -> Iterator[None]:
        previous, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = previous

    def _answering(self, name: str, on_gpu: bool) -> property:
        truth = getattr(torch._C.TensorBase, name).__get__

        def answer(x: Tensor) -> bool:
            caller = sys._getframe(1)
            if not caller.f_globals["__name__"].startswith("graphfuse"):
                return truth(x)
            self.questions.add((caller.f_code.co_filename, caller.f_lineno))
            return truth(x) if hasattr(x, "stays_on_host") else on_gpu

        return property(answer)


@contextmanager
def active() -> Iterator[StandIn]:
    """The automatic back end is Triton, as on a GPU. The caller decides what its launches do."""
    gpu, is_autocast_enabled = StandIn(), torch.is_autocast_enabled
    replacements = [
        (Tensor, "is_cuda", gpu._answering("is_cuda", True)),
        (Tensor, "is_cpu", gpu._answering("is_cpu", False)),
        (Tensor, "record_stream", lambda x, stream: None),
        (torch, "is_autocast_enabled", lambda *_: is_autocast_enabled("cpu")),
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "stream", gpu._using),
        (torch.cuda, "current_stream", lambda device=None: gpu.stream),
        (torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing),
        (torch.cuda, "default_generators", (_Generator(),)),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.cuda, "_sleep", lambda cycles: None),
        (compat, "_raw_stream", lambda index: gpu.stream.cuda_stream),
        (backends, "_automatic", lambda device: "triton"),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        yield gpu
