"""The one way of timing: graphfuse and its rivals are checked, and then take turns."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

import graphfuse as gf
from graphfuse._tools.cli.measure import relative_error, seconds, wait_for
from graphfuse._tools.cli.memory import weighed
from report import CEILING, EDGE_INDEX, PEER, VARIANT, YARDSTICK

Run = Callable[[], Any]
Check = Callable[[Any], None]

# Both sides of a check are rounded, and the peers sum hubs of 18,000 neighbours in one run.
_AGREEMENT = {torch.float32: 1e-4, torch.bfloat16: 1.5e-2}
_TURN_SECONDS = 0.03  # a shorter run is repeated within its turn
_CASE_SECONDS = 3  # a case gets the rounds that fit this, within the limits below
_MOST_ROUNDS, _FEWEST_ROUNDS = 21, 5
_LONG_ROUND_SECONDS, _LONG_ROUNDS = 6, 3
_CLOSE = 1.3  # a peer whose trial is within this factor of the best may still be the strongest


def cases(names: str, *rows: Any) -> Callable[[Any], Any]:
    """`parametrize`, where the value of "graph" is a name for `graphs.load`."""

    def attach(test: Any) -> Any:
        test.cases = names.split(), [row if isinstance(row, tuple) else (row,) for row in rows]
        return test

    return attach


def quick(*values: Any) -> Any:
    """A row of `cases` that is in the quick set."""
    return pytest.param(*values, marks=pytest.mark.quick)


def agreeing_with(expected: Sequence[Tensor]) -> Check:
    def check(results: Sequence[Tensor]) -> None:
        for actual, wanted in zip(results, expected, strict=True):
            assert relative_error(actual, wanted) <= _AGREEMENT[actual.dtype]

    return check


class Rival(NamedTuple):
    role: str
    name: str
    prepare: Callable[[], Run]  # does all that a user would do only once; may call pytest.skip
    scale: float = 1.0  # for its times, if it does another amount of work


def peer(name: str, prepare: Callable[[], Run]) -> Rival:
    """Computes the same without graphfuse. Only the strongest is reported."""
    return Rival(PEER, name, prepare)


def on_edge_index(prepare: Callable[[], Run]) -> Rival:
    """The peer that most users start from, which is reported even if it is not the strongest."""
    return Rival(EDGE_INDEX, "PyG, edge_index", prepare)


def variant(name: str, run: Run) -> Rival:
    """graphfuse under another setting, which gets a row of its own beside the same peer."""
    return Rival(VARIANT, name, lambda: run)


def from_a_cuda_graph(run: Run) -> Rival:
    """A variant without the host's share of the time."""
    from gpu.replay import replayed

    return Rival(VARIANT, "from a CUDA graph", lambda: replayed(run))


def yardstick(name: str, run: Run, scale: float = 1.0) -> Rival:
    """No peer: it computes something else, or is graphfuse too."""
    return Rival(YARDSTICK, name, lambda: run, scale)


def ceiling(name: str, prepare: Callable[[], Run], scale: float = 1.0) -> Rival:
    """Moves the bytes that graphfuse has to move, and does nothing else."""
    return Rival(CEILING, name, prepare, scale)


@dataclass
class _Entrant:
    rival: Rival
    run: Run
    trial: float  # seconds
    peak_bytes: int | None
    times: list[float] = field(default_factory=list)

    @property
    def calls(self) -> int:
        return math.ceil(_TURN_SECONDS / self.trial)

    def record(self) -> dict[str, Any]:
        names = {"name": self.rival.name, "role": self.rival.role}
        return names | {"seconds": self.times, "trial": self.trial, "peak_bytes": self.peak_bytes}


class Harness:
    def __init__(self, benchmark: Any, config: pytest.Config) -> None:
        self.benchmark, self.device = benchmark, torch.device(config.getoption("--device"))
        self.toy, self.profiles = config.getoption("--toy"), config.getoption("--profile")
        self.only_compiles = config.getoption("--compile-only", False)  # see gpu/shards.py
        self.rounds = 1 if self.toy else config.getoption("--rounds")
        self.on_triton = gf.backend_for(torch.empty(0, device=self.device)) == "triton"

    def compile(self, function: Callable[..., Tensor], **options: bool) -> Callable[..., Tensor]:
        options = {"dynamic": False, "fullgraph": True} | options
        return torch.compile(function, backend="eager" if self.toy else "inductor", **options)

    def compare(
        self,
        topic: str,
        case: str,
        ours: Run,
        rivals: Sequence[Rival] = (),
        *,
        check: Check | None = None,
        warm_calls: int = 1,
        weighs: bool = False,
        **facts: Any,
    ) -> None:
        """Times `ours` in turns with its rivals. `facts` go to report.py.

        `check` judges the results of graphfuse and of each peer. Without one, they must agree.
        A peer that fails is left out, and fails the test once the others have been timed.
        """
        if self.only_compiles:
            for prepare in (lambda: ours, *(r.prepare for r in rivals if "compile" in r.name)):
                prepare()()
            pytest.skip("compiled")
        for _ in range(1 if self.toy or self.on_triton else warm_calls):  # only a CPU clusters
            ours()
        if self.profiles:
            return self._profile(case, ours)
        own, results = self._try(Rival("", "graphfuse", lambda: ours), weighs)
        if needs_peer := check is None:
            check = agreeing_with(results)
        else:
            check(results)
        del results
        entrants, left_out, failures = self._admit(rivals, check, weighs)
        if needs_peer and not any(one.rival.role in (PEER, EDGE_INDEX) for one in entrants):
            raise failures[0] if failures else pytest.skip.Exception(f"no peer ran: {left_out}")
        del check
        self.benchmark.group = case
        self._take_turns(own, entrants)
        self.benchmark.extra_info.update(
            topic=topic,
            calls=own.calls,
            peak_bytes=own.peak_bytes,
            rivals=[one.record() for one in entrants],
            left_out=left_out,
            **facts,
        )
        if failures:
            raise failures[0]

    def weigh(self, case: str, run: Run, check: Check) -> None:
        """One run, for its peak memory alone."""
        self.benchmark.group = case
        result, most = self.benchmark.pedantic(weighed, (run, self.device), rounds=1)
        check(result)
        self.benchmark.extra_info.update(topic="memory", peak_bytes=most)

    def _profile(self, case: str, run: Run) -> None:
        from gpu.kernel_times import microseconds

        self.benchmark.group = case
        kernels = self.benchmark.pedantic(microseconds, (run, self.device), rounds=1)
        assert kernels, "torch.profiler saw no kernel; CUPTI may be missing or forbidden"
        self.benchmark.extra_info.update(topic="kernels", kernels=kernels, peak_bytes=None)

    def _try(self, rival: Rival, weighs: bool) -> tuple[_Entrant, Any]:
        """One run, for its results, its peak memory and a first idea of its time."""
        run = rival.prepare()
        if "compile" in rival.name:  # compiling must not count against it in the trial
            run()

        def timed() -> tuple[Any, float]:
            start, results = time.perf_counter(), run()
            wait_for(self.device)
            return results, time.perf_counter() - start

        (results, trial), most = weighed(timed, self.device) if weighs else (timed(), None)
        if trial < 10 * _TURN_SECONDS and not self.toy:  # a first run of this length says little
            trial = min(seconds(run, self.device) for _ in range(2))
        return _Entrant(rival, run, max(trial, self.toy * _TURN_SECONDS), most), results

    def _admit(
        self, rivals: Sequence[Rival], check: Check, weighs: bool
    ) -> tuple[list[_Entrant], dict[str, str], list[Exception]]:
        entrants, left_out, failures = [], {}, []
        for rival in rivals:
            try:
                entrant, results = self._try(rival, weighs and rival.role in (PEER, EDGE_INDEX))
                if rival.role in (PEER, EDGE_INDEX, VARIANT):
                    check(results)
                del results
                entrants.append(entrant)
            except pytest.skip.Exception as skip:
                left_out[rival.name] = str(skip)
            except torch.cuda.OutOfMemoryError:
                left_out[rival.name] = "out of memory"
            except Exception as error:
                left_out[rival.name] = f"failed with {type(error).__name__}"
                failures.append(error)
        return entrants, left_out, failures

    def _take_turns(self, own: _Entrant, entrants: list[_Entrant]) -> None:
        """pytest-benchmark times graphfuse's turns, and the rivals go before each."""
        trials = [one.trial for one in entrants if one.rival.role in (PEER, EDGE_INDEX)]
        limit = _CLOSE * min(trials, default=0)
        others = [one for one in entrants if one.rival.role != PEER or one.trial <= limit]
        length = sum(one.trial * one.calls for one in (own, *others))
        fitting = min(max(int(_CASE_SECONDS / length) | 1, _FEWEST_ROUNDS), _MOST_ROUNDS)
        rounds = self.rounds or (_LONG_ROUNDS if length > _LONG_ROUND_SECONDS else fitting)

        def turns_of_others() -> None:
            for one in others:
                one.times.append(one.rival.scale * seconds(one.run, self.device, one.calls))

        self.benchmark.pedantic(
            lambda: seconds(own.run, self.device, own.calls), setup=turns_of_others, rounds=rounds
        )
