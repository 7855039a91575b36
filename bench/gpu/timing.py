"""Checking a candidate against float64, and timing it alone or in turns with another."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphfuse._cli import measure

from .cases import Size

TOLERANCE = {torch.float32: measure.TOLERANCE, torch.bfloat16: 1.5e-2}

Row = dict[str, Any]
Results = tuple[Tensor, ...]
Run = Callable[[], Results]


class Answer(NamedTuple):
    """The float64 results of a case."""

    case: str
    exact: Results
    projection: Tensor | None = None  # if given, `exact` holds each result times this

    def error(self, results: Results) -> float:
        """The worst relative RMS error, or NaN."""
        if self.projection is not None:
            results = tuple(result.double() @ self.projection for result in results)
        pairs = zip(results, self.exact, strict=True)
        errors = [measure.relative_error(actual, exact) for actual, exact in pairs]
        return float(torch.tensor(errors).max())  # Python's max would lose a NaN


class Candidate(NamedTuple):
    row: Row
    run: Run | None  # None if it is absent, failed or is wrong, which its row then says


def describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    return f"{type(error).__name__}: {error}"[:300]


def checked(answer: Answer, name: str, prepare: Callable[[], Run]) -> Candidate:
    row: Row = {"case": answer.case, "candidate": name}
    try:
        run = prepare()
        results = run()
        row["error"] = answer.error(results)
    except Exception as error:  # such as a peer that is absent or out of memory
        return Candidate(row | {"problem": describe(error)}, None)
    if not row["error"] <= TOLERANCE[results[0].dtype]:
        return Candidate(row | {"problem": "wrong result"}, None)
    return Candidate(row, run)


def in_turns(runs: list[Run], size: Size) -> list[list[float]]:
    """Each run's milliseconds a call in each round, host time included.

    The order flips at each round, so that a drifting clock speed favours nobody.
    """

    def burst(run: Run, calls: int) -> float:
        measure.wait_for(size.device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        measure.wait_for(size.device)
        return (time.perf_counter() - start) / calls

    def calls_in_a_burst(run: Run) -> int:
        return max(1, round(size.burst_seconds / burst(run, 1))) if size.burst_seconds else 1

    times: list[list[float]] = [[] for _ in runs]
    turns = [(run, calls_in_a_burst(run), own) for run, own in zip(runs, times, strict=True)]
    for _ in range(size.rounds):
        for run, calls, own in turns:
            own.append(1000 * burst(run, calls))
        turns.reverse()
    return times


def timed(candidate: Candidate, size: Size) -> Row:
    if candidate.run is None:
        return candidate.row
    return candidate.row | {"ms": median(in_turns([candidate.run], size)[0])}


def paired(
    candidate: Candidate,
    other: Candidate,
    size: Size,
    column: str,
    figure: Callable[[float, float], float],
) -> Row:
    """The candidate's row, with the median over rounds of `figure(its time, the other's)`."""
    if candidate.run is None or other.run is None:
        return timed(candidate, size)
    own, others = in_turns([candidate.run, other.run], size)
    return candidate.row | {"ms": median(own), column: median(map(figure, own, others))}
